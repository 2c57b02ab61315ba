// The weight gradient x^T @ grad, momentum, decay, update and low-precision copy, with the gradient never in memory.
//
// A block walks over tiles of the weight with three kinds of warp. Producers keep the pipeline of x and grad filled.
// Eight MMA warps compute the next tile's gradient and leave it in shared memory. Meanwhile eight more stream the last
// tile's rows through the update rule, so memory is never idle. The SMs left over take the bias.
#pragma once

#include "arch/warps.cuh"
#include "gemm/accumulator.cuh"
#include "gemm/pipeline.cuh"
#include "loops/launch.cuh"
#include "update/affine_rows.cuh"

namespace nerv::affine {

constexpr int kFewestBiasBlocks = 4;
constexpr int kBlockThreads = 2 * kMmaThreads + 128;  // setmaxnreg works on whole warpgroups

// Hopper has the shared memory and, through setmaxnreg, the registers for tiles of 128 x 128. Other GPUs take 64 x 128,
// which fits 99 KB.
template <class T, bool kHopper>
struct Shared {
  static constexpr int kRows = kHopper ? kTile : kTile / 2;
  using X = tiled::Tile<T, tiled::Major::kMN, kRows>;
  using Grad = tiled::Tile<T, tiled::Major::kMN>;

  tiled::Pipeline<X, Grad, kHopper ? 4 : 2> pipeline;
  GradientRow gradient[kRows];
  Mbarrier computed, applied;
};

template <class T, bool kTensorCores>
__global__ void __launch_bounds__(kBlockThreads, 1)
    update_kernel(const __grid_constant__ Operands<T> op, const __grid_constant__ tiled::Source<T> x,
                  const __grid_constant__ tiled::Source<T> grad, int blocks) {
  if constexpr (kTensorCores ? kCompiled.has_mma : kCompiled.has_wgmma) {
    using Memory = Shared<T, kCompiled.has_wgmma>;
    constexpr int kRows = Memory::kRows, kK = Memory::X::kK;
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<Memory*>(memory);
    const unsigned warp = warp_index();
    const int k_tiles = ceil_div(static_cast<int>(op.x.rows), kK);
    const int across = ceil_div(static_cast<int>(op.weight.cols), kTile);
    if (blockIdx.x >= blocks) {
      for (int tile = blockIdx.x - blocks; tile < across && warp < 2 * kMmaWarps; tile += gridDim.x - blocks)
        update_bias(op, tile * kTile, shared.gradient);
      return;
    }
    shared.pipeline.init();
    if (threadIdx.x == 2 * kMmaThreads) shared.computed.init(kMmaThreads), shared.applied.init(kMmaThreads);
    __syncthreads();

    const auto corner = [&](int tile) { return Corner{tile / across * kRows, tile % across * kTile}; };
    const auto each_tile = [&](auto body) {
      const int tiles = ceil_div(static_cast<int>(op.weight.rows), kRows) * across;
      for (int tile = blockIdx.x, round = 0; tile < tiles; tile += blocks, ++round) body(round, tile);
    };
    if (warp < kMmaWarps) {
      grow_registers<128>();
      each_tile([&](int round, int) {
        tiled::Accumulator<typename Memory::X, typename Memory::Grad, kTensorCores> accumulator{warp};
        shared.pipeline.accumulate(accumulator, round * k_tiles, k_tiles);
        if (round > 0) shared.applied.wait(round - 1);
        accumulator.each(
            [&](int row, int col, float2 pair) { reinterpret_cast<float2&>(shared.gradient[row][col]) = pair; });
        shared.computed.arrive();
      });
    } else if (warp < 2 * kMmaWarps) {
      const Rule<float> rule = op.rule.template fetch<float>();
      each_tile([&](int round, int tile) {
        update_tile(op, rule, corner(tile), corner(tile + blocks), shared.gradient,
                    [&] { shared.computed.wait(round); });
        shared.applied.arrive();
      });
    } else {
      shrink_registers<32>();
      if (threadIdx.x >= 2 * kMmaThreads + tiled::kProducerThreads) return;
      each_tile([&](int round, int tile) {
        const auto [row, col] = corner(tile);
        for (int i = 0; i < k_tiles; ++i) {
          shared.pipeline.load_a(round * k_tiles + i, x, row, i * kK);
          shared.pipeline.load_b(round * k_tiles + i, grad, col, i * kK);
        }
      });
      cp_async_wait_all();
    }
  }
}

template <class Memory, bool kTensorCores, class T>
void launch_update(const Operands<T>& op) {
  const int sms = current_gpu().sm_count, across = ceil_div(op.weight.cols, kTile);
  const int64_t tiles = ceil_div(op.weight.rows, Memory::kRows) * across;
  const int blocks = ceil_div(tiles, ceil_div(tiles, std::max(sms - kFewestBiasBlocks, 1)));
  const int bias_blocks = op.bias ? std::clamp(sms - blocks, 1, across) : 0;
  loops::launch(update_kernel<T, kTensorCores>, blocks + bias_blocks, kBlockThreads, sizeof(Memory), op,
                Memory::X::source(op.x, kTensorCores), Memory::Grad::source(op.grad, kTensorCores), blocks);
}

// False if the operands or the GPU do not suit the kernel. Strict float32 gains only on Hopper's larger tiles.
template <bool kTensorCores, class T>
bool try_update(const Operands<T>& op) {
  using tiled::has_aligned_rows;
  const Gpu& gpu = current_gpu();
  const bool suits = (kTensorCores ? gpu.has_mma : gpu.has_wgmma) && op.x.rows > 0 && op.weight.rows > 0 &&
                     op.weight.cols >= 4 && has_aligned_rows(op.x) && has_aligned_rows(op.grad) &&
                     has_aligned_rows(op.weight) && has_aligned_rows(op.velocity) && has_aligned_rows(op.copy, 8);
  if (!suits) return false;
  gpu.has_wgmma ? launch_update<Shared<T, true>, kTensorCores>(op) : launch_update<Shared<T, false>, kTensorCores>(op);
  return true;
}

}  // namespace nerv::affine
