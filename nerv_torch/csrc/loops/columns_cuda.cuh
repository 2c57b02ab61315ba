// The GPU side of columns.h. A thread owns 16 bytes' worth of columns: one vector if the rows are aligned, and columns
// a block's width apart if not, which coalesces as well. `depth` threads take a group's rows in turn, four rows in
// flight each, and merge through shared memory. Short groups share a block. Long ones are cut into shares, which a
// second launch merges.
//
// A whole dense matrix of odd width is folded: `fold` rows side by side make one aligned row, whose blocks of columns
// the second launch merges as if they were more shares. It also adds the few rows that are left over.
#pragma once

#include <numeric>

#include "loops/vector.cuh"

namespace nerv {
namespace loops {

constexpr int kRowsInFlight = 4, kRowsPerThread = 32, kMostShares = 2048;

template <class State>
struct ColumnPlan {
  int64_t groups, cols;  // the columns of a folded row
  Divisor bands, shares;
  int depth, fold;  // powers of two
  State* partial;   // [shares, groups, cols]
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

template <bool kAligned, int N, class Op, class Ins>
__global__ void __launch_bounds__(kBlock)
    columns_kernel(const Op op, const ColumnPlan<typename Op::State> plan, const Ins ins) {
  const int above = plan.bands.small_quotient(blockIdx.x), band = blockIdx.x - above * plan.bands.value();
  const int tile = plan.shares.small_quotient(above), share = above - tile * plan.shares.value();
  const int level = threadIdx.y & (plan.depth - 1);
  const int64_t group = (int64_t{tile} * blockDim.y + threadIdx.y) >> (31 - __clz(plan.depth));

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
    Range positions = share_of(all, share, plan.shares.value());
    positions.begin += level;
    ins.apply([&](const auto&... in) { add_rows<kAligned>(op, states, positions, plan.depth, own, in...); });
  }
  merge_down<Op>(states, plan.depth);

  // The states shift through slot 0, which keeps them in registers with one copy of `finish`.
#pragma unroll 1
  for (int k = 0; k < (level == 0 ? own.count : 0); ++k) {
    const int64_t col = own.first + k * own.step;
    if (plan.partial) {
      plan.partial[(share * plan.groups + group) * plan.cols + col] = states[0];
    } else {
      op.finish(group, all, col, states[0]);
    }
    NERV_UNROLL
    for (int slot = 1; slot < N; ++slot) states[slot - 1] = states[slot];
  }
}

template <class Op, class Ins>
__global__ void __launch_bounds__(kBlock)
    finish_columns_kernel(const Op op, const ColumnPlan<typename Op::State> plan, const Ins ins) {
  const int64_t rows = ins.first().rows, cols = ins.first().cols;
  const int64_t results = plan.groups * cols, result = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int shares = result < results ? plan.shares.value() * plan.fold : 0;
  typename Op::State state[1] = {op.none()};
  wait_for_prior_grid();
  if constexpr (Op::kWholeColumns) {
    const int64_t row = (rows & -plan.fold) + threadIdx.y;
    const auto add = [&](const auto&... in) { return op.add(state[0], row, value_of(in(row, result))...); };
    if (result < results && row < rows) state[0] = ins.apply(add);
  }
#pragma unroll 8
  for (int share = threadIdx.y; share < shares; share += blockDim.y) {
    state[0] = Op::merge(state[0], plan.partial[share * results + result]);
  }
  merge_down<Op>(state, blockDim.y);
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
  int depth = 1;
  while (2 * depth * width <= kBlock && depth * kRowsInFlight < length) depth *= 2;
  const int groups_per_block = static_cast<int>(std::min<int64_t>(kBlock / (width * depth), groups));
  const int64_t tiles = bands * ceil_div(groups, groups_per_block);
  // One wave of blocks is best, if shares can nearly fill it.
  const int64_t resident = 4 * current_gpu().sm_count;
  const int64_t wanted = tiles < resident ? (4 * tiles <= resident ? 1 : 2) * resident / tiles : 1;
  const int64_t shares =
      std::clamp<int64_t>(std::min(wanted, ceil_div(length, depth * kRowsPerThread)), 1, kMostShares / fold);

  const Workspace<typename Op::State> partial(shares * fold > 1 ? shares * groups * cols : 0);
  const ColumnPlan<typename Op::State> plan{groups, cols, Divisor(bands), Divisor(shares), depth, fold, partial.data()};
  launch(aligned ? columns_kernel<true, N, Op, Ins> : columns_kernel<false, N, Op, Ins>, tiles * shares,
         dim3(width, depth * groups_per_block), 0, op, plan, ins);
  if (!partial.data()) return;
  const int merging = std::clamp(next_power_of_two(shares * fold / 8), 8, kBlock / 2);
  launch_dependent(finish_columns_kernel<Op, Ins>, ceil_div(groups * first.cols, kBlock / merging),
                   dim3(kBlock / merging, merging), 0, op, plan, list(first, in...));
}

}  // namespace nerv
