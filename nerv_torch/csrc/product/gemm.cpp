#include "product/gemm.h"

#include <algorithm>
#include <climits>

#include "common/op.h"

#ifdef __CUDACC__
#include <dlfcn.h>
#include <library_types.h>
#else
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include "product/blocked.h"
#endif

namespace nerv {
namespace {

Tensor converted(const Tensor& source, Dtype dtype) {
  Tensor copy = source.new_empty({source.size(0), source.size(1)}, dtype);
  aoti_torch_copy_(copy.handle(), source.handle(), 0);
  return copy;
}

}  // namespace

#ifdef __CUDACC__

namespace {

// The handle is torch's, so the functions must come from the very cuBLAS that torch loaded. Looking them up beside
// torch's own symbol guarantees that, and the build needs no cuBLAS headers. The constants are from cublas_api.h.
struct Cublas {
  static constexpr int kCompute32F = 68, kCompute64F = 70, kCompute32FFastTf32 = 77;
  static constexpr int kNoReducedPrecisionReduction = 16;

  int (*gemm)(void* handle, int transpose_a, int transpose_b, int m, int n, int k, const void* alpha, const void* a,
              cudaDataType, int lda, const void* b, cudaDataType, int ldb, const void* beta, void* c, cudaDataType,
              int ldc, int compute_type, int algorithm);
  int (*get_math_mode)(void* handle, int* mode);
  int (*set_math_mode)(void* handle, int mode);

