// Row convolution: y[t] = sum_j weight[j] * x[t + j], for each column alone and within the sequence.
//
// The frames are a ragged batch with `offsets`, which is one stream, or else time-major streams with the `begin` and
// `end` of axis/taps.h. The weights are float32, or float64 beside float64.
//
// The work is tiled in registers: a thread takes kSteps steps and kTaps taps of kCols columns at a time, so each frame
// that it loads serves several products.
#include <array>

#include "axis/taps.h"
#include "common/offsets.h"
#include "common/samples.h"
#include "loops/tiles.h"
#include "reduce/columns.h"

#ifdef __CUDACC__
#include "loops/access.cuh"
#else
#include "loops/gather.h"
#endif

namespace nerv {
namespace {

#ifdef __CUDACC__
constexpr int kCols = 1, kSteps = 8, kTaps = 8;
using loops::advance;
#else
constexpr int kCols = 4 * kSimdStep<float>, kSteps = 4, kTaps = 4;
using std::advance;
#endif

struct Lookahead {
  Offsets offsets;
  Taps chunk;
  int length, direction;  // with the direction -1 time runs backward, which gives the adjoint
  int64_t steps, streams, width;

  NERV_HD int64_t row(int64_t stream, int64_t step) const {
    return (direction > 0 ? step : steps - 1 - step) * streams + stream;
  }

  // The rows of one stream, from a step on.
  template <class T>
  NERV_HD View<T> rows_from(const View<T>& m, int64_t stream, int64_t step) const {
    return {m.row(row(stream, step)), steps - step, m.cols, direction * streams * m.row_stride};
  }

  // How many of a row's taps stay in its sequence, or -1 if the offsets are bad.
  NERV_HD int taps(int64_t row) const {
    const auto inside = [&](int64_t t, Range own) {
      return static_cast<int>(std::min<int64_t>(direction > 0 ? own.end - t : t - own.begin + 1, length));
    };
    if (chunk.end) {
      const Place at = chunk.place(row);
      return at.holds(at.t) ? inside(at.t, {at.begin, at.end}) : 0;
    }
    const Range own = offsets.around(row);
    return own.size() < 0 ? -1 : inside(row, own);
  }
};

// A tile is a slab of steps in a band of columns, of one stream. Its scratch holds `taps` for each step.
struct Tiles : Lookahead {
  int slab, band;  // the latter counts vectors of kCols columns
  Divisor bands{ceil_div(width, band* kCols)}, by_streams{streams}, by_band{band};

  struct Tile {
    int64_t slab, stream, step, col;  // `slab` is a number among those of all the streams
    const int* taps;
  };

  int64_t slabs() const { return ceil_div(steps, slab) * streams; }
  int64_t count() const { return slabs() * bands.value(); }

  NERV_HD Tile start(int number, void* scratch) const {
    const auto across = bands.divide_small(number), down = by_streams.divide_small(across.quotient);
    int* const counts = static_cast<int*>(scratch);
    const Tile tile{across.quotient, down.remainder, down.quotient * slab, across.remainder * band * kCols, counts};
    block_for(slab, [&](int r) { counts[r] = tile.step + r < steps ? taps(row(tile.stream, tile.step + r)) : 0; });
    return tile;
  }

  NERV_HD int cols_from(int64_t col) const { return static_cast<int>(std::min<int64_t>(width - col, +kCols)); }

  // K rows from `first`. Those past the end of the matrix are zeros.
  template <int K, class T>
  NERV_HD auto read_rows(const View<const T>& m, int first, int64_t col) const {
    std::array<Lanes<Acc<T>, kCols>, K> rows;
    const int count = static_cast<int>(std::min<int64_t>(m.rows - first, K));
    const T* from = m.row(first) + col;
    NERV_UNROLL
    for (int n = 0; n < K; ++n, advance(from, m.row_stride))
      rows[n] = read<kCols>(from, n < count ? cols_from(col) : 0);
    return rows;
  }

