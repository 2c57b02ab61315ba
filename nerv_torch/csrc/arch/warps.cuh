// Warps, and kernels whose warps have different jobs (warp specialisation).
#pragma once

#include "arch/traits.h"

namespace nerv {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

// Coming from a shuffle, it is known to be the same in all lanes, so branches on it need no reconvergence.
__device__ __forceinline__ int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

// setmaxnreg: a warpgroup (four warps) changes how many registers each of its threads has. On GPUs without it, every
// warp keeps the equal share that the launch bounds give it.
template <int kCount>
__device__ __forceinline__ void grow_registers() {
  if constexpr (kCompiled.has_wgmma) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void shrink_registers() {
  if constexpr (kCompiled.has_wgmma) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace nerv
