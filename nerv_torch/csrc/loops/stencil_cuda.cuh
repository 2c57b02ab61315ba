// The GPU side of stencil.h. A block stages the input of some rows, makes them in shared memory and copies them out, so
// global memory sees only aligned vectors whatever the width. A thread keeps to one column and goes down the rows, at
// little more than a load and a store for each element. Rows that were not regular are then made as a gather would.
#pragma once

#include <numeric>

#include "loops/staging.cuh"

namespace nerv {
namespace loops {

constexpr int kStencilRowsAtOnce = 4;

template <class T>
struct StencilPlan {
  T* out;
  int64_t rows;
  int in_cols, reach, tile_rows;
  int depth;  // the threads that share a column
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
  T* const out = staged_like(plan.out + first * cols, staging_area());
  Row* const described = reinterpret_cast<Row*>(staging_area() + plan.out_bytes + plan.in_bytes);
  const T* const in =
      stage(op.x.row(first - above), (above + rows + below) * plan.in_cols, staging_area() + plan.out_bytes);

  // By the last threads, since the first are waiting for the input's edges.
  bool irregular = false;
  for (int r = kBlock - 1 - threadIdx.x; r < rows; r += kBlock)
    irregular |= !op.is_regular(described[r] = op.row(first + r));
  finish_staging();

  // Rows whose reach goes beyond the matrix cannot be regular.
  const int top = plan.reach - above, bottom = rows - (plan.reach - below);
  const int from_step = plan.depth * plan.in_cols, to_step = plan.depth * cols;
#pragma unroll 1
  for (int item = threadIdx.x; item < to_step; item += kBlock) {
    const int level = plan.cols.small_quotient(item);
    const T* from = in + (plan.reach + level) * plan.in_cols + op.source(item - level * cols);
    T* to = out + top * cols + item;
    int r = top + level;
    const auto go_down = [&](auto at_once) {
      constexpr int N = decltype(at_once)::value;
#pragma unroll 1
      for (; r + (N - 1) * plan.depth < bottom; r += N * plan.depth, from += N * from_step, to += N * to_step) {
        const auto made = op.template regular<N>(from, from_step);
        each_lane<N>([&](int k) { to[k * to_step] = static_cast<T>(made[k]); });
      }
    };
    go_down(std::integral_constant<int, kStencilRowsAtOnce>{});
    go_down(std::integral_constant<int, 1>{});
  }

  if (__syncthreads_or(irregular)) {
    Op staged = op;
    staged.x.data = in - (first - above) * plan.in_cols, staged.x.row_stride = plan.in_cols;
#pragma unroll 1
    for (int item = threadIdx.x; item < to_step; item += kBlock) {
      const int level = plan.cols.small_quotient(item), col = item - level * cols;
      const auto at = plan.width.divide_small(col);
#pragma unroll 1
      for (int r = level; r < rows; r += plan.depth) {
        if (op.is_regular(described[r])) continue;
        out[r * cols + col] = static_cast<T>(element_of(staged, staged.run(described[r], at.quotient), at.remainder));
      }
    }
  }
  unstage(out, rows * cols, plan.out + first * cols);
}

// Returns false, having launched nothing, if the matrices do not suit this kernel.
template <class Op, class T>
bool launch_stencil(const Op& op, const View<T>& out, int64_t width) {
  constexpr int64_t kDescriptionBytes = sizeof op.row(0);
  // Half as many blocks of long sums are resident, so each has twice the room.
  const int64_t least_bytes = std::min((Op::kLongSums ? 48 : 24) << 10, most_shared_bytes() / 3);
  if (!is_dense(op.x) || !is_dense(out) || out.rows * out.cols == 0) return false;
  const int64_t row_bytes = (op.x.cols + out.cols) * sizeof(T) + kDescriptionBytes;
  const int64_t margin_bytes = 2 * op.reach() * op.x.cols * sizeof(T);
  // The margins are read twice, so a tile is some times their size.
  const int64_t tile_bytes = std::max({least_bytes, kStencilRowsAtOnce * row_bytes, 4 * margin_bytes});
  if (3 * tile_bytes > most_shared_bytes()) return false;

  // Threads take their rows in whole steps. Where it costs little room, tiles also end on a sector.
  const int cols = static_cast<int>(out.cols), in_cols = static_cast<int>(op.x.cols), reach = op.reach();
  const int depth = std::max(kBlock / cols, 1), step = kStencilRowsAtOnce * depth;
  const int sectored = std::lcm(step, kSectorBytes / std::gcd<int>(cols * sizeof(T), kSectorBytes));
  int rows = static_cast<int>(tile_bytes / row_bytes);
  rows = round_up(rows, sectored <= 2 * rows ? sectored : step <= rows ? step : 1);
  rows = static_cast<int>(std::min<int64_t>(rows, ceil_div(out.rows, 2 * current_gpu().sm_count)));

  const int out_bytes = staged_bytes<T>(rows * cols), in_bytes = staged_bytes<T>((rows + 2 * reach) * in_cols);
  const size_t room = out_bytes + in_bytes + rows * kDescriptionBytes;
  const StencilPlan<T> plan{out.data, out.rows,      in_cols,        reach,     rows,
                            depth,    Divisor(cols), Divisor(width), out_bytes, in_bytes};
  launch(stencil_kernel<Op, T>, ceil_div(out.rows, rows), kBlock, room, op, plan);
  return true;
}

}  // namespace loops
}  // namespace nerv
