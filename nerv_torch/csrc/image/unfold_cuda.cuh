// The GPU side of im2col. Its traffic is nearly all stores. A sector that two warps write takes 70% longer, so both
// kernels start each warp on a sector. To stay bound by memory they may spend only about 30 instructions on a float32
// element and 15 on a 16-bit one, so a thread works out its sources once and uses them for several stores.
#pragma once

#include <numeric>

#include "image/window.h"
#include "loops/access.cuh"
#include "loops/shared_copy.cuh"
#include "loops/tiles.h"

namespace nerv {
namespace loops {

template <class T>
constexpr int kSector = kSectorBytes / sizeof(T);

// For any window, size and layout. A thread gathers the same N adjacent elements in each of several samples.
template <class T, class Index>
struct UnfoldElements {
  static constexpr int N = sizeof(T) == 2 ? 4 : 2, kSamples = 4 * N, kInFlight = 4;
  SlidingWindow w;
  View<const T> image;
  View<T> columns;
  bool by_rows;
  Divisor pitch{by_rows ? w.channels * w.taps() : w.positions()}, tiles{ceil_div(ceil_div(columns.cols, N), kBlock)};

  void launch() const { for_tiles(*this, ceil_div(image.rows, kSamples) * tiles.value()); }

  // The offset of an element's pixel in its sample, or -1 for padding.
  __device__ __forceinline__ Index source(Index col) const {
    const Index row = take_quotient(col, pitch);
    const auto at = split(by_rows ? row : col, w.z.by_positions, w.y.by_positions, w.x.by_positions);
    const auto tap = split(by_rows ? col : row, w.z.by_taps, w.y.by_taps, w.x.by_taps);
    const Voxel pixel{w.z.pixel(at.z, tap.z), w.y.pixel(at.y, tap.y), w.x.pixel(at.x, tap.x)};
    return w.holds(pixel) ? (at.outer * Index(w.channels) + tap.outer) * Index(w.pixels()) + w.offset<Index>(pixel)
                          : -1;
  }

  __device__ __forceinline__ void operator()(int tile, void*) const {
    const int64_t first_sample = int64_t{take_quotient(tile, tiles)} * kSamples;
    const Index first = (Index{tile} * kBlock + threadIdx.x) * N;
    const int count = std::min<Index>(columns.cols - first, +N);
    if (count <= 0) return;
    const auto sources = lanes<N>([&](int k) { return k < count ? source(first + k) : -1; });
    const T* from = image.row(first_sample);
    T* to = columns.row(first_sample) + first;
    NERV_ROLLED
    for (int left = std::min<int64_t>(image.rows - first_sample, +kSamples); left > 0; left -= kInFlight) {
      Lanes<T, N> values[kInFlight];  // padding reads pixel 0, which is cheaper than predicating each load
      each_lane<kInFlight>([&](int n) {
        values[n] = lanes<N>([&](int k) { return *global_offset(from, std::max<Index>(sources[k], 0), Index{1}); });
        if (n + 1 < left) from += image.row_stride;
      });
      each_lane<kInFlight>([&](int n) {
        if (n < left) write(to, lanes<N>([&](int k) { return sources[k] < 0 ? T{} : values[n][k]; }), count);
        to += columns.row_stride;
      });
    }
  }
};

template <class T>
void unfold_elements(SlidingWindow w, View<const T> image, bool by_rows, View<T> columns) {
  const auto launch = [&](View<const T> from, View<T> to) {
    const bool fits_32_bits = std::max(from.cols, to.cols) < 1 << 30;
    fits_32_bits ? UnfoldElements<T, int>{w, from, to, by_rows}.launch()
                 : UnfoldElements<T, int64_t>{w, from, to, by_rows}.launch();
  };
  if (image.cols == 0) image = {columns.data, image.rows};  // it is all padding, which still reads a pixel
  if (!is_dense(image) || !is_dense(columns)) return launch(image, columns);
  // In "cfo" each channel can be a sample of its own. Samples are then joined until they are whole sectors.
  const int64_t samples = image.rows * (by_rows ? 1 : std::exchange(w.channels, 1));
  const int64_t pixels = w.channels * w.pixels(), elements = w.channels * w.taps() * w.positions();
  const int64_t joined = kSector<T> / std::gcd(elements, kSector<T>), rest = samples % joined;
  const auto launch_joined = [&](int64_t first, int64_t rows, int64_t each) {
    launch({image.data + first * pixels, rows, each * pixels, each * pixels},
           {columns.data + first * elements, rows, each * elements, each * elements});
  };
  launch_joined(0, samples / joined, joined);
  if (rest > 0) launch_joined(samples - rest, 1, rest);
}

// For the layout "ocf", where adjacent elements come from different lines and channels. A tile is a band of channels at
// adjacent positions of one plane: either whole lines, or a span of one line. The pixels that it reads, with their
// padding, are copied to a patch in shared memory. An element's offset in the patch is the sum of its tap's offset and
// its position's, which two tables hold.
template <class T>
struct UnfoldPatch {
  static constexpr int N = 8 / sizeof(T), kChannelsAtOnce = 8;
  SlidingWindow w;
  View<const T> image;
  View<T> columns;
  int band, lines, span;
  int taps = w.taps(), pitch = w.channels * taps;
  int apart = std::max(kSector<T> / std::gcd(pitch, kSector<T>), 8);  // rows that have the same alignment
  Divisor height{w.y.under(lines)}, width{w.x.under(span)};
  Divisor per_row{round_up(band * taps + kSector<T> - 1, kSector<T>) / N};
  Divisor bands{ceil_div(w.channels, band)}, down{ceil_div(w.y.positions, lines)},
      across{ceil_div(w.x.positions, span)};

