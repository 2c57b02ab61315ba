// The maximum over each run of `groups` adjacent channels. An item is some pixels of one run, and reads each of its
// channels once, in the backward pass too.
#include "common/samples.h"
#include "loops/tiles.h"

#ifdef __CUDACC__
#include "loops/access.cuh"
#endif

namespace nerv {
namespace {

// `condition ? value : 0` by a bit mask: a CPU would branch on the plain form, and mispredict half the time.
template <class A>
NERV_HD A only_if(bool condition, A value) {
  using Bits = std::conditional_t<sizeof(A) == 4, int32_t, int64_t>;
  return bit_cast<A>(bit_cast<Bits>(value) & -static_cast<Bits>(condition));
}

// For any number of groups. With a `grad_out`, `out` gets the input's gradient; without one, the maxima.
template <class T, int N, class A = Acc<T>>
struct Maxout {
  View<const T> x, grad_out;
  View<T> out;
  int groups;
  int64_t pixels;
  Divisor runs;  // in a sample
  ItemGrid<N, 2> grid{x.rows * (x.cols / std::max<int64_t>(groups * pixels, 1)), pixels};

  NERV_HD void operator()(int64_t tile, void*) const {
    block_for(grid.items(tile), [&](int number) {
      const auto item = grid.item(tile, number);
      const auto run = runs.divide(item.row);
      const int64_t pooled = run.remainder * pixels + item.col, first = run.remainder * groups * pixels + item.col;
      const T* const channels = x.row(run.quotient) + first;
      const auto gradient =
          read<N>(grad_out ? grad_out.row(run.quotient) + pooled : channels, grad_out ? item.count : 0);

      Lanes<A, N> top = all_lanes<N>(-kInfinity<A>);
      Lanes<int, N> winner = all_lanes<N>(0);
      const auto compare = [&](int j, int k, A value) {
        const bool better = beats(value, top[k]);
        top.at[k] = better ? value : top[k], winner.at[k] = better ? j : winner[k];
      };
      read_strided<N>(channels, pixels, groups, compare, item.count);

      if (!grad_out) return write(out.row(run.quotient) + pooled, top, item.count);
      for (int j = 0; j < groups; ++j) {
        const auto grad = lanes<N>([&](int k) { return only_if(winner[k] == j, gradient[k]); });
        write(out.row(run.quotient) + first + j * pixels, grad, item.count);
      }
    });
  }
};

// For a few groups: gives `put(0, maximum)` of `value(j)`, or else `put(j, gradient)` for each j.
// A loop here, however short, would keep g++ from vectorising the one around it.
template <bool kBackward, class A, class Value, class Put, int... j>
NERV_HD void pool(std::integer_sequence<int, 0, j...>, const Value& value, A gradient, const Put& put) {
  A top = value(0);
  int winner = 0;
  const auto compare = [&](int place, A next) {
    const bool better = beats(next, top);
    top = better ? next : top, winner = better ? place : winner;
  };
  (compare(j, value(j)), ...);
  put(0, kBackward ? only_if(winner == 0, gradient) : top);
  if (kBackward) (put(j, only_if(winner == j, gradient)), ...);
}

#ifdef __CUDACC__

template <class T>
struct Dense {
  const T *x, *grad_out;
  T* out;
  unsigned count;  // of maxima
  Divisor pixels;
};

// An item is N adjacent maxima, and reads kGroups vectors. These are one from each channel or, in a matrix, where a
// run's channels are adjacent in memory, consecutive vectors.
template <class T, bool kBackward, int kGroups, int N, bool kMatrix>
struct FewGroups : Dense<T> {
  using Dense<T>::x, Dense<T>::grad_out, Dense<T>::out, Dense<T>::count, Dense<T>::pixels;
  using Values = loops::Stored<T, N>;
  static constexpr int kItemsPerThread = N == 1 ? 4 : 1, kPerTile = kItemsPerThread * kTileItems * N;

