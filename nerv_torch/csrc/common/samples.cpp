#include "common/samples.h"

namespace nerv {

Samples::Samples(const Tensor& tensor) : tensor_(tensor) {
  bool consecutive = true;
  for (int axis = tensor.dim() - 1; axis > 0; width_ *= tensor.size(axis--)) {
    consecutive &= tensor.size(axis) == 1 || tensor.stride(axis) == width_;
  }
  if (consecutive || tensor.numel() == 0) return;

  std::vector<int64_t> sizes, strides;
  for (int axis = 0; axis < tensor.dim(); ++axis) {
    sizes.push_back(tensor.size(axis));
    strides.push_back(elements_from(tensor, axis + 1));
  }
  const Tensor storage = tensor.new_empty({tensor.numel()}, tensor.dtype());
  AtenTensorHandle shaped = nullptr;
  aoti_torch__reinterpret_tensor(storage.handle(), tensor.dim(), sizes.data(), strides.data(), 0, &shaped);
  NERV_CHECK(shaped, "torch could not reshape ", storage);
  copy_ = Tensor(shaped);
  NERV_CHECK(aoti_torch_copy_(copy_.handle(), tensor.handle(), 0) == 0, "torch could not copy ", tensor);
}

void Samples::commit() const {
  NERV_CHECK(!copy_ || aoti_torch_copy_(tensor_.handle(), copy_.handle(), 0) == 0, "torch could not fill ", tensor_);
}

int64_t elements_from(const Tensor& tensor, int axis) {
  int64_t count = 1;
  for (; axis < tensor.dim(); ++axis) count *= tensor.size(axis);
  return count;
}

}  // namespace nerv
