// How the CPU loops reach memory: in short pieces, each a plain array.
//
// A piece that is contiguous and of the computing type is used in place. Any other (strides, broadcasts, float16) goes
// through a buffer that stays in the L1 cache. So a functor's loop always has unit stride, and one loop serves every
// layout.
#pragma once

#include "common/device.h"
#include "loops/simd.h"

namespace nerv {

// Elements that are worth waking a thread for.
constexpr int64_t kGrain = 1 << 15;

inline int64_t grain_for(int64_t elements_per_item) {
  return ceil_div(kGrain, std::max<int64_t>(elements_per_item, 1));
}

void prefer_huge_pages(void* data, int64_t bytes);

// Announces that all of a matrix is about to be written. malloc maps a block of 32 MB or more afresh each time, and
// faulting that in by small pages takes several times as long as filling it.
template <class T>
void expect_writes(const View<T>& m) {
  const int64_t bytes = m.rows * m.cols * sizeof(T);
  if (bytes >= 32 << 20 && m && is_dense(m)) prefer_huge_pages(m.data, bytes);
}

// The type in which a stream presents elements. Converting bfloat16 takes only shifts, so the loops do that themselves.
template <class T>
using Streamed = std::conditional_t<std::is_same_v<const T, const BFloat16>, BFloat16, Value<T>>;

// A piece is `count` elements in row-major order from (row, col). It may run on into the rows below, and in a dense
// matrix `col` may lie there too.
struct Piece {
  int64_t row, col;
  int count;
};

struct RowBlock {
  int64_t row, col;
  int rows, cols;
};

// A piece's elements for a loop that goes step by step. With a `mask` of 0, every step reads the same ones.
template <class V>
struct Steps {
  const V* values;
  int64_t mask;

  NERV_HD const V* from(int64_t first) const { return values + (first & mask); }
};

struct Untyped {
  void* data;
  int64_t rows, cols, row_stride, col_stride;
};

template <class T>
void load_piece(const Untyped& matrix, Piece piece, Streamed<T>* values);
template <class T>
void store_piece(const Untyped& matrix, Piece piece, const Streamed<T>* values);

template <class V>
class Stream {
 public:
  template <class T, class U = std::remove_const_t<T>>
  __attribute__((noinline)) explicit Stream(const View<T>& m)
      : matrix_{const_cast<U*>(m.data), m.rows, m.cols, m.row_stride, m.col_stride},
        dense_(is_dense(m) || !m),
        repeats_(m.row_stride == 0 || !m),
        native_(std::is_same_v<U, V> && m && m.col_stride == 1),
        load_(load_piece<U>),
        store_(store_piece<U>) {}

  bool dense() const { return dense_; }
  bool repeats() const { return repeats_; }  // every row is the same

  // One thread's access to a stream, in pieces of at most kLength.
  template <int kLength>
  class Window {
   public:
    explicit Window(const Stream& stream) : stream_(stream) {}

    bool native() const { return stream_.native_; }  // whether rows are used in place, with no buffer

    // An absent operand reads as zeros.
    NERV_HD const V* read(Piece piece) {
      V* const values = place(piece);
      const bool same_as_last = stream_.repeats_ && piece.col == held_.col && piece.count <= held_.count;
      if (values == buffer_ && !same_as_last) stream_.load_(stream_.matrix_, held_ = piece, buffer_);
      return values;
    }

    // The same. If the piece is one value repeated, only its first kStep elements are fetched.
    template <int kStep>
    NERV_HD Steps<V> read_steps(Piece piece) {
      const Untyped& m = stream_.matrix_;
      const bool constant = !m.data || (m.col_stride == 0 && piece.col + piece.count <= m.cols);
      if (constant) piece.count = std::min(piece.count, kStep);
      return {read(piece), constant ? 0 : -1};
    }

    // For a block of whole rows, or part of one row: the piece to read, and the pitch of the rows that `read` returns.
    NERV_HD Piece piece_of(RowBlock block) const {
      return {block.row, block.col, native() ? block.cols : block.rows * block.cols};
    }
    NERV_HD int64_t pitch(RowBlock block) const { return native() ? stream_.matrix_.row_stride : block.cols; }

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
    Piece held_{};
  };

 private:
  Untyped matrix_;
  bool dense_, repeats_, native_;
  void (*load_)(const Untyped&, Piece, V*);
  void (*store_)(const Untyped&, Piece, const V*);
};

template <class V, int kLength>
using Window = typename Stream<V>::template Window<kLength>;

template <class T>
Stream<Streamed<T>> stream(const View<T>& matrix) {
  return Stream<Streamed<T>>(matrix);
}

}  // namespace nerv
