// Divides a matrix into numbered vectors of N elements, and loads or stores them in the cheapest way for each layout.
#pragma once

#include "loops/vector.cuh"

namespace nerv {
namespace loops {

// A vector's `count` elements, in row-major order from `index`. The first `in_row` of them lie in row `row`.
struct VectorPosition {
  int64_t index, row, col;
  int count, in_row;
};

// The distance between two vectors of a stack (see map_cuda.cuh). Flat operands use `elements`, and the others `rows`
// and `cols`.
struct Displacement {
  int64_t elements, rows, cols;
};

// A flat grid cuts the matrix as one array, in which a vector may span rows, so that an odd width keeps vectors
// aligned. Otherwise each row starts a new vector.
template <int N>
struct VectorGrid {
  bool flat;
  int64_t cols, elements, vectors;
  Divisor per_row;

  VectorGrid(int64_t rows, int64_t cols, bool flat)
      : flat(flat),
        cols(cols),
        elements(rows * cols),
        vectors(flat ? ceil_div(elements, N) : rows * ceil_div(cols, N)),
        per_row(flat ? cols : ceil_div(cols, N)) {}

  // Unless `with_row_col`, a whole vector of a flat grid comes without its row and column, which saves a division.
  __device__ __forceinline__ VectorPosition at(int64_t vector, bool with_row_col) const {
    VectorPosition position{vector * N, 0, 0, N, N};
    if (flat && !with_row_col && vector + 1 < vectors) return position;
    const auto at_row_col = elements <= INT32_MAX
                                ? per_row.divide_small(static_cast<int>(flat ? position.index : vector))
                                : per_row.divide(flat ? position.index : vector);
    position.row = at_row_col.quotient, position.col = flat ? at_row_col.remainder : at_row_col.remainder * N;
    position.in_row = static_cast<int>(std::min<int64_t>(cols - position.col, N));
    if (!flat) position.index = position.row * cols + position.col, position.count = position.in_row;
    if (flat && vector + 1 == vectors) position.count = static_cast<int>(elements - position.index);
    return position;
  }
};

template <class T, int N>
class Operand {
  enum Layout { kAbsent, kFlat, kAlignedRows, kUnalignedRows, kOnePerRow, kStrided };

 public:
  Operand(const View<T>& m, const VectorGrid<N>& grid) : m_(m), layout_(layout_of(m, grid)) {}

  NERV_HD bool absent() const { return layout_ == kAbsent; }
  NERV_HD bool needs_row_col() const { return layout_ > kFlat; }

  // Whether this layout supports `load_stack` and `store_below`.
  NERV_HD bool loads_stacks() const { return layout_ != kStrided; }
  NERV_HD bool stores_stacks() const { return layout_ <= kAlignedRows; }

  // K whole vectors, each `displacement` after the one before. A broadcast row is read only once.
  template <int K>
  __device__ __forceinline__ std::array<VectorOf<T, N>, K> load_stack(VectorPosition position,
                                                                      Displacement displacement) const {
    std::array<VectorOf<T, N>, K> vectors{};
    const int64_t step = distance(displacement);
    const auto each = [&](const T* at, const auto& load) {
      NERV_UNROLL
      for (int n = 0; n < K; ++n, at += step) load(vectors[n], at);
    };
    if (absent()) return vectors;
    if (layout_ <= kAlignedRows) {
      each(vector_at(position), [](auto& vector, const T* at) { vector.load(at); });
    } else if (layout_ == kOnePerRow) {
      std::remove_const_t<T> own[K], next[K];
      const T* at = m_.row(position.row);
      NERV_UNROLL
      for (int n = 0; n < K; ++n, at += step) own[n] = *at, next[n] = at[position.in_row < N ? m_.row_stride : 0];
      NERV_UNROLL
      for (int n = 0; n < K; ++n) vectors[n].generate([&](int k) { return k < position.in_row ? own[n] : next[n]; });
    } else if (step == 0) {
      const VectorOf<T, N> vector = load_across_rows(m_.row(position.row) + position.col, position);
      each(nullptr, [&](auto& copy, const T*) { copy = vector; });
    } else {
      each(m_.row(position.row) + position.col,
           [&](auto& vector, const T* at) { vector = load_across_rows(at, position); });
    }
    return vectors;
  }

  __device__ __forceinline__ void store_below(VectorPosition position, Displacement displacement, int times,
                                              const VectorOf<T, N>& vector) const {
    vector.store(vector_at(position) + times * distance(displacement));
  }

  // An absent operand reads as zeros.
  __device__ __forceinline__ VectorOf<T, N> load(VectorPosition position) const {
    VectorOf<T, N> vector{};
    if (absent()) return vector;
    if (is_vector(position)) return vector.load(vector_at(position)), vector;
    if (position.count == N && layout_ == kUnalignedRows)
      return load_across_rows(m_.row(position.row) + position.col, position);
    ElementIterator elements(m_, position);
    vector.generate([&](int k) {
      const T* const element = elements.next(k);
      return k < position.count ? *element : std::remove_const_t<T>{};
    });
    return vector;
  }

  __device__ __forceinline__ void store(VectorPosition position, const VectorOf<T, N>& vector) const {
    if (is_vector(position)) return vector.store(vector_at(position));
    ElementIterator elements(m_, position);
    NERV_UNROLL
    for (int k = 0; k < N; ++k) {
      T* const element = elements.next(k);
      if (k < position.count) *element = vector.element(k);
    }
  }

 private:
  // Iterates over a vector's elements, whatever the strides and however many rows it spans.
  struct ElementIterator {
    const View<T>& m;
    T* at;
    int row_end;

    __device__ __forceinline__ ElementIterator(const View<T>& m, VectorPosition position)
        : m(m), at(&m(position.row, position.col)), row_end(position.in_row) {}

    __device__ __forceinline__ T* next(int k) {
      if (k == 0) return at;
      if (k != row_end) return at += m.col_stride;
      row_end += static_cast<int>(std::min<int64_t>(m.cols, N));
      return at += m.row_stride - (m.cols - 1) * m.col_stride;
    }
  };

  static Layout layout_of(const View<T>& m, const VectorGrid<N>& grid) {
    if (!m) return kAbsent;
    if (grid.flat && is_dense(m) && VectorOf<T, N>::fits(m.data)) return kFlat;
    if (has_aligned_rows<N>(m) && (!grid.flat || m.cols % N == 0)) return kAlignedRows;
    return m.cols < N || m.col_stride > 1 ? kStrided : m.col_stride == 1 ? kUnalignedRows : kOnePerRow;
  }

  // A whole vector that may go on into the next row.
  __device__ __forceinline__ VectorOf<T, N> load_across_rows(const T* head, VectorPosition position) const {
    const T* const tail = head + (m_.row_stride - m_.cols);
    VectorOf<T, N> vector;
    vector.generate([&](int k) { return (k < position.in_row ? head : tail)[k]; });
    return vector;
  }

  __device__ __forceinline__ int64_t distance(Displacement displacement) const {
    return layout_ == kFlat ? displacement.elements
                            : displacement.rows * m_.row_stride + displacement.cols * m_.col_stride;
  }

  __device__ __forceinline__ bool is_vector(VectorPosition position) const {
    return position.count == N && layout_ <= kAlignedRows;
  }

  __device__ __forceinline__ T* vector_at(VectorPosition position) const {
    return layout_ == kFlat ? m_.data + position.index : m_.row(position.row) + position.col;
  }

  View<T> m_;
  Layout layout_;
};

}  // namespace loops
}  // namespace nerv
