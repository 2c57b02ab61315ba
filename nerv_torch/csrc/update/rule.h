// NERV's update rule. Its numbers live on the device, so that a captured graph follows the schedule.
#pragma once

#include "common/operands.h"

namespace nerv {

template <class A>
struct Rule {
  A step;  // lrate * (1 - momentum) / batch size
  A momentum;
  A keep;  // 1 - lrate * wcost
  A clip;
  bool active;  // false in a step that must change nothing

  NERV_HD A clipped(A grad) const { return clamp(grad, -clip, clip); }
  NERV_HD A velocity(A old, A grad) const { return momentum * old + clipped(grad); }
  NERV_HD A weight(A old, A velocity) const { return (old - step * velocity) * keep; }
};

// `rule` is float64 (step, momentum, keep, clip). `guard`, if given, holds float64 losses that must all be finite.
class StoredRule {
 public:
  StoredRule(const Tensor& rule, const Tensor& guard, bool decay = true)
      : rule_(every_col<double>("rule", rule, {4, 1})),
        guard_(every_col<double>("guard", guard, {guard.numel(), 1})),
        decay_(decay) {}

  template <class A>
  NERV_HD Rule<A> fetch() const {
    bool finite = true;
    for (int64_t i = 0; i < guard_.rows; ++i) finite &= ::fabs(guard_(i, 0)) <= std::numeric_limits<double>::max();
    return {A(rule_(0, 0)), A(rule_(1, 0)), decay_ ? A(rule_(2, 0)) : 1, A(rule_(3, 0)), finite};
  }

 private:
  View<const double> rule_, guard_;
  bool decay_;
};

}  // namespace nerv
