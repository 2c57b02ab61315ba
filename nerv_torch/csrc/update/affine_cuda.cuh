// The weight gradient x^T @ err, momentum, decay, update and low-precision copy, with the gradient never in memory.
//
// A block walks over 128 x 128 tiles of the weight with two kinds of warp. Eight sum the next tile's gradient on tensor
// cores, from a ring of slices of x and err, and leave it in shared memory. Eight more stream the weight's rows through
// the update rule meanwhile, so memory is never idle. Both operands have the summed axis outermost, which mma.sync can
// read in any type and Hopper's warpgroup instructions cannot in tf32.
#pragma once

#include <cstdlib>

#include "product/boxes.cuh"
#include "product/mma.cuh"
#include "product/roles.cuh"
#include "update/rule.h"

namespace nerv::affine {

constexpr int kTile = 128, kPitch = kTile + 8, kStages = 4;
constexpr int kThreads = 256;  // of each kind

using Summed = Barrier<1, 2 * kThreads>;
using Applied = Barrier<2, 2 * kThreads>;
using SliceRead = Barrier<3, kThreads>;

template <class T>
struct Operands {
  View<const T> x, err;
  View<float> weight, velocity;
  View<BFloat16> copy;
  View<float> bias, bias_velocity;
  StoredRule rule;
};

// Some rows of the batch, for one tile's columns of x or err.
template <class T>
struct Slice {
  static constexpr int kSteps = 4, kStepRows = 32 / sizeof(T), kRows = kSteps * kStepRows;
  using Part = Box<T, kRows>;
  Part parts[kTile / Part::kCols];

  __device__ __forceinline__ void start_loading(Arrival& arrival, const CUtensorMap& from, int row, int col) {
    NERV_UNROLL
    for (int part = 0; part < kTile / Part::kCols; ++part)
      arrival.copy(&parts[part], from, row, col + part * Part::kCols);
  }

  // Columns [col, col + 16) of one step's rows, transposed: the `a` of one mma, or the `b` of two, one after the other.
  template <bool kAsB>
  __device__ __forceinline__ uint4 fragment(int step, unsigned col) const {
    const unsigned lane = threadIdx.x % 32;
    const auto at = [&](unsigned down, unsigned right) {
      return &parts[col / Part::kCols](down, col % Part::kCols + right) + step * kStepRows * Part::kCols;
    };
    if constexpr (sizeof(T) == 4) {  // a lane takes two adjacent rows, which keeps the lanes in different banks
      const auto word = [&](int down, int right) {
        return __float_as_uint(*at(lane % 4 * 2 + down, lane / 4 + 8 * right));
      };
      return {word(0, 0), word(kAsB, !kAsB), word(!kAsB, kAsB), word(1, 1)};
    } else {
      const unsigned right = kAsB ? lane / 16 : lane / 8 % 2, down = kAsB ? lane / 8 % 2 : lane / 16;
      uint4 words;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "r"(shared_address(at(down * 8 + lane % 8, right * 8))));
      return words;
    }
  }
};

template <class T>
struct Shared {
  struct Stage {
    Slice<T> x, err;
  } ring[kStages];
  float gradient[kTile][kPitch];
  Arrival arrivals[kStages];
};

// The block's tiles, in the order in which it takes them.
struct Tiles {
  int across, count;

  __device__ explicit Tiles(const View<float>& weight) : across(ceil_div(static_cast<int>(weight.cols), kTile)) {
    count = ceil_div(ceil_div(static_cast<int>(weight.rows), kTile) * across - blockIdx.x, gridDim.x);
  }
  __device__ int row(int turn) const { return (blockIdx.x + turn * gridDim.x) / across * kTile; }
  __device__ int col(int turn) const { return (blockIdx.x + turn * gridDim.x) % across * kTile; }
};

// The ring runs on from one tile's slices into the next's.
template <class T>
struct Feed {
  const CUtensorMap &x, &err;
  const Tiles& tiles;
  int slices;  // of a tile

  __device__ __forceinline__ void start_loading(Shared<T>& shared, int number) const {
    const int turn = number / slices, row = number % slices * Slice<T>::kRows;
    if (turn >= tiles.count) return;
    Arrival& arrival = shared.arrivals[number % kStages];
    arrival.expect(sizeof(typename Shared<T>::Stage));
    shared.ring[number % kStages].x.start_loading(arrival, x, row, tiles.row(turn));
    shared.ring[number % kStages].err.start_loading(arrival, err, row, tiles.col(turn));
  }
};

