// The GPU side of columns.h. A thread owns 16 bytes of each row: one vector if the rows are aligned, and otherwise
// single columns blockDim.x apart, which also coalesces. `threads_per_col` threads stride over a group's rows, each
// with four loads in flight, and reduce through shared memory. Short groups share a block. Long ones are split over
// several blocks, as in split-K, and a second launch merges the partial results.
//
// A dense matrix of odd width is folded: `fold` consecutive rows make one aligned row. The second launch merges its
// column blocks like further splits, and adds the few leftover rows.
#pragma once

#include <numeric>

#include "loops/vector.cuh"

namespace nerv {
namespace loops {

constexpr int kRowsInFlight = 4, kRowsPerThread = 32, kMaxSplits = 2048;

template <class State>
struct ColumnPlan {
  int64_t groups, cols;  // the columns of a folded row
  Divisor bands, splits;
  int threads_per_col, fold;  // powers of two
  State* partial;             // [splits, groups, cols]
};

// A tree reduction of each of N states over `threads_per_col` threads that are adjacent in y. The first gets the
// result.
template <class Op, class State, int N>
__device__ __forceinline__ void reduce_along_y(State (&states)[N], int threads_per_col) {
  __shared__ __align__(16) unsigned char shared[N * kBlock * sizeof(State)];
  State* const own = reinterpret_cast<State*>(shared) + threadIdx.y * blockDim.x + threadIdx.x;
  const int thread_row = threadIdx.y & (threads_per_col - 1);
  for (int step = threads_per_col / 2; step > 0; step /= 2) {
    NERV_UNROLL
    for (int k = 0; k < N; ++k) {
      if (step <= thread_row && thread_row < 2 * step) own[k * kBlock] = states[k];
    }
    __syncthreads();
    NERV_UNROLL
    for (int k = 0; k < N; ++k) {
      if (thread_row < step) states[k] = Op::merge(states[k], own[k * kBlock + step * blockDim.x]);
    }
  }
}

// A thread's columns are `first + k * step`, for k below `count`.
struct OwnColumns {
  int64_t first;
  int step, count;
};

template <bool kAligned, int N, class T>
__device__ __forceinline__ auto load_columns(const View<T>& m, int64_t row, OwnColumns own) {
  if constexpr (kAligned) {
    VectorOf<T, N> vector;
    vector.load(m.row(row) + own.first);
    return vector;
  } else {
    std::array<std::remove_const_t<T>, N> elements{};
    const T* at = &m(row, own.first);
    NERV_UNROLL
    for (int k = 0; k < N; ++k, at += own.step * m.col_stride) {
      if (k < own.count) elements[k] = *at;
    }
    return elements;
  }
}

template <bool kAligned, class Op, class State, int N, class... In>
__device__ __forceinline__ void add_rows(const Op& op, State (&states)[N], Range positions, int threads_per_col,
                                         OwnColumns own, const View<In>&... in) {
  for (int64_t first = positions.begin; first < positions.end; first += kRowsInFlight * threads_per_col) {
    int64_t rows[kRowsInFlight];
    decltype(list(load_columns<kAligned, N>(in, 0, own)...)) loaded[kRowsInFlight];
    NERV_UNROLL
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (first + r * threads_per_col < positions.end) rows[r] = op.row(first + r * threads_per_col);
    }
    NERV_UNROLL
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (first + r * threads_per_col < positions.end) loaded[r] = list(load_columns<kAligned, N>(in, rows[r], own)...);
    }
    NERV_UNROLL
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (first + r * threads_per_col >= positions.end) break;
      NERV_UNROLL
      for (int k = 0; k < N; ++k) {
        states[k] = loaded[r].apply(
            [&](const auto&... values) { return op.add(states[k], rows[r], static_cast<Value<In>>(values[k])...); });
      }
    }
  }
}

template <bool kAligned, int N, class Op, class Ins>
__global__ void __launch_bounds__(kBlock)
    columns_kernel(const Op op, const ColumnPlan<typename Op::State> plan, const Ins ins) {
  const int above = plan.bands.small_quotient(blockIdx.x), band = blockIdx.x - above * plan.bands.value();
  const int tile = plan.splits.small_quotient(above), split = above - tile * plan.splits.value();
  const int thread_row = threadIdx.y & (plan.threads_per_col - 1);
  const int64_t group = (int64_t{tile} * blockDim.y + threadIdx.y) >> (31 - __clz(plan.threads_per_col));

  OwnColumns own{int64_t{band} * blockDim.x * N + threadIdx.x * (kAligned ? N : 1),
                 kAligned ? 1 : static_cast<int>(blockDim.x), 0};
  NERV_UNROLL
  for (int k = 0; k < N; ++k) own.count += group < plan.groups && own.first + (kAligned ? 0 : k * own.step) < plan.cols;

  typename Op::State states[N];
  NERV_UNROLL
  for (int k = 0; k < N; ++k) states[k] = op.none();
  Range all{};
  if (own.count > 0) {
    all = plan.fold > 1 ? Range{0, ins.first().rows} : op.group(group);
    Range positions = split_range(all, split, plan.splits.value());
    positions.begin += thread_row;
    ins.apply([&](const auto&... in) { add_rows<kAligned>(op, states, positions, plan.threads_per_col, own, in...); });
  }
  reduce_along_y<Op>(states, plan.threads_per_col);

  // Shifting the states down to states[0] avoids both dynamic indexing, which would spill them, and N copies of
  // `finish`.
#pragma unroll 1
  for (int k = 0; k < (thread_row == 0 ? own.count : 0); ++k) {
    const int64_t col = own.first + k * own.step;
    if (plan.partial) {
      plan.partial[(split * plan.groups + group) * plan.cols + col] = states[0];
    } else {
      op.finish(group, all, col, states[0]);
    }
    NERV_UNROLL
    for (int i = 1; i < N; ++i) states[i - 1] = states[i];
  }
}

