// y = x s^-beta, where s = 1 + alpha (the sum of x^2 over a window of channels).
//
// Each sum starts afresh: a running one would carry a large value's rounding error, or a NaN, beyond its window. The
// backward pass recomputes s, so the forward pass saves nothing.
#include "common/logarithm.h"
#include "common/samples.h"
#include "loops/tiles.h"

#ifdef __CUDACC__
#include "loops/access.cuh"
#endif

namespace nerv {
namespace {

constexpr int kMaxWindow = 200;  // with its halo, the most that fits a GPU's scratch
constexpr int kStripChannels = 64;

template <class A>
NERV_HD A power(A base, A exponent) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) return pow_approx(base, exponent);
#endif
  return exp(exponent * log(base));
}

template <class A>
NERV_HD A reciprocal(A x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) return reciprocal_approx(x);
#endif
  return 1 / x;
}

// One tile: a band of pixels in a range of channels. Items are numbered along the band, then by channel, halo included.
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

// dx = direct - 2 alpha beta x (the sum of `shared` over the channels whose windows hold this one),
// where direct = grad_out s^-beta and shared = direct x / s.
template <class T, class A = Acc<T>>
struct Norm {
  View<const T> x, grad_out;
  View<T> out;
  int64_t channels, pixels;
  int before, after;
  A alpha, beta;

  NERV_HD A base(A squares) const { return 1 + alpha * squares; }
  NERV_HD A scaled(A value, A base) const { return value * power(base, -beta); }
  NERV_HD A shared(A direct, A value, A base) const { return direct * (value * reciprocal(base)); }
  NERV_HD A grad(A direct, A value, A sum) const { return direct - 2 * alpha * beta * value * sum; }
};

#ifdef __CUDACC__

// The last few values of a series, in registers. `[0]` is the newest.
template <class A, int kLength>
struct ShiftRegister {
  A values[kLength] = {};

  __device__ __forceinline__ A operator[](int age) const { return values[age]; }
  __device__ __forceinline__ void push(A value) {
    each_lane<kLength - 1>([&](int i) { values[kLength - 1 - i] = values[kLength - 2 - i]; });
    values[0] = value;
  }
};

// The sum of the last kSize values, for an odd kSize. Sums of adjacent pairs are reused by later windows.
template <class A, int kSize>
struct MovingSum {
  ShiftRegister<A, kSize> values, pairs;

  __device__ __forceinline__ A sum_with(A value) {
    values.push(value), pairs.push(value + values[1]);
    A sum = values[kSize - 1];
    each_lane<kSize / 2>([&](int i) { sum += pairs[2 * i]; });
    return sum;
  }
};

// A thread marches N pixels down a strip of channels, with its windows in registers. Each moving sum lags its input by
// half a window, and loads are issued one batch ahead. A batch is a multiple of the window, so the shift registers
// unroll with no moves.
template <class T, bool kBackward, int kSize, int N, class A = Acc<T>>
struct Marching : Norm<T> {
  static constexpr int kReach = kSize / 2, kHalo = kBackward ? 2 * kReach : kReach, kThreads = 128;
  static constexpr int kBatch = (kBackward ? 6 : 10) / kSize * kSize;
  int strip;
  Divisor strips{ceil_div(this->channels, strip)}, per_channel{this->pixels / N};

  struct Batch {
    loops::Stored<T, N> x[kBatch] = {}, grad_out[kBatch] = {};
  };

