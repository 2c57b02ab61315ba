// Where the rows of each time step lie, which of them are live, and where one sequence ends and the next begins.
//
// A padded batch has `batch` rows for every step. A packed one, as in torch's PackedSequence, has its streams sorted by
// falling length, and a step has rows only for the streams that are still running.
#pragma once

#include "recurrent/cells.h"

namespace nerv::recurrent {

// Stream b is at row `first + b`, if b < count.
struct Rows {
  int first, count;
};

struct Schedule {
  int steps, batch, rows;
  bool reverse;
  const int64_t* lengths;  // [batch], or null
  const uint8_t* reset;    // [steps, batch], or null
  const int64_t* starts;   // [steps + 1], the first row of each step of a packed batch; null for a padded one

  NERV_HD bool packed() const { return starts != nullptr; }

  NERV_HD Rows rows_of(int t) const {
    if (!packed()) return {t * batch, batch};
    return {static_cast<int>(starts[t]), static_cast<int>(starts[t + 1] - starts[t])};
  }

  // A length outside [0, steps] acts as `steps`. transfer.cpp reports it and turns that stream into NaN.
  NERV_HD uint64_t length(int b) const { return lengths ? lengths[b] : steps; }

  // No load here waits for another, so that those of several calls overlap.
  NERV_HD Flags flags(int t, int b) const {
    const uint32_t boundary = reverse ? t : t + 1;  // the later of this step and the one that runs after it
    const bool inside = (boundary > 0) & (boundary < static_cast<uint32_t>(steps));
    const bool marked = is_marked(inside ? boundary : t, b);
    return {static_cast<uint32_t>(t) < length(b), static_cast<bool>(inside & marked & (boundary < length(b)))};
  }

  // Whether a reset at step 0 discards the initial state of the forward direction.
  NERV_HD bool starts_afresh(int b) const { return steps > 0 && is_marked(0, b) & (length(b) > 0); }

  NERV_HD bool is_marked(int t, int b) const { return (reset ? reset[t * batch + b] : 0) != 0; }
};

}  // namespace nerv::recurrent
