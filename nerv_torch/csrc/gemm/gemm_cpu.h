// gemm.cpp on the CPU: ATen, or our own kernel where that is faster.
#pragma once

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include "gemm/blocked.h"
#include "gemm/gemm.h"

namespace nerv {
namespace {

bool is_amd() {
#ifdef __AVX2__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

void multiply(const Tensor& a, const Tensor& b, const Tensor& out, double alpha, double beta, bool) {
  if (a.dtype() != out.dtype())
    return multiply(converted(a, out.dtype()), converted(b, out.dtype()), out, alpha, beta, false);
  // On AMD's processors MKL, which ATen calls, reaches half the speed of our kernel.
  if (is_amd() && a.dtype() == Dtype::kFloat32 && std::min({a.size(0), a.size(1), b.size(1)}) >= kPanelWidth) {
    const auto left = a.view<float>(), right = b.view<float>(), result = out.view<float>();
    if (out.stride(1) == 1) return blocked_gemm(left, right, result, alpha, beta);
    if (out.stride(0) == 1)
      return blocked_gemm(right.transposed(), left.transposed(), result.transposed(), alpha, beta);
  }
  NERV_CHECK(aoti_torch_cpu_addmm_out(out.handle(), out.handle(), a.handle(), b.handle(), beta, alpha) == 0,
             "ATen's GEMM failed for ", a, " @ ", b);
}

Tensor borrowed(const AnyView& m) {
  const int64_t sizes[] = {m.rows, m.cols}, strides[] = {m.row_stride, m.col_stride};
  AtenTensorHandle made = nullptr;
  aoti_torch_create_tensor_from_blob(m.data, 2, sizes, strides, 0, torch_code_of(m.dtype), aoti_torch_device_type_cpu(),
                                     -1, &made);
  NERV_CHECK(made, "torch could not wrap a matrix");
  return Tensor(made);
}

}  // namespace

void gemm(AnyView a, AnyView b, AnyView out, double alpha, double beta, bool tf32) {
  multiply(borrowed(a), borrowed(b), borrowed(out), alpha, beta, tf32);
}

}  // namespace nerv
