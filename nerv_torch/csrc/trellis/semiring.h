// The weights of paths. `a + b` joins two sets of paths, and `a * b` extends one by an arc.
#pragma once

#include "common/logarithm.h"
#include "trellis/group.h"

#ifdef __CUDACC__
#include "arch/fast_math.cuh"
#endif

namespace nerv::trellis {

constexpr double kLog2E = 1.4426950408889634, kLn2 = 0.6931471805599453;

// 2^x for x < 128.
NERV_INLINE double exp2(double x) { return ::exp2(x); }
NERV_INLINE float exp2(float x) {
#ifdef __CUDACC__
  return exp2_approx(x);
#else
  return exp(x * float{kLn2});
#endif
}

// The same for a whole number, exactly. The CPU gives 0 well before the subnormal numbers, which are slow.
NERV_INLINE double power_of_two(double n) {
  return n < -1000 ? 0 : bit_cast<double>(bit_cast<uint64_t>(n + (0x1.8p52 + 1023)) << 52);
}
NERV_INLINE float power_of_two(float n) {
#ifdef __CUDACC__
  return exp2_approx(n);
#else
  return n < -100 ? 0 : bit_cast<float>(bit_cast<uint32_t>(n + (0x1.8p23f + 127)) << 23);
#endif
}

// floor(log2(x)) for a positive normal number.
NERV_INLINE float binary_exponent(float x) { return (bit_cast<int32_t>(x) >> 23 & 0xff) - 127; }
NERV_INLINE double binary_exponent(double x) { return static_cast<int>(bit_cast<int64_t>(x) >> 52 & 0x7ff) - 1023; }

// A probability with an exponent of its own: mantissa * 2^exponent.
//
// It has the range of a logarithm and the precision of a plain number. In the log domain a score of -10,000 is rounded
// to 0.001 at every step, which is why float32 gradients of long utterances are usually so poor. A sum also costs one
// special function and not two, and the exponents do not wait for the mantissas, which halves the chain of a step.
template <class A>
struct alignas(2 * sizeof(A)) Probability {
  A mantissa, exponent;  // the exponent is a whole number

  // The exponent of zero. It is finite, so that no difference of exponents is NaN.
  static constexpr A kLowest = -0x1p80;

  static NERV_INLINE Probability zero() { return {1, kLowest}; }
  static NERV_INLINE Probability one() { return {1, 0}; }
  static NERV_INLINE Probability from_log(A x) {
    const A power = max_or_nan<A>(x * A{kLog2E}, kLowest), whole = std::rint(power);
    return {exp2(power - whole), whole};
  }

  NERV_INLINE double log() const {
    return exponent <= kLowest && mantissa == mantissa ? -kInfinity<double> : exponent * kLn2 + nerv::log(mantissa);
  }

  // A step can multiply the mantissa by about 4, so this is needed only every few steps.
  NERV_INLINE Probability normalized() const {
    const A excess = binary_exponent(mantissa);
    return {mantissa * power_of_two(-excess), exponent + excess};
  }

  friend NERV_INLINE Probability operator*(const Probability& a, const Probability& b) {
    return {a.mantissa * b.mantissa, a.exponent + b.exponent};
  }

  friend NERV_INLINE Probability operator+(Probability a, Probability b) {
    const A gap = a.exponent - b.exponent, scale = power_of_two(-std::abs(gap));
    return {gap < 0 ? a.mantissa * scale + b.mantissa : b.mantissa * scale + a.mantissa,
            Larger()(a.exponent, b.exponent)};
  }

  // This divided by a nonzero total. It stays within [0, 1] even if the exponents are too large to be exact.
  NERV_INLINE A share_of(const Probability& total) const {
    const A share = divide(mantissa, total.mantissa) * power_of_two(clamp<A>(exponent - total.exponent, kLowest, 64));
    return share > 1 ? 1 : share;
  }
};

// Viterbi's semiring: the log-probability of the best path.
template <class A>
struct BestScore {
  A score;

  static NERV_INLINE BestScore zero() { return {-kInfinity<A>}; }
  static NERV_INLINE BestScore one() { return {0}; }
  static NERV_INLINE BestScore from_log(A x) { return {x}; }
  NERV_INLINE BestScore normalized() const { return *this; }
  friend NERV_INLINE BestScore operator*(BestScore a, BestScore b) { return {a.score + b.score}; }
  friend NERV_INLINE BestScore operator+(BestScore a, BestScore b) { return {Larger()(a.score, b.score)}; }
};

// `condition ? a : b`, field by field, which g++ can vectorise.
template <class A>
NERV_INLINE Probability<A> choose(bool condition, Probability<A> a, Probability<A> b) {
  return {condition ? a.mantissa : b.mantissa, condition ? a.exponent : b.exponent};
}
template <class A>
NERV_INLINE BestScore<A> choose(bool condition, BestScore<A> a, BestScore<A> b) {
  return {condition ? a.score : b.score};
}

}  // namespace nerv::trellis
