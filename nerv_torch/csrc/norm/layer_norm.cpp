// Layer normalisation together with the steps that usually surround it, in one launch for each direction:
//
//   out = residual + dropout(relu(layer_norm(x))),  and `stacked` gets `out` as the next layer's window of frames
//
// Each of those steps is optional. `saved` is [rows, 2]: the mean, and 1 / the standard deviation.
#include "axis/taps.h"
#include "common/activation.h"
#include "elementwise/dropout.h"
#include "loops/teams.h"

namespace nerv {
namespace {

template <class T>
View<T> rows_of(const char* name, const Tensor& tensor, Shape shape) {
  const View<T> m = matrix<T>(name, tensor, shape);
  NERV_CHECK(!m || m.col_stride == 1, name, " needs contiguous rows, got ", tensor);
  return m;
}

// What both directions read.
template <class T, class A = Acc<T>>
struct Chain {
  View<const T> x;
  View<const A> scale, bias;
  View<A> saved;
  bool relu;
  DropoutMask<A> dropout;
  Taps taps;

  NERV_HD void prepare() { dropout.prepare(); }

  template <class Team, class Array>
  NERV_HD void drop(Team& team, int64_t row, Array& values) const {
    if (dropout) team.each([&](int i, int col) { values[i] *= dropout.factor(row * x.cols + col); });
  }
};

template <class T, class A = Acc<T>>
struct Forward : Chain<T> {
  static constexpr int kSums = 0, kArrays = 1;
  A epsilon;
  View<const T> residual, history;
  View<T> out, stacked;

  template <class Team, class Sums>
  NERV_HD void operator()(Team& team, int64_t row, Sums&) const {
    const auto x = team.read(this->x.row(row)), skip = team.read((residual ? residual : this->x).row(row));
    const auto scale = team.read(this->scale.data), bias = team.read(this->bias.data);
    const Place at = this->taps.place(row);
    const A width = this->x.cols, mean = team.sum([&](auto i, auto) { return x[i]; }) / width;
    const A factor = 1 / sqrt(team.sum([&](auto i, auto) { return (x[i] - mean) * (x[i] - mean); }) / width + epsilon);
    if (team.leads()) this->saved(row, 0) = mean, this->saved(row, 1) = factor;

    auto y = team.array(0);
    team.each([&](int i, int) { y[i] = (x[i] - mean) * factor * scale[i] + bias[i]; });
    if (this->relu) team.each([&](int i, int) { y[i] = activate(Activation::kRelu, y[i]); });
    this->drop(team, row, y);
    if (residual) team.each([&](int i, int) { y[i] += skip[i]; });
    team.write(out.row(row), [&](int i, int) { return y[i]; });
    if (stacked) stack(team, at, y);
  }

  // A row goes into each window that holds it. In its own window, it fills the blocks that no row of this chunk does.
  template <class Team, class Array>
  NERV_HD void stack(Team& team, const Place& at, const Array& y) const {
    const Taps& taps = this->taps;
    for (int64_t j = 0; j < taps.count; ++j) {
      const auto block = [&](int64_t t) { return stacked.row(taps.row_at(t, at.b)) + j * out.cols; };
      const int64_t centre = at.t - taps.offset(j), source = at.t + taps.offset(j);
      if (at.holds(centre)) team.write(block(centre), [&](int i, int) { return y[i]; });
      if (history && source < 0 && source >= at.begin) {
        const auto past = team.read(history.row(taps.row_at(source + taps.before(), at.b)));
        team.write(block(at.t), [&](int i, int) { return past[i]; });
      } else if (!at.holds(source)) {
        team.write(block(at.t), [](int, int) { return A(0); });
      }
    }
  }
};

// With the normalised row n, and g = scale * the gradient of layer_norm's result, the gradient of x is
// factor * (g - mean(g) - n * mean(g * n)).
template <class T, class A = Acc<T>>
struct Backward : Chain<T> {
  static constexpr int kSums = 3, kArrays = 1;
  bool x_is_relu;
  View<const T> grad, more_grad, stacked_grad;
  View<T> x_grad, residual_grad;

