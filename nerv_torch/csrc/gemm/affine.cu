// An affine layer's two GEMMs with its weight, each with its elementwise pass as the epilogue. Hopper only.
#include "common/operands.h"
#include "gemm/split_k.cuh"

namespace nerv {
namespace {

using tiled::Major, tiled::has_aligned_rows;

template <class T>
struct Forward {
  using Extra = float;  // the bias
  static constexpr Major kWeightMajor = Major::kMN;
  static __device__ float apply(Activation kind, float sum, float bias) { return activate(kind, sum + bias); }
};

template <class T>
struct Backward {
  using Extra = T;  // what the activation gave
  static constexpr Major kWeightMajor = Major::kK;
  static __device__ float apply(Activation kind, float sum, float y) { return activation_grad(kind, sum, y); }
};

template <template <class> class Pass>
void run(const Tensor& x, const Tensor& weight, const Tensor& extra, int64_t act, const Tensor& out, bool tf32) {
  constexpr bool kForward = Pass<float>::kWeightMajor == Major::kMN;
  const Shape in = matrix_shape("x", x), shape{in.rows, matrix_shape("out", out).cols};
  NERV_CHECK(current_gpu().has_wgmma, "this kernel needs a Hopper GPU");
  NERV_CHECK(0 <= act && act < static_cast<int>(Activation::kCount), "there is no activation number ", act);
  check_apart(out, {&x, &weight, &extra});

  const auto multiply = [&](auto type, auto tensor_cores) {
    using T = typename decltype(type)::type;
    using Extra = const typename Pass<T>::Extra;
    const auto weights =
        matrix<const T>("weight", weight, kForward ? Shape{in.cols, shape.cols} : Shape{shape.cols, in.cols});
    tiled::Result<T, Pass<T>> result{
        matrix<T>("out", out, shape),
        matrix<Extra>(kForward ? "bias" : "y", extra, {kForward ? 1 : shape.rows, shape.cols}),
        static_cast<Activation>(act)};
    if (shape.rows == 0 || shape.cols == 0) return;
    NERV_CHECK(in.cols > 0, "there is nothing to sum in ", x);
    NERV_CHECK(has_aligned_rows(x.view<const T>()) && has_aligned_rows(weights) && has_aligned_rows(result.out) &&
                   has_aligned_rows(result.extra),
               "every matrix needs contiguous rows that start on multiples of 16 bytes");
    if (kForward) result.extra.row_stride = 0;
    tiled::split_k_gemm<decltype(tensor_cores)::value>(x.view<const T>(), weights, result);
  };
  if (x.dtype() == Dtype::kBFloat16) return multiply(Type<BFloat16>{}, std::true_type{});
  tf32 ? multiply(Type<float>{}, std::true_type{}) : multiply(Type<float>{}, std::false_type{});
}

void affine_act(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, int64_t act, const Tensor& out,
                bool tf32) {
  run<Forward>(x, weight, bias, act, out, tf32);
}

void affine_act_grad(const Tensor& grad, const Tensor& weight, const OptionalTensor& y, int64_t act, const Tensor& out,
                     bool tf32) {
  run<Backward>(grad, weight, y, act, out, tf32);
}

}  // namespace

NERV_OP(affine_act);
NERV_OP(affine_act_grad);

}  // namespace nerv
