// Hopper's copy engine: it moves a box of a matrix into shared memory, with zeros for what lies outside the matrix.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "common/check.h"
#include "common/view.h"
#include "product/arrival.cuh"

namespace nerv {

// Whether the rows are contiguous and start on multiples of `bytes`, and the sizes fit 32 bits. A Box needs 16 bytes.
template <class T>
bool suits_boxes(const View<T>& m, int bytes = 16) {
  return m.col_stride == 1 && m.row_stride >= m.cols && m.row_stride + m.rows < INT32_MAX - 1024 &&
         (reinterpret_cast<uintptr_t>(m.data) | m.row_stride * sizeof(T)) % bytes == 0;
}

// For such a matrix. With 32-bit factors this is one multiply-add, so the compiler has no reason to keep addresses in
// registers.
template <class As, class T>
__device__ __forceinline__ As* at(const View<T>& m, int row, int col) {
  return reinterpret_cast<As*>(m.data + (int64_t{row} * static_cast<int>(m.row_stride) + col));
}

__device__ __forceinline__ void prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// kRows rows of 128 bytes. The 16-byte pieces of a row are permuted by its number, so a column lies in all banks.
template <class T, int kRows>
struct alignas(1024) Box {
  static constexpr int kCols = 128 / sizeof(T);
  T values[kRows][kCols];

  static __device__ constexpr unsigned offset(unsigned row, unsigned col) {
    return row * 128 + (col * unsigned{sizeof(T)} ^ row % 8 * 16);
  }

  __device__ void start_loading(Arrival& arrival, const CUtensorMap& from, int row, int col) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            shared_address(this)),
        "l"(&from), "r"(col), "r"(row), "r"(shared_address(&arrival))
        : "memory");
  }

  // Into the L2 cache, which is coherent: an earlier kernel may still be writing the matrix.
  static __device__ void prefetch(const CUtensorMap& from, int row, int col) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&from), "r"(col), "r"(row));
  }

  // With `tf32`, floats are rounded on the way.
  static CUtensorMap describe(const View<const T>& m, bool tf32) {
    static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
    const cuuint64_t size[] = {cuuint64_t(m.cols), cuuint64_t(m.rows)}, stride[] = {m.row_stride * sizeof(T)};
    const cuuint32_t box[] = {kCols, kRows}, steps[] = {1, 1};
    const CUtensorMapDataType type = sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                     : tf32         ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                                    : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    CUtensorMap map;
    const CUresult status =
        encode(&map, type, 2, const_cast<T*>(m.data), size, stride, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
               CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    NERV_CHECK(status == CUDA_SUCCESS, "cuTensorMapEncodeTiled failed with status ", static_cast<int>(status));
    return map;
  }
};

}  // namespace nerv
