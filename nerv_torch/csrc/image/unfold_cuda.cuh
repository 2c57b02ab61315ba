// The GPU side of im2col. Its traffic is nearly all stores, which must be aligned. To stay bound by memory, a kernel
// may spend about 30 instructions on a float32 element and 15 on a 16-bit one.
#pragma once

#include "image/window.h"
#include "loops/access.cuh"
#include "loops/shared_copy.cuh"
#include "loops/tiles.h"

namespace nerv {
namespace loops {

// For the layout "cfo", where a line of positions is whole vectors. All taps in one column of the window read the same
// vectors, so a thread assembles each once, from a line of the padded image, and stores it for all those taps.
template <class T>
struct UnfoldLines {
  static constexpr int N = kVectorWidth<T>, kTapsAtOnce = 3;
  SlidingWindow w;
  View<const T> image;
  View<T> columns;
  Strides<int> strides = Strides<int>::of(w, false);
  Divisor depth{w.z.under(w.z.positions)}, height{w.y.under(w.y.positions)};
  Divisor per_line{w.x.positions / N}, channels{w.channels};

  bool launch() const {
    const double lines = double(depth.value()) * height.value(),
                 items = lines * image.rows * w.channels * per_line.value();
    const bool passes_over_lines = lines > 2. * w.z.positions * w.z.taps * w.y.positions * w.y.taps;
    if (w.x.positions % N || !has_aligned_rows<N>(columns) || passes_over_lines || items > 1 << 30) return false;
    return for_tiles(*this, std::ceil(items / kBlock)), true;
  }

  __device__ __forceinline__ void operator()(int tile, void*) const {
    auto at = split<int>(tile * kBlock + threadIdx.x, depth, height, per_line);
    const int sample = take_quotient(at.outer, channels);
    if (sample >= image.rows) return;
    const Voxel line{at.z - w.z.pad, at.y - w.y.pad, 0};
    const unsigned pixels = w.z.holds(line.z) & w.y.holds(line.y) ? w.x.pixels : 0;
    const T* const from = image.row(sample) + at.outer * w.pixels() + w.offset<int64_t>(line);
    T* const to = global_offset(columns.row(sample), at.outer, strides.channel) + at.x * N;
    NERV_ROLLED
    for (int dx = 0; dx < w.x.taps; dx += kTapsAtOnce) {
      Vector<T, N> vectors[kTapsAtOnce];
      const auto assemble = [&](int stride) {
        each_lane<kTapsAtOnce>([&](int n) {
          const int x = w.x.pixel(at.x * N, dx + n);
          const T* const first = from + x;
          vectors[n].generate([&](int k) { return x + k * stride < pixels ? first[k * stride] : T{}; });
        });
      };
      w.x.stride == 1 ? assemble(1) : assemble(w.x.stride);
      w.each_line_over<int>(line, [&](int tap, int pz, int py) {
        T* const first = to + strides.to({pz, py, 0});
        each_lane<kTapsAtOnce>([&](int n) {
          if (dx + n < w.x.taps) vectors[n].store(global_offset(first, tap + dx + n, strides.tap));
        });
      });
    }
  }
};

// A band of channels at adjacent positions of one plane: either whole lines, or a span of one line.
struct Section {
  int band, lines, span;
};

// A tile is one Section of the output. The pixels that it reads, with their padding, are copied to a patch in shared
// memory. An element's offset in the patch is the sum of its tap's offset and its position's, so two lookup tables
// serve either layout.
template <class T>
struct UnfoldPatch : Section {
  static constexpr int N = 8 / sizeof(T), kSector = 32 / sizeof(T), kChannelsAtOnce = 4;
  using PatchOffset = uint16_t;  // in bytes
  SlidingWindow w;
  View<const T> image;
  View<T> columns;
  bool by_rows;
  int taps = w.taps(), pitch = by_rows ? w.channels * taps : w.positions(),
      widest = by_rows ? band * taps : lines * span;
  // Whether every row of every tile starts on a sector. Stores to a sector that two warps share take 70% longer.
  bool aligned = has_aligned_rows<kSector>(columns) && widest % kSector == 0 &&
                 (by_rows ? pitch : (span < w.x.positions ? 1 : w.y.positions) * w.x.positions) % kSector == 0;
  Divisor height{w.y.under(lines)}, width{w.x.under(span)}, per_row{ceil_div(widest + !aligned * (kSector - 1), N)};
  Divisor by_pitch{pitch}, bands{ceil_div(w.channels, band)}, down{ceil_div(w.y.positions, lines)},
      across{ceil_div(w.x.positions, span)};

  static double bytes(const SlidingWindow& w, Section b) {
    const double patch = double(sizeof(T)) * b.band * w.z.taps * w.y.under(b.lines) * w.x.under(b.span);
    return patch + sizeof(PatchOffset) * (b.band * w.taps() + b.lines * b.span + 4);
  }

