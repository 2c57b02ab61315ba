// Recurrent weights as operand A of mma.sync, for the loops that keep them on the SM.
//
// K is cut into chunks of 64 bytes, and a lane takes 16 adjacent bytes of a chunk. That permutes K, which does no harm
// because the lane reads the same 16 bytes of operand B.
#pragma once

#include "arch/mma.cuh"
#include "arch/warps.cuh"
#include "recurrent/program.h"

namespace nerv::recurrent {

template <class T>
constexpr int kChunk = 64 / sizeof(T);

// 16 rows by one chunk, for two instructions: 1 KB, or 8 registers of a warp.
using Fragment = uint4[2];
constexpr int kFragmentBytes = sizeof(Fragment) * kWarp;

// The fragment at `first_row` and `chunk` of `weight`, whose rows or columns are contiguous. Past K it is zero.
// Rows 2g and 2g + 1 become the instruction's rows g and g + 8, so that a lane's loads are at least a word wide in
// either layout, and a lane's accumulators are for adjacent units.
template <bool kByRows, class T>
__device__ __forceinline__ void load_fragment(const View<const T>& weight, int first_row, int chunk,
                                              Fragment& fragment) {
  const Plane<const T> plane{weight.data, static_cast<int>(kByRows ? weight.row_stride : weight.col_stride)};
  const int lane = threadIdx.x % kWarp, chunks = static_cast<int>(weight.cols) / kChunk<T>;
  const int row = first_row + lane / 4 * 2, column = min(chunk, chunks - 1) * kChunk<T> + lane % 4 * (kChunk<T> / 4);
  uint4 upper, lower;
  if constexpr (kByRows) {
    upper = __ldg(reinterpret_cast<const uint4*>(plane.at32(row, column)));
    lower = __ldg(reinterpret_cast<const uint4*>(plane.at32(row + 1, column)));
  } else {
    const auto word = [&](int w, uint32_t& above, uint32_t& below) {
      if constexpr (sizeof(T) == 4) {
        const uint2 pair = __ldg(reinterpret_cast<const uint2*>(plane.at32(column + w, row)));
        above = pair.x, below = pair.y;
      } else {
        const uint32_t left = __ldg(reinterpret_cast<const uint32_t*>(plane.at32(column + 2 * w, row)));
        const uint32_t right = __ldg(reinterpret_cast<const uint32_t*>(plane.at32(column + 2 * w + 1, row)));
        above = __byte_perm(left, right, 0x5410), below = __byte_perm(left, right, 0x7632);
      }
    };
    word(0, upper.x, lower.x), word(1, upper.y, lower.y), word(2, upper.z, lower.z), word(3, upper.w, lower.w);
  }
  const auto rounded = [&](uint32_t word) {
    return chunk >= chunks ? 0 : sizeof(T) == 4 ? round_to_tf32(__uint_as_float(word)) : word;
  };
  fragment[0] = {rounded(upper.x), rounded(lower.x), rounded(upper.y), rounded(lower.y)};
  fragment[1] = {rounded(upper.z), rounded(lower.z), rounded(upper.w), rounded(lower.w)};
}

// `load_fragment` has 32-bit offsets.
template <class T>
bool offsets_fit_32_bits(const View<const T>& weight) {
  return std::max(weight.rows * weight.row_stride, weight.cols * weight.col_stride) <= UINT32_MAX;
}

}  // namespace nerv::recurrent
