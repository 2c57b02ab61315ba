// Reduces the column states of threads that share some columns: within a block, and across the blocks of a cooperative
// launch.
#pragma once

#include "arch/memory.cuh"
#include "loops/lanes.h"

namespace nerv {
namespace loops {

// Global memory for groups of several blocks. blockIdx.x is the group, and blockIdx.y the block within it.
template <class State>
struct GlobalStates {
  State* partials;     // [groups, 2, blocks, cols]
  unsigned* arrivals;  // [groups]: the counters of their barriers
};

// States in shared memory, as rows of `cols`.
template <class Op, class State = typename Op::State>
struct SharedStates {
  State* states;
  int cols, thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;

  // Merges four states `step` apart, or those before `end`.
  static __device__ __forceinline__ State merged(const State* first, int step, int end) {
    const auto four = lanes<4>([&](int k) { return k * step < end ? first[k * step] : Op{}.none(); });
    return Op::merge(Op::merge(four[0], four[1]), Op::merge(four[2], four[3]));
  }

  // Leaves the totals in the first row.
  __device__ __forceinline__ void merge_rows(int rows) const {
    for (int kept; __syncthreads(), rows > 1; rows = kept) {
      kept = ceil_div(rows, 4);
      NERV_ROLLED
      for (int i = thread; i < kept * cols; i += threads) states[i] = merged(states + i, kept * cols, rows * cols - i);
    }
  }

  // An all-gather of each block's first row, merged down to the first `rows` rows here. Global memory is
  // double-buffered by `iteration`, so a block that is ahead overwrites nothing that another still reads.
  __device__ __forceinline__ void merge_across_blocks(const GlobalStates<State>& global, int iteration,
                                                      int rows) const {
    const int all = gridDim.y * cols;
    State* const partials = global.partials + (blockIdx.x * 2 + iteration % 2) * all;
    for (int i = thread; i < cols; i += threads) partials[blockIdx.y * cols + i] = states[i];
    __syncthreads();
    if (thread == 0) {
      unsigned* const arrivals = global.arrivals + blockIdx.x;
      increment_release(arrivals);
      for (unsigned seen = 0; seen < (iteration + 1) * gridDim.y;) seen = load_acquire(arrivals);
    }
    __syncthreads();
    NERV_ROLLED
    for (int i = thread; i < rows * cols; i += threads) {
      State state = Op{}.none();
      for (int j = i; j < all; j += 4 * rows * cols)
        state = Op::merge(state, merged(partials + j, rows * cols, all - j));
      states[i] = state;
    }
  }
};

}  // namespace loops
}  // namespace nerv
