// A MMA warp's weights, which stay on the SM for the whole sequence.
//
// They are the tensor cores' large operand: kTiles tiles of 16 rows, by the warp's run of chunks of the summed axis. A
// lane reads 16 adjacent bytes of a chunk, which permutes that axis; the weights are loaded with the same permutation.
#pragma once

#include "recurrent/poller.cuh"

namespace nerv::recurrent {

// One tile by one chunk, for two instructions: 1 KB, or 8 registers of a warp. They are numbered chunk by chunk.
using Fragment = uint4[2];

// Rows `row` and `row + 1` become the instruction's rows g and g + 8, so that a lane's loads are at least a word wide
// whether the weight's rows or its columns are contiguous.
template <bool kByRows, class T>
__device__ __forceinline__ void load_fragment(const View<const T>& weight, int row, int column, bool real,
                                              Fragment& fragment) {
  const Plane<const T> plane{weight.data, static_cast<int>(kByRows ? weight.row_stride : weight.col_stride)};
  uint4 upper, lower;
  if constexpr (kByRows) {
    upper = __ldg(reinterpret_cast<const uint4*>(near(plane, row, column)));
    lower = __ldg(reinterpret_cast<const uint4*>(near(plane, row + 1, column)));
  } else {
    const auto word = [&](int w, uint32_t& above, uint32_t& below) {
      if constexpr (sizeof(T) == 4) {
        const uint2 pair = __ldg(reinterpret_cast<const uint2*>(near(plane, column + w, row)));
        above = pair.x, below = pair.y;
      } else {
        const uint32_t left = __ldg(reinterpret_cast<const uint32_t*>(near(plane, column + 2 * w, row)));
        const uint32_t right = __ldg(reinterpret_cast<const uint32_t*>(near(plane, column + 2 * w + 1, row)));
        above = __byte_perm(left, right, 0x5410), below = __byte_perm(left, right, 0x7632);
      }
    };
    word(0, upper.x, lower.x), word(1, upper.y, lower.y), word(2, upper.z, lower.z), word(3, upper.w, lower.w);
  }
  const auto rounded = [&](uint32_t word) {
    return !real ? 0 : sizeof(T) == 4 ? round_to_tf32(__uint_as_float(word)) : word;
  };
  fragment[0] = {rounded(upper.x), rounded(lower.x), rounded(upper.y), rounded(lower.y)};
  fragment[1] = {rounded(upper.z), rounded(lower.z), rounded(upper.w), rounded(lower.w)};
}

// kResident fragments are in registers, and the others in the slots of shared memory.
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

  static constexpr NERV_HD int slots(int run) { return run * kTiles > kResident ? run * kTiles - kResident : 0; }

  __device__ uint4& in_slot(int slot, int half) const { return shared[slot * 64 + half * 32]; }

  // `first_row(m)` starts tile m in `weight`. The run starts at `column`, and is zero before `real_from`.
  template <bool kByRows, class FirstRow>
  __device__ __forceinline__ void load(const View<const T>& weight, FirstRow first_row, int column, int real_from,
                                       int run, uint32_t resident) {
    // Takes the first fragment of `left`. Where there is none, reading the last keeps the loads free of branches.
    const auto take = [&, lane = threadIdx.x % 32](uint64_t& left, Fragment& fragment) {
      const uint32_t f = min(__ffsll(left) - 1u, run * kTiles - 1u);
      const int mine = column + f / kTiles * kChunk<T> + lane % 4 * (kChunk<T> / 4);
      load_fragment<kByRows>(weight, first_row(f % kTiles) + lane / 4 * 2, mine, mine >= real_from, fragment);
      left &= left - 1;
    };
    constexpr int kAtOnce = kResident > 4 ? 10 : 6;  // a second stage has fewer registers to spare
    uint64_t left = ~uint64_t{resident};             // an SM holds fewer than 64 for each warp
#pragma unroll 1
    for (int slot = 0; slot < slots(run); slot += kAtOnce) {
      Fragment fragments[kAtOnce];
      NERV_UNROLL
      for (int i = 0; i < kAtOnce; ++i) take(left, fragments[i]);
      NERV_UNROLL
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        if (slot + i / 2 < slots(run)) in_slot(slot + i / 2, i % 2) = fragments[i / 2][i % 2];
      }
    }
    left = resident;
    NERV_UNROLL
    for (int r = 0; r < kResident; ++r) take(left, registers[r]);
  }
};

}  // namespace nerv::recurrent
