// How the CPU loops reach memory: in short pieces, each a plain array of the type that the functor computes in.
//
// A piece that already is such an array is used where it lies. Any other (16-bit floats, strides, broadcasts) goes
// through a buffer that stays in the L1 cache. So a functor is compiled once for float and once for double, however
// its operands are stored, and its loop always has unit stride.
#pragma once

#include "common/device.h"
#include "loops/values.h"

namespace nerv {

// Elements that are worth waking a thread for.
constexpr int64_t kGrain = 1 << 15;

inline int64_t grain_for(int64_t elements_per_item) {
  return ceil_div(kGrain, std::max<int64_t>(elements_per_item, 1));
}

// A piece is `count` elements in row-major order from (row, col). It may run on into the rows below.
struct Piece {
  int64_t row, col;
  int count;
};

struct Untyped {
  void* data;
  int64_t rows, cols, row_stride, col_stride;
};

template <class T>
void load_piece(const Untyped& matrix, Piece piece, Value<T>* values);
template <class T>
void store_piece(const Untyped& matrix, Piece piece, const Value<T>* values);

template <class V>
class Stream {
 public:
  template <class T, class U = std::remove_const_t<T>>
  explicit Stream(const View<T>& m)
      : matrix_{const_cast<U*>(m.data), m.rows, m.cols, m.row_stride, m.col_stride},
        dense_(is_dense(m) || !m),
        native_(std::is_same_v<U, V> && m && m.col_stride == 1),
        load_(load_piece<U>),
        store_(store_piece<U>) {}

  int64_t rows() const { return matrix_.rows; }
  int64_t cols() const { return matrix_.cols; }
  bool dense() const { return dense_; }

  // One thread's access to a stream, in pieces of at most kLength.
  template <int kLength>
  class Window {
   public:
    explicit Window(const Stream& stream) : stream_(stream) {}

    // An absent operand reads as zeros.
    NERV_HD const V* read(Piece piece) {
      V* values = place(piece);
      if (values == buffer_) stream_.load_(stream_.matrix_, piece, buffer_);
      return values;
    }

    // Where to write a piece; `flush` completes the write.
    NERV_HD V* place(Piece piece) {
      const Untyped& m = stream_.matrix_;
      const bool direct = stream_.native_ && (stream_.dense_ || piece.col + piece.count <= m.cols);
      return direct ? static_cast<V*>(m.data) + piece.row * m.row_stride + piece.col : buffer_;
    }

    NERV_HD void flush(Piece piece) {
      if (place(piece) == buffer_) stream_.store_(stream_.matrix_, piece, buffer_);
    }

   private:
    alignas(64) V buffer_[kLength];
    const Stream& stream_;
  };

 private:
  Untyped matrix_;
  bool dense_, native_;
  void (*load_)(const Untyped&, Piece, V*);
  void (*store_)(const Untyped&, Piece, const V*);
};

template <class V, int kLength>
using Window = typename Stream<V>::template Window<kLength>;

template <class T>
Stream<Value<T>> stream(const View<T>& matrix) {
  return Stream<Value<T>>(matrix);
}

// Values in one of the widest vectors.
constexpr int kLanes = 16;

// Calls `body(i, lane)` for i in [0, count), kLanes at a time. The last few are one masked vector, not a scalar loop.
template <class Body>
NERV_HD void for_lanes(int count, const Body& body) {
  int first = 0;
  for (; first + kLanes <= count; first += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) body(first + lane, lane);
  }
  if (first == count) return;
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count - first) body(first + lane, lane);
  }
}

}  // namespace nerv
