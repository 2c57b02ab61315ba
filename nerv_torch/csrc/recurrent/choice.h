// Chooses the time loop for a program, and runs it.
#pragma once

#include "recurrent/loop.h"
#include "recurrent/stepped.h"
#include "recurrent/workspace.h"

namespace nerv::recurrent {

template <class T>
class Choice {
 public:
  // `program` is the first of `directions`, which have the same shapes.
  Choice(const Program<T>& program, int directions, Path wanted, bool tf32) : tf32_(tf32) {
    consider(wanted, Path::kStepped, estimate_stepped(program));
#ifdef __CUDACC__
    if constexpr (kOnTensorCores) {
      if (program.schedule.rows == 0 || !current_gpu().has_mma || (sizeof(T) == 4 && !tf32)) return;
      consider(wanted, Path::kNarrow, plan_narrow(program, directions));
      if (const auto tiling = plan_streamed(program); consider(wanted, Path::kStreamed, tiling)) tiling_ = *tiling;
      for (const Path path : {Path::kPersistent16, Path::kPersistent32, Path::kCompact}) {
        const auto placement = plan_persistent(program, directions, path);
        if (consider(wanted, path, placement)) placement_ = *placement;
      }
    }
#endif
  }

  // False if the wanted loop cannot run the program.
  explicit operator bool() const { return path_ != Path::kFastest; }
  const Estimate& estimate() const { return best_; }
  bool polls() const { return Path::kPersistent16 <= path_ && path_ <= Path::kCompact; }

  // As many programs as `estimate().directions`.
  void run(const Programs<T>& programs, const Tensor& neighbour) const {
    const Program<T>& first = programs.of[0];
    if (first.schedule.rows == 0) return;
    if constexpr (kOnTensorCores) {
      if constexpr (sizeof(T) == 4) {
        if (path_ == Path::kCompact) return run_persistent<T, true>(programs, placement_);
      }
      if (polls()) return run_persistent(programs, placement_);
      if (path_ == Path::kNarrow) return run_narrow(programs);
      if (path_ == Path::kStreamed) return run_streamed(first, tiling_);
    }
    with_stages(first.cell, first.backward, [&](auto stages) { run_stepped(first, stages, neighbour, tf32_); });
  }

 private:
  static constexpr bool kOnTensorCores = kOnGpu && sizeof(T) <= 4;

  // A stage costs two launches, and outside a graph the host takes at least 12 us over them.
  static std::optional<Estimate> estimate_stepped(const Program<T>& program) {
    const Schedule& schedule = program.schedule;
    const double mean = schedule.rows / std::max<double>(schedule.steps, 1);
    const double batch = schedule.packed() ? std::min<double>(schedule.batch, 3 * mean) : mean;
    double step = 0;
    for (int s = 0; s < program.stage_count(); ++s) {
      const View<const T>& weight = program.stages[s].weight;
      const double bytes = sizeof(T) * weight.rows * weight.cols;
      step += std::max(12.0, 5.5 + bytes / 4e6 + batch * (bytes / 6e8 + weight.rows / 2e5)) + 4 * schedule.packed();
    }
    return Estimate{schedule.steps * step, 1, stepped_sum_rows(program)};
  }

  // True if the loop is now the choice.
  template <class Plan>
  bool consider(Path wanted, Path path, const std::optional<Plan>& plan) {
    if (!plan || (wanted != Path::kFastest && wanted != path) || plan->microseconds >= best_.microseconds) return false;
    path_ = path, best_ = *plan;
    return true;
  }

  bool tf32_;
  Path path_ = Path::kFastest;
  Estimate best_{INFINITY};
  Placement placement_;
  Tiling tiling_;
};

}  // namespace nerv::recurrent
