// The hierarchical sigmoid and noise-contrastive estimation both turn a row's label into a few binary decisions, each
// scored by one row of a table. `ids` [R, K] holds those rows, and `signs` is 1 where a score should be high and -1
// where it should be low. An unused place has the id -1 and the sign 0, or NaN if the label is bad.
#include "common/activation.h"
#include "common/offsets.h"
#include "elementwise/dropout.h"
#include "loops/jobs.h"

namespace nerv {
namespace {

struct Decision {
  int64_t id;
  int sign;
};

// With c = label + classes, step j is at node (c >> (j + 1)) - 1 of a heap, and goes the way of bit j of c.
struct TreePath {
  int64_t classes;

  NERV_HD Decision operator()(int64_t label, int64_t j, int64_t) const {
    const int64_t code = (label + classes) >> std::min<int64_t>(j, 62);
    return {(code >> 1) - 1, code < 2 ? 0 : code & 1 ? 1 : -1};
  }
};

// The label, and then classes drawn with replacement by a search of the noise's cumulative distribution.
struct NoiseSamples {
  int64_t classes;
  View<const double> cumulative;
  DropoutMask<float> random;

  NERV_HD Decision operator()(int64_t label, int64_t j, int64_t position) const {
    if (j == 0) return {label, 1};
    DropoutMask<float> bits = random;
    bits.prepare();
    const double uniform = (bits.draw(position) + 0.5) * 0x1p-32;
    return {partition_point(0, classes - 1, [&](int64_t c) { return cumulative(c, 0) < uniform; }), -1};
  }
};

template <class Choose>
struct Decide {
  ItemGrid<1, 1> grid;
  Choose choose;
  Cells labels, mask, signs;
  View<int32_t> ids;
  Fault fault;

  int64_t tiles() const { return grid.tiles(); }

  NERV_HD void operator()(int64_t tile, void*) const {
    block_for(grid.items(tile), [&](int number) {
      const auto at = grid.item(tile, number);
      const int64_t label = labels.index(at.row);
      const bool scored = !mask || mask.get<int>(at.row), good = scored && fault.within(label, choose.classes);
      const Decision made = good ? choose(label, at.col, at.row * ids.cols + at.col) : Decision{};
      ids(at.row, at.col) = made.sign ? static_cast<int32_t>(made.id) : -1;
      signs.set(at.row, at.col, scored && !good ? not_a_number<float>() : static_cast<float>(made.sign));
    });
  }
};

template <class Choose>
void decide(const Choose& choose, const Tensor& labels, const Tensor& mask, const Tensor& ids, const Tensor& signs) {
  const Shape shape = matrix_shape("ids", ids);
  const int64_t classes = choose.classes;
  NERV_CHECK(0 < classes && classes <= INT32_MAX, "cannot have ", classes, " classes");
  const Decide<Choose> op{{shape.rows, shape.cols},
                          choose,
                          index_cells("labels", labels, shape.rows),
                          mask_cells(mask, shape.rows),
                          matrix_cells("signs", signs, shape),
                          ids.view<int32_t>(),
                          Fault("label")};
  for_job(op);
}

void hsigmoid_paths(const Tensor& labels, const OptionalTensor& mask, int64_t classes, const Tensor& ids,
                    const Tensor& signs) {
  decide(TreePath{classes}, labels, mask, ids, signs);
}

// `cumulative` is float64 [classes], and `state` is the dropout kernel's.
void nce_samples(const Tensor& labels, const OptionalTensor& mask, const Tensor& cumulative, const Tensor& state,
                 int64_t salt, const Tensor& ids, const Tensor& signs) {
  const int64_t classes = cumulative.numel();
  const NoiseSamples choose{classes, every_col<double>("cumulative", cumulative, {classes, 1}), {0, state, salt}};
  decide(choose, labels, mask, ids, signs);
}

// A tile is a few rows. Their terms pass through `terms`, so that any number of decisions fits.
template <class A>
struct DecisionLosses {
  int rows_each;
  View<A> terms, grad;
  View<const A> signs, shifts;
  View<const int32_t> ids;
  Cells losses;

  int64_t tiles() const { return ceil_div(terms.rows, rows_each); }

  NERV_HD void operator()(int64_t tile, void*) const {
    const int64_t first = tile * rows_each;
    const int rows = static_cast<int>(std::min<int64_t>(terms.rows - first, rows_each)), cols = terms.cols;
    block_for(rows * cols, [&](int item) {
      const int64_t r = first + item / cols, k = item % cols, id = ids(r, k);
      const A sign = signs(r, k), shift = shifts && 0 <= id && id < shifts.rows ? shifts(id, 0) : 0;
      const A against = sign * (shift - terms(r, k));
      grad(r, k) = -sign * sigmoid(against);
      terms(r, k) = sign == 0 ? 0 : activate(Activation::kSoftRelu, against);
    });
    block_for(rows, [&](int row) {
      A sum = 0;
      for (int k = 0; k < cols; ++k) sum += terms(first + row, k);
      losses.set(first + row, 0, sum);
    });
  }
};

// Each row's sum of softplus(-sign (score - shifts[id])), and its gradient for the scores, which are overwritten.
void decision_losses(const Tensor& scores, const Tensor& ids, const Tensor& signs, const OptionalTensor& shifts,
                     const Tensor& losses, const Tensor& grad) {
  const Shape shape = matrix_shape("scores", scores);
  NERV_CHECK(shape.cols <= INT32_MAX, "a row has too many decisions: ", shape.cols);
  dispatch<float, double>(scores, [&](auto type) {
    using A = typename decltype(type)::type;
    const DecisionLosses<A> op{static_cast<int>(std::max<int64_t>(kTileItems / std::max<int64_t>(shape.cols, 1), 1)),
                               scores.view<A>(),
                               matrix<A>("grad", grad, shape),
                               matrix<const A>("signs", signs, shape),
                               every_col<A>("shifts", shifts, {shifts ? shifts.numel() : 0, 1}),
                               matrix<const int32_t>("ids", ids, shape),
                               column_cells("losses", losses, shape.rows)};
    for_job(op);
  });
}

}  // namespace

NERV_OP(hsigmoid_paths);
NERV_OP(nce_samples);
NERV_OP(decision_losses);

}  // namespace nerv
