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
  using Values = Pack<T, kDepth>;
  using State = Pack<float2, kDepth>;

 public:
  static constexpr int kStateBytes = kCellThreads * sizeof(State);  // of each tile

  __device__ __forceinline__ CellThread(const Program<T>& program, const Streams& streams, char* states)
      : program_(program), streams_(streams), states_(reinterpret_cast<State*>(states) + index_) {
    NERV_UNROLL
    for (int d = 0; d < kDepth; ++d)
      units_[d].set_constants([&](int k) { return program.constants[k * program.width + unit_ + d]; });
    each_state([&](int b, int u, float2& state) { state = {program.carry(0, b, u), program.carry(1, b, u)}; });
  }

  template <class S>
  __device__ __forceinline__ void step(const Phase<T>& phase, int iteration, const char* shared) {
    if (!takes_part<kUnits>(phase)) return;
    const Schedule& schedule = program_.schedule;
    const int t = program_.time(iteration);
    State* state = states_;
    for (int tile = streams_.first; tile < streams_.end; tile += streams_.rows, state += kCellThreads) {
      // A thread with no stream shadows the tile's first, as a step that is not live, and stores nothing.
      const bool seated = has(tile);
      const int stream = seated ? tile + slot_ : tile, row = t * schedule.batch + stream;
      Values reads[kMaxReads];
      NERV_UNROLL
      for (int k = 0; k < S::kReads; ++k) reads[k] = *reinterpret_cast<const Values*>(phase.reads[k].at(row, unit_));
      look_ahead<S>(phase, program_.time(min(iteration + kAhead, schedule.steps - 1)) * schedule.batch + stream);
      const Flags flags = schedule.flags(t, stream);
      start<S>(reads, *state, {seated && flags.live, flags.cut});
      T* published[S::kPublished];
      NERV_UNROLL
      for (int k = 0; k < S::kPublished; ++k) pin(published[k] = phase.writes[k].at(row, unit_));

      Filled::wait();
      gather<S>(*reinterpret_cast<const Partials<kUnits, S>*>(shared));
      NERV_UNROLL
      for (Unit<float>& unit : units_) S::run(quick(program_.options), unit);
      NERV_UNROLL
      for (int k = 0; k < S::kPublished; ++k) publish(published[k], output(k), seated);
      Drained::signal();

      if (seated) store<S>(phase, row, *state);
    }
  }

  // A thread's sums are over all its tiles, and go to the row of its first stream.
  template <int kSums>
  __device__ __forceinline__ void finish() {
    each_state(
        [&](int b, int u, float2& state) { program_.carry(0, b, u) = state.x, program_.carry(1, b, u) = state.y; });
    if (!has(streams_.first)) return;
    NERV_UNROLL
    for (int i = 0; i < kSums * kDepth; ++i) {
      program_.carry(kStates + i / kDepth, streams_.first + slot_, unit_ + i % kDepth) =
          units_[i % kDepth].sum[i / kDepth];
    }
  }

 private:
  __device__ bool has(int tile) const { return slot_ < streams_.rows && tile + slot_ < streams_.end; }

  template <class Body>
  __device__ __forceinline__ void each_state(Body body) {
    State* state = states_;
    for (int tile = streams_.first; tile < streams_.end; tile += streams_.rows, state += kCellThreads) {
      for (int d = 0; d < kDepth && has(tile); ++d) body(tile + slot_, unit_ + d, state->at[d]);
    }
  }

  template <class S>
  __device__ __forceinline__ void start(const Values* reads, State state, Flags flags) {
    NERV_UNROLL
    for (int d = 0; d < kDepth; ++d) units_[d].flags = flags, units_[d].h = state.at[d].x, units_[d].c = state.at[d].y;
    NERV_UNROLL
    for (int i = 0; i < S::kReads * kDepth; ++i)
      units_[i % kDepth].in[i / kDepth] = flags.live ? float(reads[i / kDepth].at[i % kDepth]) : 0;
  }

  template <class S>
  __device__ __forceinline__ void gather(const Partials<kUnits, S>& partials) {
    NERV_UNROLL
    for (int i = 0; i < kProductWarps * kDepth; ++i) {
      const auto part = partials.at[i / kDepth][slot_][i % kDepth * 16 + index_ % 16];
      float* sum = units_[i % kDepth].product;
      NERV_UNROLL
      for (int g = 0; g < S::kProducts; ++g) sum[g] = i < kDepth ? part.at[g] : sum[g] + part.at[g];
    }
  }

  __device__ __forceinline__ Pack<float, kDepth> output(int k) const {
    Pack<float, kDepth> values;
    NERV_UNROLL
    for (int d = 0; d < kDepth; ++d) values.at[d] = units_[d].out[k];
    return values;
  }

  template <class S>
  __device__ __forceinline__ void store(const Phase<T>& phase, int row, State& state) const {
    NERV_UNROLL
    for (int d = 0; d < kDepth; ++d) state.at[d] = {units_[d].h, units_[d].c};
    NERV_UNROLL
    for (int k = S::kPublished; k < S::kWrites; ++k) {
      Values values;
      NERV_UNROLL
      for (int d = 0; d < kDepth; ++d) values.at[d] = units_[d].out[k];
      store_if(phase.writes[k].data != nullptr, phase.writes[k].at(row, unit_), values);
    }
  }

  // Brings a later step's reads, and the words that it will publish, into L2, where a poll is cheap.
  template <class S>
  __device__ __forceinline__ void look_ahead(const Phase<T>& phase, int row) const {
    NERV_UNROLL
    for (int k = 0; k < S::kReads; ++k) prefetch(phase.reads[k].at(row, unit_));
    NERV_UNROLL
    for (int k = 0; k < S::kPublished; ++k) prefetch(phase.writes[k].at(row, unit_));
    if (program_.schedule.reset) prefetch(program_.schedule.reset + row);
  }

  static __device__ __forceinline__ Options<float, true> quick(const Options<float>& exact) {
    return nerv::bit_cast<Options<float, true>>(exact);
  }

  const int index_ = threadIdx.x - kProductThreads, slot_ = index_ / 16;
  const int unit_ = blockIdx.x * kUnits + index_ % 16 * kDepth;
  const Program<T>& program_;
  const Streams& streams_;
  State* const states_;
  Unit<float> units_[kDepth] = {};
};

}  // namespace nerv::recurrent
