// A gather whose runs are rows times a factor.
#pragma once

#include "loops/gather.h"

namespace nerv {

// With no data, every element is the factor itself.
template <class T>
struct Scaled {
  const T* data;
  Acc<T> factor;

  static NERV_HD Scaled zeros() { return {nullptr, 0}; }
  static NERV_HD Scaled bad() { return {nullptr, not_a_number<Acc<T>>()}; }
};

struct ScaledGather : LaneGatherOp {
  template <int N, class T>
  NERV_HD Lanes<Acc<T>, N> elements(const Scaled<T>& run, int64_t i) const {
    if (!run.data) return all_lanes<N>(run.factor);
    const auto x = read<N>(run.data + i);
    return lanes<N>([&](int k) { return x[k] * run.factor; });
  }
};

}  // namespace nerv
