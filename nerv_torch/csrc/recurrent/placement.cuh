// Chooses how to spread a program over the chip, or not to, and launches it.
#pragma once

#include "common/device.h"
#include "recurrent/persistent.cuh"

namespace nerv::recurrent {

// Microseconds for a whole pass. The constants are fitted to an H200, and only have to rank the choices.
struct Estimate {
  std::optional<Placement> placement;
  double time = INFINITY;
};

// A stage costs two launches, and outside a graph the host takes at least 12 us over them.
template <class T, class... S>
Estimate estimate_stepped(const Program<T>& program, Stages<S...>) {
  double step = 0;
  for (size_t p = 0; p < sizeof...(S); ++p) {
    const View<const T>& weight = program.phases[p].weight;
    const double bytes = sizeof(T) * weight.rows * weight.cols, batch = program.schedule.batch;
    step += std::max(12.0, 5.5 + bytes / 4e6 + batch * (bytes / 6e8 + weight.rows / 2e5));
  }
  return {std::nullopt, program.schedule.steps * step};
}

template <int kUnits, class T, class... S>
Estimate estimate_groups(const Program<T>& program, Stages<S...>, int groups, bool with_copies) {
  const Gpu& gpu = current_gpu();
  Placement at{kUnits};
  at.streams = ceil_div(program.schedule.batch, groups);
  at.groups = ceil_div(program.schedule.batch, at.streams);
  at.cells_at = std::max({sizeof(Partials<kUnits, S>)...});
  at.pause = std::min(250, 12 * program.width / kUnits);

  int64_t shared = at.cells_at + CellThread<T, kUnits>::shared_bytes(ceil_div(at.streams, kTileRows));
  double setup = 5, waiting = 0, overlapped = 0, one_tile = 0;
  const int products[] = {S::kProducts...};
  int (*const shared_bytes[])(int) = {Budget<T, kUnits, S, S...>::Stage::Product::shared_bytes...};
  for (size_t p = 0; p < sizeof...(S); ++p) {
    Placement::Stage& stage = at.stages[p];
    stage.blocks = program.phases[p].width / kUnits;
    stage.streams = ceil_div(at.streams, with_copies ? gpu.multiprocessors / at.groups / stage.blocks : 1);
    const int tiles = ceil_div(stage.streams, kTileRows);
    stage.rows = ceil_div(stage.streams, tiles);
    stage.weights_at = shared;
    shared += shared_bytes[p](program.phases[p].depth());
    at.blocks = std::max(at.blocks, stage.blocks * ceil_div(at.streams, stage.streams));
    at.in_lockstep = at.in_lockstep || tiles == 1;

    const double vector = sizeof(T) * program.phases[p].depth(), weights = vector * products[p] * kUnits;
    setup += weights / 3e4;
    const double work = 0.35 + weights / 3e5 + 0.002 * products[p] * kUnits, reading = stage.rows * vector / 6e4;
    waiting += 0.4 + tiles * (work + reading);
    overlapped += tiles * std::max(0.95, work + std::max(0.0, reading - 0.4));  // the cell warps' turn is the least
    one_tile += 0.4 + work + reading;
  }
  if (shared > gpu.shared_bytes_per_block) return {};
  at.shared_bytes = shared;
  return {at, setup + program.schedule.steps * (at.in_lockstep ? waiting : std::max(overlapped, one_tile))};
}

// More groups are better, unless one fewer leaves room for another copy of a narrow stage.
template <int kUnits, class T, class Each>
Estimate estimate_persistent(const Program<T>& program, Each stages) {
  const int most = current_gpu().architecture == 90 ? current_gpu().multiprocessors / (program.width / kUnits) : 0;
  Estimate best;
  for (int groups = most; groups > 0 && groups > most - 3; --groups) {
    for (const bool with_copies : {false, true}) {
      const Estimate next = estimate_groups<kUnits>(program, stages, groups, with_copies);
      if (next.time < best.time) best = next;
    }
  }
  return best;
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
                                         at.shared_bytes, current_stream()));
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