  void launch() const {
    for_tiles(*this, image.rows * bands.value() * w.z.positions * down.value() * across.value(), bytes(w, *this));
  }

  __device__ __forceinline__ void operator()(int tile, void* scratch) const {
    const auto at = split(take_quotient(tile, bands), w.z.by_positions, down, across);
    const Voxel corner{at.z, at.y * lines, at.x * span};
    const int first = tile * band, channels = std::min<int>(w.channels - first, band), all_taps = channels * taps;
    const int positions = std::min(w.y.positions - corner.y, lines) * std::min(w.x.positions - corner.x, span);
    PatchOffset *const of_tap = static_cast<PatchOffset*>(scratch), *const of_position = of_tap + all_taps;
    T* const patch = reinterpret_cast<T*>(of_tap + round_up(all_taps + positions, 4));

    start_patch(image.row(at.outer) + first * w.pixels(), channels, corner, patch);
    const int high = height.value(), wide = width.value();
    const auto place = [&](int plane, int y, int x) { return sizeof(T) * ((plane * high + y) * wide + x); };
    NERV_ROLLED
    for (int i = threadIdx.x; i < all_taps; i += kBlock) {
      const auto tap = split(i, w.z.by_taps, w.y.by_taps, w.x.by_taps);
      of_tap[i] = place(tap.outer * w.z.taps + tap.z, tap.y * w.y.dilation, tap.x * w.x.dilation);
    }
    NERV_ROLLED
    for (int i = threadIdx.x; i < positions; i += kBlock) {
      int x = i, y = take_quotient(x, w.x.by_positions);
      of_position[i] = place(0, y * w.y.stride, x * w.x.stride);
    }
    wait_for_shared_copies();

    const int64_t position = (corner.z * w.y.positions + corner.y) * w.x.positions + corner.x,
                  tap = int64_t{first} * taps;
    T* const to = columns.row(at.outer) + (by_rows ? position * pitch + tap : tap * pitch + position);
    fill(to, patch, by_rows ? of_position : of_tap, by_rows ? positions : all_taps, by_rows ? of_tap : of_position,
         by_rows ? all_taps : positions);
  }

  __device__ __forceinline__ void start_patch(const T* from, int channels, Voxel corner, T* patch) const {
    const int area = w.z.taps * height.value() * width.value(), pixels = w.pixels();
    NERV_ROLLED
    for (int i = threadIdx.x; i < area * ceil_div(channels, kChannelsAtOnce); i += kBlock) {
      const auto at = split(i, w.z.by_taps, height, width);
      const Voxel pixel{w.z.pixel(corner.z, at.z), w.y.pixel(corner.y, 0) + at.y, w.x.pixel(corner.x, 0) + at.x};
      const int first = at.outer * kChannelsAtOnce, count = channels - first, readable = w.holds(pixel) ? count : 0;
      const T* const source = global_offset(from, first, pixels) + (readable ? w.offset<int>(pixel) : 0);
      T* const to = patch + i + (first - at.outer) * area;
      if constexpr (sizeof(T) == 2) {  // cp.async needs at least 4 bytes
        const auto values = lanes<kChannelsAtOnce>([&](int k) { return k < readable ? source[k * pixels] : T{}; });
        each_lane<kChannelsAtOnce>([&](int k) {
          if (k < count) to[k * area] = values[k];
        });
      } else {
        each_lane<kChannelsAtOnce>([&](int k) {
          if (k < readable) cp_async<sizeof(T)>(source + k * pixels, to + k * area);
          if (!readable && k < count) to[k * area] = 0;
        });
      }
    }
  }

