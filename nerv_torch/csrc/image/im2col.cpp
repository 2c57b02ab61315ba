// im2col and vol2col, and their adjoints, for a whole batch.
#include "common/samples.h"

#ifdef __CUDACC__
#include "image/fold_cuda.cuh"
#include "image/unfold_cuda.cuh"
#else
#include "image/unfold_cpu.h"
#endif

namespace nerv {
namespace {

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
    const int64_t reach = (kernel[i] - 1) * dilation[i] + 1, slack = pixels + before + after - reach;
    NERV_CHECK(slack >= 0, "a window of ", reach, " does not fit axis ", i + 2, " of ", image, " and its padding");
    const int64_t positions = slack / stride[i] + 1;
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
    if (out.numel() > 0) unfold(window, image.view<const T>(), by_rows, columns.view<T>());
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
    if (out.numel() > 0) fold(window, columns.view<const T>(), by_rows, image.view<T>());
  });
  image.commit();
}

constexpr auto vol2col = im2col;

}  // namespace

NERV_OP(im2col);
NERV_OP(vol2col);
NERV_OP(col2im);

}  // namespace nerv
