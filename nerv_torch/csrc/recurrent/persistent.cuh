// The persistent time loop, for Hopper.
//
// A block owns kUnits units for a few streams, and keeps their weights and states from the first step to the last. For
// each stage of a step, eight warps multiply the vector that was last published (product_warps.cuh), and four more run
// the cell on the result and publish the next vector (cell_warps.cuh, exchange.cuh). Streams are independent, so the
// batch is split over as many groups of blocks as the chip holds, and each group exchanges only its own rows.
#pragma once

#include <utility>

#include "recurrent/cell_warps.cuh"
#include "recurrent/product_warps.cuh"

namespace nerv::recurrent {

// Every thread starts with 168 registers, and the cell warps give some of theirs to the weights.
constexpr int kProductRegisters = 208, kCellRegisters = 88, kResidentFragments = 16;

template <class T, int kUnits, class S, int kStages>
using ProductStageOf = ProductStage<T, kUnits, S, kResidentFragments / kStages>;

template <int kUnits, class T, class... S, size_t... kIndex>
__device__ __forceinline__ void time_loop(const Program<T>& program, const Placement& at, Stages<S...>,
                                          std::index_sequence<kIndex...>) {
  extern __shared__ __align__(16) char shared[];
  const Streams streams(at, program.schedule.batch);
  if (warp_index() < kProductWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kProductRegisters));
    [&](const auto&... stage) {
      for (int i = 0; i < program.schedule.steps; ++i) {
        (stage.step(program.time(i) * program.schedule.batch, streams, shared, at.pause), ...);
      }
    }(ProductStageOf<T, kUnits, S, sizeof...(S)>(program.phases[kIndex], shared + at.weights_at[kIndex])...);
    Drained::wait();
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCellRegisters));
    CellThread<T, kUnits> cell(program, streams, shared + at.states_at);
    Drained::signal();
    for (int i = 0; i < program.schedule.steps; ++i) (cell.template step<S>(program.phases[kIndex], i, shared), ...);
    cell.template finish<std::max({S::kSums...})>();
  }
}

template <class T, int kUnits, class... S>
__global__ void __launch_bounds__(kThreads, 1)
    persistent_kernel(const __grid_constant__ Program<T> program, const __grid_constant__ Placement placement) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  time_loop<kUnits>(program, placement, Stages<S...>{}, std::index_sequence_for<S...>{});
#endif
}

}  // namespace nerv::recurrent
