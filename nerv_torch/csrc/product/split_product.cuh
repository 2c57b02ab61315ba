// A layer's product where the result is small for the GPU, with the activation or its gradient in the same kernel.
//
// Such a product has too few large tiles, and small ones are bound by the L2 cache. So the blocks of a cluster share a
// tile. Each sums a part of the depth, and then finishes a share of the rows, whose other parts it is sent. The weight
// is the left operand, which may have either layout in tf32.
#pragma once

#include <array>

#include "loops/launch.cuh"
#include "product/cluster.cuh"
#include "product/finisher.cuh"
#include "product/roles.cuh"
#include "product/sums.cuh"

namespace nerv::sliced {

constexpr int kMostSplits = 8, kPrefetchedSlices = 8;

// Finishing is a chain of latencies, which more warps shorten. Multiply-adds need the registers more.
template <class Sums>
constexpr int kBlockWarps = Sums::kOnTensorCores ? 16 : 12;

template <class Sums>
struct SplitShared {
  static constexpr int kRows = Sums::Right::kSide, kStages = kRows == kTile || !Sums::kOnTensorCores ? 5 : 8;
  union {
    Ring<Sums, kStages> ring;
    TileRow tile[kRows];
  };
  TileRow inbox[kRows * 15 / 16];  // this block's share from each of the others; seven blocks need the most
  Arrival received;
};

// What one block of a cluster gets when each in turn takes `most` of `total`.
struct Share {
  int first, count;

  __device__ Share(int total, int most, int block) : first(block * most), count(clamp(total - first, 0, most)) {}
};

// The grid is splits, which are a cluster, by tiles down, by tiles across.
template <class Sums, class T, class Pass>
__global__ void __launch_bounds__(32 * kBlockWarps<Sums>, 1)
    split_kernel(const __grid_constant__ CUtensorMap weight, const __grid_constant__ CUtensorMap x, int slices,
                 int slices_each, const __grid_constant__ Result<T, Pass> result) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<SplitShared<Sums>*>(memory);
  constexpr int kDepth = Sums::Left::kDepth, kRows = Sums::Right::kSide, kFiller = kThreads, kHelper = kThreads + 32;
  const int splits = gridDim.x, row = blockIdx.y * kRows, col = blockIdx.z * kTile;
  const Share depth(slices, slices_each, blockIdx.x);
  if (threadIdx.x == kFiller) prefetch(weight), prefetch(x);
  shared.ring.open();
  __syncthreads();
  if (threadIdx.x == kHelper) {  // while the kernel before this one ends; the tiles above and below share the work
    for (int slice = blockIdx.y; slice < min(depth.count, kPrefetchedSlices); slice += gridDim.y)
      Sums::Left::prefetch(weight, col, (depth.first + slice) * kDepth);
  }
  loops::await_earlier_kernels();
  if (threadIdx.x == kFiller) {
    for (int slice = 0; slice < depth.count; ++slice)
      shared.ring.fill(slice, weight, col, x, row, (depth.first + slice) * kDepth);
  }

  const int rows = min(kRows, static_cast<int>(result.out.rows) - row), rows_each = ceil_div(rows, splits);
  const Share own(rows, rows_each, blockIdx.x);
  if (threadIdx.x == kHelper) expect_from_cluster(shared.received, (splits - 1) * own.count * sizeof(TileRow));
  cluster_arrive();
  const unsigned warp = warp_index();
  Finisher<T, Pass, kBlockWarps<Sums>> finisher(result, row + own.first, col, own.count);
  Sums sums{warp};
  if (warp < kWarps) shared.ring.add_to(sums, 0, depth.count);
  __syncthreads();
  if (warp < kWarps)
    sums.each(
        [&](int col, int row, float2 pair) { shared.tile[row][col] = pair.x, shared.tile[row + 1][col] = pair.y; });
  fence_for_copy_engine();
  cluster_wait();
  __syncthreads();

