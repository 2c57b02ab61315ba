// Brings the user's tensors into the loops' layout and back: type T, padded widths, rows that start on 16 bytes.
// A tensor that is already in that layout is used where it lies.
#pragma once

#include <algorithm>
#include <vector>

#include "gemm/gemm.h"
#include "recurrent/program.h"
#include "recurrent/transfer.h"

namespace nerv::recurrent {

#ifdef __CUDACC__
constexpr bool kOnGpu = true;
#else
constexpr bool kOnGpu = false;
#endif

template <class T>
Grid state_grid(const Program<T>& program, int which) {
  return Grid::of(View<Acc<T>>{&program.state(which, 0, 0), program.schedule.batch, program.width, program.width});
}

// A slab for each of `count` sums.
template <class T>
Grid sums_grid(const Program<T>& program, int first, int count) {
  const int64_t rows = int64_t{count} * program.sum_rows;
  return Grid::of(View<Acc<T>>{&program.sum(first, 0, 0), rows, program.width, program.width}, count);
}

// For the initial state and its gradient. A reset at step 0 discards only that of the forward direction.
inline Rule initial_state_rule(const Schedule& schedule) {
  return schedule.reverse ? Rule::kState : Rule::kInitialState;
}

template <class T>
class Workspace {
 public:
  Workspace(const Tensor& neighbour, const Schedule& schedule)
      : before(schedule), after(schedule), neighbour_(neighbour) {}

  template <class U = T>
  View<U> allocate(int64_t rows, int64_t cols) {
    const int64_t bytes = round_up(rows * cols * int64_t{sizeof(U)}, 512);
    if (0 < bytes && bytes <= recycled_bytes_) {
      recycled_bytes_ -= bytes;
      return {reinterpret_cast<U*>(std::exchange(recycled_, recycled_ + bytes)), rows, cols, cols};
    }
    if (bytes == 0 || taken_ + bytes > kSharedBytes)
      return buffers_.emplace_back(neighbour_.new_empty({rows, cols}, dtype_of<U>())).template view<U>();
    if (!shared_) shared_ = neighbour_.new_empty({kSharedBytes}, Dtype::kUInt8);
    return {reinterpret_cast<U*>(shared_.data<uint8_t>() + std::exchange(taken_, taken_ + bytes)), rows, cols, cols};
  }

  // Gives later allocations the memory of a dense matrix that only work which is already launched will use.
  void recycle(const View<T>& dead) {
    recycled_ = reinterpret_cast<char*>(dead.data), recycled_bytes_ = dead.rows * dead.cols * int64_t{sizeof(T)};
  }

  // The fewest columns from `cols` on that keep rows aligned for cuBLAS.
  static int aligned(int cols) { return round_up(cols, kOnGpu ? 16 / sizeof(T) : 1); }

  // `from` as a [slabs * rows, cols] matrix that a GEMM can read.
  View<T> input(const Grid& from, int64_t rows, int64_t cols, Rule rule = Rule::kCopy) {
    if (rule == Rule::kCopy && from.dtype == dtype_of<T>() && suits_gemm(from, rows, cols)) return as_view(from);
    return copy(from, rows, cols, from.stride[1] == 1 && from.stride[2] > 1 && rule == Rule::kCopy && rows % 8 == 0,
                rule);
  }

  // The same for a sequence, with each row contiguous.
  View<T> ordered_input(const Grid& from, int64_t cols) {
    return is_ordered(from, cols) ? as_view(from) : copy(from, from.size[1], cols, false, Rule::kCopy);
  }

  // A matrix with contiguous rows to write a sequence into: `to` itself if it suits. Pass both to `store` afterwards.
  View<T> ordered_output(const Grid& to, int64_t cols) {
    return is_ordered(to, cols) ? as_view(to) : allocate(to.size[0] * to.size[1], cols);
  }

