// The weight gradient x^T @ err, momentum, decay, update and low-precision copy, with the gradient never in memory.
//
// A block takes a 128 x 128 tile of the weight. It sums the gradient on tensor cores from a ring of slices of x and
// err, while the tile's velocity is fetched into L2 so that memory is busy meanwhile. The gradient then goes through
// shared memory, and each warp streams whole rows of the tile. Both operands have the summed axis outermost, which
// mma.sync can read in any type and Hopper's warpgroup instructions cannot in tf32.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdlib>

#include "product/mma.cuh"
#include "update/rule.h"

namespace nerv::affine {

constexpr int kTile = 128, kPitch = kTile + 8, kThreads = 256, kStages = 4;
constexpr int kSharedBytes = kTile * kPitch * sizeof(float);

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

// Leaves the tile's gradient in shared memory. Returns the bias's gradient for column threadIdx.x, if `with_bias`.
template <class T>
__device__ __forceinline__ float sum_gradient(const Operands<T>& op, int first_row, int first_col, bool with_bias,
                                              void* shared) {
  struct Stage {
    Slice<T> x, err;
  };
  static_assert(kStages * sizeof(Stage) == kSharedBytes);
  Stage* ring = static_cast<Stage*>(shared);
  const int slices = ceil_div(static_cast<int>(op.x.rows), Slice<T>::kRows);
  const auto start_loading = [&](int slice) {
    if (slice < slices) {
      ring[slice % kStages].x.start_loading(op.x, slice * Slice<T>::kRows, first_row);
      ring[slice % kStages].err.start_loading(op.err, slice * Slice<T>::kRows, first_col);
    }
    __pipeline_commit();
  };
  for (int slice = 0; slice < kStages - 1; ++slice) start_loading(slice);

#if __CUDA_ARCH__ >= 900
  const View<float>& ahead = threadIdx.x < kTile ? op.velocity : op.weight;
  if (const int row = first_row + threadIdx.x % kTile; row < ahead.rows && threadIdx.x < op.ahead) {
    const int bytes = min(kTile, static_cast<int>(ahead.cols) - first_col) / 4 * 16;
    if (bytes) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(ahead.row(row) + first_col), "r"(bytes));
  }
#endif

  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 128 * 64, warp_col = threadIdx.x / 32 % 4 * 32;
  float sums[4][4][4] = {}, bias_sum = 0;
  for (int slice = 0; slice < slices; ++slice) {
    __pipeline_wait_prior(kStages - 2);
    __syncthreads();
    start_loading(slice + kStages - 1);
    const Stage& stage = ring[slice % kStages];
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

  __syncthreads();
  auto* gradient = static_cast<float2(*)[kPitch / 2]>(shared);
  NERV_UNROLL
  for (int i = 0; i < 32; ++i) {
    const int m = i / 8, n = i / 2 % 4, lower = i % 2;
    gradient[warp_row + 16 * m + 8 * lower + lane / 4][warp_col / 2 + 4 * n + lane % 4] = {sums[m][n][2 * lower],
                                                                                           sums[m][n][2 * lower + 1]};
  }
  __syncthreads();
  return bias_sum;
}

// Updates kWidth columns in every eighth row of the tile, with kDepth rows in flight.
template <int kWidth, int kDepth, class T>
__device__ __forceinline__ void update_columns(const Operands<T>& op, const Rule<float>& rule, int first_row, int col,
                                               const float* gradient) {
  using Floats = Pack<float, kWidth>;
  using Words = std::conditional_t<kWidth == 4, float4, float>;  // the types that take a cache hint
  const auto load = [&](const View<float>& m, int row) {
    return nerv::bit_cast<Floats>(__ldcs(reinterpret_cast<Words*>(m.row(row) + col)));
  };
  const auto store = [&](const View<float>& m, int row, const Floats& v) {
    __stcs(reinterpret_cast<Words*>(m.row(row) + col), nerv::bit_cast<Words>(v));
  };
  const int rows = min(kTile, static_cast<int>(op.weight.rows) - first_row);
  for (int first = threadIdx.x / 32; first < rows; first += 8 * kDepth) {
    Floats weight[kDepth], velocity[kDepth];
    NERV_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      const int row = first_row + min(first + 8 * i, rows - 1);
      weight[i] = load(op.weight, row), velocity[i] = load(op.velocity, row);
    }
    NERV_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      const int row = first + 8 * i;
      if (row >= rows) break;
      const Floats grad = *reinterpret_cast<const Floats*>(gradient + row * kPitch);
      Pack<BFloat16, kWidth> copy;
      NERV_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        velocity[i].at[j] = rule.velocity(velocity[i].at[j], grad.at[j]);
        copy.at[j] = weight[i].at[j] = rule.weight(weight[i].at[j], velocity[i].at[j]);
      }
      store(op.weight, first_row + row, weight[i]), store(op.velocity, first_row + row, velocity[i]);
      if (op.copy) *reinterpret_cast<decltype(copy)*>(op.copy.row(first_row + row) + col) = copy;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) update_kernel(const __grid_constant__ Operands<T> op) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(16) float gradient[];
  const int across = ceil_div(static_cast<int>(op.weight.cols), kTile);
  const int first_row = blockIdx.x / across * kTile, first_col = blockIdx.x % across * kTile;
  const int bias_col = first_col + threadIdx.x;
  const bool with_bias = op.bias && first_row == 0 && threadIdx.x < kTile && bias_col < op.weight.cols;
  Rule<float> rule = op.rule.template fetch<float>();
  const float bias_gradient = sum_gradient(op, first_row, first_col, with_bias, gradient);
  if (!rule.active) return;

  const int offset = threadIdx.x % 32 * 4, col = first_col + offset;
  if (col + 4 <= op.weight.cols) {
    update_columns<4, 8>(op, rule, first_row, col, gradient + offset);
  } else {
    for (int j = 0; col + j < op.weight.cols; ++j)
      update_columns<1, 8>(op, rule, first_row, col + j, gradient + offset + j);
  }
  if (with_bias) {
    rule.keep = 1;
    const float velocity = op.bias_velocity(0, bias_col) = rule.velocity(op.bias_velocity(0, bias_col), bias_gradient);
    op.bias(0, bias_col) = rule.weight(op.bias(0, bias_col), velocity);
  }
#endif
}

// False if the operands or the GPU do not suit the kernel, or if a long batch makes cuBLAS's faster product the better
// deal.
template <class T>
bool try_update(const Operands<T>& op) {
  const auto aligned = [](const auto& m, int bytes) {
    return m.col_stride == 1 && (reinterpret_cast<uintptr_t>(m.data) | m.row_stride * sizeof(*m.data)) % bytes == 0;
  };
  const int64_t tiles = ceil_div(op.weight.rows, kTile) * ceil_div(op.weight.cols, kTile);
  const int64_t longest = (tiles >= 64 ? 4096 : 1024) / sizeof(T);
  const bool suits = current_gpu().architecture >= 80 && op.x.rows <= longest &&
                     op.weight.rows + op.weight.cols < INT32_MAX && aligned(op.x, 16) && aligned(op.err, 16) &&
                     aligned(op.weight, 16) && aligned(op.velocity, 16) && aligned(op.copy, 8);
  if (!suits || tiles == 0 || op.ahead < 0) return false;
  check_cuda(cudaFuncSetAttribute(update_kernel<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  update_kernel<T><<<tiles, kThreads, kSharedBytes, current_stream()>>>(op);
  return true;
}

}  // namespace nerv::affine
