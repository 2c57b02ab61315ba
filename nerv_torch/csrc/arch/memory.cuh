// Loads, stores, prefetches and fences that C++ cannot express.
#pragma once

#include "arch/traits.h"
#include "common/scalar.h"

namespace nerv {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Asks the L2 cache for the line at an address.
__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Orders this thread's ordinary accesses to shared memory before later ones by TMA, bulk copies or wgmma.
__device__ __forceinline__ void fence_proxy_async() {
  if constexpr (kCompiled.has_clusters) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The same for global memory that TMA reads next.
__device__ __forceinline__ void fence_proxy_async_global() {
  if constexpr (kCompiled.has_wgmma) asm volatile("fence.proxy.async.global;" ::: "memory");
}

// `base + count * step` in global memory. With an int step, which must be under 2^31 bytes, this is one mad.wide, where
// the compiler would spend up to four instructions.
template <class T, class Index>
__device__ __forceinline__ T* global_offset(T* base, Index count, Index step) {
  if constexpr (sizeof(Index) == 8) return base + count * step;
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(base) : "r"(int(count)), "r"(int(step * sizeof(T))));
  __builtin_assume(__isGlobal(base));
  return base;
}

// A word that other blocks may be polling.
__device__ __forceinline__ void store_relaxed(void* to, uint32_t word) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

// A predicated load from L2 of words that another block may be writing. Unless `wanted`, `words` stay as they are.
__device__ __forceinline__ void load_relaxed_if(bool wanted, const void* from, uint4& words) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;"
      "  @wanted ld.relaxed.gpu.global.v4.b32 {%0,%1,%2,%3}, [%4]; }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(from), "r"(static_cast<int>(wanted)));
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
  if constexpr (sizeof(Value) == 16) {
    const uint4 words = nerv::bit_cast<uint4>(value);
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted st.global.v4.b32 [%0], {%1,%2,%3,%4}; }" ::"l"(to),
        "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(static_cast<int>(wanted)));
  }
}

// Makes the compiler work a value out here, ahead of a wait, and not after it.
__device__ __forceinline__ void compute_now(float& value) { asm volatile("" : "+f"(value)); }

}  // namespace nerv
