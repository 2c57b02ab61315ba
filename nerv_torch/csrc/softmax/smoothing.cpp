// Label smoothing, as a correction of the plain cross-entropy. With the share e spread over C classes, the loss gains
// e * (the label's logit - the mean logit), and the gradient gains e at the label and loses e / C everywhere.
#include "common/operands.h"
#include "loops/rows.h"

namespace nerv {
namespace {

template <class A>
struct Smooth {
  using State = A;
  static constexpr A kPadding = 0;
  Cells logits, labels, mask, loss, grad;
  int64_t classes;
  A share;

  struct Row {
    int64_t row, label;  // the label is -1 in a row that does not count
    A logit, grad;
  };

  struct Writer {
    A floor;
    SpecialColumn<A> special_column;
    NERV_HD A operator()(A, A grad) const { return grad - floor; }
  };

  NERV_HD Row at(int64_t r) const {
    const int64_t label = labels.index(r);
    if ((mask && !mask.get<int>(r)) || label < 0 || label >= classes) return {r, -1, 0, 0};
    return {r, label, logits.get<A>(r, label), grad ? grad.get<A>(r, label) : 0};
  }

  template <class Part>
  NERV_HD A summarize(Part& part) const {
    return part.sum([](A x, A) { return x; });
  }
  static NERV_HD A merge(A a, A b) { return a + b; }

  NERV_HD Writer finish(const Row& row, A sum, bool record) const {
    if (row.label < 0) return {0, {-1, 0}};
    if (record) loss.set(row.row, 0, loss.get<A>(row.row) + share * (row.logit - sum / classes));
    return {share / classes, {row.label, row.grad + share - share / classes}};
  }
};

void smooth_labels(const Tensor& logits, const Tensor& labels, const OptionalTensor& mask, double share,
                   const Tensor& loss, const OptionalTensor& grad) {
  const Shape shape = matrix_shape("logits", logits);
  check_apart(grad, {&logits, &labels, &mask, &loss});
  dispatch_floating(logits, [&](auto type) {
    using T = typename decltype(type)::type;
    const Smooth<Acc<T>> op{matrix_cells("logits", logits, shape),
                            index_cells("labels", labels, shape.rows),
                            mask_cells(mask, shape.rows),
                            column_cells("loss", loss, shape.rows),
                            matrix_cells("grad", grad, shape),
                            shape.cols,
                            Acc<T>(share)};
    const View<T> out = matrix<T>("grad", grad, shape);
    rewrite_rows(op, out, logits.view<const T>(), grad ? View<const T>(out) : logits.view<const T>());
  });
}

}  // namespace

NERV_OP(smooth_labels);

}  // namespace nerv
