// The GPU side of stencil.h. A block copies a tile of input rows and its halo to shared memory, computes the output
// rows there and copies them out, so global memory sees only aligned vectors whatever the width. A thread goes down one
// column, at about one load and one store for each element. Irregular rows are then recomputed as in a gather.
#pragma once

#include <numeric>

#include "loops/shared_copy.cuh"

namespace nerv {
namespace loops {

constexpr int kStencilRowsAtOnce = 4;

template <class T>
struct StencilPlan {
  T* out;
  int64_t rows;
  int in_cols, reach, tile_rows;
  int threads_per_col;  // the threads that share a column
  Divisor cols, width;
  int out_bytes, in_bytes;  // in shared memory
};

template <class Op, class T>
__global__ void __launch_bounds__(kBlock, kResidentBlocks / (Op::kLongSums ? 2 : 1))
    stencil_kernel(const Op op, const StencilPlan<T> plan) {
  using Row = decltype(op.row(0));
  const int64_t first = int64_t{blockIdx.x} * plan.tile_rows;
  const auto at_most = [](int64_t count, int most) { return static_cast<int>(std::min<int64_t>(count, most)); };
  const int rows = at_most(plan.rows - first, plan.tile_rows), cols = plan.cols.value();
  const int above = at_most(first, plan.reach), below = at_most(plan.rows - first - rows, plan.reach);
  T* const out = aligned_like(plan.out + first * cols, dynamic_shared());
  Row* const described = reinterpret_cast<Row*>(dynamic_shared() + plan.out_bytes + plan.in_bytes);
  const T* const in = copy_to_shared_async(op.x.row(first - above), (above + rows + below) * plan.in_cols,
                                           dynamic_shared() + plan.out_bytes);

  // The last threads compute the row descriptors, since the first are stalled on the loads of the unaligned ends.
  bool irregular = false;
  for (int r = kBlock - 1 - threadIdx.x; r < rows; r += kBlock)
    irregular |= !op.is_regular(described[r] = op.row(first + r));
  wait_for_shared_copies();

  // Rows whose reach goes beyond the matrix cannot be regular.
  const int top = plan.reach - above, bottom = rows - (plan.reach - below);
  const int from_step = plan.threads_per_col * plan.in_cols, to_step = plan.threads_per_col * cols;
#pragma unroll 1
  for (int item = threadIdx.x; item < to_step; item += kBlock) {
    const int thread_row = plan.cols.small_quotient(item), col = item - thread_row * cols;
    const T* from = in + (plan.reach + thread_row) * plan.in_cols + op.source(col);
    T* to = out + top * cols + item;
    int r = top + thread_row;
    const auto go_down = [&](auto at_once) {
      constexpr int N = decltype(at_once)::value;
#pragma unroll 1
      for (; r + (N - 1) * plan.threads_per_col < bottom;
           r += N * plan.threads_per_col, from += N * from_step, to += N * to_step) {
        const auto made = op.template regular<N>(from, from_step, col);
        each_lane<N>([&](int k) { to[k * to_step] = static_cast<T>(made[k]); });
      }
    };
    go_down(std::integral_constant<int, kStencilRowsAtOnce>{});
    go_down(std::integral_constant<int, 1>{});
  }

  if (__syncthreads_or(irregular)) {
    Op from_shared = op;
    from_shared.x.data = in - (first - above) * plan.in_cols, from_shared.x.row_stride = plan.in_cols;
#pragma unroll 1
    for (int item = threadIdx.x; item < to_step; item += kBlock) {
      const int thread_row = plan.cols.small_quotient(item), col = item - thread_row * cols;
      const auto at = plan.width.divide_small(col);
#pragma unroll 1
      for (int r = thread_row; r < rows; r += plan.threads_per_col) {
        if (op.is_regular(described[r])) continue;
        out[r * cols + col] =
            static_cast<T>(element_of(from_shared, from_shared.run(described[r], at.quotient), at.remainder));
      }
    }
  }
  copy_to_global(out, rows * cols, plan.out + first * cols);
}

// Returns false, having launched nothing, if the matrices do not suit this kernel.
template <class Op, class T>
bool launch_stencil(const Op& op, const View<T>& out, int64_t width) {
  constexpr int64_t kDescriptionBytes = sizeof op.row(0);
  // With kLongSums half as many blocks are resident, so each gets twice the shared memory.
  const int64_t least_bytes = std::min((Op::kLongSums ? 48 : 24) << 10, most_shared_bytes() / 3);
  if (!is_dense(op.x) || !is_dense(out) || out.rows * out.cols == 0) return false;
  const int64_t row_bytes = (op.x.cols + out.cols) * sizeof(T) + kDescriptionBytes;
  const int64_t halo_bytes = 2 * op.reach() * op.x.cols * sizeof(T);
  // The halo is read by two blocks, so a tile must be several times its size.
  const int64_t tile_bytes = std::max({least_bytes, kStencilRowsAtOnce * row_bytes, 4 * halo_bytes});
  if (3 * tile_bytes > most_shared_bytes()) return false;

  // Round the tile's rows up to whole steps of its threads and, if that at most doubles it, to whole sectors.
  const int cols = static_cast<int>(out.cols), in_cols = static_cast<int>(op.x.cols), reach = op.reach();
  const int threads_per_col = std::max(kBlock / cols, 1), step = kStencilRowsAtOnce * threads_per_col;
  const int sectored = std::lcm(step, kSectorBytes / std::gcd<int>(cols * sizeof(T), kSectorBytes));
  int rows = static_cast<int>(tile_bytes / row_bytes);
  rows = round_up(rows, sectored <= 2 * rows ? sectored : step <= rows ? step : 1);
  rows = static_cast<int>(std::min<int64_t>(rows, ceil_div(out.rows, 2 * current_gpu().sm_count)));

  const int out_bytes = buffer_bytes<T>(rows * cols), in_bytes = buffer_bytes<T>((rows + 2 * reach) * in_cols);
  const size_t shared_bytes = out_bytes + in_bytes + rows * kDescriptionBytes;
  const StencilPlan<T> plan{out.data,        out.rows,      in_cols,        reach,     rows,
                            threads_per_col, Divisor(cols), Divisor(width), out_bytes, in_bytes};
  launch(stencil_kernel<Op, T>, ceil_div(out.rows, rows), kBlock, shared_bytes, op, plan);
  return true;
}

}  // namespace loops
}  // namespace nerv