  if (const int ahead = warp + 1; ahead < splits && threadIdx.x % 32 == 0) {
    const int block = blockIdx.x + ahead - (blockIdx.x + ahead < splits ? 0 : splits);
    if (const Share theirs(rows, rows_each, block); theirs.count)
      send(shared.tile + theirs.first, theirs.count * sizeof(TileRow), block, shared.inbox + warp * rows_each,
           shared.received);
  }
  shared.received.wait_for_cluster(0);
  cluster_arrive();
  finisher.finish(result.activation, shared.tile + own.first, shared.inbox, rows_each, splits);
  cluster_wait();  // until the others have what this block sent
#endif
}

// The kernel for one height of tile, with the split that should be fastest.
template <class Sums, class T, class Pass>
class SplitProduct {
 public:
  SplitProduct(const View<const T>& x, const View<T>& out)
      : slices_(ceil_div(x.cols, Sums::Left::kDepth)),
        down_(ceil_div(out.rows, kRows)),
        across_(ceil_div(out.cols, kTile)) {
    static const auto resident = resident_clusters();
    const int rows = std::min<int64_t>(kRows, out.rows);
    for (int splits = 1; splits <= kMostSplits; ++splits) {
      const int each = ceil_div(slices_, splits), kept = ceil_div(rows, splits);
      if (!resident[splits] || (splits - 1) * each >= slices_) continue;
      const int64_t wave = kStartClocks + each * kSliceClocks + (rows - kept) * kSendClocks + kept * kFinishClocks;
      const int64_t total = wave * ceil_div(int64_t{down_} * across_, resident[splits]);
      if (total < clocks) clocks = total, splits_ = splits;
    }
  }

  void launch(const View<const T>& x, const View<const T>& weight, const Result<T, Pass>& result) {
    grid(splits_).early().run(kKernel, Sums::Left::Part::describe(weight, Sums::kTf32),
                              Sums::Right::Part::describe(x, Sums::kTf32), slices_, ceil_div(slices_, splits_), result);
  }

  int64_t clocks = INT64_MAX;

 private:
  static constexpr auto kKernel = split_kernel<Sums, T, Pass>;
  static constexpr int kRows = Sums::Right::kSide;
  // Measured on an H200: for a block, for a slice, and for a row that it sends or finishes.
  static constexpr int kStartClocks = 3500, kSendClocks = 40, kFinishClocks = 25;
  static constexpr int kSliceClocks = sizeof(T) == 2 ? 280 + 3 * kRows
                                      : Sums::kTf32  ? 440 + 2 * kRows
                                                     : 600 + 37 * kRows;

  loops::Launch grid(int splits) const {
    return loops::Launch(dim3(splits, down_, across_), 32 * kBlockWarps<Sums>, sizeof(SplitShared<Sums>))
        .in_clusters(splits);
  }

  // By their size. Clusters lie within groups of multiprocessors, so most sizes leave some idle.
  std::array<int, kMostSplits + 1> resident_clusters() const {
    std::array<int, kMostSplits + 1> counts{};
    for (int splits = 1; splits <= kMostSplits; ++splits) counts[splits] = grid(splits).resident_clusters(kKernel);
    return counts;
  }

  int slices_, down_, across_, splits_ = 1;
};

// x @ weight, or x @ weight^T if the pass sums the weight's columns.
template <bool kTf32, class T, class Pass>
void split_product(const View<const T>& x, const View<const T>& weight, const Result<T, Pass>& result) {
  using Weight = Slice<T, Pass::kSummed>;
  SplitProduct<Sums<Weight, Slice<T, Summed::kCols, kTile>, kTf32>, T, Pass> tall(x, result.out);
  SplitProduct<Sums<Weight, Slice<T, Summed::kCols, kTile / 2>, kTf32>, T, Pass> low(x, result.out);
  tall.clocks < low.clocks ? tall.launch(x, weight, result) : low.launch(x, weight, result);
}

}  // namespace nerv::sliced
