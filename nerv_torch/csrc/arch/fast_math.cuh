// Single-instruction float32 functions. The approximate ones run on the special function units and flush subnormals.
#pragma once

#include "arch/traits.h"

namespace nerv {

__device__ __forceinline__ float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

__device__ __forceinline__ float pow_approx(float base, float exponent) {
  asm("lg2.approx.ftz.f32 %0, %0; mul.f32 %0, %0, %1; ex2.approx.ftz.f32 %0, %0;" : "+f"(base) : "f"(exponent));
  return base;
}

__device__ __forceinline__ float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The larger value, or NaN if either is. For GPUs with `has_mma`.
__device__ __forceinline__ float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

}  // namespace nerv
