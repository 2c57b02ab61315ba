// map(f, out, in...): out(r, c) = f(in(r, c)...), over views of one shape and any strides and types.
//
// `f` takes and returns Values. An input may be a broadcast (every_row, every_col), may be absent and read as 0, and
// may be the output. There are three options:
//   - With `list(out...)` for `out`, `f` returns an array of one value for each. An absent output is skipped.
//   - If `f` takes a FlatIndex first, it gets the element's row-major position.
//   - If `f` has a method `prepare()`, each thread calls it once on its copy of `f`, to load settings.
#pragma once

#include <array>

#include "loops/values.h"

namespace nerv {

struct FlatIndex {
  int64_t value;
};

namespace loops {

template <class F, class = void>
constexpr bool kPrepares = false;
template <class F>
constexpr bool kPrepares<F, std::void_t<decltype(&F::prepare)>> = true;

template <class F>
NERV_HD F prepared(F f) {
  if constexpr (kPrepares<F>) f.prepare();
  return f;
}

template <class F, class... V>
NERV_HD auto evaluate(const F& f, int64_t index, V... values) {
  if constexpr (std::is_invocable_v<F, FlatIndex, V...>) {
    return f(FlatIndex{index}, values...);
  } else {
    return f(values...);
  }
}

template <class V>
NERV_HD V nth(V result, int) {
  return result;
}

template <class V, size_t N>
NERV_HD V nth(const std::array<V, N>& results, int n) {
  return results[n];
}

}  // namespace loops
}  // namespace nerv

#ifdef __CUDACC__
#include "loops/map_cuda.cuh"
#else
#include "loops/map_cpu.h"
#endif

namespace nerv {

template <class F, class Out, class... In>
void map(const F& f, const View<Out>& out, const View<In>&... in) {
  map(f, list(out), in...);
}

}  // namespace nerv
