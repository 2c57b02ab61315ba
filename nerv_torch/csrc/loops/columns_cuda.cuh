// The GPU side of columns.h. A thread owns 16 bytes' worth of columns: one vector if the rows are aligned, and columns
// a block's width apart if not, which coalesces as well. `depth` threads take a group's rows in turn, four rows in
// flight each, and merge through shared memory. Short groups share a block. Long ones are cut into shares, which a
// second launch merges.
#pragma once

#include "loops/vector.cuh"

namespace nerv {
namespace loops {

constexpr int kRowsInFlight = 4, kRowsPerThread = 32, kMostShares = 1024;
constexpr int kMergeWidth = 8, kMergeDepth = kBlock / kMergeWidth;

template <class State>
struct ColumnPlan {
  int64_t groups, cols;
  Divisor bands, shares;
  int depth;  // a power of two
  bool aligned;
  State* partial;  // [shares, groups, cols]
};

// Merges each of N states over `depth` threads that are neighbours in y, into the first of them.
template <class Op, class State, int N>
__device__ __forceinline__ void merge_down(State (&states)[N], int depth) {
  __shared__ __align__(16) unsigned char board[N * kBlock * sizeof(State)];
  State* const own = reinterpret_cast<State*>(board) + threadIdx.y * blockDim.x + threadIdx.x;
  const int level = threadIdx.y & (depth - 1);
  for (int step = depth / 2; step > 0; step /= 2) {
    NERV_UNROLL
    for (int k = 0; k < N; ++k) {
      if (step <= level && level < 2 * step) own[k * kBlock] = states[k];
    }
    __syncthreads();
    NERV_UNROLL
    for (int k = 0; k < N; ++k) {
      if (level < step) states[k] = Op::merge(states[k], own[k * kBlock + step * blockDim.x]);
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
__device__ __forceinline__ void add_rows(const Op& op, State (&states)[N], Range positions, int depth, OwnColumns own,
                                         const View<In>&... in) {
  for (int64_t first = positions.begin; first < positions.end; first += kRowsInFlight * depth) {
    int64_t rows[kRowsInFlight];
    decltype(list(load_columns<kAligned, N>(in, 0, own)...)) loaded[kRowsInFlight];
    NERV_UNROLL
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (first + r * depth < positions.end) rows[r] = op.row(first + r * depth);
    }
    NERV_UNROLL
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (first + r * depth < positions.end) loaded[r] = list(load_columns<kAligned, N>(in, rows[r], own)...);
    }
    NERV_UNROLL
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (first + r * depth >= positions.end) break;
      NERV_UNROLL
      for (int k = 0; k < N; ++k) {
        states[k] = loaded[r].apply(
            [&](const auto&... values) { return op.add(states[k], rows[r], static_cast<Value<In>>(values[k])...); });
      }
    }
  }
}

template <int N, class Op, class... In>
__global__ void __launch_bounds__(kBlock)
    columns_kernel(const Op op, const ColumnPlan<typename Op::State> plan, View<In>... in) {
  const auto band = plan.bands.divide(blockIdx.x), share = plan.shares.divide(band.quotient);
  const int level = threadIdx.y & (plan.depth - 1);
  const int64_t group = (share.quotient * blockDim.y + threadIdx.y) >> (31 - __clz(plan.depth));

  OwnColumns own{band.remainder * blockDim.x * N + threadIdx.x * (plan.aligned ? N : 1),
                 plan.aligned ? 1 : static_cast<int>(blockDim.x), 0};
  NERV_UNROLL
  for (int k = 0; k < N; ++k) own.count += group < plan.groups && own.first + k * own.step < plan.cols;

  typename Op::State states[N];
  NERV_UNROLL
  for (int k = 0; k < N; ++k) states[k] = op.none();
  Range all{};
  if (own.count > 0) {
    all = op.group(group);
    Range positions = share_of(all, share.remainder, plan.shares.value());
    positions.begin += level;
    plan.aligned ? add_rows<true>(op, states, positions, plan.depth, own, in...)
                 : add_rows<false>(op, states, positions, plan.depth, own, in...);
  }
  merge_down<Op>(states, plan.depth);

  NERV_UNROLL
  for (int k = 0; k < N; ++k) {
    if (level != 0 || k >= own.count) break;
    const int64_t col = own.first + k * own.step;
    if (plan.partial) {
      plan.partial[(share.remainder * plan.groups + group) * plan.cols + col] = states[k];
    } else {
      op.finish(group, all, col, states[k]);
    }
  }
}

template <class Op>
__global__ void __launch_bounds__(kBlock)
    finish_columns_kernel(const Op op, const ColumnPlan<typename Op::State> plan) {
  const int64_t results = plan.groups * plan.cols, result = int64_t{blockIdx.x} * kMergeWidth + threadIdx.x;
  typename Op::State state[1] = {op.none()};
#pragma unroll 8
  for (int share = threadIdx.y; share < (result < results ? plan.shares.value() : 0); share += kMergeDepth) {
    state[0] = Op::merge(state[0], plan.partial[share * results + result]);
  }
  merge_down<Op>(state, kMergeDepth);
  if (threadIdx.y != 0 || result >= results) return;
  const int64_t group = result / plan.cols;
  op.finish(group, op.group(group), result - group * plan.cols, state[0]);
}

}  // namespace loops

template <class Op, class First, class... In>
void reduce_columns(const Op& op, int64_t groups, const View<First>& first, const View<In>&... in) {
  using namespace loops;
  constexpr int N = kVectorWidth<First>;
  if (groups == 0 || first.cols == 0) return;
  const int64_t length = first.rows / groups, vectors = ceil_div(first.cols, N);
  const int width = static_cast<int>(std::min<int64_t>(vectors, kWarp));
  int depth = 1;
  while (2 * depth * width <= kBlock && depth * kRowsInFlight < length) depth *= 2;
  const int groups_per_block = static_cast<int>(std::min<int64_t>(kBlock / (width * depth), groups));
  const int64_t bands = ceil_div(vectors, width), tiles = bands * ceil_div(groups, groups_per_block);
  const int64_t shares = std::clamp<int64_t>(
      std::min(16 * current_gpu().multiprocessors / tiles, ceil_div(length, depth * kRowsPerThread)), 1, kMostShares);

  const Workspace<typename Op::State> partial(shares > 1 ? shares * groups * first.cols : 0);
  const bool aligned = first.cols % N == 0 && (has_aligned_rows<N>(first) && ... && has_aligned_rows<N>(in));
  const ColumnPlan<typename Op::State> plan{groups, first.cols, Divisor(bands), Divisor(shares),
                                            depth,  aligned,    partial.data()};
  launch(columns_kernel<N, Op, First, In...>, tiles * shares, dim3(width, depth * groups_per_block), 0, op, plan, first,
         in...);
  if (shares == 1) return;
  launch(finish_columns_kernel<Op>, ceil_div(groups * first.cols, kMergeWidth), dim3(kMergeWidth, kMergeDepth), 0, op,
         plan);
}

}  // namespace nerv
