// Context projection: block j of frame t is frame t + start + j of its sequence, or a row of the padding table.
#include "frame/splicing.h"

namespace nerv {
namespace {

Splicing splicing(const Tensor& offsets, Shape shape, int64_t start, int64_t length) {
  NERV_CHECK(0 < length && length < 1 << 30 && -(1 << 30) < start && start < 1 << 30,
             "length must be in [1, 2^30) and start within 2^30 of 0, got ", length, " and ", start);
  return {Offsets(offsets, shape.rows), start, length, shape.cols};
}

// The table's rows stand for the frames just before a sequence, and then for those just after it.
NERV_HD int64_t rows_before(const Splicing& window) { return window.start < 0 ? -window.start : 0; }
int64_t table_rows(const Splicing& window) {
  return rows_before(window) + std::max<int64_t>(0, window.start + window.length - 1);
}

template <class T>
struct Project : Splice<T> {
  View<const T> table;

  NERV_HD Span<T> run(Frame at, int64_t j) const {
    if (at.own.size() < 0) return Span<T>::bad();
    const int64_t q = at.row + this->start + j;
    if (at.own.begin <= q && q < at.own.end) return Span<T>::of(this->x.row(q));
    if (!table) return Span<T>::zeros();
    return Span<T>::of(table.row(rows_before(*this) + q - (q < at.own.begin ? at.own.begin : at.own.end)));
  }
};

template <class T>
struct FrameGrad : SpliceGrad<T> {
  NERV_HD auto run(Frame at, int64_t) const { return this->diagonal(at.own, at.row); }
};

// Row b is the table's gradient from sequence b alone.
template <class T>
struct TableGrad : SpliceGrad<T> {
  NERV_HD Range row(int64_t b) const { return this->offsets.sequence(b); }
  NERV_HD auto run(Range own, int64_t table_row) const {
    const int64_t beyond = table_row - rows_before(*this);
    return this->diagonal(own, beyond + (beyond < 0 ? own.begin : own.end));
  }
};

void context_project(const Tensor& x, const Tensor& offsets, int64_t start, int64_t length,
                     const OptionalTensor& padding, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  const Splicing window = splicing(offsets, shape, start, length);
  check_shape("padding", padding, {table_rows(window), shape.cols});
  check_shape("out", out, {shape.rows, length * shape.cols});
  check_apart(out, {&x, &offsets, &padding});
  const PackedRows frames(x), table(padding ? padding : x);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    splice(Project<T>{{{}, window, frames.view<T>()}, padding ? table.view<T>() : View<const T>{}}, out.view<T>());
  });
}

void context_project_grad(const Tensor& grad_out, const Tensor& offsets, int64_t start, int64_t length,
                          const Tensor& out) {
  const Shape shape = matrix_shape("out", out);
  const Splicing window = splicing(offsets, shape, start, length);
  check_shape("err", grad_out, {shape.rows, length * shape.cols});
  check_apart(out, {&grad_out, &offsets});
  const PackedRows gradients(grad_out);
  dispatch_floating(grad_out, [&](auto type) {
    using T = typename decltype(type)::type;
    splice(FrameGrad<T>{{{}, window, gradients.view<T>()}}, out.view<T>());
  });
}

// `out` is [B, table rows * D], in float32 or float64. Its column sums are the table's gradient.
void context_padding_grads(const Tensor& grad_out, const Tensor& offsets, int64_t start, int64_t length,
                           const Tensor& out) {
  const Shape shape = matrix_shape("err", grad_out);
  const Splicing window = splicing(offsets, {shape.rows, shape.cols / std::max<int64_t>(length, 1)}, start, length);
  check_shape("err", grad_out, {shape.rows, length * window.width});
  check_shape("out", out, {window.offsets.count(), table_rows(window) * window.width});
  check_apart(out, {&grad_out, &offsets});
  const PackedRows gradients(grad_out);
  dispatch_floating(grad_out, [&](auto type) {
    using T = typename decltype(type)::type;
    gather(TableGrad<T>{{{}, window, gradients.view<T>()}}, out.view<Acc<T>>(), window.width);
  });
}

}  // namespace

NERV_OP(context_project);
NERV_OP(context_project_grad);
NERV_OP(context_padding_grads);

}  // namespace nerv
