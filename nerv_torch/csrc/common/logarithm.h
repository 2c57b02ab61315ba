// Logarithms and the square root, in forms whose loops vectorise on the host.
#pragma once

#include "common/scalar.h"

namespace nerv {

NERV_HD double log(double x) { return ::log(x); }
NERV_HD double log1p(double x) { return ::log1p(x); }
NERV_HD double sqrt(double x) { return ::sqrt(x); }
NERV_HD float sqrt(float x) { return ::sqrtf(x); }

#ifdef __CUDA_ARCH__

NERV_HD float log(float x) { return logf(x); }
NERV_HD float log1p(float x) { return log1pf(x); }

#else

// x = m 2^e with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
NERV_HD float log(float x) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  const bool subnormal = x < std::numeric_limits<float>::min();
  const uint32_t bits = bit_cast<uint32_t>(subnormal ? x * 0x1p23f : x) - kSqrtHalf;
  const float e = static_cast<float>((static_cast<int32_t>(bits) >> 23) - (subnormal ? 23 : 0));
  const float m = bit_cast<float>((bits & 0x7fffff) + kSqrtHalf);
  const float s = (m - 1) / (m + 1), z = s * s;
  const float y = e * 0.693147181f + s * (2 + z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9)))));
  const float nonpositive = x == 0 ? -kInfinity : std::numeric_limits<float>::quiet_NaN();
  return x > 0 ? (x < kInfinity ? y : x) : nonpositive;
}

// For finite x. The quotient undoes the rounding of 1 + x.
NERV_HD float log1p(float x) {
  const float u = 1 + x, y = log(u) * (x / (u - 1));
  return u == 1 ? x : y;
}

#endif

}  // namespace nerv
