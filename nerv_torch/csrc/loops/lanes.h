// N adjacent elements at once: one vectorised access by one GPU thread, or one SIMD register on the CPU. A lane here is
// one of those N elements, and not a thread of a warp.
//
//   const auto x = read<N>(from);
//   write(to, lanes<N>([&](int k) { return 2 * x[k]; }));
#pragma once

#include "loops/values.h"

#ifdef __CUDACC__
#include "loops/unaligned.cuh"
#else
#include "loops/simd.h"
#endif

namespace nerv {

// Calls `body(k)` for each lane.
template <int N, class Body>
NERV_HD void each_lane(const Body& body) {
#ifdef __CUDA_ARCH__
#pragma unroll
#elif !defined(__CUDACC__)
#pragma omp simd
#endif
  for (int k = 0; k < N; ++k) body(k);
}

template <class V, int N>
struct Lanes : Pack<V, N> {
  NERV_HD V operator[](int k) const { return this->at[k]; }

#ifndef __CUDACC__
  // g++ would copy in halves of a register, and the next whole load would stall on those two stores.
  Lanes() = default;
  NERV_HD Lanes(const Lanes& other) { *this = other; }
  NERV_HD void operator=(const Lanes& other) {
    each_lane<N>([&](int k) { this->at[k] = other.at[k]; });
  }
#endif
};

template <int N, class F>
NERV_HD auto lanes(const F& f) {
  Lanes<decltype(f(0)), N> result;
  each_lane<N>([&](int k) { result.at[k] = f(k); });
  return result;
}

template <int N, class V>
NERV_HD Lanes<V, N> all_lanes(V value) {
  return lanes<N>([value](int) { return value; });
}

// The Values of the first `count` elements, then zeros. The address may have any alignment.
template <int N, class T>
NERV_HD auto read(const T* from, int count = N) {
#ifdef __CUDACC__
  if constexpr (N > 1) {
    loops::Vector<T, N> vector;
    if (count >= N && vector.fits(from)) {
      vector.load(from);
    } else if (count >= N) {
      loops::Unaligned<T, N> words;
      words.load(from);
      vector = words.vector();
    } else {
      vector.generate([&](int k) { return k < count ? from[k] : T{}; });
    }
    return vector;
  } else
#endif
  {
    if (count >= N) return lanes<N>([from](int k) { return static_cast<Value<T>>(from[k]); });
    return lanes<N>([=](int k) { return k < count ? static_cast<Value<T>>(from[k]) : 0; });
  }
}

// Calls `use(j, k, first[j * step + k])` for j below `count` in rising order, and each lane k.
template <int N, class T, class Use>
NERV_HD void read_strided(const T* first, int64_t step, int count, const Use& use, int lane_count = N) {
#ifdef __CUDACC__
  constexpr int kInFlight = N == 1 ? 12 : 4;
  // A single element is not converted yet: that would stall until its load returns.
  const auto fetch = [lane_count](const T* from) {
    if constexpr (N == 1) {
      return std::array<T, 1>{lane_count > 0 ? *from : T{}};
    } else {
      return read<N>(from, lane_count);
    }
  };
#pragma unroll 1
  for (int j = 0; j < count; j += kInFlight) {
    decltype(fetch(first)) terms[kInFlight];
    each_lane<kInFlight>([&](int n) {
      if (j + n < count) terms[n] = fetch(first);
      first += step;
    });
    each_lane<kInFlight>([&](int n) {
      if (j + n < count) each_lane<N>([&](int k) { use(j + n, k, value_of(terms[n][k])); });
    });
  }
#else
  for (int j = 0; j < count; ++j) {
    const auto terms = read<N>(first + j * step, lane_count);
    each_lane<N>([&](int k) { use(j, k, terms[k]); });
  }
#endif
}

template <class T, class V, int N>
NERV_HD void write(T* to, const Lanes<V, N>& values, int count = N) {
#ifdef __CUDACC__
  if constexpr (N > 1) {
    loops::Vector<T, N> vector;
    vector.generate([&](int k) { return values[k]; });
    if (count >= N && vector.fits(to)) return vector.store(to);
  }
#else
  if (count >= N) return each_lane<N>([&](int k) { assign(to[k], values[k]); });
#endif
  each_lane<N>([&](int k) {
    if (k < count) to[k] = static_cast<T>(values[k]);
  });
}

}  // namespace nerv
