// Cross-entropy on probabilities: each row's -sum(y log p), for class ids or for soft labels y.
#include "common/logarithm.h"
#include "common/operands.h"
#include "loops/gather.h"
#include "loops/map.h"
#include "loops/rows.h"

namespace nerv {
namespace {

// The probability of each row's class. A bad label gives the class -1 and NaN.
template <class A>
struct Chosen {
  Cells probabilities, labels;
  int64_t classes;
  Fault fault{"label"};

  struct Class {
    int64_t col;
    A probability;
  };

  NERV_HD Class of(int64_t row) const {
    const int64_t label = labels.index(row);
    return fault.within(label, classes) ? Class{label, probabilities.get<A>(row, label)} : Class{-1, not_a_number<A>()};
  }
  NERV_HD A operator()(FlatIndex row) const { return -log(of(row.value).probability); }
};

template <class T>
struct HardGrad : GatherOp {
  Chosen<Acc<T>> chosen;
  Cells grad_out;

  struct Run {
    int64_t col;
    T hot, cold;
  };

  NERV_HD Run run(int64_t row, int64_t) const {
    const auto own = chosen.of(row);
    const T grad = static_cast<T>(-grad_out.get<Acc<T>>(row) / own.probability);
    return {own.col, grad, own.col < 0 ? grad : T(0)};
  }
  NERV_HD T element(const Run& run, int64_t col) const { return col == run.col ? run.hot : run.cold; }
};

// A class with no weight and no probability adds nothing, where the formula would give 0 times infinity.
template <class A>
NERV_HD A unless_both_zero(A p, A y) {
  return (p == 0) & (y == 0) ? 1 : p;
}

template <class A>
struct SoftLoss : RowOp {
  using State = A;
  static constexpr A kPadding = 0;
  Cells loss;

  template <class Part>
  NERV_HD A summarize(Part& part) const {
    return part.sum([](A p, A y) { return -y * log(unless_both_zero(p, y)); });
  }
  static NERV_HD A merge(A a, A b) { return a + b; }
  NERV_HD void finish(int64_t row, A sum, bool record) const {
    if (record) loss.set(row, 0, sum);
  }
};

struct SoftGrad {
  template <class A>
  NERV_HD A operator()(A p, A y, A grad_out) const {
    return -grad_out * y / unless_both_zero(p, y);
  }
};

bool are_soft(const Tensor& labels, const Tensor& p) { return is_floating(labels) && labels.same_shape(p); }

template <class A>
Chosen<A> chosen(const Tensor& p, const Tensor& labels, Shape shape) {
  return {matrix_cells("p", p, shape), index_cells("labels", labels, shape.rows), shape.cols};
}

void cross_entropy(const Tensor& p, const Tensor& labels, const Tensor& out) {
  const Shape shape = matrix_shape("p", p);
  check_apart(out, {&p, &labels});
  dispatch_floating(p, [&](auto type) {
    using T = typename decltype(type)::type;
    using A = Acc<T>;
    const View<A> loss{out.data<A>(), 1, shape.rows, 0, vector_stride("out", out, shape.rows)};
    if (!are_soft(labels, p)) return map(chosen<A>(p, labels, shape), loss);
    reduce_rows(SoftLoss<A>{{}, column_cells("out", out, shape.rows)}, p.view<const T>(), labels.view<const T>());
  });
}

void cross_entropy_grad(const Tensor& grad_out, const Tensor& p, const Tensor& labels, const Tensor& out) {
  const Shape shape = matrix_shape("p", p);
  check_apart(out, {&grad_out, &p, &labels});
  dispatch_floating(p, [&](auto type) {
    using T = typename decltype(type)::type;
    const View<T> grad = matrix<T>("out", out, shape);
    if (are_soft(labels, p)) {
      map(SoftGrad{}, grad, p.view<const T>(), labels.view<const T>(), every_col<Acc<T>>("err", grad_out, shape));
    } else {
      gather(HardGrad<T>{{}, chosen<Acc<T>>(p, labels, shape), column_cells("err", grad_out, shape.rows)}, grad,
             shape.cols);
    }
  });
}

}  // namespace

NERV_OP(cross_entropy);
NERV_OP(cross_entropy_grad);

}  // namespace nerv
