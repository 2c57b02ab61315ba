// One file for each type, so that they compile side by side.
#include "recurrent/persistent.cuh"

namespace nerv::recurrent {
template void run_persistent<float, true>(const Programs<float>&, const Placement&);
}  // namespace nerv::recurrent
