#include "common/tensor.h"

#include <algorithm>
#include <vector>

namespace nerv {
namespace {

struct DtypeFacts {
  const char* name;
  int32_t (*code)();
  int bytes;
};

// In the order of Dtype.
const DtypeFacts kDtypes[] = {
    {"float32", aoti_torch_dtype_float32, 4}, {"float64", aoti_torch_dtype_float64, 8},
    {"float16", aoti_torch_dtype_float16, 2}, {"bfloat16", aoti_torch_dtype_bfloat16, 2},
    {"int64", aoti_torch_dtype_int64, 8},     {"int32", aoti_torch_dtype_int32, 4},
    {"uint8", aoti_torch_dtype_uint8, 1},     {"bool", aoti_torch_dtype_bool, 1},
    {"an unsupported dtype", nullptr, 0},
};

const DtypeFacts& facts_of(Dtype dtype) { return kDtypes[static_cast<int>(dtype)]; }

}  // namespace

const char* name_of(Dtype dtype) { return facts_of(dtype).name; }
int size_of(Dtype dtype) { return facts_of(dtype).bytes; }
int32_t torch_code_of(Dtype dtype) { return facts_of(dtype).code(); }

Tensor::Tensor(AtenTensorHandle owned) : handle_(owned) {
  int32_t code = 0, known = 0;
  aoti_torch_get_data_ptr(handle_, &facts_.data);
  aoti_torch_get_dim(handle_, &facts_.dim);
  aoti_torch_get_sizes(handle_, &facts_.sizes);
  aoti_torch_get_strides(handle_, &facts_.strides);
  aoti_torch_get_dtype(handle_, &code);
  while (kDtypes[known].code && kDtypes[known].code() != code) ++known;
  facts_.dtype = static_cast<Dtype>(known);
  aoti_torch_get_device_type(handle_, &code);
  if (code != aoti_torch_device_type_cpu()) aoti_torch_get_device_index(handle_, &facts_.device);
}

Tensor& Tensor::operator=(Tensor&& other) noexcept {
  std::swap(handle_, other.handle_);
  std::swap(facts_, other.facts_);
  return *this;
}

Tensor::~Tensor() {
  if (handle_) aoti_torch_delete_tensor_object(handle_);
}

Tensor Tensor::new_empty(std::initializer_list<int64_t> sizes, Dtype dtype) const {
  std::vector<int64_t> strides(sizes.size());
  int64_t count = 1;
  for (size_t axis = sizes.size(); axis-- > 0; count *= sizes.begin()[axis]) strides[axis] = count;
  const int32_t type = device() < 0 ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle made = nullptr;
  aoti_torch_empty_strided(sizes.size(), sizes.begin(), strides.data(), torch_code_of(dtype), type, device(), &made);
  NERV_CHECK(made, "out of memory for a workspace of ", count * size_of(dtype), " bytes");
  return Tensor(made);
}

Tensor Tensor::transposed() const {
  const int64_t sizes[] = {size(1), size(0)}, strides[] = {stride(1), stride(0)};
  AtenTensorHandle made = nullptr;
  aoti_torch__reinterpret_tensor(handle_, 2, sizes, strides, 0, &made);
  return Tensor(made);
}

int64_t Tensor::numel() const {
  int64_t count = handle_ ? 1 : 0;
  for (int axis = 0; axis < dim(); ++axis) count *= size(axis);
  return count;
}

int64_t Tensor::element_size() const { return size_of(dtype()); }

bool Tensor::is_contiguous() const {
  bool contiguous = true;
  if (handle_) aoti_torch_is_contiguous(handle_, &contiguous);
  return contiguous;
}

bool Tensor::has_shape(std::initializer_list<int64_t> sizes) const {
  return std::equal(sizes.begin(), sizes.end(), facts_.sizes, facts_.sizes + dim());
}

bool Tensor::same_shape(const Tensor& other) const {
  return std::equal(facts_.sizes, facts_.sizes + dim(), other.facts_.sizes, other.facts_.sizes + other.dim());
}

void* Tensor::address_as(Dtype wanted) const {
  NERV_CHECK(!handle_ || dtype() == wanted, "expected ", name_of(wanted), ", got ", *this);
  return facts_.data;
}

View<char> Tensor::layout() const {
  NERV_CHECK(dim() <= 2, "expected a matrix, got ", *this);
  if (!handle_) return {};
  if (dim() == 0) return {nullptr, 1, 1, 1, 1};
  const int64_t cols = size(dim() - 1), col_stride = cols > 1 ? stride(dim() - 1) : 1;
  if (dim() == 1) return {nullptr, 1, cols, cols * col_stride, col_stride};
  return {nullptr, size(0), cols, stride(0), col_stride};
}

}  // namespace nerv
