// From tensor arguments to what kernels take, with the checks that every op shares.
// An absent optional tensor passes every check and gives a null view.
#pragma once

#include "common/cells.h"
#include "common/op.h"

namespace nerv {

struct Shape {
  int64_t rows, cols;
};

bool is_floating(const Tensor& tensor);

// Raises unless the tensor has two dimensions.
Shape matrix_shape(const char* name, const Tensor& tensor);
void check_shape(const char* name, const Tensor& tensor, Shape shape);

// The distance between the elements of a tensor shaped [count], [count, 1] or [1, count]. Raises for any other shape.
int64_t vector_stride(const char* name, const Tensor& tensor, int64_t count);

// Raises if `out` shares memory with itself or with one of `others`.
void check_apart(const Tensor& out, std::initializer_list<const Tensor*> others);
// The same, but lets `out` be the very same elements as one of `others`.
void check_same_or_apart(const Tensor& out, std::initializer_list<const Tensor*> others);

template <class T>
View<T> matrix(const char* name, const Tensor& tensor, Shape shape) {
  check_shape(name, tensor, shape);
  return tensor.view<T>();
}

// A vector, seen as every row of a matrix.
template <class T>
View<const T> every_row(const char* name, const Tensor& vector, Shape shape) {
  return {vector.data<const T>(), shape.rows, shape.cols, 0, vector_stride(name, vector, shape.cols)};
}

// A vector, seen as every column of a matrix.
template <class T>
View<const T> every_col(const char* name, const Tensor& vector, Shape shape) {
  return {vector.data<const T>(), shape.rows, shape.cols, vector_stride(name, vector, shape.rows), shape.cols == 1};
}

// An input matrix whose rows are consecutive in memory: the tensor itself, or a copy if its columns are strided.
class PackedRows {
 public:
  explicit PackedRows(const Tensor& matrix);

  template <class T>
  View<const T> view() const {
    return (copy_ ? copy_ : matrix_).view<const T>();
  }

 private:
  const Tensor& matrix_;
  Tensor copy_;
};

Cells matrix_cells(const char* name, const Tensor& tensor, Shape shape);
// Cells for a result, which has the dtype of `x`, or float32 if `x` has 16 bits.
Cells result_cells(const char* name, const Tensor& tensor, Shape shape, const Tensor& x);
// A vector of `count` elements, seen as one column.
Cells column_cells(const char* name, const Tensor& vector, int64_t count);
// The same, for values that are positions: any integer or floating type.
Cells index_cells(const char* name, const Tensor& vector, int64_t count);
// The same, for a bool for each row.
Cells mask_cells(const Tensor& mask, int64_t rows);
// A vector that can hold a column number for each row of a matrix of `shape`.
Cells position_cells(const char* name, const Tensor& vector, Shape shape);

// Calls `body(Type<T>{}, Type<U>{})` with the element types of `x` and `beside`.
// These are the same floating type, except that float32 may stand beside a 16-bit type.
template <class Body>
void dispatch_mixed(const Tensor& x, const Tensor& beside, Body&& body) {
  dispatch_floating(x, [&](auto type) {
    if (beside.dtype() == x.dtype()) return body(type, type);
    body(type, Type<Acc<typename decltype(type)::type>>{});
  });
}

}  // namespace nerv
