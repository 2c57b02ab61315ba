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
constexpr int kProductRegisters = 208, kCellRegisters = 88;

// In tf32, a stage that reads the gradients of all gates has a second window in flight, whose registers the weights
// give up. In 16 bits the vector is too short for that to pay.
template <class T, int kUnits, class S, class... All>
struct Budget {
  static constexpr bool kDeep = sizeof(T) == 4 && S::kWide, kBesideDeep = sizeof(T) == 4 && (All::kWide || ...);
  static constexpr int kResident = kDeep ? 16 - 4 * sizeof...(All) : kBesideDeep ? 4 : 16 / sizeof...(All);
  using Stage = ProductStage<T, kUnits, S, kResident, 1 + kDeep>;
};

template <int kUnits, class T, class... S, size_t... kIndex>
__device__ __forceinline__ void time_loop(const Program<T>& program, const Placement& at, Stages<S...>,
                                          std::index_sequence<kIndex...>) {
  extern __shared__ __align__(16) char shared[];
  const Share shares[] = {Share(at, kIndex, program.schedule.batch)...};
  if (warp_index() < kProductWarps) {
    grow_registers<kProductRegisters>();
    [&](const auto&... stage) {
      for (int i = 0; i < program.schedule.steps; ++i)
        (stage.step(program.time(i) * program.schedule.batch, at, shared), ...);
    }(typename Budget<T, kUnits, S, S...>::Stage(program.phases[kIndex], shares[kIndex],
                                                 shared + at.stages[kIndex].weights_at)...);
    Drained::wait();
  } else {
    shrink_registers<kCellRegisters>();
    // A forward step ends with h and a backward one, which has sums, starts with it.
    constexpr int kSums = std::max({S::kSums...}), kLast = sizeof...(S) - 1;
    CellThread<T, kUnits> cell(program, shares[kSums ? 0 : kLast], shares[kSums ? kLast : 0], shared + at.cells_at);
    Drained::signal();
    for (int i = 0; i < program.schedule.steps; ++i)
      (cell.template step<S>(program.phases[kIndex], shares[kIndex], i, shared), ...);
    cell.template finish<kSums>();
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
