// One file for each type, so that they compile side by side.
#include "recurrent/persistent.cuh"

namespace nerv::recurrent {
template PersistentKernel<Half> stock_persistent_kernel<Half>(Cell, bool, int);
}  // namespace nerv::recurrent
