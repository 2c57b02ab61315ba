// Division by a number that is fixed for a launch, as one multiplication and a shift (Granlund and Montgomery, 1994).
#pragma once

#include "common/scalar.h"

namespace nerv {

class Divisor {
 public:
  struct Result {
    int64_t quotient, remainder;
  };

  // A divisor of 0, which belongs to an empty tensor, acts as 1.
  explicit Divisor(int64_t divisor) : divisor_(divisor > 1 ? divisor : 1), shift_(0) {
    while ((uint64_t{1} << shift_) < static_cast<uint64_t>(divisor_)) ++shift_;
    magic_ = static_cast<uint64_t>((static_cast<__uint128_t>((uint64_t{1} << shift_) - divisor_) << 64) / divisor_) + 1;
    small_magic_ = static_cast<uint32_t>((magic_ - 1) >> 32) + 1;
  }

  NERV_HD int64_t value() const { return divisor_; }

  // For n >= 0.
  NERV_HD Result divide(int64_t n) const {
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(n, magic_);
#else
    const uint64_t high = static_cast<uint64_t>(static_cast<__uint128_t>(n) * magic_ >> 64);
#endif
    const int64_t quotient = static_cast<int64_t>((high + n) >> shift_);
    return {quotient, n - quotient * divisor_};
  }

  // For 0 <= n < 2^31 and a divisor in that range, at a fifth of the cost on a GPU.
  NERV_HD int small_quotient(uint32_t n) const {
    return static_cast<int>((static_cast<uint32_t>(uint64_t{n} * small_magic_ >> 32) + n) >> shift_);
  }

  NERV_HD Result divide_small(int n) const {
    const int quotient = small_quotient(n);
    return {quotient, n - quotient * static_cast<int>(divisor_)};
  }

 private:
  int64_t divisor_;
  uint64_t magic_;
  uint32_t small_magic_;
  int shift_;
};

}  // namespace nerv
