// A window of frames, over time-major streams that hold several sequences each.
//
// Block j of the row centred on step t is step t + start + j * dilation of the same sequence. `begin` and `end` give
// each row's sequence in steps, and are 0 in the padding. Steps before 0 are in the history of the last chunk.
#pragma once

#include <algorithm>

#include "common/divisor.h"
#include "common/operands.h"

namespace nerv {

// A row, its step, and the steps of its sequence. Rows have 32 bits, since index arithmetic is most of a short kernel.
template <class Step>
struct PlaceOf {
  int row, t;
  Step begin, end;

  // Whether a step is in this chunk and in the row's sequence.
  NERV_HD bool holds(int step) const { return (step >= 0) & (step >= begin) & (step < end); }
};

using Place = PlaceOf<int>;
using RawPlace = PlaceOf<int64_t>;

struct Taps {
  View<const int64_t> begin, end;  // [steps, streams], contiguous
  int steps, streams, start, dilation, count;
  Divisor by_streams;

  Taps() : Taps({}, {}, 0, 0, 0) {}
  Taps(const View<const int64_t>& begin, const View<const int64_t>& end, int start, int dilation, int count)
      : begin(begin),
        end(end),
        steps(end.rows),
        streams(end.cols),
        start(start),
        dilation(dilation),
        count(count),
        by_streams(end.cols) {}

  // With `begin` and `end` as they are stored, so that a GPU need not wait for them yet. A row that does not exist is
  // padding.
  NERV_HD RawPlace raw_place(int64_t row) const {
    if (row < 0 || row >= steps * streams) return {};
    return {int(row), by_streams.small_quotient(row), begin.data[row], end.data[row]};
  }
  NERV_HD bool holds(const RawPlace& at, int step) const { return at.holds(step) & (step < steps); }

  // With them cut to the history and the chunk.
  NERV_HD Place place(int64_t row) const {
    const RawPlace at = raw_place(row);
    return {at.row, at.t, int(std::max<int64_t>(at.begin, -before())), int(std::min<int64_t>(at.end, steps))};
  }

  NERV_HD int offset(int j) const { return start + j * dilation; }
  template <class Step>
  NERV_HD int row_at(const PlaceOf<Step>& at, int step) const {
    return at.row + (step - at.t) * streams;
  }
  NERV_HD int before() const { return start < 0 ? -start : 0; }
  int after() const { return std::max(offset(count - 1), 0); }
};

inline Taps checked_taps(const Tensor& begin, const Tensor& end, int64_t start, int64_t dilation, const Tensor& frames,
                         const Tensor& stacked) {
  const Shape chunk = matrix_shape("begin", begin), shape = matrix_shape("frames", frames);
  const int64_t width = matrix_shape("stacked", stacked).cols;
  NERV_CHECK(shape.rows == chunk.rows * chunk.cols && shape.cols > 0 && width % shape.cols == 0 && dilation > 0,
             "cannot stack ", frames, " of the chunk ", begin, " into ", stacked, " with the dilation ", dilation);
  NERV_CHECK(begin.same_shape(end) && begin.is_contiguous() && end.is_contiguous(),
             "begin and end must be contiguous and of one shape, got ", begin, " and ", end);
  const int64_t count = width / shape.cols;
  const double reach = std::abs(double(start)) + double(count) * dilation;
  NERV_CHECK((chunk.rows + reach) * chunk.cols <= INT32_MAX && width <= INT32_MAX, "the chunk ", begin,
             " and its window pass 2^31 rows");
  return {begin.view<const int64_t>(), end.view<const int64_t>(), int(start), int(dilation), int(count)};
}

}  // namespace nerv
