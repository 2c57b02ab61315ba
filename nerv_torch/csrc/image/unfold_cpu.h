// The CPU side of im2col: one tap and one line at a time, which in the layout "cfo" is a plain copy or sum.
#pragma once

#include <vector>

#include "image/window.h"
#include "loops/stream.h"

namespace nerv {

// Calls `use(sample, line)` for each line of `kBy` in each channel. The order is that of the columns in memory.
template <Divisor Axis::* kBy, class Use>
void each_line(const SlidingWindow& w, int64_t samples, bool by_rows, const Use& use) {
  const int64_t depth = (w.z.*kBy).value(), height = (w.y.*kBy).value(), lines = depth * height;
  const Divisor inner(by_rows ? w.channels : lines), outer(by_rows ? lines : w.channels);
  parallel_for(samples * lines * w.channels, grain_for(w.taps() * w.x.positions),
               [&](int64_t begin, int64_t end) __attribute__((flatten)) {
                 for (int64_t i = begin; i < end; ++i) {
                   const auto low = inner.divide(i), high = outer.divide(low.quotient);
                   const auto line = (w.y.*kBy).divide(by_rows ? high.remainder : low.remainder);
                   use(high.quotient, Split<int64_t>{{int(line.quotient), int(line.remainder), 0},
                                                     by_rows ? low.remainder : high.remainder});
                 }
               });
}

// Calls `use(i * a, i * b)` for i below `count`, in vectors if both steps are 1.
template <class Use>
NERV_HD void step_along(int count, int64_t a, int64_t b, const Use& use) {
  if (a == 1 && b == 1) return simd_for<kSimdStep<float>>(count, [&](int64_t i) { use(i, i); });
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) use(i * a, i * b);
}

// For each tap of a line, the positions at which it lies on a pixel.
inline std::vector<Stretch> on_pixels(const Axis& x) {
  std::vector<Stretch> stretches;
  for (int shift = 0; shift <= x.reach(); shift += x.dilation)
    stretches.push_back(x.starting(-shift, x.pixels - 1 - shift));
  return stretches;
}

template <class T>
void unfold(const SlidingWindow& w, View<const T> image, bool by_rows, View<T> columns) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, T>;  // g++ does not vectorise a copy of structs
  const auto strides = Strides<int64_t>::of(w, by_rows);
  const std::vector<Stretch> stretches = on_pixels(w.x);
  expect_writes(columns);
  each_line<&Axis::by_positions>(w, image.rows, by_rows, [&](int64_t sample, Split<int64_t> at) {
    const T* const channel = image.row(sample) + at.outer * w.pixels();
    T* const first = columns.row(sample) + at.outer * strides.channel + strides.to(at);
    w.each_line_under(at, [&](int64_t tap, int64_t line, bool inside) {
      for (int dx = 0; dx < w.x.taps; ++dx) {
        const Stretch on = inside ? stretches[dx] : Stretch{};
        const auto* const from = reinterpret_cast<const Bits*>(channel + line + w.x.pixel(0, dx));
        const unsigned low = on.first * w.x.stride, inner = on.count * w.x.stride;
        auto* const to = reinterpret_cast<Bits*>(first + (tap + dx) * strides.tap);
        step_along(w.x.positions, strides.x, w.x.stride,
                   [=](int64_t i, int64_t j) { to[i] = static_cast<unsigned>(j - low) < inner ? from[j] : 0; });
      }
    });
  });
}

template <class T>
void fold(const SlidingWindow& w, View<const T> columns, bool by_rows, View<T> image) {
  const auto strides = Strides<int64_t>::of(w, by_rows);
  const std::vector<Stretch> stretches = on_pixels(w.x);
  const int padded_pixels = round_up(w.x.pixels, kSimdStep<float>);
  expect_writes(image);
  each_line<&Axis::by_pixels>(w, image.rows, by_rows, [&](int64_t sample, Split<int64_t> at) {
    thread_local std::vector<Acc<T>> line;
    line.assign(padded_pixels, 0);
    Acc<T>* const sums = line.data();
    const T* const channel = columns.row(sample) + at.outer * strides.channel;
    w.each_line_over<int64_t>(at, [&](int64_t tap, int pz, int py) {
      for (int dx = 0; dx < w.x.taps; ++dx) {
        const Stretch on = stretches[dx];
        const T* const from = channel + (tap + dx) * strides.tap + strides.to({pz, py, on.first});
        Acc<T>* const to = sums + w.x.pixel(on.first, dx);
        if (w.x.stride == 1 && !by_rows) {  // at fixed offsets in `sums`, or store forwarding would stall
          const unsigned low = to - sums, count = on.count;
          step_along(padded_pixels, 1, 1, [=](int64_t i, int64_t) {
            sums[i] += static_cast<unsigned>(i) - low < count ? value_of(from[i - low]) : 0;
          });
          continue;
        }
        step_along(on.count, w.x.stride, strides.x, [=](int64_t i, int64_t j) { to[i] += value_of(from[j]); });
      }
    });
    T* const to = image.row(sample) + at.outer * w.pixels() + w.offset<int64_t>(at);
    step_along(w.x.pixels, 1, 1, [=](int64_t i, int64_t) { assign(to[i], sums[i]); });
  });
}

}  // namespace nerv
