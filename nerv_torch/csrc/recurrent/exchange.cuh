// How the blocks of the persistent kernel hand each other a step's vector: with no barrier, flag or fence.
//
// The vector's history has to be kept for the weight gradients anyway. Before the launch all of it is set to
// kUnwritten, a NaN that no conversion produces. Each 32-bit word is then written once, and readers poll the data
// itself. A word is its own flag and nothing is ever reused, so relaxed accesses are enough: the PTX memory model makes
// each word of a vector access atomic, and nothing depends on the order of two words.
#pragma once

#include "arch/mma.cuh"
#include "arch/warps.cuh"

namespace nerv::recurrent {

constexpr uint32_t kUnwritten = 0xffffffff;
constexpr int kMostPolls = 1 << 25;  // A wait of many seconds can only be a bug, and aborts.

// The whole warp calls this, with neighbouring lanes at neighbouring addresses.
template <class T>
__device__ __forceinline__ void publish(T* to, float value, bool wanted) {
  uint32_t word;
  if constexpr (sizeof(T) == 4) {
    word = round_to_tf32(value) & kTf32Bits;
  } else {
    word = to_operand<T>(value, __shfl_down_sync(kAllLanes, value, 1));
    wanted = wanted && threadIdx.x % 2 == 0;
  }
  if (wanted) store_relaxed(to, word);
}

template <int kCount>
__device__ __forceinline__ bool is_missing(const uint4* words) {
  uint32_t left = 0, right = 0;
  NERV_UNROLL
  for (int j = 0; j < kCount; ++j)
    left = max(max(left, words[j].x), words[j].y), right = max(max(right, words[j].z), words[j].w);
  return max(left, right) == kUnwritten;
}

}  // namespace nerv::recurrent
