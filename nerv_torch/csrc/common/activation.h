// The elementwise activations and their derivatives. ops/activation.py lists their names in the same order.
#pragma once

#include <utility>

#include "common/check.h"
#include "common/logarithm.h"

namespace nerv {

enum class Activation {
  kLinear,
  kSigmoid,
  kTanh,
  kRelu,
  kScaledTanh,
  kBoundedRelu,
  kSoftRelu,
  kSoftSign,
  kAbs,
  kSquare,
  kExponential,
  kReciprocal,
  kSqrt,
  kLog,
  kCount,
};

constexpr double kScaledTanhHeight = 1.7159, kScaledTanhSlope = 2. / 3, kBoundedReluTop = 24;

template <class A>
NERV_HD A activate(Activation kind, A x) {
  // clang-format off
  switch (kind) {
    case Activation::kSigmoid:     return sigmoid(x);
    case Activation::kTanh:        return tanh(x);
    case Activation::kRelu:        return x < 0 ? 0 : x;
    case Activation::kScaledTanh:  return A(kScaledTanhHeight) * tanh(A(kScaledTanhSlope) * x);
    case Activation::kBoundedRelu: return clamp<A>(x, 0, kBoundedReluTop);
    case Activation::kSoftRelu:    return (x < 0 ? 0 : x) + log1p(exp(-std::abs(x)));
    case Activation::kSoftSign:    return x / (1 + std::abs(x));
    case Activation::kAbs:         return std::abs(x);
    case Activation::kSquare:      return x * x;
    case Activation::kExponential: return exp(x);
    case Activation::kReciprocal:  return 1 / x;
    case Activation::kSqrt:        return sqrt(x);
    case Activation::kLog:         return log(x);
    default:                       return x;
  }
  // clang-format on
}

// The gradient of the input. `y` is the activation's output; for abs, square and log it is the input.
template <class A>
NERV_HD A activation_grad(Activation kind, A grad_out, A y) {
  constexpr A kHeight = kScaledTanhHeight;
  // clang-format off
  switch (kind) {
    case Activation::kSigmoid:     return grad_out * y * (1 - y);
    case Activation::kTanh:        return grad_out * (1 - y * y);
    case Activation::kRelu:        return y <= 0 ? 0 : grad_out;
    case Activation::kScaledTanh:  return grad_out * A(kScaledTanhSlope) * (kHeight - y * y * (1 / kHeight));
    case Activation::kBoundedRelu: return (y <= 0) | (y >= A(kBoundedReluTop)) ? 0 : grad_out;
    case Activation::kSoftRelu:    return grad_out * 2 * tanh(y / 2) / (1 + tanh(y / 2));  // 1 - exp(-y), exact near 0
    case Activation::kSoftSign:    return grad_out * (1 - std::abs(y)) * (1 - std::abs(y));
    case Activation::kAbs:         return y < 0 ? -grad_out : y == 0 ? 0 : grad_out;
    case Activation::kSquare:      return 2 * grad_out * y;
    case Activation::kExponential: return grad_out * y;
    case Activation::kReciprocal:  return -grad_out * y * y;
    case Activation::kSqrt:        return grad_out / (2 * y);
    case Activation::kLog:         return grad_out / y;
    default:                       return grad_out;
  }
  // clang-format on
}

// An activation that is known at compile time, so that the switches above fold away.
template <int kCode>
struct FixedActivation {
  NERV_HD operator Activation() const { return static_cast<Activation>(kCode); }
};

// Calls `body` with a value that converts to the Activation numbered `code`. It is a compile-time constant where that
// pays, since a CPU loop vectorises only without the switch. On the GPU and in float64, rare activations share one
// instantiation.
template <class T, int kCode = 0, class Body>
void dispatch_activation(int64_t code, const Body& body) {
#ifdef __CUDACC__
  constexpr Activation kLastFixed = Activation::kRelu;
#else
  constexpr Activation kLastFixed = std::is_same_v<T, double> ? Activation::kRelu : Activation::kLog;
#endif
  if constexpr (kCode <= static_cast<int>(kLastFixed)) {
    code == kCode ? body(FixedActivation<kCode>{}) : dispatch_activation<T, kCode + 1>(code, body);
  } else {
    NERV_CHECK(kCode <= code && code < static_cast<int>(Activation::kCount), "there is no activation number ", code);
    if constexpr (kCode < static_cast<int>(Activation::kCount)) body(static_cast<Activation>(code));
  }
}

}  // namespace nerv
