// mma.sync, a warp's tensor core instruction, for GPUs with `has_mma`. A float operand is read as tf32.
#pragma once

#include "arch/memory.cuh"

namespace nerv {

// accumulator[16 x 8] += a[16 x 32 bytes] @ b[32 bytes x 8]. With g = lane / 4 and q = lane % 4, a lane holds:
//   a: word q of row g, word q of row g + 8, word q + 4 of row g, word q + 4 of row g + 8
//   b: words q and q + 4 of column g
//   accumulator: columns 2q and 2q + 1 of row g, then of row g + 8
template <class T>
__device__ __forceinline__ void mma(float (&accumulator)[4], const uint4& a, uint32_t b0, uint32_t b1) {
#define NERV_MMA(shape, type)                                                                  \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                                  \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                             \
      : "+f"(accumulator[0]), "+f"(accumulator[1]), "+f"(accumulator[2]), "+f"(accumulator[3]) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, float>) NERV_MMA("m16n8k8", "tf32");
  if constexpr (std::is_same_v<T, Half>) NERV_MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<T, BFloat16>) NERV_MMA("m16n8k16", "bf16");
#undef NERV_MMA
}

// Four matrices of 8 rows by 16 bytes from shared memory. Lane l names row l % 8 of matrix l / 8, and gets word q of
// row g of each. kTransposed transposes them as 16-bit elements.
template <bool kTransposed>
__device__ __forceinline__ uint4 ldmatrix(const void* row) {
  uint4 words;
#define NERV_LDMATRIX(option)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)              \
               : "r"(shared_address(row))                                                \
               : "memory")
  if constexpr (kTransposed) NERV_LDMATRIX(".trans");
  if constexpr (!kTransposed) NERV_LDMATRIX("");
#undef NERV_LDMATRIX
  return words;
}

// Tensor cores ignore a float's low 13 bits, which would bias every product towards zero. Ampere can round ties only
// away from zero. The low bits of the result are unspecified.
__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t bits;
  if constexpr (kCompiled.has_clusters) {
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  } else {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  }
  return bits;
}

// For a GEMM's main loop before Hopper, where that conversion takes two instructions and a predicate. This adds 0.35 to
// 0.7 of a tf32 ulp for the tensor cores to cut off, which is as free of bias, with 6% more noise. Exact values stay.
__device__ __forceinline__ uint32_t nudge_to_tf32(float value) { return __float_as_uint(value * (1 + 0x1.62p-12f)); }

constexpr uint32_t kTf32Bits = 0xffffe000;

// Two adjacent elements of a tensor core operand: a word of 16-bit values, or two words of tf32.
template <class T>
__device__ __forceinline__ auto to_operand(float first, float second) {
  if constexpr (sizeof(T) == 4) {
    return uint2{round_to_tf32(first) & kTf32Bits, round_to_tf32(second) & kTf32Bits};
  } else if constexpr (!kCompiled.has_mma) {
    return T(first).x | uint32_t{T(second).x} << 16;
  } else {
    uint32_t word;
    if constexpr (std::is_same_v<T, Half>)
      asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
    else
      asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
    return word;
  }
}

}  // namespace nerv
