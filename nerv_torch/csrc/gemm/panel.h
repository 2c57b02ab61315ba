// A CPU GEMM for callers that reuse its right operand or consume its result at once. The right operand is packed
// into panels of kPanelWidth columns, and a block of the result stays in vector registers while a panel streams by.
#pragma once

#include <algorithm>

#include "common/device.h"
#include "common/view.h"

namespace nerv {

constexpr int kPanelWidth = 32;

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kAccumulators = 12;
#else
constexpr int kVectorBytes = 16, kAccumulators = 16;
#endif

constexpr int kSide = 8;

// Three rounds of interleaving rows i and i + 4 transpose 8 x 8 values in registers.
template <class T>
void transpose_square(const T* from, int64_t from_pitch, T* to, int64_t to_pitch) {
  typedef T Row __attribute__((vector_size(kSide * sizeof(T)), aligned(sizeof(T)), may_alias));
  Row rows[4][kSide];
  NERV_UNROLL
  for (int i = 0; i < kSide; ++i) rows[0][i] = *reinterpret_cast<const Row*>(from + i * from_pitch);
  NERV_UNROLL
  for (int n = 0; n < 3 * kSide / 2; ++n) {
    const int round = n / 4, i = n % 4;
    const Row a = rows[round][i], b = rows[round][i + 4];
    rows[round + 1][2 * i] = Row{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
    rows[round + 1][2 * i + 1] = Row{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
  }
  NERV_UNROLL
  for (int i = 0; i < kSide; ++i) *reinterpret_cast<Row*>(to + i * to_pitch) = rows[3][i];
}

// Copies a small matrix with any strides into rows that are `pitch` apart.
template <class T>
void copy_block(const View<const T>& from, T* to, int64_t pitch) {
  if (from.col_stride == 1) {
    for (int64_t r = 0; r < from.rows; ++r) {
#pragma omp simd
      for (int64_t c = 0; c < from.cols; ++c) to[r * pitch + c] = from.row(r)[c];
    }
    return;
  }
  const int64_t rows = from.row_stride == 1 ? from.rows / kSide * kSide : 0, cols = from.cols / kSide * kSide;
  for (int64_t c = 0; c < cols; c += kSide) {
    for (int64_t r = 0; r < rows; r += kSide) transpose_square(&from(r, c), from.col_stride, to + r * pitch + c, pitch);
  }
  for (int64_t r = 0; r < from.rows; ++r) {
    for (int64_t c = r < rows ? cols : 0; c < from.cols; ++c) to[r * pitch + c] = from(r, c);
  }
}

// Copies up to kPanelWidth columns into a panel, with zeros after them.
template <class T>
void pack_panel(const View<const T>& columns, T* panel) {
  if (columns.cols < kPanelWidth) std::fill_n(panel, columns.rows * kPanelWidth, T(0));
  copy_block(columns, panel, kPanelWidth);
}

// out = a @ panel for an `a` with contiguous rows, in blocks of kRows rows and then of fewer.
template <class T, int kRows = std::clamp<int>(kAccumulators * kVectorBytes / (kPanelWidth * sizeof(T)), 1, 12)>
void multiply_panel(View<const T> a, const T* panel, T (*out)[kPanelWidth]) {
  typedef T Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T)), may_alias));
  constexpr int kVectors = kPanelWidth * sizeof(T) / kVectorBytes;
  // Hiding the FMA latency takes eight independent accumulators. With few rows, K is split into chains to get that
  // many.
  constexpr int kChains = std::max(1, 8 / (kRows * kVectors));
  for (; a.rows >= kRows; a.rows -= kRows, a.data += kRows * a.row_stride, out += kRows) {
    Vector accumulators[kChains][kRows][kVectors] = {};
    const auto add = [&](int chain, int64_t k) __attribute__((always_inline)) {
      const Vector* b = reinterpret_cast<const Vector*>(panel + k * kPanelWidth);
      NERV_UNROLL
      for (int n = 0; n < kRows * kVectors; ++n)
        accumulators[chain][n / kVectors][n % kVectors] += a.row(n / kVectors)[k] * b[n % kVectors];
    };
    int64_t k = 0;
    for (; k + kChains <= a.cols; k += kChains) {
      NERV_UNROLL
      for (int chain = 0; chain < kChains; ++chain) add(chain, k + chain);
    }
    for (; k < a.cols; ++k) add(0, k);
    NERV_UNROLL
    for (int n = 0; n < kRows * kVectors; ++n) {
      Vector sum = accumulators[0][n / kVectors][n % kVectors];
      NERV_UNROLL
      for (int chain = 1; chain < kChains; ++chain) sum += accumulators[chain][n / kVectors][n % kVectors];
      reinterpret_cast<Vector*>(out[n / kVectors])[n % kVectors] = sum;
    }
  }
  if constexpr (kRows > 1) multiply_panel<T, (kRows > 8 ? 8 : (kRows + 1) / 2)>(a, panel, out);
}

}  // namespace nerv
