// A window of frames, over time-major streams that hold several sequences each.
//
// Block j of the row centred on step t is step t + start + j * dilation of the same sequence. `begin` and `end` give
// each row's sequence in steps, and are 0 in the padding. Steps before 0 are in the history of the last chunk.
#pragma once

#include <algorithm>

#include "common/operands.h"

namespace nerv {

// A row's step and stream, and the steps of its sequence.
struct Place {
  int64_t t, b, begin, end;

  // Whether a step is in this chunk and in the row's sequence.
  NERV_HD bool holds(int64_t step) const { return (step >= 0) & (step >= begin) & (step < end); }
};

struct Taps {
  View<const int64_t> begin, end;  // [steps, streams]
  int64_t start, dilation, count;

  NERV_HD Place place(int64_t row) const {
    if (row < 0 || row >= begin.rows * begin.cols) return {0, 0, 0, 0};
    const int64_t t = row / begin.cols, b = row % begin.cols, to = end(t, b);
    return {t, b, begin(t, b), to < begin.rows ? to : begin.rows};
  }
  NERV_HD int64_t offset(int64_t j) const { return start + j * dilation; }
  NERV_HD int64_t row_at(int64_t t, int64_t b) const { return t * begin.cols + b; }
  NERV_HD int64_t before() const { return start < 0 ? -start : 0; }
  int64_t after() const { return std::max<int64_t>(offset(count - 1), 0); }
};

inline Taps checked_taps(const Tensor& begin, const Tensor& end, int64_t start, int64_t dilation, const Tensor& frames,
                         const Tensor& stacked) {
  const Shape chunk = matrix_shape("begin", begin), shape = matrix_shape("frames", frames);
  const int64_t width = matrix_shape("stacked", stacked).cols;
  NERV_CHECK(shape.rows == chunk.rows * chunk.cols && shape.cols > 0 && width % shape.cols == 0 && dilation > 0,
             "cannot stack ", frames, " of the chunk ", begin, " into ", stacked, " with the dilation ", dilation);
  return {begin.view<const int64_t>(), matrix<const int64_t>("end", end, chunk), start, dilation, width / shape.cols};
}

}  // namespace nerv
