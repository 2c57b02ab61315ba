// Which steps of which streams are live, and where one sequence ends and the next begins.
#pragma once

#include "recurrent/cells.h"

namespace nerv::recurrent {

struct Schedule {
  int steps, batch;
  bool reverse;
  const int64_t* lengths;  // [batch], or null
  const uint8_t* reset;    // [steps, batch], or null

  // A length outside [0, steps] acts as `steps`. transfer.cpp reports it and turns that stream into NaN.
  NERV_HD Flags flags(int t, int b) const {
    const int boundary = reverse ? t : t + 1;  // the later of this step and the one that runs after it
    const uint64_t length = lengths ? lengths[b] : steps;
    const bool marked = reset && boundary > 0 && boundary < steps && reset[boundary * batch + b];
    return {static_cast<uint64_t>(t) < length, marked && static_cast<uint64_t>(boundary) < length};
  }

  // Whether a reset at the very first step discards the initial state.
  NERV_HD bool starts_afresh(int b) const { return reset && !reverse && steps > 0 && flags(0, b).live && reset[b]; }
};

}  // namespace nerv::recurrent
