// A layer's GEMM where the result is small for the GPU, with the activation or its gradient as the epilogue. Hopper.
//
// Such a GEMM has too few large tiles to fill the GPU, and small ones are bound by L2. So it is split along K over the
// blocks of a cluster. Each block then runs the epilogue for a share of the tile's rows, and the others send it their
// partial results for those rows. The weight is operand A, which may have either layout in tf32.
#pragma once

#include <array>

#include "arch/cluster.cuh"
#include "arch/warps.cuh"
#include "gemm/accumulator.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/pipeline.cuh"
#include "loops/launch.cuh"

namespace nerv::tiled {

constexpr int kMostSplits = 8, kPrefetchedKTiles = 8;

// A tile of the result is kRows of the batch by kTile of the layer's units.
template <class T, class Pass, int kRowsOf, bool kTensorCoresOf>
struct SplitKConfig {
  using Weight = Tile<T, Pass::kWeightMajor>;
  using Input = Tile<T, Major::kK, kRowsOf>;
  static constexpr bool kTensorCores = kTensorCoresOf;
  static constexpr int kRows = kRowsOf, kStages = kRows == kTile || !kTensorCores ? 5 : 8;
  // The epilogue is a chain of latencies, which more warps shorten. Multiply-adds need the registers more.
  static constexpr int kWarps = kTensorCores ? 16 : 12;

  struct Shared {
    union {
      Pipeline<Weight, Input, kStages> pipeline;
      TileRow tile[kRows];
    };
    TileRow inbox[kRows * 15 / 16];  // this block's rows from each of the others; seven blocks need the most
    Mbarrier received;
  };
};

// What one block of a cluster gets when each in turn takes `most` of `total`.
struct Share {
  int first, count;

  __device__ Share(int total, int most, int block) : first(block * most), count(clamp(total - first, 0, most)) {}
};

// The grid is splits, which are a cluster, by tiles down, by tiles across.
template <class Config, class T, class Pass>
__global__ void __launch_bounds__(kWarp* Config::kWarps, 1)
    split_k_kernel(const __grid_constant__ Source<T> weight, const __grid_constant__ Source<T> x, int k_tiles,
                   int k_tiles_each, const __grid_constant__ Result<T, Pass> result) {
  if constexpr (kCompiled.has_wgmma) {
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<typename Config::Shared*>(memory);
    using Weight = typename Config::Weight;
    constexpr int kRows = Config::kRows, kProducer = kMmaThreads, kHelper = kMmaThreads + kWarp;
    const int splits = gridDim.x, row = blockIdx.y * kRows, col = blockIdx.z * kTile;
    const Share of_k(k_tiles, k_tiles_each, blockIdx.x);
    if (threadIdx.x == kProducer) prefetch_tensor_map(weight.map), prefetch_tensor_map(x.map);
    shared.pipeline.init();
    __syncthreads();
    if (threadIdx.x == kHelper) {  // while the kernel before this one ends; the tiles above and below share the work
      for (int i = blockIdx.y; i < min(of_k.count, kPrefetchedKTiles); i += gridDim.y)
        Weight::prefetch(weight, col, (of_k.first + i) * Weight::kK);
    }
    wait_for_prior_grid();
    if (threadIdx.x == kProducer) {
      for (int i = 0, k = of_k.first * Weight::kK; i < of_k.count; ++i, k += Weight::kK)
        shared.pipeline.load_a(i, weight, col, k), shared.pipeline.load_b(i, x, row, k);
    }

    const int rows = min(kRows, static_cast<int>(result.out.rows) - row), rows_each = ceil_div(rows, splits);
    const Share own(rows, rows_each, blockIdx.x);
    if (threadIdx.x == kHelper) {
      shared.received.init(1);
      shared.received.arrive_expecting((splits - 1) * own.count * sizeof(TileRow));
      fence_mbarrier_init();
    }
    cluster_arrive();
    const unsigned warp = warp_index();
    Epilogue<T, Pass, Config::kWarps> epilogue(result, row + own.first, col, own.count);
    Accumulator<Weight, typename Config::Input, Config::kTensorCores> accumulator{warp};
    if (warp < kMmaWarps) shared.pipeline.accumulate(accumulator, 0, of_k.count);
    __syncthreads();
    if (warp < kMmaWarps)
      accumulator.each(
          [&](int col, int row, float2 pair) { shared.tile[row][col] = pair.x, shared.tile[row + 1][col] = pair.y; });
    fence_proxy_async();
    cluster_wait();
    __syncthreads();

    if (const int ahead = warp + 1; ahead < splits && threadIdx.x % kWarp == 0) {
      const int block = blockIdx.x + ahead - (blockIdx.x + ahead < splits ? 0 : splits);
      if (const Share theirs(rows, rows_each, block); theirs.count)
        send_to_block(block, shared.tile + theirs.first, theirs.count * sizeof(TileRow),
                      shared.inbox + warp * rows_each, shared.received);
    }
    shared.received.wait_for_cluster(0);
    cluster_arrive();
    epilogue.run(result.activation, shared.tile + own.first, shared.inbox, rows_each, splits);
    cluster_wait();  // until the others have what this block sent
  }
}

// The kernel for one height of tile, with the split that should be fastest.
template <class T, class Pass, int kRows, bool kTensorCores>
class SplitKGemm {
  using Config = SplitKConfig<T, Pass, kRows, kTensorCores>;