// A warp has 64 x 32 of the tile. The bias is the weight of an input that is always 1, so it is one more product, which
// the first row of tiles takes.
template <class T>
__device__ __forceinline__ void sum_tile(const Operands<T>& op, const Feed<T>& feed, int turn, Shared<T>& shared) {
  const int first_row = feed.tiles.row(turn), first_col = feed.tiles.col(turn);
  constexpr uint32_t kOnes = sizeof(T) == 4 ? 0x3f800000 : 0x3f803f80;
  const int warp = warp_index(), lane = threadIdx.x % 32, warp_row = warp / 4 * 64, warp_col = warp % 4 * 32;
  const bool with_bias = op.bias && first_row == 0;
  float sums[4][4][4] = {}, bias_sums[2][4] = {};  // two warps share the bias of their 32 columns
  for (unsigned slice = turn * feed.slices; slice < (turn + 1) * feed.slices; ++slice) {
    shared.arrivals[slice % kStages].wait(slice / kStages);
    const auto& stage = shared.ring[slice % kStages];
    NERV_UNROLL
    for (int step = 0; step < Slice<T>::kSteps; ++step) {
      const uint4 b[] = {stage.err.template fragment<true>(step, warp_col),
                         stage.err.template fragment<true>(step, warp_col + 16)};
      NERV_UNROLL
      for (int m = 0; m < 4; ++m) {
        const uint4 a = stage.x.template fragment<false>(step, warp_row + 16 * m);
        NERV_UNROLL
        for (int n = 0; n < 2; ++n)
          mma<T>(sums[m][2 * n], a, b[n].x, b[n].y), mma<T>(sums[m][2 * n + 1], a, b[n].z, b[n].w);
      }
    }
    NERV_UNROLL
    for (int step = 0; with_bias && step < Slice<T>::kSteps; ++step) {
      const uint4 ones{kOnes, kOnes, kOnes, kOnes},
          b = stage.err.template fragment<true>(step, warp_col + warp_row / 4);
      mma<T>(bias_sums[0], ones, b.x, b.y), mma<T>(bias_sums[1], ones, b.z, b.w);
    }
    SliceRead::wait();
    if (threadIdx.x == 0) feed.start_loading(shared, slice + kStages);
  }

  Applied::wait();
  NERV_UNROLL
  for (int i = 0; i < 32; ++i) {
    const int m = i / 8, n = i / 2 % 4, lower = i % 2;
    float* to = &shared.gradient[warp_row + 16 * m + 8 * lower + lane / 4][warp_col + 8 * n + lane % 4 * 2];
    *reinterpret_cast<float2*>(to) = {sums[m][n][2 * lower], sums[m][n][2 * lower + 1]};
  }
  Summed::signal();

  // Every row of that product is the same, so lanes 0 to 15 each pick one column from the row that they hold.
  const int half = lane / 8, odd = lane / 4 % 2,
            col = first_col + warp_col + warp_row / 4 + half * 8 + lane % 4 * 2 + odd;
  if (!with_bias || lane >= 16 || col >= op.weight.cols) return;
  const float gradient = half ? (odd ? bias_sums[1][1] : bias_sums[1][0]) : (odd ? bias_sums[0][1] : bias_sums[0][0]);
  Rule<float> rule = op.rule.template fetch<float>();
  rule.keep = 1;
  if (rule.active)
    op.bias(0, col) =
        rule.weight(op.bias(0, col), op.bias_velocity(0, col) = rule.velocity(op.bias_velocity(0, col), gradient));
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
__global__ void __launch_bounds__(2 * kThreads, 1)
    update_kernel(const __grid_constant__ Operands<T> op, const __grid_constant__ CUtensorMap x,
                  const __grid_constant__ CUtensorMap err) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(1024) char memory[];
  Shared<T>& shared = *reinterpret_cast<Shared<T>*>(memory);
  const Tiles tiles(op.weight);
  if (warp_index() < kThreads / 32) {
    const Feed<T> feed{x, err, tiles, ceil_div(static_cast<int>(op.x.rows), Slice<T>::kRows)};
    if (threadIdx.x < kStages) shared.arrivals[threadIdx.x].open(), feed.start_loading(shared, threadIdx.x);
    SliceRead::wait();
    for (int turn = 0; turn < tiles.count; ++turn) sum_tile(op, feed, turn, shared);
    Applied::wait();
  } else {
    Applied::signal();
    const Rule<float> rule = op.rule.template fetch<float>();
    for (int turn = 0; turn < tiles.count; ++turn) update_tile(op, rule, tiles.row(turn), tiles.col(turn), shared);
  }
#endif
}

// False if the operands or the GPU do not suit the kernel, or if a long batch makes cuBLAS's faster product the better
// deal.
template <class T>
bool try_update(const Operands<T>& op, double share) {
  const auto aligned = [](const auto& m, int bytes) {
    return m.col_stride == 1 && m.row_stride >= m.cols && m.row_stride < INT32_MAX &&
           (reinterpret_cast<uintptr_t>(m.data) | m.row_stride * sizeof(*m.data)) % bytes == 0;
  };
  const Gpu& gpu = current_gpu();
  const int64_t tiles = ceil_div(op.weight.rows, kTile) * ceil_div(op.weight.cols, kTile);
  const int64_t longest = (tiles >= 64 ? 4096 : 1024) / sizeof(T);
  const bool suits = gpu.architecture >= 90 && gpu.shared_bytes_per_block >= sizeof(Shared<T>) && op.x.rows > 0 &&
                     op.x.rows <= longest && op.weight.cols >= 4 && op.weight.rows + op.weight.cols < INT32_MAX &&
                     aligned(op.x, 16) && aligned(op.err, 16) && aligned(op.weight, 16) && aligned(op.velocity, 16) &&
                     aligned(op.copy, 8);
  if (!suits || tiles == 0) return false;
  if (getenv("SHARE") && share < 1) share = atof(getenv("SHARE"));
  const int64_t rounds = ceil_div(tiles, std::max(1, static_cast<int>(share * gpu.multiprocessors)));
  check_cuda(cudaFuncSetAttribute(update_kernel<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<T>)));
  update_kernel<T><<<ceil_div(tiles, rounds), 2 * kThreads, sizeof(Shared<T>), current_stream()>>>(
      op, Slice<T>::Part::describe(op.x), Slice<T>::Part::describe(op.err));
  return true;
}

}  // namespace nerv::affine
