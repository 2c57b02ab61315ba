// A large float32 GEMM on the CPU, from the panel kernel.
//
// Each thread takes a rectangle of the result. For a range of K it copies its rows of `a` into the
// second-level cache, and passes them against one panel of `b` after another, each packed into the first-level cache.
#pragma once

#include <memory>

#include "gemm/panel.h"

namespace nerv {

// Starts fetching the share [from, to) / whole of a block's cache lines.
inline void prefetch_share(View<const float> block, int64_t from, int64_t to, int64_t whole) {
  if (block.col_stride != 1) block = block.transposed();
  for (int64_t r = block.rows * from / whole; r < block.rows * to / whole; ++r) {
    for (int64_t c = 0; c < block.cols; c += 16) __builtin_prefetch(&block(r, c), 0, 2);
  }
}

inline void blocked_gemm(View<const float> a, View<const float> b, View<float> out, float alpha, float beta) {
  constexpr int64_t kMostRows = 384, kMostDepth = 256, kPitch = kMostDepth + 16, kRowsAtOnce = 24;
  const int64_t threads = thread_count(), panels = ceil_div(out.cols, kPanelWidth);
  const int64_t height = round_up(ceil_div(out.rows, ceil_div(out.rows, kMostRows)), kRowsAtOnce);
  const int64_t bands = ceil_div(out.rows, height), run = ceil_div(a.cols, ceil_div(a.cols, kMostDepth));

  // The panels of all bands are counted through, and dealt out evenly.
  parallel_for(bands * panels, std::max<int64_t>(1, bands * panels / threads), [&](int64_t begin, int64_t end) {
    const std::unique_ptr<float[]> rows(new float[kMostRows * kPitch]);
    alignas(64) float panel[kMostDepth * kPanelWidth], sums[kRowsAtOnce][kPanelWidth];
    for (int64_t stop; begin < end; begin = stop) {
      const int64_t band = begin / panels, top = band * height, count = std::min(height, out.rows - top);
      stop = std::min(end, (band + 1) * panels);
      for (int64_t k = 0; k < a.cols; k += run) {
        const int64_t depth = std::min(run, a.cols - k);
        copy_block(a.block(top, k, count, depth), rows.get(), kPitch);
        for (int64_t left = (begin - band * panels) * kPanelWidth; left < (stop - band * panels) * kPanelWidth;
             left += kPanelWidth) {
          const int64_t width = std::min<int64_t>(kPanelWidth, out.cols - left);
          pack_panel(b.block(k, left, depth, width), panel);
          for (int64_t r = 0; r < count; r += kRowsAtOnce) {
            const View<float> target = out.block(top + r, left, std::min(kRowsAtOnce, count - r), width);
            prefetch_share(target, 0, 1, 1);
            // The next panel's source arrives a few cache lines at a time.
            const View<const float> next = b.block(k, left + width, depth, std::min(width, out.cols - left - width));
            prefetch_share(next, r, std::min(r + kRowsAtOnce, count), count);
            multiply_panel<float>({rows.get() + r * kPitch, target.rows, depth, kPitch}, panel, sums);
            const float old = k == 0 ? beta : 1;
            for (int64_t i = 0; i < target.rows; ++i) {
              float* to = target.row(i);
              for (int64_t j = 0; j < width; ++j) to[j] = alpha * sums[i][j] + (old == 0 ? 0 : old * to[j]);
            }
          }
        }
      }
    }
  });
}

}  // namespace nerv
