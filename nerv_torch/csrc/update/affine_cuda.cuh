// The weight gradient x^T @ err, momentum, decay, update and low-precision copy, with the gradient never in memory.
//
// A block walks over 128 x 128 tiles of the weight with three kinds of warp. One keeps a ring of slices of x and err
// filled. Eight sum the next tile's gradient from it and leave that in shared memory. Eight more stream the weight's
// rows through the update rule meanwhile, so memory is never idle. The multiprocessors left over take the bias.
#pragma once

#include "loops/launch.cuh"
#include "product/roles.cuh"
#include "product/sums.cuh"
#include "update/affine_rows.cuh"

namespace nerv::affine {

constexpr int kStages = 4, kFewestBiasBlocks = 4;
constexpr int kBlockThreads = 2 * kThreads + 128;  // registers change hands by fours of warps

template <class T>
using Slice = sliced::Slice<T, sliced::Summed::kRows>;

template <class Sums>
struct Shared {
  sliced::Ring<Sums, kStages> ring;
  Gradient gradient;
  Arrival summed, applied;
};

template <class Sums, class T>
__global__ void __launch_bounds__(kBlockThreads, 1)
    update_kernel(const __grid_constant__ Operands<T> op, const __grid_constant__ CUtensorMap x,
                  const __grid_constant__ CUtensorMap err, int blocks) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<Sums>*>(memory);
  const unsigned warp = warp_index();
  const int slices = ceil_div(static_cast<int>(op.x.rows), Slice<T>::kDepth);
  const int across = ceil_div(static_cast<int>(op.weight.cols), kTile);
  if (blockIdx.x >= blocks) {
    for (int tile = blockIdx.x - blocks; tile < across && warp < 2 * kWarps; tile += gridDim.x - blocks)
      update_bias(op, tile * kTile, shared.gradient);
    return;
  }
  shared.ring.open();
  if (threadIdx.x == 2 * kThreads) shared.summed.open(kThreads), shared.applied.open(kThreads);
  __syncthreads();

  const auto each_tile = [&](auto body) {
    const int tiles = ceil_div(static_cast<int>(op.weight.rows), kTile) * across;
    for (int tile = blockIdx.x, round = 0; tile < tiles; tile += blocks, ++round)
      body(round, tile / across * kTile, tile % across * kTile);
  };
  if (warp < kWarps) {
    grow_registers<128>();
    each_tile([&](int round, int, int) {
      Sums sums{warp};
      shared.ring.add_to(sums, round * slices, slices);
      if (round > 0) shared.applied.wait(round - 1);
      sums.each([&](int row, int col, float2 pair) { reinterpret_cast<float2&>(shared.gradient[row][col]) = pair; });
      shared.summed.arrive();
    });
  } else if (warp < 2 * kWarps) {
    const Rule<float> rule = op.rule.template fetch<float>();
    each_tile([&](int round, int row, int col) {
      update_tile(op, rule, row, col, shared.gradient, [&] { shared.summed.wait(round); });
      shared.applied.arrive();
    });
  } else {
    shrink_registers<32>();
    if (threadIdx.x > 2 * kThreads) return;
    each_tile([&](int round, int row, int col) {
      for (int i = 0; i < slices; ++i) shared.ring.fill(round * slices + i, x, row, err, col, i * Slice<T>::kDepth);
    });
  }
#endif
}

// False if the operands or the GPU do not suit the kernel.
template <bool kTf32, class T>
bool try_update(const Operands<T>& op) {
  using Sums = sliced::Sums<Slice<T>, Slice<T>, kTf32>;
  constexpr auto kernel = update_kernel<Sums, T>;
  const Gpu& gpu = current_gpu();
  const int64_t tiles = ceil_div(op.weight.rows, kTile) * ceil_div(op.weight.cols, kTile);
  const bool suits = gpu.architecture == 90 && op.x.rows > 0 && op.weight.cols >= 4 && suits_boxes(op.x) &&
                     suits_boxes(op.err) && suits_boxes(op.weight) && suits_boxes(op.velocity) &&
                     suits_boxes(op.copy, 8);
  if (!suits || tiles == 0) return false;
  const int blocks = ceil_div(tiles, ceil_div(tiles, gpu.multiprocessors - kFewestBiasBlocks));
  const int bias_blocks =
      op.bias ? std::min<int64_t>(ceil_div(op.weight.cols, kTile), gpu.multiprocessors - blocks) : 0;
  loops::launch(kernel, blocks + bias_blocks, kBlockThreads, sizeof(Shared<Sums>), op,
                Slice<T>::Part::describe(op.x, kTf32), Slice<T>::Part::describe(op.err, kTf32), blocks);
  return true;
}

}  // namespace nerv::affine
