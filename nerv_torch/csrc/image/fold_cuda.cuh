// The GPU side of col2im. Each pixel gathers its own sum, so there are no atomics.
#pragma once

#include "image/window.h"
#include "loops/access.cuh"
#include "loops/shared_copy.cuh"
#include "loops/tiles.h"

namespace nerv {
namespace loops {

constexpr int kTapsInFlight = 3;

// Sums and writes one pixel in `count` of G channels, which share the index arithmetic of each tap. Unused lanes reread
// the last channel, which is cheaper than predicating each load. `columns` starts at the position `origin`.
template <int G, bool kInTile, class T, class Index>
__device__ __forceinline__ void sum_taps(const SlidingWindow& w, const T* columns, const Strides<Index>& strides,
                                         Voxel origin, Voxel at, T* channels, int count) {
  const auto own = lanes<G>([&](int k) { return Index{std::min(k, count - 1)}; });
  Acc<T> sums[G] = {};
  w.each_line_over<Index>(at, [&](Index tap, int pz, int py) {
    NERV_ROLLED
    for (int dx = 0; dx < w.x.taps; dx += kTapsInFlight) {
      Lanes<T, G> terms[kTapsInFlight];
      bool covers[kTapsInFlight];
      each_lane<kTapsInFlight>([&](int n) {
        const int px = w.x.position(at.x, dx + n);
        covers[n] = (dx + n < w.x.taps) & w.x.has_position(px);
        const Voxel position{pz - origin.z, py - origin.y, px - origin.x};
        const T* const from = columns + (covers[n] ? (tap + dx + n) * strides.tap + strides.to(position) : 0);
        terms[n] = lanes<G>([&](int k) {
          return kInTile ? from[own[k] * strides.channel] : *global_offset(from, own[k], strides.channel);
        });
      });
      each_lane<kTapsInFlight>([&](int n) {
        each_lane<G>([&](int k) {
          if (covers[n]) sums[k] += value_of(terms[n][k]);
        });
      });
    }
  });
  T* const to = channels + w.offset<Index>(at);
  const Index pixels = w.pixels();
  each_lane<G>([&](int k) {
    if (k < count) *global_offset(to, Index{k}, pixels) = static_cast<T>(sums[k]);
  });
}

// For any window and size: one thread for each pixel. In the layout "cfo", a warp's loads coalesce at any width.
template <class T, class Index>
struct FoldPixels {
  static constexpr int G = sizeof(T) == 2 && sizeof(Index) == 4 ? 8 : 4;
  SlidingWindow w;
  View<const T> columns;
  View<T> image;
  Strides<Index> strides;
  Divisor bands{ceil_div(w.channels, G)};

  void launch() const { for_tiles(*this, ceil_div(image.rows * bands.value() * w.pixels(), kBlock)); }

  __device__ __forceinline__ void operator()(Index tile, void*) const {
    auto at = split<Index>(tile * kBlock + threadIdx.x, w.z.by_pixels, w.y.by_pixels, w.x.by_pixels);
    const int64_t sample = take_quotient(at.outer, bands), first = at.outer * G;
    if (sample >= image.rows) return;
    sum_taps<G, false>(w, columns.row(sample) + first * strides.channel, strides, {}, at,
                       image.row(sample) + first * w.pixels(), std::min<Index>(w.channels - first, +G));
  }
};

// One axis of a box of pixels.
struct Side {
  int pixels, positions;  // in a box, and the most that lie over it
  Divisor by_pixels, boxes;

  Side(const Axis& axis, int pixels)
      : pixels(pixels),
        positions(std::min((pixels - 1 + axis.reach()) / axis.stride + 1, axis.positions)),
        by_pixels(pixels),
        boxes(ceil_div(axis.pixels, pixels)) {}

  NERV_HD Stretch over(const Axis& axis, int first) const {
    return axis.starting(first - axis.reach(), first + pixels - 1);
  }
};

// For the layout "ocf", where adjacent pixels would read addresses a whole row apart. A tile is a box of pixels in a
// band of channels. It first copies all the positions that overlap the box to shared memory. Those that boxes share
// come from L2.
template <class T, int G>
struct FoldBoxes {
  static constexpr int N = kVectorWidth<T>, kRowBytes = G > 1 ? 256 : 128;
  SlidingWindow w;
  View<const T> columns;
  View<T> image;
  Strides<int64_t> strides = Strides<int64_t>::of(w, true);
  int taps = w.taps(),
      band = std::min<int64_t>(w.channels, G* next_power_of_two(ceil_div(kRowBytes / sizeof(T), G* taps)));
  int spare = strides.x % N || band * taps % N || !has_aligned_rows<N>(columns) ? N - 1 : 0;
  Divisor bands{ceil_div(w.channels, band)}, words{ceil_div(band * taps + spare, N)}, wide{1};
  Strides<int> in_tile{};
  const T* end = end_of(columns);
  Side z{w.z, w.z.pixels}, y{w.y, w.y.pixels}, x{w.x, w.x.pixels};

