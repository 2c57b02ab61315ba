// Context projection: block j of frame t is frame t + start + j of its sequence, or a row of the padding table.
#include "common/offsets.h"
#include "loops/gather.h"

namespace nerv {
namespace {

struct Context {
  int64_t start, length, width;

  Context(int64_t start, int64_t length, int64_t width) : start(start), length(length), width(width) {
    NERV_CHECK(0 < length && length < 1 << 30 && std::abs(start) < 1 << 30,
               "length must be in [1, 2^30) and start within 2^30 of 0, got ", length, " and ", start);
  }

  // The table's rows stand for the frames just before a sequence, and then for those just after it.
  NERV_HD int64_t rows_before() const { return start < 0 ? -start : 0; }
  int64_t table_rows() const { return rows_before() + std::max<int64_t>(0, start + length - 1); }
};

template <class T>
struct Project : GatherOp {
  View<const T> x, table;
  Offsets offsets;
  Context context;

  struct Frame {
    int64_t row;
    Range own;
  };

  NERV_HD Frame row(int64_t r) const { return {r, offsets.around(r)}; }

  NERV_HD Span<T> run(Frame at, int64_t j) const {
    if (at.own.size() < 0) return Span<T>::bad();
    const int64_t q = at.row + context.start + j;
    if (at.own.begin <= q && q < at.own.end) return Span<T>::of(x.row(q));
    if (!table) return Span<T>::zeros();
    return Span<T>::of(table.row(context.rows_before() + q - (q < at.own.begin ? at.own.begin : at.own.end)));
  }
};

// The adjoint. Frame q, inside its sequence or beyond it, was block q - start - t of each row t near it: a diagonal.
template <class T, class A = Acc<T>>
struct DiagonalSums : LaneGatherOp {
  static constexpr bool kLongSums = true;
  View<const T> err;
  Offsets offsets;
  Context context;

  struct Diagonal {
    const T* first;
    int count;  // negative if the offsets are bad
  };

  NERV_HD Diagonal diagonal(Range own, int64_t q) const {
    if (own.size() < 0) return {nullptr, -1};
    const int64_t last = q - context.start, top = std::max(last - context.length + 1, own.begin);
    const int64_t count = std::min(last + 1, own.end) - top;
    return count > 0 ? Diagonal{err.row(top) + (last - top) * context.width, static_cast<int>(count)} : Diagonal{};
  }

  template <int N>
  NERV_HD Lanes<A, N> elements(Diagonal run, int64_t i) const {
    Lanes<A, N> sum = all_lanes<N>(run.count < 0 ? not_a_number<A>() : A(0));
    const int64_t step = err.row_stride - context.width;
    fold<N>(run.first + i, step, run.count, [&](int, int k, A term) { sum.at[k] += term; });
    return sum;
  }
};

template <class T>
struct FrameGrad : DiagonalSums<T> {
  NERV_HD auto run(int64_t row, int64_t) const { return this->diagonal(this->offsets.around(row), row); }
};

// Row b is the table's gradient from sequence b alone.
template <class T>
struct TableGrad : DiagonalSums<T> {
  NERV_HD auto run(int64_t b, int64_t table_row) const {
    const Range own = this->offsets.sequence(b);
    const int64_t beyond = table_row - this->context.rows_before();
    return this->diagonal(own, beyond + (beyond < 0 ? own.begin : own.end));
  }
};

void context_project(const Tensor& x, const Tensor& offsets, int64_t start, int64_t length,
                     const OptionalTensor& padding, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  const Context context(start, length, shape.cols);
  check_shape("padding", padding, {context.table_rows(), shape.cols});
  check_shape("out", out, {shape.rows, length * shape.cols});
  check_apart(out, {&x, &offsets, &padding});
  const PackedRows frames(x), table(padding ? padding : x);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const View<const T> beyond = padding ? table.view<T>() : View<const T>{};
    gather(Project<T>{{}, frames.view<T>(), beyond, Offsets(offsets, shape.rows), context}, out.view<T>(), shape.cols);
  });
}

void context_project_grad(const Tensor& err, const Tensor& offsets, int64_t start, int64_t length, const Tensor& out) {
  const Shape shape = matrix_shape("out", out);
  const Context context(start, length, shape.cols);
  check_shape("err", err, {shape.rows, length * shape.cols});
  check_apart(out, {&err, &offsets});
  const PackedRows errors(err);
  dispatch_floating(err, [&](auto type) {
    using T = typename decltype(type)::type;
    gather(FrameGrad<T>{{{}, errors.view<T>(), Offsets(offsets, shape.rows), context}}, out.view<T>(), shape.cols);
  });
}

// `out` is [B, table rows * D], in float32 or float64. Its column sums are the table's gradient.
void context_padding_grads(const Tensor& err, const Tensor& offsets, int64_t start, int64_t length, const Tensor& out) {
  const Shape shape = matrix_shape("err", err);
  const Context context(start, length, shape.cols / std::max<int64_t>(length, 1));
  const Offsets sequences(offsets, shape.rows);
  check_shape("err", err, {shape.rows, length * context.width});
  check_shape("out", out, {sequences.count(), context.table_rows() * context.width});
  check_apart(out, {&err, &offsets});
  const PackedRows errors(err);
  dispatch_floating(err, [&](auto type) {
    using T = typename decltype(type)::type;
    gather(TableGrad<T>{{{}, errors.view<T>(), sequences, context}}, out.view<Acc<T>>(), context.width);
  });
}

}  // namespace

NERV_OP(context_project);
NERV_OP(context_project_grad);
NERV_OP(context_padding_grads);

}  // namespace nerv
