// The persistent time loop, for every GPU since Ampere.
//
// A block owns kUnits units for a few streams, and keeps their weights and states from the first step to the last. For
// each stage of a step, eight warps multiply the vector that was last published (mma_warps.cuh), and the others run
// the cell on the result and publish the next vector (cell_warps.cuh, exchange.cuh). Streams are independent, so the
// batch is split over as many groups of blocks as the chip holds, and each group exchanges only its own rows.
#pragma once

#include <utility>

#include "recurrent/cell_warps.cuh"
#include "recurrent/mma_warps.cuh"

namespace nerv::recurrent {

template <int kUnits, bool kCompact, class T, class... S, size_t... kIndex>
__device__ __forceinline__ void time_loop(const Programs<T>& programs, const Placement& at, Stages<S...>,
                                          std::index_sequence<kIndex...>) {
  extern __shared__ __align__(16) char memory[];
  // The compiler would work this address out again at each use, from a slow special register.
  char* const shared = static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(memory), 0)));
  Signals& signals = *reinterpret_cast<Signals*>(shared);
  signals.init<kUnits, (kPaired<S> || ...)>();
  const Program<T>& program = programs.of[blockIdx.z];
  if (warp_index() < kMmaWarps) {
    grow_registers<mma_registers(kCompiled, kUnits)>();
    const Share shares[] = {Share(at, kIndex, program.stages[kIndex].width(), program.schedule.batch)...};
    const int warp = warp_index();  // after a stage's own shuffles, ptxas would no longer know that it is uniform
    run_mma_warp(programs, at, Producer<kUnits>(signals),
                 MmaStage<T, kUnits, kCompact, S, S...>(program.stages[kIndex], shares[kIndex], warp,
                                                        shared + at.stages[kIndex].weights_at)...);
  } else {
    shrink_registers<cell_registers(kUnits)>();
    const Share shares[] = {Share(at, kIndex, program.stages[kIndex].width(), program.schedule.batch)...};
    Consumer<kUnits> consumer(signals);
    [&](auto&&... stage) {
      for (Cursor<T> cursor(programs); cursor.running(); cursor.advance()) {
        if (cursor.i % kFlagSteps == 0) (stage.fetch_bits(cursor.iteration()), ...);
        const StepRows rows(cursor);
        (stage.step(consumer, programs.of[0].options, cursor.i, rows), ...);
      }
      (stage.finish(), ...);
    }(CellStage<T, kUnits, S>(program, programs.segment, program.stages[kIndex], shares[kIndex], shared + at.states_at,
                              shared + at.stages[kIndex].flags_at)...);
  }
}

// The grid is the blocks of a group, by groups, by directions.
template <class T, int kUnits, bool kCompact, class... S>
__global__ void __launch_bounds__(kMmaThreads + cell_threads(kUnits), 1)
    persistent_kernel(const __grid_constant__ Programs<T> programs, const __grid_constant__ Placement placement) {
  if constexpr (kCompiled.has_mma)
    time_loop<kUnits, kCompact>(programs, placement, Stages<S...>{}, std::index_sequence_for<S...>{});
}

template <class T, int kUnits, bool kCompact, class... S>
PersistentKernel<T> persistent_kernel_of(Stages<S...>) {
  return persistent_kernel<T, kUnits, kCompact, S...>;
}

template <class T, bool kCompact>
PersistentKernel<T> stock_persistent_kernel(Cell cell, bool backward, int units) {
  return with_stages(cell, backward, [&](auto stages) {
    if constexpr (!kCompact) {
      if (units == 32) return persistent_kernel_of<T, 32, false>(stages);
    }
    return persistent_kernel_of<T, 16, kCompact>(stages);
  });
}

}  // namespace nerv::recurrent
