// One row from each sequence, and the adjoint, which spreads that row's gradient over the sequence.
#include "common/logarithm.h"
#include "sequence/scaled.h"
#include "sequence/segmented.h"

namespace nerv {
namespace {

// In the order of POOL_MODES in ops/sequence.py.
enum Mode { kSum, kMean, kSqrt, kMax, kFirst, kLast };

template <class A>
NERV_HD A weight_of_a_frame(Mode mode, int64_t frames) {
  return mode == kMean ? 1 / A(frames) : mode == kSqrt ? 1 / sqrt(A(frames)) : 1;
}

NERV_HD int64_t chosen_row(Mode mode, Range rows) { return mode == kFirst ? rows.begin : rows.end - 1; }

template <class A>
NERV_HD A unless_empty_or_bad(Range rows, A value) {
  return rows.size() > 0 ? value : rows.size() == 0 ? 0 : not_a_number<A>();
}

template <class T, class A = Acc<T>>
struct Total : ColumnSum<A> {
  Mode mode;
  View<T> out;

  NERV_HD A add(A sum, int64_t, A x) const { return sum + x; }
  NERV_HD void finish(int64_t b, Range rows, int64_t col, A sum) const {
    out(b, col) = static_cast<T>(unless_empty_or_bad(rows, sum * weight_of_a_frame<A>(mode, rows.size())));
  }
};

// The maximum without its argmax, which takes a quarter of the instructions.
template <class T, class A = Acc<T>>
struct Top : ColumnOp {
  using State = A;
  View<T> out;

  NERV_HD A none() const { return -kInfinity<A>; }
  NERV_HD A add(A top, int64_t, A x) const { return merge(x, top); }  // g++ vectorises only this order
  static NERV_HD A merge(A a, A b) { return max_or_nan(a, b); }
  NERV_HD void finish(int64_t b, Range rows, int64_t col, A top) const {
    out(b, col) = static_cast<T>(unless_empty_or_bad(rows, top));
  }
};

template <class T, class A = Acc<T>>
struct Largest : ColumnOp {
  struct State {
    A value;
    int32_t row;
  };
  static constexpr int32_t kNoRow = INT32_MAX;

  View<T> out;
  View<int32_t> argmax;

  NERV_HD State none() const { return {-kInfinity<A>, kNoRow}; }
  NERV_HD State add(State best, int64_t row, A x) const {
    const bool better = beats(x, best.value);
    return {better ? x : best.value, better ? static_cast<int32_t>(row) : best.row};
  }
  static NERV_HD State merge(State a, State b) {
    return beats(a.value, b.value) || (!beats(b.value, a.value) && a.row < b.row) ? a : b;
  }
  NERV_HD void finish(int64_t b, Range rows, int64_t col, State best) const {
    out(b, col) = static_cast<T>(unless_empty_or_bad(rows, best.value));
    argmax(b, col) = rows.size() <= 0 ? -1 : best.row == kNoRow ? rows.begin : best.row;
  }
};

#ifndef __CUDACC__

// On a CPU, sequences of a few frames are pooled two to four times faster by a gather, which stays in SIMD registers.
template <class T, class A = Acc<T>>
struct PoolShort : LaneGatherOp {
  View<const T> x;
  Offsets offsets;
  Mode mode;
  View<int32_t> argmax;

  bool suits() const {
    constexpr int kMeanLength = 8, kLongest = 128;
    bool is_short = x.rows <= kMeanLength * offsets.count() && (!argmax || argmax.col_stride == 1);
    for (int64_t b = 0; is_short && b < offsets.count(); ++b) is_short = offsets.sequence(b).size() <= kLongest;
    return is_short;
  }

  struct Run : Owner {
    A weight;
  };

  NERV_HD Run run(int64_t b, int64_t) const {
    const Range rows = offsets.sequence(b);
    return {{rows, b}, unless_empty_or_bad(rows, weight_of_a_frame<A>(mode, rows.size()))};
  }

  template <int N>
  NERV_HD Lanes<A, N> elements(const Run& run, int64_t i) const {
    const T* const first = x.row(run.begin) + i;
    if (mode != kMax) {
      auto sum = all_lanes<N>(A(0));
      read_strided<N>(first, x.row_stride, run.size(), [&](int, int k, A term) { sum.at[k] += term; });
      return lanes<N>([&](int k) { return sum[k] * run.weight; });
    }
    const int32_t first_row = run.size() > 0 ? run.begin : -1;
    auto top = all_lanes<N>(unless_empty_or_bad(run, -kInfinity<A>));
    auto rows = all_lanes<N>(first_row);
    read_strided<N>(first, x.row_stride, run.size(), [&](int j, int k, A value) {
      const bool better = beats(value, top[k]);
      top.at[k] = better ? value : top[k], rows.at[k] = better ? first_row + j : rows[k];
    });
    if (argmax) write(argmax.row(run.number) + i, rows);
    return top;
  }
};

#endif

template <class T>
struct Chosen : GatherOp {
  View<const T> x;
  Offsets offsets;
  Mode mode;

