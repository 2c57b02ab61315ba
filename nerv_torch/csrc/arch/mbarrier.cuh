// mbarriers, from Ampere on: how warps hand buffers to each other, and how asynchronous copies report their end.
#pragma once

#include <cuda/ptx>

#include "arch/memory.cuh"

namespace nerv {

namespace ptx = cuda::ptx;

// Lives in shared memory. A phase completes when all its threads have arrived and all its expected bytes have landed.
// Phases are counted from 0, and a wait for phase -1 returns at once.
class Mbarrier {
 public:
  __device__ void init(uint32_t threads) {
    ptx::mbarrier_init(&state_, threads);
    fence_proxy_async();
  }

  __device__ void arrive() { ptx::mbarrier_arrive(&state_); }

  // Arrives when this thread's earlier cp.async copies have landed.
  __device__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives, and makes the phase wait for that many bytes from TMA or another block too. Needs clusters.
  __device__ void arrive_expecting(uint32_t bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &state_, bytes);
  }

  // try_wait suspends the warp, and test_wait, which is all that Ampere has, spins.
  __device__ void wait(uint32_t phase) {
    if constexpr (kCompiled.has_clusters) {
      while (!ptx::mbarrier_try_wait_parity(&state_, phase & 1));
    } else {
      while (!ptx::mbarrier_test_wait_parity(&state_, phase & 1));
    }
  }

  // For a long wait, in which a spinning warp would take issue slots and shared memory bandwidth from working ones.
  __device__ void wait_idly(uint32_t phase) {
    if constexpr (kCompiled.has_clusters) {
      wait(phase);
    } else {
      while (!ptx::mbarrier_test_wait_parity(&state_, phase & 1)) __nanosleep(100);
    }
  }

  // Also orders what other blocks have written to this one's shared memory. A plain acquire at cluster scope would
  // invalidate L1 as well. The fence is no instruction at all, so toolkits that lack it give the same code.
  __device__ void wait_for_cluster(uint32_t phase) {
    wait(phase);
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#endif
  }

  __device__ uint64_t* address() { return &state_; }

 private:
  uint64_t state_;
};

}  // namespace nerv
