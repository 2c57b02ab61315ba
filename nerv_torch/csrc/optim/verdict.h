// What `judge_gradient` tells an update. Like all of a rule's numbers it lives on the device, so a graph follows it.
#pragma once

#include "common/operands.h"

namespace nerv {

// The elements of `verdict`, a float64 vector.
enum Verdict {
  kScale,  // what the gradient is multiplied by; NaN in a step that must change nothing
  kSteps,  // how many steps have been taken, this one included
  kVerdictSize,
};

// The address of a float64 vector, or null if it is absent.
inline double* numbers(const char* name, const Tensor& tensor, int64_t count) {
  NERV_CHECK(!tensor || (tensor.numel() == count && tensor.is_contiguous()), name, " must be ", count,
             " contiguous numbers, got ", tensor);
  return tensor.data<double>();
}

}  // namespace nerv
