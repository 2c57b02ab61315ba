// Reductions along rows.
#include "loops/rows.h"
#include "common/operands.h"

namespace nerv {
namespace {

// The sum of the inputs' product.
template <class A>
struct RowSum : RowOp {
  using State = A;
  static constexpr A kPadding = 0;
  Cells out;

  template <class Part>
  NERV_HD A summarize(Part& part) const {
    return part.sum([](auto... factors) { return (factors * ...); });
  }
  static NERV_HD A merge(A a, A b) { return a + b; }
  NERV_HD void finish(int64_t row, A sum, bool record) const {
    if (record) out.set(row, 0, sum);
  }
};

template <class A>
struct RowMax : RowOp {
  using State = Maximum<A>;
  static constexpr A kPadding = -kInfinity<A>;
  Cells values, positions;

  template <class Part>
  NERV_HD State summarize(Part& part) const {
    return part.maximum(bool(positions));
  }
  static NERV_HD State merge(State a, State b) { return State::merge(a, b); }
  NERV_HD void finish(int64_t row, State top, bool record) const {
    if (record) values.set(row, 0, top.value);
    if (record && positions) positions.set(row, 0, top.col);
  }
};

void rowsum(const Tensor& x, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  const Cells sums = result_cells("out", out, {shape.rows, 1}, x);
  check_apart(out, {&x});
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    reduce_rows(RowSum<Acc<T>>{{}, sums}, x.view<const T>());
  });
}

void rowdot(const Tensor& a, const Tensor& b, const Tensor& out) {
  const Shape shape = matrix_shape("a", a);
  const Cells sums = result_cells("out", out, {shape.rows, 1}, a);
  check_apart(out, {&a, &b});
  dispatch_floating(a, [&](auto type) {
    using T = typename decltype(type)::type;
    reduce_rows(RowSum<Acc<T>>{{}, sums}, a.view<const T>(), matrix<const T>("b", b, shape));
  });
}

void rowmax_idx(const Tensor& x, const Tensor& values, const Tensor& positions) {
  const Shape shape = matrix_shape("x", x);
  NERV_CHECK(shape.cols > 0 || shape.rows == 0, "the rows of ", x, " have no maximum");
  const Cells tops = result_cells("values", values, {shape.rows, 1}, x);
  const Cells places = position_cells("positions", positions, shape);
  check_apart(values, {&x, &positions});
  check_apart(positions, {&x});
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    reduce_rows(RowMax<Acc<T>>{{}, tops, places}, x.view<const T>());
  });
}

void rowmax(const Tensor& x, const Tensor& out) { rowmax_idx(x, out, Tensor()); }

}  // namespace

NERV_OP(rowsum);
NERV_OP(rowdot);
NERV_OP(rowmax);
NERV_OP(rowmax_idx);

}  // namespace nerv
