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
      reset(t, b) = valid && given_reset && given_reset(t, b);
      scored(t, b) = valid && (!given_scored || given_scored(t, b));
      // The batch's lengths come first in a step, so they clear the guard.
      if (first + item == 0 && guard) *guard = 0;
    });
    if (tile > 0 || !given_lengths) return;
    block_for(int(mask.cols), [&](int b) {
      if (!fault.within(given_lengths(b, 0), mask.rows + 1) && guard) *guard = not_a_number<double>();
    });
  }
};

// The steps of some range that meet a condition.
struct Hits {
  int count, first, last;

  NERV_HD void append(Hits later) {
    *this = {count + later.count, count ? first : later.first, later.count ? later.last : last};
  }
};

// A tile's scan of one stream, which is cut into segments that are read side by side and merged in groups.
struct StreamScan {
  static constexpr int kGroup = 16, kSegments = kGroup * kGroup;
  Hits segments[kSegments], groups[kGroup];

  // Calls `use(first, stop, before, after)` for each segment, with the steps before and after it at which `hit` holds.
  template <class Hit, class Use>
  NERV_HD void run(int64_t steps, const Hit& hit, const Use& use) {
    const int64_t size = ceil_div(steps, +kSegments);
    const auto stop = [&](int s) { return std::min((s + 1) * size, steps); };
    block_for(kSegments, [&](int s) {
      Hits found{};
      for (int64_t t = s * size; t < stop(s); ++t) found.append({hit(t), int(t), int(t)});
      segments[s] = found;
    });
    block_for(kGroup, [&](int g) {
      Hits found{};
      for (int k = 0; k < kGroup; ++k) found.append(segments[g * kGroup + k]);
      groups[g] = found;
    });
    block_for(int(ceil_div(steps, size)), [&](int s) {
      const int group = s / kGroup;
      Hits before{}, after{};
      for (int g = 0; g < group; ++g) before.append(groups[g]);
      for (int other = group * kGroup; other < s; ++other) before.append(segments[other]);
      for (int other = s + 1; other < (group + 1) * kGroup; ++other) after.append(segments[other]);
      for (int g = group + 1; g < kGroup; ++g) after.append(groups[g]);
      use(s * size, stop(s), before, after);
    });
  }
};

// One tile for each stream.
struct FindSequences {
  View<const int64_t> lengths, advance;
  View<const bool> reset;
  View<int64_t> age, number, begin, end, counts;
  View<bool> present;
  double* guard;
  int64_t* counter;
  Fault fault;

  int64_t tiles() const { return reset.cols; }

  NERV_HD void operator()(int64_t b, void* scratch) const {
    const int64_t length = lengths(b, 0), kept = advance ? advance(b, 0) : length;
    const int64_t first_begin = reset(0, b) ? 0 : -age(b, 0);  // the scan's barriers lie between this and the write
    const auto starts_at = [&](int64_t t) { return reset(t, b) & (0 < t) & (t < length); };
    static_cast<StreamScan*>(scratch)->run(
        reset.rows, starts_at, [&](int64_t first, int64_t stop, Hits before, Hits after) {
          int64_t n = before.count, from = n ? before.last : first_begin, to = after.count ? after.first : length;
          for (int64_t t = first; t < stop; ++t) {
            if (starts_at(t)) ++n, from = t;
            if (number) number(t, b) = n;
            begin(t, b) = t < length ? from : 0;
            if (t + 1 == kept && t < length) age(b, 0) = kept - from;
          }
          for (int64_t t = stop - 1; t >= first; --t) {
            end(t, b) = t < length ? to : 0;
            if (starts_at(t)) to = t;
          }
          if (counter && b == 0 && first == 0) ++*counter;
          if (!present) return;
          const int64_t found = length ? n + after.count + 1 : 0, count = found <= present.rows ? found : 0;
          for (int64_t s = first; s < std::min(stop, present.rows); ++s) present(s, b) = s < count;
          if (first > 0) return;
          counts(b, 0) = count;
          if (!fault.within(found, present.rows + 1) && guard) *guard = not_a_number<double>();
        });
  }
};

// The axis that keeps every `stride`-th step of each of its parent's sequences. One tile for each stream.
struct StrideSteps {
  struct Parent {
    View<const int64_t> lengths, advance, number, begin;
    View<const bool> reset, scored;
  } parent;
  int64_t stride;
  View<int64_t> lengths, advance, number, centres, kept;
  View<bool> mask, reset, scored;

  int64_t tiles() const { return mask.cols; }

  NERV_HD void operator()(int64_t b, void* scratch) const {
    const int64_t streams = mask.cols, length = parent.lengths(b, 0);
    const int64_t advanced = advance ? clamp<int64_t>(parent.advance(b, 0), 0, kept.rows) : -1;
    const auto set = [&](int64_t n, int64_t t) {  // step n here is the parent's step t, or padding for -1
      const bool valid = t >= 0;
      centres(n, b) = valid ? t * streams + b : -1;
      mask(n, b) = valid, reset(n, b) = valid && parent.reset(t, b), scored(n, b) = valid && parent.scored(t, b);
      if (number) number(n, b) = valid ? parent.number(t, b) : 0;
    };
    block_for(int(mask.rows), [&](int n) { set(n, -1); });
    const auto keeps = [&](int64_t t) { return ((t - parent.begin(t, b)) % stride == 0) & (t < length); };
    static_cast<StreamScan*>(scratch)->run(kept.rows, keeps, [&](int64_t first, int64_t stop, Hits before, Hits) {
      int64_t n = before.count;
      if (first == 0 && advanced == 0) advance(b, 0) = 0;
      for (int64_t t = first; t < stop; ++t) {
        const bool keep = keeps(t);
        kept(t, b) = keep ? n * streams + b : -1;
        if (keep && n < mask.rows) set(n, t);
        n += keep;
        if (t + 1 == advanced) advance(b, 0) = n;
      }
      if (stop == kept.rows) lengths(b, 0) = std::min(n, mask.rows);
    });
  }
};

