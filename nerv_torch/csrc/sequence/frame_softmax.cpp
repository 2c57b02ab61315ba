// The softmax down each column of each sequence. Both passes reduce each column, and then map the frames by the result.
#include "sequence/segmented.h"
#include "softmax/normalizer.h"

namespace nerv {
namespace {

template <class A>
struct Softmax : ColumnOp {
  struct alignas(2 * sizeof(A)) State {
    A top, sum;  // of exp(x - top); once settled, its reciprocal
  };

  // The maximum starts finite, so that an input of minus infinity never gives infinity minus infinity.
  NERV_HD State none() const { return {std::numeric_limits<A>::lowest(), 0}; }
  NERV_HD State add(State state, int64_t, A x) const { return merge(state, {x, 1}); }
  static NERV_HD State merge(State a, State b) {
    const bool rises = b.top > a.top;
    const A ratio = falloff(-std::abs(a.top - b.top));
    return {rises ? b.top : a.top, (rises ? b.sum : a.sum) + (rises ? a.sum : b.sum) * ratio};
  }
  // top - top is NaN for a top of infinity, which then makes its whole column NaN.
  NERV_HD State settled(State state) const { return {state.top, divide(A(1), state.sum + (state.top - state.top))}; }
  NERV_HD A result(State state, A x) const { return falloff(x - state.top) * state.sum; }
};

template <class A>
struct SoftmaxGrad : ColumnSum<A> {
  NERV_HD A add(A mean, int64_t, A y, A grad_out) const { return mean + y * grad_out; }
  NERV_HD A settled(A mean) const { return mean; }
  NERV_HD A result(A mean, A y, A grad_out) const { return y * (grad_out - mean); }
};

template <template <class> class Rule, class... In>
void normalize(const Tensor& offsets, const Tensor& out, Shape shape, const In&... in) {
  dispatch_floating(out, [&](auto type) {
    using T = typename decltype(type)::type;
    map_sequences(Rule<Acc<T>>{}, Offsets(offsets, shape.rows), matrix<T>("out", out, shape), in.template view<T>()...);
  });
}

void sequence_softmax(const Tensor& x, const Tensor& offsets, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  check_apart(out, {&x, &offsets});
  normalize<Softmax>(offsets, out, shape, PackedRows(x));
}

void sequence_softmax_grad(const Tensor& grad_out, const Tensor& y, const Tensor& offsets, const Tensor& out) {
  const Shape shape = matrix_shape("y", y);
  check_shape("err", grad_out, shape);
  check_apart(out, {&grad_out, &y, &offsets});
  normalize<SoftmaxGrad>(offsets, out, shape, PackedRows(y), PackedRows(grad_out));
}

}  // namespace

NERV_OP(sequence_softmax);
NERV_OP(sequence_softmax_grad);

}  // namespace nerv
