// The persistent kernel's cell warps.
//
// While a thread waits for one tile's accumulators, the reads for its next tile are already on their way. So only the
// sum of the partial accumulators, the cell and one store lie between two exchanges, and none of that waits for memory.
#pragma once

#include "recurrent/exchange.cuh"
#include "recurrent/partials.cuh"

namespace nerv::recurrent {

constexpr int kAhead = 3;  // steps between a prefetch into L2 and its use

// The first rows of this step, the next and the one kAhead later, which stop at the last step.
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
class Feed : CellPlace<kUnits> {
  using CellPlace<kUnits>::slot, CellPlace<kUnits>::unit;

 public:
  static constexpr int kTileBytes = kTileRows * kFlagSteps;

  __device__ __forceinline__ Feed(const Program<T>& program, const Wiring<T>& io, const Share& share, char* memory)
      : io(io), share(share), program_(program), bits_(reinterpret_cast<uint8_t*>(memory) + slot * kFlagSteps) {
    // Each of a stream's threads prefetches from another plane. The words that a stage will publish are among them,
    // because a poll is cheap only in L2.
    const Plane<T> plane = unit < S::kReads ? io.reads[unit] : io.writes[min(unit - S::kReads, S::kPublished - 1)];
    distant_ = {plane.data + share.unit, plane.stride};
    if (share.empty()) return;
    request(program.rows(0).first + share.stream(share.first, slot));
    for (int i = 0; i < min(kAhead, program.schedule.steps); ++i)
      share.each_tile(share.end, [&](int tile) { prefetch(program.rows(i).first + share.stream(tile, slot)); });
  }

  // A slot with no stream, or a stream with no row in that step, reads some other row and drops it.
  __device__ __forceinline__ void request(int row) {
    NERV_UNROLL
    for (int k = 0; k < S::kReads; ++k) reads[k] = *io.reads[k].at32(bounded(row), share.unit + unit);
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
        fetched[j] = step_bits<S>(program_, min(first + j * kUnits + unit, program_.schedule.steps - 1), b);
      NERV_UNROLL
      for (int j = 0; j < kFlagSteps / kUnits; ++j) to[j * kUnits] = share.has(tile, slot) ? fetched[j] : 0;
      to += kTileBytes;
    });
    __syncwarp();
  }

  __device__ int bits(uint32_t iteration, int tiles_before) const {
    return bits_[tiles_before * kTileBytes + iteration % kFlagSteps];
  }

  const Wiring<T>& io;
  const Share& share;
  const int live_bit = share.unit + unit < io.units.real ? kLive : 0;  // a padded unit is never live
  T reads[kMaxReads];

 private:
  __device__ int bounded(int row) const { return min(row, program_.schedule.rows - 1); }

  const Program<T>& program_;
  uint8_t* const bits_;
  Plane<T> distant_;
};

template <class T, int kUnits>
class CellThread : CellPlace<kUnits> {
  using CellPlace<kUnits>::index, CellPlace<kUnits>::slot, CellPlace<kUnits>::unit;
  static constexpr int kCellThreads = cell_threads(kUnits);

 public:
  // The stage that carries the output h may have another share than the one that carries the cell and the sums.
  // `memory` has a float2 for each cell thread and tile.
  __device__ __forceinline__ CellThread(const Program<T>& program, const Share& of_h, const Share& of_c,
                                        Signals& signals, char* memory)
      : program_(program),
        of_h_(of_h),
        of_c_(of_c),
        consumer_(signals),
        states_(reinterpret_cast<float2*>(memory) + index) {
    unit_.fixed = program.constants_of(of_c.unit + unit);
    each_state([](float& here, float& in_memory) { here = in_memory; });
  }

  template <class S>
  __device__ __forceinline__ void step(Feed<T, kUnits, S>& feed, const Options<float>& options, uint32_t iteration,
                                       StepRows rows) {
    const Share& share = feed.share;
    const int end = share.end_with(rows.streams), u = share.unit + unit;
    const int published = S::kEmits ? rows.emitted : rows.now;
    int tiles_before = 0;
    share.each_tile(end, [&](int tile) {
      const bool more = tile + share.rows < end;
      const int stream = share.stream(tile, slot);
      float2& state = states_[tiles_before * kCellThreads];
      const int bits = feed.bits(iteration, tiles_before++);
      unit_.flags = {(bits & feed.live_bit) != 0, (bits & kCut) != 0};
      unit_.h = state.x, unit_.c = state.y;
      NERV_UNROLL
      for (int k = 0; k < S::kReads; ++k) compute_now(unit_.in[k] = unit_.when_live(feed.reads[k]));
      feed.request((more ? rows.now : rows.next) + share.stream(more ? tile + share.rows : share.first, slot));
      feed.prefetch(rows.far + stream);

      consumer_.template consume<S>(unit_.accumulator);
      S::run(nerv::bit_cast<Options<float, true>>(options), unit_);
      NERV_UNROLL
      for (int k = 0; k < S::kPublished; ++k)
        publish(feed.io.writes[k].at32(published + stream, u), unit_.out[k], bits & kPublishes);
      consumer_.release();

      state = {unit_.h, unit_.c};
      NERV_UNROLL
      for (int k = S::kPublished; k < S::kWrites; ++k) {
        const Plane<T>& plane = feed.io.writes[k];
        store_if(bits & kHasRow && plane.stride != 0, plane.at32(rows.now + stream, u), T(unit_.out[k]));
      }
    });
  }

  // A thread's sums are over all its tiles.
  template <int kSums>
  __device__ __forceinline__ void finish() {
    each_state([](float& here, float& in_memory) { in_memory = here; });
    if (!of_c_.has(of_c_.first, slot)) return;
    NERV_UNROLL
    for (int k = 0; k < kSums; ++k) program_.sum(k, of_c_.copy * of_c_.rows + slot, of_c_.unit + unit) = unit_.sum[k];
  }

 private:
  template <class Body>
  __device__ __forceinline__ void each_state(Body body) {
    NERV_UNROLL
    for (int which = 0; which < kStates; ++which) {
      const Share& share = which ? of_c_ : of_h_;
      float2* state = states_;
      share.each_tile(share.end, [&](int tile) {
        if (share.has(tile, slot))
          body(which ? state->y : state->x, program_.state(which, tile + slot, share.unit + unit));
        state += kCellThreads;
      });
    }
  }

  const Program<T>& program_;
  const Share &of_h_, &of_c_;
  Consumer<kUnits> consumer_;
  float2* const states_;
  Unit<float> unit_ = {};
};

}  // namespace nerv::recurrent
