// The weight gradient x^T @ grad, momentum, decay, update and low-precision copy, with the gradient never in memory.
//
// A block walks over tiles of the weight with three kinds of warp. Producers keep the pipeline of x and grad filled.
// Eight MMA warps compute the next tile's gradient and leave it in shared memory. Meanwhile eight more stream the last
// tile's rows through the update rule, so memory is never idle. The SMs left over take the bias.
#pragma once

#include "arch/warps.cuh"
#include "gemm/gradient_accumulator.cuh"
#include "gemm/pipeline.cuh"
#include "loops/launch.cuh"
#include "update/affine_rows.cuh"

namespace nerv::affine {

constexpr int kFewestBiasBlocks = 4;
constexpr int kBlockThreads = 2 * kMmaThreads + 128;  // setmaxnreg works on whole warpgroups

template <class T>
using OperandTile = tiled::Tile<T, tiled::Major::kMN>;

// To fit 99 KB, GPUs other than Hopper have half the stages, and hand a tile's gradient over in two bands of rows. Each
// band comes from its own half of the MMA warps. As a base, the pipeline lends its padding to the other members.
template <class T, bool kHopper>
struct Shared : tiled::Pipeline<OperandTile<T>, OperandTile<T>, kHopper ? 4 : 2> {
  static constexpr int kBands = kHopper ? 1 : 2, kBandRows = kTile / kBands;

  alignas(16) GradientRow gradient[kBandRows];
  Mbarrier computed, applied[kBands];
};
static_assert(sizeof(Shared<float, false>) <= 99 << 10);

// The counts are arguments so that they take no registers. If the float32 kernel spills at all, ptxas also gives its
// multiply-adds more than twice as many conflicts of register banks.
template <class T, bool kTensorCores>
__global__ void __launch_bounds__(kBlockThreads, 1)
    update_kernel(const __grid_constant__ Operands<T> op, const __grid_constant__ tiled::Source<T> x,
                  const __grid_constant__ tiled::Source<T> grad, int blocks, int tiles, int across, int k_tiles) {
  if constexpr (kTensorCores ? kCompiled.has_mma : kCompiled.has_wgmma) {
    using Memory = Shared<T, kCompiled.has_wgmma>;
    constexpr int kBands = Memory::kBands, kBandRows = Memory::kBandRows, kK = OperandTile<T>::kK;
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<Memory*>(memory);
    const unsigned warp = warp_index();
    if (blockIdx.x >= blocks) {
      for (int tile = blockIdx.x - blocks; tile < across && warp < 2 * kMmaWarps; tile += gridDim.x - blocks)
        update_bias(op, tile * kTile, shared.gradient);
      return;
    }
    shared.init();
    if (threadIdx.x == 2 * kMmaThreads) {
      shared.computed.init(kMmaThreads / kBands);
      for (Mbarrier& barrier : shared.applied) barrier.init(kMmaThreads);
    }
    __syncthreads();

    const auto corner = [&](int tile, int band = 0) {
      return Corner{tile / across * kTile + band * kBandRows, tile % across * kTile};
    };
    const auto each_tile = [&](auto body) {
      for (int round = 0; blockIdx.x + round * blocks < tiles; ++round) body(round, blockIdx.x + round * blocks);
    };
    if (warp < kMmaWarps) {
      grow_registers<128>();
      each_tile([&](int round, int) {
        tiled::GradientAccumulator<T, kTensorCores> accumulator{warp};
        shared.accumulate(accumulator, round * k_tiles, k_tiles);
        const int band = warp * kBands / kMmaWarps;
        shared.applied[(band + kBands - 1) % kBands].wait_idly(band ? round : round - 1);
        const auto store = [&](int row, int col, float2 pair) {
          reinterpret_cast<float2&>(shared.gradient[row - band * kBandRows][swizzled(row, col)]) = pair;
        };
        // What is not finite is dropped here, because the update warps have no registers to spare.
        bool finite = true;
        const auto kept = [&](float sum) {
          const bool good = is_finite(sum) | !op.rule.has_flag();
          finite &= good;
          return good ? sum : 0;
        };
        accumulator.each([&](int row, int col, float2 pair) { store(row, col, {kept(pair.x), kept(pair.y)}); });
        if (!finite) op.rule.template fetch<float>().set_flag();
        shared.computed.arrive();
      });
    } else if (warp < 2 * kMmaWarps) {
      Rule<float> rule = op.rule.template fetch<float>();
      rule.flag = nullptr;  // the MMA warps have dropped what is not finite
      each_tile([&](int round, int tile) {
#pragma unroll 1
        for (int band = 0; band < kBands; ++band) {
          const Corner next = band + 1 < kBands ? corner(tile, band + 1) : corner(tile + blocks);
          update_tile(op, rule, corner(tile, band), next, shared.gradient,
                      [&] { shared.computed.wait_idly(round * kBands + band); });
          shared.applied[band].arrive();
        }
      });
    } else {
      shrink_registers<32>();
      if (threadIdx.x >= 2 * kMmaThreads + tiled::kProducerThreads) return;
      each_tile([&](int round, int tile) {
        const auto [row, col] = corner(tile);
        for (int i = 0; i < k_tiles; ++i) {
          shared.load_a(round * k_tiles + i, x, row, i * kK);
          shared.load_b(round * k_tiles + i, grad, col, i * kK);
        }
      });
      cp_async_wait_all();
    }
  }
}

// False if the operands or the GPU do not suit the kernel. Strict float32 needs the registers of setmaxnreg.
template <bool kTensorCores, class T>
bool try_update(const Operands<T>& op) {
  using tiled::has_aligned_rows;
  const Gpu& gpu = current_gpu();
  const bool suits = (kTensorCores ? gpu.has_mma : gpu.has_wgmma) && op.x.rows > 0 && op.weight.rows > 0 &&
                     op.weight.cols >= 4 && has_aligned_rows(op.x) && has_aligned_rows(op.grad) &&
                     has_aligned_rows(op.weight) && has_aligned_rows(op.velocity) && has_aligned_rows(op.copy, 8);
  if (!suits) return false;
  const int across = ceil_div(op.weight.cols, kTile);
  const int64_t tiles = ceil_div(op.weight.rows, kTile) * across;
  const int blocks = ceil_div(tiles, ceil_div(tiles, std::max(gpu.sm_count - kFewestBiasBlocks, 1)));
  const int bias_blocks = op.bias ? std::clamp(gpu.sm_count - blocks, 1, across) : 0;
  loops::launch(update_kernel<T, kTensorCores>, blocks + bias_blocks, kBlockThreads,
                gpu.has_wgmma ? sizeof(Shared<T, true>) : sizeof(Shared<T, false>), op,
                OperandTile<T>::source(op.x, kTensorCores), OperandTile<T>::source(op.grad, kTensorCores), blocks,
                int(tiles), across, int(ceil_div(op.x.rows, OperandTile<T>::kK)));
  return true;
}

}  // namespace nerv::affine
