// A tensor argument, with its layout fetched through the stable ABI once.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <initializer_list>
#include <utility>

#include "common/check.h"
#include "common/view.h"

namespace nerv {

enum class Dtype { kFloat32, kFloat64, kFloat16, kBFloat16, kInt64, kInt32, kUInt8, kBool, kOther };

template <class T>
constexpr Dtype dtype_of() {
  using U = std::remove_const_t<T>;
  return std::is_same_v<U, float>      ? Dtype::kFloat32
         : std::is_same_v<U, double>   ? Dtype::kFloat64
         : std::is_same_v<U, Half>     ? Dtype::kFloat16
         : std::is_same_v<U, BFloat16> ? Dtype::kBFloat16
         : std::is_same_v<U, int64_t>  ? Dtype::kInt64
         : std::is_same_v<U, int32_t>  ? Dtype::kInt32
         : std::is_same_v<U, uint8_t>  ? Dtype::kUInt8
         : std::is_same_v<U, bool>     ? Dtype::kBool
                                       : Dtype::kOther;
}

const char* name_of(Dtype dtype);
int size_of(Dtype dtype);
int32_t torch_code_of(Dtype dtype);

// Owns one reference to a torch tensor, or to none: an absent `Tensor?` is false and its data is null.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(AtenTensorHandle owned);
  Tensor(Tensor&& other) noexcept { *this = std::move(other); }
  Tensor& operator=(Tensor&& other) noexcept;
  ~Tensor();

  // Uninitialised and contiguous, on this tensor's device. It comes from torch's allocator, so it can be dropped as
  // soon as its kernels are launched, and can be made during a graph capture.
  Tensor new_empty(std::initializer_list<int64_t> sizes, Dtype dtype) const;

  // A view of a matrix.
  Tensor transposed() const;

  explicit operator bool() const { return handle_ != nullptr; }
  AtenTensorHandle handle() const { return handle_; }
  Dtype dtype() const { return facts_.dtype; }
  int device() const { return facts_.device; }  // the GPU's index, or -1 for the CPU
  int64_t dim() const { return facts_.dim; }
  int64_t size(int axis) const { return facts_.sizes[axis]; }
  int64_t stride(int axis) const { return facts_.strides[axis]; }
  int64_t numel() const;
  int64_t element_size() const;
  bool is_contiguous() const;
  bool has_shape(std::initializer_list<int64_t> sizes) const;
  bool same_shape(const Tensor& other) const;
  void* address() const { return facts_.data; }

  // Both raise unless the elements have type T.
  template <class T>
  T* data() const {
    return static_cast<T*>(address_as(dtype_of<T>()));
  }
  // A vector is seen as one row and a scalar as 1 x 1.
  template <class T>
  View<T> view() const {
    const View<char> shape = layout();
    return {data<T>(), shape.rows, shape.cols, shape.row_stride, shape.col_stride};
  }

 private:
  void* address_as(Dtype dtype) const;
  View<char> layout() const;

  AtenTensorHandle handle_ = nullptr;
  struct Facts {
    void* data = nullptr;
    int64_t *sizes = nullptr, *strides = nullptr, dim = 0;
    Dtype dtype = Dtype::kOther;
    int device = -1;
  } facts_;
};

template <class T>
struct Type {
  using type = T;
};

// Calls `body(Type<T>{})` for the T among Ts that is the tensor's element type.
template <class... Ts, class Body>
void dispatch(const Tensor& tensor, Body&& body) {
  const bool found = ((tensor.dtype() == dtype_of<Ts>() && (body(Type<Ts>{}), true)) || ...);
  NERV_CHECK(found, "the dtype of ", tensor, " is not supported");
}

template <class Body>
void dispatch_floating(const Tensor& tensor, Body&& body) {
  dispatch<float, double, Half, BFloat16>(tensor, body);
}

}  // namespace nerv
