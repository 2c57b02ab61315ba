#include "recurrent/placement.cuh"

namespace nerv::recurrent {
NERV_INSTANTIATE_PERSISTENT(Half);
}  // namespace nerv::recurrent
