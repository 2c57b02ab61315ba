// The persistent kernel's cell warps.
//
// While a thread waits for one tile's accumulators, the reads for its next tile are already on their way. So only the
// sum of the partial accumulators, the cell and one store lie between two exchanges, and none of that waits for memory.
#pragma once

#include "recurrent/exchange.cuh"
#include "recurrent/partials.cuh"
#include "recurrent/unit_totals.cuh"

namespace nerv::recurrent {

constexpr int kAhead = 3;  // steps between a prefetch into L2 and its use

// The first rows of this step, the next and the one kAhead later, which stop at the segment's last step.
struct StepRows {
  int now, next, far;
  int emitted;  // where a stage that emits publishes
  int streams;  // of this step

  template <class T>
  __device__ __forceinline__ explicit StepRows(const Cursor<T>& cursor) {
    if (cursor.packed()) {
      const Rows own = cursor.packed_rows();
      now = own.first, streams = own.count;
      emitted = next = cursor.packed_rows(1).first, far = cursor.packed_rows(kAhead).first;
    } else {
      const Rows own = cursor.padded_rows();
      emitted = now = own.first, streams = own.count;
      next = cursor.padded_rows(1).first, far = cursor.padded_rows(kAhead).first;
    }
  }
};

// One stage's reads and step bits, on their way to a cell thread.
template <class T, int kUnits, class S>
class Feed : public CellPlace<kUnits> {
 public:
  using CellPlace<kUnits>::slot, CellPlace<kUnits>::unit;
  static constexpr int kTileBytes = kTileRows * kFlagSteps;

  __device__ __forceinline__ Feed(const Program<T>& program, Segment segment, const Wiring<T>& io, const Share& share,
                                  char* memory)
      : io(io), share(share), program(program), bits_(reinterpret_cast<uint8_t*>(memory) + slot * kFlagSteps) {
    // Each of a stream's threads prefetches from another plane. The words that a stage will publish are among them,
    // because a poll is cheap only in L2.
    const Plane<T> plane = unit < S::kReads ? io.reads[unit] : io.writes[min(unit - S::kReads, S::kPublished - 1)];
    distant_ = {plane.data + share.unit, plane.stride};
    if (share.empty()) return;
    request(program.rows(segment.first).first + share.stream(share.first, slot));
    for (int i = segment.first; i < segment.first + min(kAhead, segment.count); ++i)
      share.each_tile(share.end, [&](int tile) { prefetch(program.rows(i).first + share.stream(tile, slot)); });
  }

  // A slot with no stream, or a stream with no row in that step, reads some other row and drops it. Likewise a padded
  // unit reads the last real one in a stage that receives, so that dy can be read where the user has it.
  __device__ __forceinline__ void request(int row) {
    const int column = S::kReceives ? min(share.unit + unit, io.units.real - 1) : share.unit + unit;
    NERV_UNROLL
    for (int k = 0; k < S::kReads; ++k) reads[k] = *io.reads[k].at32(bounded(row), column);
  }

  __device__ __forceinline__ void prefetch(int row) const { prefetch_line(distant_.at32(bounded(row), 0)); }

  // For kFlagSteps iterations from `first` on. A stream's threads share the work.
  __device__ __forceinline__ void fetch_bits(int first) const {
    uint8_t* to = bits_ + unit;
    __syncwarp();
    share.each_tile(share.end, [&](int tile) {
      const int b = share.stream(tile, slot);
      int fetched[kFlagSteps / kUnits];
      NERV_UNROLL
      for (int j = 0; j < kFlagSteps / kUnits; ++j)
        fetched[j] = step_bits<S>(program, min(first + j * kUnits + unit, program.schedule.steps - 1), b);
      NERV_UNROLL
      for (int j = 0; j < kFlagSteps / kUnits; ++j) to[j * kUnits] = share.has(tile, slot) ? fetched[j] : 0;
      to += kTileBytes;
    });
    __syncwarp();
  }

  // `i` counts from the start of the segment.
  __device__ int bits(uint32_t i, int tiles_before) const { return bits_[tiles_before * kTileBytes + i % kFlagSteps]; }

  const Wiring<T>& io;
  const Share& share;
  const Program<T>& program;
  const int live_bit = share.unit + unit < io.units.real ? kLive : 0;  // a padded unit is never live
  T reads[kMaxReads];

  __device__ int bounded(int row) const { return min(row, program.schedule.rows - 1); }

 private:
  uint8_t* const bits_;
  Plane<T> distant_;
};

// One stage in a cell thread.
template <class T, int kUnits, class S>
class CellStage : public Feed<T, kUnits, S> {
  using Base = Feed<T, kUnits, S>;
  using Base::index, Base::slot, Base::unit, Base::io, Base::share, Base::program;
  static constexpr int kCellThreads = cell_threads(kUnits);

