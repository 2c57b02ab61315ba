// The reductions of rows.h, over a row, or part of one, that a group of threads has copied to shared memory.
//
// The row is stored as vectors that are aligned in global memory, wherever the row starts. The few elements before the
// first vector and after the last are the edges, and each goes to one thread's register. So any width moves in whole
// vectors, and no arithmetic needs a mask.
#pragma once

#include "loops/block_reduce.cuh"

namespace nerv {
namespace loops {

// More would lower the occupancy too far. With less, a thread's fixed cost for each row dominates.
constexpr int kSharedBytesPerThread = 192;

// Offsets count from the column `origin`. The vectors cover [0, body), and vectors and edges together [begin, end).
struct Columns {
  int64_t origin;
  int begin, body, end;

  __device__ __forceinline__ int edge() const {
    const int offset = begin + threadIdx.x;
    return offset < 0 ? offset : offset + body;
  }
  __device__ __forceinline__ bool has_edge() const { return edge() < end; }
};

// One input of a row: its vectors in shared memory, and this thread's edge element, or the padding value if it has
// none.
template <class T, int N>
struct SharedOperand {
  const Vector<T, N>* vectors;
  T edge;

  __device__ __forceinline__ Vector<T, N> operator[](int number) const { return vectors[number]; }
};

// A Layout derives from Columns and adds `each_vector(visit)`, which strides over the vectors from number threadIdx.x.
template <class Layout, int N, class First, class... Rest>
struct SharedRow {
  Layout layout;
  List<SharedOperand<First, N>, SharedOperand<Rest, N>...> inputs;
  typename Layout::Threads group;

  template <class F>
  __device__ __forceinline__ auto of_edge(const F& f) const {
    return inputs.apply([&](const auto&... operand) { return f(value_of(operand.edge)...); });
  }

  // Loads vector `number` of each input, and returns a function from k to `f` of their elements k.
  template <class F>
  __device__ __forceinline__ auto of_vector(const F& f, int number) const {
    const auto vectors = inputs.apply([&](const auto&... operand) { return list(operand[number]...); });
    return [vectors, &f](int k) { return vectors.apply([&](const auto&... vector) { return f(vector[k]...); }); };
  }

  template <class F>
  __device__ __forceinline__ auto sum(const F& f) {
    using S = decltype(of_edge(f));
    S total = Layout::kHasEdges ? of_edge(f) : S{0};
    layout.each_vector([&](int number) {
      const auto term = of_vector(f, number);
      S terms = term(0);
      NERV_UNROLL
      for (int k = 1; k < N; ++k) terms += term(k);
      total += terms;
    });
    return group.reduce(total, S{0}, [](S a, S b) { return a + b; });
  }

  __device__ __forceinline__ auto maximum(bool locate) {
    using A = Value<First>;
    const SharedOperand<First, N>& operand = inputs.first();
    const A edge = value_of(operand.edge);
    A own = -kInfinity<A>;
    const auto of_group = [&] { return Maximum<A>{group.reduce(max_or_nan(own, edge), -kInfinity<A>, MaxOp{}), 0}; };
    if (!locate) {
      layout.each_vector([&](int number) { own = max_or_nan(own, operand[number].largest()); });
      return of_group();
    }

    int best = threadIdx.x;
    layout.each_vector([&](int number) {
      const A largest = operand[number].largest();
      if (beats(largest, own)) own = largest, best = number;
    });
    Maximum<A> top = of_group();
    int offset = layout.has_edge() && top.is(edge) ? layout.edge() : INT32_MAX;
    if (best * N < layout.body && top.is(own)) {
      const Vector<First, N> best_vector = operand[best];
      int hit = N - 1;
      NERV_UNROLL
      for (int k = N - 2; k >= 0; --k) hit = top.is(best_vector[k]) ? k : hit;
      offset = std::min(offset, best * N + hit);
    }
    top.col = layout.origin + group.reduce(offset, INT32_MAX, MinOp{});
    return top;
  }

  // Vector `number` of the output row.
  template <class Writer>
  __device__ __forceinline__ Vector<First, N> written(const Writer& writer, int number) const {
    Vector<First, N> vector;
    vector.generate(of_vector(writer, number));
    return vector;
  }

  // Calls `set(offset, element)` for the edges and for the writer's special column. The vectors must be stored first.
  template <class Writer, class Set>
  __device__ __forceinline__ void write_rest(const Writer& writer, const Set& set) const {
    if (layout.has_edge()) set(layout.edge(), static_cast<First>(of_edge(writer)));
    if constexpr (kHasSpecialColumn<Writer>) group.synchronize();
    if (threadIdx.x != 0) return;
    with_special_column(writer, layout.origin + layout.begin, layout.end - layout.begin,
                        [&](int offset, auto value) { set(layout.begin + offset, static_cast<First>(value)); });
  }
};

}  // namespace loops
}  // namespace nerv
