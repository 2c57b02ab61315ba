// The GPU side of map.h. A thread handles a stack: K vectors of 16 bytes of the first output, a fixed distance apart.
// It issues all their loads before it computes. If an operand needs a row and column, the K vectors lie in the same
// columns, so one division and one load of a bias serve them all.
#pragma once

#include <numeric>

#include "loops/operand.cuh"

namespace nerv {
namespace loops {

// Calls `store(out, vector)` with the results for each output that is present.
template <int N, class F, class Outs, class Loaded, class Store>
__device__ __forceinline__ void map_vector(const F& f, VectorPosition position, const Outs& outs, const Loaded& loaded,
                                           const Store& store) {
  const auto result = [&](int k) {
    const int64_t index = position.index + (k < position.count ? k : 0);  // `f` may read memory by it
    return loaded.apply([&](const auto&... vectors) { return evaluate(f, index, vectors[k]...); });
  };
  decltype(result(0)) results[N];
  NERV_UNROLL
  for (int k = 0; k < N; ++k) results[k] = result(k);
  int n = 0;
  const auto finish = [&](const auto& out) {
    decltype(out.load(position)) vector;
    vector.generate([&](int k) { return nth(results[k], n); });
    if (!out.absent()) store(out, vector);
    ++n;
  };
  outs.apply([&](const auto&... out) { (finish(out), ...); });
}

// A thread takes a stack of K vectors, `spacing` vectors apart.
template <int N>
struct MapPlan {
  VectorGrid<N> grid;
  bool with_row_col;
  Displacement displacement;
  int64_t spacing, starts;  // in vectors; every stack begins below `starts`
  int per_block;
  int64_t whole_before, whole_cols;  // a stack that begins below both needs no bounds checks
};

template <int N, int K, class F, class Outs, class Ins>
__global__ void __launch_bounds__(kBlock) map_kernel(const F f, const MapPlan<N> plan, const Outs outs, const Ins ins) {
  int64_t vector = int64_t{blockIdx.x} * plan.per_block + threadIdx.x;
  if (vector >= plan.starts) return;
  VectorPosition position = plan.grid.at(vector, plan.with_row_col);
  wait_for_prior_grid();

  if (vector < plan.whole_before && position.col < plan.whole_cols && position.count == N) {
    const auto stacks = ins.apply([&](const auto&... in) {
      return List<decltype(in.template load_stack<K>(position, plan.displacement))...>{
          {in.template load_stack<K>(position, plan.displacement)}...};
    });
    const F ready = prepared(f);
    NERV_UNROLL
    for (int n = 0; n < K; ++n) {
      const VectorPosition own{position.index + n * plan.displacement.elements, 0, 0, N, N};
      map_vector<N>(
          ready, own, outs, stacks.apply([&](const auto&... stack) { return list(stack[n]...); }),
          [&](const auto& out, const auto& results) { out.store_below(position, plan.displacement, n, results); });
    }
    return;
  }

#pragma unroll 1
  for (int n = 1;; ++n) {
    const auto loaded = ins.apply([&](const auto&... in) { return list(in.load(position)...); });
    map_vector<N>(prepared(f), position, outs, loaded,
                  [&](const auto& out, const auto& results) { out.store(position, results); });
    if (n == K || (vector += plan.spacing) >= plan.grid.vectors) return;
    position = plan.grid.at(vector, plan.with_row_col);
  }
}

template <int K, int N>
MapPlan<N> plan_map(const VectorGrid<N>& grid, bool with_row_col, bool stacks) {
  MapPlan<N> plan{grid, with_row_col, {}, grid.vectors, grid.vectors, kBlock, 0, INT64_MAX};
  if (grid.vectors <= 4 * current_gpu().sm_count * kBlock) return plan;  // too few to fill the GPU in stacks

  const int64_t rows = grid.elements / grid.cols;
  if (with_row_col && rows >= 32 * N) {
    // The matrix is cut into K slabs that begin on a cache line, or with few rows at least on a vector.
    const int64_t line = !grid.flat ? 1 : rows < 1024 * N ? N : 8 * N;
    const int64_t slab = round_up(ceil_div(rows, K), line / std::gcd(grid.cols, line));
    plan.displacement = {slab * grid.cols, slab, 0};
    plan.starts = plan.spacing = grid.flat ? slab * grid.cols / N : slab * grid.per_row.value();
  } else {
    plan.displacement = {kBlock * N, 0, kBlock * N};
    plan.spacing = kBlock, plan.per_block = K * kBlock;
    if (with_row_col) plan.whole_cols = grid.cols - (K - 1) * kBlock * N - (N - 1);
  }
  if (stacks) plan.whole_before = (grid.flat ? grid.elements / N : grid.vectors) - (K - 1) * plan.spacing;
  return plan;
}

}  // namespace loops

template <class F, class Indices, class... Out, class... In>
void map(const F& f, const ListOf<Indices, View<Out>...>& outs, const View<In>&... in) {
  using namespace loops;
  constexpr int N = kVectorWidth<decltype(*outs.first().data)>;
  const VectorGrid<N> grid(outs.first().rows, outs.first().cols, is_dense(outs.first()));
  const auto to = outs.apply([&](const View<Out>&... out) { return list(Operand<Out, N>(out, grid)...); });
  const auto from = list(Operand<In, N>(in, grid)...);
  const auto any_needs_row_col = [](const auto&... operands) { return (operands.needs_row_col() || ...); };
  const bool stacks = to.apply([](const auto&... out) { return (out.stores_stacks() && ...); }) &&
                      from.apply([](const auto&... each) { return (each.loads_stacks() && ...); });
  constexpr int K = sizeof...(In) <= 2 ? 4 : 2;
  const MapPlan<N> plan = plan_map<K>(grid, to.apply(any_needs_row_col) || from.apply(any_needs_row_col), stacks);
  launch_dependent(map_kernel<N, K, F, List<Operand<Out, N>...>, List<Operand<In, N>...>>,
                   ceil_div(plan.starts, plan.per_block), kBlock, 0, f, plan, to, from);
}

}  // namespace nerv
