// Where the sequences of a batch lie in a tensor [steps, streams, width].
//
// A sequence is consecutive steps of one stream. That describes all the layouts, so none needs a copy:
//   padded   sequence b starts stream b, and has `lengths[b]` frames, or else all the steps
//   packed   sequence b starts at row `starts[b]`, which is step * streams + stream, and has `lengths[b]` frames
//   ragged   one stream, with `starts` as offsets [B + 1] and no lengths
#pragma once

#include "common/divisor.h"
#include "common/offsets.h"
#include "trellis/group.h"

namespace nerv::trellis {

constexpr int kLongest = INT32_MAX - 4096;  // steps, labels and classes are counted in ints, with room to round up

// Lengths or labels, in int32 or int64. Unlike Cells, which take any dtype, it costs a kernel only a few instructions.
class Integers {
 public:
  Integers() = default;
  Integers(const char* name, const Tensor& vector, int64_t count) : Integers(name, column_cells(name, vector, count)) {}
  Integers(const char* name, const Tensor& matrix, Shape shape) : Integers(name, matrix_cells(name, matrix, shape)) {}

  NERV_HD explicit operator bool() const { return data_ != nullptr; }
  NERV_HD int64_t operator()(int64_t row, int64_t col = 0) const {
    const int64_t at = row * row_stride_ + col * col_stride_;
    return is_int64_ ? static_cast<const int64_t*>(data_)[at] : static_cast<const int32_t*>(data_)[at];
  }

 private:
  Integers(const char* name, Cells cells);

  const void* data_ = nullptr;
  int64_t row_stride_ = 0, col_stride_ = 0;
  bool is_int64_ = true;
};

// One with a bad start or length has been reported, and has no frames.
struct Sequence {
  int64_t first_step, stream;
  int frames;
  bool good;
};

// A row of the tensor, and the sequence that holds it, which is -1 for padding.
struct Frame {
  int64_t step, stream, sequence;
};

class Batch {
 public:
  Batch(const Tensor& scores, const Tensor& lengths, const Tensor& starts);

  NERV_HD int64_t count() const { return count_; }
  NERV_HD int64_t steps() const { return steps_; }
  NERV_HD int64_t rows() const { return steps_ * streams_.value() * has_streams_; }
  int width() const { return width_; }
  bool is_padded() const { return !starts_; }

  // A row's place in our own arrays, in which a sequence's frames are adjacent.
  NERV_HD int64_t slot(int64_t step, int64_t stream) const { return stream * steps_ + step; }
  NERV_HD int64_t slot(const Frame& frame) const { return slot(frame.step, frame.stream); }
  NERV_HD int64_t slot(const Sequence& sequence) const { return slot(sequence.first_step, sequence.stream); }

  NERV_INLINE Sequence sequence(int64_t b) const {
    if (is_ragged_) {
      const Range rows = offsets_.sequence(b);
      return {rows.begin, 0, static_cast<int>(std::max<int64_t>(rows.size(), 0)), rows.size() >= 0};
    }
    const int64_t frames = lengths_ ? lengths_(b) : steps_, start = starts_ ? starts_(b) : b;
    if (frames == 0) return {0, 0, 0, true};
    if (starts_ && !bad_start_.within(start, rows())) return {};
    const auto [step, stream] = starts_ ? streams_.divide(start) : Divisor::Result{0, b};
    if (!bad_length_.within(frames, steps_ - step + 1)) return {};
    return {step, stream, static_cast<int>(frames), true};
  }

  // Unless the batch is padded, this needs `find_owners`.
  NERV_INLINE Frame frame(int64_t row) const {
    const auto [step, stream] = streams_.divide(row);
    if (owners_) return {step, stream, owners_[slot(step, stream)]};
    return {step, stream, step < sequence(stream).frames ? stream : -1};
  }

  // Notes the sequence of each row in the result, which must outlive the calls of `frame`.
  [[nodiscard]] Scratch<int> find_owners(const Tensor& beside);

  // Element (step, stream) of the result is the first of that row.
  template <class T>
  View<T> rows_of(const char* name, const Tensor& tensor) const {
    check_rows(name, tensor);
    return {tensor.data<T>(), tensor.size(0), tensor.size(1), tensor.stride(0), tensor.stride(1)};
  }

 private:
  void check_rows(const char* name, const Tensor& tensor) const;

  int64_t steps_, count_;
  Divisor streams_;
  int width_;
  bool has_streams_, is_ragged_;
  Integers lengths_, starts_;
  Offsets offsets_;
  const int* owners_ = nullptr;
  Fault bad_length_, bad_start_;
};

// Kernels take scores with any strides but the last, which must be 1. This is the tensor itself, or else a copy.
class AdjacentClasses {
 public:
  explicit AdjacentClasses(const Tensor& scores);
  operator const Tensor&() const { return copy_ ? copy_ : scores_; }

 private:
  const Tensor& scores_;
  Tensor copy_;
};

// A loss, or the gradient of one, for each of `count` sequences, as a column. It is null for an absent tensor.
template <class A>
View<A> per_sequence(const char* name, const Tensor& vector, int64_t count) {
  return {vector.data<A>(), count, 1, vector_stride(name, vector, count), 0};
}

// What a forward pass keeps for its backward pass: `count` values, or null if the tensor is empty and `optional`.
template <class A>
A* saved_values(const Tensor& saved, int64_t count, bool optional) {
  if (optional && saved.numel() == 0) return nullptr;
  NERV_CHECK(saved.is_contiguous() && saved.numel() == count, "expected ", count, " saved values, got ", saved);
  return saved.data<A>();
}

}  // namespace nerv::trellis
