// Chooses how to spread a program of the persistent kernel over the chip, from the card's SMs and shared memory.
#include "common/device.h"
#include "recurrent/budget.h"
#include "recurrent/loop.h"

namespace nerv::recurrent {
namespace {

// All that placement needs to know of a program.
struct Problem {
  int units, element_bytes, steps, batch, stage_count;
  double fill;  // the share of steps times batch that has rows
  bool paired;
  struct Stage {
    int width, k;
    Budget budget;
  } stages[2];

  int blocks_for(int width) const { return round_up(width / units, 1 + paired); }
};

template <class T, class First, class... Later>
Problem problem_of(const Program<T>& program, Path path, Stages<First, Later...> stages) {
  const int units = path == Path::kPersistent32 ? 32 : 16;
  const Schedule& schedule = program.schedule;
  Problem problem{units,          sizeof(T),     schedule.steps,
                  schedule.batch, stages.kCount, schedule.rows / (1.0 * schedule.steps * schedule.batch)};
  each_stage(stages, [&](auto stage, int s) {
    const Budget budget =
        budget_for<decltype(stage), First>(current_gpu(), sizeof(T), units, path == Path::kCompact, stages.kCount);
    problem.stages[s] = {program.stages[s].width(), program.stages[s].k(), budget};
    problem.paired |= budget.blocks == 2;
  });
  return problem;
}

// For one direction on `sms` SMs. Nothing if a block's share does not fit its shared memory.
std::optional<Placement> place(const Problem& problem, int sms, int groups, bool with_copies) {
  const Gpu& gpu = current_gpu();
  const int units = problem.units;
  Placement at{{}, units};
  at.paired = problem.paired;
  at.streams = ceil_div(problem.batch, groups);
  at.groups = ceil_div(problem.batch, at.streams);
  const int most_parts = std::max(problem.stages[0].budget.parts, problem.stages[1].budget.parts);
  at.states_at = signal_bytes(gpu.has_clusters) + kMmaWarps * most_parts * partial_floats(units) * sizeof(float);

  int64_t shared = at.states_at + int64_t{ceil_div(at.streams, kTileRows)} * cell_threads(units) * sizeof(float2);
  // A step lasts as long as its busiest warps work, or as one tile takes to go round plus some of the others' work.
  const bool two_stages = problem.stage_count == 2;
  double setup = 5, work = 0, round_trip = two_stages * (0.1 + units / 128.0);
  for (int s = 0; s < problem.stage_count; ++s) {
    const auto [width, k, budget] = problem.stages[s];
    Placement::Stage& stage = at.stages[s];
    stage.blocks = problem.blocks_for(width);
    stage.streams = ceil_div(at.streams, with_copies ? sms / at.groups / stage.blocks : 1);
    stage.copies = ceil_div(at.streams, stage.streams);
    const int tiles = ceil_div(stage.streams, kTileRows);
    stage.rows = ceil_div(stage.streams, tiles);
    stage.weights_at = shared;
    const int run = budget.run_for(k * problem.element_bytes / 64);
    if (run * budget.tiles > 64) return {};  // the kernel's masks have a bit for each fragment
    shared += kMmaWarps * budget.slots(run) * budget.fragment_bytes();
    stage.flags_at = shared;
    shared += tiles * kTileRows * kFlagSteps;
    at.blocks = std::max(at.blocks, stage.blocks * stage.copies);
    at.in_lockstep = at.in_lockstep || tiles == 1;
    at.pause = std::max(at.pause, std::min(150, 4 * width / units));
    at.sum_rows = at.groups * stage.copies * stage.rows;  // the last stage's

    // The first group of a packed batch has the longest streams, and so the most tiles.
    const double busy = std::max(1.0, tiles * std::min(1.0, problem.fill * at.groups));
    const double read = 1.0 * problem.element_bytes * k / budget.blocks,
                 weights = read * budget.parts * units * (budget.compact ? 1.2 : 1);
    const double tile = std::max({0.1 + units / 45.0, weights / 2.1e5, stage.rows * read / 4.3e4});
    setup += (1 + budget.compact) * weights / 3e4;
    work += busy * tile;
    round_trip += 0.46 + 0.12 * budget.blocks + weights / 2.2e5 + stage.rows * read / 1.3e5 +
                  (two_stages ? 0.7 : 0.35) * (busy - 1) * tile;
  }
  if (shared > gpu.shared_bytes_per_block) return {};
  at.shared_bytes = shared;
  at.microseconds = setup + problem.steps * std::max(work, round_trip);
  return at;
}

}  // namespace

template <class T>
std::optional<Placement> plan_persistent(const Program<T>& program, int directions, Path path) {
  if (!offsets_fit_32_bits(program) || (path == Path::kCompact && sizeof(T) != 4)) return {};
  const Problem problem =
      with_stages(program.cell, program.backward, [&](auto stages) { return problem_of(program, path, stages); });
  std::optional<Placement> best;
  for (int at_once = 1; at_once <= directions; ++at_once) {
    const int sms = (problem.paired ? current_gpu().paired_sms : current_gpu().sm_count) / at_once;
    // More groups are better, unless one fewer leaves room for another copy of a narrow stage.
    const int most = sms / problem.blocks_for(program.width);
    for (int groups = most; groups > 0 && groups > most - 3; --groups) {
      for (const bool with_copies : {false, true}) {
        std::optional<Placement> next = place(problem, sms, groups, with_copies);
        if (!next) continue;
        next->directions = at_once, next->microseconds /= at_once;
        if (!best || next->microseconds < best->microseconds) best = next;
      }
    }
  }
  return best;
}

template std::optional<Placement> plan_persistent(const Program<float>&, int, Path);
template std::optional<Placement> plan_persistent(const Program<Half>&, int, Path);
template std::optional<Placement> plan_persistent(const Program<BFloat16>&, int, Path);

}  // namespace nerv::recurrent