  // Shrinks the tile until its patch fits, and it is small enough to balance the SMs. Returns false if none fits.
  static bool launch(const SlidingWindow& w, View<const T> image, View<T> columns) {
    constexpr int kRowBytes = 1 << 10, kPatchBytes = 28 << 10, kOutputBytes = 48 << 10;
    int band = next_power_of_two(ceil_div(kRowBytes / sizeof(T), w.taps())), lines = w.y.positions,
        span = w.x.positions;
    if (w.channels < 2 * band) band = w.channels;
    const auto bytes = [&] {
      const double patch = double(sizeof(T)) * band * w.z.taps * w.y.under(lines) * w.x.under(span);
      return patch + sizeof(uint16_t) * (band * w.taps() + lines * span + 4);
    };
    while (bytes() > kPatchBytes || sizeof(T) * w.taps() * band * lines * span > kOutputBytes) {
      if (lines > 1) {
        lines = shorter_part(w.y.positions, lines);
      } else if (span > kWarp) {
        span = ceil_div(span, 2);
      } else if (band > 1) {
        band = ceil_div(band, 2);
      } else {
        break;
      }
    }
    if (bytes() > kPatchBytes) return false;
    const UnfoldPatch op{w, image, columns, band, lines, span};
    for_tiles(op, image.rows * op.bands.value() * w.z.positions * op.down.value() * op.across.value(), bytes());
    return true;
  }

  __device__ __forceinline__ void operator()(int tile, void* scratch) const {
    const auto at = split(take_quotient(tile, bands), w.z.by_positions, down, across);
    const Voxel corner{at.z, at.y * lines, at.x * span};
    const int first = tile * band, channels = std::min<int>(w.channels - first, band), cols = channels * taps;
    const int rows = std::min(w.y.positions - corner.y, lines) * std::min(w.x.positions - corner.x, span);
    uint16_t *const of_tap = static_cast<uint16_t*>(scratch), *const of_position = of_tap + cols;  // in bytes
    T* const patch = reinterpret_cast<T*>(of_tap + round_up(cols + rows, 4));

    const int high = height.value(), wide = width.value();
    const auto offset = [&](int plane, int y, int x) { return sizeof(T) * ((plane * high + y) * wide + x); };
    NERV_ROLLED
    for (int i = threadIdx.x; i < cols; i += kBlock) {
      const auto tap = split(i, w.z.by_taps, w.y.by_taps, w.x.by_taps);
      of_tap[i] = offset(tap.outer * w.z.taps + tap.z, tap.y * w.y.dilation, tap.x * w.x.dilation);
    }
    NERV_ROLLED
    for (int i = threadIdx.x; i < rows; i += kBlock) {
      int x = i, y = take_quotient(x, w.x.by_positions);
      of_position[i] = offset(0, y * w.y.stride, x * w.x.stride);
    }
    load_patch(image.row(at.outer) + first * w.pixels(), channels, corner, patch);

    // A thread keeps to its N columns, and steps down `apart` rows at a time.
    const int64_t position = (corner.z * w.y.positions + corner.y) * w.x.positions + corner.x;
    NERV_ROLLED
    for (int item = threadIdx.x; item < apart * static_cast<int>(per_row.value()); item += kBlock) {
      int col = item, row = take_quotient(col, per_row);
      T* to = columns.row(at.outer) + (position + row) * pitch + first * taps;
      col = col * N - offset_in_line(to) % kSectorBytes / sizeof(T), to += col;
      if (col + N <= 0 || col >= cols) continue;
      const auto sources =
          lanes<N>([&](int k) { return reinterpret_cast<const char*>(patch) + of_tap[clamp(col + k, 0, cols - 1)]; });
      const bool whole = col >= 0 && col + N <= cols;
#pragma unroll 2
      for (; row < rows; row += apart, to += int64_t{apart} * pitch) {
        const auto values = lanes<N>([&](int k) { return *reinterpret_cast<const T*>(sources[k] + of_position[row]); });
        if (whole) {
          store<N>(to, [&](int k) { return values[k]; });
        } else {
          each_lane<N>([&](int k) {
            if (0 <= col + k && col + k < cols) to[k] = values[k];
          });
        }
      }
    }
  }

  __device__ __forceinline__ void load_patch(const T* from, int channels, Voxel corner, T* patch) const {
    const int area = w.z.taps * height.value() * width.value(), pixels = w.pixels();
    block_for(area * ceil_div(channels, kChannelsAtOnce), [&](int i) {
      const auto at = split(i, w.z.by_taps, height, width);
      const Voxel pixel{w.z.pixel(corner.z, at.z), w.y.pixel(corner.y, 0) + at.y, w.x.pixel(corner.x, 0) + at.x};
      const int first = at.outer * kChannelsAtOnce, count = channels - first, readable = w.holds(pixel) ? count : 0;
      const T* const source = global_offset(from, first, pixels) + (readable ? w.offset<int>(pixel) : 0);
      const auto values =
          lanes<kChannelsAtOnce>([&](int k) { return k < readable ? *global_offset(source, k, pixels) : T{}; });
      each_lane<kChannelsAtOnce>([&](int k) {
        if (k < count) patch[i + (first - at.outer + k) * area] = values[k];
      });
    });
  }
};

}  // namespace loops

template <class T>
void unfold(const SlidingWindow& w, View<const T> image, bool by_rows, View<T> columns) {
  constexpr int kShortestRow = 64;  // shorter rows read few enough lines for a gather
  const bool in_patches = by_rows && w.channels * w.taps() >= kShortestRow && w.offsets_fit_32_bits(image.rows);
  if (!in_patches || !loops::UnfoldPatch<T>::launch(w, image, columns))
    loops::unfold_elements(w, image, by_rows, columns);
}

}  // namespace nerv
