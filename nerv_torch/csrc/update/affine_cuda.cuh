// The weight gradient x^T @ err, momentum, decay, update and low-precision copy, with the gradient never in memory.
//
// A block walks over 128 x 128 tiles of the weight with two kinds of warp. Eight sum the next tile's gradient on tensor
// cores, from a ring of slices of x and err, and leave it in shared memory. Eight more stream the weight's rows through
// the update rule meanwhile, so memory is never idle. Both operands have the summed axis outermost, which mma.sync can
// read in any type and Hopper's warpgroup instructions cannot in tf32.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdlib>

#include "product/mma.cuh"
#include "product/roles.cuh"
#include "update/rule.h"

namespace nerv::affine {

constexpr int kTile = 128, kPitch = kTile + 8, kStages = 5;
constexpr int kThreads = 256;  // of each kind

using Summed = Barrier<1, 2 * kThreads>;
using Applied = Barrier<2, 2 * kThreads>;
using SliceReady = Barrier<3, kThreads>;

template <class T>
struct Operands {
  View<const T> x, err;
  View<float> weight, velocity;
  View<BFloat16> copy;
  View<float> bias, bias_velocity;
  StoredRule rule;
  int ahead;
};

// Some rows of the batch, for one tile's columns of x or err.
template <class T>
struct Slice {
  static constexpr int kRows = 64 / sizeof(T), kVector = 16 / sizeof(T);
  T at[kRows][kPitch];

  // What lies outside the matrix arrives as zeros.
  __device__ __forceinline__ void start_loading(const View<const T>& from, int first_row, int first_col) {
    constexpr int kAcross = kTile / kVector;
    const int col = threadIdx.x % kAcross * kVector, room = clamp<int>(from.cols - first_col - col, 0, kVector);
    NERV_UNROLL
    for (int pass = 0; pass < kRows * kAcross / kThreads; ++pass) {
      const int row = pass * (kThreads / kAcross) + threadIdx.x / kAcross;
      const int bytes = first_row + row < from.rows ? room * sizeof(T) : 0;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(&at[row][col])),
                   "l"(bytes ? from.row(first_row + row) + first_col + col : from.data), "r"(bytes));
    }
  }

  // Columns [col, col + 16) of half the rows, transposed: the `a` of one mma, or the `b` of two as (x, z) and (y, w).
  __device__ __forceinline__ uint4 fragment(int half, int col) const {
    const int lane = threadIdx.x % 32, row = half * kRows / 2;
    if constexpr (sizeof(T) == 4) {
      const float* first = &at[row + lane % 4][col + lane / 4];
      return {round_to_tf32(first[0]), round_to_tf32(first[8]), round_to_tf32(first[4 * kPitch]),
              round_to_tf32(first[4 * kPitch + 8])};
    } else {
      uint4 words;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "r"(shared_address(&at[row + lane / 16 * 8 + lane % 8][col + (lane & 8)]))
                   : "memory");
      return words;
    }
  }

  static __device__ __forceinline__ uint32_t shared_address(const T* pointer) {
    return __cvta_generic_to_shared(pointer);
  }
};

template <class T>
struct Shared {
  float gradient[kTile][kPitch];
  struct Stage {
    Slice<T> x, err;
  } ring[kStages];
};

// Calls `body(first_row, first_col)` for this block's tiles.
template <class Body>
__device__ __forceinline__ void each_tile(const View<float>& weight, Body body) {
  const int across = ceil_div(static_cast<int>(weight.cols), kTile),
            tiles = ceil_div(static_cast<int>(weight.rows), kTile) * across;
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) body(tile / across * kTile, tile % across * kTile);
}

