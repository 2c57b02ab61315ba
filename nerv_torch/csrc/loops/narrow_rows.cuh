// Short rows of odd width, for rows.h. Taken one by one they would be mostly edges, and would end in partial sectors,
// which are slow to write. So a block copies several rows to shared memory as one flat array of aligned vectors, one or
// a few threads process each row there, and the block copies the result back in the same way.
#pragma once

#include "loops/shared_copy.cuh"
#include "loops/shared_row.cuh"

namespace nerv {
namespace loops {

constexpr int kMaxNarrowCols = 640;

// A whole row in shared memory, read one word at a time: 16-bit elements go in pairs.
template <int N>
struct NarrowLayout : Columns {
  using Threads = SubwarpGroup;
  static constexpr bool kHasEdges = N > 1;
  int count;  // this thread's vectors

  __device__ __forceinline__ NarrowLayout(int first_element, int cols) {
    const int head = first_element & cols & (N - 1);
    origin = head, begin = -head, body = cols & -N, end = cols - head;
    count = (body / N + blockDim.x - 1 - threadIdx.x) >> (31 - __clz(blockDim.x));
  }

  __device__ __forceinline__ bool has_edge() const { return kHasEdges && Columns::has_edge(); }

  template <class Visit>
  __device__ __forceinline__ void each_vector(const Visit& visit) const {
#pragma unroll 4
    for (int n = 0, number = threadIdx.x; n < count; ++n, number += blockDim.x) visit(number);
  }

  template <class T>
  __device__ __forceinline__ SharedOperand<T, N> operand(T* row, T padding) const {
    return {reinterpret_cast<Vector<T, N>*>(row + origin), has_edge() ? row[origin + edge()] : padding};
  }
};

// The result overwrites the first input in shared memory. Groups past the last row have no columns, and only join
// shuffles.
template <class Op, class First, class Others>
__global__ void __launch_bounds__(kBlock)
    narrow_rows_kernel(const Op op, int64_t all_rows, int cols, First* out, const First* first, const Others others) {
  constexpr int N = sizeof(First) == 2 ? 2 : 1;
  const int64_t first_row = int64_t{blockIdx.x} * blockDim.y;
  const int rows = static_cast<int>(std::min<int64_t>(all_rows - first_row, blockDim.y));
  const bool live = threadIdx.y < rows;

  int used = 0;
  const auto start_copy = [&](const auto* in) {
    unsigned char* const buffer = dynamic_shared() + used;
    used += buffer_bytes<std::decay_t<decltype(*in)>>(blockDim.y * cols);
    return copy_to_shared_async(static_cast<decltype(in)>(__builtin_assume_aligned(in + first_row * cols, 16)),
                                rows * cols, buffer);
  };
  First* const tile = start_copy(first);
  const auto tiles =
      others.apply([&](const auto*... in) { return List<decltype(start_copy(in))...>{{start_copy(in)}...}; });
  const auto context = op.at(first_row + (live ? threadIdx.y : 0));
  wait_for_shared_copies();

  const int own = threadIdx.y * cols;
  const NarrowLayout<N> layout(own, live ? cols : 0);
  auto row = tiles.apply([&](auto*... in) {
    return SharedRow<NarrowLayout<N>, N, First, std::decay_t<decltype(*in)>...>{
        layout, {{layout.operand(tile + own, static_cast<First>(+Op::kPadding))}, {layout.operand(in + own, {})}...}};
  });
  const auto finish = [&] { return op.finish(context, op.summarize(row), live && threadIdx.x == 0); };
  if constexpr (std::is_void_v<WriterOf<Op>>) {
    finish();
  } else {
    const auto writer = finish();
    if (!out) return;
    First* const to = tile + own + layout.origin;
    layout.each_vector([&](int number) { row.written(writer, number).store(to + number * N); });
    row.write_rest(writer, [&](int offset, First element) { to[offset] = element; });
    copy_to_global(tile, rows * cols, static_cast<First*>(__builtin_assume_aligned(out + first_row * cols, 16)));
  }
}

// Returns false, having launched nothing, if the matrices do not suit this kernel.
template <class Op, class First, class... In>
bool launch_narrow_rows(const Op& op, const View<First>& out, const View<const First>& first,
                        const View<const In>&... in) {
  constexpr int N = kVectorWidth<First>;
  const auto is_flat = [](const auto& m) { return is_dense(m) && reinterpret_cast<uintptr_t>(m.data) % 16 == 0; };
  if (first.cols % N == 0 || first.cols > kMaxNarrowCols) return false;
  if (!((!out || is_flat(out)) && is_flat(first) && (is_flat(in) && ...))) return false;
  const int cols = static_cast<int>(first.cols), row_bytes = cols * (sizeof(First) + ... + sizeof(In));
  const int threads_per_row = std::min(next_power_of_two(ceil_div(row_bytes, kSharedBytesPerThread)), kWarp);
  const dim3 block(threads_per_row, std::max(kBlock / 2 / threads_per_row, N));
  const int shared_bytes = (buffer_bytes<First>(block.y * cols) + ... + buffer_bytes<In>(block.y * cols));
  if (shared_bytes > most_shared_bytes()) return false;
  launch(narrow_rows_kernel<Op, First, List<const In*...>>, ceil_div(first.rows, block.y), block, shared_bytes, op,
         first.rows, cols, out.data, first.data, list(in.data...));
  return true;
}

}  // namespace loops
}  // namespace nerv
