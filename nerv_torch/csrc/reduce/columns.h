#pragma once

#include "common/tensor.h"

namespace nerv {

void colsum(const Tensor& x, const Tensor& out);

}  // namespace nerv
