// y = x s^-beta, where s = 1 + alpha (the sum of x^2 over a window of channels).
//
// A tile is a strip of channels, with the halo that its windows reach, by a band of pixels. It is read into scratch
// once, and the windows are summed from there. Each sum starts afresh: a running one would carry a large value's
// rounding error, or a NaN, beyond its window. The backward pass recomputes s, so the forward pass saves nothing.
#include "common/logarithm.h"
#include "common/samples.h"
#include "loops/tiles.h"

namespace nerv {
namespace {

constexpr int kLargestWindow = 200;  // with its halo, the most that fits a GPU's scratch
constexpr int kStripChannels = 64;

template <class A>
NERV_HD A power(A base, A exponent) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) {
    asm("lg2.approx.ftz.f32 %0, %0; mul.f32 %0, %0, %1; ex2.approx.ftz.f32 %0, %0;" : "+f"(base) : "f"(exponent));
    return base;
  }
#endif
  return exp(exponent * log(base));
}

// One tile. Its items run along a channel's band, and then down the channels, halo included.
template <int N>
struct Strip {
  int64_t sample, corner, pixels;
  int band, bits;  // the band's pixels, and the bits of an item's number that count along it
  int items, own_first, own_items;

  NERV_HD int col(int item) const { return (item & ((1 << bits) - 1)) * N; }
  NERV_HD int count(int item) const { return band - col(item); }
  NERV_HD int64_t offset(int item) const { return (item >> bits) * pixels + col(item); }
  template <class T>
  NERV_HD T* in(const View<T>& m) const {
    return m.row(sample) + corner;
  }

  // Sums `term(value)` from `before` channels above an item to `after` below it.
  template <class A, class Term>
  NERV_HD Lanes<A, N> window(const Lanes<A, N>* values, int item, int before, int after, const Term& term) const {
    Lanes<A, N> sum = all_lanes<N>(A(0));
    const int last = std::min(item + (after << bits), items - 1);
    for (int i = item - (std::min(before, item >> bits) << bits); i <= last; i += 1 << bits) {
      const Lanes<A, N> value = values[i];
      each_lane<N>([&](int k) { sum.at[k] += term(value[k]); });
    }
    return sum;
  }
};

template <class T, bool kBackward>
struct CrossMapNorm {
  using A = Acc<T>;
  static constexpr int N = kItemLanes<T>, kArrays = kBackward ? 3 : 1;
  using Item = Lanes<A, N>;

  View<const T> x, err;
  View<T> out;
  int64_t channels, pixels;
  int before, after;
  A alpha, beta;

  int halo = kBackward ? before + after : after;
  int own = channels <= kStripChannels ? channels : std::max(kStripChannels - 2 * halo, kStripChannels / 2);
  int rows = std::min<int64_t>(channels, own + 2 * halo);
  int bits = std::min(bits_for(ceil_div(pixels, N)),
                      std::max(bits_for(kTileBytes / (kArrays * sizeof(Item) * rows) + 1) - 1, 0));
  Divisor bands{ceil_div(pixels, N << bits)}, strips{ceil_div(channels, own)};

  void launch() const {
    for_tiles(*this, x.rows * strips.value() * bands.value(), kArrays * sizeof(Item) * rows << bits);
  }

  NERV_HD Strip<N> strip(int64_t tile) const {
    const auto band = bands.divide(tile), sample = strips.divide(band.quotient);
    const int64_t first = sample.remainder * own, left = band.remainder * N << bits;
    const int64_t top = std::max<int64_t>(first - halo, 0), bottom = std::min(first + own + halo, channels);
    return {sample.quotient,
            top * pixels + left,
            pixels,
            static_cast<int>(std::min<int64_t>(pixels - left, N << bits)),
            bits,
            static_cast<int>(bottom - top) << bits,
            static_cast<int>(first - top) << bits,
            static_cast<int>(std::min<int64_t>(own, channels - first)) << bits};
  }

  NERV_HD Item base(const Strip<N>& s, const Item* xs, int item) const {
    const Item squares = s.window(xs, item, before, after, [](A value) { return value * value; });
    return lanes<N>([&](int k) { return 1 + alpha * squares[k]; });
  }

