// The GPU side of gather.h. A block writes one tile of the flattened output. First each thread computes the descriptor
// of one run into shared memory, so the index map costs little even when it is a search.
//
// Then each thread builds 16-byte vectors and stores them aligned. At an odd width a vector may straddle two runs. Such
// a vector, a seam, is assembled beforehand in shared memory, because storing its halves separately would write partial
// sectors, which is slow. Very short runs would be mostly seams, so they are written as coalesced single elements.
#pragma once

#include "loops/operand.cuh"
#include "loops/shared_copy.cuh"

namespace nerv {
namespace loops {

constexpr int kGatherSharedBytes = 24 << 10;
constexpr int kPrefetchedBytes = 512;  // shorter runs would issue more bulk prefetches than TMA can serve

template <class T, int N>
struct GatherPlan {
  VectorGrid<N> grid;
  Operand<T, N> out;
  View<T> elements;
  Divisor width, runs_per_row;
  int tile;
  bool in_vectors, prefetches;
};

template <class Op, class T>
constexpr bool kCopies = std::is_same_v<RunOf<Op>, Span<T>>;

// Issues the loads for elements i to i + N - 1 of a run.
template <class T, int N, class Op, class Run>
__device__ __forceinline__ Unaligned<T, N> start_vector(const Op& op, const Run run, int i) {
  Unaligned<T, N> vector;
  if constexpr (kCopies<Op, T>) {
    run.data ? vector.load(run.data + i) : vector.generate([&](int) { return run.fill; });
  } else if constexpr (kInLanes<Op>) {
    const auto values = op.template elements<N>(run, i);
    vector.generate([&](int k) { return values[k]; });
  } else {
    vector.generate([&](int k) { return op.element(run, i + k); });
  }
  return vector;
}

template <class Op, class T, int N>
__global__ void __launch_bounds__(kBlock, kCopies<Op, T> ? kResidentBlocks * 3 / 4 : 0)
    gather_kernel(const Op op, const GatherPlan<T, N> plan) {
  launch_dependents();
  RunOf<Op>* const runs = reinterpret_cast<RunOf<Op>*>(dynamic_shared());

  const int64_t begin = int64_t{blockIdx.x} * plan.tile;
  const int count = static_cast<int>(std::min<int64_t>(plan.tile, plan.grid.elements - begin));
  const auto start = plan.width.divide(begin);
  const int run_count = static_cast<int>(plan.width.divide(start.remainder + count - 1).quotient) + 1;
#pragma unroll 1
  for (int r = threadIdx.x; r < run_count; r += kBlock) {
    const auto at = plan.runs_per_row.divide(start.quotient + r);
    const auto* const origin = op.origin(runs[r] = op.run(op.row(at.quotient), at.remainder));
    if (origin && plan.prefetches) {
      const int64_t first = r == 0 ? start.remainder : 0, left = start.remainder + count - r * plan.width.value();
      prefetch_to_l2(origin + first, static_cast<int>(std::min(plan.width.value(), left) - first));
    }
  }
  __syncthreads();

  const auto put = [&](int position, T element) {
    if (!plan.out.needs_row_col()) return void(plan.elements.data[begin + position] = element);
    const auto to = plan.grid.per_row.divide(begin + position);
    plan.elements(to.quotient, to.remainder) = element;
  };
  if (plan.width.value() >= 1 << 30) {  // too long for the 32-bit arithmetic below
#pragma unroll 1
    for (int position = threadIdx.x; position < count; position += kBlock) {
      const auto at = plan.width.divide(start.remainder + position);
      put(position, static_cast<T>(element_of(op, runs[at.quotient], at.remainder)));
    }
    return;
  }

  const int width = static_cast<int>(plan.width.value()), skipped = static_cast<int>(start.remainder);
  const auto element_at = [&](int position) {
    const int run = plan.width.small_quotient(skipped + position);
    return element_of(op, runs[run], skipped + position - run * width);
  };

  int done = 0;
  if (plan.in_vectors) {
    T* const seams = reinterpret_cast<T*>(dynamic_shared() + round_up(run_count * sizeof *runs, 16));
    if (width % N != 0) {
#pragma unroll 1
      for (int item = threadIdx.x; item < (run_count - 1) * N; item += kBlock) {
        const int last = (item / N + 1) * width - skipped - 1;
        seams[item] = static_cast<T>(element_at(std::min((last & -N) + item % N, count - 1)));
      }
      __syncthreads();
    }

    const auto make = [&](int vector) {
      const int position = skipped + vector * N, run = plan.width.small_quotient(position), i = position - run * width;
      if (i + N <= width) return start_vector<T, N>(op, runs[run], i);
      Unaligned<T, N> seam;
      seam.load_aligned(seams + run * N);
      return seam;
    };
    const auto store = [&](int vector, const Unaligned<T, N>& made) {
      const int64_t number = int64_t{blockIdx.x} * (plan.tile / N) + vector;
      if (!plan.out.needs_row_col()) return made.vector().store(plan.elements.data + number * N);
      plan.out.store(plan.grid.at(number, true), made.vector());
    };
    const int vectors = count / N;
#pragma unroll 1
    for (int vector = threadIdx.x; vector < vectors; vector += (kCopies<Op, T> ? 2 : 1) * kBlock) {
      const Unaligned<T, N> first = make(vector);
      if (kCopies<Op, T> && vector + kBlock < vectors) store(vector + kBlock, make(vector + kBlock));
      store(vector, first);
    }
    done = vectors * N;
  } else if (!Op::kLongSums && !plan.out.needs_row_col()) {
    constexpr int kInFlight = kCopies<Op, T> ? 8 : 4;
    T* const to = plan.elements.data + begin + threadIdx.x;
#pragma unroll 1
    for (; done + kInFlight * kBlock <= count; done += kInFlight * kBlock) {
      const auto made = lanes<kInFlight>([&](int n) { return element_at(done + n * kBlock + threadIdx.x); });
      each_lane<kInFlight>([&](int n) { (to + done)[n * kBlock] = static_cast<T>(made[n]); });
    }
  }

#pragma unroll 1
  for (int position = done + threadIdx.x; position < count; position += kBlock)
    put(position, static_cast<T>(element_at(position)));
}

}  // namespace loops

template <class Op, class T>
void gather(const Op& op, const View<T>& out, int64_t width) {
  using namespace loops;
  constexpr int N = kVectorWidth<T>;
  constexpr int kShortestInVectors = sizeof(T) == 2 ? 64 : 128;
  constexpr bool kHasOrigin = !std::is_same_v<decltype(op.origin(std::declval<RunOf<Op>>())), const char*>;
  if (out.rows * out.cols == 0) return;
  const bool has_seams = width % N != 0 && width >= kShortestInVectors && !Op::kLongSums;
  const bool in_vectors = width % N == 0 || has_seams;
  const bool prefetches = kHasOrigin && width * sizeof(T) >= kPrefetchedBytes;
  const int64_t run_bytes = sizeof(RunOf<Op>) + (has_seams ? 16 : 0);

  // Large tiles amortise the computing of descriptors. Small ones keep prefetched or reread input in the caches.
  const VectorGrid<N> grid(out.rows, out.cols, true);
  const int64_t spread = round_up(ceil_div(grid.vectors, 8 * current_gpu().sm_count), kBlock);
  const int most = (prefetches ? 4 : Op::kLongSums && !in_vectors ? 1 : 8) * kBlock;
  int tile = N * static_cast<int>(std::min<int64_t>({most, spread, (kGatherSharedBytes / run_bytes - 2) * width / N}));
  if (tile > 8 * kBlock) tile -= tile % (8 * kBlock);
  const GatherPlan<T, N> plan{grid, {out, grid}, out,       Divisor(width), Divisor(out.cols / width),
                              tile, in_vectors,  prefetches};
  launch(gather_kernel<Op, T, N>, ceil_div(grid.elements, tile), kBlock, (tile / width + 2) * run_bytes + 16, op, plan);
}

}  // namespace nerv
