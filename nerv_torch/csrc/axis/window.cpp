// Frames side by side: the im2col of a TDNN, its gradient, and the history that it keeps between chunks.
#include "axis/taps.h"
#include "loops/gather.h"
#include "loops/jobs.h"

namespace nerv {
namespace {

template <class T>
struct StackFrames : GatherOp {
  Taps taps;
  View<const int64_t> centres;  // the row of x for each row of the result, if there is a stride
  View<const T> x, history, table;

  NERV_HD Place row(int64_t r) const { return taps.place(centres ? centres(r, 0) : r); }

  NERV_HD Span<T> run(Place at, int64_t j) const {
    if (at.t >= at.end) return Span<T>::zeros();
    const int q = at.t + taps.offset(j), first = history || at.begin > 0 ? at.begin : 0;
    if (q < first || q >= at.end) {
      const int beyond = taps.before() + q - (q < first ? first : at.end);
      return table && beyond >= 0 ? Span<T>::of(table.row(beyond)) : Span<T>::zeros();
    }
    return Span<T>::of(q < 0 ? history.row(taps.row_at(at, q + taps.before())) : x.row(taps.row_at(at, q)));
  }
};

template <class T, class A = Acc<T>>
struct StackFramesGrad : LaneGatherOp {
  Taps taps;
  View<const int64_t> kept;  // the row of the result for each row of x, or -1, if there is a stride
  View<const T> err;
  int64_t width;

  NERV_HD Place run(int64_t r, int64_t) const { return taps.place(r); }

  template <int N>
  NERV_HD Lanes<A, N> elements(const Place& at, int64_t i) const {
    Lanes<A, N> sum = all_lanes<N>(A(0));
    for (int j = 0; j < taps.count; ++j) {
      const int centre = at.t - taps.offset(j);
      if (!at.holds(centre)) continue;
      const int64_t row = kept ? kept(taps.row_at(at, centre), 0) : taps.row_at(at, centre);
      if (row < 0 || row >= err.rows) continue;
      const auto term = read<N>(err.row(row) + j * width + i);
      each_lane<N>([&](int k) { sum.at[k] += term[k]; });
    }
    return sum;
  }
};

// An item is one column of one stream. It moves its steps in rising order, so the history can change in place.
template <class T>
struct KeepHistory {
  View<const T> x;
  View<const int64_t> ends;
  View<T> history;

  int64_t tiles() const { return ceil_div(ends.rows * x.cols, +kTileItems); }

  NERV_HD void operator()(int64_t tile, void*) const {
    const int64_t streams = ends.rows, depth = history.rows / streams;
    const int64_t first = tile * kTileItems, left = streams * x.cols - first;
    block_for(left < kTileItems ? int(left) : int(kTileItems), [&](int item) {
      const int64_t b = (first + item) / x.cols, col = (first + item) % x.cols, end = ends(b, 0);
      if (end <= 0 || end * streams > x.rows) return;
      for (int64_t h = 0; h < depth; ++h) {
        const int64_t t = end - depth + h;
        history(h * streams + b, col) = t < 0 ? history((t + depth) * streams + b, col) : x(t * streams + b, col);
      }
    });
  }
};

void stack_frames(const Tensor& x, const Tensor& begin, const Tensor& end, const OptionalTensor& centres, int64_t start,
                  int64_t dilation, const OptionalTensor& history, const OptionalTensor& table, const Tensor& out) {
  const Taps taps = checked_taps(begin, end, start, dilation, x, out);
  check_shape("history", history, {taps.before() * taps.streams, x.size(1)});
  check_shape("table", table, {taps.before() + taps.after(), x.size(1)});
  NERV_CHECK(centres || out.size(0) == x.size(0), "without centres, ", out, " needs the rows of ", x);
  check_apart(out, {&x, &history, &table});
  const PackedRows frames(x), past(history ? history : x), edges(table ? table : x);
  dispatch<float, double, Half, BFloat16, int64_t>(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const StackFrames<T> op{{},
                            taps,
                            every_col<int64_t>("centres", centres, {out.size(0), 1}),
                            frames.view<T>(),
                            history ? past.view<T>() : View<const T>{},
                            table ? edges.view<T>() : View<const T>{}};
    gather(op, out.view<T>(), x.size(1));
  });
}

void stack_frames_grad(const Tensor& err, const Tensor& begin, const Tensor& end, const OptionalTensor& kept,
                       int64_t start, int64_t dilation, const Tensor& out) {
  const Taps taps = checked_taps(begin, end, start, dilation, out, err);
  check_apart(out, {&err});
  const PackedRows errors(err);
  const auto rows = every_col<int64_t>("kept", kept, {out.size(0), 1});
  dispatch_floating(err, [&](auto type) {
    using T = typename decltype(type)::type;
    gather(StackFramesGrad<T>{{}, taps, rows, errors.view<T>(), out.size(1)}, out.view<T>(), out.size(1));
  });
}

// `history` becomes the last steps before `ends[b]` of each stream, from `x` and from what it held.
void keep_history(const Tensor& x, const Tensor& ends, const Tensor& history) {
  const Shape shape = matrix_shape("history", history);
  const int64_t streams = ends.numel();
  NERV_CHECK(streams > 0 && shape.rows % streams == 0 && matrix_shape("x", x).cols == shape.cols, "the history ",
             history, " does not suit ", x, " and ", ends);
  check_apart(history, {&x});
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const KeepHistory<T> op{x.view<const T>(), every_col<int64_t>("ends", ends, {streams, 1}), history.view<T>()};
    for_job(op);
  });
}

}  // namespace

NERV_OP(stack_frames);
NERV_OP(stack_frames_grad);
NERV_OP(keep_history);

}  // namespace nerv
