// For gathers that take one frame of each sequence in turn.
#pragma once

#include "loops/gather.h"

namespace nerv {

// Frame `row`. A CPU also prefetches row `next`, the sequence's next frame: its hardware tracks only a few dozen
// streams.
template <class T>
NERV_HD Span<T> frame_before(const View<const T>& x, int64_t row, int64_t next) {
#ifndef __CUDACC__
  constexpr int64_t kLine = 64 / sizeof(T), kMaxLines = 4;
  for (int64_t i = 0; i < std::min(x.cols, kMaxLines * kLine); i += kLine) __builtin_prefetch(x.row(next) + i, 0, 2);
#endif
  return Span<T>::of(x.row(row));
}

}  // namespace nerv