// The first row of tiles also sums the columns of err, and updates the bias.
template <class T>
__device__ __forceinline__ void sum_tile(const Operands<T>& op, int first_row, int first_col, Shared<T>& shared) {
  const int slices = ceil_div(static_cast<int>(op.x.rows), Slice<T>::kRows);
  const auto start_loading = [&](int slice) {
    if (slice < slices) {
      shared.ring[slice % kStages].x.start_loading(op.x, slice * Slice<T>::kRows, first_row);
      shared.ring[slice % kStages].err.start_loading(op.err, slice * Slice<T>::kRows, first_col);
    }
    __pipeline_commit();
  };
  for (int slice = 0; slice < kStages - 1; ++slice) start_loading(slice);

  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 128 * 64, warp_col = threadIdx.x / 32 % 4 * 32;
  const int bias_col = first_col + threadIdx.x;
  const bool with_bias = op.bias && first_row == 0 && threadIdx.x < kTile && bias_col < op.weight.cols;
  float sums[4][4][4] = {}, bias_sum = 0;
  for (int slice = 0; slice < slices; ++slice) {
    __pipeline_wait_prior(kStages - 2);
    SliceReady::wait();
    start_loading(slice + kStages - 1);
    const auto& stage = shared.ring[slice % kStages];
    NERV_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint4 b[] = {stage.err.fragment(half, warp_col), stage.err.fragment(half, warp_col + 16)};
      NERV_UNROLL
      for (int m = 0; m < 4; ++m) {
        const uint4 a = stage.x.fragment(half, warp_row + 16 * m);
        NERV_UNROLL
        for (int n = 0; n < 4; ++n)
          mma<T>(sums[m][n], a, n % 2 ? b[n / 2].y : b[n / 2].x, n % 2 ? b[n / 2].w : b[n / 2].z);
      }
    }
    if (with_bias) {
      NERV_UNROLL
      for (int row = 0; row < Slice<T>::kRows; ++row) bias_sum += static_cast<float>(stage.err.at[row][threadIdx.x]);
    }
  }

  Applied::wait();  // which also frees the ring for the next tile
  NERV_UNROLL
  for (int i = 0; i < 32; ++i) {
    const int m = i / 8, n = i / 2 % 4, lower = i % 2;
    float* to = &shared.gradient[warp_row + 16 * m + 8 * lower + lane / 4][warp_col + 8 * n + lane % 4 * 2];
    *reinterpret_cast<float2*>(to) = {sums[m][n][2 * lower], sums[m][n][2 * lower + 1]};
  }
  Summed::signal();

  if (Rule<float> rule; with_bias && (rule = op.rule.template fetch<float>()).active) {
    rule.keep = 1;
    const float velocity = op.bias_velocity(0, bias_col) = rule.velocity(op.bias_velocity(0, bias_col), bias_sum);
    op.bias(0, bias_col) = rule.weight(op.bias(0, bias_col), velocity);
  }
}

// With 32-bit factors this is one multiply-add, so the compiler has no reason to keep addresses in registers.
template <class As, class T>
__device__ __forceinline__ As* at(const View<T>& m, int row, int col) {
  return reinterpret_cast<As*>(m.data + (int64_t{row} * static_cast<int>(m.row_stride) + col));
}

// kWidth columns in kCount rows that are 8 apart, on their way through the rule. Rows past the weight's last are
// skipped.
template <int kWidth, int kCount>
struct Rows {
  using Floats = Pack<float, kWidth>;
  using Words = std::conditional_t<kWidth == 4, float4, float>;  // the types that take a cache hint
  Floats weight[kCount], velocity[kCount];

  template <class T>
  __device__ __forceinline__ void load(const Operands<T>& op, int first, int col) {
    NERV_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int row = min(first + 8 * i, static_cast<int>(op.weight.rows) - 1);
      weight[i] = nerv::bit_cast<Floats>(__ldcs(at<Words>(op.weight, row, col)));
      velocity[i] = nerv::bit_cast<Floats>(__ldcs(at<Words>(op.velocity, row, col)));
    }
  }

  template <class T>
  __device__ __forceinline__ void update(const Operands<T>& op, const Rule<float>& rule, int first, int col,
                                         const Shared<T>& shared) {
    asm volatile("" : "+r"(first));  // working the addresses out again is cheaper than keeping those of the loads
    NERV_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int row = first + 8 * i;
      if (row >= static_cast<int>(op.weight.rows)) break;
      const Floats gradient = reinterpret_cast<const Floats&>(shared.gradient[first % kTile + 8 * i][col % kTile]);
      Pack<BFloat16, kWidth> copy;
      NERV_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        velocity[i].at[j] = rule.velocity(velocity[i].at[j], gradient.at[j]);
        copy.at[j] = weight[i].at[j] = rule.weight(weight[i].at[j], velocity[i].at[j]);
      }
      __stcs(at<Words>(op.weight, row, col), nerv::bit_cast<Words>(weight[i]));
      __stcs(at<Words>(op.velocity, row, col), nerv::bit_cast<Words>(velocity[i]));
      if (op.copy) *at<decltype(copy)>(op.copy, row, col) = copy;
    }
  }
};

