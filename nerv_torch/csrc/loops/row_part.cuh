// A part of a row in the registers of a team: four 16-byte vectors a thread, all in flight at once.
//
// The vectors are aligned in memory and not in the row, so the first and the last may stick out of it. What sticks out
// is replaced by padding, and is not stored. So any width moves in whole vectors, and no arithmetic needs a mask.
#pragma once

#include "loops/team.cuh"

namespace nerv {
namespace loops {

constexpr int kPartVectors = 4;

template <class T, int N>
using PartVectors = std::array<Vector<T, N>, kPartVectors>;

// Where a part lies. Offsets count from the column `origin`, and those in [begin, end) are in the row.
template <int N>
struct PartPlace {
  int64_t row, origin;
  int begin, end;

  template <class T>
  __device__ __forceinline__ PartPlace(const View<T>& m, int64_t row, int64_t part) : row(row) {
    const int length = blockDim.x * kPartVectors * N;
    const int misalignment = m ? reinterpret_cast<uintptr_t>(m.row(row)) / sizeof(T) % N : 0;
    origin = part * length - misalignment;
    begin = part == 0 ? misalignment : 0;
    end = static_cast<int>(std::min<int64_t>(m.cols - origin, length));
  }

  __device__ __forceinline__ int offset(int v) const { return (v * blockDim.x + threadIdx.x) * N; }
  __device__ __forceinline__ bool holds(int offset) const { return begin <= offset && offset < end; }
  __device__ __forceinline__ bool holds_vector(int v) const {
    return (v > 0 || begin <= offset(v)) && offset(v) + N <= end;
  }

  template <class T>
  __device__ __forceinline__ bool is_aligned(const View<T>& m) const {
    return m.col_stride == 1 && VectorOf<T, N>::fits(m.row(row) + origin);
  }

  // A vector that sticks out of its row is still read whole, unless the part sticks out of the matrix.
  template <class T>
  __device__ __forceinline__ PartVectors<T, N> load(const View<const T>& m) const {
    PartVectors<T, N> vectors{};
    const T* const base = m.row(row) + origin;
    if (is_aligned(m) && m.data <= base && base + ((end + N - 1) & -N) <= m.row(m.rows - 1) + m.cols) {
      NERV_UNROLL
      for (int v = 0; v < kPartVectors; ++v) {
        if (offset(v) < end) vectors[v].load(base + offset(v));
      }
    } else {
      NERV_UNROLL
      for (int v = 0; v < kPartVectors; ++v) {
        const T* at = &m(row, origin + offset(v) - 1);
        vectors[v].generate([&](int k) { return at += m.col_stride, holds(offset(v) + k) ? *at : T{}; });
      }
    }
    return vectors;
  }

  template <class T>
  __device__ __forceinline__ PartVectors<T, N> padded(PartVectors<T, N> vectors, T padding) const {
    NERV_UNROLL
    for (int v = 0; v < kPartVectors; ++v) {
      if (holds_vector(v)) continue;
      const Vector<T, N> whole = vectors[v];
      const unsigned kept = kept_elements(v);
      vectors[v].generate([&](int k) { return kept >> k & 1 ? whole.element(k) : padding; });
    }
    return vectors;
  }

  template <class T>
  __device__ __forceinline__ void store(const View<T>& m, bool aligned, int v, const Vector<T, N>& vector) const {
    if (aligned && holds_vector(v)) return vector.store(m.row(row) + origin + offset(v));
    const unsigned kept = kept_elements(v);
    T* at = &m(row, origin + offset(v));
    NERV_UNROLL
    for (int k = 0; k < N; ++k, at += m.col_stride) {
      if (kept >> k & 1) *at = vector.element(k);
    }
  }

 private:
  // A bit for each element of vector v that is in the row.
  __device__ __forceinline__ unsigned kept_elements(int v) const {
    const unsigned before_end = (1u << clamp(end - offset(v), 0, N)) - 1;
    return v == 0 && threadIdx.x == 0 ? before_end & ~0u << begin : before_end;
  }
};

template <int N, class First, class... Rest>
struct RowPart {
  PartPlace<N> place;
  List<PartVectors<First, N>, PartVectors<Rest, N>...> inputs;
  Team team;

  template <class F>
  __device__ __forceinline__ auto call(const F& f, int v, int k) const {
    return inputs.apply([&](const auto&... vectors) { return f(vectors[v][k]...); });
  }

  template <class F>
  __device__ __forceinline__ auto sum(const F& f) {
    auto total = call(f, 0, 0);
    NERV_UNROLL
    for (int i = 1; i < kPartVectors * N; ++i) total += call(f, i / N, i % N);
    return team.reduce(total, decltype(total){0}, [](auto a, auto b) { return a + b; });
  }

  __device__ __forceinline__ auto maximum(bool locate) {
    using A = Value<First>;
    const PartVectors<First, N>& vectors = inputs.first();
    A largest[kPartVectors], own = -kInfinity<A>;
    NERV_UNROLL
    for (int v = 0; v < kPartVectors; ++v) own = max_or_nan(own, largest[v] = vectors[v].largest());
    Maximum<A> top{team.reduce(own, -kInfinity<A>, Largest{}), 0};
    if (!locate) return top;

    int offset = INT32_MAX;
    if (top.is(own)) {
      Vector<First, N> holder = vectors[kPartVectors - 1];
      int number = kPartVectors - 1, hit = N - 1;
      NERV_UNROLL
      for (int v = kPartVectors - 2; v >= 0; --v) {
        if (top.is(largest[v])) holder = vectors[v], number = v;
      }
      NERV_UNROLL
      for (int k = N - 2; k >= 0; --k) hit = top.is(holder[k]) ? k : hit;
      offset = place.offset(number) + hit;
    }
    // Padding is the maximum only of a row that is all minus infinity, whose first column it then stands for.
    top.col = place.origin + std::max(place.begin, team.reduce(offset, INT32_MAX, Least{}));
    return top;
  }
};

}  // namespace loops
}  // namespace nerv
