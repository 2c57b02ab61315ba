// The device side of programmatic dependent launch. On GPUs without it, kernels never overlap and these do nothing.
#pragma once

#include "arch/traits.h"

namespace nerv {

// If the next kernel is a programmatic dependent, it may start once every block of this one has come here.
__device__ __forceinline__ void launch_dependents() {
  if constexpr (kCompiled.has_clusters) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// Waits until the kernel before this one has ended. It also lets the next kernel start, whose own wait then lasts
// until this one has ended.
__device__ __forceinline__ void wait_for_prior_grid() {
  launch_dependents();
  if constexpr (kCompiled.has_clusters) asm volatile("griddepcontrol.wait;" ::: "memory");
}

}  // namespace nerv
