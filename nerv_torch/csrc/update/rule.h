// NERV's update rule. Its numbers live on the device, so that a captured graph follows the schedule.
#pragma once

#include "common/operands.h"

namespace nerv {

template <class A>
NERV_HD bool is_finite(A x) {
  return std::abs(x) <= std::numeric_limits<A>::max();
}

// With a `flag`, an element of the gradient that is not finite counts as zero, and sets the flag. The whole step cannot
// be skipped: a fused update has written some tiles of the weight before it computes the gradient of others.
template <class A>
struct Rule {
  A step;  // lrate * (1 - momentum) / batch size
  A momentum;
  A keep;  // 1 - lrate * wcost
  A clip;
  bool active;  // false in a step that must change nothing
  double* flag;

  template <bool kSetsFlag = true>
  NERV_HD A clipped(A grad) const {
    const bool dropped = bool(flag) & !is_finite(grad);
    if (kSetsFlag && dropped) set_flag();
    return clamp(dropped ? 0 : grad, -clip, clip);
  }

  template <bool kSetsFlag = true>
  NERV_HD A velocity(A old, A grad) const {
    return momentum * old + clipped<kSetsFlag>(grad);
  }

  NERV_HD void set_flag() const {
    if (flag && active) *flag = 1;
  }

  NERV_HD A weight(A old, A velocity) const { return (old - step * velocity) * keep; }
};

// `rule` is float64 (step, momentum, keep, clip, flag). Without the flag, NaN spreads as in any other arithmetic.
// `guard`, if given, holds float64 losses that must all be finite.
class StoredRule {
 public:
  StoredRule(const Tensor& rule, const Tensor& guard, bool decay = true)
      : rule_(every_col<double>("rule", rule, {rule.numel() == 4 ? 4 : 5, 1})),
        guard_(every_col<double>("guard", guard, {guard.numel(), 1})),
        flag_(rule_.rows == 5 ? const_cast<double*>(rule_.row(4)) : nullptr),
        decay_(decay) {}

  NERV_HD bool has_flag() const { return flag_ != nullptr; }

  template <class A>
  NERV_HD Rule<A> fetch() const {
    bool finite = true;
    for (int64_t i = 0; i < guard_.rows; ++i) finite &= is_finite(guard_(i, 0));
    return {A(rule_(0, 0)), A(rule_(1, 0)), decay_ ? A(rule_(2, 0)) : 1, A(rule_(3, 0)), finite, flag_};
  }

 private:
  View<const double> rule_, guard_;
  double* flag_;
  bool decay_;
};

}  // namespace nerv
