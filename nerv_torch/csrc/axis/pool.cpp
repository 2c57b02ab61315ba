// Between the frames of time-major streams and one row for each of their sequences: sums, and their adjoint.
//
// Row s * streams + b of `pooled` is for sequence number s of stream b. Both ops divide by the sequence's frames in
// this chunk, raised to `power`: 0 for a sum or a repetition, 1 for a mean, or 0.5.
#include "common/operands.h"
#include "loops/jobs.h"

namespace nerv {
namespace {

struct Sequences {
  View<const int64_t> number, begin, end;  // [steps, streams], as find_sequences gives them
  double power;

  // Of the sequence at a valid step.
  NERV_HD int64_t first(int64_t t, int64_t b) const { return std::max<int64_t>(begin(t, b), 0); }
  NERV_HD int64_t frames(int64_t t, int64_t b) const { return std::min(end(t, b), end.rows) - first(t, b); }

  template <class A>
  NERV_HD A factor(int64_t frames) const {
    return power == 0 || frames <= 0 ? 1 : 1 / (power == 1 ? A(frames) : std::sqrt(A(frames)));
  }
};

// A tile is some columns of one sequence.
template <class T, class A = Acc<T>>
struct PoolFrames {
  static constexpr int N = kItemLanes<A>;
  using Sums = VectorSums<A, N>;
  Sequences sequences;
  View<const T> x;
  View<T> pooled;
  Sums sums;

  NERV_HD int64_t per_row() const { return ceil_div(x.cols, N * sums.vectors()); }
  int64_t tiles() const { return pooled.rows * per_row(); }

  NERV_HD void operator()(int64_t tile, void* scratch) const {
    const int64_t streams = sequences.end.cols, row = tile / per_row(), s = row / streams, b = row % streams;
    const int64_t first_col = tile % per_row() * N * sums.vectors();
    const int cols = std::min<int64_t>(x.cols - first_col, N * sums.vectors());
    int64_t t = 0, frames = 0;
    for (; t < sequences.end.rows; t += frames, frames = 0) {  // from one sequence's first step to the next one's
      const int64_t number = sequences.number(t, b), left = std::min(sequences.end(t, b), sequences.end.rows) - t;
      if (left <= 0 || number > s) break;
      frames = left;
      if (number == s) break;
    }
    const A factor = sequences.factor<A>(frames);
    sums.run(
        ceil_div(cols, N), frames, streams * x.row_stride, scratch,
        [&](int v) {
          return typename Sums::template Terms<T>{x.row(t * streams + b) + first_col + v * N, cols - v * N};
        },
        [&](int v, const auto& sum) {
          write(pooled.row(row) + first_col + v * N, lanes<N>([&](int k) { return sum[k] * factor; }), cols - v * N);
        });
  }
};

template <class T, class A = Acc<T>>
struct SpreadOverFrames {
  static constexpr int N = kItemLanes<T>, kItemsPerThread = 2;
  Sequences sequences;
  View<const T> pooled;
  View<T> out;
  ItemGrid<N, kItemsPerThread> grid;
  Divisor streams;

  int64_t tiles() const { return grid.tiles(); }

  NERV_HD void operator()(int64_t tile, void*) const {
    block_for<kItemsPerThread>(
        grid.items(tile),
        [&](int number) {
          const auto item = grid.item(tile, number);
          const auto at = streams.divide(item.row);
          const int64_t t = at.quotient, b = at.remainder, frames = sequences.frames(t, b);
          const int64_t row = sequences.number(t, b) * streams.value() + b;
          if (frames <= 0 || row < 0 || row >= pooled.rows) return all_lanes<N>(A(0));
          const auto values = read<N>(pooled.row(row) + item.col, item.count);
          const A factor = sequences.factor<A>(frames);
          return lanes<N>([&](int k) { return values[k] * factor; });
        },
        [&](int number, const auto& values) {
          const auto item = grid.item(tile, number);
          write(out.row(item.row) + item.col, values, item.count);
        });
  }
};

Sequences checked_sequences(const Tensor& number, const Tensor& begin, const Tensor& end, double power,
                            const Tensor& frames, const Tensor& pooled) {
  const Shape chunk = matrix_shape("number", number), shape = matrix_shape("pooled", pooled);
  check_shape("frames", frames, {chunk.rows * chunk.cols, shape.cols});
  NERV_CHECK(chunk.cols > 0 && shape.rows % chunk.cols == 0 && chunk.rows <= INT32_MAX, pooled, " does not suit ",
             number);
  NERV_CHECK(power == 0 || power == 0.5 || power == 1, "the power must be 0, 0.5 or 1, got ", power);
  return {number.view<const int64_t>(), matrix<const int64_t>("begin", begin, chunk),
          matrix<const int64_t>("end", end, chunk), power};
}

template <class T>
View<T> result(const Tensor& out, const Tensor& in) {
  check_apart(out, {&in});
  NERV_CHECK(out.view<T>().col_stride == 1, "the result needs contiguous rows, got ", out);
  return out.view<T>();
}

void pool_frames(const Tensor& x, const Tensor& number, const Tensor& begin, const Tensor& end, double power,
                 const Tensor& pooled) {
  const Sequences sequences = checked_sequences(number, begin, end, power, x, pooled);
  const PackedRows frames(x);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    using Sums = typename PoolFrames<T>::Sums;
    for_job(PoolFrames<T>{sequences, frames.view<T>(), result<T>(pooled, x), Sums(sequences.end.rows)},
            Sums::kScratchBytes);
  });
}

// The padding of `out` becomes zeros.
void spread_over_frames(const Tensor& pooled, const Tensor& number, const Tensor& begin, const Tensor& end,
                        double power, const Tensor& out) {
  const Sequences sequences = checked_sequences(number, begin, end, power, out, pooled);
  const PackedRows rows(pooled);
  dispatch_floating(out, [&](auto type) {
    using T = typename decltype(type)::type;
    for_job(SpreadOverFrames<T>{
        sequences, rows.view<T>(), result<T>(out, pooled), {out.size(0), out.size(1)}, Divisor(number.size(1))});
  });
}

}  // namespace

NERV_OP(pool_frames);
NERV_OP(spread_over_frames);

}  // namespace nerv