template <class Op, class Ins>
__global__ void __launch_bounds__(kBlock)
    finish_columns_kernel(const Op op, const ColumnPlan<typename Op::State> plan, const Ins ins) {
  const int64_t rows = ins.first().rows, cols = ins.first().cols;
  const int64_t results = plan.groups * cols, result = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int splits = result < results ? plan.splits.value() * plan.fold : 0;
  typename Op::State state[1] = {op.none()};
  wait_for_prior_grid();
  if constexpr (Op::kWholeColumns) {
    const int64_t row = (rows & -plan.fold) + threadIdx.y;
    const auto add = [&](const auto&... in) { return op.add(state[0], row, value_of(in(row, result))...); };
    if (result < results && row < rows) state[0] = ins.apply(add);
  }
#pragma unroll 8
  for (int split = threadIdx.y; split < splits; split += blockDim.y) {
    state[0] = Op::merge(state[0], plan.partial[split * results + result]);
  }
  reduce_along_y<Op>(state, blockDim.y);
  if (threadIdx.y != 0 || result >= results) return;
  const int64_t group = result / cols;
  op.finish(group, op.group(group), result - group * cols, state[0]);
}

}  // namespace loops

template <class Op, class First, class... In>
void reduce_columns(const Op& op, int64_t groups, const View<First>& first, const View<In>&... in) {
  using namespace loops;
  using Ins = List<View<First>, View<In>...>;
  constexpr int N = kVectorWidth<First>, kWorthASecondLaunch = 1024;
  if (groups == 0 || first.cols == 0) return;
  const bool folds = Op::kWholeColumns && first.rows >= kWorthASecondLaunch && (is_dense(first) && ... && is_dense(in));
  const int fold = folds ? N / std::gcd(first.cols, N) : 1;
  const Ins ins = list(folded(first, fold), folded(in, fold)...);
  const int64_t cols = first.cols * fold, length = first.rows / fold / groups, vectors = ceil_div(cols, N);
  const bool aligned =
      cols % N == 0 && (has_aligned_rows<N>(ins.first()) && ... && has_aligned_rows<N>(folded(in, fold)));

  const int64_t bands = ceil_div(vectors, kWarp);
  const int width = static_cast<int>(ceil_div(vectors, bands));
  int threads_per_col = 1;
  while (2 * threads_per_col * width <= kBlock && threads_per_col * kRowsInFlight < length) threads_per_col *= 2;
  const int groups_per_block = static_cast<int>(std::min<int64_t>(kBlock / (width * threads_per_col), groups));
  const int64_t tiles = bands * ceil_div(groups, groups_per_block);
  // Choose the splits so that the blocks nearly fill one wave, or else two.
  const int64_t resident = 4 * current_gpu().sm_count;
  const int64_t wanted = tiles < resident ? (4 * tiles <= resident ? 1 : 2) * resident / tiles : 1;
  const int64_t splits =
      std::clamp<int64_t>(std::min(wanted, ceil_div(length, threads_per_col * kRowsPerThread)), 1, kMaxSplits / fold);

  const Workspace<typename Op::State> partial(splits * fold > 1 ? splits * groups * cols : 0);
  const ColumnPlan<typename Op::State> plan{groups,          cols, Divisor(bands), Divisor(splits),
                                            threads_per_col, fold, partial.data()};
  launch(aligned ? columns_kernel<true, N, Op, Ins> : columns_kernel<false, N, Op, Ins>, tiles * splits,
         dim3(width, threads_per_col * groups_per_block), 0, op, plan, ins);
  if (!partial.data()) return;
  const int merging = std::clamp(next_power_of_two(splits * fold / 8), 8, kBlock / 2);
  launch_dependent(finish_columns_kernel<Op, Ins>, ceil_div(groups * first.cols, kBlock / merging),
                   dim3(kBlock / merging, merging), 0, op, plan, list(first, in...));
}

}  // namespace nerv
