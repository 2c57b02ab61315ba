// stencil(op, out, width) gives the result of gather(op, out, width), for an op that computes most rows of `out` by one
// pattern from nearby input rows. A GPU keeps those in shared memory, and computes each column's source only once.
//
//   struct Op : GatherOp {                           or LaneGatherOp; as in gather.h, and
//     View<const T> x;                               the input
//     int64_t reach() const;                         row r reads no more than rows r - reach to r + reach
//     bool is_regular(Row) const;                    whether the next two hold for this row
//     int source(int col) const;                     where a column comes from, counted from the start of x's row r
//     Lanes<V, N> regular<N>(const T* source, int step, int col) const;   a column in N rows, from sources `step` apart
//   };
#pragma once

#include "loops/gather.h"

#ifdef __CUDACC__
#include "loops/stencil_cuda.cuh"
#endif

namespace nerv {

// For an op whose regular elements are copies.
struct CopyStencil : GatherOp {
  template <int N, class T>
  NERV_HD Lanes<T, N> regular(const T* source, int step, int) const {
    return lanes<N>([&](int k) { return source[k * step]; });
  }
};

template <class Op, class T>
void stencil(const Op& op, const View<T>& out, int64_t width) {
#ifdef __CUDACC__
  if (loops::launch_stencil(op, out, width)) return;
#endif
  gather(op, out, width);
}

}  // namespace nerv
