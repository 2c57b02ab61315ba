// One step of inference, as a decoder takes it: see single_step.cu.
#pragma once

#include "recurrent/arguments.h"

namespace nerv::recurrent {

// False, with nothing done, unless the call is such a step and its tensors suit the kernel.
bool try_single_step(const Arguments& in, const States& initial, const Tensor& y, const States& final);

}  // namespace nerv::recurrent
