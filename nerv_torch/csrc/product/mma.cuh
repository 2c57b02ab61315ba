// Warp-level tensor core products for sm_80 and up. A float operand is read as tf32.
#pragma once

#include "common/scalar.h"

namespace nerv {

// sums[16 x 8] += a[16 x 32 bytes] @ b[32 bytes x 8]. With g = lane / 4 and q = lane % 4, a lane holds:
//   a: word q of row g, word q of row g + 8, word q + 4 of row g, word q + 4 of row g + 8
//   b: words q and q + 4 of column g
//   sums: columns 2q and 2q + 1 of row g, then of row g + 8
template <class T>
__device__ __forceinline__ void mma(float (&sums)[4], const uint4& a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define NERV_MMA(shape, type)                                      \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, float>) NERV_MMA("m16n8k8", "tf32");
  if constexpr (std::is_same_v<T, Half>) NERV_MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<T, BFloat16>) NERV_MMA("m16n8k16", "bf16");
#undef NERV_MMA
#endif
}

// Tensor cores ignore a float's low 13 bits, which would bias every product towards zero.
__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t bits = 0;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits & 0xffffe000;
}

}  // namespace nerv
