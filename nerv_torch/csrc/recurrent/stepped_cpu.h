// One stage on the CPU. A task is one panel of units for a few streams: it takes their products from weights that were
// packed once, and runs the cell while those are in the first-level cache. A thread gets the same panels at every step,
// so its share of the weights stays in its own cache, and it goes through them to and fro, so that some stay even if
// not all fit.
#pragma once

#include <algorithm>

#include "common/device.h"
#include "gemm/gemm.h"
#include "gemm/panel.h"
#include "recurrent/program.h"

namespace nerv::recurrent {

static_assert(kUnitMultiple % kPanelWidth == 0);

template <class S, class T>
class Stepper {
 public:
  Stepper(const Program<T>& program, const Phase<T>& phase, const Tensor& neighbour, bool)
      : program_(program), phase_(phase), packed_(program.schedule.steps >= kStepsThatRepayPacking) {
    const View<const T>& weight = phase.weight;
    memory_ = neighbour.new_empty({packed_ ? weight.cols : program.schedule.batch, weight.rows}, dtype_of<T>());
    T* const panels = memory_.data<T>();
    parallel_for(packed_ * weight.rows / kPanelWidth, 1024 / weight.cols + 1, [&](int64_t panel, int64_t end) {
      for (int64_t row = panel * kPanelWidth; row < end * kPanelWidth; row += kPanelWidth) {
        pack_panel(weight.block(row, 0, kPanelWidth, weight.cols).transposed(), panels + row * weight.cols);
      }
    });
  }

  void step(int t) const {
    const int batch = program_.schedule.batch, row_blocks = ceil_div(batch, kRows), depth = phase_.k();
    const View<T> operand = phase_.operand.from(t * batch, 0).view(batch, depth), memory = memory_.view<T>();
    if (!packed_) gemm(operand, phase_.weight.transposed(), memory, 1, 0, false);

    const int64_t work =
        int64_t{std::min(batch + 2, kRows)} * S::kProducts * kPanelWidth * (kCellWork + packed_ * depth);
    parallel_for(phase_.width / kPanelWidth * row_blocks, kWorkPerThread / work + 1, [&](int64_t begin, int64_t end) {
      const Program<T> program = program_;  // copies are known not to change as the results are stored
      const Phase<T> phase = phase_;
      for (int64_t turn = begin; turn < end; ++turn) {
        const int64_t task = t % 2 ? begin + end - 1 - turn : turn;
        const int unit = task / row_blocks * kPanelWidth, first = task % row_blocks * kRows,
                  rows = std::min(kRows, batch - first);
        alignas(64) T products[S::kProducts][kRows][kPanelWidth];
        for (int g = 0; g < S::kProducts; ++g) {
          for (int r = g; r < rows; r += S::kProducts) prefetch(t, first + r, unit);
          const int64_t column = g * phase_.width + unit;
          if (packed_) {
            multiply_panel<T>({operand.row(first), rows, depth, operand.row_stride}, memory.data + column * depth,
                              products[g]);
          } else {
            for (int r = 0; r < rows; ++r) std::copy_n(memory.row(first + r) + column, kPanelWidth, products[g][r]);
          }
        }
        for (int r = 0; r < rows; ++r) run_panel(program, phase, t, first + r, unit, products[0][r]);
      }
    });
  }

 private:
  static constexpr int kRows = 48, kStepsThatRepayPacking = 4;
  static constexpr int64_t kCellWork = 48, kWorkPerThread = 1 << 18;  // in multiply-adds

  // The cell's operands arrive while the products run.
  NERV_HD void prefetch(int t, int b, int first) const {
    const int row = t * program_.schedule.batch + b;
    for (int u = first; u < first + kPanelWidth; u += 64 / sizeof(T)) {
      for (int k = 0; k < kStates + S::kSums; ++k) __builtin_prefetch(&program_.carry(k, b, u), 1, 2);
      for (int k = 0; k < S::kReads; ++k) __builtin_prefetch(phase_.reads[k].at(row, u), 0, 2);
      for (int k = 0; k < S::kWrites; ++k) {
        if (phase_.writes[k].data) __builtin_prefetch(phase_.writes[k].at(row, u), 1, 2);
      }
    }
  }

  static NERV_HD void run_panel(const Program<T>& program, const Phase<T>& phase, int t, int b, int first,
                                const T* products) {
    const Flags flags = program.schedule.flags(t, b);
    // With constant flags the loop has no branch left, and vectorises.
    alignas(64) T out[S::kWrites][kPanelWidth];
    const auto run = [&](Flags known) __attribute__((always_inline)) {
#pragma GCC ivdep
      for (int u = 0; u < kPanelWidth; ++u) {
        run_unit<S>(
            program, phase, known, t, b, first + u, [&](int g) { return products[g * kRows * kPanelWidth + u]; },
            [&](int k, T value) { out[k][u] = value; },
            [&](int k) -> T& { return program.carry(kStates + k, b, first + u); });
      }
    };
    !flags.live ? run({false, false}) : flags.cut ? run({true, true}) : run({true, false});
    for (int k = 0; k < S::kWrites; ++k) {
      if (phase.writes[k].data)
        std::copy_n(out[k], kPanelWidth, phase.writes[k].at(t * program.schedule.batch + b, first));
    }
  }

  const Program<T>& program_;
  const Phase<T>& phase_;
  bool packed_;
  Tensor memory_;  // the packed weights, or one step's products
};

}  // namespace nerv::recurrent
