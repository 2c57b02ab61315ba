// Where the threads that share some columns merge their states.
#pragma once

#include "loops/lanes.h"

namespace nerv {
namespace loops {

// For teams of many blocks. The grid has teams in x, and their blocks in y.
template <class State>
struct Meeting {
  State* posted;       // [teams, 2, blocks, cols]
  unsigned* arrivals;  // [teams]
};

// States in shared memory, as rows of `cols`.
template <class Op, class State = typename Op::State>
struct Board {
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

  // Replaces the first `rows` by those that all the team's blocks post. Turns alternate between two places, so a block
  // that is ahead overwrites nothing that another still reads.
  __device__ __forceinline__ void exchange(const Meeting<State>& meeting, int turn, int rows) const {
    const int all = gridDim.y * cols;
    State* const posted = meeting.posted + (blockIdx.x * 2 + turn % 2) * all;
    for (int i = thread; i < cols; i += threads) posted[blockIdx.y * cols + i] = states[i];
    __syncthreads();
    if (thread == 0) {
      unsigned* const arrivals = meeting.arrivals + blockIdx.x;
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(arrivals) : "memory");
      for (unsigned seen = 0; seen < (turn + 1) * gridDim.y;) {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(arrivals) : "memory");
      }
    }
    __syncthreads();
    NERV_ROLLED
    for (int i = thread; i < rows * cols; i += threads) {
      State state = Op{}.none();
      for (int j = i; j < all; j += 4 * rows * cols) state = Op::merge(state, merged(posted + j, rows * cols, all - j));
      states[i] = state;
    }
  }
};

}  // namespace loops
}  // namespace nerv
