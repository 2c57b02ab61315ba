// An operand's tile in shared memory: 128 bytes of K, the axis that a GEMM sums over, by kExtent of M or N.
#pragma once

#include "arch/cp_async.cuh"
#include "arch/tma.cuh"
#include "common/device.h"

namespace nerv::tiled {

constexpr int kTile = 128;                                       // the usual extent
constexpr int kMmaWarps = 8, kMmaThreads = 32 * kMmaWarps;       // the consumers, which hold the accumulator
constexpr int kProducerThreads = kCompiled.has_wgmma ? 1 : 128;  // one drives TMA, and cp.async takes four warps

// Whether the rows are contiguous and start on multiples of `bytes`, and the sizes fit 32 bits. Tiles need 16 bytes.
template <class T>
bool has_aligned_rows(const View<T>& m, int bytes = 16) {
  return m.col_stride == 1 && m.row_stride >= m.cols && m.row_stride + m.rows < INT32_MAX - 1024 &&
         (reinterpret_cast<uintptr_t>(m.data) | m.row_stride * sizeof(T)) % bytes == 0;
}

// An address in such a matrix. With 32-bit factors this is one multiply-add, so the compiler has no reason to keep
// addresses in registers.
template <class As, class T>
__device__ __forceinline__ As* at(const View<T>& m, int row, int col) {
  return reinterpret_cast<As*>(m.data + (int64_t{row} * static_cast<int>(m.row_stride) + col));
}

// A matrix in global memory from which tiles are loaded: by TMA through `map`, or by cp.async through `view`.
template <class T>
struct Source {
  CUtensorMap map;
  View<const T> view;
};

// Which axis of an operand is contiguous in memory.
enum class Major { kK, kMN };

// It is made of parts with rows of 128 bytes. The 16-byte pieces of a row are permuted by the row's number (TMA's
// 128-byte swizzle), so that a column lies in all banks.
template <class T, Major kMajor, int kExtentOf = kTile>
struct alignas(1024) Tile {
  using Value = T;
  static constexpr bool kKMajor = kMajor == Major::kK;
  static constexpr int kExtent = kExtentOf, kK = 128 / sizeof(T), kPartRows = kKMajor ? kExtent : kK;
  static constexpr int kParts = kExtent / kPartRows, kPartBytes = kPartRows * 128;
  char bytes[kParts * kPartBytes];

  // `m` has aligned rows, which run along this tile's major axis. With `tf32`, TMA rounds floats on the way.
  static Source<T> source(const View<const T>& m, bool tf32) {
    return {current_gpu().has_wgmma ? tensor_map(m, kPartRows, tf32) : CUtensorMap{}, m};
  }

  static __device__ constexpr unsigned offset(unsigned mn, unsigned k) {
    const unsigned row = kKMajor ? mn : k, col = kKMajor ? k : mn % kK;
    return (kKMajor ? 0 : mn / kK * kPartBytes) + row * 128 + (col * unsigned{sizeof(T)} ^ row % 8 * 16);
  }

  // The element (mn + more_mn, k + more_k). The second terms are constants that share no bit with the first, so all of
  // their offset but the three swizzled bits becomes an immediate of the load.
  template <class As>
  __device__ __forceinline__ const As& element(unsigned mn, unsigned k, unsigned more_mn, unsigned more_k) const {
    const unsigned more = offset(more_mn, more_k), swizzled = more & 0x70;
    return *reinterpret_cast<const As*>(bytes + (offset(mn, k) ^ swizzled) + (more - swizzled));
  }

  // By all producer threads. What lies outside the matrix becomes zero.
  __device__ __forceinline__ void start_loading(const Source<T>& from, int mn, int k, Mbarrier& landed) {
    each_part(mn, k, [&](int part, int row, int col) {
      if constexpr (kCompiled.has_wgmma) {
        tma_load(from.map, row, col, bytes + part * kPartBytes, landed);
      } else {
        copy_part(from.view, row, col, shared_address(bytes + part * kPartBytes));
      }
    });
  }

  // Into L2, by TMA.
  static __device__ __forceinline__ void prefetch(const Source<T>& from, int mn, int k) {
    each_part(mn, k, [&](int, int row, int col) { tma_prefetch(from.map, row, col); });
  }

 private:
  template <class Body>
  static __device__ __forceinline__ void each_part(int mn, int k, const Body& body) {
    NERV_UNROLL
    for (int part = 0; part < kParts; ++part) kKMajor ? body(part, mn, k) : body(part, k, mn + part * kK);
  }

  // Eight threads copy a row.
  static __device__ __forceinline__ void copy_part(const View<const T>& from, int row, int col, uint32_t to) {
    constexpr int kRowsAtOnce = ceil_div(kProducerThreads, 8);
    const int piece = threadIdx.x % 8, first = threadIdx.x % kProducerThreads / 8;
    const int rows = from.rows, cols = from.cols;
    const bool inside = row + kPartRows <= rows && col + kK <= cols;
    row += first, col += piece * (kK / 8), to += first * 128 + (piece ^ first % 8) * 16;
    if (inside) {  // in a fifth of the instructions
      const T* source = at<const T>(from, row, col);
      NERV_UNROLL
      for (int r = 0; r < kPartRows; r += kRowsAtOnce, source += kRowsAtOnce * from.row_stride)
        cp_async_zero_fill(source, to + r * 128, 16);
      return;
    }
    const int bytes = clamp(cols - col, 0, kK / 8) * sizeof(T);
#pragma unroll 1
    for (int r = 0; r < kPartRows; r += kRowsAtOnce) {
      cp_async_zero_fill(at<const T>(from, min(row + r, rows - 1), bytes ? col : 0), to + r * 128,
                         row + r < rows ? bytes : 0);
    }
  }
};

}  // namespace nerv::tiled
