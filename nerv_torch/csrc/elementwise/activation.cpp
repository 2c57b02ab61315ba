// Bias plus activation, and its backward pass.
#include "common/activation.h"

#include "common/operands.h"
#include "loops/map.h"

namespace nerv {
namespace {

template <class Kind>
struct Activate {
  Kind kind;

  template <class A>
  NERV_HD A operator()(A x, A bias) const {
    return activate(kind, x + bias);
  }
};

template <class Kind>
struct ActivationGrad {
  Kind kind;

  template <class A>
  NERV_HD A operator()(A grad_out, A y) const {
    return activation_grad(kind, grad_out, y);
  }
};

void bias_act(const Tensor& x, const OptionalTensor& bias, int64_t act, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  check_same_or_apart(out, {&x});
  check_apart(out, {&bias});
  dispatch_mixed(x, bias, [&](auto type, auto bias_type) {
    using T = typename decltype(type)::type;
    const auto biases = every_row<typename decltype(bias_type)::type>("bias", bias, shape);
    dispatch_activation<T>(act, [&](auto kind) {
      map(Activate<decltype(kind)>{kind}, matrix<T>("out", out, shape), x.view<const T>(), biases);
    });
  });
}

void act_grad(const Tensor& grad_out, const Tensor& y, int64_t act, const Tensor& out) {
  const Shape shape = matrix_shape("y", y);
  check_same_or_apart(out, {&grad_out, &y});
  dispatch_floating(y, [&](auto type) {
    using T = typename decltype(type)::type;
    const auto gradients = matrix<const T>("err", grad_out, shape);
    dispatch_activation<T>(act, [&](auto kind) {
      map(ActivationGrad<decltype(kind)>{kind}, matrix<T>("out", out, shape), gradients, y.view<const T>());
    });
  });
}

}  // namespace

NERV_OP(bias_act);
NERV_OP(act_grad);

}  // namespace nerv
