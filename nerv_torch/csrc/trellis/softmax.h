// The two passes of a group over a row of logits: finding its log-softmax, and writing its gradient.
#pragma once

#include "softmax/normalizer.h"
#include "trellis/semiring.h"

namespace nerv::trellis {

// What to subtract before exp, given the maximum. Scores that are all minus infinity must not become NaN.
template <class A>
NERV_INLINE A shift_for(A maximum) {
  return maximum == -kInfinity<A> ? 0 : maximum;
}

// The two terms stay apart because their sum would be rounded at the size of the logits.
template <class A>
struct LogSoftmax {
  A shift, log_sum;

  static NERV_INLINE LogSoftmax of(A shift, A sum) { return {shift, sum == 0 ? 0 : log(sum)}; }
  NERV_INLINE A operator()(A x) const { return x - shift - log_sum; }
  NERV_INLINE A probability(A x) const { return falloff((*this)(x)); }
};

// Of `score(i)` for i in [0, count), which is called twice.
template <class A, class Score>
NERV_INLINE LogSoftmax<A> log_softmax_of(const Group& group, int count, const Score& score) {
  const A shift = shift_for(group.reduce(count, -kInfinity<A>, score, Larger()));
  const auto term = [=](auto i) { return falloff(score(i) - shift); };
  return LogSoftmax<A>::of(shift, group.reduce(count, A{0}, term, std::plus<>()));
}

constexpr int kVectorsInFlight = 4;  // for each thread of a GPU

// The lanes that have work in a row of T.
template <class T>
int64_t lanes_for_row(int64_t count) {
  return std::max<int64_t>(ceil_div(count, kVectorsInFlight * kVectorWidth<T>), 4);
}

#ifdef __CUDACC__

// A sum of exp(x), kept as the maximum and the sum of exp(x - maximum), that takes its terms in one pass.
template <class A>
struct OnlineLogSum {
  A maximum = -kInfinity<A>, sum = 0;

  template <int N, class Term>
  NERV_INLINE void add(const Term& term) {
    A top = maximum;
    NERV_UNROLL
    for (int k = 0; k < N; ++k) top = Larger()(top, term(k));
    const A shift = raise_to(top);
    NERV_UNROLL
    for (int k = 0; k < N; ++k) sum += falloff(term(k) - shift);
  }

  NERV_INLINE void all_reduce(const Group& group) {
    raise_to(group.all_reduce(maximum, Larger()));
    sum = group.all_reduce(sum, std::plus<>());
  }

 private:
  NERV_INLINE A raise_to(A top) {
    sum *= falloff(maximum - shift_for(top));
    return shift_for(maximum = top);
  }
};

// A row as 16-byte vectors, with single elements before and after them.
template <class T>
struct VectorRow {
  static constexpr int N = kVectorWidth<T>;
  using Vector = Pack<T, N>;
  int count, head, vectors;

  NERV_INLINE VectorRow(const T* row, int count, bool vectorize = true) : count(count) {
    head = vectorize ? std::min<int>(count, -reinterpret_cast<uintptr_t>(row) % 16 / sizeof(T)) : count;
    vectors = (count - head) / N;
  }

  template <class Body>
  NERV_INLINE void each_single(const Group& group, const Body& body) const {
    NERV_ROLLED
    for (int i = group.lane; i < count - vectors * N; i += group.size) body(i < head ? i : i + vectors * N);
  }

  // Calls `body(first column, vector)`.
  template <class Body>
  NERV_INLINE void each_vector(const Group& group, const T* row, const Body& body) const {
    NERV_ROLLED
    for (int first = group.lane; first < vectors; first += kVectorsInFlight * group.size) {
      uint4 words[kVectorsInFlight];
      NERV_UNROLL
      for (int k = 0; k < kVectorsInFlight; ++k)
        words[k] = reinterpret_cast<const uint4*>(row + head)[std::min(first + k * group.size, vectors - 1)];
      NERV_UNROLL
      for (int k = 0, at = first; k < kVectorsInFlight; ++k, at += group.size)
        if (at < vectors) body(head + at * N, nerv::bit_cast<Vector>(words[k]));
    }
  }
};

template <class T>
NERV_INLINE LogSoftmax<Acc<T>> log_softmax(const Group& group, const T* row, int count) {
  const VectorRow<T> parts(row, count);
  OnlineLogSum<Acc<T>> total;
  parts.each_vector(group, row, [&](int, auto vector) {
    total.template add<kVectorWidth<T>>([&](int k) { return value_of(vector.at[k]); });
  });
  parts.each_single(group, [&](int i) { total.template add<1>([x = value_of(row[i])](int) { return x; }); });
  total.all_reduce(group);
  return LogSoftmax<Acc<T>>::of(shift_for(total.maximum), total.sum);
}

// out[i] = f(in[i], i). `out` may be `in`.
template <class T, class F>
NERV_INLINE void transform(const Group& group, const T* in, T* out, int count, const F& f) {
  const VectorRow<T> parts(in, count, (in - out) % kVectorWidth<T> == 0);
  parts.each_vector(group, in, [&](int first, auto vector) {
    NERV_UNROLL
    for (int k = 0; k < kVectorWidth<T>; ++k) vector.at[k] = static_cast<T>(f(value_of(vector.at[k]), first + k));
    store_vector(reinterpret_cast<decltype(vector)*>(out + first), vector);
  });
  parts.each_single(group, [&](int i) { out[i] = static_cast<T>(f(value_of(in[i]), i)); });
}

template <class T>
NERV_INLINE void fill_zeros(const Group& group, T* out, int count) {
  const VectorRow<T> parts(out, count);
  group.each(parts.vectors, [&](int i) { reinterpret_cast<uint4*>(out + parts.head)[i] = {}; });
  parts.each_single(group, [&](int i) { out[i] = T{}; });
}

template <class T, class V>
NERV_INLINE void assign(T& element, V value) {
  element = static_cast<T>(value);
}

#else

template <class T>
NERV_INLINE LogSoftmax<Acc<T>> log_softmax(const Group& group, const T* row, int count) {
  return log_softmax_of<Acc<T>>(group, count, [=](auto i) { return value_of(row[i]); });
}

template <class T, class F>
NERV_INLINE void transform(const Group&, const T* in, T* out, int count, const F& f) {
  simd_for<kSimdStep<T>>(count, [=](auto i) { assign(out[i], f(value_of(in[i]), i)); });
}

template <class T>
NERV_INLINE void fill_zeros(const Group&, T* out, int count) {
  memset(static_cast<void*>(out), 0, count * sizeof(T));
}

#endif

}  // namespace nerv::trellis
