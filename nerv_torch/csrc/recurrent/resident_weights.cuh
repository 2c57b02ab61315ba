// An MMA warp's weights, which stay on the SM for the whole sequence: some fragments in registers, and the others in
// slots of shared memory. Fragments are numbered chunk by chunk, and within a chunk by their tile of 16 rows.
#pragma once

#include "recurrent/fragment.cuh"

namespace nerv::recurrent {

template <class T, int kTiles, int kResident>
struct ResidentWeights {
  Fragment registers[kResident];
  uint4* shared;

  // Which are in registers, a bit for each. They are spread evenly over the first `chunks`, so that the tensor cores
  // have work while shared memory is read.
  static constexpr NERV_HD uint32_t spread_over(int chunks) {
    const int all = chunks * kTiles, count = all < kResident ? all : kResident;
    uint32_t bits = 0;
    for (int r = 1; r <= count; ++r) bits |= 1u << (r * all - 1) / count;
    return bits;
  }

  __device__ uint4& in_slot(int slot, int half) const { return shared[(slot * 2 + half) * kWarp]; }

  // `first_row(m)` starts tile m in `weight`. Of the `run` of chunks from `first_chunk` on, `slots` fragments go to
  // shared memory, and those with a bit in `resident` to registers.
  template <bool kByRows, class FirstRow>
  __device__ __forceinline__ void load(const View<const T>& weight, FirstRow first_row, int first_chunk, int run,
                                       int slots, uint32_t resident) {
    // Takes the first fragment of `left`. Where there is none, reading the last keeps the loads free of branches.
    const auto take = [&](uint64_t& left, Fragment& fragment) {
      const uint32_t f = min(__ffsll(left) - 1u, run * kTiles - 1u);
      load_fragment<kByRows>(weight, first_row(f % kTiles), first_chunk + f / kTiles, fragment);
      left &= left - 1;
    };
    constexpr int kAtOnce = kResident > 4 ? 10 : 6;  // a second stage has fewer registers to spare
    uint64_t left = ~uint64_t{resident};             // an SM holds fewer than 64 for each warp
#pragma unroll 1
    for (int slot = 0; slot < slots; slot += kAtOnce) {
      Fragment fragments[kAtOnce];
      NERV_UNROLL
      for (int i = 0; i < kAtOnce; ++i) take(left, fragments[i]);
      NERV_UNROLL
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        if (slot + i / 2 < slots) in_slot(slot + i / 2, i % 2) = fragments[i / 2][i % 2];
      }
    }
    left = resident;
    NERV_UNROLL
    for (int r = 0; r < kResident; ++r) take(left, registers[r]);
  }
};

}  // namespace nerv::recurrent
