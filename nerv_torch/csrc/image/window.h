// A window that slides over [depth, height, width]. An image is a volume of depth 1.
#pragma once

#include "common/divisor.h"
#include "common/operands.h"
#include "loops/lanes.h"

namespace nerv {

struct Axis {
  int pixels = 1, taps = 1, stride = 1, dilation = 1, pad = 0, positions = 1;
  Divisor by_pixels{1}, by_taps{1}, by_stride{1}, by_positions{1};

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
};

// A row-major index, split over the three axes and what lies outside them.
struct Voxel {
  int64_t outer;
  int z, y, x;
};

struct SlidingWindow {
  Axis z, y, x;
  int64_t channels;

  NERV_HD int64_t pixels() const { return int64_t{z.pixels} * y.pixels * x.pixels; }
  NERV_HD int64_t taps() const { return int64_t{z.taps} * y.taps * x.taps; }
  NERV_HD int64_t positions() const { return int64_t{z.positions} * y.positions * x.positions; }
  NERV_HD int64_t offset(Voxel v) const { return ((v.outer * z.pixels + v.z) * y.pixels + v.y) * x.pixels + v.x; }

  // Splits an index that counts whole lines, so x is 0.
  template <Divisor Axis::* kBy>
  NERV_HD Voxel split_line(int64_t line) const {
    const auto in_y = (y.*kBy).divide(line), in_z = (z.*kBy).divide(in_y.quotient);
    return {in_z.quotient, static_cast<int>(in_z.remainder), static_cast<int>(in_y.remainder), 0};
  }

  template <Divisor Axis::* kBy>
  NERV_HD Voxel split(int64_t index) const {
    const auto in_x = (x.*kBy).divide(index);
    Voxel voxel = split_line<kBy>(in_x.quotient);
    voxel.x = static_cast<int>(in_x.remainder);
    return voxel;
  }

  // The adjoint at N neighbouring pixels of one channel: the sum of that channel's `columns` over every tap that lay on
  // them. Gathering it needs no atomics.
  template <int N, class T>
  NERV_HD Lanes<Acc<T>, N> collect(const T* columns, int64_t tap_stride, int64_t position_stride, Voxel at) const {
    Lanes<Acc<T>, N> sum = all_lanes<N>(Acc<T>(0));
    for (int dz = 0; dz < z.taps; ++dz) {
      const int pz = z.position(at.z, dz);
      if (!z.has_position(pz)) continue;
      for (int dy = 0; dy < y.taps; ++dy) {
        const int py = y.position(at.y, dy);
        if (!y.has_position(py)) continue;
        const T* const line = columns + (int64_t{dz} * y.taps + dy) * x.taps * tap_stride +
                              (int64_t{pz} * y.positions + py) * x.positions * position_stride;
        if (x.stride == 1) {
          add_line(sum, line, tap_stride, position_stride,
                   [&](int k, int dx) { return int64_t{at.x + x.pad - dx * x.dilation} + k; });
        } else {
          add_line(sum, line, tap_stride, position_stride, [&](int k, int dx) { return x.position(at.x + k, dx); });
        }
      }
    }
    return sum;
  }

 private:
#ifdef __CUDACC__
  static constexpr int kTapsInFlight = 3;
#else
  static constexpr int kTapsInFlight = 1;
#endif

  template <class A, int N, class T, class Position>
  NERV_HD void add_line(Lanes<A, N>& sum, const T* line, int64_t tap_stride, int64_t position_stride,
                        const Position& position) const {
    const auto tap = [&](int dx) {
      const T* const from = line + dx * tap_stride;
      return lanes<N>([&](int k) {
        const int64_t px = position(k, dx);
        return (dx < x.taps) & x.has_position(static_cast<int>(px)) ? from[px * position_stride] : T{};
      });
    };
    for (int dx = 0; dx < x.taps; dx += kTapsInFlight) {
      Lanes<T, N> terms[kTapsInFlight];
      NERV_UNROLL
      for (int n = 0; n < kTapsInFlight; ++n) terms[n] = tap(dx + n);
      NERV_UNROLL
      for (int n = 0; n < kTapsInFlight; ++n) each_lane<N>([&](int k) { sum.at[k] += static_cast<A>(terms[n][k]); });
    }
  }
};

}  // namespace nerv
