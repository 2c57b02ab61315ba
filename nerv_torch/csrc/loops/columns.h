// reduce_columns(op, groups, in...) reduces each column over each of `groups` groups of rows.
//
//   struct Op : ColumnOp {
//     using State = ...;                             the partial result for one column; trivially copyable
//     Range group(int64_t g) const;                  the group's positions; a negative size counts as empty
//     int64_t row(int64_t position) const;           optional: the row at a position, by default the position
//     State none() const;                            the identity of `merge`
//     State add(State, int64_t row, Value... in) const;   in rising order of position
//     static State merge(State a, State b);          in any order
//     void finish(int64_t g, Range, int64_t col, State) const;   stores the result
//   };
//
// The launch is tuned to groups of average length. Sums are taken in a fixed order, so results are deterministic.
#pragma once

#include "common/offsets.h"
#include "loops/values.h"

namespace nerv {

struct ColumnOp {
  // Whether the one group is all the rows, and `add` ignores the row's number.
  static constexpr bool kWholeColumns = false;

  NERV_HD int64_t row(int64_t position) const { return position; }
};

// For ops whose State is a sum of type S.
template <class S>
struct ColumnSum : ColumnOp {
  using State = S;
  NERV_HD S none() const { return S{}; }
  static NERV_HD S merge(S a, S b) { return a + b; }
};

namespace loops {

// A dense matrix reshaped so that `fold` consecutive rows become one. Leftover rows at the end are left out.
template <class T>
View<T> folded(const View<T>& m, int fold) {
  return {m.data, m.rows / fold, m.cols * fold, m.row_stride * fold, m.col_stride};
}

// Part number `split` of a range that is cut into `splits` equal parts.
NERV_HD Range split_range(Range all, int64_t split, int64_t splits) {
  if (splits == 1 || all.size() <= 0) return all;
  const int64_t length = ceil_div(all.size(), splits), begin = all.begin + split * length;
  return {begin, std::min(begin + length, all.end)};
}

}  // namespace loops
}  // namespace nerv

#ifdef __CUDACC__
#include "loops/columns_cuda.cuh"
#else
#include "loops/columns_cpu.h"
#endif