  template <class Team, class Sums>
  NERV_HD void operator()(Team& team, int64_t row, Sums& sums) const {
    const auto x = team.read(this->x.row(row));
    const A width = this->x.cols, mean = this->saved(row, 0), factor = this->saved(row, 1);
    const auto n = [&](auto i) { return (x[i] - mean) * factor; };
    auto g = team.array(0);
    add_up(team, row, g);
    const auto scale = team.read(this->scale.data);
    if (residual_grad) team.write(residual_grad.row(row), [&](int i, int) { return g[i]; });
    this->drop(team, row, g);
    if (this->relu) {
      const auto bias = team.read(this->bias.data);
      team.each([&](int i, int) { g[i] = activation_grad(Activation::kRelu, g[i], n(i) * scale[i] + bias[i]); });
    }
    team.each([&](int i, int) { sums[0][i] += g[i] * n(i), sums[1][i] += g[i], g[i] *= scale[i]; });
    if (!x_grad) return;

    const A mean_g = team.sum([&](auto i, auto) { return g[i]; }) / width;
    const A mean_gn = team.sum([&](auto i, auto) { return g[i] * n(i); }) / width;
    team.each([&](int i, int) { g[i] = factor * (g[i] - mean_g - n(i) * mean_gn); });
    if (x_is_relu) team.each([&](int i, int) { g[i] = activation_grad(Activation::kRelu, g[i], x[i]); });
    team.each([&](int i, int) { sums[2][i] += g[i]; });
    team.write(x_grad.row(row), [&](int i, int) { return g[i]; });
  }

  // The gradient of `out`, from all its readers. Every load is issued before `place` is needed, so none waits for it.
  template <class Team, class Array>
  NERV_HD void add_up(Team& team, int64_t row, Array& g) const {
    const Taps& taps = this->taps;
    const Place at = taps.place(row);
    team.each([&](int i, int) { g[i] = 0; });
    const auto add = [&](const auto& term) { team.each([&](int i, int) { g[i] += term[i]; }); };
    const auto first = team.read((grad ? grad : this->x).row(row));
    for (int64_t j = 0; j < taps.count; j += 2) {
      const auto block = [&](int64_t j) {
        const int64_t centre = clamp<int64_t>(at.t - taps.offset(j), 0, taps.begin.rows - 1);
        return team.read(stacked_grad.row(taps.row_at(centre, at.b)) + j * this->x.cols);
      };
      const bool has_second = j + 1 < taps.count;
      const auto one = block(j), two = block(j + has_second);
      if (at.holds(at.t - taps.offset(j))) add(one);
      if (has_second && at.holds(at.t - taps.offset(j + 1))) add(two);
    }
    if (grad) add(first);
    if (more_grad) add(team.read(more_grad.row(row)));
  }
};

// The arguments that start both ops. `begin` and `end` come with `stacked`, and are as in taps.h.
template <class T, class A = Acc<T>>
Chain<T> checked_chain(const Tensor& x, const PackedRows& packed, const Tensor& scale, const Tensor& bias,
                       const Tensor& saved, bool relu, double rate, const Tensor& state, int64_t salt,
                       const Tensor& begin, const Tensor& end, int64_t start, int64_t dilation, const Tensor& stacked) {
  const Shape shape = matrix_shape("x", x), row{1, shape.cols};
  NERV_CHECK(!stacked || (begin && end), "a window needs begin and end");
  return {packed.view<T>(),
          rows_of<const A>("scale", scale, row),
          rows_of<const A>("bias", bias, row),
          matrix<A>("saved", saved, {shape.rows, 2}),
          relu,
          {rate, state, salt},
          stacked ? checked_taps(begin, end, start, dilation, x, stacked) : Taps{}};
}

void layer_norm(const Tensor& x, const Tensor& scale, const Tensor& bias, const Tensor& saved, bool relu, double rate,
                const OptionalTensor& state, int64_t salt, const OptionalTensor& begin, const OptionalTensor& end,
                int64_t start, int64_t dilation, double epsilon, const OptionalTensor& residual,
                const OptionalTensor& history, const Tensor& out, const OptionalTensor& stacked) {
  const Shape shape = matrix_shape("x", x);
  check_apart(out, {&x, &scale, &bias, &saved, &residual, &history, &stacked});
  check_apart(stacked, {&x, &scale, &bias, &saved, &residual, &history});
  const PackedRows packed(x);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const auto chain =
        checked_chain<T>(x, packed, scale, bias, saved, relu, rate, state, salt, begin, end, start, dilation, stacked);
    const Forward<T> op{chain,
                        Acc<T>(epsilon),
                        rows_of<const T>("residual", residual, shape),
                        rows_of<const T>("history", history, {chain.taps.before() * chain.taps.begin.cols, shape.cols}),
                        rows_of<T>("out", out, shape),
                        rows_of<T>("stacked", stacked, {shape.rows, chain.taps.count * shape.cols})};
    for_rows<T>(op, shape, rows_are_aligned(op.x, op.scale, op.bias, op.residual, op.history, op.out, op.stacked));
  });
}

