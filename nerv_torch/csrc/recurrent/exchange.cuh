// How the blocks of the persistent kernel hand each other a step's vector: with no barrier, flag or fence.
//
// The vector's history has to be kept for the weight gradients anyway. Before the launch all of it is set to
// kUnwritten, a NaN that no conversion produces. Each 32-bit word is then written once, and readers poll the data
// itself. A word is its own flag and nothing is ever reused, so relaxed accesses are enough: the PTX memory model makes
// each word of a vector access atomic, and nothing depends on the order of two words.
#pragma once

#include "common/view.h"
#include "product/mma.cuh"

namespace nerv::recurrent {

constexpr uint32_t kUnwritten = 0xffffffff;

// The whole warp calls this, with neighbouring lanes at neighbouring addresses.
template <class T, int N>
__device__ __forceinline__ void publish(T* to, Pack<float, N> values, bool wanted) {
  uint32_t words[2];
  if constexpr (sizeof(T) == 4) {
    words[0] = round_to_tf32(values.at[0]), words[1] = round_to_tf32(values.at[N - 1]);
  } else {
    const float next = N == 2 ? values.at[N - 1] : __shfl_down_sync(~0u, values.at[0], 1);
    words[0] = T(values.at[0]).x | uint32_t{T(next).x} << 16;
    wanted = wanted && (N == 2 || threadIdx.x % 2 == 0);
  }
  if (!wanted) return;
  if constexpr (sizeof(T) * N == 8) {
    asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1,%2};" ::"l"(to), "r"(words[0]), "r"(words[1]) : "memory");
  } else {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(words[0]) : "memory");
  }
}

// A predicated store. The compiler would branch around each, and so keep a run of them from overlapping.
template <class Value>
__device__ __forceinline__ void store_if(bool wanted, void* to, Value value) {
#define NERV_STORE(type, constraint, Bits)                                                                         \
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted st.global." type " [%0], %1; }" ::"l"(to), \
               constraint(nerv::bit_cast<Bits>(value)), "r"(static_cast<int>(wanted)))
  if constexpr (sizeof(Value) == 2) NERV_STORE("b16", "h", uint16_t);
  if constexpr (sizeof(Value) == 4) NERV_STORE("b32", "r", uint32_t);
  if constexpr (sizeof(Value) == 8) NERV_STORE("b64", "l", uint64_t);
#undef NERV_STORE
}

// Makes the compiler work a value out here, ahead of a wait, and not after it.
template <class T>
__device__ __forceinline__ void pin(T*& address) {
  asm volatile("" : "+l"(address));
}
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)); }

__device__ __forceinline__ void poll(uint4& words, const void* from, bool wanted) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;"
      "  @wanted ld.relaxed.gpu.global.v4.b32 {%0,%1,%2,%3}, [%4]; }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(from), "r"(static_cast<int>(wanted)));
}

__device__ __forceinline__ bool is_missing(const uint4& words) {
  return max(max(words.x, words.y), max(words.z, words.w)) == kUnwritten;
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace nerv::recurrent
