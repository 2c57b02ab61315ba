// Single instructions that kernels of several kinds use.
#pragma once

#include <cstdint>

namespace nerv {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Asks the L2 cache for the line at an address.
__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Keeps what Hopper's copy engine does next behind this thread's loads and stores of shared memory.
__device__ __forceinline__ void fence_for_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace nerv
