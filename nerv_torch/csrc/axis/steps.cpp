// The bookkeeping of an axis: which rows of a time-major chunk are valid, and which sequence each belongs to.
#include "common/operands.h"
#include "loops/jobs.h"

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

  int64_t tiles() const { return ceil_div(mask.rows * mask.cols, +kTileItems); }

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

constexpr int kGroup = 16, kSegments = kGroup * kGroup;

// The sequences that start in some of a stream's steps, not counting one at step 0.
struct Starts {
  int count, first, last;

  NERV_HD void append(Starts later) {
    *this = {count + later.count, count ? first : later.first, later.count ? later.last : last};
  }
};

// One tile for each stream. It is cut into segments that are scanned side by side, and merged in groups.
struct FindSequences {
  View<const int64_t> lengths, advance;
  View<const bool> reset;
  View<int64_t> age, number, begin, end, counts;

  struct Scratch {
    int64_t first_begin;
    Starts segments[kSegments], groups[kGroup];
  };

  int64_t tiles() const { return reset.cols; }

  NERV_HD void operator()(int64_t b, void* memory) const {
    Scratch& scratch = *static_cast<Scratch*>(memory);
    const int64_t steps = reset.rows, length = lengths(b, 0), size = ceil_div(steps, +kSegments);
    const int64_t kept = advance ? advance(b, 0) : length;
    const int segments = int(ceil_div(steps, size));
    const auto stop = [&](int s) { return (s + 1) * size < steps ? (s + 1) * size : steps; };
    const auto starts_at = [&](int64_t t) { return reset(t, b) & (0 < t) & (t < length); };

    block_for(kSegments, [&](int s) {
      Starts found{};
      for (int64_t t = s * size; t < stop(s); ++t) found.append({starts_at(t), int(t), int(t)});
      scratch.segments[s] = found;
      if (s == 0) scratch.first_begin = reset(0, b) ? 0 : -age(b, 0);
    });
    block_for(kGroup, [&](int g) {
      Starts found{};
      for (int k = 0; k < kGroup; ++k) found.append(scratch.segments[g * kGroup + k]);
      scratch.groups[g] = found;
    });
    block_for(segments, [&](int s) {
      const int group = s / kGroup, own = s % kGroup;
      const Starts* const siblings = scratch.segments + group * kGroup;
      Starts before{}, after{};
      for (int g = 0; g < group; ++g) before.append(scratch.groups[g]);
      for (int k = 0; k < own; ++k) before.append(siblings[k]);
      for (int k = own + 1; k < kGroup; ++k) after.append(siblings[k]);
      for (int g = group + 1; g < kGroup; ++g) after.append(scratch.groups[g]);
      int64_t n = before.count, from = n ? before.last : scratch.first_begin, to = after.count ? after.first : length;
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
  for_jobs<MaskSteps>({op});
}

void find_sequences(const Tensor& lengths, const Tensor& reset, const OptionalTensor& advance, const Tensor& age,
                    const Tensor& number, const Tensor& begin, const Tensor& end, const Tensor& counts) {
  const Shape shape = matrix_shape("reset", reset), column{shape.cols, 1};
  NERV_CHECK(0 < shape.rows && shape.rows <= INT32_MAX, "expected 1 to 2^31 - 1 steps, got ", reset);
  const FindSequences op{every_col<int64_t>("lengths", lengths, column),
                         every_col<int64_t>("advance", advance, column),
                         reset.view<const bool>(),
                         matrix<int64_t>("age", age, column),
                         matrix<int64_t>("number", number, shape),
                         matrix<int64_t>("begin", begin, shape),
                         matrix<int64_t>("end", end, shape),
                         matrix<int64_t>("counts", counts, column)};
  for_jobs<FindSequences>({op}, sizeof(FindSequences::Scratch));
}

}  // namespace

NERV_OP(mask_steps);
NERV_OP(find_sequences);

}  // namespace nerv