  // The same as [slabs * rows, cols], for a GEMM to write, which can also widen to float32.
  AnyView output(const Grid& to, int64_t rows, int64_t cols) {
    const bool writable = to.dtype == dtype_of<T>() || to.dtype == dtype_of<Acc<T>>();
    if (writable && suits_gemm(to, rows, cols)) return {to.stacked(), to.dtype};
    const int64_t height = to.size[0] * rows;
    return to.dtype == dtype_of<T>() ? AnyView(allocate(height, cols)) : AnyView(allocate<Acc<T>>(height, cols));
  }

  // Has `deliver` copy a finished output to where it belongs, unless it is there already.
  void store(const Grid& to, const AnyView& from) {
    if (from.data == to.data) return;
    const int64_t rows = to.size[0] ? from.rows / to.size[0] : 0;
    after.add(to, {from.data, from.dtype, {to.size[0], rows, from.cols}, {rows * from.cols, from.cols, 1}});
    stored_.push_back(from.data);
  }

  // Frees `view` if it is a copy. Work that is already launched may still use it.
  void release(const View<T>& view) { release(view.data); }

  size_t buffer_count() const { return buffers_.size(); }
  void release_all_after(size_t count) { buffers_.resize(count); }

  // Runs `after`, and frees the outputs that waited for it.
  void deliver() {
    after.run();
    for (const void* output : std::exchange(stored_, {})) release(output);
  }

  // The same, if that frees enough memory to be worth a launch.
  void make_room() {
    const auto is_stored = [&](const Tensor& buffer) {
      return std::count(stored_.begin(), stored_.end(), buffer.address());
    };
    if (std::any_of(buffers_.begin(), buffers_.end(), is_stored)) deliver();
  }

  // Whether a sequence is a matrix of T with contiguous rows, whatever their width and alignment.
  static bool has_rows(const Grid& grid) {
    return grid.dtype == dtype_of<T>() && grid.stacks() && grid.stride[2] == 1 && grid.stacked().row_stride < INT32_MAX;
  }

  static View<T> as_view(const Grid& grid) {
    const View<char> m = grid.stacked();
    return {reinterpret_cast<T*>(m.data), m.rows, m.cols, m.row_stride, m.col_stride};
  }

  Transfers before, after;

 private:
  // On a GPU small buffers share one block, because each call of torch's allocator takes about as long as a launch.
  static constexpr int64_t kSharedBytes = kOnGpu ? 1 << 20 : 0;

  void release(const void* data) {
    for (Tensor& buffer : buffers_) {
      if (buffer.address() == data) buffer = Tensor();
    }
  }

  static bool is_ordered(const Grid& grid, int64_t cols) {
    return has_rows(grid) && suits_gemm(grid, grid.size[1], cols);
  }

  static bool suits_gemm(const Grid& grid, int64_t rows, int64_t cols) {
    if (grid.size[1] != rows || grid.size[2] != cols || !grid.stacks()) return false;
    const View<char> m = grid.stacked();
    const bool by_rows = m.col_stride == 1 && m.row_stride >= m.cols,
               by_columns = m.row_stride == 1 && m.col_stride >= m.rows;
    const int64_t leading = by_rows ? m.row_stride : m.col_stride;
    const bool aligned = (reinterpret_cast<uintptr_t>(m.data) | leading * sizeof(T)) % 16 == 0;
    return (by_rows || by_columns) && leading < INT32_MAX && (aligned || !kOnGpu);
  }

  View<T> copy(const Grid& from, int64_t rows, int64_t cols, bool by_columns, Rule rule) {
    const int64_t height = from.size[0] * rows;
    const View<T> to = by_columns ? allocate(cols, height).transposed() : allocate(height, cols);
    before.add(Grid::of(to, from.size[0]), from, rule);
    return to;
  }

  const Tensor& neighbour_;
  std::vector<Tensor> buffers_;
  std::vector<const void*> stored_;
  Tensor shared_;
  int64_t taken_ = 0;
  char* recycled_ = nullptr;
  int64_t recycled_bytes_ = 0;
};

}  // namespace nerv::recurrent
