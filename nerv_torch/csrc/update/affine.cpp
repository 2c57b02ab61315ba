// The whole update of an affine layer, from its input and its output's gradient.
#include "gemm/gemm.h"
#include "reduce/columns.h"
#include "update/momentum.h"

#ifdef __CUDACC__
#include "update/affine_cuda.cuh"
#endif

namespace nerv {
namespace {

void affine_update(const Tensor& x, const Tensor& err, const Tensor& weight, const Tensor& velocity,
                   const OptionalTensor& copy, const OptionalTensor& bias, const OptionalTensor& bias_velocity,
                   const Tensor& rule, bool tf32, const OptionalTensor& guard) {
  const Shape shape = matrix_shape("weight", weight), bias_shape{1, shape.cols};
  const int64_t batch = matrix_shape("x", x).rows;
  check_shape("x", x, {batch, shape.rows}), check_shape("err", err, {batch, shape.cols});
  NERV_CHECK(static_cast<bool>(bias) == static_cast<bool>(bias_velocity), "bias and bias_velocity come together");
  check_apart(weight, {&x, &err, &velocity, &copy});
  check_apart(velocity, {&x, &err, &copy});

#ifdef __CUDACC__
  const auto in_one_pass = [&](auto type, auto tensor_cores) {
    using T = typename decltype(type)::type;
    return x.dtype() == dtype_of<T>() && weight.dtype() == Dtype::kFloat32 &&
           affine::try_update<decltype(tensor_cores)::value, T>(
               {x.view<const T>(), err.view<const T>(), weight.view<float>(),
                matrix<float>("velocity", velocity, shape), matrix<BFloat16>("copy", copy, shape),
                matrix<float>("bias", bias, bias_shape), matrix<float>("bias_velocity", bias_velocity, bias_shape),
                StoredRule(rule, guard)});
  };
  if (in_one_pass(Type<BFloat16>{}, std::true_type{})) return;
  if (tf32 ? in_one_pass(Type<float>{}, std::true_type{}) : in_one_pass(Type<float>{}, std::false_type{})) return;
#endif

  const Tensor gradient = weight.new_empty({shape.rows, shape.cols}, weight.dtype());
  gemm(x.transposed(), err, gradient, 1, 0, tf32);
  momentum_update(gradient, weight, velocity, copy, rule, true, guard);
  if (!bias) return;
  const Tensor bias_gradient = weight.new_empty({1, shape.cols}, weight.dtype());
  colsum(err, bias_gradient);
  momentum_update(bias_gradient, bias, bias_velocity, {}, rule, false, guard);
}

}  // namespace

NERV_OP(affine_update);

}  // namespace nerv
