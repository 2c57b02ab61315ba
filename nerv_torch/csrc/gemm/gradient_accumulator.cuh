// The accumulator for a weight's gradient x^T @ grad, in which neither operand is K-major.
#pragma once

#include "gemm/accumulator.cuh"
#include "loops/lanes.h"

namespace nerv::tiled {

// In tf32, wgmma needs a K-major B, and mma.sync is half as fast. So the MMA warps transpose each tile of B in place.
struct TransposingAccumulator : WgmmaAccumulator<Tile<float, Major::kMN>, Tile<float, Major::kK>> {
  using Loaded = Tile<float, Major::kMN>;
  using Transposed = Tile<float, Major::kK>;

  // In both layouts, each 32 columns are the same 4 KB. A thread moves a block of 4 x 4. The blocks of eight adjacent
  // lanes are each other's mirror images, so no other warp's data is overwritten, and they lie in different banks.
  __device__ __forceinline__ void add(const Loaded& a, Loaded& b) {
    const unsigned across = threadIdx.x % 8, down = across ^ threadIdx.x / 8 % 8;
    const unsigned n = threadIdx.x / 64 * 32 + across * 4, k = down * 4;
    using Four = Pack<float, 4>;
    Four rows[4];
    each_lane<4>([&](int i) { rows[i] = reinterpret_cast<const Four&>(b.bytes[Loaded::offset(n, k + i)]); });
    __syncwarp();
    each_lane<4>([&](int j) {
      reinterpret_cast<Four&>(b.bytes[Transposed::offset(n + j, k)]) = {rows[0].at[j], rows[1].at[j], rows[2].at[j],
                                                                        rows[3].at[j]};
    });
    fence_proxy_async();
    asm volatile("bar.sync 1, %0;" ::"n"(kMmaThreads) : "memory");
    WgmmaAccumulator::add(a, reinterpret_cast<const Transposed&>(b));
  }
};

template <class T, bool kTensorCores = true>
using GradientAccumulator =
    std::conditional_t<kCompiled.has_wgmma && kTensorCores && sizeof(T) == 4, TransposingAccumulator,
                       Accumulator<Tile<T, Major::kMN>, Tile<T, Major::kMN>, kTensorCores>>;

}  // namespace nerv::tiled
