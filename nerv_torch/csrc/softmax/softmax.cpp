// The softmax of each row, and its backward pass.
#include "common/operands.h"
#include "softmax/normalizer.h"

namespace nerv {
namespace {

template <class A>
struct Softmax : RowOp {
  using State = Normalizer<A>;
  static constexpr A kPadding = -kInfinity<A>;
  Cells argmax;

  template <class Part>
  NERV_HD State summarize(Part& part) const {
    return State::of(part, bool(argmax));
  }
  static NERV_HD State merge(State a, State b) { return State::merge(a, b); }
  NERV_HD Probability<A> finish(int64_t row, State state, bool record) const {
    if (record && argmax) argmax.set(row, 0, state.top.col);
    return Probability<A>::of(state, 1);
  }
};

// y * (grad_out - sum(grad_out * y))
template <class A>
struct SoftmaxGrad : RowOp {
  using State = A;
  static constexpr A kPadding = 0;

  struct Writer {
    A mean;
    NERV_HD A operator()(A y, A grad_out) const { return y * (grad_out - mean); }
  };

  template <class Part>
  NERV_HD A summarize(Part& part) const {
    return part.sum([](A y, A grad_out) { return y * grad_out; });
  }
  static NERV_HD A merge(A a, A b) { return a + b; }
  NERV_HD Writer finish(int64_t, A mean, bool) const { return {mean}; }
};

void softmax(const Tensor& x, const Tensor& out, const OptionalTensor& argmax) {
  const Shape shape = matrix_shape("x", x);
  NERV_CHECK(!argmax || shape.cols > 0 || shape.rows == 0, "the rows of ", x, " have no maximum");
  const Cells best = position_cells("argmax", argmax, shape);
  check_same_or_apart(out, {&x});
  check_apart(argmax, {&x, &out});
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    rewrite_rows(Softmax<Acc<T>>{{}, best}, matrix<T>("out", out, shape), x.view<const T>());
  });
}

void softmax_grad(const Tensor& grad_out, const Tensor& y, const Tensor& out) {
  const Shape shape = matrix_shape("y", y);
  check_same_or_apart(out, {&grad_out, &y});
  dispatch_floating(y, [&](auto type) {
    using T = typename decltype(type)::type;
    rewrite_rows(SoftmaxGrad<Acc<T>>{}, matrix<T>("out", out, shape), y.view<const T>(),
                 matrix<const T>("err", grad_out, shape));
  });
}

}  // namespace

NERV_OP(softmax);
NERV_OP(softmax_grad);

}  // namespace nerv
