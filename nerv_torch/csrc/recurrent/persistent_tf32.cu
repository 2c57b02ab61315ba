#include "recurrent/placement.cuh"

namespace nerv::recurrent {
NERV_INSTANTIATE_PERSISTENT(float);
}  // namespace nerv::recurrent
