// The one-pass affine update's memory side: the rule applied to a tile of the weight, and to the bias.
#pragma once

#include "product/slices.cuh"
#include "update/rule.h"

namespace nerv::affine {

using sliced::kThreads, sliced::kTile, sliced::kWarps;  // as many threads apply a gradient as sum it
using Gradient = float[kTile][kTile + 8];

template <class T>
struct Operands {
  View<const T> x, err;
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

  template <class T>
  __device__ __forceinline__ void update(const Operands<T>& op, const Rule<float>& rule, int first, int col,
                                         const Gradient& tile) {
    asm volatile("" : "+r"(first));  // working the addresses out again is cheaper than keeping those of the loads
    NERV_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int row = first + 8 * i;
      if (row >= static_cast<int>(op.weight.rows)) break;
      const Floats gradient = reinterpret_cast<const Floats&>(tile[first % kTile + 8 * i][col % kTile]);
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

// A warp takes every eighth row of the tile, in four turns, two of them in flight at a time. The first two start
// before the gradient is ready, and the others wait in the L2 cache.
template <class T, class Wait>
__device__ __forceinline__ void update_tile(const Operands<T>& op, const Rule<float>& rule, int first_row,
                                            int first_col, const Gradient& tile, const Wait& await_gradient) {
  const int row = first_row + threadIdx.x / 32 % 8, col = first_col + threadIdx.x % 32 * 4;
  const bool whole = col + 4 <= op.weight.cols;
  Rows<4, 4> even, odd;
  even.load(op, row, whole ? col : 0), odd.load(op, row + 32, whole ? col : 0);
  await_gradient();
  prefetch_rows(op, row + kTile / 2, first_col);
  if (rule.active && whole) {
    even.update(op, rule, row, col, tile), even.load(op, row + 64, col);
    odd.update(op, rule, row + 32, col, tile), odd.load(op, row + 96, col);
    even.update(op, rule, row + 64, col, tile), odd.update(op, rule, row + 96, col, tile);
  }
  __syncwarp();
  if (rule.active && !whole) {
    for (int i = 0; col + i / 4 < op.weight.cols; ++i) {
      Rows<1, 4> edge;
      edge.load(op, row + i % 4 * 32, col + i / 4);
      edge.update(op, rule, row + i % 4 * 32, col + i / 4, tile);
    }
  }
}

// kTile columns of the bias, by both kinds of thread. Each adds up a 16-byte strip of some rows of err.
template <class T>
__device__ __forceinline__ void update_bias(const Operands<T>& op, int first_col, Gradient& partial) {
  constexpr int kStrip = 16 / sizeof(T), kAcross = kTile / kStrip, kDown = 2 * kThreads / kAcross;
  const int strip = threadIdx.x % kAcross * kStrip, count = static_cast<int>(op.err.cols) - first_col - strip;
  float sums[kStrip] = {};
  if (count >= kStrip) {
#pragma unroll 8
    for (int row = threadIdx.x / kAcross; row < static_cast<int>(op.err.rows); row += kDown) {
      const auto values = *at<const Pack<T, kStrip>>(op.err, row, first_col + strip);
      NERV_UNROLL
      for (int j = 0; j < kStrip; ++j) sums[j] += static_cast<float>(values.at[j]);
    }
  } else if (count > 0) {
    for (int row = threadIdx.x / kAcross; row < op.err.rows; row += kDown) {
      NERV_UNROLL
      for (int j = 0; j < kStrip; ++j)
        sums[j] += j < count ? static_cast<float>(op.err(row, first_col + strip + j)) : 0;
    }
  }
  __syncthreads();
  NERV_UNROLL
  for (int j = 0; j < kStrip; ++j) partial[threadIdx.x / kAcross][strip + j] = sums[j];
  __syncthreads();

  const int col = first_col + threadIdx.x;
  if (threadIdx.x >= kTile || col >= op.err.cols) return;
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
