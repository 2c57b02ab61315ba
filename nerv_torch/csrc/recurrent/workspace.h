// Brings the user's tensors into the loops' layout and back: type T, padded widths, rows that start on 16 bytes.
// A tensor that is already in that layout is used where it lies.
#pragma once

#include <vector>

#include "gemm/gemm.h"
#include "recurrent/transfer.h"

namespace nerv::recurrent {

#ifdef __CUDACC__
constexpr bool kOnGpu = true;
#else
constexpr bool kOnGpu = false;
#endif

template <class T>
class Workspace {
 public:
  Workspace(const Tensor& neighbour, const Schedule& schedule)
      : before(schedule), after(schedule), neighbour_(neighbour) {}

  template <class U = T>
  View<U> allocate(int64_t rows, int64_t cols) {
    return allocate_in<U>(buffers_, rows, cols);
  }

  // `from` as a [slabs * rows, cols] matrix that a library product can read.
  View<T> input(const Grid& from, int64_t rows, int64_t cols, Rule rule = Rule::kCopy) {
    if (rule == Rule::kCopy && from.dtype == dtype_of<T>() && suits_product(from, rows, cols)) return as_view(from);
    return copy(from, rows, cols, from.stride[1] == 1 && from.stride[2] > 1 && rule == Rule::kCopy && rows % 8 == 0,
                rule);
  }

  // The same, with each row contiguous.
  View<T> ordered_input(const Grid& from, int64_t rows, int64_t cols) {
    const bool fits = from.dtype == dtype_of<T>() && suits_product(from, rows, cols) && from.stride[2] == 1;
    return fits ? as_view(from) : copy(from, rows, cols, false, Rule::kCopy);
  }

  // A [slabs * rows, cols] matrix with contiguous rows, whose contents end in `to`.
  View<T> ordered_output(const Grid& to, int64_t rows, int64_t cols) {
    if (to.dtype == dtype_of<T>() && suits_product(to, rows, cols) && to.stride[2] == 1) return as_view(to);
    return staged<T>(to, rows, cols);
  }

  // The same, for a library product to write, which can also widen to float32.
  AnyView output(const Grid& to, int64_t rows, int64_t cols) {
    const bool writable = to.dtype == dtype_of<T>() || to.dtype == dtype_of<Acc<T>>();
    if (writable && suits_product(to, rows, cols)) return {to.stacked(), to.dtype};
    return to.dtype == dtype_of<T>() ? AnyView(staged<T>(to, rows, cols)) : AnyView(staged<Acc<T>>(to, rows, cols));
  }

  // Frees `view` if it is a copy. Work that is already launched may still use it.
  void release(const View<T>& view) {
    for (Tensor& buffer : buffers_) {
      if (buffer.address() == view.data) buffer = Tensor();
    }
  }

  // Runs `after`, and frees the outputs that waited for it.
  void deliver() {
    after.run();
    after = Transfers(after.schedule);
    outputs_.clear();
  }

  // The same, unless it would free nothing.
  void make_room() {
    if (!outputs_.empty()) deliver();
  }

  Transfers before, after;

 private:
  // On a GPU small buffers share one block, because each call of torch's allocator takes about as long as a launch.
  static constexpr int64_t kSharedBytes = kOnGpu ? 1 << 20 : 0;

  template <class U>
  View<U> allocate_in(std::vector<Tensor>& owner, int64_t rows, int64_t cols) {
    const int64_t bytes = round_up(rows * cols * int64_t{sizeof(U)}, 512);
    if (bytes == 0 || taken_ + bytes > kSharedBytes)
      return owner.emplace_back(neighbour_.new_empty({rows, cols}, dtype_of<U>())).template view<U>();
    if (!shared_) shared_ = neighbour_.new_empty({kSharedBytes}, Dtype::kUInt8);
    return {reinterpret_cast<U*>(shared_.data<uint8_t>() + std::exchange(taken_, taken_ + bytes)), rows, cols, cols};
  }

  static View<T> as_view(const Grid& grid) {
    const View<char> m = grid.stacked();
    return {reinterpret_cast<T*>(m.data), m.rows, m.cols, m.row_stride, m.col_stride};
  }

  static bool suits_product(const Grid& grid, int64_t rows, int64_t cols) {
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

  template <class U>
  View<U> staged(const Grid& to, int64_t rows, int64_t cols) {
    const View<U> from = allocate_in<U>(outputs_, to.size[0] * rows, cols);
    after.add(to, Grid::of(from, to.size[0]));
    return from;
  }

  const Tensor& neighbour_;
  std::vector<Tensor> buffers_, outputs_;
  Tensor shared_;
  int64_t taken_ = 0;
};

}  // namespace nerv::recurrent
