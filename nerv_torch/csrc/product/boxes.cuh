// Hopper's copy engine: it moves a box of a matrix into shared memory, with zeros for what lies outside the matrix.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "common/check.h"
#include "common/view.h"

namespace nerv {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// kRows rows of 128 bytes. The 16-byte pieces of a row are permuted by its number, so a column lies in all banks.
template <class T, int kRows>
struct alignas(1024) Box {
  static constexpr int kCols = 128 / sizeof(T), kPiece = 16 / sizeof(T);
  T values[kRows][kCols];

  __device__ const T& operator()(int row, int col) const { return values[row][col ^ row % 8 * kPiece]; }

  // The matrix needs contiguous rows that start on 16 bytes. Floats are rounded to tf32 on the way.
  static CUtensorMap describe(const View<const T>& m) {
    static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
    const cuuint64_t size[] = {cuuint64_t(m.cols), cuuint64_t(m.rows)}, stride[] = {m.row_stride * sizeof(T)};
    const cuuint32_t box[] = {kCols, kRows}, steps[] = {1, 1};
    CUtensorMap map;
    const CUresult status =
        encode(&map, sizeof(T) == 4 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
               const_cast<T*>(m.data), size, stride, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
               CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    NERV_CHECK(status == CUDA_SUCCESS, "cuTensorMapEncodeTiled failed with status ", static_cast<int>(status));
    return map;
  }
};

// Counts the bytes of a set of copies, which one thread starts and any may wait for. It is used in rounds.
class Arrival {
 public:
  __device__ void open() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(shared_address(this))
                 : "memory");
  }

  __device__ void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  __device__ void copy(void* box, const CUtensorMap& from, int row, int col) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            shared_address(box)),
        "l"(&from), "r"(col), "r"(row), "r"(shared_address(this))
        : "memory");
  }

  __device__ void wait(int round) const {
    for (uint32_t done = 0; !done;) {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2; selp.b32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(round & 1)
          : "memory");
    }
  }

 private:
  uint64_t state_;
};

}  // namespace nerv
