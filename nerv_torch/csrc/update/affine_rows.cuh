// The one-pass affine update's memory side: the rule applied to a tile of the weight, and to the bias.
#pragma once

#include "gemm/tile.cuh"
#include "update/rule.h"

namespace nerv::affine {

using tiled::at, tiled::kMmaThreads, tiled::kMmaWarps, tiled::kTile;  // as many threads apply a gradient as compute it
using GradientRow = float[kTile + 8];

// Where a tile's gradient keeps an element. Rows 16 apart, which adjacent lanes of mma.sync write in tf32, are in
// different banks. Hopper has no need of that.
__device__ constexpr int swizzled(int row, int col) { return kCompiled.has_wgmma ? col : col ^ (row & 16); }

struct Corner {
  int row, col;
};

template <class T>
struct Operands {
  View<const T> x, grad;
  View<float> weight, velocity;
  View<BFloat16> copy;
  View<float> bias, bias_velocity;
  StoredRule rule;
};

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
      weight[i] = nerv::bit_cast<Floats>(__ldcg(at<Words>(op.weight, row, col)));
      velocity[i] = nerv::bit_cast<Floats>(__ldcg(at<Words>(op.velocity, row, col)));
    }
  }

  template <class T, int kRows>
  __device__ __forceinline__ void update(const Operands<T>& op, const Rule<float>& rule, int first, int col,
                                         const GradientRow (&tile)[kRows]) {
    asm volatile("" : "+r"(first));  // working the addresses out again is cheaper than keeping those of the loads
    NERV_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int row = first + 8 * i;
      if (row >= static_cast<int>(op.weight.rows)) break;
      const float& start = tile[first % kRows + 8 * i][swizzled(8 * i, col % kTile)];  // first % 32 is below 8
      const Floats gradient = reinterpret_cast<const Floats&>(start);
      Pack<BFloat16, kWidth> copy;
      NERV_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        velocity[i].at[j] = rule.velocity(velocity[i].at[j], gradient.at[j]);
        copy.at[j] = weight[i].at[j] = rule.weight(weight[i].at[j], velocity[i].at[j]);
      }
      *at<Floats>(op.weight, row, col) = weight[i];
      *at<Floats>(op.velocity, row, col) = velocity[i];
      if (op.copy) *at<decltype(copy)>(op.copy, row, col) = copy;
    }
  }
};

// Asks the L2 cache for eight rows that are 8 apart, across a tile. A lane names one line.
template <class T>
__device__ __forceinline__ void prefetch_rows(const Operands<T>& op, int first_row, int first_col) {
  const int row = first_row + threadIdx.x % 32 / 4 * 8, col = first_col + threadIdx.x % 4 * 32;
  if (row >= op.weight.rows || col >= op.weight.cols) return;
  prefetch_line(at<float>(op.weight, row, col));
  prefetch_line(at<float>(op.velocity, row, col));
}

// A warp takes every eighth row of the tile, in groups of four rows. It loads two groups before the gradient is ready,
// and prefetches the two after those into L2. In a band of 64 rows they belong to the `next` band.
template <class T, int kRows, class Wait>
__device__ __forceinline__ void update_tile(const Operands<T>& op, const Rule<float>& rule, Corner corner, Corner next,
                                            const GradientRow (&tile)[kRows], const Wait& wait_for_gradient) {
  const int warp = threadIdx.x / 32 % 8, row = corner.row + warp, col = corner.col + threadIdx.x % 32 * 4;
  const bool whole = col + 4 <= op.weight.cols;
  Rows<4, 4> even, odd;
  even.load(op, row, whole ? col : 0), odd.load(op, row + 32, whole ? col : 0);
  wait_for_gradient();
  kRows > 64 ? prefetch_rows(op, row + 64, corner.col) : prefetch_rows(op, next.row + warp, next.col);
  if (rule.active && whole) {
    NERV_UNROLL
    for (int done = 0; done < kRows; done += 64) {
      even.update(op, rule, row + done, col, tile);
      if (done + 64 < kRows) even.load(op, row + done + 64, col);
      odd.update(op, rule, row + done + 32, col, tile);
      if (done + 64 < kRows) odd.load(op, row + done + 96, col);
    }
  }
  __syncwarp();
  if (rule.active && !whole) {
    constexpr int kGroups = kRows / 32;
    for (int i = 0; col + i / kGroups < op.weight.cols; ++i) {
      Rows<1, 4> edge;
      edge.load(op, row + i % kGroups * 32, col + i / kGroups);
      edge.update(op, rule, row + i % kGroups * 32, col + i / kGroups, tile);
    }
  }
}

// kTile columns of the bias, by the MMA and update warps. Each thread adds up 16 bytes of some rows of grad.
template <class T>
__device__ __forceinline__ void update_bias(const Operands<T>& op, int first_col, GradientRow* partial) {
  constexpr int kStrip = 16 / sizeof(T), kAcross = kTile / kStrip, kDown = 2 * kMmaThreads / kAcross;
  const int strip = threadIdx.x % kAcross * kStrip, count = static_cast<int>(op.grad.cols) - first_col - strip;
  float sums[kStrip] = {};
  if (count >= kStrip) {
#pragma unroll 8
    for (int row = threadIdx.x / kAcross; row < static_cast<int>(op.grad.rows); row += kDown) {
      const auto values = *at<const Pack<T, kStrip>>(op.grad, row, first_col + strip);
      NERV_UNROLL
      for (int j = 0; j < kStrip; ++j) sums[j] += static_cast<float>(values.at[j]);
    }
  } else if (count > 0) {
    for (int row = threadIdx.x / kAcross; row < op.grad.rows; row += kDown) {
      NERV_UNROLL
      for (int j = 0; j < kStrip; ++j)
        sums[j] += j < count ? static_cast<float>(op.grad(row, first_col + strip + j)) : 0;
    }
  }
  __syncthreads();
  NERV_UNROLL
  for (int j = 0; j < kStrip; ++j) partial[threadIdx.x / kAcross][strip + j] = sums[j];
  __syncthreads();

  const int col = first_col + threadIdx.x;
  if (threadIdx.x >= kTile || col >= op.grad.cols) return;
  float gradient = 0;
  NERV_UNROLL
  for (int row = 0; row < kDown; ++row) gradient += partial[row][threadIdx.x];
  Rule<float> rule = op.rule.template fetch<float>();
  if (!rule.active) return;
  rule.keep = 1;
  op.bias_velocity(0, col) = rule.velocity(op.bias_velocity(0, col), gradient);
  op.bias(0, col) = rule.weight(op.bias(0, col), op.bias_velocity(0, col));
}

}  // namespace nerv::affine
