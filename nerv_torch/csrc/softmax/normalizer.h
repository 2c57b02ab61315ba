// The softmax's denominator, kept as the row's maximum and the sum of exp(x - maximum) so that nothing overflows.
#pragma once

#include "common/logarithm.h"
#include "loops/rows.h"

namespace nerv {

// exp(x) for x <= 0 or NaN, which needs no test for overflow.
NERV_HD double falloff(double x) { return exp(x); }

NERV_HD float falloff(float x) {
#ifdef __CUDA_ARCH__
  return exp2_approx(x * 1.44269504f);
#else
  const SplitExp e(x < -87.f ? -87.f : x);
  return x < -87.f ? 0.f : e.power + e.power * e.rest;
#endif
}

template <class A>
struct Normalizer {
  Maximum<A> top;
  A sum;

  // Columns that are all minus infinity add nothing to a longer row, and must not bring NaN into it.
  NERV_HD A shift() const { return top.value == -kInfinity<A> ? 0 : top.value; }

  template <class Part>
  static NERV_HD Normalizer of(Part& part, bool locate) {
    Normalizer result{part.maximum(locate), 0};
    result.sum = part.sum([shift = result.shift()](A x, auto...) { return falloff(x - shift); });
    return result;
  }

  static NERV_HD Normalizer merge(Normalizer a, Normalizer b) {
    Normalizer both{Maximum<A>::merge(a.top, b.top), 0};
    both.sum = a.sum * falloff(a.top.value - both.shift()) + b.sum * falloff(b.top.value - both.shift());
    return both;
  }
};

// scale * softmax(x)
template <class A>
struct Probability {
  A shift, factor;

  static NERV_HD Probability of(Normalizer<A> row, A scale) { return {row.shift(), scale / row.sum}; }
  NERV_HD A operator()(A x) const { return falloff(x - shift) * factor; }
};

}  // namespace nerv
