// Between the frames of time-major streams and one row for each of their sequences: pooling, and its gradient.
//
// Row s * streams + b of `pooled` is for sequence number s of stream b, and holds zeros if there is none. A sequence is
// its frames in this chunk. Both ops can apply dropout to the pooled rows.
#include "common/activation.h"
#include "elementwise/dropout.h"
#include "loops/jobs.h"

namespace nerv {
namespace {

enum Mode { kSum, kMean, kSqrt, kMax, kFirst, kLast };  // as POOL_MODES in ops/sequence.py

struct Frames {
  int first, count;
};

struct Sequences {
  View<const int64_t> number, begin, end;  // [steps, streams], as find_sequences gives them
  Mode mode;

  // The frames that are pooled, of the sequence at a step. In the padding there are none.
  NERV_HD Frames around(int64_t t, int64_t b) const {
    return pooled_of(std::max<int64_t>(begin(t, b), 0), std::min(end(t, b), end.rows));
  }

  // The same for sequence number s. It goes from one sequence's first step to the next one's.
  NERV_HD Frames numbered(int64_t s, int64_t b) const {
    for (int64_t t = 0; t < end.rows;) {
      const int64_t here = number(t, b), stop = std::min(end(t, b), end.rows);
      if (stop <= t || here > s) break;
      if (here == s) return pooled_of(t, stop);
      t = stop;
    }
    return {0, 0};
  }

  template <class A>
  NERV_HD A factor(int count) const {
    return count <= 0 ? 0 : mode == kMean ? 1 / A(count) : mode == kSqrt ? 1 / std::sqrt(A(count)) : 1;
  }

 private:
  NERV_HD Frames pooled_of(int first, int stop) const {
    if (stop <= first) return {0, 0};
    return mode == kFirst ? Frames{first, 1} : mode == kLast ? Frames{stop - 1, 1} : Frames{first, stop - first};
  }
};

// Dropout of one element of `pooled`, or of its gradient.
template <class A>
NERV_HD A dropped(const DropoutMask<A>& mask, int64_t index, A value) {
  return mask ? value * mask.factor(index) : value;
}

// A tile is some columns of one sequence. On a GPU, several threads share the frames of each vector of columns.
template <class T, bool kTakesMax, class A = Acc<T>>
struct PoolFrames {
  static constexpr int N = kItemLanes<A>;
  using Sums = VectorSums<A, N>;
  Sequences sequences;
  DropoutMask<A> dropout;
  View<const T> x;
  View<T> pooled;
  View<int32_t> argmax;
  Sums sums;

  struct Largest {
    Lanes<A, N> values;
    Lanes<int, N> places;
  };
  static constexpr int kScratchBytes = kTakesMax ? kTileItems * sizeof(Largest) : Sums::kScratchBytes;

  NERV_HD int per_row() const { return ceil_div(int(x.cols), N * sums.vectors()); }
  int64_t tiles() const { return pooled.rows * per_row(); }

  NERV_HD void operator()(int64_t tile, void* scratch) const {
    DropoutMask<A> mask = dropout;
    mask.load();
    const int streams = sequences.end.cols, row = int(tile) / per_row(), b = row % streams;
    const int first_col = int(tile) % per_row() * N * sums.vectors();
    const int cols = std::min<int>(x.cols - first_col, N * sums.vectors()), vectors = ceil_div(cols, N);
    const Frames frames = sequences.numbered(row / streams, b);
    const T* const from = x.row(int64_t{frames.first} * streams + b) + first_col;
    const int64_t stride = streams * x.row_stride, index = row * x.cols + first_col;
    T* const to = pooled.row(row) + first_col;
    mask.make_key();

    if constexpr (kTakesMax) {
      Largest* const parts = static_cast<Largest*>(scratch);
      const int shares = kTileItems / sums.vectors();
      block_for(vectors * shares, [&](int item) {
        const int share = item / vectors, col = item % vectors * N;
        Largest best{all_lanes<N>(-kInfinity<A>), all_lanes<N>(share)};
        const auto take = [&](int j, int k, A value) {
          const bool better = beats(value, best.values[k]);
          best.values.at[k] = better ? value : best.values[k];
          best.places.at[k] = better ? share + j * shares : best.places[k];
        };
        read_strided<N>(from + share * stride + col, shares * stride, ceil_div(frames.count - share, shares), take,
                        cols - col);
        parts[item] = best;
      });
      block_for(cols, [&](int col) {
        A top = -kInfinity<A>;
        int place = INT32_MAX;
        for (int share = 0; share < shares; ++share) {
          const Largest& part = parts[share * vectors + col / N];
          const A value = part.values[col % N];
          if (beats(value, top) | (!beats(top, value) & (part.places[col % N] < place)))
            top = value, place = part.places[col % N];
        }
        to[col] = static_cast<T>(frames.count ? dropped(mask, index + col, top) : 0);
        argmax(row, first_col + col) = frames.first + place;
      });
    } else {
      const A factor = sequences.factor<A>(frames.count);
      sums.run(
          vectors, frames.count, stride, scratch,
          [&](int v) { return typename Sums::template Terms<T>{from + v * N, cols - v * N}; },
          [&](int v, const auto& sum) {
            const auto result = [&](int k) { return dropped(mask, index + v * N + k, sum[k] * factor); };
            write(to + v * N, lanes<N>(result), cols - v * N);
          });
    }
  }
};

template <class T, class A = Acc<T>>
struct SpreadOverFrames {
  static constexpr int N = kItemLanes<T>;
  Sequences sequences;
  DropoutMask<A> dropout;
  View<const T> pooled, x;
  View<const int32_t> argmax;
  Activation activation;
  View<T> out;
  ItemGrid<N, 1> grid;
  Divisor streams;

