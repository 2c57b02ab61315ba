// Which steps of which streams are live, and where one sequence ends and the next begins.
#pragma once

#include "recurrent/cells.h"

namespace nerv::recurrent {

struct Schedule {
  int steps, batch;
  bool reverse;
  const int64_t* lengths;  // [batch], or null
  const uint8_t* reset;    // [steps, batch], or null

  // What a step's flags are made from. Reading is apart from using, so a GPU thread need not wait in between.
  struct Marks {
    uint64_t length;
    uint8_t reset;
  };

  NERV_HD Marks marks(int t, int b) const {
    const bool inner = reset && boundary(t) > 0 && boundary(t) < steps;
    return {static_cast<uint64_t>(lengths ? lengths[b] : steps), inner ? reset[boundary(t) * batch + b] : uint8_t{0}};
  }

  // A length outside [0, steps] acts as `steps`. transfer.cpp reports it and turns that stream into NaN.
  NERV_HD Flags flags(int t, Marks marks) const {
    return {static_cast<uint64_t>(t) < marks.length, marks.reset && static_cast<uint64_t>(boundary(t)) < marks.length};
  }
  NERV_HD Flags flags(int t, int b) const { return flags(t, marks(t, b)); }

  // The later of step t and the step that runs after it.
  NERV_HD int boundary(int t) const { return reverse ? t : t + 1; }

  // Whether a reset at the very first step discards the initial state.
  NERV_HD bool starts_afresh(int b) const { return reset && !reverse && steps > 0 && flags(0, b).live && reset[b]; }
};

}  // namespace nerv::recurrent
