// The bookkeeping of an axis: which rows of a time-major chunk are valid, and which sequence each belongs to.
#include "common/operands.h"
#include "loops/tiles.h"

namespace nerv {
namespace {

// All the matrices are [steps, streams]. A length that is out of range counts as 0, and makes the guard NaN.
struct MaskSteps {
  View<const int64_t> given_lengths;
  View<const bool> given_reset, given_scored;
  View<int64_t> lengths;
  View<bool> mask, reset, scored;
  double* guard;
  bool counts_sequences;
  Fault fault;

  NERV_HD void operator()(int64_t tile, void*) const {
    const int64_t first = tile * kTileItems, left = mask.rows * mask.cols - first;
    block_for(left < kTileItems ? int(left) : int(kTileItems), [&](int item) {
      const int64_t t = (first + item) / mask.cols, b = (first + item) % mask.cols;
      const int64_t given = given_lengths ? given_lengths(b, 0) : mask.rows;
      const int64_t length = 0 <= given && given <= mask.rows ? given : 0;
      const bool valid = t < length;
      if (t == 0) lengths(b, 0) = length;
      mask(t, b) = valid;
      reset(t, b) = valid && (counts_sequences || (given_reset && given_reset(t, b)));
      scored(t, b) = valid && (!given_scored || given_scored(t, b));
      // The batch's lengths come first in a step, so they clear the guard.
      if (first + item == 0 && guard && !counts_sequences) *guard = 0;
    });
    if (tile > 0 || !given_lengths) return;
    block_for(int(mask.cols), [&](int b) {
      if (!fault.within(given_lengths(b, 0), mask.rows + 1) && guard) *guard = not_a_number<double>();
    });
  }
};

constexpr int kSegments = 64;

// The sequences that start in some of a stream's steps, not counting one at step 0.
struct Starts {
  int64_t count, first, last;
};

// One tile for each stream, which is cut into segments that are scanned side by side.
struct FindSequences {
  View<const int64_t> lengths, advance;
  View<const bool> reset;
  View<int64_t> age, number, begin, end, counts;

  template <class Scratch>
  NERV_HD void operator()(int64_t b, Scratch* scratch) const {
    Starts* const starts = reinterpret_cast<Starts*>(scratch);
    int64_t* const first_begin = reinterpret_cast<int64_t*>(starts + kSegments);
    const int64_t steps = reset.rows, length = lengths(b, 0), size = ceil_div(steps, +kSegments);
    const int64_t kept = advance ? advance(b, 0) : length;
    const int segments = int(ceil_div(steps, size));
    const auto stop = [&](int s) { return (s + 1) * size < steps ? (s + 1) * size : steps; };
    const auto starts_at = [&](int64_t t) { return 0 < t && t < length && reset(t, b); };

    block_for(segments, [&](int s) {
      Starts found{0, 0, 0};
      for (int64_t t = s * size; t < stop(s); ++t) {
        if (starts_at(t)) found = {found.count + 1, found.count ? found.first : t, t};
      }
      starts[s] = found;
      if (s == 0) *first_begin = reset(0, b) ? 0 : -age(b, 0);
    });
    block_for(segments, [&](int s) {
      int64_t n = 0, from = *first_begin, to = length;
      for (int other = 0; other < s; ++other) {
        if (starts[other].count) n += starts[other].count, from = starts[other].last;
      }
      for (int other = segments - 1; other > s; --other) {
        if (starts[other].count) to = starts[other].first;
      }
      for (int64_t t = s * size; t < stop(s); ++t) {
        if (starts_at(t)) ++n, from = t;
        number(t, b) = n, begin(t, b) = t < length ? from : 0;
        if (t + 1 == kept && t < length) age(b, 0) = kept - from;
      }
      for (int64_t t = stop(s) - 1; t >= s * size; --t) {
        end(t, b) = t < length ? to : 0;
        if (starts_at(t)) to = t;
      }
      if (s == segments - 1) counts(b, 0) = length ? n + 1 : 0;
    });
  }
};

void mask_steps(const OptionalTensor& given_lengths, const OptionalTensor& given_reset,
                const OptionalTensor& given_scored, bool counts_sequences, const Tensor& lengths, const Tensor& mask,
                const Tensor& reset, const Tensor& scored, const OptionalTensor& guard) {
  const Shape shape = matrix_shape("mask", mask), column{shape.cols, 1};
  NERV_CHECK(shape.cols <= INT32_MAX && (!guard || guard.numel() == 1), "expected under 2^31 streams and one guard");
  const MaskSteps op{
      every_col<int64_t>("given_lengths", given_lengths, column),
      matrix<const bool>("given_reset", given_reset, shape),
      matrix<const bool>("given_scored", given_scored, shape),
      matrix<int64_t>("lengths", lengths, column),
      mask.view<bool>(),
      matrix<bool>("reset", reset, shape),
      matrix<bool>("scored", scored, shape),
      guard.data<double>(),
      counts_sequences,
      counts_sequences ? Fault("a stream has more sequences than max_sequences: the count") : Fault("length")};
  for_tiles(op, ceil_div(shape.rows * shape.cols, +kTileItems));
}

void find_sequences(const Tensor& lengths, const Tensor& reset, const OptionalTensor& advance, const Tensor& age,
                    const Tensor& number, const Tensor& begin, const Tensor& end, const Tensor& counts) {
  const Shape shape = matrix_shape("reset", reset), column{shape.cols, 1};
  NERV_CHECK(shape.rows > 0, "there are no steps in ", reset);
  const FindSequences op{every_col<int64_t>("lengths", lengths, column),
                         every_col<int64_t>("advance", advance, column),
                         reset.view<const bool>(),
                         matrix<int64_t>("age", age, column),
                         matrix<int64_t>("number", number, shape),
                         matrix<int64_t>("begin", begin, shape),
                         matrix<int64_t>("end", end, shape),
                         matrix<int64_t>("counts", counts, column)};
  for_tiles(op, shape.cols, (kSegments + 1) * sizeof(Starts));
}

}  // namespace

NERV_OP(mask_steps);
NERV_OP(find_sequences);

}  // namespace nerv