 public:
  // `states` is [tiles, states, cell threads] floats, which the stages share.
  __device__ __forceinline__ CellStage(const Program<T>& program, Segment segment, const Wiring<T>& io,
                                       const Share& share, char* states, char* bits)
      : Base(program, segment, io, share, bits), states_(reinterpret_cast<float*>(states) + index) {
    unit_.fixed = program.template constants_of<S>(share.unit + unit);
    each_carried([](float& here, float& in_memory) { here = in_memory; });
  }

  __device__ __forceinline__ void step(Consumer<kUnits>& consumer, const Options<float>& slow_options, uint32_t i,
                                       StepRows rows) {
    const int end = share.end_with(rows.streams), u = share.unit + unit;
    const int published = S::kEmits ? rows.emitted : rows.now;
    int tiles_before = 0;
    share.each_tile(end, [&](int tile) {
      const bool more = tile + share.rows < end;
      const int stream = share.stream(tile, slot);
      float* const state = states_ + tiles_before * S::kStates * kCellThreads;
      const int bits = this->bits(i, tiles_before++);
      unit_.flags = {(bits & this->live_bit) != 0, (bits & kCut) != 0};
      NERV_UNROLL
      for (int k = 0; k < S::kStates; ++k) unit_.state[k] = state[k * kCellThreads];
      NERV_UNROLL
      for (int k = 0; k < S::kReads; ++k) compute_now(unit_.in[k] = unit_.when_live(this->reads[k]));
      this->request((more ? rows.now : rows.next) + share.stream(more ? tile + share.rows : share.first, slot));
      this->prefetch(rows.far + stream);
      const UnitTotals<kUnits, S> totals(io.totals, io.width(), u);
      totals.prefetch(this->bounded(rows.far + stream));

      const auto options = nerv::bit_cast<Options<float, true>>(slow_options);
      if constexpr (S::kSums > 0 && S::kRounds == 0) rehearse(options, rows.now < 0);

      consumer.template consume<S>(unit_.accumulator);
      each_constant<S::kRounds>([&](auto round) {
        Unit<float> copy = unit_;
        S::run(options, copy);
        totals.add_up(round, rows.now + stream, bits & kHasRow, copy.term, unit_.total);
      });
      S::run(options, unit_);
      NERV_UNROLL
      for (int k = 0; k < S::kPublished; ++k)
        publish(io.writes[k].at32(published + stream, u), unit_.out[k], bits & kPublishes);
      consumer.release();

      NERV_UNROLL
      for (int k = 0; k < S::kStates; ++k) state[k * kCellThreads] = unit_.state[k];
      NERV_UNROLL
      for (int k = S::kPublished; k < S::kWrites; ++k) {
        const Plane<T>& plane = io.writes[k];
        store_if(bits & kHasRow && plane.stride != 0, plane.at32(rows.now + stream, u), T(unit_.out[k]));
      }
    });
  }

  __device__ __forceinline__ void finish() {
    each_carried([](float& here, float& in_memory) { in_memory = here; });
  }

 private:
  // Much of a backward stage, such as the activations' slopes, does not depend on the GEMM, but ptxas would still put
  // it after the wait. A run on made-up accumulators, whose result is `never` stored, makes it compute that part first.
  template <class O>
  __device__ __forceinline__ void rehearse(const O& options, bool never) const {
    Unit<float> copy = unit_;
    for (float& accumulator : copy.accumulator) accumulator = 1;
    S::run(options, copy);
    float result = 0;
    NERV_UNROLL
    for (int k = 0; k < S::kPublished; ++k) result += copy.out[k];
    store_if(never, program.states, result);
  }

  // What a thread carries from the first step to the last: a state for each tile, and sums over all of them.
  template <class Body>
  __device__ __forceinline__ void each_carried(Body body) {
    float* state = states_;
    share.each_tile(share.end, [&](int tile) {
      NERV_UNROLL
      for (int k = 0; k < S::kStates; ++k, state += kCellThreads) {
        if (S::kOwnStates >> k & 1 && share.has(tile, slot))
          body(*state, program.state(k, tile + slot, share.unit + unit));
      }
    });
    if (!share.has(share.first, slot)) return;
    NERV_UNROLL
    for (int k = 0; k < S::kSums; ++k) {
      if (S::kOwnSums >> k & 1) body(unit_.sum[k], program.sum(k, share.copy * share.rows + slot, share.unit + unit));
    }
  }

  float* const states_;
  Unit<float> unit_ = {};
};

}  // namespace nerv::recurrent
