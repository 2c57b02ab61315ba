// Chooses how to spread a program over the chip, or not to, and launches it.
#pragma once

#include "loops/launch.cuh"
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

template <int kUnits, class... S>
int blocks_for(int width) {
  return round_up(width / kUnits, 1 + kPaired<S...>);
}

template <int kUnits, class T, class... S>
Estimate estimate_groups(const Program<T>& program, Stages<S...>, int groups, bool with_copies) {
  const Gpu& gpu = current_gpu();
  Placement at{kUnits};
  at.streams = ceil_div(program.schedule.batch, groups);
  at.groups = ceil_div(program.schedule.batch, at.streams);
  at.cells_at = sizeof(Signals) + std::max({sizeof(Partials<kUnits, S>)...});
  at.first_row = program.time(0) * program.schedule.batch;
  at.row_step = program.time(1) * program.schedule.batch - at.first_row;
  at.pause = std::min(150, 4 * program.width / kUnits);

  int64_t shared = at.cells_at + CellThread<T, kUnits>::shared_bytes(ceil_div(at.streams, kTileRows));
  // A step lasts as long as its busiest warps work, or as one tile takes to go round and some of the others' work.
  constexpr bool kTwoStages = sizeof...(S) == 2;
  double setup = 5, work = 0, round = kTwoStages * (0.1 + kUnits / 128.0);
  const int products[] = {S::kProducts...};
  const bool wide[] = {S::kWide...};
  int (*const shared_bytes[])(int) = {Budget<T, kUnits, S, S...>::Product::shared_bytes...};
  for (size_t p = 0; p < sizeof...(S); ++p) {
    Placement::Stage& stage = at.stages[p];
    stage.blocks = blocks_for<kUnits, S...>(program.phases[p].width);
    stage.streams = ceil_div(at.streams, with_copies ? gpu.sm_count / at.groups / stage.blocks : 1);
    const int tiles = ceil_div(stage.streams, kTileRows);
    stage.rows = ceil_div(stage.streams, tiles);
    stage.weights_at = shared;
    shared += shared_bytes[p](program.phases[p].k());
    stage.flags_at = shared;
    shared += tiles * kTileRows * kFlagSteps;
    at.blocks = std::max(at.blocks, stage.blocks * ceil_div(at.streams, stage.streams));
    at.in_lockstep = at.in_lockstep || tiles == 1;

    const double vector = sizeof(T) * program.phases[p].k(), weights = vector * products[p] * kUnits;
    const double reading = stage.rows * vector / (1 + wide[p]);
    const double turn = std::max({0.1 + kUnits / 45.0, weights / 2.1e5, reading / 4.3e4});
    setup += weights / 3e4;
    work += tiles * turn;
    round += 0.58 + 0.12 * wide[p] + weights / 2.2e5 + reading / 1.3e5 + (kTwoStages ? 0.7 : 0.35) * (tiles - 1) * turn;
  }
  if (shared > gpu.shared_bytes_per_block) return {};
  at.shared_bytes = shared;
  return {at, setup + program.schedule.steps * std::max(work, round)};
}

// More groups are better, unless one fewer leaves room for another copy of a narrow stage.
template <int kUnits, class T, class... S>
Estimate estimate_persistent(const Program<T>& program, Stages<S...> stages) {
  const Gpu& gpu = current_gpu();
  const int most = gpu.has_wgmma ? gpu.sm_count / blocks_for<kUnits, S...>(program.width) : 0;
  Estimate best;
  for (int groups = most; groups > 0 && groups > most - 3; --groups) {
    for (const bool with_copies : {false, true}) {
      const Estimate next = estimate_groups<kUnits>(program, stages, groups, with_copies);
      if (next.time < best.time) best = next;
    }
  }
  return best;
}

// The kernel's offsets have 32 bits.
template <class T>
bool offsets_fit_32_bits(const Program<T>& program) {
  int64_t stride = 0, weights = 0;
  for (const Phase<T>& phase : program.phases) {
    stride = std::max<int64_t>(stride, phase.operand.stride);
    for (const Plane<T>& plane : phase.reads) stride = std::max<int64_t>(stride, plane.stride);
    for (const Plane<T>& plane : phase.writes) stride = std::max<int64_t>(stride, plane.stride);
    weights =
        std::max({weights, phase.weight.rows * phase.weight.row_stride, phase.weight.cols * phase.weight.col_stride});
  }
  return std::max(weights, (program.schedule.steps + 1) * stride * program.schedule.batch) <= UINT32_MAX;
}

template <class T>
std::optional<Placement> place(const Program<T>& program, Path path) {
  if (!offsets_fit_32_bits(program)) return {};
  return with_stages(program.cell, program.backward, [&](auto stages) {
    const Estimate choices[] = {estimate_stepped(program, stages), estimate_persistent<16>(program, stages),
                                estimate_persistent<32>(program, stages)};
    if (path != Path::kFastest) return choices[static_cast<int>(path) - 1].placement;
    return std::min_element(choices, choices + 3, [](auto& a, auto& b) { return a.time < b.time; })->placement;
  });
}

template <class T, class... S>
void launch(const Program<T>& program, const Placement& at, Stages<S...>) {
  loops::Launch grid(dim3(at.blocks, at.groups), kMmaThreads + cell_threads(at.units), at.shared_bytes);
  if (kPaired<S...>) grid.in_clusters(2);
  grid.cooperative().run(at.units == 16 ? persistent_kernel<T, 16, S...> : persistent_kernel<T, 32, S...>, program, at);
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