  // Shrinks the box until it fits. Returns false if a position would then be read more than `max_reads` times on
  // average.
  bool launch(int max_reads) {
    // An odd pitch, counted in vectors, avoids bank conflicts between a warp's positions.
    int pitch = pitch_like<T>(strides.x, words.value() * N);
    if (pitch % (2 * N) == 0) pitch += N;
    const auto positions = [&] { return int64_t{z.positions} * y.positions * x.positions; };
    const auto bytes = [&] {
      return sizeof(T) * (z.positions * (y.positions * (int64_t{x.positions} * pitch + spare) + spare) + spare);
    };
    while (bytes() > std::max<size_t>(2 * kTileBytes, most_shared_bytes() / 3)) {
      const int longest = std::max({z.pixels, y.pixels, x.pixels / 3, 2});
      const auto [side, axis] = z.pixels == longest   ? std::pair{&z, &w.z}
                                : y.pixels == longest ? std::pair{&y, &w.y}
                                                      : std::pair{&x, &w.x};
      if (side->pixels == 1) return false;
      *side = Side(*axis, shorter_part(axis->pixels, side->pixels));
    }
    const int64_t boxes = z.boxes.value() * y.boxes.value() * x.boxes.value();
    if (boxes * positions() > max_reads * w.positions()) return false;
    const int line = pitch_like<T>(strides.y, x.positions * pitch);
    wide = Divisor(x.positions), in_tile = {taps, 1, pitch_like<T>(strides.z, y.positions * line), line, pitch};
    return for_tiles(*this, image.rows * bands.value() * boxes, bytes()), true;
  }

  __device__ __forceinline__ void operator()(int number, void* scratch) const {
    const auto box = split(take_quotient(number, bands), z.boxes, y.boxes, x.boxes);
    const int first = number * band, channels = std::min<int>(w.channels - first, band);
    const Voxel corner{box.z * z.pixels, box.y * y.pixels, box.x * x.pixels};
    const Stretch planes = z.over(w.z, corner.z), lines = y.over(w.y, corner.y), span = x.over(w.x, corner.x);
    const Voxel origin{planes.first, lines.first, span.first};
    const T* const source = columns.row(box.outer) + first * taps + strides.to(origin);
    T* const tile = static_cast<T*>(scratch) + misalignment(source);

    NERV_ROLLED
    for (int item = threadIdx.x; item < planes.count * x.positions * static_cast<int>(words.value()); item += kBlock) {
      int word = item, px = take_quotient(word, words), pz = take_quotient(px, wide);
      if (word * N >= channels * taps + spare || px >= span.count) continue;
      const T* const from = source + strides.to({pz, 0, px}) + word * N;
      T* const to = tile + in_tile.to({pz, 0, px}) + word * N;
      cp_async_covering<4>(from, strides.y, end, to, in_tile.y, lines.count);
    }
    wait_for_shared_copies();

    NERV_ROLLED
    for (int item = threadIdx.x; item < ceil_div(channels, G) * z.pixels * y.pixels * x.pixels; item += kBlock) {
      const auto at = split(item, z.by_pixels, y.by_pixels, x.by_pixels);
      const Voxel pixel{corner.z + at.z, corner.y + at.y, corner.x + at.x};
      const int channel = at.outer * G;
      if (!w.holds(pixel)) continue;
      sum_taps<G, true>(w, tile + channel * taps, in_tile, origin, pixel,
                        image.row(box.outer) + (first + channel) * w.pixels(), channels - channel);
    }
  }
};

}  // namespace loops

template <class T>
void fold(SlidingWindow w, View<const T> columns, bool by_rows, View<T> image) {
  using namespace loops;
  const bool fits_32_bits = w.offsets_fit_32_bits(image.rows);
  if (fits_32_bits && by_rows) {
    // A large window leaves shared memory for a useful box only with fewer channels for each thread.
    if (FoldBoxes<T, 4>{w, columns, image}.launch(8) || FoldBoxes<T, 1>{w, columns, image}.launch(16)) return;
  }
  if (!fits_32_bits || by_rows)
    return FoldPixels<T, int64_t>{w, columns, image, Strides<int64_t>::of(w, by_rows)}.launch();
  // Contiguous samples count as one sample with more channels, so that each thread finds G channels to work on.
  if (is_dense(image) && is_dense(columns)) w.channels *= std::exchange(image.rows, 1);
  FoldPixels<T, int>{w, columns, image, Strides<int>::of(w, false)}.launch();
}

}  // namespace nerv
