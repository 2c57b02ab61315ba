// Reductions down columns.
#include "reduce/columns.h"

#include "loops/columns.h"

namespace nerv {
namespace {

// The sum of `Term` over all rows.
template <class S, class Term>
struct ColumnTotal : ColumnSum<S> {
  static constexpr bool kWholeColumns = true;
  int64_t rows;
  Cells out;

  NERV_HD Range group(int64_t) const { return {0, rows}; }
  template <class... V>
  NERV_HD S add(S sum, int64_t, V... values) const {
    return sum + Term{}(values...);
  }
  NERV_HD void finish(int64_t, Range, int64_t col, S sum) const { out.set(0, col, sum); }
};

struct Product {
  template <class... A>
  NERV_HD auto operator()(A... factors) const {
    return (factors * ...);
  }
};

struct Equal {
  template <class V>
  NERV_HD int64_t operator()(V a, V b) const {
    return a == b;
  }
};

void coldot(const Tensor& a, const Tensor& b, const Tensor& out) {
  const Shape shape = matrix_shape("a", a);
  const Cells sums = result_cells("out", out, {1, shape.cols}, a);
  check_apart(out, {&a, &b});
  dispatch_floating(a, [&](auto type) {
    using T = typename decltype(type)::type;
    reduce_columns(ColumnTotal<Acc<T>, Product>{{}, shape.rows, sums}, 1, a.view<const T>(),
                   matrix<const T>("b", b, shape));
  });
}

void colsame(const Tensor& a, const Tensor& b, const Tensor& out) {
  const Shape shape = matrix_shape("a", a);
  const Cells counts = matrix_cells("out", out, {1, shape.cols});
  NERV_CHECK(out.element_size() >= 4, "counts need 32 or 64 bits, got ", out);
  check_apart(out, {&a, &b});
  dispatch<float, double, Half, BFloat16, int64_t, int32_t>(a, [&](auto type) {
    using T = typename decltype(type)::type;
    reduce_columns(ColumnTotal<int64_t, Equal>{{}, shape.rows, counts}, 1, a.view<const T>(),
                   matrix<const T>("b", b, shape));
  });
}

}  // namespace

void colsum(const Tensor& x, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  const Cells sums = result_cells("out", out, {1, shape.cols}, x);
  check_apart(out, {&x});
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    reduce_columns(ColumnTotal<Acc<T>, Product>{{}, shape.rows, sums}, 1, x.view<const T>());
  });
}

NERV_OP(colsum);
NERV_OP(coldot);
NERV_OP(colsame);

}  // namespace nerv