  // Calls `use(r, j, frame)` for each of kSteps steps from `step`, and each of kTaps taps from `tap` that stays in the
  // sequence.
  template <class T, class Use>
  NERV_HD void each_term(const Tile& tile, const View<const T>& x, int step, int tap, int64_t col,
                         const Use& use) const {
    const auto frames = read_rows<kSteps + kTaps - 1>(rows_from(x, tile.stream, tile.step), step + tap, col);
    NERV_UNROLL
    for (int r = 0; r < kSteps; ++r) {
      const unsigned inside = (1u << clamp(tile.taps[step + r] - tap, 0, +kTaps)) - 1;
      NERV_UNROLL
      for (int j = 0; j < kTaps; ++j) {
        if (inside >> j & 1) use(r, j, frames[r + j]);
      }
    }
  }
};

template <class A, int N>
NERV_HD void add_product(Lanes<A, N>& sum, const Lanes<A, N>& a, const Lanes<A, N>& b) {
  each_lane<N>([&](int k) { sum.at[k] += a[k] * b[k]; });
}

// The width of equal bands of at most `widest` vectors, and whole sectors if there are several.
int band_of(int64_t width, int widest) {
  const int64_t vectors = std::max<int64_t>(ceil_div(width, kCols), 1);
  return vectors <= widest ? vectors : round_up(ceil_div(vectors, ceil_div(vectors, widest)), 16);
}

#ifdef __CUDACC__

// A thread computes kSteps steps of its columns.
template <class T, class A = Acc<T>>
struct RowConv : Tiles {
  View<const T> x;
  View<const A> weight;
  View<T> out;

  NERV_HD void operator()(int number, void* scratch) const {
    const Tile tile = start(number, scratch);
    const View<T> y = rows_from(out, tile.stream, tile.step);
    block_for(slab / kSteps * band, [&](int item) {
      const auto at = by_band.divide_small(item);
      const int step = at.quotient * kSteps;
      const int64_t col = tile.col + at.remainder * kCols;
      if (col >= width || step >= y.rows) return;
      Lanes<A, kCols> sums[kSteps];
      NERV_UNROLL
      for (int r = 0; r < kSteps; ++r) sums[r] = all_lanes<kCols>(tile.taps[step + r] < 0 ? not_a_number<A>() : A(0));
      NERV_ROLLED
      for (int tap = 0; tap < length; tap += kTaps) {
        const auto weights = read_rows<kTaps>(weight, tap, col);
        each_term(tile, x, step, tap, col, [&](int r, int j, auto& frame) { add_product(sums[r], weights[j], frame); });
      }
      NERV_UNROLL
      for (int r = 0; r < kSteps; ++r) {
        if (step + r < y.rows) write(y.row(step + r) + col, sums[r], cols_from(col));
      }
    });
  }
};

template <class T>
void convolve(const Lookahead& window, View<const T> x, View<const Acc<T>> weight, View<T> out) {
  const int band = band_of(window.width, 64);
  const int slab = kSteps * std::clamp<int64_t>(ceil_div(window.steps, kSteps), 1, kTileItems / band);
  const RowConv<T> op{{window, slab, band}, x, weight, out};
  for_tiles(op, op.count(), slab * sizeof(int));
}

#else

// On a CPU, tiles make the convolution itself slower than a gather, unless it has many taps.
template <class T, class A = Acc<T>>
struct RowConv : LaneGatherOp {
  Lookahead window;
  View<const T> x;
  View<const A> weight;

  struct Run {
    const T* first;
    int taps;
  };

  NERV_HD Run run(int64_t row, int64_t) const { return {x.row(row), window.taps(row)}; }

  template <int N>
  NERV_HD Lanes<A, N> elements(Run run, int64_t i) const {
    auto sum = all_lanes<N>(run.taps < 0 ? not_a_number<A>() : A(0));
    const int64_t step = window.direction * window.streams * x.row_stride;
    for (int j = 0; j < run.taps; ++j) add_product(sum, read<N>(weight.row(j) + i), read<N>(run.first + j * step + i));
    return sum;
  }
};

template <class T>
void convolve(const Lookahead& window, View<const T> x, View<const Acc<T>> weight, View<T> out) {
  gather(RowConv<T>{{}, window, x, weight}, out, window.width);
}

#endif

// A thread sums the gradient of kTaps taps of its columns over the slab.
template <class T, class A = Acc<T>>
struct WeightGrad : Tiles {
  View<const T> x, grad_out;
  View<A> slab_sums;

