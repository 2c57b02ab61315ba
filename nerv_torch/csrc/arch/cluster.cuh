// Thread block clusters and their distributed shared memory. For GPUs with `has_clusters`.
#pragma once

#include "arch/mbarrier.cuh"

namespace nerv {

// The two halves of a cluster barrier. It is relaxed: ordering memory would cost a fence at GPU scope.
__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Lets other blocks use the mbarriers that this thread has initialised, after the next cluster barrier.
__device__ __forceinline__ void fence_mbarrier_init() {
  ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
}

// The address of the same shared variable in block `rank` of the cluster.
__device__ __forceinline__ uint32_t in_block(const void* here, uint32_t rank) {
  uint32_t there;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(shared_address(here)), "r"(rank));
  return there;
}

// In both, `to` and `landed` stand for the same variables in block `rank`, and `landed` is told of the bytes.
__device__ __forceinline__ void send_to_block(uint32_t rank, float value, float* to, Mbarrier& landed) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(in_block(to, rank)),
               "f"(value), "r"(in_block(&landed, rank))
               : "memory");
}

__device__ __forceinline__ void send_to_block(uint32_t rank, const void* from, int bytes, void* to, Mbarrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   in_block(to, rank)),
               "r"(shared_address(from)), "r"(bytes), "r"(in_block(&landed, rank))
               : "memory");
}

}  // namespace nerv
