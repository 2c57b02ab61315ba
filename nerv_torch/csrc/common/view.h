// How kernels see memory.
#pragma once

#include "common/scalar.h"

namespace nerv {

// A matrix with any strides, counted in elements. An absent optional argument has a null `data`.
template <class T>
struct View {
  T* data = nullptr;
  int64_t rows = 0, cols = 0, row_stride = 0, col_stride = 1;

  NERV_HD T* row(int64_t r) const { return data + r * row_stride; }
  NERV_HD T& operator()(int64_t r, int64_t c) const { return data[r * row_stride + c * col_stride]; }
  NERV_HD View block(int64_t r, int64_t c, int64_t height, int64_t width) const {
    return {data + r * row_stride + c * col_stride, height, width, row_stride, col_stride};
  }
  NERV_HD View transposed() const { return {data, cols, rows, col_stride, row_stride}; }
  NERV_HD explicit operator bool() const { return data != nullptr; }
  template <class U, class = std::enable_if_t<std::is_same_v<U, const T>>>
  NERV_HD operator View<U>() const {
    return {data, rows, cols, row_stride, col_stride};
  }
};

// N values that move as one access.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

}  // namespace nerv
