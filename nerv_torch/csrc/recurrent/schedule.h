// Which steps of which streams are live, and where one sequence ends and the next begins.
#pragma once

#include "recurrent/cells.h"

namespace nerv::recurrent {

struct Schedule {
  int steps, batch;
  bool reverse;
  const int64_t* lengths;  // [batch], or null
  const bool* reset;       // [steps, batch], or null

  // A length outside [0, steps] counts as `steps`. transfer.cpp reports it and turns that stream into NaN.
  NERV_HD int length(int b) const {
    const uint64_t given = lengths ? lengths[b] : steps;
    return given < static_cast<uint64_t>(steps) ? static_cast<int>(given) : steps;
  }

  NERV_HD Flags flags(int t, int b) const {
    const int boundary = reverse ? t : t + 1;  // the later of this step and the one that runs after it
    const bool marked = reset && boundary > 0 && boundary < steps && reset[boundary * batch + b];
    const int end = length(b);
    return {t < end, marked && boundary < end};
  }

  // Whether a reset at the very first step discards the initial state.
  NERV_HD bool starts_afresh(int b) const { return reset && !reverse && length(b) > 0 && reset[b]; }
};

}  // namespace nerv::recurrent