Shape chunk_shape(const char* name, const Tensor& tensor) {
  const Shape shape = matrix_shape(name, tensor);
  NERV_CHECK(0 < shape.rows && shape.rows <= INT32_MAX, name, " needs 1 to 2^31 - 1 steps, got ", tensor);
  return shape;
}

void mask_steps(const OptionalTensor& given_lengths, const OptionalTensor& given_reset,
                const OptionalTensor& given_scored, const Tensor& lengths, const Tensor& mask, const Tensor& reset,
                const Tensor& scored, const OptionalTensor& guard) {
  const Shape shape = matrix_shape("mask", mask), column{shape.cols, 1};
  NERV_CHECK(shape.cols <= INT32_MAX && (!guard || guard.numel() == 1), "expected under 2^31 streams and one guard");
  const MaskSteps op{every_col<int64_t>("given_lengths", given_lengths, column),
                     matrix<const bool>("given_reset", given_reset, shape),
                     matrix<const bool>("given_scored", given_scored, shape),
                     matrix<int64_t>("lengths", lengths, column),
                     mask.view<bool>(),
                     matrix<bool>("reset", reset, shape),
                     matrix<bool>("scored", scored, shape),
                     guard.data<double>(),
                     Fault("length")};
  for_job(op);
}

// `counts` and `present` are the lengths and the mask of the axis with a row for each sequence. A stream that has more
// sequences than that has room for counts as having none, and makes the guard NaN.
// `counter` goes up by one. This is a pass's first kernel, so that saves the pass a launch.
void find_sequences(const Tensor& lengths, const Tensor& reset, const OptionalTensor& advance, const Tensor& age,
                    const OptionalTensor& number, const Tensor& begin, const Tensor& end, const OptionalTensor& counts,
                    const OptionalTensor& present, const OptionalTensor& guard, const OptionalTensor& counter) {
  const Shape shape = chunk_shape("reset", reset), column{shape.cols, 1};
  const int64_t room = present ? matrix_shape("present", present).rows : 0;
  NERV_CHECK(bool(counts) == bool(present) && room <= shape.rows && (!guard || guard.numel() == 1),
             "counts and present go together, with at most one sequence for each step, and at most one guard");
  NERV_CHECK(!counter || counter.numel() == 1, "expected one counter, got ", counter);
  const FindSequences op{every_col<int64_t>("lengths", lengths, column),
                         every_col<int64_t>("advance", advance, column),
                         reset.view<const bool>(),
                         matrix<int64_t>("age", age, column),
                         matrix<int64_t>("number", number, shape),
                         matrix<int64_t>("begin", begin, shape),
                         matrix<int64_t>("end", end, shape),
                         matrix<int64_t>("counts", counts, column),
                         matrix<bool>("present", present, {room, shape.cols}),
                         guard.data<double>(),
                         counter.data<int64_t>(),
                         Fault("a stream has more sequences than max_sequences: the count")};
  for_job(op, sizeof(StreamScan));
}

// `centres` gets the parent's row for each row, and `kept` the row for each of the parent's. Both have -1 for none.
// `number` is the parent's, in which a sequence counts even if it has no step here.
void stride_steps(const Tensor& parent_lengths, const OptionalTensor& parent_advance, const Tensor& parent_number,
                  const Tensor& parent_begin, const Tensor& parent_reset, const Tensor& parent_scored, int64_t stride,
                  const Tensor& lengths, const OptionalTensor& advance, const OptionalTensor& number,
                  const Tensor& centres, const Tensor& kept, const Tensor& mask, const Tensor& reset,
                  const Tensor& scored) {
  const Shape shape = chunk_shape("mask", mask), column{shape.cols, 1};
  const Shape parent{chunk_shape("kept", kept).rows, shape.cols};
  NERV_CHECK(stride > 0 && bool(advance) == bool(parent_advance),
             "expected a positive stride, and both advances or none");
  const StrideSteps op{{every_col<int64_t>("parent_lengths", parent_lengths, column),
                        every_col<int64_t>("parent_advance", parent_advance, column),
                        matrix<const int64_t>("parent_number", parent_number, parent),
                        matrix<const int64_t>("parent_begin", parent_begin, parent),
                        matrix<const bool>("parent_reset", parent_reset, parent),
                        matrix<const bool>("parent_scored", parent_scored, parent)},
                       stride,
                       matrix<int64_t>("lengths", lengths, column),
                       matrix<int64_t>("advance", advance, column),
                       matrix<int64_t>("number", number, shape),
                       matrix<int64_t>("centres", centres, shape),
                       matrix<int64_t>("kept", kept, parent),
                       mask.view<bool>(),
                       matrix<bool>("reset", reset, shape),
                       matrix<bool>("scored", scored, shape)};
  for_job(op, sizeof(StreamScan));
}

}  // namespace

NERV_OP(mask_steps);
NERV_OP(find_sequences);
NERV_OP(stride_steps);

}  // namespace nerv
