// cp.async.bulk: one thread has TMA move a contiguous range of bytes. For GPUs with `has_clusters`. Addresses and sizes
// are multiples of 16 bytes. These are plain PTX because most ops include them, and <cuda/ptx> is slow to compile.
#pragma once

#include "arch/memory.cuh"

namespace nerv {

// From global memory into the L2 cache.
__device__ __forceinline__ void bulk_prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// From shared to global memory. Returns once the source has been read, so the block may then exit.
__device__ __forceinline__ void bulk_store(const void* from, int bytes, void* to) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes)
      : "memory");
}

}  // namespace nerv
