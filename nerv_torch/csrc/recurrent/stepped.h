// The time loop that takes one library GEMM and one pass over the units for each stage of each step. It is the CPU
// path. On the GPU it serves strict float32 and float64, GPUs before Ampere, and batches so large that GEMMs are all.
#pragma once

#include <tuple>

#ifdef __CUDACC__
#include "recurrent/stepped_cuda.cuh"
#else
#include "recurrent/stepped_cpu.h"
#endif

namespace nerv::recurrent {

template <class T, class... S>
void run_stepped(const Program<T>& program, Stages<S...>, const Tensor& neighbour, bool tf32) {
  const Wiring<T>* io = program.stages;
  const std::tuple<Stepper<S, T>...> steppers{Stepper<S, T>(program, *io++, neighbour, tf32)...};
  for (int i = 0; i < program.schedule.steps; ++i) {
    std::apply([&](const auto&... stepper) { (stepper.step(i), ...); }, steppers);
  }
}

}  // namespace nerv::recurrent
