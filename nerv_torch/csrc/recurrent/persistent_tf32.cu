// One file for each type, so that they compile side by side.
#include "recurrent/persistent.cuh"

namespace nerv::recurrent {
template PersistentKernel<float> stock_persistent_kernel<float>(Cell, bool, int);
}  // namespace nerv::recurrent
