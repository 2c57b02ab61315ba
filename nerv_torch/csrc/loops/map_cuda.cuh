// The GPU side of map.h. A thread takes two 16-byte vectors of the first output, a block's width apart, and issues the
// loads of both before it computes. An operand that is aligned otherwise, such as a bias, comes element by element.
#pragma once

#include "loops/sweep.cuh"

namespace nerv {
namespace loops {

template <class T, int N, class Results>
__device__ __forceinline__ void store_nth(const Operand<T, N>& out, Spot spot, const Results& results, int n) {
  if (out.absent()) return;
  Vector<T, N> vector;
  vector.generate([&](int k) { return nth(results[k], n); });
  out.store(spot, vector);
}

template <int N, class F, class Outs, class Loaded>
__device__ __forceinline__ void map_vector(const F& f, Spot spot, const Outs& outs, const Loaded& loaded) {
  const auto result = [&](int k) {
    const int64_t index = spot.index + (k < spot.count ? k : 0);  // `f` may read memory by it
    return loaded.apply([&](const auto&... vectors) { return evaluate(f, index, vectors[k]...); });
  };
  decltype(result(0)) results[N];
  NERV_UNROLL
  for (int k = 0; k < N; ++k) results[k] = result(k);
  int n = 0;
  outs.apply([&](const auto&... out) { (store_nth(out, spot, results, n++), ...); });
}

template <int N, class F, class Outs, class Ins>
__global__ void __launch_bounds__(kBlock)
    map_kernel(const F f, const Sweep<N> sweep, const bool placed, const Outs outs, const Ins ins) {
  const int64_t vector = int64_t{blockIdx.x} * 2 * kBlock + threadIdx.x;
  if (vector >= sweep.vectors) return;
  const bool both = vector + kBlock < sweep.vectors;
  const Spot first = sweep.at(vector, placed), second = sweep.at(both ? vector + kBlock : vector, placed);
  await_earlier_kernels();
  const auto load = [&](Spot spot) { return ins.apply([&](const auto&... in) { return list(in.load(spot)...); }); };
  const auto first_loaded = load(first), second_loaded = load(second);
  const F ready = prepared(f);
  map_vector<N>(ready, first, outs, first_loaded);
  if (both) map_vector<N>(ready, second, outs, second_loaded);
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
  launch_early(map_kernel<N, F, List<Operand<Out, N>...>, List<Operand<In, N>...>>, ceil_div(sweep.vectors, 2 * kBlock),
               kBlock, f, sweep, to.apply(any_placed) || from.apply(any_placed), to, from);
}

}  // namespace nerv
