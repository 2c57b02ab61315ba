// The library product, with its precision stated by the caller and not by torch's global flags.
#pragma once

#include "common/tensor.h"

namespace nerv {

#ifdef __CUDACC__

// A matrix whose type is known at run time. One of its strides is 1.
struct Operand {
  void* data;
  Dtype dtype;
  int64_t rows, cols, row_stride, col_stride;

  template <class T>
  Operand(const View<T>& view) : Operand(view, dtype_of<T>()) {}
  template <class T>
  Operand(const View<T>& view, Dtype dtype)
      : data(const_cast<std::remove_const_t<T>*>(view.data)),
        dtype(dtype),
        rows(view.rows),
        cols(view.cols),
        row_stride(view.row_stride),
        col_stride(view.col_stride) {}
};

// out = alpha a @ b + beta out on the current stream, summed in float32 or better.
void cublas_product(Operand a, Operand b, Operand out, double alpha, double beta, bool tf32);

#endif

}  // namespace nerv
