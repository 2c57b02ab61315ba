// The GPU side of gather.h. A block writes one tile of the output's 16-byte vectors. First its threads describe one
// run each, in shared memory, so the index map costs little even when it is a search. Then each thread assembles
// whole vectors, stepping to the next run in mid-vector where the width is odd, and stores them aligned.
#pragma once

#include "loops/vector.cuh"

namespace nerv {
namespace loops {

constexpr int kGatherVectors = 2;  // in flight in a thread
constexpr int kGatherTile = 4 * kBlock, kGatherSharedBytes = 24 << 10;

template <int N>
struct GatherPlan {
  Sweep<N> sweep;
  Divisor width, runs_per_row;
  int tile;

  // The number of the run, counted through all rows, that holds element k of a spot, and the position in it.
  NERV_HD Divisor::Result run_at(Spot spot, int k) const { return width.divide(spot.row * sweep.cols + spot.col + k); }
};

template <class T, int N, class Op, class Run>
__device__ __forceinline__ Vector<T, N> assemble(const Op& op, const Run* next, int64_t i, int64_t width, int count) {
  Vector<T, N> vector{};
  if (count <= 0) return vector;
  Run run = *next;
  if constexpr (std::is_same_v<Run, Span<T>>) {
    if (width % N == 0 && run.data && Vector<T, N>::fits(run.data)) return vector.load(run.data + i), vector;
  }
  int boundary = static_cast<int>(std::min<int64_t>(width - i, N));
  vector.generate([&](int k) {
    using Element = decltype(op.element(run, 0));
    if (k == boundary && k < count) run = *++next, i = -k, boundary += static_cast<int>(std::min<int64_t>(width, N));
    return k < count ? op.element(run, i + k) : Element{};
  });
  return vector;
}

template <class Op, class T, int N>
__global__ void __launch_bounds__(kBlock) gather_kernel(const Op op, const GatherPlan<N> plan, const View<T> out) {
  extern __shared__ __align__(16) unsigned char shared[];
  RunOf<Op>* const runs = reinterpret_cast<RunOf<Op>*>(shared);

  const int64_t begin = int64_t{blockIdx.x} * plan.tile;
  const int tile = static_cast<int>(std::min<int64_t>(plan.tile, plan.sweep.vectors - begin));
  const Spot last = plan.sweep[begin + tile - 1];
  const int64_t first_run = plan.run_at(plan.sweep[begin], 0).quotient;
  const int run_count = static_cast<int>(plan.run_at(last, last.count - 1).quotient - first_run) + 1;
  for (int r = threadIdx.x; r < run_count; r += kBlock) {
    const auto at = plan.runs_per_row.divide(first_run + r);
    runs[r] = op.run(op.row(at.quotient), at.remainder);
  }
  __syncthreads();

#pragma unroll 1
  for (int first = threadIdx.x; first < tile; first += kGatherVectors * kBlock) {
    Spot spots[kGatherVectors];
    Vector<T, N> vectors[kGatherVectors];
    NERV_UNROLL
    for (int v = 0; v < kGatherVectors; ++v) {
      spots[v] = plan.sweep[begin + first + v * kBlock];
      if (first + v * kBlock >= tile) spots[v].count = 0;
      const auto at = plan.run_at(spots[v], 0);
      vectors[v] = assemble<T, N>(op, runs + static_cast<int>(at.quotient - first_run), at.remainder,
                                  plan.width.value(), spots[v].count);
    }
    NERV_UNROLL
    for (int v = 0; v < kGatherVectors; ++v) store(out, spots[v], vectors[v]);
  }
}

}  // namespace loops

template <class Op, class T>
void gather(const Op& op, const View<T>& out, int64_t width) {
  using namespace loops;
  constexpr int N = kVectorWidth<T>;
  constexpr int64_t kMostRuns = kGatherSharedBytes / sizeof(RunOf<Op>);
  if (out.rows * out.cols == 0) return;
  const Sweep<N> sweep(out);
  const int64_t spread = round_up(ceil_div(sweep.vectors, 4 * current_gpu().multiprocessors), kBlock);
  const int tile = static_cast<int>(std::min<int64_t>({kGatherTile, spread, (kMostRuns - 2) * width / N}));
  const GatherPlan<N> plan{sweep, Divisor(width), Divisor(out.cols / width), tile};
  launch(gather_kernel<Op, T, N>, ceil_div(sweep.vectors, tile), kBlock, (tile * N / width + 2) * sizeof(RunOf<Op>), op,
         plan, out);
}

}  // namespace nerv
