// Chooses how to spread a program over the chip, or not to, and launches it.
#pragma once

#include <cstdlib>

#include "common/device.h"
#include "recurrent/persistent.cuh"

namespace nerv::recurrent {

// Microseconds for a whole pass. The constants are fitted to an H100, and only have to rank the choices.
struct Estimate {
  std::optional<Placement> placement;
  double time = INFINITY;
};

template <class T, class... S>
Estimate estimate_stepped(const Program<T>& program, Stages<S...>) {
  double step = 0;
  for (size_t p = 0; p < sizeof...(S); ++p) {
    const double bytes = sizeof(T) * program.phases[p].weight.rows * program.phases[p].weight.cols;
    step += std::max(8.0, 5 + bytes / 4e6 + bytes * program.schedule.batch / 4e8);
  }
  return {std::nullopt, program.schedule.steps * step};
}

template <int kUnits, class T, class... S>
Estimate estimate_persistent(const Program<T>& program, Stages<S...>) {
  const Gpu& gpu = current_gpu();
  const int batch = program.schedule.batch;
  Placement at{kUnits, program.width / kUnits};
  if (gpu.architecture != 90 || at.blocks > gpu.multiprocessors) return {};
  const int most_groups = gpu.multiprocessors / at.blocks;
  at.tiles = ceil_div(batch, most_groups * kTileRows);
  at.rows = ceil_div(batch, most_groups * at.tiles);
  at.groups = ceil_div(batch, at.tiles * at.rows);
  at.pause = getenv("PAUSE") ? atoi(getenv("PAUSE")) : 0;

  at.states_at = std::max({sizeof(Partials<kUnits, S>)...});
  int64_t shared = at.states_at + int64_t{at.tiles} * CellThread<T, kUnits>::kStateBytes;
  double setup = 5, step = 0;
  int p = 0;
  const auto add_phase = [&](int products, int shared_weights) {
    const double vector = sizeof(T) * program.phases[p].depth(), weights = vector * products * kUnits;
    at.weights_at[p++] = shared;
    shared += shared_weights;
    setup += weights / 3e4;
    step += 0.45 + at.tiles * (0.35 + at.rows * vector / 5.5e4 + (weights + shared_weights) / 6e5);
  };
  (add_phase(S::kProducts,
             ProductStageOf<T, kUnits, S, sizeof...(S)>::Product::shared_bytes(program.phases[p].depth())),
   ...);
  if (shared > gpu.shared_bytes_per_block) return {};
  at.shared = shared;
  return {at, setup + program.schedule.steps * step};
}

template <class T>
std::optional<Placement> place(const Program<T>& program, Path path) {
  return with_stages(program.cell, program.backward, [&](auto stages) {
    const Estimate choices[] = {estimate_stepped(program, stages), estimate_persistent<16>(program, stages),
                                estimate_persistent<32>(program, stages)};
    if (path != Path::kFastest) return choices[static_cast<int>(path) - 1].placement;
    return std::min_element(choices, choices + 3, [](auto& a, auto& b) { return a.time < b.time; })->placement;
  });
}

// A cooperative launch starts only when all its blocks fit, so they cannot wait for one that has no multiprocessor.
template <class T, class... S>
void launch(const Program<T>& program, const Placement& at, Stages<S...>) {
  const auto kernel = at.units == 16 ? persistent_kernel<T, 16, S...> : persistent_kernel<T, 32, S...>;
  check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, current_gpu().shared_bytes_per_block));
  const void* arguments[] = {&program, &at};
  check_cuda(cudaLaunchCooperativeKernel(kernel, dim3(at.blocks, at.groups), kThreads, const_cast<void**>(arguments),
                                         at.shared, current_stream()));
}

template <class T>
void run_persistent(const Program<T>& program, const Placement& placement) {
  with_stages(program.cell, program.backward, [&](auto stages) { launch(program, placement, stages); });
}

}  // namespace nerv::recurrent

// One file for each type, so that they compile side by side.
#define NERV_INSTANTIATE_PERSISTENT(T)                              \
  template std::optional<Placement> place(const Program<T>&, Path); \
  template void run_persistent(const Program<T>&, const Placement&)
