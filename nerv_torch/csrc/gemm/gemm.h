// The library GEMM, with its precision stated by the caller and not by torch's global flags.
#pragma once

#include "common/tensor.h"

namespace nerv {

// A matrix whose type is known at run time. One of its strides is 1.
struct AnyView {
  void* data;
  Dtype dtype;
  int64_t rows, cols, row_stride, col_stride;

  template <class T>
  AnyView(const View<T>& view) : AnyView(view, dtype_of<T>()) {}
  template <class T>
  AnyView(const View<T>& view, Dtype dtype)
      : data(const_cast<std::remove_const_t<T>*>(view.data)),
        dtype(dtype),
        rows(view.rows),
        cols(view.cols),
        row_stride(view.row_stride),
        col_stride(view.col_stride) {}

  AnyView some_rows(int64_t first, int64_t count) const {
    AnyView part = *this;
    part.data = static_cast<char*>(data) + first * row_stride * size_of(dtype), part.rows = count;
    return part;
  }
};

// A contiguous copy of a matrix.
Tensor converted(const Tensor& source, Dtype dtype);

// out = alpha a @ b + beta out, summed in float32 or better.
void gemm(AnyView a, AnyView b, AnyView out, double alpha, double beta, bool tf32);

// The same for tensors with any strides, checked.
void gemm(const Tensor& a, const Tensor& b, const Tensor& out, double alpha, double beta, bool tf32);

}  // namespace nerv