  __device__ __forceinline__ void operator()(unsigned tile, void*) const {
    const unsigned step = kMatrix ? N : pixels.value();
    const auto wanted = [&](int n) { return tile * kPerTile + (n * kTileItems + threadIdx.x) * N; };
    const auto pooled = [&](int n) { return std::min(wanted(n), count - N); };
    const auto first = [&](int n) {
      return kMatrix ? pooled(n) * kGroups : pooled(n) + pixels.small_quotient(pooled(n)) * (kGroups - 1) * step;
    };
    Values values[kItemsPerThread][kGroups], gradients[kItemsPerThread] = {};
    each_lane<kItemsPerThread>([&](int n) {
      each_lane<kGroups>([&](int j) { values[n][j] = loops::load<N>(x + (first(n) + j * step)); });
      if (kBackward) gradients[n] = loops::load<N>(grad_out + pooled(n));
    });
    each_lane<kItemsPerThread>([&](int n) {
      if (wanted(n) >= count) return;
      Acc<T> results[kGroups * N];
      each_lane<N>([&](int k) {
        const auto place = [&](int j) { return kMatrix ? k * kGroups + j : j * N + k; };
        pool<kBackward>(
            std::make_integer_sequence<int, kGroups>{},
            [&](int j) { return value_of(values[n][place(j) / N][place(j) % N]); }, value_of(gradients[n][k]),
            [&](int j, auto result) { results[kBackward ? place(j) : k] = result; });
      });
      each_lane<kBackward ? kGroups : 1>([&](int j) {
        loops::store<N>(out + (kBackward ? first(n) + j * step : pooled(n)), [&](int k) { return results[j * N + k]; });
      });
    });
  }
};

template <bool kBackward, int kGroups, class T>
bool few_groups(View<const T> x, View<const T> grad_out, View<T> out, int64_t pixels) {
  constexpr int N = kVectorWidth<T>;
  const int64_t count = x.rows * x.cols / kGroups;
  if (!is_dense(x) || !is_dense(out) || (kBackward && !is_dense(grad_out)) || count * kGroups > INT32_MAX) return false;
  const auto launch = [](const auto& op) { return for_tiles(op, ceil_div(op.count, op.kPerTile)), true; };
  const auto fit = [](const auto&... m) { return (loops::Vector<T, N>::fits(m.data) && ...); };
  const Dense<T> dense{x.data, grad_out.data, out.data, static_cast<unsigned>(count), Divisor(pixels)};
  if (fit(x, grad_out, out) && pixels == 1 && count % N == 0)
    return launch(FewGroups<T, kBackward, kGroups, N, true>{dense});
  if (fit(x, grad_out, out) && pixels % N == 0) return launch(FewGroups<T, kBackward, kGroups, N, false>{dense});
  return launch(FewGroups<T, kBackward, kGroups, 1, false>{dense});
}

#else

// For a matrix, whose runs are neighbours in memory.
template <bool kBackward, int kGroups, class T>
bool few_groups(View<const T> x, View<const T> grad_out, View<T> out, int64_t pixels) {
  if (pixels > 1) return false;
  parallel_for(x.rows, grain_for(x.cols), [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    for (int64_t row = begin; row < end; ++row) {
      const T *const from = x.row(row), *const gradients = grad_out.row(row);
      T* const to = out.row(row);
#pragma GCC ivdep
      for (int64_t run = 0, runs = x.cols / kGroups; run < runs; ++run) {
        pool<kBackward>(
            std::make_integer_sequence<int, kGroups>{}, [=](int j) { return value_of(from[run * kGroups + j]); },
            kBackward ? value_of(gradients[run]) : 0,
            [=](int j, auto result) { assign(to[kBackward ? run * kGroups + j : run], result); });
      }
    }
  });
  return true;
}

#endif

template <int kGroups, class T>
bool either_way(View<const T> x, View<const T> grad_out, View<T> out, int64_t pixels) {
  return grad_out ? few_groups<true, kGroups>(x, grad_out, out, pixels)
                  : few_groups<false, kGroups>(x, grad_out, out, pixels);
}

template <class T, int N>
void launch(View<const T> x, View<const T> grad_out, View<T> out, int64_t groups, int64_t runs, int64_t pixels) {
  const Maxout<T, N> op{x, grad_out, out, static_cast<int>(groups), pixels, Divisor(runs)};
  for_tiles(op, op.grid.tiles());
}

void run(const Tensor& x, int64_t groups, const Tensor& grad_out, const Tensor& out) {
  NERV_CHECK(x.dim() >= 2, "expected a batch and channels, got ", x);
  NERV_CHECK(0 < groups && groups <= INT32_MAX / 2 && x.size(1) % groups == 0, "groups ", groups,
             " does not divide the channels of ", x);
  const Tensor& pooled = grad_out ? grad_out : out;
  bool fits = pooled.dim() == x.dim() && (!grad_out || out.same_shape(x));
  for (int axis = 0; fits && axis < x.dim(); ++axis)
    fits = pooled.size(axis) * (axis == 1 ? groups : 1) == x.size(axis);
  NERV_CHECK(fits, pooled, " is not the shape of the maxima of ", x, " in groups of ", groups);
  check_apart(out, {&x, &grad_out});
  const Samples inputs(x), outputs(out), gradients(grad_out ? grad_out : out);
  const int64_t pixels = elements_from(x, 2);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const View<const T> gradient = grad_out ? gradients.view<const T>() : View<const T>{};
    if (x.numel() == 0) return;
    if (2 <= groups && groups <= 4) {
      const auto kernel = groups == 2 ? either_way<2, T> : groups == 3 ? either_way<3, T> : either_way<4, T>;
      if (kernel(inputs.view<const T>(), gradient, outputs.view<T>(), pixels)) return;
    }
    const auto kernel = pixels < kItemLanes<T> ? launch<T, 1> : launch<T, kItemLanes<T>>;
    kernel(inputs.view<const T>(), gradient, outputs.view<T>(), groups, pooled.size(1), pixels);
  });
  outputs.commit();
}

void maxout(const Tensor& x, int64_t groups, const Tensor& out) { run(x, groups, Tensor(), out); }

void maxout_grad(const Tensor& grad_out, const Tensor& x, int64_t groups, const Tensor& out) {
  run(x, groups, grad_out, out);
}

}  // namespace

NERV_OP(maxout);
NERV_OP(maxout_grad);

}  // namespace nerv
