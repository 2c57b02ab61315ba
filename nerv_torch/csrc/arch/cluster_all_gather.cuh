// An all-gather of one value from each block of a cluster, through distributed shared memory. For GPUs with
// `has_clusters`; CUDA declares its intrinsics for no others.
#pragma once

namespace nerv {

constexpr int kMaxClusterSize = 8;  // the portable limit

// Every thread calls this as the kernel starts. No block may write to the shared memory of one that has not started.
__device__ __forceinline__ void prepare_cluster_all_gather() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive_relaxed();
#endif
}

// Every thread then calls this once, and gets the value of block `threadIdx.x % blocks`. `blocks` is a power of two.
template <class S>
__device__ __forceinline__ S cluster_all_gather(S value, unsigned rank, unsigned blocks) {
#if __CUDA_ARCH__ >= 900
  __shared__ S values[kMaxClusterSize];
  __cluster_barrier_wait();
  if (threadIdx.x < blocks) *static_cast<S*>(__cluster_map_shared_rank(values + rank, threadIdx.x)) = value;
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  value = values[threadIdx.x & (blocks - 1)];
#endif
  return value;
}

}  // namespace nerv
