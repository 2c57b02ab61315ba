// A part of a row, on its way through shared memory. An SM has far more bytes in flight there than its
// registers would hold, and a thread can take enough of them to repay what it spends on each row.
#pragma once

#include "loops/held_row.cuh"
#include "loops/staging.cuh"

namespace nerv {
namespace loops {

// Part number `part` of a row, of `length` vectors at most. The first and the last part have the edges.
template <int N>
struct PartPlace : Columns {
  using Threads = Team;
  static constexpr bool kHasEdges = true;
  int64_t row;

  template <class T>
  __device__ __forceinline__ PartPlace(const View<T>& m, int64_t row, int64_t part, int64_t parts, int length)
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

  // Starts the loads, which `cp_async_wait_all` and a barrier of the team wait for.
  template <class T>
  __device__ __forceinline__ Held<T, N> hold(const View<const T>& m, Vector<T, N>* room, T padding) const {
    const T* const from = start(m);
    if (is_aligned(m)) {
      if (blockDim.x >= 8)
        room = reinterpret_cast<Vector<T, N>*>(staged_like(from, reinterpret_cast<unsigned char*>(room)));
      share_by_lines<4>(from, vectors(), threadIdx.x, blockDim.x, [&](int number) {
        NERV_UNROLL
        for (int k = 0; k < N; k += kVectorWidth<T>)
          cp_async(from + number * N + k, reinterpret_cast<T*>(room + number) + k);
      });
    } else {
      each_vector([&](int number) {
        Vector<T, N> vector;
        vector.generate([&](int k) { return from[(number * N + k) * m.col_stride]; });
        room[number] = vector;
      });
    }
    return {room, has_edge() ? from[edge() * m.col_stride] : padding};
  }
};

// The vectors of room that a team needs for `length` of them. Teams of less than a line each begin in other banks.
NERV_HD int room_for(int length, int team) {
  return team < 8 ? (ceil_div(length, team) | 1) * team : staged_bytes<uint4>(length) / 16;
}

template <int N, class... T>
using RowPart = HeldRow<PartPlace<N>, N, T...>;

template <class Writer, class Out, int N, class... In>
__device__ __forceinline__ void write_part(const Writer& writer, const View<Out>& out, const RowPart<N, In...>& part) {
  const PartPlace<N>& place = part.place;
  Out* const to = place.start(out);
  const auto set = [&](int offset, Out element) { to[offset * out.col_stride] = element; };
  if (place.is_aligned(out)) {
    share_by_lines<1>(to, place.vectors(), threadIdx.x, blockDim.x,
                      [&](int number) { part.written(writer, number).store(to + number * N); });
  } else {
    place.each_vector([&](int number) {
      const Vector<Out, N> vector = part.written(writer, number);
      NERV_UNROLL
      for (int k = 0; k < N; ++k) set(number * N + k, vector.element(k));
    });
  }
  part.write_rest(writer, set);
}

}  // namespace loops
}  // namespace nerv
