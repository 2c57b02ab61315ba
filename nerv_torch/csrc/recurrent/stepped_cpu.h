// One stage on the CPU. A task is one panel of units for a few streams: it multiplies by weights that were packed once,
// and runs the cell while the results are in L1. A thread gets the same panels at every step, so its share of the
// weights stays in its own cache. It reverses their order at each step, so that some stay even if not all fit.
#pragma once

#include <algorithm>

#include "common/device.h"
#include "gemm/gemm.h"
#include "gemm/panel.h"
#include "recurrent/stage_kernels_cpu.h"

namespace nerv::recurrent {

static_assert(kUnitMultiple == kPanelWidth);

template <class T>
int stepped_sum_rows(const Program<T>& program, const Kernels<T>&) {
  return ceil_div(program.schedule.batch, kTaskStreams);
}

template <class T>
class Stepper {
 public:
  Stepper(const Program<T>& program, const Wiring<T>& io, const StageKernels<T>& stage, const Tensor& neighbour, bool)
      : program_(program), io_(io), stage_(stage) {
    const View<const T>& weight = io.weight;
    const bool packs = program.schedule.steps >= kStepsThatRepayPacking && io.k() > 0;
    if (!packs || stage.totals) results_ = neighbour.new_empty({program.schedule.batch, weight.rows}, dtype_of<T>());
    if (!packs) return;
    panels_ = neighbour.new_empty({weight.cols, weight.rows}, dtype_of<T>());
    T* const panels = panels_.data<T>();
    parallel_for(weight.rows / kPanelWidth, 1024 / weight.cols + 1, [&](int64_t panel, int64_t end) {
      for (int64_t row = panel * kPanelWidth; row < end * kPanelWidth; row += kPanelWidth) {
        pack_panel(weight.block(row, 0, kPanelWidth, weight.cols).transposed(), panels + row * weight.cols);
      }
    });
  }

  void step(int i) const {
    const Rows own = program_.rows(i), fed = program_.operand_rows(i, stage_.traits.receives);
    const View<T> operand = io_.operand.from(fed.first, 0).view(fed.count, io_.k());
    const T* const panels = panels_.data<T>();
    const auto multiply = [&](Rows streams, int64_t column, T(*out)[kPanelWidth]) {
      const int rows = clamp(fed.count - streams.first, 0, streams.count);
      multiply_panel<T>(operand.block(streams.first, 0, rows, io_.k()), panels + column * io_.k(), out);
      std::fill(out[rows], out[streams.count], 0);
    };
    if (!results_) return run_cells(i, multiply);

    // Sums over units need the whole GEMM first, and so do weights that were not packed.
    const View<T> all = results_.view<T>();
    if (panels) {
      each_task(i, [&](Rows streams, int unit) {
        alignas(64) T block[kTaskStreams][kPanelWidth];
        for (int64_t column = unit; column < all.cols; column += io_.width()) {
          multiply(streams, column, block);
          for (int r = 0; r < streams.count; ++r) std::copy_n(block[r], kPanelWidth, &all(streams.first + r, column));
        }
      });
    } else if (io_.k() > 0) {
      gemm(operand, io_.weight.transposed(), all.block(0, 0, fed.count, all.cols), 1, 0, false);
      std::fill(all.row(fed.count), all.row(own.count), 0);
    }
    parallel_for(stage_.totals ? own.count : 0, 4096 / io_.width() + 1, [&](int64_t b, int64_t end) {
      for (; b < end; ++b) stage_.totals(program_, io_, i, b, all.row(b));
    });
    run_cells(i, [&](Rows streams, int64_t column, T(*out)[kPanelWidth]) {
      for (int r = 0; r < streams.count; ++r) std::copy_n(&all(streams.first + r, column), kPanelWidth, out[r]);
    });
  }

 private:
  static constexpr int kStepsThatRepayPacking = 4;
  static constexpr int64_t kCellWork = 48, kWorkPerThread = 1 << 18;  // in multiply-adds

  template <class Body>
  void each_task(int i, const Body& body) const {
    const int streams = program_.rows(i).count, row_blocks = ceil_div(streams, kTaskStreams);
    const int64_t work = int64_t{std::min(streams + 2, kTaskStreams)} * std::max(stage_.traits.accumulators, 1) *
                         kPanelWidth * (kCellWork + (panels_ ? io_.k() : 0));
    parallel_for(io_.width() / kPanelWidth * row_blocks, kWorkPerThread / work + 1, [&](int64_t begin, int64_t end) {
      for (int64_t turn = begin; turn < end; ++turn) {
        const int64_t task = i % 2 ? begin + end - 1 - turn : turn;
        const int first = task % row_blocks * kTaskStreams;
        body(Rows{first, std::min(kTaskStreams, streams - first)}, task / row_blocks * kPanelWidth);
      }
    });
  }

  // `fetch(streams, column, out)` gives one panel of the GEMM's results.
  template <class Fetch>
  void run_cells(int i, const Fetch& fetch) const {
    const int first_row = program_.rows(i).first, count = stage_.traits.accumulators;
    each_task(i, [&](Rows streams, int unit) {
      alignas(64) T results[kMaxAccumulators][kTaskStreams][kPanelWidth];
      for (int g = 0; g < count; ++g) {
        for (int r = g; r < streams.count; r += count) prefetch(first_row, streams.first + r, unit);
        fetch(streams, int64_t{g} * io_.width() + unit, results[g]);
      }
      stage_.cells(program_, io_, i, streams, unit, results[0][0]);
    });
  }

  // The cell's operands arrive while the GEMM runs.
  NERV_HD void prefetch(int first_row, int b, int first) const {
    for (int u = first; u < first + kPanelWidth; u += 64 / sizeof(T)) {
      for (int k = 0; k < stage_.traits.states; ++k) __builtin_prefetch(&program_.state(k, b, u), 1, 2);
      for (int k = 0; k < stage_.traits.reads; ++k) __builtin_prefetch(io_.reads[k].at(first_row + b, u), 0, 2);
      for (int k = 0; k < stage_.traits.writes; ++k) {
        if (io_.writes[k].data) __builtin_prefetch(io_.writes[k].at(first_row + b, u), 1, 2);
      }
    }
  }

  const Program<T>& program_;
  const Wiring<T>& io_;
  const StageKernels<T>& stage_;
  Tensor panels_, results_;  // the packed weights, and one step's GEMM results. Either may be absent
};

}  // namespace nerv::recurrent
