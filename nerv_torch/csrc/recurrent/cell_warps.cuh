// The persistent kernel's cell warps. A thread has one or two adjacent units of one stream of each tile.
//
// It loads a stage's reads and works out its addresses while the product runs. So only the sum of the partial products,
// the cell and one store lie between two exchanges.
#pragma once

#include "recurrent/block.cuh"

namespace nerv::recurrent {

template <class T, int kUnits>
class CellThread {
  static constexpr int kDepth = kUnits / 16;
  static constexpr int kAhead = 3;  // steps between a prefetch and its use
  static constexpr int kConstantBytes = kUnits * sizeof(Constants<float>);
  using Values = Pack<T, kDepth>;
  using State = Pack<float2, kDepth>;

 public:
  static int64_t shared_bytes(int64_t tiles) { return kConstantBytes + tiles * kCellThreads * sizeof(State); }

  // The stage that carries the output h may have another share than the one that carries the cell and the sums.
  __device__ __forceinline__ CellThread(const Program<T>& program, const Share& of_h, const Share& of_c, char* memory)
      : program_(program),
        of_h_(of_h),
        of_c_(of_c),
        constants_(reinterpret_cast<Constants<float>*>(memory) + index_ % 16),
        states_(reinterpret_cast<State*>(memory + kConstantBytes) + index_) {
    if (slot_ < kDepth) {  // the first wait for a product makes these visible
      constants_[16 * slot_] = Constants<float>::from(
          [&](int k) { return program.constants[k * program.width + first_unit(of_c) + slot_]; });
    }
    each_state([](float& here, float& in_memory) { here = in_memory; });
  }

  template <class S>
  __device__ __forceinline__ void step(const Phase<T>& phase, const Share& share, int iteration, const char* shared) {
    const Schedule& schedule = program_.schedule;
    const int t = program_.time(iteration), u = first_unit(share);
    State* state = states_;
    for (int tile = share.first; tile < share.end; tile += share.rows, state += kCellThreads) {
      // A thread with no stream shadows the tile's first, as a step that is not live, and stores nothing.
      const bool seated = has(share, tile);
      const int stream = seated ? tile + slot_ : tile, row = t * schedule.batch + stream;
      Values reads[kMaxReads];
      NERV_UNROLL
      for (int k = 0; k < S::kReads; ++k) reads[k] = *reinterpret_cast<const Values*>(phase.reads[k].at(row, u));
      look_ahead<S>(phase, program_.time(min(iteration + kAhead, schedule.steps - 1)) * schedule.batch + stream, u);
      const Flags flags = schedule.flags(t, stream);
      start<S>(reads, *state, {seated && flags.live, flags.cut});
      T* published[S::kPublished];
      NERV_UNROLL
      for (int k = 0; k < S::kPublished; ++k) pin(published[k] = phase.writes[k].at(row, u));

      Filled::wait();
      gather<S>(*reinterpret_cast<const Partials<kUnits, S>*>(shared));
      NERV_UNROLL
      for (int d = 0; d < kDepth; ++d) units_[d].fixed = constants_[16 * d], S::run(quick(program_.options), units_[d]);
      NERV_UNROLL
      for (int k = 0; k < S::kPublished; ++k) publish(published[k], output(k), seated);
      Drained::signal();

      if (seated) store<S>(phase, row, u, *state);
    }
  }

  // A thread's sums are over all its tiles, and go to the row of its first stream.
  template <int kSums>
  __device__ __forceinline__ void finish() {
    each_state([](float& here, float& in_memory) { in_memory = here; });
    if (!has(of_c_, of_c_.first)) return;
    NERV_UNROLL
    for (int i = 0; i < kSums * kDepth; ++i) {
      program_.carry(kStates + i / kDepth, of_c_.first + slot_, first_unit(of_c_) + i % kDepth) =
          units_[i % kDepth].sum[i / kDepth];
    }
  }

 private:
  __device__ int first_unit(const Share& share) const { return share.unit + index_ % 16 * kDepth; }
  __device__ bool has(const Share& share, int tile) const { return slot_ < share.rows && tile + slot_ < share.end; }

  template <class Body>
  __device__ __forceinline__ void each_state(Body body) {
    NERV_UNROLL
    for (int which = 0; which < kStates; ++which) {
      const Share& share = which ? of_c_ : of_h_;
      State* state = states_;
      for (int tile = share.first; has(share, tile); tile += share.rows, state += kCellThreads) {
        for (int d = 0; d < kDepth; ++d)
          body(which ? state->at[d].y : state->at[d].x, program_.carry(which, tile + slot_, first_unit(share) + d));
      }
    }
  }

  template <class S>
  __device__ __forceinline__ void start(const Values* reads, State state, Flags flags) {
    NERV_UNROLL
    for (int d = 0; d < kDepth; ++d) units_[d].flags = flags, units_[d].h = state.at[d].x, units_[d].c = state.at[d].y;
    NERV_UNROLL
    for (int i = 0; i < S::kReads * kDepth; ++i)
      pin(units_[i % kDepth].in[i / kDepth] = flags.live ? float(reads[i / kDepth].at[i % kDepth]) : 0);
  }

  template <class S>
  __device__ __forceinline__ void gather(const Partials<kUnits, S>& partials) {
    NERV_UNROLL
    for (int i = 0; i < kProductWarps * kDepth; ++i) {
      const int d = i % kDepth, warp = i / kDepth;
      const auto part = partials.at[warp][slot_][d * 16 + index_ % 16];
      float* sum = units_[d].product;
      NERV_UNROLL
      for (int g = 0; g < S::kProducts; ++g) sum[g] = warp == 0 ? part.at[g] : sum[g] + part.at[g];
    }
  }

  __device__ __forceinline__ Pack<float, kDepth> output(int k) const {
    Pack<float, kDepth> values;
    NERV_UNROLL
    for (int d = 0; d < kDepth; ++d) values.at[d] = units_[d].out[k];
    return values;
  }

  template <class S>
  __device__ __forceinline__ void store(const Phase<T>& phase, int row, int u, State& state) const {
    NERV_UNROLL
    for (int d = 0; d < kDepth; ++d) state.at[d] = {units_[d].h, units_[d].c};
    NERV_UNROLL
    for (int k = S::kPublished; k < S::kWrites; ++k) {
      Values values;
      NERV_UNROLL
      for (int d = 0; d < kDepth; ++d) values.at[d] = units_[d].out[k];
      store_if(phase.writes[k].data != nullptr, phase.writes[k].at(row, u), values);
    }
  }

  // Brings a later step's reads, and the words that it will publish, into L2, where a poll is cheap.
  template <class S>
  __device__ __forceinline__ void look_ahead(const Phase<T>& phase, int row, int u) const {
    NERV_UNROLL
    for (int k = 0; k < S::kReads; ++k) prefetch(phase.reads[k].at(row, u));
    NERV_UNROLL
    for (int k = 0; k < S::kPublished; ++k) prefetch(phase.writes[k].at(row, u));
    if (program_.schedule.reset) prefetch(program_.schedule.reset + row);
  }

  static __device__ __forceinline__ Options<float, true> quick(const Options<float>& exact) {
    return nerv::bit_cast<Options<float, true>>(exact);
  }

  const int index_ = threadIdx.x - kProductThreads, slot_ = index_ / 16;
  const Program<T>& program_;
  const Share &of_h_, &of_c_;
  Constants<float>* const constants_;
  State* const states_;
  Unit<float> units_[kDepth] = {};
};

}  // namespace nerv::recurrent
