// What the GPU loops have in common: vectors in registers, and shuffles.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>

#include "arch/warps.cuh"
#include "common/divisor.h"
#include "loops/launch.cuh"
#include "loops/values.h"

namespace nerv {
namespace loops {

constexpr int kBlock = 256;

// N elements in registers. 16-bit ones stay packed in pairs until they are used: unpacking them at once would stall the
// thread on one load before it has issued the next.
template <class T, int N>
class Vector {
  static constexpr bool kPaired = sizeof(T) == 2;
  using Words = std::conditional_t<kPaired, Pack<uint32_t, N / 2>, Pack<T, N>>;

 public:
  static NERV_HD bool fits(const T* address) { return reinterpret_cast<uintptr_t>(address) % alignof(Words) == 0; }

  __device__ __forceinline__ void load(const T* from) { words_ = *reinterpret_cast<const Words*>(from); }

  // With a plain assignment, the compiler may split the vector store in order to share part of it with another branch.
  __device__ __forceinline__ void store(T* to) const {
    if constexpr (sizeof(Words) == sizeof(uint4)) {
      __stwb(reinterpret_cast<uint4*>(to), bit_cast<uint4>(words_));
    } else {
      *reinterpret_cast<Words*>(to) = words_;
    }
  }

  __device__ __forceinline__ T element(int k) const {
    if constexpr (kPaired) {
      return T(static_cast<uint16_t>(words_.at[k / 2] >> k % 2 * 16), T::from_bits());
    } else {
      return words_.at[k];
    }
  }

  __device__ __forceinline__ Value<T> operator[](int k) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(k % 2 ? words_.at[k / 2] & 0xffff0000 : words_.at[k / 2] << 16);
    } else {
      return static_cast<Value<T>>(element(k));
    }
  }

  // NaN if any element is. Paired elements are compared two at a time.
  __device__ __forceinline__ Value<T> largest() const {
    if constexpr (kCompiled.has_mma && kPaired) {
      using Two = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;
      Two two = bit_cast<Two>(words_.at[0]);
      NERV_UNROLL
      for (int i = 1; i < N / 2; ++i) two = __hmax2_nan(two, bit_cast<Two>(words_.at[i]));
      return max_or_nan(__low2float(two), __high2float(two));
    }
    Value<T> top = (*this)[0];
    NERV_UNROLL
    for (int k = 1; k < N; ++k) top = max_or_nan(top, (*this)[k]);
    return top;
  }

  // Sets element k to `f(k)`, which is a T or is rounded to one, for each k in rising order.
  template <class F>
  __device__ __forceinline__ void generate(F&& f) {
    NERV_UNROLL
    for (int k = 0; k < N; k += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        const auto low = f(k);
        words_.at[k / 2] = pair(low, f(k + 1));
      } else {
        words_.at[k] = static_cast<T>(f(k));
      }
    }
  }

 private:
  template <class V>
  static __device__ __forceinline__ uint32_t pair(V low, V high) {
    if constexpr (std::is_same_v<V, T>) {
      return __byte_perm(low.x, high.x, 0x5410);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    } else {
      return bit_cast<uint32_t>(__floats2half2_rn(low, high));
    }
  }

  Words words_;
};

template <class T, int N>
using VectorOf = Vector<std::remove_const_t<T>, N>;

// Whether every row starts where a vector of N elements can.
template <int N, class T>
bool has_aligned_rows(const View<T>& m) {
  return m.col_stride == 1 && VectorOf<T, N>::fits(m.data) && (m.rows == 1 || VectorOf<T, N>::fits(m.row(1)));
}

// __shfl_xor_sync for a value of any size.
template <class S>
__device__ __forceinline__ S shuffle_xor(const S& value, int step) {
  static_assert(sizeof(S) % 4 == 0);
  auto words = bit_cast<std::array<uint32_t, sizeof(S) / 4>>(value);
  NERV_UNROLL
  for (size_t i = 0; i < sizeof(S) / 4; ++i) words[i] = __shfl_xor_sync(kAllLanes, words[i], step);
  return bit_cast<S>(words);
}

inline int next_power_of_two(int64_t n) {
  int power = 1;
  while (power < n) power *= 2;
  return power;
}

}  // namespace loops
}  // namespace nerv
