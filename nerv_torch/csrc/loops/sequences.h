// reduce_sequences(op, offsets, x, done) is reduce_columns, with a group for each sequence of a ragged batch, however
// uneven their lengths. The op has no `group` or `row`, and `x` has packed rows.
//
// If `done` is positive, a gather just before this call has already written the results of all sequences of up to
// `done` rows, including the empty ones and those with bad offsets. Only longer sequences are reduced here.
#pragma once

#include "loops/columns.h"

#ifdef __CUDACC__
#include "loops/sequences_cuda.cuh"
#else

namespace nerv {
namespace loops {

template <class Op>
struct BySequence : Op {
  Offsets offsets;
  int64_t done;

  NERV_HD bool is_left(Range rows) const { return done == 0 || rows.size() > done; }
  NERV_HD Range group(int64_t b) const {
    const Range rows = offsets.sequence(b);
    return is_left(rows) ? rows : Range{};
  }
  NERV_HD void finish(int64_t b, Range rows, int64_t col, typename Op::State state) const {
    if (is_left(rows)) Op::finish(b, rows, col, state);
  }
};

}  // namespace loops

template <class Op, class T>
void reduce_sequences(const Op& op, const Offsets& offsets, const View<const T>& x, int64_t done) {
  const loops::BySequence<Op> by_sequence{op, offsets, done};
  for (int64_t b = 0; b < offsets.count(); ++b) {
    if (by_sequence.is_left(offsets.sequence(b))) return reduce_columns(by_sequence, offsets.count(), x);
  }
}

}  // namespace nerv

#endif
