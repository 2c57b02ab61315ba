// Layer normalisation, in one pass over each row. `saved` is [rows, 2]: the mean, and 1 / the standard deviation.
#include "common/logarithm.h"
#include "common/operands.h"
#include "loops/columns.h"
#include "loops/rows.h"

namespace nerv {
namespace {

template <class A>
struct LayerNorm : RowOp {
  static constexpr A kPadding = -kInfinity<A>;  // tells the columns beyond the row from a real 0
  A epsilon;
  View<A> saved;

  struct State {
    A count, mean, squares;  // the sum of squared distances from the mean
  };

  struct Writer {
    A mean, factor;
    NERV_HD A operator()(A x, A scale, A bias) const { return (x - mean) * factor * scale + bias; }
  };

  template <class Part>
  NERV_HD State summarize(Part& part) const {
    const A count = part.sum([](A x, A, A) { return x == -kInfinity<A> ? A(0) : A(1); });
    const A mean = part.sum([](A x, A, A) { return x == -kInfinity<A> ? A(0) : x; }) / (count > 0 ? count : 1);
    return {count, mean, part.sum([mean](A x, A, A) { return x == -kInfinity<A> ? A(0) : (x - mean) * (x - mean); })};
  }

  static NERV_HD State merge(State a, State b) {
    const A count = a.count + b.count, gap = b.mean - a.mean, total = count > 0 ? count : 1;
    const A mean = (a.mean * a.count + b.mean * b.count) / total;
    return {count, mean, a.squares + b.squares + gap * gap * (a.count * b.count / total)};
  }

  NERV_HD Writer finish(int64_t row, State state, bool record) const {
    const A factor = 1 / sqrt(state.squares / state.count + epsilon);
    if (record) saved(row, 0) = state.mean, saved(row, 1) = factor;
    return {state.mean, factor};
  }
};

// With g = err * scale and the normalised row n: factor * (g - mean(g) - n * mean(g * n)).
template <class A>
struct LayerNormGrad {
  static constexpr A kPadding = 0;
  View<const A> saved;
  A width;

  struct Row {
    A mean, factor;
  };

  struct State {
    A g, gx;
  };

  struct Writer {
    Row row;
    A mean_g, slope;
    NERV_HD A operator()(A x, A err, A scale) const {
      return row.factor * (err * scale - mean_g - (x - row.mean) * slope);
    }
  };

  NERV_HD Row at(int64_t r) const { return {saved(r, 0), saved(r, 1)}; }

  template <class Part>
  NERV_HD State summarize(Part& part) const {
    return {part.sum([](A, A err, A scale) { return err * scale; }),
            part.sum([](A x, A err, A scale) { return err * scale * x; })};
  }
  static NERV_HD State merge(State a, State b) { return {a.g + b.g, a.gx + b.gx}; }

  NERV_HD Writer finish(Row row, State sums, bool) const {
    return {row, sums.g / width, (sums.gx - row.mean * sums.g) * row.factor * row.factor / width};
  }
};

template <class A>
struct ParameterGrads : ColumnOp {
  struct State {
    A scale, bias;
  };
  View<const A> saved;
  View<A> by_scale, by_bias;

  NERV_HD Range group(int64_t) const { return {0, saved.rows}; }
  NERV_HD State none() const { return {0, 0}; }
  NERV_HD State add(State sums, int64_t row, A x, A err) const {
    return {sums.scale + err * (x - saved(row, 0)) * saved(row, 1), sums.bias + err};
  }
  static NERV_HD State merge(State a, State b) { return {a.scale + b.scale, a.bias + b.bias}; }
  NERV_HD void finish(int64_t, Range, int64_t col, State sums) const {
    by_scale(0, col) = sums.scale, by_bias(0, col) = sums.bias;
  }
};

void layer_norm(const Tensor& x, const Tensor& scale, const Tensor& bias, double epsilon, const Tensor& out,
                const Tensor& saved) {
  const Shape shape = matrix_shape("x", x);
  check_apart(out, {&x, &scale, &bias, &saved});
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    using A = Acc<T>;
    rewrite_rows(LayerNorm<A>{{}, A(epsilon), matrix<A>("saved", saved, {shape.rows, 2})}, matrix<T>("out", out, shape),
                 x.view<const T>(), every_row<A>("scale", scale, shape), every_row<A>("bias", bias, shape));
  });
}

void layer_norm_grad(const Tensor& err, const Tensor& x, const Tensor& scale, const Tensor& saved, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  check_apart(out, {&err, &x, &scale, &saved});
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    using A = Acc<T>;
    rewrite_rows(LayerNormGrad<A>{matrix<const A>("saved", saved, {shape.rows, 2}), A(shape.cols)},
                 matrix<T>("out", out, shape), x.view<const T>(), matrix<const T>("err", err, shape),
                 every_row<A>("scale", scale, shape));
  });
}

void layer_norm_parameter_grads(const Tensor& err, const Tensor& x, const Tensor& saved, const Tensor& by_scale,
                                const Tensor& by_bias) {
  const Shape shape = matrix_shape("x", x), row{1, shape.cols};
  check_apart(by_scale, {&err, &x, &saved, &by_bias});
  check_apart(by_bias, {&err, &x, &saved});
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    using A = Acc<T>;
    const ParameterGrads<A> op{{},
                               matrix<const A>("saved", saved, {shape.rows, 2}),
                               matrix<A>("by_scale", by_scale, row),
                               matrix<A>("by_bias", by_bias, row)};
    reduce_columns(op, 1, x.view<const T>(), matrix<const T>("err", err, shape));
  });
}

}  // namespace

NERV_OP(layer_norm);
NERV_OP(layer_norm_grad);
NERV_OP(layer_norm_parameter_grads);

}  // namespace nerv
