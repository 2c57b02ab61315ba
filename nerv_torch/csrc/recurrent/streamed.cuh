// The time loop for layers whose weights do not fit on the chip. It is one cooperative launch, in which each stage is a
// split-K GEMM on the pipeline of gemm/, a grid barrier, the cells, and another barrier.
//
// Against a library GEMM for each step, it saves the launches, fills the GPU when the result has few tiles, and loads
// the next GEMM's first weights while the cells run. Steps go along K in alternate directions, so each starts with the
// weights that the last one left in L2.
#pragma once

#include <cooperative_groups.h>

#include "arch/warps.cuh"
#include "gemm/accumulator.cuh"
#include "gemm/pipeline.cuh"
#include "loops/launch.cuh"
#include "recurrent/cell_pass.cuh"
#include "recurrent/loop.h"

namespace nerv::recurrent::streamed {

using tiled::kMmaThreads, tiled::kMmaWarps, tiled::kTile, tiled::Major;

constexpr int kThreads = kMmaThreads + 128, kMostSplits = 16;

// Operand A is kTile rows of the weight, in either layout, and operand B is kStreams rows of the stage's vector.
template <class T, Major kMajor>
using WeightTile = tiled::Tile<T, kMajor>;
template <class T, int kStreams>
using StreamTile = tiled::Tile<T, Major::kK, kStreams>;

// As many stages as fit Hopper's 227 KB, or the 99 KB of the smallest GPU. Both layouts use the same memory.
template <class T, int kStreams, bool kHopper, Major kMajor = Major::kK>
using Pipeline = tiled::Pipeline<WeightTile<T, kMajor>, StreamTile<T, kStreams>,
                                 kHopper             ? 6
                                 : kStreams == kTile ? 3
                                                     : 4>;

template <class T>
struct Arguments {
  tiled::Source<T> weights[2], operands[2];
  Program<T> program;
  Tiling tiling;
  float* results;  // GemmResults
};

// The GEMM of stage s in iteration i, as a list of tasks: a tile of the result for one part of K.
template <class T, int kStreams>
class Gemm {
 public:
  __device__ Gemm(const Arguments<T>& in, int i, int s, char* memory)
      : in_(in), i_(i), s_(s), memory_(memory), rows_(in.program.operand_rows(i, in.program.backward && s == 0)) {}

  // Starts loading the weights of this block's first K tiles, as many as the pipeline has stages. Returns that number.
  __device__ __forceinline__ int preload(unsigned k_tile) const {
    if (blockIdx.x >= task_count()) return 0;
    const Task task = task_at(blockIdx.x);
    const int count = min(task.k_tiles, Pipeline<T, kStreams, kCompiled.has_wgmma>::kStages);
    with_pipeline([&](auto& pipeline, auto) {
      for (int j = 0; j < count; ++j) pipeline.load_a(k_tile + j, in_.weights[s_], task.row, k_of(task, j));
    });
    return count;
  }

  // The producers' side. `k_tile` counts through the whole kernel.
  __device__ __forceinline__ void load(unsigned& k_tile, int preloaded) const {
    fence_proxy_async_global();
    with_pipeline([&](auto& pipeline, auto) {
      for (int number = blockIdx.x; number < task_count(); number += gridDim.x) {
        const Task task = task_at(number);
        for (int j = 0; j < task.k_tiles; ++j, ++k_tile) {
          if (preloaded-- <= 0) pipeline.load_a(k_tile, in_.weights[s_], task.row, k_of(task, j));
          pipeline.load_b(k_tile, in_.operands[s_], rows_.first + task.stream, k_of(task, j));
        }
      }
    });
  }

  // The MMA warps' side.
  __device__ __forceinline__ void compute(unsigned& k_tile, unsigned warp) const {
    with_pipeline([&](auto& pipeline, auto type) {
      for (int number = blockIdx.x; number < task_count(); number += gridDim.x) {
        const Task task = task_at(number);
        tiled::Accumulator<typename decltype(type)::type, StreamTile<T, kStreams>> accumulator{warp};
        pipeline.accumulate(accumulator, k_tile, task.k_tiles);
        k_tile += task.k_tiles;
        int height = io().weight.rows;
        asm volatile("" : "+r"(height));  // or the compiler keeps all the stores' offsets through the main loop
        float* const tile =
            in_.results + (int64_t{task.split} * in_.program.schedule.batch + task.stream) * height + task.row;
        const int rows = height - task.row, streams = rows_.count - task.stream;
        accumulator.each([&](int row, int stream, float2 pair) {
          if (row < rows && stream < streams) tile[stream * height + row] = pair.x;
          if (row < rows && stream + 1 < streams) tile[stream * height + row + height] = pair.y;
        });
      }
    });
  }

