// Reductions among the threads that share a row: within a warp, a block or a thread block cluster.
#pragma once

#include "arch/cluster_all_gather.cuh"
#include "loops/vector.cuh"

namespace nerv {
namespace loops {

constexpr int kMaxBlockThreads = 1024;

// Merges the values of a warp's first `count` lanes. Lane 0 gets the result.
template <class S, class Merge>
__device__ __forceinline__ S merge_first_lanes(S value, int count, const Merge& merge) {
#pragma unroll 1
  for (int step = 1; step < count; step *= 2) {
    const S other = shuffle_xor(value, step);
    if ((threadIdx.x % kWarp | step) < count) value = merge(value, other);
  }
  return value;
}

struct MinOp {
  __device__ __forceinline__ int operator()(int a, int b) const { return a < b ? a : b; }
};

struct MaxOp {
  template <class A>
  __device__ __forceinline__ A operator()(A a, A b) const {
    return max_or_nan(a, b);
  }
};

// All lanes get the result. From Ampere on, a minimum or maximum is one redux.sync.
template <class R, class Merge>
__device__ __forceinline__ R warp_reduce(R value, const Merge& merge) {
  if constexpr (kCompiled.has_mma && std::is_same_v<Merge, MinOp>) {
    return __reduce_min_sync(kAllLanes, value);
  } else if constexpr (kCompiled.has_mma && std::is_same_v<Merge, MaxOp> && std::is_same_v<R, float>) {
    // With the magnitude bits of negative values flipped, floats order as integers do. max_or_nan's NaN is the largest.
    const auto flip = [](int bits) { return bits ^ (bits >> 31 & INT32_MAX); };
    return __int_as_float(flip(__reduce_max_sync(kAllLanes, flip(__float_as_int(value)))));
  } else {
    NERV_UNROLL
    for (int step = kWarp / 2; step > 0; step /= 2) value = merge(value, shuffle_xor(value, step));
    return value;
  }
}

// The blockDim.x threads of one threadIdx.y, where blockDim.x is a power of two of at most 32.
struct SubwarpGroup {
  // All threads get the result.
  template <class R, class Merge>
  static __device__ __forceinline__ R reduce(R value, R, const Merge& merge) {
#pragma unroll 1
    for (unsigned step = blockDim.x / 2; step > 0; step /= 2) value = merge(value, shuffle_xor(value, step));
    return value;
  }

  static __device__ __forceinline__ void synchronize() { __syncwarp(); }
};

// The same, where blockDim.x may also be any multiple of 32.
class ThreadGroup {
 public:
  template <class R, class Merge>
  __device__ __forceinline__ R reduce(R value, R identity, const Merge& merge) {
    if (blockDim.x < kWarp) return SubwarpGroup::reduce(value, identity, merge);
    value = warp_reduce(value, merge);
    if (blockDim.x == kWarp) return value;
    const unsigned warps = blockDim.x / kWarp, lane = threadIdx.x % kWarp;
    R* const warp_results = reinterpret_cast<R*>(buffer(parity_ ^= 1)) + threadIdx.y * warps;
    if (lane == 0) warp_results[threadIdx.x / kWarp] = value;
    __syncthreads();
    return warp_reduce(lane < warps ? warp_results[lane] : identity, merge);
  }

  static __device__ __forceinline__ void synchronize() { blockDim.x <= kWarp ? __syncwarp() : __syncthreads(); }

 private:
  // With double buffering, each reduction needs only one barrier.
  static __device__ __forceinline__ void* buffer(int parity) {
    __shared__ double buffers[2][kMaxBlockThreads / kWarp];
    return buffers[parity];
  }

  int parity_ = 0;
};

// Merges one value from each block of a cluster, after `prepare_cluster_all_gather`. All threads get the result.
template <class S, class Merge>
__device__ __forceinline__ S cluster_reduce(S value, unsigned rank, unsigned blocks, const Merge& merge) {
  value = cluster_all_gather(value, rank, blocks);
#pragma unroll 1
  for (unsigned step = 1; step < blocks; step *= 2) value = merge(value, shuffle_xor(value, step));
  return value;
}

}  // namespace loops
}  // namespace nerv
