// The persistent kernel's cell warps.
//
// A thread asks for a turn's reads one turn ahead. So only the sum of the partial products, the cell and one store lie
// between two exchanges, and no turn waits for memory.
#pragma once

#include "arch/memory.cuh"
#include "recurrent/exchange.cuh"
#include "recurrent/partials.cuh"

namespace nerv::recurrent {

constexpr int kAhead = 3;       // steps between a prefetch and its use
constexpr int kFlagSteps = 64;  // steps whose flags are in shared memory at a time

// The first rows of this step, the next and the one kAhead later. They stop at the last step.
struct StepRows {
  int now, next, far;
};

// One stage's reads and flags, on their way to a cell thread.
template <class T, int kUnits, class S>
class Feed : Seat<kUnits> {
  using Seat<kUnits>::slot, Seat<kUnits>::unit;

 public:
  static constexpr int kTileBytes = kTileRows * kFlagSteps;

  __device__ __forceinline__ Feed(const Program<T>& program, const Phase<T>& phase, const Share& share, char* memory)
      : phase(phase), share(share), program_(program), flags_(reinterpret_cast<uint8_t*>(memory) + slot * kFlagSteps) {
    // Each of a stream's threads prefetches from another plane. The words that a stage will publish are among them,
    // because a poll is cheap only in L2.
    const Plane<T> plane =
        unit < S::kReads ? phase.reads[unit] : phase.writes[min(unit - S::kReads, S::kPublished - 1)];
    distant_ = {plane.data + share.unit, plane.stride};
    if (share.empty()) return;
    const int batch = program.schedule.batch;
    request(program.time(0) * batch + share.stream(share.first, slot));
    for (int i = 0; i < min(kAhead, program.schedule.steps); ++i)
      share.each_tile([&](int tile) { look_ahead(program.time(i) * batch + share.stream(tile, slot)); });
  }

  // A slot with no stream may read what that stream's own thread is replacing, and drops it.
  __device__ __forceinline__ void request(int row) {
    NERV_UNROLL
    for (int k = 0; k < S::kReads; ++k) reads[k] = *near(phase.reads[k], row, share.unit + unit);
  }

  __device__ __forceinline__ void look_ahead(int row) const { prefetch_line(near(distant_, row, 0)); }

  // For the iterations from `first` on. A slot with no stream is never live.
  __device__ __forceinline__ void fetch_flags(int first) const {
    const Schedule& schedule = program_.schedule;
    uint8_t* to = flags_ + unit;
    __syncwarp();
    share.each_tile([&](int tile) {
      Flags fetched[kFlagSteps / kUnits];
      NERV_UNROLL
      for (int i = 0; i < kFlagSteps / kUnits; ++i) {
        const int t = program_.time(min(first + i * kUnits + unit, schedule.steps - 1));
        fetched[i] = schedule.flags(t, share.stream(tile, slot));
      }
      NERV_UNROLL
      for (int i = 0; i < kFlagSteps / kUnits; ++i)
        to[i * kUnits] = (fetched[i].live & share.has(tile, slot)) | fetched[i].cut << 1;
      to += kTileBytes;
    });
    __syncwarp();
  }

  __device__ Flags flags(uint32_t iteration, int tiles_before) const {
    const int bits = flags_[tiles_before * kTileBytes + iteration % kFlagSteps];
    return {(bits & 1) != 0, (bits & 2) != 0};
  }

  const Phase<T>& phase;
  const Share& share;
  T reads[kMaxReads];

 private:
  const Program<T>& program_;
  uint8_t* const flags_;
  Plane<T> distant_;
};

template <class T, int kUnits>
class CellThread : Seat<kUnits> {
  using Seat<kUnits>::index, Seat<kUnits>::slot, Seat<kUnits>::unit;
  static constexpr int kCellThreads = cell_threads(kUnits);

 public:
  static int64_t shared_bytes(int64_t tiles) { return tiles * kCellThreads * sizeof(float2); }

  // The stage that carries the output h may have another share than the one that carries the cell and the sums.
  __device__ __forceinline__ CellThread(const Program<T>& program, const Share& of_h, const Share& of_c,
                                        Signals& signals, char* memory)
      : program_(program),
        of_h_(of_h),
        of_c_(of_c),
        consumer_(signals),
        states_(reinterpret_cast<float2*>(memory) + index) {
    unit_.fixed =
        Constants<float>::from([&](int k) { return program.constants[k * program.width + of_c.unit + unit]; });
    each_state([](float& here, float& in_memory) { here = in_memory; });
  }

  template <class S>
  __device__ __forceinline__ void step(Feed<T, kUnits, S>& feed, uint32_t iteration, StepRows rows) {
    const Share& share = feed.share;
    int tiles_before = 0;
    share.each_tile([&](int tile) {
      const bool seated = share.has(tile, slot), more = tile + share.rows < share.end;
      const int stream = share.stream(tile, slot), row = rows.now + stream, u = share.unit + unit;
      float2& state = states_[tiles_before * kCellThreads];
      unit_.flags = feed.flags(iteration, tiles_before++), unit_.h = state.x, unit_.c = state.y;
      NERV_UNROLL
      for (int k = 0; k < S::kReads; ++k) compute_now(unit_.in[k] = unit_.when_live(feed.reads[k]));
      feed.request((more ? rows.now : rows.next) + share.stream(more ? tile + share.rows : share.first, slot));
      feed.look_ahead(rows.far + stream);

      consumer_.template take<S>(unit_.product);
      S::run(nerv::bit_cast<Options<float, true>>(program_.options), unit_);
      NERV_UNROLL
      for (int k = 0; k < S::kPublished; ++k) publish(near(feed.phase.writes[k], row, u), unit_.out[k], seated);
      consumer_.release();

      state = {unit_.h, unit_.c};
      NERV_UNROLL
      for (int k = S::kPublished; k < S::kWrites; ++k)
        store_if(seated && feed.phase.writes[k].stride != 0, near(feed.phase.writes[k], row, u), T(unit_.out[k]));
    });
  }

  // A thread's sums are over all its tiles, and go to the row of its first stream.
  template <int kSums>
  __device__ __forceinline__ void finish() {
    each_state([](float& here, float& in_memory) { in_memory = here; });
    if (!of_c_.has(of_c_.first, slot)) return;
    NERV_UNROLL
    for (int k = 0; k < kSums; ++k) program_.carry(kStates + k, of_c_.first + slot, of_c_.unit + unit) = unit_.sum[k];
  }

 private:
  template <class Body>
  __device__ __forceinline__ void each_state(Body body) {
    NERV_UNROLL
    for (int which = 0; which < kStates; ++which) {
      const Share& share = which ? of_c_ : of_h_;
      float2* state = states_;
      share.each_tile([&](int tile) {
        if (share.has(tile, slot))
          body(which ? state->y : state->x, program_.carry(which, tile + slot, share.unit + unit));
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