  __device__ __forceinline__ void fill(T* corner, const T* patch, const PatchOffset* of_row, int rows,
                                       const PatchOffset* of_col, int cols) const {
    const auto element = [&](int place) {
      return *reinterpret_cast<const T*>(reinterpret_cast<const char*>(patch) + place);
    };
    if (aligned && per_row.value() <= kBlock) {  // a thread keeps to its columns
      int col = threadIdx.x, row = take_quotient(col, per_row);
      const int apart = per_row.small_quotient(kBlock);
      if (row >= apart || col * N >= cols) return;
      const auto places = lanes<N>([&](int k) { return int{of_col[col * N + k]}; });
#pragma unroll 4
      for (; row < rows; row += apart)
        store<N>(global_offset(corner + col * N, row, pitch), [&](int k) { return element(of_row[row] + places[k]); });
      return;
    }
    const int lead = reinterpret_cast<uintptr_t>(corner) / sizeof(T) % kSector;
    if (cols == pitch && cols >= N) {  // contiguous rows: only the tile's two ends are partial sectors
      const int count = rows * cols;
#pragma unroll 4
      for (int i = threadIdx.x * N - lead; i < count; i += kBlock * N) {
        if (i < 0 || i + N > count) continue;
        int col = i, row = take_quotient(col, by_pitch);
        const int place = of_row[row], next = of_row[row + 1];
        store<N>(corner + i, [&](int k) {
          return element(col + k < cols ? place + of_col[col + k] : next + of_col[col + k - cols]);
        });
      }
      const int head = -lead & (N - 1), tail = (count - head) & (N - 1);
      if (int col = threadIdx.x; col < head + tail) {
        const int i = col += col < head ? 0 : count - head - tail, row = take_quotient(col, by_pitch);
        corner[i] = element(of_row[row] + of_col[col]);
      }
      return;
    }
#pragma unroll 2
    for (int i = threadIdx.x; i < rows * static_cast<int>(per_row.value()); i += kBlock) {
      int item = i, row = take_quotient(item, per_row), place = of_row[row];
      const int start = row * pitch, col = item * N - ((lead + start) & (kSector - 1));
      T* const to = corner + start;
      if (col >= 0 && col + N <= cols) {
        store<N>(to + col, [&](int k) { return element(place + of_col[col + k]); });
      } else {
        NERV_ROLLED
        for (int c = std::max(col, 0); c < std::min(col + N, cols); ++c) to[c] = element(place + of_col[c]);
      }
    }
  }
};

// Shrinks a Section until its patch fits and the tiles are small enough to balance the SMs. The axis that is contiguous
// in the output shrinks last.
template <class T>
bool unfold_patches(const SlidingWindow& w, View<const T> image, bool by_rows, View<T> columns) {
  constexpr int kRowBytes = 1 << 10, kPatchBytes = 28 << 10, kColumnBytes = 48 << 10;
  const int band = by_rows ? next_power_of_two(ceil_div(kRowBytes / sizeof(T), w.taps())) : 64;
  Section b{static_cast<int>(w.channels < 2 * band ? w.channels : band), w.y.positions, w.x.positions};
  const auto fits = [&] {
    const int64_t extent = w.taps() * (by_rows ? w.channels * b.lines * b.span : b.band * w.positions());
    return UnfoldPatch<T>::bytes(w, b) <= kPatchBytes && extent < 1 << 30;
  };
  while (!fits() || sizeof(T) * w.taps() * b.band * b.lines * b.span > kColumnBytes) {
    if (b.band > 1 && (!by_rows || (b.lines == 1 && b.span <= kWarp))) {
      b.band = ceil_div(b.band, 2);
    } else if (b.lines > 1) {
      b.lines = shorter_part(w.y.positions, b.lines);
    } else if (b.span > kWarp) {
      b.span = ceil_div(b.span, 2);
    } else {
      break;
    }
  }
  return fits() && (UnfoldPatch<T>{b, w, image, columns, by_rows}.launch(), true);
}

// For any window and size: a thread writes the window at one position of one channel.
template <class T>
struct UnfoldWindows {
  SlidingWindow w;
  View<const T> image;
  View<T> columns;
  Strides<int64_t> strides;
  Divisor channels{w.channels};

  void launch() const { for_tiles(*this, ceil_div(image.rows * w.channels * w.positions(), kBlock)); }

  __device__ __forceinline__ void operator()(int64_t tile, void*) const {
    auto at = split(tile * kBlock + threadIdx.x, w.z.by_positions, w.y.by_positions, w.x.by_positions);
    const int64_t sample = take_quotient(at.outer, channels);
    if (sample >= image.rows) return;
    const T* __restrict__ const from = image.row(sample) + at.outer * w.pixels();
    T* __restrict__ const to = columns.row(sample) + at.outer * strides.channel + strides.to(at);
    w.each_line_under(at, [&](int64_t tap, int64_t line, bool inside) {
#pragma unroll 4
      for (int dx = 0; dx < w.x.taps; ++dx) {
        const int x = w.x.pixel(at.x, dx);
        to[(tap + dx) * strides.tap] = inside & w.x.holds(x) ? from[line + x] : T{};
      }
    });
  }
};

}  // namespace loops

template <class T>
void unfold(const SlidingWindow& w, View<const T> image, bool by_rows, View<T> columns) {
  using namespace loops;
  const bool fits_32_bits = w.offsets_fit_32_bits(image.rows);
  if (fits_32_bits && !by_rows && UnfoldLines<T>{w, image, columns}.launch()) return;
  if (fits_32_bits && unfold_patches(w, image, by_rows, columns)) return;
  UnfoldWindows<T>{w, image, columns, Strides<int64_t>::of(w, by_rows)}.launch();
}

}  // namespace nerv
