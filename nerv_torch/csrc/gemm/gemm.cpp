#include "gemm/gemm.h"

#include "common/op.h"

#ifdef __CUDACC__
#include "gemm/gemm_cuda.cuh"
#else
#include "gemm/gemm_cpu.h"
#endif

namespace nerv {

Tensor converted(const Tensor& source, Dtype dtype) {
  Tensor copy = source.new_empty({source.size(0), source.size(1)}, dtype);
  aoti_torch_copy_(copy.handle(), source.handle(), 0);
  return copy;
}

void gemm(const Tensor& a, const Tensor& b, const Tensor& out, double alpha, double beta, bool tf32) {
  NERV_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(0) && out.has_shape({a.size(0), b.size(1)}), a, " @ ",
             b, " does not give ", out);
  const bool widens = a.element_size() == 2 && out.dtype() == Dtype::kFloat32;
  NERV_CHECK(a.dtype() == b.dtype() && (widens || a.dtype() == out.dtype()), "the dtypes of ", a, ", ", b, " and ", out,
             " do not match");
  dispatch_floating(a, [](auto) {});
  multiply(a, b, out, alpha, beta, tf32);
}

namespace op {
// NERV_OP needs a name with one signature.
constexpr void (*gemm)(const Tensor&, const Tensor&, const Tensor&, double, double, bool) = nerv::gemm;
NERV_OP(gemm);
}  // namespace op

}  // namespace nerv
