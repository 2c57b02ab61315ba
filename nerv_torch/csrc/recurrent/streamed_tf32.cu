#include "recurrent/streamed.cuh"

namespace nerv::recurrent {
NERV_INSTANTIATE_STREAMED(float);
}  // namespace nerv::recurrent
