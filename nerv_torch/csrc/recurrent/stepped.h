// The time loop that takes one product and one pass over the units for each stage of each step. It is the CPU path,
// and on the GPU it serves whatever the persistent kernel does not.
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
  const Phase<T>* phase = program.phases;
  const std::tuple<Stepper<S, T>...> steppers{Stepper<S, T>(program, *phase++, neighbour, tf32)...};
  for (int i = 0; i < program.schedule.steps; ++i) {
    std::apply([&](const auto&... stepper) { (stepper.step(program.time(i)), ...); }, steppers);
  }
}

}  // namespace nerv::recurrent
