// The maximum of a row and its place. NaN is the largest value, and a tie goes to the first column.
#pragma once

#include "loops/rows.h"

namespace nerv {

template <class A>
struct Maximum {
  A value;
  int64_t col;

  // Of the part's first input. Looking for the column is a pass of its own, which `locate` can spare.
  template <class Part>
  static NERV_HD Maximum of(Part& part, bool locate) {
    const A top = part.max([](A x, auto...) { return x; });
    return {top, locate ? part.first([top](A x, auto...) { return (x == top) | (x != x); }) : 0};
  }

  static NERV_HD Maximum merge(Maximum a, Maximum b) {
    const bool tie = a.value == b.value || (a.value != a.value && b.value != b.value);
    return (tie ? a.col < b.col : a.value > b.value || a.value != a.value) ? a : b;
  }
};

}  // namespace nerv