  Cublas() {
    Dl_info torch_cuda{};
    dladdr(reinterpret_cast<void*>(torch_get_current_cuda_blas_handle), &torch_cuda);
    void* library = dlopen(torch_cuda.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    gemm = reinterpret_cast<decltype(gemm)>(dlsym(library, "cublasGemmEx"));
    get_math_mode = reinterpret_cast<decltype(get_math_mode)>(dlsym(library, "cublasGetMathMode"));
    set_math_mode = reinterpret_cast<decltype(set_math_mode)>(dlsym(library, "cublasSetMathMode"));
    NERV_CHECK(gemm && get_math_mode && set_math_mode, "torch's cuBLAS was not found");
  }
};

cudaDataType cuda_type(Dtype dtype) {
  return dtype == Dtype::kFloat32   ? CUDA_R_32F
         : dtype == Dtype::kFloat64 ? CUDA_R_64F
         : dtype == Dtype::kFloat16 ? CUDA_R_16F
                                    : CUDA_R_16BF;
}

bool by_rows(const Operand& m) { return (m.col_stride == 1 || m.cols == 1) && (m.row_stride >= m.cols || m.rows == 1); }

Operand transposed(Operand m) {
  std::swap(m.rows, m.cols);
  std::swap(m.row_stride, m.col_stride);
  return m;
}

int leading(const Operand& m) {
  const int64_t stride = by_rows(m) ? std::max(m.row_stride, m.cols) : std::max(m.col_stride, m.rows);
  NERV_CHECK(std::max({stride, m.rows, m.cols}) <= INT_MAX, "cuBLAS takes sizes and strides below 2^31");
  return static_cast<int>(stride);
}

Operand operand(const Tensor& t) {
  return {View<char>{static_cast<char*>(t.address()), t.size(0), t.size(1), t.stride(0), t.stride(1)}, t.dtype()};
}

bool fits_blas(const Tensor& t) { return by_rows(operand(t)) || by_rows(transposed(operand(t))); }

void multiply(const Tensor& a, const Tensor& b, const Tensor& out, double alpha, double beta, bool tf32) {
  if (!fits_blas(a)) return multiply(converted(a, a.dtype()), b, out, alpha, beta, tf32);
  if (!fits_blas(b)) return multiply(a, converted(b, b.dtype()), out, alpha, beta, tf32);
  if (fits_blas(out)) return product(operand(a), operand(b), operand(out), alpha, beta, tf32);
  const Tensor dense = converted(out, out.dtype());
  multiply(a, b, dense, alpha, beta, tf32);
  aoti_torch_copy_(out.handle(), dense.handle(), 0);
}

}  // namespace

void product(Operand a, Operand b, Operand out, double alpha, double beta, bool tf32) {
  if (out.rows == 0 || out.cols == 0) return;
  if (!by_rows(out)) return product(transposed(b), transposed(a), transposed(out), alpha, beta, tf32);
  static const Cublas cublas;
  void* handle = nullptr;
  NERV_CHECK(torch_get_current_cuda_blas_handle(&handle) == 0, "torch could not make a cuBLAS handle");

  const bool wide = a.dtype == Dtype::kFloat64;
  const float narrow[] = {static_cast<float>(alpha), static_cast<float>(beta)};
  const int compute = wide                                 ? Cublas::kCompute64F
                      : tf32 && a.dtype == Dtype::kFloat32 ? Cublas::kCompute32FFastTf32
                                                           : Cublas::kCompute32F;
  int mode = 0;
  cublas.get_math_mode(handle, &mode);
  cublas.set_math_mode(handle, Cublas::kNoReducedPrecisionReduction);
  // cuBLAS is column-major: it computes out^T = b^T a^T.
  const int status = cublas.gemm(
      handle, !by_rows(b), !by_rows(a), out.cols, out.rows, a.cols, wide ? static_cast<const void*>(&alpha) : narrow,
      b.data, cuda_type(b.dtype), std::max(leading(b), 1), a.data, cuda_type(a.dtype), std::max(leading(a), 1),
      wide ? static_cast<const void*>(&beta) : narrow + 1, out.data, cuda_type(out.dtype), leading(out), compute, -1);
  cublas.set_math_mode(handle, mode);
  NERV_CHECK(status == 0, "cublasGemmEx failed with status ", status);
}

#else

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
    return multiply(converted(a, out.dtype()), converted(b, out.dtype()), out, alpha, beta, 0);
  // On AMD's processors MKL, which ATen calls, reaches half the speed of our kernel.
  if (is_amd() && a.dtype() == Dtype::kFloat32 && out.stride(1) == 1 &&
      std::min({a.size(0), a.size(1), b.size(1)}) >= kPanelWidth) {
    return blocked_product(a.view<float>(), b.view<float>(), out.view<float>(), alpha, beta);
  }
  NERV_CHECK(aoti_torch_cpu_addmm_out(out.handle(), out.handle(), a.handle(), b.handle(), beta, alpha) == 0,
             "ATen's product failed for ", a, " @ ", b);
}

Tensor borrowed(const Operand& m) {
  const int64_t sizes[] = {m.rows, m.cols}, strides[] = {m.row_stride, m.col_stride};
  AtenTensorHandle made = nullptr;
  aoti_torch_create_tensor_from_blob(m.data, 2, sizes, strides, 0, torch_code_of(m.dtype), aoti_torch_device_type_cpu(),
                                     -1, &made);
  NERV_CHECK(made, "torch could not wrap a matrix");
  return Tensor(made);
}

}  // namespace

void product(Operand a, Operand b, Operand out, double alpha, double beta, bool tf32) {
  multiply(borrowed(a), borrowed(b), borrowed(out), alpha, beta, tf32);
}

#endif

void gemm(const Tensor& a, const Tensor& b, const Tensor& out, double alpha, double beta, bool tf32) {
  NERV_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(0) && out.has_shape({a.size(0), b.size(1)}), a, " @ ",
             b, " does not give ", out);
  const bool widens = a.element_size() == 2 && out.dtype() == Dtype::kFloat32;
  NERV_CHECK(a.dtype() == b.dtype() && (widens || a.dtype() == out.dtype()), "the dtypes of ", a, ", ", b, " and ", out,
             " do not match");
  dispatch_floating(a, [](auto) {});
  multiply(a, b, out, alpha, beta, tf32);
}
NERV_OP(gemm);

}  // namespace nerv
