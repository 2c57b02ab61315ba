// The compiled code of one pass of a cell. The host side of the time loops knows a cell only through this table, so a
// generated cell's library holds nothing but its kernels.
#pragma once

#include "recurrent/loop.h"

namespace nerv::recurrent {

// stepped_cuda.cuh and stepped_cpu.h call `totals`, if the stage has any, and then `cells`.
template <class T>
struct StageKernels {
  StageTraits traits;
#ifdef __CUDACC__
  using Kernel = void (*)(Program<T>, Wiring<T>, int iteration, Acc<T>* results, int threads);
  Kernel totals, cells;
#else
  void (*totals)(const Program<T>&, const Wiring<T>&, int iteration, int stream, const T* results);
  void (*cells)(const Program<T>&, const Wiring<T>&, int iteration, Rows streams, int unit, const T* results);
#endif
};

template <class T>
struct Kernels {
  StageKernels<T> stages[2];
  // Null where a loop is not compiled for the cell.
  PersistentKernel<T> persistent16, persistent32, compact;
  void (*elementwise)(Program<T>);

  PersistentKernel<T> persistent(Path path) const {
    return path == Path::kPersistent16 ? persistent16 : path == Path::kPersistent32 ? persistent32 : compact;
  }
};

}  // namespace nerv::recurrent
