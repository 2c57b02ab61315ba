// Registration: NERV_OP(f) makes the function `f` the kernel of torch.ops.nerv.f_out on the device being compiled for.
//
// The schema is declared in Python, beside the op's autograd formula. `Tensor` and `Tensor?` arrive as `const Tensor&`
// and `const OptionalTensor&`, and `int`, `float`, `bool` and `int[]` as int64_t, double, bool and a vector. Around the
// call, the tensors are checked to share one device, that device is made current, and faults are raised.
#pragma once

#include <tuple>
#include <utility>
#include <vector>

#include "common/device.h"
#include "common/fault.h"
#include "common/tensor.h"

namespace nerv {

struct OptionalTensor : Tensor {};
using TensorList = std::vector<OptionalTensor>;  // `Tensor?[]`

namespace boxing {

void unbox(StableIValue boxed, Tensor& value);
void unbox(StableIValue boxed, OptionalTensor& value);
void unbox(StableIValue boxed, TensorList& value);
void unbox(StableIValue boxed, std::vector<int64_t>& value);

template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
void unbox(StableIValue boxed, T& value) {
  memcpy(&value, &boxed, sizeof value);
}

// The surroundings of one call.
class Call {
 public:
  Call(const char* op, size_t declared, size_t taken);
  ~Call();
  void admit(const Tensor& tensor);
  void admit(const TensorList& list) {
    for (const Tensor& tensor : list) admit(tensor);
  }
  void admit(const std::vector<int64_t>&) {}
  void admit(double) {}
  void start();
  void finish();

 private:
  const Tensor* first_ = nullptr;
  void* device_guard_ = nullptr;
};

template <class... Args>
void run(const char* op, void (*kernel)(Args...), const StableIValue* stack, size_t count) {
  Call call(op, count, sizeof...(Args));
  std::tuple<std::decay_t<Args>...> values;
  std::apply(
      [&](auto&... value) {
        (unbox(*stack++, value), ...);
        (call.admit(value), ...);
        call.start();
        kernel(value...);
        call.finish();
      },
      values);
}

bool enrol(const char* name, void (*boxed)(StableIValue*, uint64_t, uint64_t));

}  // namespace boxing
}  // namespace nerv

#define NERV_OP(kernel)                                           \
  static const bool kernel##_is_enrolled = ::nerv::boxing::enrol( \
      #kernel "_out",                                             \
      [](StableIValue* stack, uint64_t count, uint64_t) { ::nerv::boxing::run(#kernel, kernel, stack, count); })
