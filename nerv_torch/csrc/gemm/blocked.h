// A large float32 GEMM on the CPU, from the panel kernel.
//
// Each thread takes a rectangle of the result. For each range of K it packs its rows of `a` into a buffer that stays in
// L2, and multiplies them by one panel of `b` after another, each packed to stay in L1.
#pragma once

#include <memory>

#include "gemm/panel.h"

namespace nerv {

// Prefetches a block's rows from the fraction `from / whole` of them to the fraction `to / whole`.
inline void prefetch_fraction(View<const float> block, int64_t from, int64_t to, int64_t whole) {
  if (block.col_stride != 1) block = block.transposed();
  for (int64_t r = block.rows * from / whole; r < block.rows * to / whole; ++r) {
    for (int64_t c = 0; c < block.cols; c += 16) __builtin_prefetch(&block(r, c), 0, 2);
  }
}

inline void blocked_gemm(View<const float> a, View<const float> b, View<float> out, float alpha, float beta) {
  constexpr int64_t kBlockM = 384, kBlockK = 256, kPitch = kBlockK + 16, kRowsAtOnce = 24;
  const int64_t threads = thread_count(), panels = ceil_div(out.cols, kPanelWidth);
  const int64_t height = round_up(ceil_div(out.rows, ceil_div(out.rows, kBlockM)), kRowsAtOnce);
  const int64_t bands = ceil_div(out.rows, height), k_step = ceil_div(a.cols, ceil_div(a.cols, kBlockK));

  // A task is one panel in one band of rows. Each thread gets an equal range of tasks.
  parallel_for(bands * panels, std::max<int64_t>(1, bands * panels / threads), [&](int64_t begin, int64_t end) {
    const std::unique_ptr<float[]> rows(new float[kBlockM * kPitch]);
    alignas(64) float panel[kBlockK * kPanelWidth], accumulators[kRowsAtOnce][kPanelWidth];
    for (int64_t stop; begin < end; begin = stop) {
      const int64_t band = begin / panels, top = band * height, count = std::min(height, out.rows - top);
      stop = std::min(end, (band + 1) * panels);
      for (int64_t k = 0; k < a.cols; k += k_step) {
        const int64_t k_size = std::min(k_step, a.cols - k);
        copy_block(a.block(top, k, count, k_size), rows.get(), kPitch);
        for (int64_t left = (begin - band * panels) * kPanelWidth; left < (stop - band * panels) * kPanelWidth;
             left += kPanelWidth) {
          const int64_t width = std::min<int64_t>(kPanelWidth, out.cols - left);
          pack_panel(b.block(k, left, k_size, width), panel);
          for (int64_t r = 0; r < count; r += kRowsAtOnce) {
            const View<float> target = out.block(top + r, left, std::min(kRowsAtOnce, count - r), width);
            prefetch_fraction(target, 0, 1, 1);
            // Prefetch the next panel's part of `b`, a few cache lines in each iteration.
            const View<const float> next = b.block(k, left + width, k_size, std::min(width, out.cols - left - width));
            prefetch_fraction(next, r, std::min(r + kRowsAtOnce, count), count);
            multiply_panel<float>({rows.get() + r * kPitch, target.rows, k_size, kPitch}, panel, accumulators);
            const float old = k == 0 ? beta : 1;
            for (int64_t i = 0; i < target.rows; ++i) {
              float* to = target.row(i);
              for (int64_t j = 0; j < width; ++j) to[j] = alpha * accumulators[i][j] + (old == 0 ? 0 : old * to[j]);
            }
          }
        }
      }
    }
  });
}

}  // namespace nerv
