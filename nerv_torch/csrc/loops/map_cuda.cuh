// The GPU side of map.h. A thread takes a stack of 16-byte vectors of the first output, and issues all their loads
// before it computes. Where it matters they lie in the same columns, so one division and one read of a bias serve all.
#pragma once

#include <numeric>

#include "loops/sweep.cuh"

namespace nerv {
namespace loops {

// Calls `store(out, vector)` with the results for each output that is present.
template <int N, class F, class Outs, class Loaded, class Store>
__device__ __forceinline__ void map_vector(const F& f, Spot spot, const Outs& outs, const Loaded& loaded,
                                           const Store& store) {
  const auto result = [&](int k) {
    const int64_t index = spot.index + (k < spot.count ? k : 0);  // `f` may read memory by it
    return loaded.apply([&](const auto&... vectors) { return evaluate(f, index, vectors[k]...); });
  };
  decltype(result(0)) results[N];
  NERV_UNROLL
  for (int k = 0; k < N; ++k) results[k] = result(k);
  int n = 0;
  const auto finish = [&](const auto& out) {
    decltype(out.load(spot)) vector;
    vector.generate([&](int k) { return nth(results[k], n); });
    if (!out.absent()) store(out, vector);
    ++n;
  };
  outs.apply([&](const auto&... out) { (finish(out), ...); });
}

// A thread takes a stack of K vectors, `spacing` vectors apart.
template <int N>
struct MapPlan {
  Sweep<N> sweep;
  bool placed;
  Drop drop;
  int64_t spacing, starts;  // stacks begin below `starts`
  int per_block;
  int64_t whole_before, whole_cols;  // a stack that begins below both can be moved as one
};

template <int N, int K, class F, class Outs, class Ins>
__global__ void __launch_bounds__(kBlock) map_kernel(const F f, const MapPlan<N> plan, const Outs outs, const Ins ins) {
  int64_t vector = int64_t{blockIdx.x} * plan.per_block + threadIdx.x;
  if (vector >= plan.starts) return;
  Spot spot = plan.sweep.at(vector, plan.placed);
  wait_for_prior_grid();

  if (vector < plan.whole_before && spot.col < plan.whole_cols && spot.count == N) {
    const auto stacks = ins.apply([&](const auto&... in) {
      return List<decltype(in.template load_stack<K>(spot, plan.drop))...>{
          {in.template load_stack<K>(spot, plan.drop)}...};
    });
    const F ready = prepared(f);
    NERV_UNROLL
    for (int n = 0; n < K; ++n) {
      const Spot own{spot.index + n * plan.drop.elements, 0, 0, N, N};
      map_vector<N>(ready, own, outs, stacks.apply([&](const auto&... stack) { return list(stack[n]...); }),
                    [&](const auto& out, const auto& results) { out.store_below(spot, plan.drop, n, results); });
    }
    return;
  }

#pragma unroll 1
  for (int n = 1;; ++n) {
    const auto loaded = ins.apply([&](const auto&... in) { return list(in.load(spot)...); });
    map_vector<N>(prepared(f), spot, outs, loaded,
                  [&](const auto& out, const auto& results) { out.store(spot, results); });
    if (n == K || (vector += plan.spacing) >= plan.sweep.vectors) return;
    spot = plan.sweep.at(vector, plan.placed);
  }
}

template <int K, int N>
MapPlan<N> plan_map(const Sweep<N>& sweep, bool placed, bool stacks) {
  MapPlan<N> plan{sweep, placed, {}, sweep.vectors, sweep.vectors, kBlock, 0, INT64_MAX};
  if (sweep.vectors <= 4 * current_gpu().sm_count * kBlock) return plan;  // too few to fill the GPU in stacks

  const int64_t rows = sweep.elements / sweep.cols;
  if (placed && rows >= 32 * N) {
    // The matrix is cut into K slabs that begin on a cache line, or with few rows at least on a vector.
    const int64_t line = !sweep.flat ? 1 : rows < 1024 * N ? N : 8 * N;
    const int64_t slab = round_up(ceil_div(rows, K), line / std::gcd(sweep.cols, line));
    plan.drop = {slab * sweep.cols, slab, 0};
    plan.starts = plan.spacing = sweep.flat ? slab * sweep.cols / N : slab * sweep.per_row.value();
  } else {
    plan.drop = {kBlock * N, 0, kBlock * N};
    plan.spacing = kBlock, plan.per_block = K * kBlock;
    if (placed) plan.whole_cols = sweep.cols - (K - 1) * kBlock * N - (N - 1);
  }
  if (stacks) plan.whole_before = (sweep.flat ? sweep.elements / N : sweep.vectors) - (K - 1) * plan.spacing;
  return plan;
}

}  // namespace loops

template <class F, class Indices, class... Out, class... In>
void map(const F& f, const Slots<Indices, View<Out>...>& outs, const View<In>&... in) {
  using namespace loops;
  constexpr int N = kVectorWidth<decltype(*outs.first().data)>;
  const Sweep<N> sweep(outs.first().rows, outs.first().cols, is_dense(outs.first()));
  const auto to = outs.apply([&](const View<Out>&... out) { return list(Operand<Out, N>(out, sweep)...); });
  const auto from = list(Operand<In, N>(in, sweep)...);
  const auto any_placed = [](const auto&... operands) { return (operands.needs_place() || ...); };
  const bool stacks = to.apply([](const auto&... out) { return (out.stores_stacks() && ...); }) &&
                      from.apply([](const auto&... each) { return (each.loads_stacks() && ...); });
  constexpr int K = sizeof...(In) <= 2 ? 4 : 2;
  const MapPlan<N> plan = plan_map<K>(sweep, to.apply(any_placed) || from.apply(any_placed), stacks);
  launch_dependent(map_kernel<N, K, F, List<Operand<Out, N>...>, List<Operand<In, N>...>>,
                   ceil_div(plan.starts, plan.per_block), kBlock, 0, f, plan, to, from);
}

}  // namespace nerv
