// The reductions of rows.h, over columns that a team of threads holds in shared memory.
//
// They are held as vectors, which are aligned in memory and not in the row. The few elements before the first and after
// the last, the edges, go to one thread each. So any width moves in whole vectors, and no arithmetic needs a mask.
#pragma once

#include "loops/team.cuh"

namespace nerv {
namespace loops {

// More would leave an SM too few threads. With less, what each spends on a row shows.
constexpr int kHeldBytesPerThread = 192;

// Offsets count from the column `origin`. Vectors fill [0, body), and with the edges [begin, end).
struct Columns {
  int64_t origin;
  int begin, body, end;

  __device__ __forceinline__ int edge() const {
    const int offset = begin + threadIdx.x;
    return offset < 0 ? offset : offset + body;
  }
  __device__ __forceinline__ bool has_edge() const { return edge() < end; }
};

// One input: the team's vectors, and this thread's edge or else padding.
template <class T, int N>
struct Held {
  const Vector<T, N>* vectors;
  T edge;

  __device__ __forceinline__ Vector<T, N> operator[](int number) const { return vectors[number]; }
};

// A Place is Columns with `each_vector(visit)`, which visits vector number threadIdx.x and this thread's later ones.
template <class Place, int N, class First, class... Rest>
struct HeldRow {
  Place place;
  List<Held<First, N>, Held<Rest, N>...> inputs;
  typename Place::Threads team;

  template <class F>
  __device__ __forceinline__ auto of_edge(const F& f) const {
    return inputs.apply([&](const auto&... held) { return f(value_of(held.edge)...); });
  }

  // The function that gives `f` of element k of each input's vector.
  template <class F>
  __device__ __forceinline__ auto of_vector(const F& f, int number) const {
    const auto vectors = inputs.apply([&](const auto&... held) { return list(held[number]...); });
    return [vectors, &f](int k) { return vectors.apply([&](const auto&... vector) { return f(vector[k]...); }); };
  }

  template <class F>
  __device__ __forceinline__ auto sum(const F& f) {
    using S = decltype(of_edge(f));
    S total = Place::kHasEdges ? of_edge(f) : S{0};
    place.each_vector([&](int number) {
      const auto term = of_vector(f, number);
      S terms = term(0);
      NERV_UNROLL
      for (int k = 1; k < N; ++k) terms += term(k);
      total += terms;
    });
    return team.reduce(total, S{0}, [](S a, S b) { return a + b; });
  }

  __device__ __forceinline__ auto maximum(bool locate) {
    using A = Value<First>;
    const Held<First, N>& held = inputs.first();
    const A edge = value_of(held.edge);
    A own = -kInfinity<A>;
    const auto of_team = [&] { return Maximum<A>{team.reduce(max_or_nan(own, edge), -kInfinity<A>, Largest{}), 0}; };
    if (!locate) {
      place.each_vector([&](int number) { own = max_or_nan(own, held[number].largest()); });
      return of_team();
    }

    int best = threadIdx.x;
    place.each_vector([&](int number) {
      const A largest = held[number].largest();
      if (beats(largest, own)) own = largest, best = number;
    });
    Maximum<A> top = of_team();
    int offset = place.has_edge() && top.is(edge) ? place.edge() : INT32_MAX;
    if (best * N < place.body && top.is(own)) {
      const Vector<First, N> holder = held[best];
      int hit = N - 1;
      NERV_UNROLL
      for (int k = N - 2; k >= 0; --k) hit = top.is(holder[k]) ? k : hit;
      offset = std::min(offset, best * N + hit);
    }
    top.col = place.origin + team.reduce(offset, INT32_MAX, Least{});
    return top;
  }

  // A vector of the new row.
  template <class Writer>
  __device__ __forceinline__ Vector<First, N> written(const Writer& writer, int number) const {
    Vector<First, N> vector;
    vector.generate(of_vector(writer, number));
    return vector;
  }

  // Once the vectors are stored, calls `set(offset, element)` for the edges and the writer's exception.
  template <class Writer, class Set>
  __device__ __forceinline__ void write_rest(const Writer& writer, const Set& set) const {
    if (place.has_edge()) set(place.edge(), static_cast<First>(of_edge(writer)));
    if constexpr (kHasException<Writer>) team.synchronize();
    if (threadIdx.x != 0) return;
    with_exception(writer, place.origin + place.begin, place.end - place.begin,
                   [&](int offset, auto value) { set(place.begin + offset, static_cast<First>(value)); });
  }
};

}  // namespace loops
}  // namespace nerv