 public:
  SplitKGemm(const View<const T>& x, const View<T>& out)
      : k_tiles_(ceil_div(x.cols, Config::Weight::kK)),
        down_(ceil_div(out.rows, kRows)),
        across_(ceil_div(out.cols, kTile)) {
    static const auto resident = resident_clusters();
    const int rows = std::min<int64_t>(kRows, out.rows);
    for (int splits = 1; splits <= kMostSplits; ++splits) {
      const int each = ceil_div(k_tiles_, splits), kept = ceil_div(rows, splits);
      if (!resident[splits] || (splits - 1) * each >= k_tiles_) continue;
      const int64_t wave = kStartClocks + each * kKTileClocks + (rows - kept) * kSendClocks + kept * kEpilogueClocks;
      const int64_t total = wave * ceil_div(int64_t{down_} * across_, resident[splits]);
      if (total < clocks) clocks = total, splits_ = splits;
    }
  }

  void launch(const View<const T>& x, const View<const T>& weight, const Result<T, Pass>& result) {
    grid(splits_).programmatic_dependent().run(kKernel, Config::Weight::source(weight, kTensorCores),
                                               Config::Input::source(x, kTensorCores), k_tiles_,
                                               ceil_div(k_tiles_, splits_), result);
  }

  int64_t clocks = INT64_MAX;

 private:
  static constexpr auto kKernel = split_k_kernel<Config, T, Pass>;
  // Measured on an H200: for a block, for a row that it sends or runs the epilogue on, and for a K tile.
  static constexpr int kStartClocks = 3500, kSendClocks = 40, kEpilogueClocks = 25;
  static constexpr int kKTileClocks = sizeof(T) == 2 ? 280 + 3 * kRows
                                      : kTensorCores ? 440 + 2 * kRows
                                                     : 600 + 37 * kRows;

  loops::Launch grid(int splits) const {
    return loops::Launch(dim3(splits, down_, across_), kWarp * Config::kWarps, sizeof(typename Config::Shared))
        .in_clusters(splits);
  }

  // By their size. A cluster lies within one GPC, so most sizes leave some SMs idle.
  std::array<int, kMostSplits + 1> resident_clusters() const {
    std::array<int, kMostSplits + 1> counts{};
    for (int splits = 1; splits <= kMostSplits; ++splits) counts[splits] = grid(splits).resident_clusters(kKernel);
    return counts;
  }

  int k_tiles_, down_, across_, splits_ = 1;
};

// x @ weight, or x @ weight^T if the pass has a K-major weight.
template <bool kTensorCores, class T, class Pass>
void split_k_gemm(const View<const T>& x, const View<const T>& weight, const Result<T, Pass>& result) {
  SplitKGemm<T, Pass, kTile, kTensorCores> tall(x, result.out);
  SplitKGemm<T, Pass, kTile / 2, kTensorCores> low(x, result.out);
  tall.clocks < low.clocks ? tall.launch(x, weight, result) : low.launch(x, weight, result);
}

}  // namespace nerv::tiled
