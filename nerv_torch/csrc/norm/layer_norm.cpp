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

// What both directions read.
template <class T, class A = Acc<T>>
struct Chain {
  Rows<const T> x;
  Rows<const A> scale, bias;
  Rows<A> saved;
  int width;
  A per_column;  // 1 / width
  bool relu;
  DropoutMask<A> dropout;
  Taps taps;

  NERV_HD DropoutMask<A> loaded_mask() const {
    DropoutMask<A> mask = dropout;
    mask.load();
    return mask;
  }

  template <class Team, class Array>
  NERV_HD void drop(Team& team, DropoutMask<A> mask, int row, Array& values) const {
    if (!mask) return;
    mask.make_key();
    team.each([&](int i, int col) { values[i] *= mask.factor(int64_t{row} * width + unsigned(col)); });
  }
};

template <class T, class A = Acc<T>>
struct Forward : Chain<T> {
  static constexpr int kSums = 0, kArrays = 1;
  A epsilon;
  Rows<const T> residual, history;
  Rows<T> out, stacked;

  template <class Team, class Sums>
  NERV_HD void operator()(Team& team, int row, Sums&) const {
    const auto x = team.read(this->x[row]), skip = team.read((residual ? residual : this->x)[row]);
    const RawPlace at = this->taps.raw_place(row);
    const auto mask = this->loaded_mask();
    const A mean = team.sum([&](auto i, auto) { return x[i]; }) * this->per_column;
    const auto scale = team.read(this->scale.data), bias = team.read(this->bias.data);
    const A variance = team.sum([&](auto i, auto) { return (x[i] - mean) * (x[i] - mean); }) * this->per_column;
    const A factor = 1 / sqrt(variance + epsilon);
    if (team.leads()) this->saved[row][0] = mean, this->saved[row][1] = factor;

    auto y = team.array(0);
    team.each([&](int i, int) { y[i] = (x[i] - mean) * factor * scale[i] + bias[i]; });
    if (this->relu) team.each([&](int i, int) { y[i] = activate(Activation::kRelu, y[i]); });
    this->drop(team, mask, row, y);
    if (residual) team.each([&](int i, int) { y[i] += skip[i]; });
    team.write(out[row], [&](int i, int) { return y[i]; });
    stack(team, at, y);
  }

