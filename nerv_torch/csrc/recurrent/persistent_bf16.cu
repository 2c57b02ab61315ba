// One file for each type, so that they compile side by side.
#include "recurrent/persistent.cuh"

namespace nerv::recurrent {
template PersistentKernel<BFloat16> stock_persistent_kernel<BFloat16>(Cell, bool, int);
}  // namespace nerv::recurrent
