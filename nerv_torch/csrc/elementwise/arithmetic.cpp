// NERV's elementwise arithmetic, on matrices of one shape or on a matrix and a vector.
#include "common/logarithm.h"
#include "common/operands.h"
#include "loops/map.h"

namespace nerv {
namespace {

template <class A>
struct WeightedSum {
  A alpha, beta;
  NERV_HD A operator()(A a, A b) const { return alpha * a + beta * b; }
};

struct Multiply {
  template <class A>
  NERV_HD A operator()(A a, A b) const {
    return a * b;
  }
};

struct FlooredLog {
  template <class A>
  NERV_HD A operator()(A x) const {
    constexpr A kFloor = std::numeric_limits<float>::min();
    return log(x < kFloor ? kFloor : x);
  }
};

template <class A>
struct Threshold {
  A threshold, low, high;
  NERV_HD A operator()(A x) const { return x < threshold ? low : x == x ? high : x; }
};

template <class A>
struct Keep {
  A otherwise;
  NERV_HD A operator()(A x, float kept) const { return kept != 0 ? x : otherwise; }
};

// A term whose factor is 0 is not read, so it may be uninitialised.
template <class T, class U>
void weighted_sum(View<const T> a, View<const U> b, double alpha, double beta, View<T> out) {
  if (alpha == 0) a.data = nullptr;
  if (beta == 0) b.data = nullptr;
  map(WeightedSum<Acc<T>>{Acc<T>(alpha), Acc<T>(beta)}, out, a, b);
}

void add(const Tensor& a, const Tensor& b, double alpha, double beta, const Tensor& out) {
  const Shape shape = matrix_shape("a", a);
  check_same_or_apart(out, {&a, &b});
  dispatch_floating(a, [&](auto type) {
    using T = typename decltype(type)::type;
    weighted_sum(a.view<const T>(), matrix<const T>("b", b, shape), alpha, beta, matrix<T>("out", out, shape));
  });
}

void mul_elem(const Tensor& a, const Tensor& b, const Tensor& out) {
  const Shape shape = matrix_shape("a", a);
  check_same_or_apart(out, {&a, &b});
  dispatch_floating(a, [&](auto type) {
    using T = typename decltype(type)::type;
    map(Multiply{}, matrix<T>("out", out, shape), a.view<const T>(), matrix<const T>("b", b, shape));
  });
}

// Calls `body(x, Type<U>{}, out)` with views, where U is the vector's element type.
template <class Body>
void with_vector(const Tensor& x, const Tensor& vector, const Tensor& out, const Body& body) {
  const Shape shape = matrix_shape("x", x);
  check_same_or_apart(out, {&x});
  check_apart(out, {&vector});
  dispatch_mixed(x, vector, [&](auto type, auto vector_type) {
    using T = typename decltype(type)::type;
    body(x.view<const T>(), vector_type, matrix<T>("out", out, shape));
  });
}

void add_row(const Tensor& x, const Tensor& row, double beta, const Tensor& out) {
  with_vector(x, row, out, [&](auto in, auto type, auto to) {
    weighted_sum(in, every_row<typename decltype(type)::type>("row", row, {in.rows, in.cols}), 1, beta, to);
  });
}

void scale_rows_by_row(const Tensor& x, const Tensor& row, const Tensor& out) {
  with_vector(x, row, out, [&](auto in, auto type, auto to) {
    map(Multiply{}, to, in, every_row<typename decltype(type)::type>("row", row, {in.rows, in.cols}));
  });
}

void scale_rows_by_col(const Tensor& x, const Tensor& col, const Tensor& out) {
  with_vector(x, col, out, [&](auto in, auto type, auto to) {
    map(Multiply{}, to, in, every_col<typename decltype(type)::type>("col", col, {in.rows, in.cols}));
  });
}

// Calls `body(x, out, zero)` with views, and a zero of the type to compute in.
template <class Body>
void unary(const Tensor& x, const Tensor& out, const Body& body) {
  const Shape shape = matrix_shape("x", x);
  check_same_or_apart(out, {&x});
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    body(x.view<const T>(), matrix<T>("out", out, shape), Acc<T>{});
  });
}

void log_elem(const Tensor& x, const Tensor& out) {
  unary(x, out, [](auto in, auto to, auto) { map(FlooredLog{}, to, in); });
}

void thres_mask(const Tensor& x, double threshold, double low, double high, const Tensor& out) {
  unary(x, out, [&](auto in, auto to, auto zero) {
    using A = decltype(zero);
    map(Threshold<A>{A(threshold), A(low), A(high)}, to, in);
  });
}

void mask_rows(const Tensor& x, const Tensor& mask, double value, const Tensor& out) {
  unary(x, out, [&](auto in, auto to, auto zero) {
    using A = decltype(zero);
    map(Keep<A>{A(value)}, to, in, every_col<bool>("mask", mask, {in.rows, in.cols}));
  });
}

}  // namespace

NERV_OP(add);
NERV_OP(mul_elem);
NERV_OP(add_row);
NERV_OP(scale_rows_by_row);
NERV_OP(scale_rows_by_col);
NERV_OP(log_elem);
NERV_OP(thres_mask);
NERV_OP(mask_rows);

}  // namespace nerv
