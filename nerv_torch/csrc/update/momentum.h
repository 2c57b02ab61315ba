#pragma once

#include "update/rule.h"

namespace nerv {

void momentum_update(const Tensor& grad, const Tensor& weight, const Tensor& velocity, const OptionalTensor& copy,
                     const Tensor& rule, bool decay, const OptionalTensor& guard);

}  // namespace nerv
