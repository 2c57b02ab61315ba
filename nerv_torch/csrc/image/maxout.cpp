// The maximum over each run of `groups` adjacent channels. An item is some pixels of one run, and reads each of its
// channels once, in the backward pass too.
#include "common/samples.h"
#include "loops/tiles.h"

namespace nerv {
namespace {

// By masking bits: a CPU would branch on a plain choice, and mispredict half the time.
template <class A>
NERV_HD A only_if(bool condition, A value) {
  using Bits = std::conditional_t<sizeof(A) == 4, int32_t, int64_t>;
  return bit_cast<A>(bit_cast<Bits>(value) & -static_cast<Bits>(condition));
}

// With an error, `out` is the gradient; without, the maxima.
template <class T, int N, class A = Acc<T>>
struct Maxout {
  View<const T> x, err;
  View<T> out;
  int groups;
  int64_t pixels;
  Divisor runs;  // in a sample
  ItemGrid<N, 2> grid{x.rows * (x.cols / std::max<int64_t>(groups * pixels, 1)), pixels};

  NERV_HD void operator()(int64_t tile, void*) const {
    share(grid.items(tile), [&](int number) {
      const auto item = grid.item(tile, number);
      const auto run = runs.divide(item.row);
      const int64_t pooled = run.remainder * pixels + item.col, first = run.remainder * groups * pixels + item.col;
      const T* const channels = x.row(run.quotient) + first;
      const auto error = read<N>(err ? err.row(run.quotient) + pooled : channels, err ? item.count : 0);

      Lanes<A, N> top = all_lanes<N>(-kInfinity<A>);
      Lanes<int, N> winner = all_lanes<N>(0);
      const auto compare = [&](int j, int k, A value) {
        const bool better = beats(value, top[k]);
        top.at[k] = better ? value : top[k], winner.at[k] = better ? j : winner[k];
      };
      fold<N>(channels, pixels, groups, compare, item.count);

      if (!err) return write(out.row(run.quotient) + pooled, top, item.count);
      for (int j = 0; j < groups; ++j) {
        const auto grad = lanes<N>([&](int k) { return only_if(winner[k] == j, error[k]); });
        write(out.row(run.quotient) + first + j * pixels, grad, item.count);
      }
    });
  }
};

// For a matrix, whose runs are neighbours in memory: an item is N runs, read as kGroups whole vectors.
template <class T, int kGroups, class A = Acc<T>>
struct RowMaxout {
  static constexpr int N = kItemLanes<T>;
  View<const T> x, err;
  View<T> out;
  ItemGrid<N, 2> grid{x.rows, x.cols / kGroups};

  NERV_HD void operator()(int64_t tile, void*) const {
    share(grid.items(tile), [&](int number) {
      const auto item = grid.item(tile, number);
      const T* const from = x.row(item.row) + item.col * kGroups;
      const auto error = read<N>(err ? err.row(item.row) + item.col : from, err ? item.count : 0);
      decltype(read<N>(from)) vectors[kGroups];
      A values[N * kGroups];
      NERV_UNROLL
      for (int v = 0; v < kGroups; ++v) vectors[v] = read<N>(from + v * N, item.count * kGroups - v * N);
      NERV_UNROLL
      for (int v = 0; v < kGroups; ++v) each_lane<N>([&](int k) { values[v * N + k] = vectors[v][k]; });

      Lanes<A, N> top;
      each_lane<N>([&](int k) {  // also turns the values into their gradients
        A best = values[k * kGroups];
        int winner = 0;
        NERV_UNROLL
        for (int j = 1; j < kGroups; ++j) {
          const bool better = beats(values[k * kGroups + j], best);
          best = better ? values[k * kGroups + j] : best, winner = better ? j : winner;
        }
        NERV_UNROLL
        for (int j = 0; j < kGroups; ++j) values[k * kGroups + j] = only_if(winner == j, error[k]);
        top.at[k] = best;
      });

      if (!err) return write(out.row(item.row) + item.col, top, item.count);
      NERV_UNROLL
      for (int v = 0; v < kGroups; ++v) {
        const auto grad = lanes<N>([&](int k) { return values[v * N + k]; });
        write(out.row(item.row) + item.col * kGroups + v * N, grad, item.count * kGroups - v * N);
      }
    });
  }
};

template <class T, int kGroups>
void launch_rows(View<const T> x, View<const T> err, View<T> out) {
  const RowMaxout<T, kGroups> op{x, err, out};
  for_tiles(op, op.grid.tiles());
}

template <class T, int N>
void launch(View<const T> x, View<const T> err, View<T> out, int64_t groups, int64_t runs, int64_t pixels) {
  const Maxout<T, N> op{x, err, out, static_cast<int>(groups), pixels, Divisor(runs)};
  for_tiles(op, op.grid.tiles());
}

void run(const Tensor& x, int64_t groups, const Tensor& err, const Tensor& out) {
  NERV_CHECK(x.dim() >= 2, "expected a batch and channels, got ", x);
  NERV_CHECK(0 < groups && groups <= INT32_MAX / 2 && x.size(1) % groups == 0, "groups ", groups,
             " does not divide the channels of ", x);
  const Tensor& pooled = err ? err : out;
  bool fits = pooled.dim() == x.dim() && (!err || out.same_shape(x));
  for (int axis = 0; fits && axis < x.dim(); ++axis)
    fits = pooled.size(axis) * (axis == 1 ? groups : 1) == x.size(axis);
  NERV_CHECK(fits, pooled, " is not the shape of the maxima of ", x, " in groups of ", groups);
  check_apart(out, {&x, &err});
  const Samples inputs(x), outputs(out), errors(err ? err : out);
  const int64_t pixels = elements_from(x, 2);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const View<const T> error = err ? errors.view<const T>() : View<const T>{};
    if (pixels == 1 && 2 <= groups && groups <= 4) {
      const auto kernel = groups == 2 ? launch_rows<T, 2> : groups == 3 ? launch_rows<T, 3> : launch_rows<T, 4>;
      return kernel(inputs.view<const T>(), error, outputs.view<T>());
    }
    const auto kernel = pixels < kItemLanes<T> ? launch<T, 1> : launch<T, kItemLanes<T>>;
    kernel(inputs.view<const T>(), error, outputs.view<T>(), groups, pooled.size(1), pixels);
  });
  outputs.commit();
}

void maxout(const Tensor& x, int64_t groups, const Tensor& out) { run(x, groups, Tensor(), out); }

void maxout_grad(const Tensor& err, const Tensor& x, int64_t groups, const Tensor& out) { run(x, groups, err, out); }

}  // namespace

NERV_OP(maxout);
NERV_OP(maxout_grad);

}  // namespace nerv
