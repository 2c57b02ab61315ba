// A window that slides over [depth, height, width]. An image is a volume of depth 1.
#pragma once

#include "common/divisor.h"
#include "loops/values.h"

namespace nerv {

// Some neighbouring pixels or positions of one axis.
struct Stretch {
  int first, count;
};

struct Axis {
  int pixels = 1, taps = 1, stride = 1, dilation = 1, pad = 0, positions = 1;
  Divisor by_pixels{1}, by_taps{1}, by_stride{1}, by_positions{1};

  NERV_HD int reach() const { return (taps - 1) * dilation; }
  NERV_HD int under(int count) const { return (count - 1) * stride + reach() + 1; }  // pixels, for so many positions
  NERV_HD int pixel(int position, int tap) const { return position * stride + tap * dilation - pad; }
  NERV_HD bool holds(int pixel) const { return static_cast<unsigned>(pixel) < static_cast<unsigned>(pixels); }
  NERV_HD bool has_position(int position) const {
    return static_cast<unsigned>(position) < static_cast<unsigned>(positions);
  }

  // The position at which `tap` lies on `pixel`, if has_position says that there is one.
  NERV_HD int position(int pixel, int tap) const {
    const int moved = pixel + pad - tap * dilation, position = by_stride.small_quotient(std::max(moved, 0));
    return position * stride == moved ? position : -1;
  }

  // The positions whose first tap lies on a pixel from `low` to `high`. These may be in the padding.
  NERV_HD Stretch starting(int low, int high) const {
    const auto before = [&](int pixel) {
      return std::min(by_stride.small_quotient(std::max(pixel + pad, 0) + stride - 1), positions);
    };
    return {before(low), before(high + 1) - before(low)};
  }
};

struct Voxel {
  int z, y, x;
};

// A row-major index, split over the three axes and what lies outside them.
template <class Index>
struct Split : Voxel {
  Index outer;
};

// Returns n / by, computed in the integer type of `n`, and leaves the remainder in `n`.
template <class Index>
NERV_HD Index take_quotient(Index& n, const Divisor& by) {
  const Index quotient = sizeof(Index) == 4 ? by.small_quotient(n) : by.divide(n).quotient;
  n -= quotient * static_cast<Index>(by.value());
  return quotient;
}

template <class Index>
NERV_HD Split<Index> split(Index x, const Divisor& depth, const Divisor& height, const Divisor& width) {
  Index y = take_quotient(x, width), z = take_quotient(y, height), outer = take_quotient(z, depth);
  return {{static_cast<int>(z), static_cast<int>(y), static_cast<int>(x)}, outer};
}

// A length at least an eighth below `part`, that cuts `whole` into nearly equal parts.
inline int shorter_part(int whole, int part) { return ceil_div(whole, ceil_div(whole, part - ceil_div(part, 8))); }

struct SlidingWindow {
  Axis z, y, x;
  int64_t channels;

  NERV_HD int64_t pixels() const { return int64_t{z.pixels} * y.pixels * x.pixels; }
  NERV_HD int64_t taps() const { return int64_t{z.taps} * y.taps * x.taps; }
  NERV_HD int64_t positions() const { return int64_t{z.positions} * y.positions * x.positions; }

  NERV_HD bool holds(Voxel pixel) const { return z.holds(pixel.z) & y.holds(pixel.y) & x.holds(pixel.x); }

  // Whether an int can hold the byte offsets within a channel and a row of columns, and a batch's pixel and position
  // counts.
  bool offsets_fit_32_bits(int64_t samples) const {
    return std::max({pixels(), taps() * positions(), channels * taps()}) < 1 << 28 &&
           samples * channels * std::max(pixels(), positions()) < 1 << 30;
  }

  template <class Index>
  NERV_HD Index offset(Voxel pixel) const {
    return (Index{pixel.z} * y.pixels + pixel.y) * x.pixels + pixel.x;
  }

  // Calls `use(tap, line, inside)` for each line of taps of the window at a position. `tap` is the line's first tap,
  // `line` the offset within a channel of the pixels under it, and `inside` is false if those are padding.
  template <class Use>
  NERV_HD void each_line_under(Voxel position, const Use& use) const {
    int64_t tap = 0;
    NERV_ROLLED
    for (int dz = 0; dz < z.taps; ++dz) {
      NERV_ROLLED
      for (int dy = 0; dy < y.taps; ++dy, tap += x.taps) {
        const Voxel line{z.pixel(position.z, dz), y.pixel(position.y, dy), 0};
        use(tap, offset<int64_t>(line), z.holds(line.z) & y.holds(line.y));
      }
    }
  }

  // The adjoint: calls `use(tap, pz, py)` for each line of taps that covers the pixel's line, with that window's
  // position.
  template <class Index, class Use>
  NERV_HD void each_line_over(Voxel pixel, const Use& use) const {
    NERV_ROLLED
    for (int dz = 0; dz < z.taps; ++dz) {
      const int pz = z.position(pixel.z, dz);
      if (!z.has_position(pz)) continue;
      NERV_ROLLED
      for (int dy = 0; dy < y.taps; ++dy) {
        const int py = y.position(pixel.y, dy);
        if (y.has_position(py)) use((Index{dz} * y.taps + dy) * x.taps, pz, py);
      }
    }
  }
};

// The distances in a sample's columns between channels, taps and the positions of each axis.
template <class Index>
struct Strides {
  Index channel, tap, z, y, x;

  // The layout "cfo" is [channels * taps, positions], and "ocf", by rows, is its transpose.
  static Strides of(const SlidingWindow& w, bool by_rows) {
    const int64_t tap = by_rows ? 1 : w.positions(), x = by_rows ? w.channels * w.taps() : 1, y = x * w.x.positions;
    return {Index(w.taps() * tap), Index(tap), Index(y * w.y.positions), Index(y), Index(x)};
  }

  NERV_HD Index to(Voxel position) const { return position.z * z + position.y * y + position.x * x; }
};

}  // namespace nerv
