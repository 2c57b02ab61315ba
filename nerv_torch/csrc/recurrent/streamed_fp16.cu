#include "recurrent/streamed.cuh"

namespace nerv::recurrent {
NERV_INSTANTIATE_STREAMED(Half);
}  // namespace nerv::recurrent
