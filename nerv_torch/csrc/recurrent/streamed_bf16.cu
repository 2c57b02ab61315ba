#include "recurrent/streamed.cuh"

namespace nerv::recurrent {
NERV_INSTANTIATE_STREAMED(BFloat16);
}  // namespace nerv::recurrent