// The gradient of `out` is the sum of `grad`, `more_grad` and what `stacked_grad` holds for it. With `x_is_relu`,
// `x_grad` is taken back through the ReLU that gave `x`. `partial_sums` is [any number, 3 * width]: its rows add up to
// the gradient of the scale, that of the bias, and the column sums of `x_grad`.
void layer_norm_grad(const Tensor& x, const Tensor& scale, const Tensor& bias, const Tensor& saved, bool relu,
                     double rate, const OptionalTensor& state, int64_t salt, const OptionalTensor& begin,
                     const OptionalTensor& end, int64_t start, int64_t dilation, bool x_is_relu,
                     const OptionalTensor& grad, const OptionalTensor& more_grad, const OptionalTensor& stacked_grad,
                     const OptionalTensor& x_grad, const OptionalTensor& residual_grad, const Tensor& partial_sums) {
  const Shape shape = matrix_shape("x", x), sums{matrix_shape("partial_sums", partial_sums).rows, 3 * shape.cols};
  NERV_CHECK(sums.rows > 0, "partial_sums needs a row");
  for (const Tensor* out : std::initializer_list<const Tensor*>{&x_grad, &residual_grad, &partial_sums})
    check_apart(*out, {&x, &scale, &bias, &saved, &grad, &more_grad, &stacked_grad});
  const PackedRows packed(x), packed_grad(grad ? grad : x);
  check_shape("grad", grad, shape);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const auto chain = checked_chain<T>(x, packed, scale, bias, saved, relu, rate, state, salt, begin, end, start,
                                        dilation, stacked_grad);
    const Backward<T> op{chain,
                         x_is_relu,
                         grad ? packed_grad.view<T>() : View<const T>{},
                         rows_of<const T>("more_grad", more_grad, shape),
                         rows_of<const T>("stacked_grad", stacked_grad, {shape.rows, chain.taps.count * shape.cols}),
                         rows_of<T>("x_grad", x_grad, shape),
                         rows_of<T>("residual_grad", residual_grad, shape)};
    const bool aligned =
        rows_are_aligned(op.x, op.scale, op.bias, op.grad, op.more_grad, op.stacked_grad, op.x_grad, op.residual_grad);
    for_rows<T>(op, shape, aligned, rows_of<Acc<T>>("partial_sums", partial_sums, sums));
  });
}

}  // namespace

NERV_OP(layer_norm);
NERV_OP(layer_norm_grad);

}  // namespace nerv
