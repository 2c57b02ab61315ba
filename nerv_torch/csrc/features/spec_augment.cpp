// SpecAugment on time-major streams: each sequence has its own bands of columns and spans of steps set to zero. As in
// dropout, they are a hash of the seed and the step, so the backward pass is the same call on the gradient.
#include "common/operands.h"
#include "elementwise/dropout.h"
#include "loops/gather.h"

namespace nerv {
namespace {

constexpr int kMostBands = 4, kMostSpans = 60;

struct Interval {
  int first, count;
  NERV_HD bool holds(int64_t i) const { return static_cast<uint32_t>(i - first) < static_cast<uint32_t>(count); }
};

template <class T>
struct SpecAugment : LaneGatherOp {
  View<const T> x;
  View<const int64_t> begin, end;
  DropoutMask<float> random;
  int bands, band_width, spans, span_width;
  float span_share;

  struct Row {
    const T* values;  // null in a span, and in the padding
    Interval bands[kMostBands];
  };

  NERV_HD Row run(int64_t row, int64_t) const {
    const int64_t t = row / end.cols, b = row % end.cols, first = std::max<int64_t>(begin(t, b), 0);
    const int frames = std::min(end(t, b), end.rows) - first;
    if (t - first >= frames) return {};
    DropoutMask<float> draws = random;
    draws.prepare();
    // Up to `widest` of `size` places: first the width is uniform, and then the position.
    const auto interval = [&](int number, int widest, int size) {
      const int64_t at = 2 * ((first * end.cols + b) * (kMostBands + kMostSpans) + number);
      const int count = uint64_t{draws.draw(at)} * (std::min(widest, size) + 1) >> 32;
      return Interval{int(uint64_t{draws.draw(at + 1)} * (size - count + 1) >> 32), count};
    };
    Row found{x.row(row), {}};
    for (int span = 0; span < spans; ++span) {
      const int widest = std::min(span_width, int(span_share * frames));
      if (interval(kMostBands + span, widest, frames).holds(t - first)) found.values = nullptr;
    }
    NERV_UNROLL
    for (int band = 0; band < kMostBands; ++band) {
      if (band < bands) found.bands[band] = interval(band, band_width, x.cols);
    }
    return found;
  }

  template <int N>
  NERV_HD Lanes<Acc<T>, N> elements(const Row& row, int64_t i) const {
    if (!row.values) return all_lanes<N>(Acc<T>(0));
    const auto values = read<N>(row.values + i);
    return lanes<N>([&](int k) {
      bool masked = false;
      NERV_UNROLL
      for (int band = 0; band < kMostBands; ++band) masked |= row.bands[band].holds(i + k);
      return masked ? Acc<T>(0) : Acc<T>(values[k]);
    });
  }
};

// A span has up to `span_width` steps, and up to `span_share` of its sequence's.
void spec_augment(const Tensor& x, const Tensor& begin, const Tensor& end, const Tensor& state, int64_t salt,
                  int64_t bands, int64_t band_width, int64_t spans, int64_t span_width, double span_share,
                  const Tensor& out) {
  const Shape chunk = matrix_shape("begin", begin), shape{chunk.rows * chunk.cols, matrix_shape("x", x).cols};
  NERV_CHECK(bands <= kMostBands && spans <= kMostSpans, "there can be ", kMostBands, " bands and ", kMostSpans,
             " spans, not ", bands, " and ", spans);
  NERV_CHECK(std::max({chunk.rows, shape.cols, band_width, span_width}) < INT32_MAX, "the masks of ", x,
             " are too wide");
  check_shape("x", x, shape);
  check_apart(out, {&x});
  const PackedRows rows(x);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const SpecAugment<T> op{{},
                            rows.view<T>(),
                            begin.view<const int64_t>(),
                            matrix<const int64_t>("end", end, chunk),
                            DropoutMask<float>(0, state, salt),
                            int(bands),
                            int(band_width),
                            int(spans),
                            int(span_width),
                            float(span_share)};
    gather(op, matrix<T>("out", out, shape), shape.cols);
  });
}

}  // namespace

NERV_OP(spec_augment);

}  // namespace nerv
