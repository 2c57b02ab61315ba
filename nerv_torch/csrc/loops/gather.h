// gather(op, out, width) fills `out` from an index map. Each row of `out` is a number of runs of `width` elements.
//
// The costly part of the map (divisions, searches, index checks) is done once for each run, and gives a small
// descriptor:
//
//   struct Op : GatherOp {
//     Row row(int64_t r) const;                       optional: what the runs of a row share, by default r
//     Run run(Row, int64_t j) const;                  where run j of the row comes from; trivially copyable
//     V element(const Run&, int64_t i) const;         its element i; optional if the Run is a Span
//   };
//
// An element may be any function of the inputs, such as the sum that an adjoint needs. `out` overlaps no input.
// To read its inputs in vectors, an op derives from LaneGatherOp and gives, in place of `element`, for any N:
//
//     Lanes<V, N> elements<N>(const Run&, int64_t i) const;   its elements i to i + N - 1
#pragma once

#include "loops/lanes.h"

namespace nerv {

// Consecutive elements or, if `data` is null, one value repeated. Spans are copied in vectors.
template <class T>
struct Span {
  const T* data;
  T fill;

  static NERV_HD Span of(const T* data) { return {data, T(0)}; }
  static NERV_HD Span zeros() { return {nullptr, T(0)}; }
  static NERV_HD Span bad() { return {nullptr, not_a_number<T>()}; }
};

struct GatherOp {
  // Set this if each element is a long sum. At odd widths, a GPU thread then computes one element at a time.
  static constexpr bool kLongSums = false;

  NERV_HD int64_t row(int64_t r) const { return r; }

  // The contiguous input that a run will read, or null. A GPU prefetches it into L2 as soon as it has the run's
  // descriptor. The loops detect this default by its return type, and then leave the prefetch out.
  template <class Run>
  NERV_HD const char* origin(const Run&) const {
    return nullptr;
  }
  template <class T>
  NERV_HD const T* origin(const Span<T>& span) const {
    return span.data;
  }

  template <class T>
  NERV_HD T element(const Span<T>& span, int64_t i) const {
    return span.data ? span.data[i] : span.fill;
  }
};

struct LaneGatherOp : GatherOp {};

namespace loops {

template <class Op>
constexpr bool kInLanes = std::is_base_of_v<LaneGatherOp, Op>;

template <class Op, class Run, class Index>
NERV_HD auto element_of(const Op& op, const Run& run, Index i) {
  if constexpr (kInLanes<Op>) {
    return op.template elements<1>(run, i)[0];
  } else {
    return op.element(run, i);
  }
}

template <class Op>
using RunOf = decltype(std::declval<Op>().run(std::declval<Op>().row(0), 0));

}  // namespace loops
}  // namespace nerv

#ifdef __CUDACC__
#include "loops/gather_cuda.cuh"
#else
#include "loops/gather_cpu.h"
#endif
