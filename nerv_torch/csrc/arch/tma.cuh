// TMA, the tensor memory accelerator: one thread has a tile of a matrix copied into shared memory, with zeros for what
// lies outside the matrix. Our tiles have rows of 128 bytes and the 128-byte swizzle.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "arch/mbarrier.cuh"
#include "common/check.h"
#include "common/view.h"

namespace nerv {

// For tiles of `tile_rows` rows. With `tf32`, floats are rounded on the way.
template <class T>
CUtensorMap tensor_map(const View<const T>& m, unsigned tile_rows, bool tf32) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
  const cuuint64_t size[] = {cuuint64_t(m.cols), cuuint64_t(m.rows)}, stride[] = {m.row_stride * sizeof(T)};
  const cuuint32_t tile[] = {128 / sizeof(T), tile_rows}, steps[] = {1, 1};
  const CUtensorMapDataType type = sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : tf32         ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                                  : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, 2, const_cast<T*>(m.data), size, stride, tile, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  NERV_CHECK(status == CUDA_SUCCESS, "cuTensorMapEncodeTiled failed with status ", static_cast<int>(status));
  return map;
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Starts loading the tile at (row, col). `landed` is told of its bytes.
__device__ __forceinline__ void tma_load(const CUtensorMap& from, int row, int col, void* to, Mbarrier& landed) {
  const int32_t corner[] = {col, row};
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, &from, corner, landed.address());
}

// Into the L2 cache, which is coherent: an earlier kernel may still be writing the matrix.
__device__ __forceinline__ void tma_prefetch(const CUtensorMap& from, int row, int col) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&from), "r"(col), "r"(row));
}

}  // namespace nerv
