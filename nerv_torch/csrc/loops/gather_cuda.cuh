// The GPU side of gather.h. A block writes one tile of the output, taken as a flat array of 16-byte vectors. First its
// threads describe one run each, in shared memory, so the index map costs little even when it is a search. Then each
// thread assembles whole vectors, going on to the next run in mid-vector where the width is odd, and stores them
// aligned.
#pragma once

#include "loops/sweep.cuh"

namespace nerv {
namespace loops {

constexpr int kGatherSharedBytes = 24 << 10;
constexpr int kLongRun = 256;  // from here on, most warps meet no end of a run

template <class T, int N>
struct GatherPlan {
  Sweep<N> sweep;
  Operand<T, N> out;
  View<T> elements;
  Divisor width, runs_per_row;
  int tile;
};

// The vector that starts at element i of the run `*next`.
template <class T, int N, class Op, class Run>
__device__ __forceinline__ Vector<T, N> assemble(const Op& op, const Run* next, int i, int width) {
  Vector<T, N> vector;
  Run run = *next;
  int in_run = width - i;
  if constexpr (std::is_same_v<Run, Span<T>>) {
    if (width % N == 0 && run.data && vector.fits(run.data)) return vector.load(run.data + i), vector;
    const T* const more = in_run < N ? next[1].data : run.data;
    if (width >= N && run.data && more) return load_across<N>(run.data + i, in_run, more - in_run);
  } else if constexpr (kInLanes<Op>) {
    if (in_run >= N) {
      const auto values = op.template elements<N>(run, i);
      return vector.generate([&](int k) { return values[k]; }), vector;
    }
  } else if (in_run >= N && (width % N == 0 || width >= kLongRun)) {
    return vector.generate([&](int k) { return op.element(run, i + k); }), vector;
  }
  vector.generate([&](int k) {
    if (k > 0 && k == in_run) run = *++next, i = -k, in_run += width;
    return element_of(op, run, i + k);
  });
  return vector;
}

template <class Op, class T, int N>
__global__ void __launch_bounds__(kBlock) gather_kernel(const Op op, const GatherPlan<T, N> plan) {
  extern __shared__ __align__(16) unsigned char shared[];
  RunOf<Op>* const runs = reinterpret_cast<RunOf<Op>*>(shared);

  const int64_t begin = int64_t{blockIdx.x} * plan.tile;
  const int count = static_cast<int>(std::min<int64_t>(plan.tile, plan.sweep.elements - begin));
  const auto start = plan.width.divide(begin);
  const int run_count = static_cast<int>(plan.width.divide(start.remainder + count - 1).quotient) + 1;
#pragma unroll 1
  for (int r = threadIdx.x; r < run_count; r += kBlock) {
    const auto at = plan.runs_per_row.divide(start.quotient + r);
    runs[r] = op.run(op.row(at.quotient), at.remainder);
  }
  __syncthreads();

  // Vectors are located in 32-bit arithmetic. Runs too long for that are left to the last loop.
  const int width = static_cast<int>(plan.width.value());
  const int vectors = plan.width.value() < 1 << 30 && (!Op::kLongSums || width % N == 0) ? count / N : 0;
  const auto make = [&](int vector) {
    const int position = static_cast<int>(start.remainder) + vector * N, run = plan.width.small_quotient(position);
    return assemble<T, N>(op, runs + run, position - run * width, width);
  };
  const auto store = [&](int vector, const Vector<T, N>& values) {
    const int64_t number = int64_t{blockIdx.x} * (plan.tile / N) + vector;
    if (!plan.out.needs_place()) return values.store(plan.elements.data + number * N);
    plan.out.store(plan.sweep.at(number, true), values);
  };
  constexpr int kInFlight = std::is_same_v<RunOf<Op>, Span<T>> ? 2 : 1;
#pragma unroll 1
  for (int vector = threadIdx.x; vector < vectors; vector += kInFlight * kBlock) {
    const Vector<T, N> first = make(vector);
    if (kInFlight == 2 && vector + kBlock < vectors) store(vector + kBlock, make(vector + kBlock));
    store(vector, first);
  }

#pragma unroll 1
  for (int element = vectors * N + threadIdx.x; element < count; element += kBlock) {
    const auto at = plan.width.divide(start.remainder + element), to = plan.sweep.per_row.divide(begin + element);
    plan.elements(to.quotient, to.remainder) = static_cast<T>(element_of(op, runs[at.quotient], at.remainder));
  }
}

}  // namespace loops

template <class Op, class T>
void gather(const Op& op, const View<T>& out, int64_t width) {
  using namespace loops;
  constexpr int N = kVectorWidth<T>;
  constexpr int64_t kMostRuns = kGatherSharedBytes / sizeof(RunOf<Op>);
  if (out.rows * out.cols == 0) return;
  const Sweep<N> sweep(out.rows, out.cols, true);
  const int64_t spread = round_up(ceil_div(sweep.vectors, 8 * current_gpu().multiprocessors), kBlock);
  // Small tiles even out the end of a copy. Large ones hide the first phase where that is most of the waiting.
  const int most = (std::is_same_v<RunOf<Op>, Span<T>> && width >= kLongRun ? 4 : 8) * kBlock;
  const int tile = N * static_cast<int>(std::min<int64_t>({most, spread, (kMostRuns - 2) * width / N}));
  const GatherPlan<T, N> plan{sweep, {out, sweep}, out, Divisor(width), Divisor(out.cols / width), tile};
  launch(gather_kernel<Op, T, N>, ceil_div(sweep.elements, tile), kBlock, (tile / width + 2) * sizeof(RunOf<Op>), op,
         plan);
}

}  // namespace nerv
