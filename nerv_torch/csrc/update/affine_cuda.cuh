// The weight gradient x^T @ err, momentum, decay, update and low-precision copy, with the gradient never in memory.
//
// A block walks over 128 x 128 tiles of the weight with three kinds of warp. One keeps a ring of slices of x and err
// filled. Eight sum the next tile's gradient from it on tensor cores, and leave that in shared memory. Eight more
// stream the weight's rows through the update rule meanwhile, so memory is never idle. A few last blocks take the bias.
#pragma once

#include "update/affine_sums.cuh"

namespace nerv::affine {

constexpr int kStages = 4, kWarps = kThreads / 32, kBiasBlocks = 4,
              kBlockThreads = 2 * kThreads + 128;  // registers change hands by fours of warps

template <class T>
struct Shared {
  struct Stage {
    Slice<T> x, err;
  } ring[kStages];
  Gradient gradient;
  Arrival filled[kStages], read[kStages];
};

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 1)
    update_kernel(const __grid_constant__ Operands<T> op, const __grid_constant__ CUtensorMap x,
                  const __grid_constant__ CUtensorMap err, int blocks) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char memory[];
  Shared<T>& shared = *reinterpret_cast<Shared<T>*>(memory);
  const int warp = warp_index(), batch = op.x.rows, across = ceil_div(static_cast<int>(op.weight.cols), kTile);
  if (blockIdx.x >= blocks) {
    for (int tile = blockIdx.x - blocks; tile < across && warp < 2 * kWarps; tile += kBiasBlocks)
      update_bias(op, tile * kTile, shared.gradient);
    return;
  }
  if (threadIdx.x < kStages) shared.filled[threadIdx.x].open(1), shared.read[threadIdx.x].open(kWarps);
  __syncthreads();

  const auto each_tile = [&](auto body) {
    const int tiles = ceil_div(static_cast<int>(op.weight.rows), kTile) * across;
    for (int tile = blockIdx.x; tile < tiles; tile += blocks) body(tile / across * kTile, tile % across * kTile);
  };
  unsigned slice = 0;  // counted on from one tile into the next
  if (warp < kWarps) {
    grow_registers<128>();
    each_tile([&](int, int) {
      Sums<T> sums(warp);
      for (int first = 0; first < batch; first += Slice<T>::kRows, ++slice) {
        shared.filled[slice % kStages].wait(slice / kStages);
        sums.add(shared.ring[slice % kStages].x, shared.ring[slice % kStages].err);
        __syncwarp();
        if (threadIdx.x % 32 == 0) shared.read[slice % kStages].arrive();
      }
      Applied::wait();
      sums.store(shared.gradient);
      Summed::signal();
    });
    Applied::wait();
  } else if (warp < 2 * kWarps) {
    Applied::signal();
    const Rule<float> rule = op.rule.template fetch<float>();
    each_tile([&](int row, int col) { update_tile(op, rule, row, col, shared.gradient); });
  } else {
    shrink_registers<32>();
    if (threadIdx.x > 2 * kThreads) return;
    each_tile([&](int row, int col) {
      for (int first = 0; first < batch; first += Slice<T>::kRows, ++slice) {
        if (slice >= kStages) shared.read[slice % kStages].wait(slice / kStages - 1);
        Arrival& filled = shared.filled[slice % kStages];
        filled.expect(sizeof(shared.ring[0]));
        shared.ring[slice % kStages].x.start_loading(filled, x, first, row);
        shared.ring[slice % kStages].err.start_loading(filled, err, first, col);
      }
    });
  }
#endif
}

// False if the operands or the GPU do not suit the kernel, or if a long batch makes cuBLAS's faster product the better
// deal.
template <class T>
bool try_update(const Operands<T>& op) {
  const auto aligned = [](const auto& m, int bytes) {
    return m.col_stride == 1 && m.row_stride >= m.cols && m.row_stride < INT32_MAX &&
           (reinterpret_cast<uintptr_t>(m.data) | m.row_stride * sizeof(*m.data)) % bytes == 0;
  };
  const Gpu& gpu = current_gpu();
  const int64_t tiles = ceil_div(op.weight.rows, kTile) * ceil_div(op.weight.cols, kTile);
  const int64_t longest = (tiles >= 64 ? 4096 : 1024) / sizeof(T);
  const bool suits = gpu.architecture == 90 && gpu.shared_bytes_per_block >= sizeof(Shared<T>) && op.x.rows > 0 &&
                     op.x.rows <= longest && op.weight.cols >= 4 && op.weight.rows + op.weight.cols < INT32_MAX &&
                     aligned(op.x, 16) && aligned(op.err, 16) && aligned(op.weight, 16) && aligned(op.velocity, 16) &&
                     aligned(op.copy, 8);
  if (!suits || tiles == 0) return false;
  const int blocks = ceil_div(tiles, ceil_div(tiles, gpu.multiprocessors - kBiasBlocks));
  check_cuda(cudaFuncSetAttribute(update_kernel<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<T>)));
  update_kernel<T><<<blocks + (op.bias ? kBiasBlocks : 0), kBlockThreads, sizeof(Shared<T>), current_stream()>>>(
      op, Slice<T>::Part::describe(op.x), Slice<T>::Part::describe(op.err), blocks);
  return true;
}

}  // namespace nerv::affine
