// The joiner's hidden layer, activation(f[b, t] + g[b, u]), and its gradient, for some of the frames at a time.
//
// ops/trellis/joiner.py puts the GEMMs between them. It makes every tensor contiguous, and pads H to a multiple of 16.
#include "common/activation.h"
#include "loops/lanes.h"
#include "trellis/transducer.h"

namespace nerv::trellis {

#ifdef __CUDACC__
// One instruction, whose relative error of 2^-11 is within the rounding of a 16-bit float.
NERV_INLINE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

template <class T>
struct Joiner {
#ifdef __CUDACC__
  static constexpr int N = kVectorWidth<T>;
#else
  static constexpr int N = 16;
#endif
  using A = Acc<T>;
  using Vector = Pack<T, N>;

  Lattices lattices;
  int first_frame, frames, vectors;
  Activation activation;
  const Vector *f, *g;  // [B, T, vectors] and [B, U + 1, vectors]

  Joiner(const Tensor& f, const Tensor& g, const Tensor& logit_lengths, const Tensor& target_lengths,
         int64_t activation, int64_t first_frame, const Tensor& hidden)
      : lattices(checked(f, g, hidden).size(0), f.size(1), g.size(1), logit_lengths, target_lengths),
        first_frame(first_frame),
        frames(hidden.size(1)),
        vectors(f.size(2) / N),
        activation(static_cast<Activation>(activation)),
        f(vectors_of<T>(f)),
        g(vectors_of<T>(g)) {
    NERV_CHECK(0 <= first_frame && first_frame + frames <= f.size(1), "the frames lie outside ", f);
  }

  template <class V>
  static auto* vectors_of(const Tensor& tensor) {
    NERV_CHECK(tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.address()) % 16 == 0, tensor,
               " must be contiguous and aligned");
    return reinterpret_cast<Pack<V, N>*>(tensor.data<V>());
  }

  // Calls `body(kind)`, where the kind is known at compile time.
  template <class Body>
  NERV_INLINE void with_activation(const Body& body) const {
    if (activation == Activation::kTanh) return body(FixedActivation<static_cast<int>(Activation::kTanh)>{});
    if (activation == Activation::kRelu) return body(FixedActivation<static_cast<int>(Activation::kRelu)>{});
    body(FixedActivation<static_cast<int>(Activation::kSigmoid)>{});
  }

  static NERV_INLINE A join(Activation kind, T f, T g) {
    const A sum = value_of(f) + value_of(g);
#ifdef __CUDACC__
    if constexpr (sizeof(T) == 2) {
      if (kind == Activation::kTanh) return tanh_approx(sum);
    }
#endif
    return activate(kind, sum);
  }

 private:
  static const Tensor& checked(const Tensor& f, const Tensor& g, const Tensor& hidden) {
    NERV_CHECK(f.dim() == 3 && g.dim() == 3 && hidden.dim() == 4 && f.size(2) % 16 == 0 &&
                   g.has_shape({f.size(0), g.size(1), f.size(2)}) &&
                   hidden.has_shape({f.size(0), hidden.size(1), g.size(1), f.size(2)}),
               f, " and ", g, " do not give ", hidden);
    return f;
  }
};

// A thread takes one vector of a frame through a run of labels. Padding gives zeros, whatever f and g hold there.
template <class T>
void write_hidden(const Joiner<T>& joiner, typename Joiner<T>::Vector* hidden) {
  using Vector = typename Joiner<T>::Vector;
  constexpr int kRun = 8;
  const int columns = joiner.lattices.columns();
  const Divisor vectors(joiner.vectors), runs(ceil_div(columns, kRun)), frames(joiner.frames);
  const int64_t count = joiner.lattices.count() * joiner.frames * runs.value() * joiner.vectors;
  for_each_group(count, 1, [=] NERV_DEVICE(const Group&, int64_t item) {
    const auto in_run = vectors.divide(item), in_row = runs.divide(in_run.quotient),
               in_batch = frames.divide(in_row.quotient);
    const int64_t b = in_batch.quotient, v = in_run.remainder;
    const int t = joiner.first_frame + in_batch.remainder, first = in_row.remainder * kRun;
    const Lattices::Size size = joiner.lattices.size(b);
    const Vector f = load_vector(joiner.f + (b * joiner.lattices.steps() + t) * joiner.vectors + v);
    Vector g[kRun];
    NERV_UNROLL
    for (int n = 0; n < kRun; ++n)
      g[n] = load_vector(joiner.g + (b * columns + std::min(first + n, columns - 1)) * joiner.vectors + v);
    Vector* const out = hidden + (in_row.quotient * columns + first) * joiner.vectors + v;
    joiner.with_activation([&](auto kind) {
      NERV_UNROLL
      for (int n = 0; n < kRun; ++n) {
        Vector joined;
        each_lane<Joiner<T>::N>([&](int k) { assign(joined.at[k], joiner.join(kind, f.at[k], g[n].at[k])); });
        if (first + n < columns) store_vector(out + n * joiner.vectors, size.holds(t, first + n) ? joined : Vector{});
      }
    });
  });
}

