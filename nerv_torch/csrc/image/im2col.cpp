// im2col and vol2col, and their adjoints, for a whole batch.
//
// The layout "cfo" is [channels * taps, positions] for each sample. Its lines run the way the image's do, so both
// directions go line by line. "ocf" is its transpose, and goes through a tile that is filled along one axis and
// stored along the other.
#include "common/samples.h"
#include "image/window.h"
#include "loops/gather.h"
#include "loops/tiles.h"

namespace nerv {
namespace {

template <class T, class A = Acc<T>>
struct ToColumns : LaneGatherOp {
  View<const T> image;
  SlidingWindow window;

  struct Run {
    const T* line;
    int first, pixels;  // the pixel of position 0, and those in the line: none if it is padding
  };

  NERV_HD Run run(int64_t sample, int64_t line) const {
    const Voxel at = window.split_line<&Axis::by_positions>(line), tap = window.split<&Axis::by_taps>(at.outer);
    const int z = window.z.pixel(at.z, tap.z), y = window.y.pixel(at.y, tap.y);
    return {image.row(sample) + window.offset({tap.outer, z, y, 0}), window.x.pixel(0, tap.x),
            window.z.holds(z) && window.y.holds(y) ? window.x.pixels : 0};
  }

  template <int N>
  NERV_HD Lanes<A, N> elements(const Run& run, int64_t i) const {
    const auto strided = [&](int stride) {
      const int first = run.first + static_cast<int>(i) * stride;
      const T* const from = run.line + first;
      return lanes<N>([&](int k) {
        const bool inside = static_cast<unsigned>(first + k * stride) < static_cast<unsigned>(run.pixels);
        return static_cast<A>(inside ? from[k * stride] : T{});
      });
    };
    return window.x.stride == 1 ? strided(1) : strided(window.x.stride);
  }
};

// An item is some pixels of one line. Its traffic is nearly all reads, so lines need not be cut into aligned vectors.
template <class T>
struct FromColumns {
  static constexpr int N = kItemLanes<float>;
  View<const T> columns;
  View<T> image;
  SlidingWindow window;
  Divisor by_channels{window.channels};
  ItemGrid<N, 1> grid{image.rows * window.channels * window.z.pixels * window.y.pixels, window.x.pixels};

  void launch() const { for_tiles(*this, grid.tiles()); }

  NERV_HD void operator()(int64_t tile, void*) const {
    share(grid.items(tile), [&](int number) {
      const auto item = grid.item(tile, number);
      Voxel at = window.split_line<&Axis::by_pixels>(item.row);
      const auto sample = by_channels.divide(at.outer);
      at.outer = sample.remainder, at.x = static_cast<int>(item.col);
      const T* const channel = columns.row(sample.quotient) + at.outer * window.taps() * window.positions();
      write(image.row(sample.quotient) + window.offset(at), window.collect<N>(channel, window.positions(), 1, at),
            item.count);
    });
  }
};

// A point's offset in memory and its coordinates. That of an element is the sum of its row's and its column's.
struct Point {
  int64_t offset;
  int z, y, x;
};

// Rows are positions, and columns are a channel's taps.
template <class T>
struct ToRows {
  static constexpr int kInFlight = 8;
  SlidingWindow window;

  NERV_HD Point row(int64_t position) const {
    const Voxel at = window.split<&Axis::by_positions>(position);
    return point({0, window.z.pixel(at.z, 0), window.y.pixel(at.y, 0), window.x.pixel(at.x, 0)});
  }
  NERV_HD Point col(int64_t column) const {
    const Voxel at = window.split<&Axis::by_taps>(column);
    return point({at.outer, at.z * window.z.dilation, at.y * window.y.dilation, at.x * window.x.dilation});
  }
  NERV_HD T element(const T* image, Point a, Point b) const {
    const bool inside = window.z.holds(a.z + b.z) & window.y.holds(a.y + b.y) & window.x.holds(a.x + b.x);
    return inside ? image[a.offset + b.offset] : T{};
  }
  NERV_HD Point point(Voxel at) const { return {window.offset(at), at.z, at.y, at.x}; }
};

// Rows are channels, and columns are pixels.
template <class T>
struct FromRows {
  static constexpr int kInFlight = 1;
  SlidingWindow window;

  NERV_HD Point row(int64_t channel) const { return {channel * window.taps(), 0, 0, 0}; }
  NERV_HD Point col(int64_t pixel) const {
    const Voxel at = window.split<&Axis::by_pixels>(pixel);
    return {0, at.z, at.y, at.x};
  }
  NERV_HD Acc<T> element(const T* columns, Point channel, Point at) const {
    return window.collect<1>(columns + channel.offset, 1, window.channels * window.taps(), {0, at.z, at.y, at.x})[0];
  }
};

// Fills each sample's matrix of `shape` from a map whose reads are near each other down a column.
template <class T, class Map>
struct Transposing {
  static constexpr int kSide = 64, kLanesOut = 4;
  struct Scratch {
    Point rows[kSide], cols[kSide];
    Acc<T> values[kSide][kSide + 1];  // by column; the odd pitch spreads a row over the banks
  };

  Map map;
  View<const T> in;
  View<T> out;
  Shape shape;
  Divisor across{ceil_div(shape.cols, kSide)}, down{ceil_div(shape.rows, kSide)};
  int row_bits = bits_for(std::min<int64_t>(shape.rows, kSide));

