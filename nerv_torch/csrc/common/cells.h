// A matrix whose element type is known only at run time.
//
// For the small operands of a kernel (labels, indices, one result a row), where a branch for each access costs nothing
// and a template parameter would multiply the kernels.
#pragma once

#include "common/tensor.h"

namespace nerv {

struct Cells {
  void* data;  // null for an absent optional argument
  int64_t row_stride, col_stride;
  Dtype dtype;

  NERV_HD explicit operator bool() const { return data != nullptr; }

  template <class V>
  NERV_HD V get(int64_t row, int64_t col = 0) const {
    const int64_t at = row * row_stride + col * col_stride;
    if (dtype == Dtype::kFloat32) return static_cast<V>(as<float>()[at]);
    if (dtype == Dtype::kInt64) return static_cast<V>(as<int64_t>()[at]);
    if (dtype == Dtype::kFloat64) return static_cast<V>(as<double>()[at]);
    if (dtype == Dtype::kInt32) return static_cast<V>(as<int32_t>()[at]);
    if (dtype == Dtype::kBFloat16) return static_cast<V>(static_cast<float>(as<BFloat16>()[at]));
    if (dtype == Dtype::kFloat16) return static_cast<V>(static_cast<float>(as<Half>()[at]));
    return static_cast<V>(as<uint8_t>()[at]);
  }

  // Floats are rounded to nearest. One that is NaN or too large gives an index that no tensor has.
  NERV_HD int64_t index(int64_t row, int64_t col = 0) const {
    if (dtype == Dtype::kInt64) return as<int64_t>()[row * row_stride + col * col_stride];
    if (dtype == Dtype::kInt32) return as<int32_t>()[row * row_stride + col * col_stride];
    const double value = ::rint(get<double>(row, col));
    return ::fabs(value) < 0x1p62 ? static_cast<int64_t>(value) : std::numeric_limits<int64_t>::min();
  }

  template <class V>
  NERV_HD void set(int64_t row, int64_t col, V value) const {
    const int64_t at = row * row_stride + col * col_stride;
    if (dtype == Dtype::kFloat32) {
      as<float>()[at] = static_cast<float>(value);
    } else if (dtype == Dtype::kInt64) {
      as<int64_t>()[at] = static_cast<int64_t>(value);
    } else if (dtype == Dtype::kFloat64) {
      as<double>()[at] = static_cast<double>(value);
    } else if (dtype == Dtype::kInt32) {
      as<int32_t>()[at] = static_cast<int32_t>(value);
    } else if (dtype == Dtype::kBFloat16) {
      as<BFloat16>()[at] = BFloat16(static_cast<float>(value));
    } else if (dtype == Dtype::kFloat16) {
      as<Half>()[at] = Half(static_cast<float>(value));
    } else {
      as<uint8_t>()[at] = static_cast<uint8_t>(value);
    }
  }

 private:
  template <class T>
  NERV_HD T* as() const {
    return static_cast<T*>(data);
  }
};

}  // namespace nerv