  // A row goes into each window that holds it. In its own window, it fills the blocks that no row of this chunk does.
  template <class Team, class Array>
  NERV_HD void stack(Team& team, const RawPlace& at, const Array& y) const {
    const Taps& taps = this->taps;
    NERV_ROLLED
    for (int j = 0; j < taps.count; ++j) {
      const int centre = at.t - taps.offset(j), source = at.t + taps.offset(j), col = j * this->width;
      if (taps.holds(at, centre)) team.write(stacked[taps.row_at(at, centre)] + col, [&](int i, int) { return y[i]; });
      if (taps.holds(at, source)) continue;
      if (history && source < 0 && source >= at.begin) {
        const auto past = team.read(history[taps.row_at(at, source + taps.before())]);
        team.write(stacked[at.row] + col, [&](int i, int) { return past[i]; });
      } else {
        team.write(stacked[at.row] + col, [](int, int) { return A(0); });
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
  Rows<const T> grad, more_grad, stacked_grad;
  Rows<T> x_grad, residual_grad;

  template <class Team, class Sums>
  NERV_HD void operator()(Team& team, int row, Sums& sums) const {
    const auto x = team.read(this->x[row]);
    const A mean = this->saved[row][0], factor = this->saved[row][1];
    const auto n = [&](auto i) { return (x[i] - mean) * factor; };
    const auto mask = this->loaded_mask();
    auto g = team.array(0);
    add_up(team, row, g);
    const auto scale = team.read(this->scale.data);
    if (residual_grad) team.write(residual_grad[row], [&](int i, int) { return g[i]; });
    this->drop(team, mask, row, g);
    if (this->relu) {
      const auto bias = team.read(this->bias.data);
      team.each([&](int i, int) { g[i] = activation_grad(Activation::kRelu, g[i], n(i) * scale[i] + bias[i]); });
    }
    team.each([&](int i, int) { sums[0][i] += g[i] * n(i), sums[1][i] += g[i], g[i] *= scale[i]; });
    if (!x_grad) return;

    const A mean_g = team.sum([&](auto i, auto) { return g[i]; }) * this->per_column;
    const A mean_gn = team.sum([&](auto i, auto) { return g[i] * n(i); }) * this->per_column;
    team.each([&](int i, int) { g[i] = factor * (g[i] - mean_g - n(i) * mean_gn); });
    if (x_is_relu) team.each([&](int i, int) { g[i] = activation_grad(Activation::kRelu, g[i], x[i]); });
    team.each([&](int i, int) { sums[2][i] += g[i]; });
    team.write(x_grad[row], [&](int i, int) { return g[i]; });
  }

  // The gradient of `out`, from all its readers. The window's blocks are loaded three at a time, whether or not they
  // turn out to be in the row's sequence, so that no load waits for another.
  template <class Team, class Array>
  NERV_HD void add_up(Team& team, int row, Array& g) const {
    const Taps& taps = this->taps;
    team.each([&](int i, int) { g[i] = 0; });
    const auto add = [&](const auto& term) { team.each([&](int i, int) { g[i] += term[i]; }); };
    const auto first = team.read((grad ? grad : this->x)[row]);
    const RawPlace at = taps.raw_place(row);
    NERV_ROLLED
    for (int j = 0; j < taps.count; j += 3) {
      const auto centre = [&](int k) { return j + k < taps.count ? at.t - taps.offset(j + k) : -1; };
      const auto block = [&](int k) {
        const bool exists = unsigned(centre(k)) < unsigned(taps.steps);
        return team.read(stacked_grad[exists ? taps.row_at(at, centre(k)) : row] + (exists ? j + k : j) * this->width);
      };
      const auto one = block(0), two = block(1), three = block(2);
      if (taps.holds(at, centre(0))) add(one);
      if (taps.holds(at, centre(1))) add(two);
      if (taps.holds(at, centre(2))) add(three);
    }
    if (grad) add(first);
    if (more_grad) add(team.read(more_grad[row]));
  }
};

// The arguments that start both ops. `begin` and `end` come with `stacked`, and are as in taps.h.
template <class T, class A = Acc<T>>
Chain<T> checked_chain(const Tensor& x, const PackedRows& packed, const Tensor& scale, const Tensor& bias,
                       const Tensor& saved, bool relu, double rate, const Tensor& state, int64_t salt,
                       const Tensor& begin, const Tensor& end, int64_t start, int64_t dilation, const Tensor& stacked) {
  const Shape shape = matrix_shape("x", x), row{1, shape.cols};
  NERV_CHECK(!stacked || (begin && end), "a window needs begin and end");
  Taps taps;
  if (stacked) taps = checked_taps(begin, end, start, dilation, x, stacked);
  return {{"x", packed.view<T>()},
          {"scale", scale, row},
          {"bias", bias, row},
          {"saved", saved, {shape.rows, 2}},
          int(shape.cols),
          A(1) / shape.cols,
          relu,
          {rate, state, salt},
          taps};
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
                        {"residual", residual, shape},
                        {"history", history, {chain.taps.before() * chain.taps.streams, shape.cols}},
                        {"out", out, shape},
                        {"stacked", stacked, {shape.rows, chain.taps.count * shape.cols}}};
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
  NERV_CHECK(sums.rows > 0 && partial_sums.is_contiguous(), "partial_sums must be contiguous, and have a row");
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
                         {"grad", grad ? packed_grad.view<T>() : View<const T>{}},
                         {"more_grad", more_grad, shape},
                         {"stacked_grad", stacked_grad, {shape.rows, chain.taps.count * shape.cols}},
                         {"x_grad", x_grad, shape},
                         {"residual_grad", residual_grad, shape}};
    const bool aligned =
        rows_are_aligned(op.x, op.scale, op.bias, op.grad, op.more_grad, op.stacked_grad, op.x_grad, op.residual_grad);
    for_rows<T>(op, shape, aligned, matrix<Acc<T>>("partial_sums", partial_sums, sums));
  });
}

}  // namespace

NERV_OP(layer_norm);
NERV_OP(layer_norm_grad);

}  // namespace nerv
