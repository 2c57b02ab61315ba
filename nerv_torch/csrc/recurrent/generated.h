// All that a generated cell includes. ops/scan/stages.py writes its stages, and ends with NERV_CELL.
#pragma once

#include "common/logarithm.h"

#ifdef __CUDACC__
#include "recurrent/persistent.cuh"
#include "recurrent/stage_kernels_cuda.cuh"
#else
#include "recurrent/stage_kernels_cpu.h"
#endif

namespace nerv::recurrent {

// Both pass NaN on, as torch's do.
template <class F>
NERV_HD F maximum(F a, F b) {
  return (a > b) | (a != a) ? a : b;
}

template <class F>
NERV_HD F minimum(F a, F b) {
  return (a < b) | (a != a) ? a : b;
}

template <class F>
NERV_HD F reciprocal_sqrt(F x) {
#ifdef __CUDA_ARCH__
  return ::rsqrt(x);
#else
  return 1 / sqrt(x);
#endif
}

// A block of 32 units has fewer registers for each thread, and is compiled only for cells as light as an LSTM.
template <class S>
constexpr bool kSuits32Units = S::kAccumulators <= 4 && S::kRounds == 0 && S::kReads + S::kWrites + S::kStates <= 16;

template <class T, bool kOnTensorCores, class... S>
Kernels<T> kernels_of(Stages<S...> stages) {
  Kernels<T> kernels = stepped_kernels<T>(stages);
#ifdef __CUDACC__
  if constexpr (kOnTensorCores) {
    kernels.persistent16 = persistent_kernel_of<T, 16, false>(stages);
    if constexpr ((kSuits32Units<S> && ...)) kernels.persistent32 = persistent_kernel_of<T, 32, false>(stages);
    if constexpr (sizeof(T) == 4) kernels.compact = persistent_kernel_of<T, 16, true>(stages);
  }
#endif
  return kernels;
}

}  // namespace nerv::recurrent

// extension/cells.py passes the result to `nerv_add_cell` in generated.cpp.
#define NERV_CELL(T, on_tensor_cores, Forward, Backward)                              \
  extern "C" __attribute__((visibility("default"))) const void* nerv_cell_kernels() { \
    static const Kernels<T> passes[] = {kernels_of<T, on_tensor_cores>(Forward{}),    \
                                        kernels_of<T, on_tensor_cores>(Backward{})};  \
    return passes;                                                                    \
  }
