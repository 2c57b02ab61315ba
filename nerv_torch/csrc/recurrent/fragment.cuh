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

// Compact fragments: tf32 weights in half the space. tf32 and fp16 have the same 10 bits of mantissa, and differ only
// in their range. So each row is scaled by a power of two that brings its largest weight to the top of fp16's range.
// That is exact for every weight above 2^-28 of the largest, and off by at most 2^-39 of the largest for the others.

// For a row whose largest finite weight has these exponent bits. The scale stops at 2^54, so that accumulators keep
// most of their range.
__device__ __forceinline__ float compact_scale(uint32_t largest) {
  return __uint_as_float((127 + 14 + 127 - clamp(largest >> 23, 127u - 40, 254u)) << 23);
}

// A division would branch, and ptxas would then keep nothing of the time loop in uniform registers.
__device__ __forceinline__ float inverse_power_of_two(float scale) {
  return __uint_as_float((2 * 127 << 23) - __float_as_uint(scale));
}

// `scales` are for the upper and the lower row.
__device__ __forceinline__ uint2 compact(const uint4& words, float2 scales) {
  const auto pair = [&](uint32_t upper, uint32_t lower) {
    return to_operand<Half>(__uint_as_float(upper & kTf32Bits) * scales.x,
                            __uint_as_float(lower & kTf32Bits) * scales.y);
  };
  return {pair(words.x, words.y), pair(words.z, words.w)};
}

// Volatile, or the compiler would expand the weights once, before the time loop.
__device__ __forceinline__ uint4 expand(const uint2& halves) {
  uint4 words;
  asm volatile(
      "{ .reg .b16 x, y, z, w; mov.b32 {x, y}, %4; mov.b32 {z, w}, %5;"
      "  cvt.f32.f16 %0, x; cvt.f32.f16 %1, y; cvt.f32.f16 %2, z; cvt.f32.f16 %3, w; }"
      : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
      : "r"(halves.x), "r"(halves.y));
  return words;
}

__device__ __forceinline__ const uint4& expand(const uint4& words) { return words; }

}  // namespace nerv::recurrent
