// cp.async: copies from global to shared memory that hold no registers. Before Ampere they are a load and a store.
#pragma once

#include "arch/memory.cuh"
#include "common/view.h"

namespace nerv {

// Starts a copy of aligned bytes.
template <int kBytes = 16>
__device__ __forceinline__ void cp_async(const void* from, void* to) {
  if constexpr (kCompiled.has_mma && kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
  } else if constexpr (kCompiled.has_mma && kBytes >= 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(kBytes)
                 : "memory");
  } else {
    *static_cast<Pack<char, kBytes>*>(to) = *static_cast<const Pack<char, kBytes>*>(from);
  }
}

// Copies the first `bytes` of 16, and fills the rest with zeros. From Ampere on.
__device__ __forceinline__ void cp_async_zero_fill(const void* from, uint32_t to, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Closes a group of copies.
__device__ __forceinline__ void cp_async_commit() {
  if constexpr (kCompiled.has_mma) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for this thread's groups of copies, except the last kPending.
template <int kPending>
__device__ __forceinline__ void cp_async_wait_group() {
  if constexpr (kCompiled.has_mma) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void cp_async_wait_all() {
  if constexpr (kCompiled.has_mma) asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace nerv
