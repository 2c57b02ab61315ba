// An affine layer's two products with its weight, each with the elementwise pass that follows it. Hopper only.
#include "common/operands.h"
#include "product/split_product.cuh"

namespace nerv {
namespace {

using sliced::Summed;

template <class T>
struct Forward {
  using Beside = float;  // the bias
  static constexpr Summed kSummed = Summed::kRows;
  static __device__ float finish(Activation kind, float sum, float bias) { return activate(kind, sum + bias); }
};

template <class T>
struct Backward {
  using Beside = T;  // what the activation gave
  static constexpr Summed kSummed = Summed::kCols;
  static __device__ float finish(Activation kind, float sum, float y) { return activation_grad(kind, sum, y); }
};

template <template <class> class Pass>
void run(const Tensor& x, const Tensor& weight, const Tensor& beside, int64_t act, const Tensor& out, bool tf32) {
  constexpr bool kForward = Pass<float>::kSummed == Summed::kRows;
  const Shape in = matrix_shape("x", x), shape{in.rows, matrix_shape("out", out).cols};
  NERV_CHECK(current_gpu().architecture == 90, "this kernel needs a Hopper GPU");
  NERV_CHECK(0 <= act && act < static_cast<int>(Activation::kCount), "there is no activation number ", act);
  check_apart(out, {&x, &weight, &beside});

  const auto multiply = [&](auto type, auto rounded) {
    using T = typename decltype(type)::type;
    using Beside = const typename Pass<T>::Beside;
    const auto weights =
        matrix<const T>("weight", weight, kForward ? Shape{in.cols, shape.cols} : Shape{shape.cols, in.cols});
    sliced::Result<T, Pass<T>> result{
        matrix<T>("out", out, shape),
        matrix<Beside>(kForward ? "bias" : "y", beside, {kForward ? 1 : shape.rows, shape.cols}),
        static_cast<Activation>(act)};
    if (shape.rows == 0 || shape.cols == 0) return;
    NERV_CHECK(in.cols > 0, "there is nothing to sum in ", x);
    NERV_CHECK(
        suits_boxes(x.view<const T>()) && suits_boxes(weights) && suits_boxes(result.out) && suits_boxes(result.beside),
        "every matrix needs contiguous rows that start on multiples of 16 bytes");
    if (kForward) result.beside.row_stride = 0;
    sliced::split_product<decltype(rounded)::value>(x.view<const T>(), weights, result);
  };
  if (x.dtype() == Dtype::kBFloat16) return multiply(Type<BFloat16>{}, std::false_type{});
  tf32 ? multiply(Type<float>{}, std::true_type{}) : multiply(Type<float>{}, std::false_type{});
}

void affine_act(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, int64_t act, const Tensor& out,
                bool tf32) {
  run<Forward>(x, weight, bias, act, out, tf32);
}

void affine_act_grad(const Tensor& err, const Tensor& weight, const OptionalTensor& y, int64_t act, const Tensor& out,
                     bool tf32) {
  run<Backward>(err, weight, y, act, out, tf32);
}

}  // namespace

NERV_OP(affine_act);
NERV_OP(affine_act_grad);

}  // namespace nerv
