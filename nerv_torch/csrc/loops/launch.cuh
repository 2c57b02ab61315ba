// Launches on torch's current stream, and their scratch memory.
#pragma once

#include "arch/dependent_launch.cuh"
#include "common/device.h"
#include "common/tensor.h"

namespace nerv {
namespace loops {

// Temporary memory for `count` values on the current GPU, from torch's caching allocator.
template <class S>
class Workspace {
 public:
  explicit Workspace(int64_t count) {
    if (count == 0) return;
    const int64_t bytes = count * sizeof(S), stride = 1;
    AtenTensorHandle made = nullptr;
    aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(), aoti_torch_device_type_cuda(),
                             current_gpu().index, &made);
    NERV_CHECK(made, "out of memory for a workspace of ", bytes, " bytes");
    tensor_ = Tensor(made);
  }

  S* data() const { return static_cast<S*>(tensor_.address()); }

 private:
  Tensor tensor_;
};

// The static shared memory that a kernel may declare beside its dynamic shared memory.
constexpr int kStaticSharedBytes = 4 << 10;

inline int most_shared_bytes() { return current_gpu().shared_bytes_per_block - kStaticSharedBytes; }

// A launch configuration with its attributes: `Launch(grid, threads).cooperative().run(kernel, args...)`.
class Launch {
 public:
  Launch(dim3 grid, dim3 threads, size_t shared_bytes = 0) : grid_(grid), threads_(threads), bytes_(shared_bytes) {}

  Launch& in_clusters(unsigned size) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {size, 1, 1};
    return *this;
  }

  // A cooperative launch starts only once all its blocks fit on the GPU, so they can wait for each other.
  Launch& cooperative() {
    add(cudaLaunchAttributeCooperative).cooperative = 1;
    return *this;
  }

  // A programmatic dependent launch, on GPUs that have it, starts while the kernel before it still runs. The kernel
  // must call `wait_for_prior_grid` before it touches memory that an unfinished kernel may use.
  Launch& programmatic_dependent() {
    if (current_gpu().has_clusters)
      add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
    return *this;
  }

  template <class... Parameters, class... Arguments>
  void run(void (*kernel)(Parameters...), const Arguments&... args) {
    const cudaLaunchConfig_t config = configure(kernel);
    const cudaError_t status = grid_.x > 0 ? cudaLaunchKernelEx(&config, kernel, args...) : cudaSuccess;
    if (status == cudaErrorNoKernelImageForDevice) current_gpu();  // raises an error that names the unsupported GPU
    check_cuda(status);
  }

  template <class Kernel>
  int resident_clusters(Kernel kernel) {
    const cudaLaunchConfig_t config = configure(kernel);
    int count = 0;
    check_cuda(cudaOccupancyMaxActiveClusters(&count, kernel, &config));
    return count;
  }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[count_].id = id;
    return attributes_[count_++].val;
  }

  // More than 48 KB needs an opt-in. We opt in to the maximum, so that another host thread cannot lower the limit.
  template <class Kernel>
  cudaLaunchConfig_t configure(Kernel kernel) {
    if (cudaFuncAttributes has; bytes_ + kStaticSharedBytes > 48 << 10) {
      check_cuda(cudaFuncGetAttributes(&has, kernel));
      const int all = current_gpu().shared_bytes_per_block - has.sharedSizeBytes;
      if (has.maxDynamicSharedSizeBytes < all)
        check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, all));
    }
    return {grid_, threads_, bytes_, current_stream(), attributes_, count_};
  }

  dim3 grid_, threads_;
  size_t bytes_;
  cudaLaunchAttribute attributes_[3];
  unsigned count_ = 0;
};

inline dim3 grid_of(int64_t blocks) {
  NERV_CHECK(blocks <= INT32_MAX, "the input needs ", blocks, " blocks, more than a grid can have");
  return static_cast<unsigned>(blocks);
}

template <class Kernel, class... Arguments>
void launch(Kernel kernel, int64_t blocks, dim3 threads, size_t shared_bytes, const Arguments&... args) {
  Launch(grid_of(blocks), threads, shared_bytes).run(kernel, args...);
}

// A kernel of one wave is mostly launch latency, which a programmatic dependent launch hides.
template <class Kernel, class... Arguments>
void launch_dependent(Kernel kernel, int64_t blocks, dim3 threads, size_t shared_bytes, const Arguments&... args) {
  Launch grid(grid_of(blocks), threads, shared_bytes);
  if (blocks <= 4 * current_gpu().sm_count) grid.programmatic_dependent();
  grid.run(kernel, args...);
}

}  // namespace loops
}  // namespace nerv
