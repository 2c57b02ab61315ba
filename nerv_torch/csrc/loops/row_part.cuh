// Copies a row, or part of one, to shared memory and writes the result back. With cp.async an SM keeps far more bytes
// in flight than its registers could hold, and a thread gets enough elements to amortise its fixed cost for each row.
#pragma once

#include "loops/shared_copy.cuh"
#include "loops/shared_row.cuh"

namespace nerv {
namespace loops {

// Part number `part` of a row, of `length` vectors at most. The first and the last part have the edges.
template <int N>
struct PartLayout : Columns {
  using Threads = ThreadGroup;
  static constexpr bool kHasEdges = true;
  int64_t row;

  template <class T>
  __device__ __forceinline__ PartLayout(const View<T>& m, int64_t row, int64_t part, int64_t parts, int length)
      : row(row) {
    const int head = m.col_stride == 1 ? unaligned_head(m.row(row), m.cols) : 0;
    const int64_t whole = (m.cols - head) & -N, skipped = part == 0 ? 0 : std::min(part * length * N, whole);
    origin = head + skipped;
    begin = part == 0 ? -head : 0;
    body = static_cast<int>(part == parts - 1 ? whole - skipped : std::min<int64_t>(whole - skipped, length * N));
    end = part == parts - 1 ? static_cast<int>(m.cols - origin) : body;
  }

  __device__ __forceinline__ int vectors() const { return static_cast<unsigned>(body) / N; }

  template <class Visit>
  __device__ __forceinline__ void each_vector(const Visit& visit) const {
#pragma unroll 1
    for (int number = threadIdx.x; number < vectors(); number += blockDim.x) visit(number);
  }

  // The address of offset 0.
  template <class T>
  __device__ __forceinline__ T* start(const View<T>& m) const {
    return &m(row, origin);
  }

  template <class T>
  __device__ __forceinline__ bool is_aligned(const View<T>& m) const {
    return m.col_stride == 1 && VectorOf<T, N>::fits(start(m));
  }

  // Issues the copies. `cp_async_wait_all` and a barrier of the group must follow before the vectors are read.
  template <class T>
  __device__ __forceinline__ SharedOperand<T, N> to_shared(const View<const T>& m, Vector<T, N>* buffer,
                                                           T padding) const {
    const T* const from = start(m);
    if (is_aligned(m)) {
      if (blockDim.x >= 8)
        buffer = reinterpret_cast<Vector<T, N>*>(aligned_like(from, reinterpret_cast<unsigned char*>(buffer)));
      for_vectors_by_cache_line<4>(from, vectors(), threadIdx.x, blockDim.x, [&](int number) {
        NERV_UNROLL
        for (int k = 0; k < N; k += kVectorWidth<T>)
          cp_async(from + number * N + k, reinterpret_cast<T*>(buffer + number) + k);
      });
    } else {
      each_vector([&](int number) {
        Vector<T, N> vector;
        vector.generate([&](int k) { return from[(number * N + k) * m.col_stride]; });
        buffer[number] = vector;
      });
    }
    return {buffer, has_edge() ? from[edge() * m.col_stride] : padding};
  }
};

// The size of a group's buffer for `length` vectors. Groups of under 8 threads get an odd pitch, against bank
// conflicts.
NERV_HD int buffer_vectors(int length, int threads_per_row) {
  return threads_per_row < 8 ? (ceil_div(length, threads_per_row) | 1) * threads_per_row
                             : buffer_bytes<uint4>(length) / 16;
}

template <int N, class... T>
using RowPart = SharedRow<PartLayout<N>, N, T...>;

template <class Writer, class Out, int N, class... In>
__device__ __forceinline__ void write_part(const Writer& writer, const View<Out>& out, const RowPart<N, In...>& part) {
  const PartLayout<N>& layout = part.layout;
  Out* const to = layout.start(out);
  const auto set = [&](int offset, Out element) { to[offset * out.col_stride] = element; };
  if (layout.is_aligned(out)) {
    for_vectors_by_cache_line<1>(to, layout.vectors(), threadIdx.x, blockDim.x,
                                 [&](int number) { part.written(writer, number).store(to + number * N); });
  } else {
    layout.each_vector([&](int number) {
      const Vector<Out, N> vector = part.written(writer, number);
      NERV_UNROLL
      for (int k = 0; k < N; ++k) set(number * N + k, vector.element(k));
    });
  }
  part.write_rest(writer, set);
}

}  // namespace loops
}  // namespace nerv
