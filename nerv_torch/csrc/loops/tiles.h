// for_tiles(op, count, scratch_bytes) calls `op(tile, scratch)` for each of `count` independent tiles.
//
// A tile belongs to one block of a GPU, with its scratch in shared memory, or to one thread of a CPU. The op is a
// series of phases. Each is one call of `block_for`: a block-stride loop over some items, and then a barrier.
#pragma once

#include "common/divisor.h"
#include "loops/lanes.h"

#ifndef __CUDACC__
#include <vector>

#include "loops/stream.h"
#endif

namespace nerv {

#ifdef __CUDACC__

constexpr int kTileBytes = 24 << 10;       // scratch for full occupancy; twice this is the limit
constexpr int kTileItems = loops::kBlock;  // the items that keep a tile's threads busy

// The lanes of type T that one item should hold.
template <class T>
constexpr int kItemLanes = kVectorWidth<T>;

namespace loops {

template <class Op>
__global__ void __launch_bounds__(kBlock, 4) tiles_kernel(const Op op) {
  extern __shared__ __align__(16) unsigned char shared[];
  op(int64_t{blockIdx.x}, shared);
}

}  // namespace loops

template <class Op>
void for_tiles(const Op& op, int64_t count, size_t scratch_bytes = 0) {
  loops::launch(loops::tiles_kernel<Op>, count, loops::kBlock, scratch_bytes, op);
}

#else

constexpr int kTileBytes = 192 << 10;
constexpr int kTileItems = 256;

template <class T>
constexpr int kItemLanes = kSimdStep<float>;

template <class Op>
void for_tiles(const Op& shared_op, int64_t count, size_t scratch_bytes = 0) {
  constexpr int64_t kTilesWorthAThread = 8;
  parallel_for(count, kTilesWorthAThread, [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    const Op op = shared_op;  // a copy is known not to change as the output is written
    std::vector<Pack<char, 16> > scratch(ceil_div(scratch_bytes, 16));
    for (int64_t tile = begin; tile < end; ++tile) op(tile, scratch.data());
  });
}

#endif

template <class Use>
NERV_HD void block_for(int items, const Use& use) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
  for (int item = threadIdx.x; item < items; item += loops::kBlock) use(item);
  __syncthreads();
#else
  for (int item = 0; item < items; ++item) use(item);
#endif
}

// `use(item, load(item))`, with kItemsPerThread loads in flight in each thread of a GPU.
template <int kItemsPerThread, class Load, class Use>
NERV_HD void block_for(int items, const Load& load, const Use& use) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
  for (int first = threadIdx.x; first < items; first += kItemsPerThread * loops::kBlock) {
    decltype(load(0)) loaded[kItemsPerThread];
    each_lane<kItemsPerThread>([&](int k) {
      if (first + k * loops::kBlock < items) loaded[k] = load(first + k * loops::kBlock);
    });
    each_lane<kItemsPerThread>([&](int k) {
      if (first + k * loops::kBlock < items) use(first + k * loops::kBlock, loaded[k]);
    });
  }
  __syncthreads();
#else
  for (int item = 0; item < items; ++item) use(item, load(item));
#endif
}

// ceil(log2(count))
inline int bits_for(int64_t count) {
  int bits = 0;
  while (int64_t{1} << bits < count) ++bits;
  return bits;
}

// Cuts a matrix into items of N lanes, and groups those into tiles of kItemsPerThread items for each thread.
template <int N, int kItemsPerThread>
class ItemGrid {
 public:
  struct Item {
    int64_t row, col;
    int count;  // its lanes that lie in the row
  };

  ItemGrid(int64_t rows, int64_t cols) : per_row_(ceil_div(cols, N)), cols_(cols), items_(rows * ceil_div(cols, N)) {}

  int64_t tiles() const { return ceil_div(items_, kPerTile); }
  NERV_HD int items(int64_t tile) const { return static_cast<int>(std::min(items_ - tile * kPerTile, +kPerTile)); }

  NERV_HD Item item(int64_t tile, int number) const {
    const auto at = per_row_.divide(tile * kPerTile + number);
    return {at.quotient, at.remainder * N, static_cast<int>(std::min<int64_t>(cols_ - at.remainder * N, N))};
  }

 private:
  static constexpr int64_t kPerTile = kItemsPerThread * kTileItems;
  Divisor per_row_;
  int64_t cols_, items_;
};

}  // namespace nerv
