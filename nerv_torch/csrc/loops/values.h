// What the loops have in common: the values that functors see, and lists of operands.
#pragma once

#include <algorithm>
#include <utility>

#include "common/view.h"

#ifdef __CUDACC__
#include "arch/fast_math.cuh"
#endif

// Forbids unrolling, for a loop that is seldom long and whose unrolling would only slow the compiler down.
#ifdef __CUDACC__
#define NERV_ROLLED _Pragma("unroll 1")
#else
#define NERV_ROLLED _Pragma("GCC unroll 1")
#endif

namespace nerv {

// The type in which a functor sees an element: 16-bit floats and bools become float.
template <class T, class U = std::remove_const_t<T>>
using Value = std::conditional_t<std::is_same_v<U, int64_t> || std::is_same_v<U, int32_t>, U, Acc<U>>;

template <class T>
NERV_HD Value<T> value_of(const T& element) {
  if constexpr (std::is_same_v<T, BFloat16>) return bit_cast<float>(uint32_t{element.x} << 16);
  return static_cast<Value<T>>(element);
}

template <class A>
constexpr A kInfinity = std::numeric_limits<A>::infinity();

// NaN for the floating types, and 0 for the integers.
template <class T>
NERV_HD T not_a_number() {
  return static_cast<T>(std::numeric_limits<Value<T>>::quiet_NaN());
}

// The larger of two values, or NaN if either is.
template <class A>
NERV_HD A max_or_nan(A a, A b) {
#ifdef __CUDA_ARCH__
  if constexpr (kCompiled.has_mma && std::is_same_v<A, float>) return max_nan(a, b);
#endif
  return (a > b) | (a != a) ? a : b;
}

// Whether `a` displaces `b` as a maximum: NaN is the largest value, and a tie changes nothing.
template <class A>
NERV_HD bool beats(A a, A b) {
  return !(a <= b) & (b == b);
}

template <size_t kIndex, class T>
struct ListElement {
  T value;
};

template <class Indices, class... T>
struct ListOf;

template <size_t... kIndex, class... T>
struct ListOf<std::index_sequence<kIndex...>, T...> : ListElement<kIndex, T>... {
#ifdef __NVCC__
#pragma nv_exec_check_disable  // `f` may be for the host alone
#endif
  template <class F>
  NERV_HD decltype(auto) apply(const F& f) const {
    return f(ListElement<kIndex, T>::value...);
  }
  NERV_HD const auto& first() const { return head(*this); }

 private:
  template <class Head>
  static NERV_HD const Head& head(const ListElement<0, Head>& element) {
    return element.value;
  }
};

// A tuple that is trivially copyable, as a kernel's argument must be.
template <class... T>
using List = ListOf<std::index_sequence_for<T...>, T...>;

template <class... T>
NERV_HD List<T...> list(const T&... values) {
  return {{values}...};
}

// Elements of type T that a thread of a GPU moves in one access.
template <class T>
constexpr int kVectorWidth = 16 / sizeof(T);

// Whether rows follow each other with no gap, so that the matrix is one flat array.
template <class T>
NERV_HD bool is_dense(const View<T>& m) {
  return m.col_stride == 1 && (m.rows == 1 || m.row_stride == m.cols);
}

}  // namespace nerv