 private:
  static constexpr int kK = StreamTile<T, kStreams>::kK;

  struct Task {
    int row, stream, split, first_k_tile, k_tiles;
  };

  __device__ const Wiring<T>& io() const { return in_.program.stages[s_]; }
  __device__ int stream_tiles() const { return ceil_div(rows_.count, kStreams); }
  __device__ int task_count() const {
    return ceil_div(static_cast<int>(io().weight.rows), kTile) * in_.tiling.stages[s_].splits * stream_tiles();
  }

  // Tasks that read the same weights are neighbours, and so run at the same time.
  __device__ Task task_at(int number) const {
    const auto [splits, each] = in_.tiling.stages[s_];
    const int weights = number / stream_tiles(), split = weights % splits;
    return {weights / splits * kTile, number % stream_tiles() * kStreams, split, split * each,
            min(each, ceil_div(io().k(), kK) - split * each)};
  }

  __device__ int k_of(const Task& task, int j) const {
    return (task.first_k_tile + (i_ % 2 ? task.k_tiles - 1 - j : j)) * kK;
  }

  template <class Body>
  __device__ __forceinline__ void with_pipeline(Body body) const {
    constexpr bool kHopper = kCompiled.has_wgmma;
    if (io().weight.col_stride == 1) {
      body(*reinterpret_cast<Pipeline<T, kStreams, kHopper, Major::kK>*>(memory_), Type<WeightTile<T, Major::kK>>{});
    } else {
      body(*reinterpret_cast<Pipeline<T, kStreams, kHopper, Major::kMN>*>(memory_), Type<WeightTile<T, Major::kMN>>{});
    }
  }

