// Frame splicing: row r becomes rows r - context to r + context side by side, with an utterance's edge rows repeated.
#include "frame/splicing.h"

namespace nerv {
namespace {

template <class T>
struct Expand : Splice<T> {
  NERV_HD Span<T> run(Frame at, int64_t j) const {
    if (at.own.size() < 0) return Span<T>::bad();
    return Span<T>::of(this->x.row(clamp(at.row + this->start + j, at.own.begin, at.own.end - 1)));
  }
};

// The adjoint. A sequence's first and last frames were repeated as padding, so each also sums a triangle of the
// gradient.
template <class T, class Base = SpliceGrad<T>>
struct ExpandGrad : Base {
  using Base::x, Base::width, Base::reach;

  struct Run {
    typename Base::Diagonal diagonal;
    int before, after;  // rows in the triangle of the first frame, and of the last
    int64_t row;
  };

  NERV_HD Run run(Frame at, int64_t) const {
    const auto [q, own] = at;
    const int edge = static_cast<int>(clamp<int64_t>(own.size(), 0, reach()));
    return {this->diagonal(own, q), q == own.begin ? edge : 0, q == own.end - 1 ? edge : 0, q};
  }

  template <int N>
  NERV_HD Lanes<Acc<T>, N> elements(const Run& run, int64_t i) const {
    auto sum = Base::template elements<N>(run.diagonal, i);
    for (int edge = 0; edge < run.before + run.after; ++edge) {
      const int k = edge < run.before ? edge : edge - run.before;
      const T* const first = edge < run.before ? &x(run.row + k, i) : &x(run.row - k, (reach() + k + 1) * width + i);
      read_strided<N>(first, width, static_cast<int>(reach() - k),
                      [&](int, int lane, Acc<T> term) { sum.at[lane] += term; });
    }
    return sum;
  }
};

Splicing splicing(const Tensor& offsets, Shape shape, int64_t context) {
  NERV_CHECK(0 <= context && context < 1 << 30, "context must be in [0, 2^30), got ", context);
  return {Offsets(offsets, shape.rows), -context, 2 * context + 1, shape.cols};
}

void expand_frm(const Tensor& x, int64_t context, const OptionalTensor& offsets, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  const Splicing window = splicing(offsets, shape, context);
  check_shape("out", out, {shape.rows, window.length * shape.cols});
  check_apart(out, {&x});
  const PackedRows frames(x);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    splice(Expand<T>{{{}, window, frames.view<T>()}}, out.view<T>());
  });
}

void expand_frm_grad(const Tensor& grad_out, int64_t context, const OptionalTensor& offsets, const Tensor& out) {
  const Shape shape = matrix_shape("out", out);
  const Splicing window = splicing(offsets, shape, context);
  check_shape("err", grad_out, {shape.rows, window.length * shape.cols});
  check_apart(out, {&grad_out});
  const PackedRows gradients(grad_out);
  dispatch_floating(grad_out, [&](auto type) {
    using T = typename decltype(type)::type;
    splice(ExpandGrad<T>{{{}, window, gradients.view<T>()}}, out.view<T>());
  });
}

}  // namespace

NERV_OP(expand_frm);
NERV_OP(expand_frm_grad);

}  // namespace nerv
