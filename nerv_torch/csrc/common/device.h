// What launchers need from the device that this file is being compiled for.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include "common/check.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>

#include "arch/traits.h"
#endif

namespace nerv {

#ifdef __CUDACC__

inline void check_cuda(cudaError_t status) { NERV_CHECK(status == cudaSuccess, "CUDA: ", cudaGetErrorString(status)); }

// Torch's current stream on the op's device.
cudaStream_t current_stream();

#else

inline int thread_count() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return static_cast<int>(count);
}

// Runs `body(begin, end)` on torch's threads, over pieces of [0, count) of at least `grain`. `body` must not throw.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (count <= 0) return;
  const auto piece = [](int64_t begin, int64_t end, void* erased) { (*static_cast<const Body*>(erased))(begin, end); };
  torch_parallel_for(0, count, grain, piece, const_cast<Body*>(&body));
}

#endif

}  // namespace nerv
