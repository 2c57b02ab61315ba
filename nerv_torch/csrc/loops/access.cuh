// Aligned vector loads and stores, for kernels that are limited by their instruction count.
#pragma once

#include "arch/memory.cuh"
#include "loops/lanes.h"

namespace nerv {
namespace loops {

// N elements in registers, not yet converted to float: a conversion would stall until the load returns.
template <class T, int N>
using Stored = std::conditional_t<N == 1, Lanes<T, 1>, Vector<T, N>>;

// Unlike `read` and `write` in lanes.h, these require an aligned address.
template <int N, class T>
__device__ __forceinline__ Stored<T, N> load(const T* from) {
  return *reinterpret_cast<const Stored<T, N>*>(from);
}

template <int N, class T, class Element>
__device__ __forceinline__ void store(T* to, const Element& element) {
  if constexpr (N == 1) {
    *to = static_cast<T>(element(0));
  } else {
    Vector<T, N> vector;
    vector.generate(element);
    if constexpr (sizeof vector == sizeof(uint2)) {  // one store instruction, as in Vector::store
      __stwb(reinterpret_cast<uint2*>(to), nerv::bit_cast<uint2>(vector));
    } else {
      vector.store(to);
    }
  }
}

// Moves a pointer into global memory. In an unrolled loop, a plain `+=` makes the compiler keep every multiple of the
// step in registers of its own.
template <class T>
NERV_HD void advance(T*& pointer, int64_t step) {
  pointer += step;
#ifdef __CUDA_ARCH__
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
#endif
}

}  // namespace loops
}  // namespace nerv
