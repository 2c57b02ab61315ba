// The persistent time loop, for Hopper.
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

// The cell warps give some of their registers to the weights.
template <int kUnits>
constexpr int kMmaRegisters = kUnits == 16 ? 208 : 192;
template <int kUnits>
constexpr int kCellRegisters = kUnits == 16 ? 88 : 64;

template <class... S>
constexpr bool kPaired = (S::kWide || ...);

// How a MMA warp spends its registers on stage S, in sets of eight. Three sets go on addresses and counters, and
// about nine on the work. In tf32 the weights need all the room that they can get, except in a wide stage, which gains
// more from having its long vector in flight.
template <class T, int kUnits, class S, class First, class... Later>
struct Budget {
  static constexpr int kTiles = (S::kProducts << S::kWide) * kUnits / 16;
  static constexpr bool kDeep = sizeof(T) == 4 && kUnits == 16 && First::kWide;
  static constexpr int kLongest = kDeep && S::kWide ? 16 : kTiles > 4 ? 4 : 8;
  static constexpr int kWork = kDeep ? 12 : sizeof...(Later) ? 10 : sizeof(T) == 4 && kUnits == 16 ? 8 : 9;
  static constexpr int kWeights = kMmaRegisters<kUnits> / 8 - 3 - kWork;
  static constexpr int kOwn = std::is_same_v<S, First> ? kWeights - 2 * sizeof...(Later) : 2;  // the first has most
  using Product = ResidentGemm<T, kTiles, 1 + S::kWide, kLongest, std::min(kOwn, kLongest* kTiles), kWork>;
  using Stage = MmaStage<T, kUnits, S, Product>;
};

template <int kUnits, class T, class... S, size_t... kIndex>
__device__ __forceinline__ void time_loop(const Program<T>& program, const Placement& at, Stages<S...>,
                                          std::index_sequence<kIndex...>) {
  extern __shared__ __align__(16) char memory[];
  // The compiler would work this address out again at each use, from a slow special register.
  char* const shared = static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(memory), 0)));
  Signals& signals = *reinterpret_cast<Signals*>(shared);
  signals.open<kUnits, kPaired<S...>>();
  const int steps = program.schedule.steps;
  if (warp_index() < kMmaWarps) {
    grow_registers<kMmaRegisters<kUnits>>();
    const Share shares[] = {Share(at, kIndex, program.phases[kIndex].width, program.schedule.batch)...};
    Producer<kUnits> producer(signals);
    [&](auto&&... stage) {
      for (int i = 0, row = at.first_row; i < steps; ++i, row += at.row_step) (stage.step(row, at, producer), ...);
    }(typename Budget<T, kUnits, S, S...>::Stage(program.phases[kIndex], shares[kIndex],
                                                 shared + at.stages[kIndex].weights_at)...);
  } else {
    shrink_registers<kCellRegisters<kUnits>>();
    const Share shares[] = {Share(at, kIndex, program.phases[kIndex].width, program.schedule.batch)...};
    // A forward step ends with h and a backward one, which has sums, starts with it.
    constexpr int kSums = std::max({S::kSums...}), kLast = sizeof...(S) - 1;
    CellThread<T, kUnits> cell(program, shares[kSums ? 0 : kLast], shares[kSums ? kLast : 0], signals,
                               shared + at.cells_at);
    [&](auto&&... feed) {
      for (int i = 0, row = at.first_row; i < steps; ++i, row += at.row_step) {
        if (i % kFlagSteps == 0) (feed.fetch_flags(i), ...);
        const auto after = [&](int count) { return row + min(count, steps - 1 - i) * at.row_step; };
        (cell.step(feed, i, {row, after(1), after(kAhead)}), ...);
      }
    }(Feed<T, kUnits, S>(program, program.phases[kIndex], shares[kIndex], shared + at.stages[kIndex].flags_at)...);
    cell.template finish<kSums>();
  }
}

template <class T, int kUnits, class... S>
__global__ void __launch_bounds__(kMmaThreads + cell_threads(kUnits), 1)
    persistent_kernel(const __grid_constant__ Program<T> program, const __grid_constant__ Placement placement) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  time_loop<kUnits>(program, placement, Stages<S...>{}, std::index_sequence_for<S...>{});
#endif
}

}  // namespace nerv::recurrent
