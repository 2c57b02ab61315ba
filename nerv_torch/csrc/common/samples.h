// A tensor of any rank as a matrix, with one row of consecutive elements for each index of its first axis.
#pragma once

#include "common/operands.h"

namespace nerv {

// The tensor itself if its strides allow that, and otherwise a contiguous copy.
class Samples {
 public:
  explicit Samples(const Tensor& tensor);

  template <class T>
  View<T> view() const {
    const Tensor& source = copy_ ? copy_ : tensor_;
    return {source.data<T>(), source.size(0), width_, source.stride(0), 1};
  }

  // For an output: brings what was written to the view into the tensor.
  void commit() const;

 private:
  const Tensor& tensor_;
  Tensor copy_;
  int64_t width_ = 1;
};

// The product of the sizes from `axis` on.
int64_t elements_from(const Tensor& tensor, int axis);

}  // namespace nerv