  NERV_HD Span<T> run(int64_t b, int64_t) const {
    const Range rows = offsets.sequence(b);
    if (rows.size() > 0) return Span<T>::of(x.row(chosen_row(mode, rows)));
    return rows.size() == 0 ? Span<T>::zeros() : Span<T>::bad();
  }
};

template <class T>
struct Spread : ScaledGather {
  View<const T> grad_out;
  Offsets offsets;
  Mode mode;

  NERV_HD Scaled<T> run(int64_t row, int64_t) const {
    const Owner own = offsets.owner(row);
    if (own.size() < 0) return Scaled<T>::bad();
    if (mode >= kFirst && row != chosen_row(mode, own)) return Scaled<T>::zeros();
    return {grad_out.row(own.number), weight_of_a_frame<Acc<T>>(mode, own.size())};
  }
};

template <class T>
struct SpreadToLargest : LaneGatherOp {
  View<const T> grad_out;
  View<const int32_t> argmax;
  Offsets offsets;

  struct Run {
    const T* grad_out;  // null if the offsets are bad
    const int32_t* argmax;
    int32_t row;
  };

  NERV_HD Run run(int64_t row, int64_t) const {
    const Owner own = offsets.owner(row);
    return own.size() < 0 ? Run{} : Run{grad_out.row(own.number), argmax.row(own.number), static_cast<int32_t>(row)};
  }

  template <int N>
  NERV_HD Lanes<Acc<T>, N> elements(const Run& run, int64_t i) const {
    if (!run.grad_out) return all_lanes<N>(not_a_number<Acc<T>>());
    const auto gradients = read<N>(run.grad_out + i);
    const auto rows = read<N>(run.argmax + i);
    return lanes<N>([&](int k) { return rows[k] == run.row ? gradients[k] : 0; });
  }
};

Mode checked_mode(int64_t mode, const Tensor& frames) {
  NERV_CHECK(kSum <= mode && mode <= kLast, "there is no mode ", mode);
  NERV_CHECK(mode != kMax || frames.size(0) < INT32_MAX, "max takes fewer than 2^31 - 1 rows, got ", frames);
  return static_cast<Mode>(mode);
}

void sequence_pool(const Tensor& x, const Tensor& offsets, int64_t code, const Tensor& out,
                   const OptionalTensor& argmax) {
  const Offsets sequences(offsets, matrix_shape("x", x).rows);
  const Shape shape{sequences.count(), x.size(1)};
  const Mode mode = checked_mode(code, x);
  check_apart(out, {&x, &offsets});
  check_apart(argmax, {&x, &offsets, &out});
  const PackedRows frames(x);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const View<T> pooled = matrix<T>("out", out, shape);
    const View<int32_t> rows = matrix<int32_t>("argmax", argmax, shape);
    const View<const T> in = frames.view<T>();
    if (mode > kMax) return gather(Chosen<T>{{}, in, sequences, mode}, pooled, shape.cols);
#ifndef __CUDACC__
    if (const PoolShort<T> op{{}, in, sequences, mode, rows}; op.suits()) return gather(op, pooled, shape.cols);
#endif
    if (mode < kMax) return reduce_sequences(Total<T>{{}, mode, pooled}, sequences, in);
    if (!rows) return reduce_sequences(Top<T>{{}, pooled}, sequences, in);
    reduce_sequences(Largest<T>{{}, pooled, rows}, sequences, in);
  });
}

void sequence_max(const Tensor& x, const Tensor& offsets, const Tensor& out, const OptionalTensor& argmax) {
  sequence_pool(x, offsets, kMax, out, argmax);
}

void sequence_pool_grad(const Tensor& grad_out, const Tensor& offsets, int64_t code, const OptionalTensor& argmax,
                        const Tensor& out) {
  const Offsets sequences(offsets, matrix_shape("out", out).rows);
  const Shape shape{sequences.count(), out.size(1)};
  const Mode mode = checked_mode(code, out);
  NERV_CHECK(mode != kMax || argmax, "max needs the argmax");
  check_shape("err", grad_out, shape);
  check_shape("argmax", argmax, shape);
  check_apart(out, {&grad_out, &offsets, &argmax});
  const PackedRows gradients(grad_out);
  dispatch_floating(grad_out, [&](auto type) {
    using T = typename decltype(type)::type;
    if (mode != kMax) return gather(Spread<T>{{}, gradients.view<T>(), sequences, mode}, out.view<T>(), shape.cols);
    const PackedRows rows(argmax);
    gather(SpreadToLargest<T>{{}, gradients.view<T>(), rows.view<int32_t>(), sequences}, out.view<T>(), shape.cols);
  });
}

}  // namespace

NERV_OP(sequence_pool);
NERV_OP(sequence_max);
NERV_OP(sequence_pool_grad);

}  // namespace nerv
