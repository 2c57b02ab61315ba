// reduce_sequences(op, offsets, x) is reduce_columns, with a group for each sequence of a ragged batch, however uneven
// their lengths. The op has no `group` or `row`, and `x` has packed rows.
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
  NERV_HD Range group(int64_t b) const { return offsets.sequence(b); }
};

}  // namespace loops

template <class Op, class T>
void reduce_sequences(const Op& op, const Offsets& offsets, const View<const T>& x) {
  reduce_columns(loops::BySequence<Op>{op, offsets}, offsets.count(), x);
}

}  // namespace nerv

#endif
