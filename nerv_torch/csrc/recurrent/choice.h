// Chooses the time loop for a program, and runs it.
#pragma once

#include "recurrent/loop.h"
#include "recurrent/stepped.h"
#include "recurrent/workspace.h"

namespace nerv::recurrent {

template <class T>
constexpr bool kOnTensorCores = kOnGpu && sizeof(T) <= 4;

template <class T>
class Choice {
 public:
  // `program` is the first of `directions`, which have the same shapes.
  Choice(const Program<T>& program, const Kernels<T>& kernels, int directions, Path wanted, bool tf32)
      : kernels_(kernels), tf32_(tf32) {
    consider(wanted, Path::kStepped, estimate_stepped(program));
#ifdef __CUDACC__
    if constexpr (kOnTensorCores<T>) {
      if (program.schedule.rows == 0 || !current_gpu().has_mma || (sizeof(T) == 4 && !tf32)) return;
      if (program.cell != Cell::kGenerated) {
        consider(wanted, Path::kNarrow, plan_narrow(program, directions));
        if (const auto tiling = plan_streamed(program); consider(wanted, Path::kStreamed, tiling)) tiling_ = *tiling;
      }
      for (const Path path : {Path::kPersistent16, Path::kPersistent32, Path::kCompact}) {
        const auto placement = plan_persistent(program, kernels, directions, path);
        if (consider(wanted, path, placement)) placement_ = *placement;
      }
    }
#endif
  }

  // False if the wanted loop cannot run the program.
  explicit operator bool() const { return path_ != Path::kFastest; }
  const Estimate& estimate() const { return best_; }
  bool polls() const { return Path::kPersistent16 <= path_ && path_ <= Path::kCompact; }

  // Gives `program` the memory that depends on the loop, and queues its presets. `history` is where the steps
  // publish for each other, and `middle` where the first of two stages does.
  void prepare(Program<T>& program, Workspace<T>& space, Plane<T> history, Plane<T> middle) const {
    using F = Acc<T>;
    const Schedule& schedule = program.schedule;
    const int sum_count = std::max(kernels_.stages[0].traits.sums, kernels_.stages[1].traits.sums);
    if (sum_count > 0) {
      const View<F> sums = space.template allocate<F>(int64_t{sum_count} * best_.sum_rows, program.width);
      program.sums = sums.data, program.sum_rows = best_.sum_rows;
      space.before.fill(sums, Rule::kZeros);
    }
    space.before.fill(program.spare_block(middle), Rule::kZeros);
    for (const Plane<T>& plane : {history, middle}) {
      if (polls()) space.before.fill(plane.view(schedule.rows, plane.stride), Rule::kUnwritten);
    }
    for (int s = 0; s < program.stage_count(); ++s) {
      const StageTraits& stage = kernels_.stages[s].traits;
      Wiring<T>& io = program.stages[s];
      if (stage.rounds == 0) continue;
      const int blocks = polls() ? io.width() / placement_.units : 1;
      const int stride = stage.rounds * blocks * published_terms(stage.terms);
      const View<F> totals = space.template allocate<F>(polls() ? schedule.rows : schedule.batch, stride);
      io.totals = {totals.data, stride};
      space.before.fill(totals, polls() ? Rule::kUnwritten : Rule::kZeros);
    }
  }

  // As many programs as `estimate().directions`.
  void run(const Programs<T>& programs, const Tensor& neighbour) const {
    const Program<T>& first = programs.of[0];
    if (first.schedule.rows == 0) return;
    if constexpr (kOnTensorCores<T>) {
      if (polls()) return run_persistent(kernels_.persistent(path_), programs, placement_);
      if (path_ == Path::kNarrow) return run_narrow(programs);
      if (path_ == Path::kStreamed) return run_streamed(first, tiling_);
    }
    run_stepped(first, kernels_, neighbour, tf32_);
  }

 private:
  // A stage costs two launches, and outside a graph the host takes at least 14 us over them.
  std::optional<Estimate> estimate_stepped(const Program<T>& program) const {
    const Schedule& schedule = program.schedule;
    const double mean = schedule.rows / std::max<double>(schedule.steps, 1);
    const double batch = schedule.packed() ? std::min<double>(schedule.batch, 3 * mean) : mean;
    double step = 0;
    for (int s = 0; s < program.stage_count(); ++s) {
      const View<const T>& weight = program.stages[s].weight;
      const double bytes = sizeof(T) * weight.rows * weight.cols;
      step += std::max(14.0, 5.5 + bytes / 4e6 + batch * (bytes / 6e8 + weight.rows / 2e5));
      step += 4 * schedule.packed() + 4 * kernels_.stages[s].traits.rounds;
    }
    return Estimate{schedule.steps * step, 1, stepped_sum_rows(program, kernels_)};
  }

  // True if the loop is now the choice.
  template <class Plan>
  bool consider(Path wanted, Path path, const std::optional<Plan>& plan) {
    if (!plan || (wanted != Path::kFastest && wanted != path) || plan->microseconds >= best_.microseconds) return false;
    path_ = path, best_ = *plan;
    return true;
  }

  const Kernels<T> kernels_;
  bool tf32_;
  Path path_ = Path::kFastest;
  Estimate best_{INFINITY};
  Placement placement_;
  Tiling tiling_;
};

}  // namespace nerv::recurrent
