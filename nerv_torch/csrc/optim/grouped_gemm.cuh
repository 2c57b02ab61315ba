// The weight gradients x^T @ grad of several small layers in one launch: a grouped split-K GEMM, from Ampere on.
//
// One such gradient has few tiles and a long K, so a library GEMM leaves most SMs idle or splits K very finely.
// Together they fill the GPU with a few splits each.
#pragma once

#include "arch/warps.cuh"
#include "gemm/gradient_accumulator.cuh"
#include "gemm/pipeline.cuh"
#include "loops/jobs.h"

namespace nerv::tiled {

template <class T>
struct GradientGemm {
  using Operand = Tile<T, Major::kMN>;
  template <bool kHopper>
  using Stages = Pipeline<Operand, Operand, kHopper ? 5 : 3>;  // three fit 99 KB

  Source<T> x, grad;
  View<float> out;  // the result of the first split; each further one lies `split_stride` on
  int64_t split_stride;
  int k_tiles_each;

  NERV_HD int k_tiles() const { return ceil_div(static_cast<int>(x.view.rows), Operand::kK); }
  NERV_HD int across() const { return ceil_div(static_cast<int>(out.cols), kTile); }
  NERV_HD int per_split() const { return ceil_div(static_cast<int>(out.rows), kTile) * across(); }
  int splits() const { return ceil_div(k_tiles(), k_tiles_each); }
  int64_t tiles() const { return int64_t{per_split()} * splits(); }
};

constexpr int kGroupedThreads = kMmaThreads + 128;

template <class T>
__global__ void __launch_bounds__(kGroupedThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ loops::JobTable<GradientGemm<T>> table) {
  if constexpr (kCompiled.has_mma) {
    using Operand = typename GradientGemm<T>::Operand;
    extern __shared__ __align__(1024) char memory[];
    auto& pipeline = *reinterpret_cast<typename GradientGemm<T>::template Stages<kCompiled.has_wgmma>*>(memory);
    int tile;
    const GradientGemm<T>& job = table.find(tile);
    const int split = tile / job.per_split(), first = split * job.k_tiles_each;
    const int count = min(job.k_tiles_each, job.k_tiles() - first);
    const int row = tile % job.per_split() / job.across() * kTile, col = tile % job.across() * kTile;
    pipeline.init();
    __syncthreads();
    wait_for_prior_grid();

    if (const unsigned warp = warp_index(); warp < kMmaWarps) {
      GradientAccumulator<T> accumulator{warp};
      pipeline.accumulate(accumulator, 0, count);
      View<float> out = job.out;
      out.data += split * job.split_stride;
      const int rows = out.rows - row, cols = out.cols - col;
      accumulator.each([&](int r, int c, float2 pair) {
        if (r < rows && c + 1 < cols) *at<float2>(out, row + r, col + c) = pair;
        if (r < rows && c + 1 == cols) *at<float>(out, row + r, col + c) = pair.x;
      });
    } else if (threadIdx.x < kMmaThreads + kProducerThreads) {
      for (int i = 0, k = first * Operand::kK; i < count; ++i, k += Operand::kK)
        pipeline.load_a(i, job.x, row, k), pipeline.load_b(i, job.grad, col, k);
      cp_async_wait_all();
    }
  }
}

// Sets the `k_tiles_each` of the jobs of one launch, so that its waves of blocks should end soonest.
template <class T>
void choose_splits(GradientGemm<T>* first, GradientGemm<T>* last) {
  constexpr int kMostSplits = 64, kBlockCost = 12;  // a block's start and stores, counted in K tiles
  constexpr int kSummedPerKTile = 20;               // the results of this many blocks are added up in the time of one
  int longest = 1, best = 1;
  for (auto* job = first; job < last; ++job) longest = std::max(longest, job->k_tiles());
  int64_t least = INT64_MAX;
  for (int splits = 1; splits <= kMostSplits; ++splits) {
    const int each = ceil_div(longest, splits);
    int64_t blocks = 0;
    for (auto* job = first; job < last; ++job) job->k_tiles_each = each, blocks += job->tiles();
    const int64_t cost =
        ceil_div(blocks, current_gpu().sm_count) * (each + kBlockCost) + (splits > 1 ? blocks / kSummedPerKTile : 0);
    if (cost < least) least = cost, best = each;
  }
  for (auto* job = first; job < last; ++job) job->k_tiles_each = best;
}

template <class T>
void choose_splits(std::vector<GradientGemm<T>>& jobs) {
  constexpr size_t kInALaunch = loops::JobTable<GradientGemm<T>>::kMostJobs;
  for (size_t i = 0; i < jobs.size(); i += kInALaunch)
    choose_splits(&jobs[i], jobs.data() + std::min(i + kInALaunch, jobs.size()));
}

template <class T>
void grouped_gemm(const std::vector<GradientGemm<T>>& jobs) {
  using Job = GradientGemm<T>;
  const size_t shared_bytes = current_gpu().has_wgmma ? sizeof(typename Job::template Stages<true>)
                                                      : sizeof(typename Job::template Stages<false>);
  loops::JobTable<Job>::each(jobs, [&](const auto& table, int64_t blocks) {
    loops::Launch(loops::grid_of(blocks), kGroupedThreads, shared_bytes)
        .programmatic_dependent()
        .run(grouped_gemm_kernel<T>, table);
  });
}

}  // namespace nerv::tiled