  const Arguments<T>& in_;
  const int i_, s_;
  char* const memory_;
  const Rows rows_;
};

// Brings what the cells will read into L2 while the GEMM runs. `thread` is one of `threads`.
template <class T>
__device__ __forceinline__ void prefetch_reads(const Wiring<T>& io, Rows rows, int thread, int threads) {
  constexpr int kLine = 128 / sizeof(T);
  const int lines = ceil_div(io.width(), kLine);
  for (int n = thread; n < rows.count * lines; n += threads) {
    for (int k = 0; k < kMaxReads && io.reads[k].data; ++k)
      prefetch_line(io.reads[k].at(rows.first + n / lines, n % lines * kLine));
  }
}

template <class T, int kStreams>
__global__ void __launch_bounds__(kThreads, 1) streamed_kernel(const __grid_constant__ Arguments<T> in) {
  if constexpr (kCompiled.has_mma) {
    extern __shared__ __align__(1024) char memory[];
    const Program<T>& program = in.program;
    const auto grid = cooperative_groups::this_grid();
    reinterpret_cast<Pipeline<T, kStreams, kCompiled.has_wgmma>*>(memory)->init();
    __syncthreads();

    const unsigned warp = warp_index();
    const int stages = program.stage_count(), gemms = program.schedule.steps * stages;
    unsigned produced = 0, consumed = 0;  // K tiles
    for (int n = 0, preloaded = 0; n < gemms; ++n) {
      const int i = n >> (stages - 1), s = n & (stages - 1);
      const Gemm<T, kStreams> gemm(in, i, s, memory);
      // Neighbouring warps' cells go to different SMs, so that a small step still uses all of them.
      int thread = (warp * gridDim.x + blockIdx.x) * kWarp + threadIdx.x % kWarp;
      asm volatile("" : "+r"(thread));  // or the compiler keeps every kind of cell's addresses through the GEMM
      if (warp < kMmaWarps) {
        prefetch_reads(program.stages[s], program.rows(i), thread, gridDim.x * kMmaThreads);
        __syncwarp();
        gemm.compute(consumed, warp);
      } else {
        const int after = min(n + 1, gemms - 1);
        const Gemm<T, kStreams> next(in, after >> (stages - 1), after & (stages - 1), memory);
        if (threadIdx.x < kMmaThreads + tiled::kProducerThreads) {
          gemm.load(produced, preloaded);
          if (after > n) preloaded = next.preload(produced);
        }
      }
      __syncwarp();
      grid.sync();
      with_stages(program.cell, program.backward, [&](auto all) {
        each_stage(all, [&](auto stage, int index) {
          if (index != s) return;
          run_cell_pass<decltype(stage), true>(program, program.stages[index], i,
                                               {in.results, in.tiling.stages[index].splits}, thread,
                                               gridDim.x * kThreads);
        });
      });
      grid.sync();
    }
  }
}

// The split of one stage that should be fastest, and its microseconds.
template <class T>
std::pair<Tiling::Stage, double> best_split(const View<const T>& weight, int batch, int streams, const Gpu& gpu) {
  const int k_tiles = ceil_div(weight.cols, 128 / sizeof(T));
  const int64_t tiles = ceil_div(weight.rows, kTile) * ceil_div(batch, streams);
  const double k_tile_time = gpu.has_wgmma ? 0.25 + streams / 350. : 0.4 + streams / 200.;
  const double memory_time = sizeof(T) * weight.rows * weight.cols / 5e6;
  std::pair<Tiling::Stage, double> best{{}, INFINITY};
  for (int splits = 1; splits <= kMostSplits && (splits == 1 || tiles * splits <= 3 * gpu.sm_count); ++splits) {
    const int each = ceil_div(k_tiles, splits);
    if ((splits - 1) * each >= k_tiles) continue;
    const double gemm = ceil_div(tiles * splits, gpu.sm_count) * (each * k_tile_time + std::min(batch, streams) / 100.);
    const double cells = 0.05 * splits + (splits + 3.) * batch * weight.rows * sizeof(float) / (3e4 * gpu.sm_count);
    const double time = 5 + std::max(gemm, memory_time) + 0.1 * gemm + cells;
    if (time < best.second) best = {{splits, each}, time};
  }
  return best;
}

template <class T, int kStreams>
void launch(const Program<T>& program, const Tiling& tiling) {
  const Gpu& gpu = current_gpu();
  const Schedule& schedule = program.schedule;
  Arguments<T> in{{}, {}, program, tiling};
  int64_t results = 0;
  for (int s = 0; s < program.stage_count(); ++s) {
    const Wiring<T>& io = program.stages[s];
    in.weights[s] = io.weight.col_stride == 1 ? WeightTile<T, Major::kK>::source(io.weight, true)
                                              : WeightTile<T, Major::kMN>::source(io.weight.transposed(), true);
    in.operands[s] = StreamTile<T, kStreams>::source(io.operand.view(schedule.rows, io.k()), true);
    results = std::max(results, tiling.stages[s].splits * io.weight.rows * schedule.batch);
  }
  const loops::Workspace<float> memory(results);
  in.results = memory.data();
  loops::Launch(gpu.sm_count, kThreads,
                gpu.has_wgmma ? sizeof(Pipeline<T, kStreams, true>) : sizeof(Pipeline<T, kStreams, false>))
      .cooperative()
      .run(streamed_kernel<T, kStreams>, in);
}

}  // namespace nerv::recurrent::streamed

namespace nerv::recurrent {

template <class T>
std::optional<Tiling> plan_streamed(const Program<T>& program) {
  const Gpu& gpu = current_gpu();
  const Schedule& schedule = program.schedule;
  const int last = program.stage_count() - 1, mean_batch = ceil_div(schedule.rows, schedule.steps);
  if (program.width > INT32_MAX / 4 / tiled::kTile) return {};  // offsets within a tile have 32 bits
  const int sum_rows = streams_at_once(program, program.stages[last], gpu.sm_count * streamed::kThreads);
  std::optional<Tiling> best;
  for (const int streams : {64, 128}) {
    Tiling tiling{{4, 1, sum_rows}, streams};
    for (int s = 0; s <= last; ++s) {
      // The results' memory is for the whole batch, so a packed batch's long tail must not decide the split.
      const int batch = std::max(mean_batch, schedule.batch / 4);
      tiling.stages[s] = streamed::best_split(program.stages[s].weight, batch, streams, gpu).first;
      tiling.microseconds +=
          schedule.steps * streamed::best_split(program.stages[s].weight, mean_batch, streams, gpu).second;
    }
    if (!best || tiling.microseconds < best->microseconds) best = tiling;
  }
  return best;
}

template <class T>
void run_streamed(const Program<T>& program, const Tiling& tiling) {
  tiling.streams == 64 ? streamed::launch<T, 64>(program, tiling) : streamed::launch<T, 128>(program, tiling);
}

}  // namespace nerv::recurrent

// One file for each type, so that they compile side by side.
#define NERV_INSTANTIATE_STREAMED(T)                               \
  template std::optional<Tiling> plan_streamed(const Program<T>&); \
  template void run_streamed(const Program<T>&, const Tiling&)
