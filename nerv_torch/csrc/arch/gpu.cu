// Finds out what each GPU can do, for the launchers and for Python.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "common/device.h"

namespace nerv {
namespace {

// Never launched. A library holds code for several architectures, and the driver picks one. The launch bounds, which
// the host can read back, tell which.
__global__ void __launch_bounds__(32 * (kCompiledRow + 1)) probe_kernel() {}

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, which, index));
  return value;
}

// Both SMs of a pair must lie in one GPC, and a partitioned GPU may have GPCs of an odd size.
int count_paired_sms(int shared_bytes) {
  check_cuda(cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  cudaLaunchAttribute pairs{cudaLaunchAttributeClusterDimension};
  pairs.val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t one_block_per_sm{2, 32, static_cast<size_t>(shared_bytes), nullptr, &pairs, 1};
  int clusters = 0;
  check_cuda(cudaOccupancyMaxActiveClusters(&clusters, probe_kernel, &one_block_per_sm));
  return 2 * clusters;
}

// `index` is the current device.
Gpu inspect(int index) {
  const int architecture =
      10 * attribute(cudaDevAttrComputeCapabilityMajor, index) + attribute(cudaDevAttrComputeCapabilityMinor, index);
  cudaFuncAttributes probe;
  if (const cudaError_t status = cudaFuncGetAttributes(&probe, probe_kernel); status != cudaSuccess) {
    cudaGetLastError();
    fail({"the CUDA library cannot run on GPU ", index, " (sm_", architecture, "): ", cudaGetErrorString(status)});
  }
  Gpu gpu{kTraits[probe.maxThreadsPerBlock / 32 - 1], index};
  gpu.architecture = architecture;
  gpu.threads_per_sm = attribute(cudaDevAttrMaxThreadsPerMultiProcessor, index);
  gpu.sm_count = attribute(cudaDevAttrMultiProcessorCount, index);
  gpu.shared_bytes_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
  gpu.paired_sms = gpu.has_clusters ? count_paired_sms(gpu.shared_bytes_per_block) : 0;

  // The build has checked the variable, and compiled that card's instructions.
  const char* emulated = std::getenv("NERV_TORCH_EMULATE");
  if (emulated && std::sscanf(emulated, "sm_%d", &gpu.architecture) == 1) {
    const Traits& card = kTraits[traits_row(gpu.architecture)];
    gpu.threads_per_sm = std::min(gpu.threads_per_sm, card.threads_per_sm);
    gpu.sm_count = std::min(gpu.sm_count, card.sm_count), gpu.paired_sms = std::min(gpu.paired_sms, card.sm_count);
    gpu.shared_bytes_per_block = std::min(gpu.shared_bytes_per_block, card.shared_bytes_per_block);
  }
  return gpu;
}

}  // namespace

// Each GPU is inspected at its first use, so one that the library cannot serve is no obstacle to the others.
const Gpu& current_gpu() {
  static std::atomic<const Gpu*> known[128];  // torch's device index is an int8
  int index = 0;
  check_cuda(cudaGetDevice(&index));
  if (!known[index]) known[index] = new Gpu(inspect(index));  // racing threads find the same facts
  return *known[index];
}

// For extension/gpu.py: writes the current GPU's facts in the order of its fields, or returns an error message.
extern "C" __attribute__((visibility("default"))) const char* nerv_describe_gpu(int* facts) {
  current_op() = "nerv_torch";
  try {
    const Gpu& gpu = current_gpu();
    for (int fact : {gpu.architecture, int{gpu.has_mma}, int{gpu.has_clusters}, int{gpu.has_wgmma}, gpu.sm_count,
                     gpu.shared_bytes_per_block})
      *facts++ = fact;
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string message;
    return (message = error.what()).c_str();
  }
}

}  // namespace nerv