  void launch() const {
    if (shape.rows * shape.cols > 0) for_tiles(*this, out.rows * down.value() * across.value(), sizeof(Scratch));
  }

  NERV_HD void operator()(int64_t tile, void* scratch) const {
    Scratch& s = *static_cast<Scratch*>(scratch);
    const auto band = across.divide(tile), sample = down.divide(band.quotient);
    const int64_t top = sample.remainder * kSide, left = band.remainder * kSide;
    const int rows = static_cast<int>(std::min<int64_t>(shape.rows - top, +kSide));
    const int cols = static_cast<int>(std::min<int64_t>(shape.cols - left, +kSide));
    const int row_mask = (1 << row_bits) - 1;
    const T* const source = in.row(sample.quotient);
    T* const corner = out.row(sample.quotient) + top * shape.cols + left;

    share(2 * kSide, [&](int i) {  // spare rows repeat the last
      if (i < kSide) s.rows[i] = map.row(top + std::min(i, rows - 1));
      if (i >= kSide) s.cols[i - kSide] = map.col(left + i - kSide);
    });
    share<Map::kInFlight>(
        cols << row_bits, [&](int i) { return map.element(source, s.rows[i & row_mask], s.cols[i >> row_bits]); },
        [&](int i, auto value) { s.values[i >> row_bits][i & row_mask] = static_cast<Acc<T>>(value); });
    share(rows * (kSide / kLanesOut), [&](int i) {
      const int row = i / (kSide / kLanesOut), col = i % (kSide / kLanesOut) * kLanesOut;
      write(corner + row * shape.cols + col, lanes<kLanesOut>([&](int k) { return s.values[col + k][row]; }),
            cols - col);
    });
  }
};

using Ints = std::vector<int64_t>;

// `padding` holds what comes before each axis, and then what comes after each.
SlidingWindow checked_window(const Tensor& image, const Ints& kernel, const Ints& stride, const Ints& padding,
                             const Ints& dilation, bool by_rows, const Tensor& columns) {
  const size_t rank = kernel.size();
  NERV_CHECK((rank == 2 || rank == 3) && stride.size() == rank && dilation.size() == rank && padding.size() == 2 * rank,
             "kernel, stride and dilation must have 2 or 3 numbers each, and padding twice as many");
  NERV_CHECK(image.dim() == static_cast<int64_t>(rank) + 2, "expected a batch, channels and ", rank, " axes, got ",
             image);
  SlidingWindow window{{}, {}, {}, image.size(1)};
  Axis* const axes[] = {&window.z, &window.y, &window.x};
  constexpr int64_t kLimit = 1 << 29;
  for (size_t i = 0; i < rank; ++i) {
    const int64_t pixels = image.size(i + 2), before = padding[i], after = padding[rank + i];
    NERV_CHECK(std::min({kernel[i], stride[i], dilation[i], before + 1, after + 1}) > 0,
               "kernel, stride and dilation must be positive, and padding not negative");
    NERV_CHECK(std::max({pixels, kernel[i], stride[i], dilation[i], before, after}) < kLimit,
               "each axis and each setting must be under 2^29, got ", image);
    const int64_t reach = (kernel[i] - 1) * dilation[i] + 1, room = pixels + before + after - reach;
    NERV_CHECK(room >= 0, "a window of ", reach, " does not fit axis ", i + 2, " of ", image, " and its padding");
    const int64_t positions = room / stride[i] + 1;
    *axes[3 - rank + i] = {int(pixels),    int(kernel[i]),  int(stride[i]),     int(dilation[i]),   int(before),
                           int(positions), Divisor(pixels), Divisor(kernel[i]), Divisor(stride[i]), Divisor(positions)};
  }
  Shape shape{window.channels * window.taps(), window.positions()};
  if (by_rows) std::swap(shape.rows, shape.cols);
  NERV_CHECK(columns.has_shape({image.size(0), shape.rows, shape.cols}), "the columns of ", image, " have the shape [",
             image.size(0), ", ", shape.rows, ", ", shape.cols, "], got ", columns);
  return window;
}

void im2col(const Tensor& x, const Ints& kernel, const Ints& stride, const Ints& padding, const Ints& dilation,
            bool by_rows, const Tensor& out) {
  const SlidingWindow window = checked_window(x, kernel, stride, padding, dilation, by_rows, out);
  check_apart(out, {&x});
  const Samples image(x), columns(out);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const View<const T> from = image.view<const T>();
    const Shape shape{out.size(1), out.size(2)};
    if (by_rows) return Transposing<T, ToRows<T>>{{window}, from, columns.view<T>(), shape}.launch();
    gather(ToColumns<T>{{}, from, window}, columns.view<T>(), window.x.positions);
  });
  columns.commit();
}

void col2im(const Tensor& x, const Ints& kernel, const Ints& stride, const Ints& padding, const Ints& dilation,
            bool by_rows, const Tensor& out) {
  const SlidingWindow window = checked_window(out, kernel, stride, padding, dilation, by_rows, x);
  check_apart(out, {&x});
  const Samples columns(x), image(out);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const View<const T> from = columns.view<const T>();
    const Shape shape{window.channels, window.pixels()};
    if (by_rows) return Transposing<T, FromRows<T>>{{window}, from, image.view<T>(), shape}.launch();
    FromColumns<T>{from, image.view<T>(), window}.launch();
  });
  image.commit();
}

constexpr auto vol2col = im2col;

}  // namespace

NERV_OP(im2col);
NERV_OP(vol2col);
NERV_OP(col2im);

}  // namespace nerv
