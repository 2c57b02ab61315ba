// Mean and variance normalisation of each sequence of time-major streams, by all its frames or by those so far.
#include "common/logarithm.h"
#include "common/operands.h"
#include "loops/tiles.h"

namespace nerv {
namespace {

constexpr int kColumns = 8, kSlices = kTileItems / kColumns;

struct Moments {
  double sum, squares;
  NERV_HD void add(double x) { sum += x, squares += x * x; }
  NERV_HD void add(const Moments& other) { sum += other.sum, squares += other.squares; }
};

// A tile is kColumns columns of one stream. It takes one sequence after another, cut into kSlices runs of steps.
template <class T, class A = Acc<T>>
struct NormalizeSequences {
  View<const T> x;
  View<const int64_t> begin, end, ends;
  View<double> sums;
  View<T> out;
  bool variance;

  struct Standardize {
    double mean;
    A scale;
    NERV_HD T operator()(double value) const { return static_cast<T>(A(value - mean) * scale); }
  };

  // One more frame, of variance 1, keeps the scale finite at a sequence's start and in silence.
  NERV_HD Standardize by(const Moments& moments, int64_t frames) const {
    const double mean = moments.sum / frames;
    const A deviations = moments.squares - moments.sum * mean;
    return {mean, variance ? sqrt(A(frames + 1) / ((deviations < 0 ? 0 : deviations) + 1)) : 1};
  }

  NERV_HD int64_t strips() const { return ceil_div(x.cols, +kColumns); }

  NERV_HD void operator()(int64_t tile, void* scratch) const {
    Moments* const parts = static_cast<Moments*>(scratch);  // [1 + kSlices, kColumns]: earlier chunks come first
    const int64_t steps = end.rows, streams = end.cols, b = tile / strips(), left = tile % strips() * kColumns;
    int64_t first = 0;
    for (int64_t last; first < steps && first < (last = std::min(end(first, b), steps)); first = last) {
      const int64_t start = sums ? begin(first, b) : first, size = ceil_div(last - first, +kSlices);
      block_for(kTileItems, [&](int item) {
        const int64_t col = left + item % kColumns, from = first + item / kColumns * size;
        if (col >= x.cols) return;
        Moments own{};
        for (int64_t t = from; t < std::min(from + size, last); ++t) own.add(value_of(x(t * streams + b, col)));
        parts[kColumns + item] = own;
        if (item < kColumns) parts[item] = start < 0 ? Moments{sums(b, col), sums(b, x.cols + col)} : Moments{};
      });
      block_for(kTileItems, [&](int item) {
        const int slice = item / kColumns;
        const int64_t col = left + item % kColumns, from = first + slice * size, to = std::min(from + size, last);
        if (col >= x.cols || from >= to) return;
        Moments seen{};
        for (int part = 0; part <= (sums ? slice : kSlices); ++part) seen.add(parts[part * kColumns + item % kColumns]);
        Standardize standardize = by(seen, last - first);
        for (int64_t t = from; t < to; ++t) {
          const double value = value_of(x(t * streams + b, col));
          if (sums) {
            seen.add(value);
            standardize = by(seen, t - start + 1);
            if (t + 1 == ends(b, 0)) sums(b, col) = seen.sum, sums(b, x.cols + col) = seen.squares;
          }
          out(t * streams + b, col) = standardize(value);
        }
      });
    }
    block_for(kTileItems, [&](int item) {
      const int64_t col = left + item % kColumns;
      for (int64_t t = first + item / kColumns; t < steps && col < x.cols; t += kSlices)
        out(t * streams + b, col) = T(0);
    });
  }
};

// `begin` and `end` are as find_sequences gives them. With `sums`, float64 [streams, 2 * width], a frame is normalised
// by those up to it, and `sums` carries their sums and squares to the next chunk, as they were after `ends[b]` steps.
void normalize_sequences(const Tensor& x, const Tensor& begin, const Tensor& end, const Tensor& ends, bool variance,
                         const OptionalTensor& sums, const Tensor& out) {
  const Shape chunk = matrix_shape("begin", begin), shape{chunk.rows * chunk.cols, matrix_shape("x", x).cols};
  check_apart(out, {&x, &sums});
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const NormalizeSequences<T> op{matrix<const T>("x", x, shape),
                                   begin.view<const int64_t>(),
                                   matrix<const int64_t>("end", end, chunk),
                                   every_col<int64_t>("ends", ends, {chunk.cols, 1}),
                                   matrix<double>("sums", sums, {chunk.cols, 2 * shape.cols}),
                                   matrix<T>("out", out, shape),
                                   variance};
    for_tiles(op, chunk.cols * op.strips(), (kColumns + kTileItems) * sizeof(Moments));
  });
}

}  // namespace

NERV_OP(normalize_sequences);

}  // namespace nerv