  __device__ __forceinline__ void operator()(int64_t thread) const {
    const auto pixel = per_channel.divide(thread), at = strips.divide(pixel.quotient);
    if (at.quotient >= this->x.rows) return;
    const int pixels = this->pixels, first = at.remainder * strip, end = std::min<int>(first + strip, this->channels);
    const unsigned readable = std::min<int>(end + kHalo, this->channels);
    const auto own = [&](const auto& m) { return m.row(at.quotient) + pixel.remainder * N; };
    const T *const x = own(this->x), *const grad_out = own(this->grad_out);
    T* const out = own(this->out);
    const auto fetch = [&](int lead) {
      Batch batch;
      each_lane<kBatch>([&](int i) {
        if (lead + i < readable) batch.x[i] = loops::load<N>(global_offset(x, lead + i, pixels));
        if (kBackward && lead + i - kReach < readable)
          batch.grad_out[i] = loops::load<N>(global_offset(grad_out, lead + i - kReach, pixels));
      });
      return batch;
    };

    ShiftRegister<A, kSize> xs[N], direct[N];
    MovingSum<A, kSize> squares[N], shared[N];
    Batch next = fetch(first - kHalo);
    NERV_ROLLED
    for (int lead = first - kHalo; lead < end + kHalo; lead += kBatch) {
      const Batch batch = next;
      next = fetch(lead + kBatch);
      each_lane<kBatch>([&](int i) {
        const auto results = lanes<N>([&](int k) {
          xs[k].push(value_of(batch.x[i][k]));
          const A base = this->base(squares[k].sum_with(xs[k][0] * xs[k][0]));
          if (!kBackward) return this->scaled(xs[k][kReach], base);
          direct[k].push(this->scaled(value_of(batch.grad_out[i][k]), base));
          const A sum = shared[k].sum_with(this->shared(direct[k][0], xs[k][kReach], base));
          return this->grad(direct[k][kReach], xs[k][kHalo], sum);
        });
        const int c = lead + i - kHalo;
        if (static_cast<unsigned>(c - first) < end - first)
          loops::store<N>(global_offset(out, c, pixels), [&](int k) { return results[k]; });
      });
    }
  }
};

template <class Op>
__global__ void __launch_bounds__(Op::kThreads) marching_kernel(const Op op) {
  op(int64_t{blockIdx.x} * Op::kThreads + threadIdx.x);
}

// Each strip recomputes its halo, so strips are as long as possible while there are enough threads to fill the GPU.
template <bool kBackward, int kSize, int N, class T>
void march(const Norm<T>& norm) {
  using Op = Marching<T, kBackward, kSize, N>;
  constexpr int kShortestStrip = 12;
  const Gpu& gpu = current_gpu();
  const int64_t lines = norm.x.rows * norm.pixels / N;
  const int64_t wanted = std::min(kBackward ? 1024 : 1536, gpu.threads_per_sm) * gpu.sm_count;
  const int64_t strips = std::max<int64_t>((wanted + lines / 2) / lines, 1);
  const Op op{norm, std::max<int>(ceil_div(norm.channels, strips), kShortestStrip)};
  loops::launch(marching_kernel<Op>, ceil_div(lines * op.strips.value(), Op::kThreads), Op::kThreads, 0, op);
}

// The usual windows fit in registers.
template <bool kBackward, class T>
bool in_registers(const Norm<T>& norm, int size) {
  constexpr int N = 8 / sizeof(T);
  if ((size != 3 && size != 5) || norm.x.cols >= 1 << 28) return false;
  const auto aligned = [](const auto&... m) { return (loops::has_aligned_rows<N>(m) && ...); };
  const bool in_vectors = norm.pixels % kVectorWidth<T> == 0 && aligned(norm.x, norm.out);
  if (!kBackward && sizeof(T) == 4 && in_vectors) return false;  // faster in shared memory
  if (norm.pixels % N == 0 && aligned(norm.x, norm.grad_out, norm.out)) {
    (size == 3 ? march<kBackward, 3, N, T> : march<kBackward, 5, N, T>)(norm);
  } else {
    (size == 3 ? march<kBackward, 3, 1, T> : march<kBackward, 5, 1, T>)(norm);
  }
  return true;
}

#endif

// For any window. A tile is a strip of channels, with the halo that its windows reach, by a band of pixels. It is read
// into scratch once, and the windows are summed from there.
template <class T, bool kBackward>
struct InScratch : Norm<T> {
  using A = Acc<T>;
  using Norm<T>::x, Norm<T>::grad_out, Norm<T>::out, Norm<T>::channels, Norm<T>::pixels, Norm<T>::before,
      Norm<T>::after;
  static constexpr int N = kItemLanes<T>, kArrays = kBackward ? 3 : 1;
  using Item = Lanes<A, N>;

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

