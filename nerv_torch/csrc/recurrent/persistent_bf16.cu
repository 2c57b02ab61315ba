#include "recurrent/placement.cuh"

namespace nerv::recurrent {
NERV_INSTANTIATE_PERSISTENT(BFloat16);
}  // namespace nerv::recurrent
