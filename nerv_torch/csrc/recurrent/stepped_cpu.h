// One stage on the CPU. A task is one panel of units for a few streams: it multiplies by weights that were packed once,
// and runs the cell while the results are in L1. A thread gets the same panels at every step, so its share of the
// weights stays in its own cache. It reverses their order at each step, so that some stay even if not all fit.
#pragma once

#include <algorithm>

#include "common/device.h"
#include "gemm/gemm.h"
#include "gemm/panel.h"
#include "recurrent/program.h"

namespace nerv::recurrent {

static_assert(kUnitMultiple % kPanelWidth == 0);

constexpr int kTaskStreams = 48;

template <class T>
int stepped_sum_rows(const Program<T>& program) {
  return ceil_div(program.schedule.batch, kTaskStreams);
}

template <class S, class T>
class Stepper {
 public:
  Stepper(const Program<T>& program, const Wiring<T>& io, const Tensor& neighbour, bool)
      : program_(program), io_(io), in_panels_(program.schedule.steps >= kStepsThatRepayPacking) {
    const View<const T>& weight = io.weight;
    memory_ = neighbour.new_empty({in_panels_ ? weight.cols : program.schedule.batch, weight.rows}, dtype_of<T>());
    T* const panels = memory_.data<T>();
    parallel_for(in_panels_ * weight.rows / kPanelWidth, 1024 / weight.cols + 1, [&](int64_t panel, int64_t end) {
      for (int64_t row = panel * kPanelWidth; row < end * kPanelWidth; row += kPanelWidth) {
        pack_panel(weight.block(row, 0, kPanelWidth, weight.cols).transposed(), panels + row * weight.cols);
      }
    });
  }

  void step(int i) const {
    const Step step{program_.time(i), program_.rows(i), program_.published_rows(i, S::kEmits)};
    const Rows fed = program_.operand_rows(i, S::kReceives);
    const int streams = step.own.count, row_blocks = ceil_div(streams, kTaskStreams), k = io_.k();
    const View<T> operand = io_.operand.from(fed.first, 0).view(fed.count, k), memory = memory_.view<T>();
    if (!in_panels_) gemm(operand, io_.weight.transposed(), memory.block(0, 0, fed.count, memory.cols), 1, 0, false);

    const int64_t work =
        int64_t{std::min(streams + 2, kTaskStreams)} * S::kAccumulators * kPanelWidth * (kCellWork + in_panels_ * k);
    parallel_for(io_.width() / kPanelWidth * row_blocks, kWorkPerThread / work + 1, [&](int64_t begin, int64_t end) {
      const Program<T> program = program_;  // copies are known not to change as the results are stored
      const Wiring<T> io = io_;
      for (int64_t turn = begin; turn < end; ++turn) {
        const int64_t task = i % 2 ? begin + end - 1 - turn : turn;
        const int unit = task / row_blocks * kPanelWidth, first = task % row_blocks * kTaskStreams;
        const int rows = std::min(kTaskStreams, streams - first), fed_rows = clamp(fed.count - first, 0, rows);
        alignas(64) T results[S::kAccumulators][kTaskStreams][kPanelWidth];
        for (int g = 0; g < S::kAccumulators; ++g) {
          for (int r = g; r < rows; r += S::kAccumulators) prefetch(step.own.first, first + r, unit);
          const int64_t column = g * io.width() + unit;
          if (in_panels_ && fed_rows)
            multiply_panel<T>(operand.block(first, 0, fed_rows, k), memory.data + column * k, results[g]);
          for (int r = 0; r < fed_rows && !in_panels_; ++r)
            std::copy_n(memory.row(first + r) + column, kPanelWidth, results[g][r]);
          for (int r = fed_rows; r < rows; ++r) std::fill_n(results[g][r], kPanelWidth, 0);
        }
        for (int r = 0; r < rows; ++r) run_panel(program, io, step, first + r, unit, results[0][r]);
      }
    });
  }

 private:
  static constexpr int kStepsThatRepayPacking = 4;
  static constexpr int64_t kCellWork = 48, kWorkPerThread = 1 << 18;  // in multiply-adds

  struct Step {
    int t;
    Rows own, published;
  };

  // The cell's operands arrive while the GEMM runs.
  NERV_HD void prefetch(int first_row, int b, int first) const {
    for (int u = first; u < first + kPanelWidth; u += 64 / sizeof(T)) {
      for (int k = 0; k < kStates; ++k) __builtin_prefetch(&program_.state(k, b, u), 1, 2);
      for (int k = 0; k < S::kReads; ++k) __builtin_prefetch(io_.reads[k].at(first_row + b, u), 0, 2);
      for (int k = 0; k < S::kWrites; ++k) {
        if (io_.writes[k].data) __builtin_prefetch(io_.writes[k].at(first_row + b, u), 1, 2);
      }
    }
  }

  static NERV_HD void run_panel(const Program<T>& program, const Wiring<T>& io, const Step& step, int b, int first,
                                const T* results) {
    alignas(64) T out[S::kWrites][kPanelWidth];
    // With constant flags the loop has no branch left, and vectorises.
    const auto run = [&](Flags flags) __attribute__((always_inline)) {
#pragma GCC ivdep
      for (int j = 0; j < kPanelWidth; ++j) {
        const int u = first + j;
        Unit<T> unit;
        unit.flags = flags, unit.fixed = program.constants_of(u);
        unit.h = program.state(0, b, u), unit.c = program.state(1, b, u);
        NERV_UNROLL
        for (int g = 0; g < S::kAccumulators; ++g) unit.accumulator[g] = results[g * kTaskStreams * kPanelWidth + j];
        NERV_UNROLL
        for (int k = 0; k < S::kReads; ++k) unit.in[k] = unit.when_live(*io.reads[k].at(step.own.first + b, u));
        NERV_UNROLL
        for (int k = 0; k < S::kSums; ++k) unit.sum[k] = program.sum(k, b / kTaskStreams, u);

        S::run(program.options, unit);

        program.state(0, b, u) = unit.h, program.state(1, b, u) = unit.c;
        NERV_UNROLL
        for (int k = 0; k < S::kSums; ++k) program.sum(k, b / kTaskStreams, u) = unit.sum[k];
        NERV_UNROLL
        for (int k = 0; k < S::kWrites; ++k) out[k][j] = unit.out[k];
      }
    };
    const Flags flags = program.schedule.flags(step.t, b);
    !flags.live ? run({false, false}) : flags.cut ? run({true, true}) : run({true, false});

    // The vectorised loop took padded units for live. Zeroing what they write has the same effect.
    const int real = io.units.real - first;
    for (int k = 0; k < S::kWrites; ++k) {
      const Rows to = k == 0 ? step.published : step.own;
      if (!io.writes[k].data || b >= to.count) continue;
      T* const row = io.writes[k].at(to.first + b, first);
      std::copy_n(out[k], kPanelWidth, row);
      if (real < kPanelWidth) std::fill(row + real, row + kPanelWidth, 0);
    }
  }

  const Program<T>& program_;
  const Wiring<T>& io_;
  bool in_panels_;
  Tensor memory_;  // the weights' panels, or one step's GEMM results
};

}  // namespace nerv::recurrent
