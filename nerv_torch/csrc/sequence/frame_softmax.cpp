// The softmax down each column of each sequence. One pass sums the columns up, and a second writes the frames.
#include "loops/columns.h"
#include "loops/gather.h"

namespace nerv {
namespace {

// Leaves each column's maximum in `tops` and 1 / sum(exp(x - maximum)) in `factors`.
template <class A>
struct Normalizers : ColumnOp {
  struct State {
    A top, sum;
  };

  Offsets offsets;
  View<A> tops, factors;

  NERV_HD Range group(int64_t b) const { return offsets.sequence(b); }
  // A finite start keeps minus infinity from meeting itself.
  NERV_HD State none() const { return {std::numeric_limits<A>::lowest(), 0}; }
  NERV_HD State add(State state, int64_t, A x) const { return merge(state, {x, 1}); }
  static NERV_HD State merge(State a, State b) {
    const bool rises = b.top > a.top;
    const A ratio = exp(rises ? a.top - b.top : b.top - a.top);
    return {rises ? b.top : a.top, (rises ? b.sum : a.sum) + (rises ? a.sum : b.sum) * ratio};
  }
  NERV_HD void finish(int64_t b, Range, int64_t col, State state) const {
    tops(b, col) = state.top, factors(b, col) = 1 / state.sum;
  }
};

template <class A>
struct MeanErrors : ColumnSum<A> {
  Offsets offsets;
  View<A> means;

  NERV_HD Range group(int64_t b) const { return offsets.sequence(b); }
  NERV_HD A add(A sum, int64_t, A y, A err) const { return sum + y * err; }
  NERV_HD void finish(int64_t b, Range, int64_t col, A sum) const { means(b, col) = sum; }
};

struct Frame {
  int64_t row, sequence;  // the sequence is -1 if the offsets are bad
};

struct FrameGather : LaneGatherOp {
  Offsets offsets;

  NERV_HD Frame run(int64_t row, int64_t) const {
    const Owner own = offsets.owner(row);
    return {row, own.size() < 0 ? -1 : own.number};
  }
};

template <class T, class A = Acc<T>>
struct Probabilities : FrameGather {
  View<const T> x;
  View<const A> tops, factors;

  template <int N>
  NERV_HD Lanes<A, N> elements(Frame at, int64_t i) const {
    if (at.sequence < 0) return all_lanes<N>(not_a_number<A>());
    const auto value = read<N>(x.row(at.row) + i);
    const auto top = read<N>(tops.row(at.sequence) + i), factor = read<N>(factors.row(at.sequence) + i);
    return lanes<N>([&](int k) { return exp(value[k] - top[k]) * factor[k]; });
  }
};

template <class T, class A = Acc<T>>
struct Gradients : FrameGather {
  View<const T> ys, errs;
  View<const A> means;

  template <int N>
  NERV_HD Lanes<A, N> elements(Frame at, int64_t i) const {
    if (at.sequence < 0) return all_lanes<N>(not_a_number<A>());
    const auto y = read<N>(ys.row(at.row) + i), err = read<N>(errs.row(at.row) + i);
    const auto mean = read<N>(means.row(at.sequence) + i);
    return lanes<N>([&](int k) { return y[k] * (err[k] - mean[k]); });
  }
};

void sequence_softmax(const Tensor& x, const Tensor& offsets, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  const Offsets sequences(offsets, shape.rows);
  check_apart(out, {&x, &offsets});
  const PackedRows frames(x);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    using A = Acc<T>;
    const View<T> y = matrix<T>("out", out, shape);
    const Tensor tops = x.new_empty({sequences.count(), shape.cols}, dtype_of<A>());
    const Tensor factors = x.new_empty({sequences.count(), shape.cols}, dtype_of<A>());
    reduce_columns(Normalizers<A>{{}, sequences, tops.view<A>(), factors.view<A>()}, sequences.count(),
                   frames.view<T>());
    gather(Probabilities<T>{{{}, sequences}, frames.view<T>(), tops.view<A>(), factors.view<A>()}, y, shape.cols);
  });
}

void sequence_softmax_grad(const Tensor& err, const Tensor& y, const Tensor& offsets, const Tensor& out) {
  const Shape shape = matrix_shape("y", y);
  const Offsets sequences(offsets, shape.rows);
  check_shape("err", err, shape);
  check_apart(out, {&err, &y, &offsets});
  const PackedRows ys(y), errs(err);
  dispatch_floating(y, [&](auto type) {
    using T = typename decltype(type)::type;
    using A = Acc<T>;
    const View<T> grad = matrix<T>("out", out, shape);
    const Tensor means = y.new_empty({sequences.count(), shape.cols}, dtype_of<A>());
    reduce_columns(MeanErrors<A>{{}, sequences, means.view<A>()}, sequences.count(), ys.view<T>(), errs.view<T>());
    gather(Gradients<T>{{{}, sequences}, ys.view<T>(), errs.view<T>(), means.view<A>()}, grad, shape.cols);
  });
}

}  // namespace

NERV_OP(sequence_softmax);
NERV_OP(sequence_softmax_grad);

}  // namespace nerv