// A warp takes every eighth row of the tile, in four turns, two of them in flight at a time. The first two start
// before the gradient is ready.
template <class T>
__device__ __forceinline__ void update_tile(const Operands<T>& op, const Rule<float>& rule, int first_row,
                                            int first_col, const Shared<T>& shared) {
  const int row = first_row + threadIdx.x / 32 % 8, col = first_col + threadIdx.x % 32 * 4;
  const bool whole = col + 4 <= op.weight.cols;
  Rows<4, 4> even, odd;
  even.load(op, row, whole ? col : 0), odd.load(op, row + 32, whole ? col : 0);
  if (op.ahead && whole && threadIdx.x % op.ahead == 0) {
#pragma unroll 1
    for (int r = row + 64; r < min(first_row + 128, (int)op.weight.rows); r += 8) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(op.weight.row(r) + col));
      asm volatile("prefetch.global.L2 [%0];" ::"l"(op.velocity.row(r) + col));
    }
  }
  Summed::wait();
  if (rule.active && whole) {
    even.update(op, rule, row, col, shared), even.load(op, row + 64, col);
    odd.update(op, rule, row + 32, col, shared), odd.load(op, row + 96, col);
    even.update(op, rule, row + 64, col, shared), odd.update(op, rule, row + 96, col, shared);
  }
  __syncwarp();
  if (rule.active && !whole) {
    for (int i = 0; col + i / 4 < op.weight.cols; ++i) {
      Rows<1, 4> edge;
      edge.load(op, row + i % 4 * 32, col + i / 4);
      edge.update(op, rule, row + i % 4 * 32, col + i / 4, shared);
    }
  }
  __syncwarp();
  Applied::signal();
}

template <class T>
__global__ void __launch_bounds__(2 * kThreads, 1) update_kernel(const __grid_constant__ Operands<T> op) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(16) char memory[];
  Shared<T>& shared = *reinterpret_cast<Shared<T>*>(memory);
  if (warp_index() < kThreads / 32) {
    each_tile(op.weight, [&](int row, int col) { sum_tile(op, row, col, shared); });
    Applied::wait();
  } else {
    Applied::signal();
    const Rule<float> rule = op.rule.template fetch<float>();
    each_tile(op.weight, [&](int row, int col) { update_tile(op, rule, row, col, shared); });
  }
#endif
}

// False if the operands or the GPU do not suit the kernel, or if a long batch makes cuBLAS's faster product the better
// deal.
template <class T>
bool try_update(const Operands<T>& op, double share) {
  const auto aligned = [](const auto& m, int bytes) {
    return m.col_stride == 1 && m.row_stride < INT32_MAX &&
           (reinterpret_cast<uintptr_t>(m.data) | m.row_stride * sizeof(*m.data)) % bytes == 0;
  };
  const Gpu& gpu = current_gpu();
  const int64_t tiles = ceil_div(op.weight.rows, kTile) * ceil_div(op.weight.cols, kTile);
  const int64_t longest = (tiles >= 64 ? 4096 : 1024) / sizeof(T);
  const bool suits = gpu.architecture >= 80 && gpu.shared_bytes_per_block >= sizeof(Shared<T>) &&
                     op.x.rows <= longest && op.weight.cols >= 4 && op.weight.rows + op.weight.cols < INT32_MAX &&
                     aligned(op.x, 16) && aligned(op.err, 16) && aligned(op.weight, 16) && aligned(op.velocity, 16) &&
                     aligned(op.copy, 8);
  if (!suits || tiles == 0 || op.ahead < 0) return false;
  if (getenv("SHARE") && share < 1) share = atof(getenv("SHARE"));
  const int64_t rounds = ceil_div(tiles, std::max(1, static_cast<int>(share * gpu.multiprocessors)));
  check_cuda(cudaFuncSetAttribute(update_kernel<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<T>)));
  update_kernel<T><<<ceil_div(tiles, rounds), 2 * kThreads, sizeof(Shared<T>), current_stream()>>>(op);
  return true;
}

}  // namespace nerv::affine