  NERV_HD Item bases(const Strip<N>& s, const Item* xs, int item) const {
    const Item squares = s.window(xs, item, before, after, [](A value) { return value * value; });
    return lanes<N>([&](int k) { return this->base(squares[k]); });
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
    block_for<4>(
        s.items, [&](int item) { return read<N>(from + s.offset(item), s.count(item)); },
        [&](int item, const auto& value) { xs[item] = lanes<N>([&](int k) { return value[k]; }); });
    block_for(s.own_items, [&](int number) {
      const int item = s.own_first + number;
      const Item value = xs[item], sum = bases(s, xs, item);
      write(to + s.offset(item), lanes<N>([&](int k) { return this->scaled(value[k], sum[k]); }), s.count(item));
    });
  }

  NERV_HD void backward(const Strip<N>& s, Item* xs) const {
    const T *const from = s.in(x), *const gradients = s.in(grad_out);
    T* const to = s.in(out);
    Item *const direct = xs + s.items, *const shared = direct + s.items;
    block_for<2>(
        s.items,
        [&](int item) {
          return list(read<N>(from + s.offset(item), s.count(item)),
                      read<N>(gradients + s.offset(item), s.count(item)));
        },
        [&](int item, const auto& loaded) {
          loaded.apply([&](const auto& value, const auto& gradient) {
            xs[item] = lanes<N>([&](int k) { return value[k]; });
            direct[item] = lanes<N>([&](int k) { return gradient[k]; });
          });
        });
    block_for(s.items, [&](int item) {
      const Item value = xs[item], gradient = direct[item], sum = bases(s, xs, item);
      const Item scaled = lanes<N>([&](int k) { return this->scaled(gradient[k], sum[k]); });
      direct[item] = scaled;
      shared[item] = lanes<N>([&](int k) { return this->shared(scaled[k], value[k], sum[k]); });
    });
    block_for(s.own_items, [&](int number) {
      const int item = s.own_first + number;
      const Item value = xs[item], scaled = direct[item];
      const Item sum = s.window(shared, item, after, before, [](A term) { return term; });
      const Item grad = lanes<N>([&](int k) { return this->grad(scaled[k], value[k], sum[k]); });
      write(to + s.offset(item), grad, s.count(item));
    });
  }
};

template <bool kBackward>
void run(const Tensor& grad_out, const Tensor& x, int64_t size, double alpha, double beta, const Tensor& out) {
  NERV_CHECK(x.dim() >= 2, "expected a batch and channels, got ", x);
  NERV_CHECK(0 < size && size <= kMaxWindow, "size must be from 1 to ", kMaxWindow, ", got ", size);
  NERV_CHECK(grad_out.same_shape(x), "err must have the shape of ", x, ", got ", grad_out);
  NERV_CHECK(out.same_shape(x), "out must have the shape of ", x, ", got ", out);
  check_apart(out, {&x, &grad_out});
  const Samples inputs(x), gradients(kBackward ? grad_out : out), outputs(out);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    if (x.numel() == 0) return;
    const Norm<T> norm{inputs.view<const T>(),
                       gradients.view<const T>(),
                       outputs.view<T>(),
                       x.size(1),
                       elements_from(x, 2),
                       int(size - 1) / 2,
                       int(size) / 2,
                       Acc<T>(alpha),
                       Acc<T>(beta)};
#ifdef __CUDACC__
    if (in_registers<kBackward>(norm, size)) return;
#endif
    InScratch<T, kBackward>{norm}.launch();
  });
  outputs.commit();
}

void cross_map_norm(const Tensor& x, int64_t size, double alpha, double beta, const Tensor& out) {
  run<false>(x, x, size, alpha, beta, out);
}

void cross_map_norm_grad(const Tensor& grad_out, const Tensor& x, int64_t size, double alpha, double beta,
                         const Tensor& out) {
  run<true>(grad_out, x, size, alpha, beta, out);
}

}  // namespace

NERV_OP(cross_map_norm);
NERV_OP(cross_map_norm_grad);

}  // namespace nerv
