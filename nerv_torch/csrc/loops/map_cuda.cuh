// The GPU side of map.h. A thread takes two 16-byte vectors of the first output, a block's width apart, and loads all
// their operands before it computes. An operand that is laid out otherwise, such as a bias, goes element by element.
#pragma once

#include "loops/vector.cuh"

namespace nerv {
namespace loops {

constexpr int kMapVectors = 2;

template <int N, class T, class Results>
__device__ __forceinline__ void store_nth(const View<T>& out, Spot spot, const Results& results, int n) {
  if (!out) return;
  Vector<T, N> vector;
  vector.generate([&](int k) { return nth(results[k], n); });
  store(out, spot, vector);
}

template <int N, class T>
__device__ __forceinline__ auto load_all(const View<T>& in, const Spot (&spots)[kMapVectors]) {
  std::array<VectorOf<T, N>, kMapVectors> vectors;
  NERV_UNROLL
  for (int v = 0; v < kMapVectors; ++v) vectors[v] = load<N>(in, spots[v]);
  return vectors;
}

template <int N, class F, class Outs, class... In>
__global__ void __launch_bounds__(kBlock) map_kernel(const F f, const Sweep<N> sweep, const Outs outs, View<In>... in) {
  Spot spots[kMapVectors];
  NERV_UNROLL
  for (int v = 0; v < kMapVectors; ++v)
    spots[v] = sweep[(int64_t{blockIdx.x} * kMapVectors + v) * kBlock + threadIdx.x];
  const List<std::array<VectorOf<In, N>, kMapVectors>...> loaded{{load_all<N>(in, spots)}...};
  const F ready = prepared(f);

  NERV_UNROLL
  for (int v = 0; v < kMapVectors; ++v) {
    const auto result = [&](int k) {
      const int64_t index = spots[v].row * sweep.cols + spots[v].col + k;
      return loaded.apply([&](const auto&... vectors) { return evaluate(ready, index, vectors[v][k]...); });
    };
    decltype(result(0)) results[N];
    NERV_UNROLL
    for (int k = 0; k < N; ++k) results[k] = result(k);
    int n = 0;
    outs.apply([&](const auto&... out) { (store_nth<N>(out, spots[v], results, n++), ...); });
  }
}

}  // namespace loops

template <class F, class Indices, class... Out, class... In>
void map(const F& f, const Slots<Indices, View<Out>...>& outs, const View<In>&... in) {
  using namespace loops;
  constexpr int N = kVectorWidth<decltype(*outs.first().data)>;
  const Sweep<N> sweep(outs.first());
  launch(map_kernel<N, F, Slots<Indices, View<Out>...>, In...>, ceil_div(sweep.vectors, kMapVectors * kBlock), kBlock,
         0, f, sweep, outs, in...);
}

}  // namespace nerv