// A few lanes add to one vector of g's gradient its sum over the frames, or to one of f's its sum over the labels.
template <class T>
void add_hidden_gradient(const Joiner<T>& joiner, const typename Joiner<T>::Vector* errs,
                         Pack<Acc<T>, Joiner<T>::N>* f_grad, Pack<Acc<T>, Joiner<T>::N>* g_grad) {
  using Vector = typename Joiner<T>::Vector;
  constexpr int kLanes = 4, kInFlight = 4;
  using Sums = Pack<Acc<T>, Joiner<T>::N>;
  const int columns = joiner.lattices.columns(), vectors = joiner.vectors;
  const int64_t g_rows = joiner.lattices.count() * columns, f_rows = joiner.lattices.count() * joiner.frames;
  for_each_group((g_rows + f_rows) * vectors, kLanes, [=] NERV_DEVICE(const Group& group, int64_t item) {
    const int64_t row = item / vectors, v = item % vectors;
    const bool of_g = row < g_rows;  // these come first, because their sums are the longer
    const int64_t b = of_g ? row / columns : (row - g_rows) / joiner.frames;
    const int u = of_g ? row % columns : 0, frame = of_g ? 0 : (row - g_rows) % joiner.frames;
    const int t = joiner.first_frame + frame;
    const Lattices::Size size = joiner.lattices.size(b);
    if (!size.holds(t, u)) return;

    const int64_t in_f = (b * joiner.lattices.steps() + t) * vectors + v, in_g = (b * columns + u) * vectors + v;
    const Vector own = load_vector(of_g ? joiner.g + in_g : joiner.f + in_f);
    const Vector* const others = of_g ? joiner.f + in_f : joiner.g + in_g;
    const Vector* const err = errs + ((b * joiner.frames + frame) * columns + u) * vectors + v;
    const int64_t err_stride = of_g ? int64_t{columns} * vectors : vectors;
    const int count = of_g ? std::min(size.frames - t, joiner.frames) : size.labels + 1;
    auto* const total = of_g ? g_grad + in_g : f_grad + in_f;
    Sums sum = group.leads() ? *total : Sums{};
    joiner.with_activation([&](auto kind) {
      NERV_ROLLED
      for (int first = group.lane; first < count; first += kInFlight * group.size) {
        Vector err_at[kInFlight], other_at[kInFlight];
        NERV_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          const int64_t i = std::min(first + n * group.size, count - 1);
          err_at[n] = load_vector(err + i * err_stride), other_at[n] = load_vector(others + i * vectors);
        }
        NERV_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          const Vector err_here = first + n * group.size < count ? err_at[n] : Vector{};
          each_lane<Joiner<T>::N>([&](int k) {
            sum.at[k] +=
                activation_grad(kind, value_of(err_here.at[k]), joiner.join(kind, own.at[k], other_at[n].at[k]));
          });
        }
      }
    });
    sum = group.all_reduce(sum, [](Sums a, const Sums& b) {
      each_lane<Joiner<T>::N>([&](int k) { a.at[k] += b.at[k]; });
      return a;
    });
    if (group.leads()) *total = sum;
  });
}

// `hidden` is [B, frames, U + 1, H], for the frames from `first_frame` on.
void joiner_hidden(const Tensor& f, const Tensor& g, const Tensor& logit_lengths, const Tensor& target_lengths,
                   int64_t activation, int64_t first_frame, const Tensor& hidden) {
  dispatch_floating(f, [&](auto type) {
    using T = typename decltype(type)::type;
    const Joiner<T> joiner(f, g, logit_lengths, target_lengths, activation, first_frame, hidden);
    write_hidden(joiner, joiner.template vectors_of<T>(hidden));
  });
}

// Adds to the gradients of f and g what `errs`, the gradient of `hidden`, gives them.
void joiner_hidden_grad(const Tensor& f, const Tensor& g, const Tensor& logit_lengths, const Tensor& target_lengths,
                        int64_t activation, int64_t first_frame, const Tensor& errs, const Tensor& f_grad,
                        const Tensor& g_grad) {
  NERV_CHECK(f_grad.same_shape(f) && g_grad.same_shape(g), f_grad, " and ", g_grad, " are not shaped as f and g");
  dispatch_floating(f, [&](auto type) {
    using T = typename decltype(type)::type;
    const Joiner<T> joiner(f, g, logit_lengths, target_lengths, activation, first_frame, errs);
    add_hidden_gradient(joiner, joiner.template vectors_of<T>(errs), joiner.template vectors_of<Acc<T>>(f_grad),
                        joiner.template vectors_of<Acc<T>>(g_grad));
  });
}

NERV_OP(joiner_hidden);
NERV_OP(joiner_hidden_grad);

}  // namespace nerv::trellis
