// The time loop that takes one library GEMM and one pass over the units for each stage of each step. It is the CPU
// path. On the GPU it serves strict float32 and float64, GPUs before Ampere, and batches so large that GEMMs are all.
#pragma once

#ifdef __CUDACC__
#include "recurrent/stepped_cuda.cuh"
#else
#include "recurrent/stepped_cpu.h"
#endif

namespace nerv::recurrent {

template <class T>
void run_stepped(const Program<T>& program, const Kernels<T>& kernels, const Tensor& neighbour, bool tf32) {
#ifdef __CUDACC__
  if (kernels.elementwise) return run_elementwise(program, kernels);
#endif
  std::optional<Stepper<T>> steppers[2];
  for (int s = 0; s < program.stage_count(); ++s)
    steppers[s].emplace(program, program.stages[s], kernels.stages[s], neighbour, tf32);
  for (int i = 0; i < program.schedule.steps; ++i) {
    for (int s = 0; s < program.stage_count(); ++s) steppers[s]->step(i);
  }
}

}  // namespace nerv::recurrent
