// Hand-overs between warps, between the blocks of a cluster, and from the copy engine. Hopper only.
#pragma once

#include "common/ptx.cuh"

namespace nerv {

// A barrier in shared memory that counts threads and the bytes of copies. It is used in rounds.
class Arrival {
 public:
  __device__ void open(int threads) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(shared_address(this)),
                 "r"(threads)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives, and makes the round wait for that many bytes too.
  __device__ void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  __device__ void wait(int round) const {
    for (uint32_t done = 0; !done;) {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2; selp.b32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(round & 1)
          : "memory");
    }
  }

  // Also orders what other blocks have written to this one's shared memory. A plain acquire at cluster scope would
  // empty L1 as well. The fence is no instruction at all, so toolkits that lack it give the same code.
  __device__ void wait_for_cluster(int round) const {
    wait(round);
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#endif
  }

 private:
  uint64_t state_;
};

}  // namespace nerv
