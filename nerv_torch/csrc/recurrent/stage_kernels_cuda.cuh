// The GPU kernels that run a stage outside the tensor core loops: one step's cells after a library GEMM, and the whole
// sequence of a cell that has no GEMM.
#pragma once

#include "arch/dependent_launch.cuh"
#include "arch/warps.cuh"
#include "recurrent/cell_pass.cuh"
#include "recurrent/kernels.h"

namespace nerv::recurrent {

constexpr int kPassBlock = 128, kPassBlocksPerSm = 4, kElementwiseUnits = 2;

template <class S, class T>
__global__ void __launch_bounds__(kPassBlock, kPassBlocksPerSm)
    cell_kernel(const __grid_constant__ Program<T> program, const __grid_constant__ Wiring<T> io, int i,
                Acc<T>* results, int threads) {
  wait_for_prior_grid();
  run_cell_pass<S, false>(program, io, i, {results, 1}, blockIdx.x * kPassBlock + threadIdx.x, threads);
}

// A block finds one stream's sums over units, and leaves them in that row of `io.totals`.
template <class S, class T>
__global__ void __launch_bounds__(kPassBlock)
    totals_kernel(const __grid_constant__ Program<T> program, const __grid_constant__ Wiring<T> io, int i,
                  Acc<T>* results, int) {
  using F = Acc<T>;
  __shared__ F of_warps[kMaxTotals][kPassBlock / kWarp];
  wait_for_prior_grid();
  const int b = blockIdx.x;
  const Rows own = program.rows(i);
  if (b >= own.count) return;
  const Flags flags = program.schedule.flags(program.time(i), b);
  const bool fed = b < program.operand_rows(i, S::kReceives).count;
  F totals[kMaxTotals] = {};
  each_constant<S::kRounds>([&](auto round) {
    constexpr int kFirst = round() * S::kTerms, kEnd = kFirst + S::kTerms;
    for (int u = threadIdx.x * kPassUnits<T>; u < io.width(); u += kPassBlock * kPassUnits<T>) {
      UnitGroup<S, T, kPassUnits<T>, false> units(program, io, program.options, u);
      auto state = units.load_state(b);
      const Accumulators<S, T> accumulators(program, io, {results, 1}, b, u, fed);
      const auto writes = units.run(flags, units.read(own.first + b), accumulators, state, totals);
      NERV_UNROLL
      for (int k = kFirst; k < kEnd; ++k) totals[k] += writes.terms[k];
    }
    NERV_UNROLL
    for (int k = kFirst; k < kEnd; ++k) {
      for (int step = kWarp / 2; step > 0; step /= 2) totals[k] += __shfl_xor_sync(kAllLanes, totals[k], step);
      if (threadIdx.x % kWarp == 0) of_warps[k][threadIdx.x / kWarp] = totals[k];
    }
    __syncthreads();
    NERV_UNROLL
    for (int k = kFirst; k < kEnd; ++k) {
      totals[k] = 0;
      for (const F part : of_warps[k]) totals[k] += part;
      if (threadIdx.x == 0) *io.totals.at(b, k) = totals[k];
    }
  });
}

// Without a GEMM or a sum over units, no unit depends on another, and a thread takes its own through all steps. It
// loads several steps' reads at once, because a step is much shorter than the latency of memory.
template <class S, class T>
__global__ void __launch_bounds__(kPassBlock) elementwise_kernel(const __grid_constant__ Program<T> program) {
  using Group = UnitGroup<S, T, kElementwiseUnits, false>;
  constexpr int kSteps = S::kReads * sizeof(T) > 16 ? 4 : 8;
  const Wiring<T>& io = program.stages[0];
  const Schedule& schedule = program.schedule;
  const int64_t thread = int64_t{blockIdx.x} * kPassBlock + threadIdx.x;
  const int across = io.width() / kElementwiseUnits, b = thread / across;
  if (b >= schedule.batch) return;
  wait_for_prior_grid();
  Group units(program, io, program.options, thread % across * kElementwiseUnits);
  auto state = units.load_state(b);
  for (int first = 0; first < schedule.steps; first += kSteps) {
    Rows rows[kSteps];
    Flags flags[kSteps];
    typename Group::Reads reads[kSteps];
    NERV_UNROLL
    for (int n = 0; n < kSteps; ++n) {
      const int i = min(first + n, schedule.steps - 1);
      rows[n] = program.rows(i), flags[n] = schedule.flags(program.time(i), b);
      reads[n] = units.read(b < rows[n].count ? rows[n].first + b : 0);
    }
    NERV_UNROLL
    for (int n = 0; n < kSteps; ++n) {
      if (first + n < schedule.steps)
        units.write(units.run(flags[n], reads[n], [](int, int) { return Acc<T>(0); }, state), b, rows[n], rows[n]);
    }
  }
  units.store_state(b, state);
  units.store_sums(b);
}

template <class T, class... S>
Kernels<T> stepped_kernels(Stages<S...> stages) {
  Kernels<T> kernels{};
  each_stage(stages, [&](auto stage, int s) {
    using Own = decltype(stage);
    kernels.stages[s].traits = kTraitsOf<Own>;
    if constexpr (Own::kAccumulators == 0 && Own::kRounds == 0) {
      kernels.elementwise = elementwise_kernel<Own, T>;
    } else {
      kernels.stages[s].cells = cell_kernel<Own, T>;
      if constexpr (Own::kRounds > 0) kernels.stages[s].totals = totals_kernel<Own, T>;
    }
  });
  return kernels;
}

}  // namespace nerv::recurrent
