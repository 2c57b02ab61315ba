// gemm.cpp on the GPU: cuBLAS.
#pragma once

#include <dlfcn.h>
#include <library_types.h>

#include <algorithm>
#include <climits>

#include "gemm/gemm.h"

namespace nerv {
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
    const auto find = [&](auto& function, const char* name) {
      function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, name));
      NERV_CHECK(function, name, " was not found in torch's cuBLAS");
    };
    find(gemm, "cublasGemmEx");
    find(get_math_mode, "cublasGetMathMode"), find(set_math_mode, "cublasSetMathMode");
  }
};

cudaDataType cuda_type(Dtype dtype) {
  return dtype == Dtype::kFloat32   ? CUDA_R_32F
         : dtype == Dtype::kFloat64 ? CUDA_R_64F
         : dtype == Dtype::kFloat16 ? CUDA_R_16F
                                    : CUDA_R_16BF;
}

bool by_rows(const AnyView& m) { return (m.col_stride == 1 || m.cols == 1) && (m.row_stride >= m.cols || m.rows == 1); }

AnyView transposed(AnyView m) {
  std::swap(m.rows, m.cols);
  std::swap(m.row_stride, m.col_stride);
  return m;
}

int leading(const AnyView& m) {
  const int64_t stride = by_rows(m) ? std::max(m.row_stride, m.cols) : std::max(m.col_stride, m.rows);
  NERV_CHECK(std::max({stride, m.rows, m.cols}) <= INT_MAX, "cuBLAS takes sizes and strides below 2^31");
  return static_cast<int>(stride);
}

AnyView view_of(const Tensor& t) {
  return {View<char>{static_cast<char*>(t.address()), t.size(0), t.size(1), t.stride(0), t.stride(1)}, t.dtype()};
}

bool fits_blas(const Tensor& t) { return by_rows(view_of(t)) || by_rows(transposed(view_of(t))); }

// `out` has contiguous rows.
void call_cublas(const AnyView& a, const AnyView& b, const AnyView& out, double alpha, double beta, bool tf32) {
  static const Cublas cublas;
  void* handle = nullptr;
  NERV_CHECK(torch_get_current_cuda_blas_handle(&handle) == 0, "torch could not make a cuBLAS handle");

  const bool wide = a.dtype == Dtype::kFloat64;
  const float narrow[] = {static_cast<float>(alpha), static_cast<float>(beta)};
  const void *scale = wide ? static_cast<const void*>(&alpha) : narrow,
             *keep = wide ? static_cast<const void*>(&beta) : narrow + 1;
  const int compute = wide                                 ? Cublas::kCompute64F
                      : tf32 && a.dtype == Dtype::kFloat32 ? Cublas::kCompute32FFastTf32
                                                           : Cublas::kCompute32F;
  const int lead_a = std::max(leading(a), 1), lead_b = std::max(leading(b), 1);
  const cudaDataType type = cuda_type(a.dtype), out_type = cuda_type(out.dtype);
  int mode = 0;
  cublas.get_math_mode(handle, &mode);
  cublas.set_math_mode(handle, Cublas::kNoReducedPrecisionReduction);
  // cuBLAS is column-major: it computes out^T = b^T a^T.
  const int status = cublas.gemm(handle, !by_rows(b), !by_rows(a), out.cols, out.rows, a.cols, scale, b.data, type,
                                 lead_b, a.data, type, lead_a, keep, out.data, out_type, leading(out), compute, -1);
  cublas.set_math_mode(handle, mode);
  NERV_CHECK(status == 0, "cuBLAS failed with status ", status);
}

void multiply(const Tensor& a, const Tensor& b, const Tensor& out, double alpha, double beta, bool tf32) {
  if (!fits_blas(a)) return multiply(converted(a, a.dtype()), b, out, alpha, beta, tf32);
  if (!fits_blas(b)) return multiply(a, converted(b, b.dtype()), out, alpha, beta, tf32);
  if (fits_blas(out)) return gemm(view_of(a), view_of(b), view_of(out), alpha, beta, tf32);
  const Tensor dense = converted(out, out.dtype());
  multiply(a, b, dense, alpha, beta, tf32);
  aoti_torch_copy_(out.handle(), dense.handle(), 0);
}

}  // namespace

void gemm(AnyView a, AnyView b, AnyView out, double alpha, double beta, bool tf32) {
  if (out.rows == 0 || out.cols == 0) return;
  if (by_rows(out)) return call_cublas(a, b, out, alpha, beta, tf32);
  call_cublas(transposed(b), transposed(a), transposed(out), alpha, beta, tf32);
}

}  // namespace nerv
