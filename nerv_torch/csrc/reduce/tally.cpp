// A mini-batch's loss, hits and frames, added to totals that stay on the device.
#include "loops/columns.h"

namespace nerv {
namespace {

struct Counts {
  double loss;
  int64_t correct, frames, bad_labels;

  NERV_HD Counts operator+(Counts more) const {
    return {loss + more.loss, correct + more.correct, frames + more.frames, bad_labels + more.bad_labels};
  }
};

struct Tally : ColumnSum<Counts> {
  int64_t rows;
  Cells argmax, labels, mask, totals, step_loss;

  NERV_HD Range group(int64_t) const { return {0, rows}; }

  NERV_HD Counts add(Counts sum, int64_t row, double loss) const {
    if (mask && !mask.get<int>(row)) return sum;
    const int64_t best = argmax ? argmax.index(row) : 0;
    return sum + Counts{loss, argmax && best == labels.index(row), 1, best < 0};
  }

  NERV_HD void finish(int64_t, Range, int64_t, Counts sum) const {
    step_loss.set(0, 0, sum.loss);
    if (sum.bad_labels > 0) return;
    totals.set(0, 0, totals.get<double>(0) + sum.loss);
    totals.set(1, 0, totals.get<double>(1) + sum.correct);
    totals.set(2, 0, totals.get<double>(2) + sum.frames);
  }
};

void tally(const Tensor& loss, const OptionalTensor& argmax, const OptionalTensor& labels, const OptionalTensor& mask,
           const Tensor& totals, const Tensor& step_loss) {
  const int64_t rows = loss.numel();
  NERV_CHECK(bool(argmax) == bool(labels), "argmax and labels go together, got ", argmax, " and ", labels);
  NERV_CHECK(totals.dtype() == Dtype::kFloat64 && step_loss.dtype() == Dtype::kFloat64,
             "totals and step_loss must be float64, got ", totals, " and ", step_loss);
  check_apart(totals, {&loss, &argmax, &labels, &step_loss});
  const Tally op{{},
                 rows,
                 index_cells("argmax", argmax, rows),
                 index_cells("labels", labels, rows),
                 mask_cells(mask, rows),
                 column_cells("totals", totals, 3),
                 column_cells("step_loss", step_loss, 1)};
  dispatch<float, double>(loss, [&](auto type) {
    reduce_columns(op, 1, every_col<typename decltype(type)::type>("loss", loss, {rows, 1}));
  });
}

}  // namespace

NERV_OP(tally);

}  // namespace nerv
