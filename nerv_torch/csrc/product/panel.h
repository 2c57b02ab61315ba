// A CPU product for callers that reuse its right operand or consume its result at once. The right operand is packed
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

// Copies b into `panels`, as [ceil(cols / kPanelWidth), rows, kPanelWidth] with zeros past the last column.
template <class T>
void pack_panels(const View<const T>& b, T* panels) {
  parallel_for(ceil_div(b.cols, kPanelWidth), 1024 / (b.rows + 1) + 1, [&](int64_t panel, int64_t end) {
    constexpr int64_t kRun = 16;  // rows at a time, so that a transposed b is read a cache line at a time
    for (; panel < end; ++panel) {
      const int64_t first = panel * kPanelWidth, width = std::min<int64_t>(kPanelWidth, b.cols - first);
      T* to = panels + first * b.rows;
      if (width < kPanelWidth) std::fill_n(to, b.rows * kPanelWidth, T(0));
      if (b.col_stride == 1) {
        for (int64_t k = 0; k < b.rows; ++k) std::copy_n(b.row(k) + first, width, to + k * kPanelWidth);
        continue;
      }
      for (int64_t start = 0; start < b.rows; start += kRun) {
        for (int64_t j = 0; j < width; ++j) {
          for (int64_t k = start; k < std::min(start + kRun, b.rows); ++k) to[k * kPanelWidth + j] = b(k, first + j);
        }
      }
    }
  });
}

// out = a @ panel, in blocks of kRows rows and then of fewer.
template <class T, int kRows = std::clamp<int>(kAccumulators * kVectorBytes / (kPanelWidth * sizeof(T)), 1, 8)>
void multiply_panel(View<const T> a, const T* panel, T (*out)[kPanelWidth]) {
  typedef T Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T)), may_alias));
  constexpr int kVectors = kPanelWidth * sizeof(T) / kVectorBytes;
  for (; a.rows >= kRows; a.rows -= kRows, a.data += kRows * a.row_stride, out += kRows) {
    Vector sums[kRows][kVectors] = {};
    for (int64_t k = 0; k < a.cols; ++k) {
      const Vector* b = reinterpret_cast<const Vector*>(panel + k * kPanelWidth);
      NERV_UNROLL
      for (int r = 0; r < kRows; ++r) {
        NERV_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] += a(r, k) * b[v];
      }
    }
    NERV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      NERV_UNROLL
      for (int v = 0; v < kVectors; ++v) reinterpret_cast<Vector*>(out[r])[v] = sums[r][v];
    }
  }
  if constexpr (kRows > 1) multiply_panel<T, (kRows + 1) / 2>(a, panel, out);
}

}  // namespace nerv
