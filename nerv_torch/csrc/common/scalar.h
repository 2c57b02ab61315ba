// Number types and elementary functions, the same on the host and the device.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#define NERV_HD __host__ __device__ __forceinline__
#define NERV_UNROLL _Pragma("unroll")
#else
#define NERV_HD inline __attribute__((always_inline))
#define NERV_UNROLL _Pragma("GCC unroll 32")
#endif

namespace nerv {

using Half = torch::headeronly::Half;
using BFloat16 = torch::headeronly::BFloat16;

// The type in which values of type T are computed and summed.
template <class T>
using Acc = std::conditional_t<std::is_same_v<std::remove_const_t<T>, double>, double, float>;

template <class To, class From>
NERV_HD To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <class I, class J>
NERV_HD constexpr I ceil_div(I a, J b) {
  return (a + b - 1) / b;
}

template <class I, class J>
NERV_HD constexpr I round_up(I a, J b) {
  return ceil_div(a, b) * b;
}

// NaN passes through.
template <class F>
NERV_HD F clamp(F x, F low, F high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

NERV_HD double exp(double x) { return ::exp(x); }
NERV_HD double tanh(double x) { return ::tanh(x); }
NERV_HD double sigmoid(double x) { return 1 / (1 + ::exp(-x)); }
NERV_HD double divide(double a, double b) { return a / b; }

// exp(-x) and 1 - exp(-x) for x >= 0, each with a small relative error.
template <class F>
struct Decay {
  F left, gone;
};

NERV_HD Decay<double> decay(double x) { return {::exp(-x), -::expm1(-x)}; }

#ifdef __CUDA_ARCH__

NERV_HD float exp(float x) { return __expf(x); }
NERV_HD float tanh(float x) { return tanhf(x); }
NERV_HD float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
NERV_HD float divide(float a, float b) { return __fdividef(a, b); }

NERV_HD Decay<float> decay(float x) {
  const float left = __expf(-x), series = x + x * x * (-1.f / 2 + x * (1.f / 6 + x * (-1.f / 24 + x * (1.f / 120))));
  return {left, x < 0.125f ? series : 1 - left};
}

#else

// The C library's functions stay scalar without -ffast-math. These have no branch or call, so their loops vectorise.

// exp(x) = power * (1 + rest), with power = 2^round(x / ln 2). For -87 <= x <= 88, or NaN.
struct SplitExp {
  float power, rest;
  NERV_HD explicit SplitExp(float x) {
    constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low mantissa bits
    const float shifted = x * 1.44269504f + kRound, n = shifted - kRound;
    const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    power = bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
    rest =
        r + r * r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040))))));
  }
};

// Results under 1.7e-38 are flushed to zero, because subnormal arithmetic is slow.
NERV_HD float exp(float x) {
  const bool huge = x > 88.f;  // the last binade: 2^128 is no float, so take one factor e out
  const SplitExp e(clamp(huge ? x - 1 : x, -87.f, 88.f));
  const float y = (e.power + e.power * e.rest) * (huge ? 2.71828183f : 1.f);
  return x < -87.f ? 0.f : y;
}

NERV_HD float tanh(float x) {
  const SplitExp e(2 * clamp(x, -10.f, 10.f));
  const float expm1 = e.power * e.rest + (e.power - 1);
  return expm1 / (expm1 + 2);
}

NERV_HD float sigmoid(float x) { return 1 / (1 + exp(-x)); }
NERV_HD float divide(float a, float b) { return a / b; }

NERV_HD Decay<float> decay(float x) {
  const SplitExp e(x > 87.f ? -87.f : -x);
  return {e.power + e.power * e.rest, (1 - e.power) - e.power * e.rest};
}

#endif

}  // namespace nerv