  NERV_HD void operator()(int64_t tile, void* scratch) const {
    if constexpr (kBackward) {
      backward(strip(tile), static_cast<Item*>(scratch));
    } else {
      forward(strip(tile), static_cast<Item*>(scratch));
    }
  }

  NERV_HD void forward(const Strip<N>& s, Item* xs) const {
    const T* const from = s.in(x);
    T* const to = s.in(out);
    share<4>(
        s.items, [&](int item) { return read<N>(from + s.offset(item), s.count(item)); },
        [&](int item, const auto& value) { xs[item] = lanes<N>([&](int k) { return value[k]; }); });
    share(s.own_items, [&](int number) {
      const int item = s.own_first + number;
      const Item value = xs[item], sum = base(s, xs, item);
      write(to + s.offset(item), lanes<N>([&](int k) { return value[k] * power(sum[k], -beta); }), s.count(item));
    });
  }

  // dx = direct - 2 alpha beta x (the sum of `shared` over the channels whose windows hold this one),
  // where direct = err s^-beta and shared = direct x / s.
  NERV_HD void backward(const Strip<N>& s, Item* xs) const {
    const T *const from = s.in(x), *const errors = s.in(err);
    T* const to = s.in(out);
    Item *const direct = xs + s.items, *const shared = direct + s.items;
    share<2>(
        s.items,
        [&](int item) {
          return list(read<N>(from + s.offset(item), s.count(item)), read<N>(errors + s.offset(item), s.count(item)));
        },
        [&](int item, const auto& loaded) {
          loaded.apply([&](const auto& value, const auto& error) {
            xs[item] = lanes<N>([&](int k) { return value[k]; });
            direct[item] = lanes<N>([&](int k) { return error[k]; });
          });
        });
    share(s.items, [&](int item) {
      const Item value = xs[item], error = direct[item], sum = base(s, xs, item);
      const Item scaled = lanes<N>([&](int k) { return error[k] * power(sum[k], -beta); });
      direct[item] = scaled;
      shared[item] = lanes<N>([&](int k) { return scaled[k] * divide(value[k], sum[k]); });
    });
    share(s.own_items, [&](int number) {
      const int item = s.own_first + number;
      const Item value = xs[item], scaled = direct[item];
      const Item sum = s.window(shared, item, after, before, [](A term) { return term; });
      const Item grad = lanes<N>([&](int k) { return scaled[k] - 2 * alpha * beta * value[k] * sum[k]; });
      write(to + s.offset(item), grad, s.count(item));
    });
  }
};

template <bool kBackward>
void run(const Tensor& err, const Tensor& x, int64_t size, double alpha, double beta, const Tensor& out) {
  NERV_CHECK(x.dim() >= 2, "expected a batch and channels, got ", x);
  NERV_CHECK(0 < size && size <= kLargestWindow, "size must be from 1 to ", kLargestWindow, ", got ", size);
  NERV_CHECK(err.same_shape(x), "err must have the shape of ", x, ", got ", err);
  NERV_CHECK(out.same_shape(x), "out must have the shape of ", x, ", got ", out);
  check_apart(out, {&x, &err});
  const Samples inputs(x), errors(kBackward ? err : out), outputs(out);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    if (x.numel() == 0) return;
    CrossMapNorm<T, kBackward>{
        inputs.view<const T>(), errors.view<const T>(), outputs.view<T>(), x.size(1),   elements_from(x, 2),
        int(size - 1) / 2,      int(size) / 2,          Acc<T>(alpha),     Acc<T>(beta)}
        .launch();
  });
  outputs.commit();
}

void cross_map_norm(const Tensor& x, int64_t size, double alpha, double beta, const Tensor& out) {
  run<false>(x, x, size, alpha, beta, out);
}

void cross_map_norm_grad(const Tensor& err, const Tensor& x, int64_t size, double alpha, double beta,
                         const Tensor& out) {
  run<true>(err, x, size, alpha, beta, out);
}

}  // namespace

NERV_OP(cross_map_norm);
NERV_OP(cross_map_norm_grad);

}  // namespace nerv