  NERV_HD void operator()(int number, void* scratch) const {
    const Tile tile = start(number, scratch);
    const View<const T> dy = rows_from(grad_out, tile.stream, tile.step);
    block_for(ceil_div(length, +kTaps) * band, [&](int item) {
      const auto at = by_band.divide_small(item);
      const int tap = at.quotient * kTaps;
      const int64_t col = tile.col + at.remainder * kCols;
      if (col >= width) return;
      Lanes<A, kCols> sums[kTaps];
      NERV_UNROLL
      for (int j = 0; j < kTaps; ++j) sums[j] = all_lanes<kCols>(A(0));
      NERV_ROLLED
      for (int step = 0, end = std::min<int64_t>(slab, dy.rows); step < end; step += kSteps) {
        const auto grads = read_rows<kSteps>(dy, step, col);
        each_term(tile, x, step, tap, col, [&](int r, int j, auto& frame) { add_product(sums[j], grads[r], frame); });
      }
      NERV_UNROLL
      for (int j = 0; j < kTaps; ++j) {
        if (tap + j < length) write(slab_sums.row(tile.slab) + (tap + j) * width + col, sums[j], cols_from(col));
      }
    });
  }
};

Lookahead lookahead(const Tensor& x, int64_t length, int direction, const Tensor& offsets, const Tensor& begin,
                    const Tensor& end) {
  const Shape shape = matrix_shape("x", x);
  NERV_CHECK(0 < length && length < 1 << 30, "weight must have from 1 to 2^30 rows, got ", length);
  const Taps chunk = end ? checked_taps(begin, end, 0, 1, x, x) : Taps{};
  const Shape steps = end ? Shape{chunk.steps, chunk.streams} : Shape{shape.rows, 1};
  return {Offsets(offsets, shape.rows), chunk, static_cast<int>(length), direction, steps.rows, steps.cols, shape.cols};
}

void row_conv(const Tensor& x, const Tensor& weight, const OptionalTensor& offsets, const OptionalTensor& begin,
              const OptionalTensor& end, bool adjoint, const Tensor& out) {
  const Lookahead window = lookahead(x, matrix_shape("weight", weight).rows, adjoint ? -1 : 1, offsets, begin, end);
  check_shape("weight", weight, {window.length, window.width});
  check_shape("out", out, {x.size(0), x.size(1)});
  check_apart(out, {&x, &weight, &offsets});
  const PackedRows frames(x), taps(weight);
  const Samples results(out);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    if (out.numel() > 0) convolve(window, frames.view<T>(), taps.view<Acc<T>>(), results.view<T>());
  });
  results.commit();
}

// `out` is one row, with the weight's `length` rows side by side.
void row_conv_weight_grad(const Tensor& grad_out, const Tensor& x, int64_t length, const OptionalTensor& offsets,
                          const OptionalTensor& begin, const OptionalTensor& end, const Tensor& out) {
  const Lookahead window = lookahead(x, length, 1, offsets, begin, end);
  check_shape("err", grad_out, {x.size(0), x.size(1)});
  check_shape("out", out, {1, length * window.width});
  check_apart(out, {&grad_out, &x, &offsets});
  const PackedRows frames(x), gradients(grad_out);
  constexpr int kSlab = 128;
  const Tiles tiles{window, kSlab,
                    band_of(window.width, std::max<int>(kTileItems / ceil_div(length, kTaps) & -32, 32))};
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    using A = Acc<T>;
    const Tensor slab_sums = x.new_empty({tiles.slabs(), out.numel()}, dtype_of<A>());
    const WeightGrad<T> op{tiles, frames.view<T>(), gradients.view<T>(), slab_sums.view<A>()};
    for_tiles(op, tiles.count(), kSlab * sizeof(int));
    colsum(slab_sums, out);
  });
}

}  // namespace

NERV_OP(row_conv);
NERV_OP(row_conv_weight_grad);

}  // namespace nerv
