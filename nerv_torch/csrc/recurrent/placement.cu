// Chooses how to spread a program of the persistent kernel over the chip, from the card's SMs and shared memory,
// and launches it.
#include "loops/launch.cuh"
#include "recurrent/budget.h"
#include "recurrent/kernels.h"

namespace nerv::recurrent {
namespace {

// All that placement needs to know of a program.
struct Problem {
  int units, element_bytes, steps, batch, stage_count, states;
  double fill;  // the share of steps times batch that has rows
  bool paired;
  struct Stage {
    int width, k, sums, rounds;
    Budget budget;
  } stages[2];

  int blocks_for(int width) const { return round_up(width / units, 1 + paired); }
};

template <class T>
Problem problem_of(const Program<T>& program, const Kernels<T>& kernels, Path path) {
  const int units = path == Path::kPersistent32 ? 32 : 16, count = program.stage_count();
  const Schedule& schedule = program.schedule;
  const StageTraits& first = kernels.stages[0].traits;
  const double fill = schedule.rows / (1.0 * schedule.steps * schedule.batch);
  Problem problem{units, sizeof(T), schedule.steps, schedule.batch, count, first.states, fill};
  for (int s = 0; s < count; ++s) {
    const StageTraits& own = kernels.stages[s].traits;
    const Budget budget =
        budget_for(current_gpu(), sizeof(T), units, path == Path::kCompact, count, first, own, s == 0);
    problem.stages[s] = {program.stages[s].width(), program.stages[s].k(), own.sums, own.rounds, budget};
    problem.paired |= budget.blocks == 2;
  }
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

  const int64_t state_floats = int64_t{ceil_div(at.streams, kTileRows)} * problem.states * cell_threads(units);
  int64_t shared = at.states_at + state_floats * sizeof(float);
  // A step lasts as long as its busiest warps work, or as one tile takes to go round plus some of the others' work.
  const bool two_stages = problem.stage_count == 2;
  double setup = 5, work = 0, round_trip = two_stages * (0.1 + units / 128.0);
  for (int s = 0; s < problem.stage_count; ++s) {
    const auto [width, k, sums, rounds, budget] = problem.stages[s];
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
    at.pause = two_stages ? 60 : problem.paired ? 250 : std::min(150, 4 * width / units);
    if (sums) at.sum_rows = std::max(at.sum_rows, at.groups * stage.copies * stage.rows);

    // The first group of a packed batch has the longest streams, and so the most tiles.
    const double busy = std::max(1.0, tiles * std::min(1.0, problem.fill * at.groups));
    const double read = 1.0 * problem.element_bytes * k / budget.blocks,
                 weights = read * budget.parts * units * (budget.compact ? 1.2 : 1);
    const double tile = std::max({0.1 + units / 45.0 + 0.7 * rounds, weights / 2.1e5, stage.rows * read / 4.3e4});
    setup += (1 + budget.compact) * weights / 3e4;
    work += busy * tile;
    round_trip += 0.46 + 0.7 * rounds + 0.12 * budget.blocks + weights / 2.2e5 + stage.rows * read / 1.3e5 +
                  (two_stages ? 0.7 : 0.35) * (busy - 1) * tile;
  }
  if (shared > gpu.shared_bytes_per_block) return {};
  at.shared_bytes = shared;
  at.microseconds = setup + problem.steps * std::max(work, round_trip);
  return at;
}

}  // namespace

template <class T>
std::optional<Placement> plan_persistent(const Program<T>& program, const Kernels<T>& kernels, int directions,
                                         Path path) {
  if (!kernels.persistent(path) || !offsets_fit_32_bits(program)) return {};
  const Problem problem = problem_of(program, kernels, path);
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

template <class T>
void run_persistent(PersistentKernel<T> kernel, const Programs<T>& programs, const Placement& at) {
  loops::Launch grid(dim3(at.blocks, at.groups, programs.count), kMmaThreads + cell_threads(at.units), at.shared_bytes);
  if (at.paired) grid.in_clusters(2);
  grid.cooperative().run(kernel, programs, at);
}

#define NERV_INSTANTIATE(T)                                                                           \
  template std::optional<Placement> plan_persistent(const Program<T>&, const Kernels<T>&, int, Path); \
  template void run_persistent(PersistentKernel<T>, const Programs<T>&, const Placement&)
NERV_INSTANTIATE(float);
NERV_INSTANTIATE(Half);
NERV_INSTANTIATE(BFloat16);

}  // namespace nerv::recurrent