  int64_t tiles() const { return grid.tiles(); }

  NERV_HD void operator()(int64_t tile, void*) const {
    DropoutMask<A> mask = dropout;
    mask.prepare();
    block_for(grid.items(tile), [&](int number) {
      const auto item = grid.item(tile, number);
      const auto at = streams.divide_small(item.row);
      const int t = at.quotient;
      const int64_t row = sequences.number(t, at.remainder) * streams.value() + at.remainder;
      const Frames frames = sequences.around(t, at.remainder);
      T* const to = out.row(item.row) + item.col;
      if (t < frames.first || t >= frames.first + frames.count || row < 0 || row >= pooled.rows)
        return write(to, all_lanes<N>(A(0)), item.count);

      const auto given = read<N>(pooled.row(row) + item.col, item.count);
      const A factor = sequences.factor<A>(frames.count);
      auto g = lanes<N>([&](int k) { return given[k] * factor; });
      if (mask) each_lane<N>([&](int k) { g.at[k] *= mask.factor(row * out.cols + item.col + k); });
      if (argmax) {
        const int32_t* const steps = argmax.row(row) + item.col;
        each_lane<N>([&](int k) { g.at[k] = k < item.count && steps[k] == t ? g[k] : 0; });
      }
      if (activation != Activation::kLinear) {
        const auto y = read<N>(x.row(item.row) + item.col, item.count);
        const auto back = [&](Activation kind) {
          if (activation == kind) each_lane<N>([&](int k) { g.at[k] = activation_grad<A>(kind, g[k], y[k]); });
        };
        back(Activation::kSigmoid), back(Activation::kTanh), back(Activation::kRelu);
      }
      write(to, g, item.count);
    });
  }
};

Sequences checked_sequences(const Tensor& number, const Tensor& begin, const Tensor& end, int64_t mode,
                            const Tensor& argmax, const Tensor& frames, const Tensor& pooled) {
  const Shape chunk = matrix_shape("number", number), shape = matrix_shape("pooled", pooled);
  check_shape("frames", frames, {chunk.rows * chunk.cols, shape.cols});
  check_shape("argmax", argmax, shape);
  NERV_CHECK(chunk.cols > 0 && shape.rows % chunk.cols == 0, pooled, " does not suit ", number);
  NERV_CHECK(std::max({number.numel(), shape.rows, shape.cols}) <= 1 << 30, "the limit is 2^30 rows or columns");
  NERV_CHECK(kSum <= mode && mode <= kLast, "there is no pooling mode number ", mode);
  NERV_CHECK(bool(argmax) == (mode == kMax) && argmax.view<int32_t>().col_stride == 1,
             "a maximum, and no other mode, needs argmax, with contiguous rows");
  return {number.view<const int64_t>(), matrix<const int64_t>("begin", begin, chunk),
          matrix<const int64_t>("end", end, chunk), Mode(mode)};
}

template <class T>
View<T> result(const Tensor& out, const Tensor& in) {
  check_apart(out, {&in});
  NERV_CHECK(out.view<T>().col_stride == 1, "the result needs contiguous rows, got ", out);
  return out.view<T>();
}

// `argmax` gets the step of each maximum: the first, in a tie.
void pool_frames(const Tensor& x, const Tensor& number, const Tensor& begin, const Tensor& end, int64_t mode,
                 double rate, const OptionalTensor& state, int64_t salt, const OptionalTensor& argmax,
                 const Tensor& pooled) {
  const Sequences sequences = checked_sequences(number, begin, end, mode, argmax, x, pooled);
  const PackedRows frames(x);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const auto run = [&](auto takes_max) {
      using Op = PoolFrames<T, decltype(takes_max)::value>;
      const typename Op::Sums sums(mode < kFirst ? sequences.end.rows : 1);
      for_job(Op{sequences, {rate, state, salt}, frames.view<T>(), result<T>(pooled, x), argmax.view<int32_t>(), sums},
              Op::kScratchBytes);
    };
    mode == kMax ? run(std::true_type{}) : run(std::false_type{});
  });
}

// The gradient of pool_frames, which for a sum repeats each row. The padding of `out` becomes zeros.
// If a sigmoid, tanh or relu gave the frames `x`, the gradient can be taken back through that activation too.
void spread_over_frames(const Tensor& pooled, const Tensor& number, const Tensor& begin, const Tensor& end,
                        int64_t mode, double rate, const OptionalTensor& state, int64_t salt,
                        const OptionalTensor& argmax, const OptionalTensor& x, int64_t act, const Tensor& out) {
  const Sequences sequences = checked_sequences(number, begin, end, mode, argmax, out, pooled);
  NERV_CHECK(act == 0 || (x && 0 < act && act <= int(Activation::kRelu)), "cannot go back through activation ", act);
  const Shape shape = matrix_shape("out", out);
  check_shape("x", x, shape);
  const PackedRows rows(pooled), frames(x ? x : pooled);
  dispatch_floating(out, [&](auto type) {
    using T = typename decltype(type)::type;
    for_job(SpreadOverFrames<T>{sequences,
                                {rate, state, salt},
                                rows.view<T>(),
                                frames.view<T>(),
                                argmax.view<const int32_t>(),
                                Activation(act),
                                result<T>(out, pooled),
                                {shape.rows, shape.cols},
                                Divisor(number.size(1))});
  });
}

}  // namespace

NERV_OP(pool_frames);
NERV_OP(spread_over_frames);

}  // namespace nerv
