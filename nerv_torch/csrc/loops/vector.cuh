// What the GPU loops have in common: vectors in registers, their place in a matrix, and launches.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>

#include "common/device.h"
#include "common/divisor.h"
#include "common/tensor.h"
#include "loops/values.h"

namespace nerv {
namespace loops {

constexpr int kWarp = 32, kBlock = 256;

// N elements in registers. Those of 16 bits stay paired in words until they are used: unpacking them at once would
// make the thread wait for one load before it has issued the next.
template <class T, int N>
class Vector {
  static constexpr bool kPaired = sizeof(T) == 2;
  using Words = std::conditional_t<kPaired, Pack<uint32_t, N / 2>, Pack<T, N>>;

 public:
  static NERV_HD bool fits(const T* address) { return reinterpret_cast<uintptr_t>(address) % alignof(Words) == 0; }

  __device__ __forceinline__ void load(const T* from) { words_ = *reinterpret_cast<const Words*>(from); }
  __device__ __forceinline__ void store(T* to) const { *reinterpret_cast<Words*>(to) = words_; }

  __device__ __forceinline__ T element(int k) const {
    if constexpr (kPaired) {
      return T(static_cast<uint16_t>(words_.at[k / 2] >> k % 2 * 16), T::from_bits());
    } else {
      return words_.at[k];
    }
  }

  __device__ __forceinline__ Value<T> operator[](int k) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(k % 2 ? words_.at[k / 2] & 0xffff0000 : words_.at[k / 2] << 16);
    } else {
      return static_cast<Value<T>>(element(k));
    }
  }

  // Sets element k to `f(k)`, which is a T or is rounded to one, for each k in rising order.
  template <class F>
  __device__ __forceinline__ void generate(F&& f) {
    NERV_UNROLL
    for (int k = 0; k < N; k += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        const auto low = f(k);
        words_.at[k / 2] = pair(low, f(k + 1));
      } else {
        words_.at[k] = static_cast<T>(f(k));
      }
    }
  }

 private:
  template <class V>
  static __device__ __forceinline__ uint32_t pair(V low, V high) {
    if constexpr (std::is_same_v<V, T>) {
      return __byte_perm(low.x, high.x, 0x5410);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    } else {
      return bit_cast<uint32_t>(__floats2half2_rn(low, high));
    }
  }

  Words words_;
};

template <class T, int N>
using VectorOf = Vector<std::remove_const_t<T>, N>;

// Whether every row starts where a vector of N elements can.
template <int N, class T>
bool has_aligned_rows(const View<T>& m) {
  return m.col_stride == 1 && VectorOf<T, N>::fits(m.data) && (m.rows == 1 || VectorOf<T, N>::fits(m.row(1)));
}

// A vector's `count` elements, from (row, col) in row-major order.
struct Spot {
  int64_t row, col;
  int count;
};

// Cuts a matrix into numbered vectors. A dense one is cut as one flat array, in which a vector may span rows, so that
// an odd width spoils no alignment. In any other, each row starts a new vector.
template <int N>
struct Sweep {
  bool flat;
  int64_t cols, elements, vectors;
  Divisor per_row;

  template <class T>
  explicit Sweep(const View<T>& m)
      : flat(is_dense(m)),
        cols(m.cols),
        elements(m.rows * m.cols),
        vectors(flat ? ceil_div(elements, N) : m.rows * ceil_div(cols, N)),
        per_row(flat ? cols : ceil_div(cols, N)) {}

  // Past the last vector, the count is 0 or less.
  NERV_HD Spot operator[](int64_t vector) const {
    const auto at = per_row.divide(flat ? vector * N : vector);
    const int64_t col = flat ? at.remainder : at.remainder * N;
    const int64_t left = flat ? elements - vector * N : vector < vectors ? cols - col : 0;
    return {at.quotient, col, static_cast<int>(left < N ? left : N)};
  }
};

// Walks through the elements of a Spot, whatever the strides.
template <class T>
class Walk {
 public:
  __device__ __forceinline__ Walk(const View<T>& m, Spot spot) : m_(m), at_(&m(spot.row, spot.col)) {
    left_in_row_ = static_cast<int>(std::min<int64_t>(m.cols - spot.col, INT32_MAX));
  }

  // Whether the spot is one aligned vector.
  template <int N>
  __device__ __forceinline__ bool is_vector(Spot spot) const {
    return spot.count == N && m_.col_stride == 1 && (left_in_row_ >= N || m_.row_stride == m_.cols) &&
           VectorOf<T, N>::fits(at_);
  }

  __device__ __forceinline__ T* next() {
    T* const current = at_;
    at_ += m_.col_stride;
    if (--left_in_row_ == 0) at_ += m_.row_stride - m_.cols * m_.col_stride, left_in_row_ = static_cast<int>(m_.cols);
    return current;
  }

 private:
  const View<T>& m_;
  T* at_;
  int left_in_row_;
};

// An absent matrix reads as zeros.
template <int N, class T>
__device__ __forceinline__ VectorOf<T, N> load(const View<T>& m, Spot spot) {
  VectorOf<T, N> vector{};
  if (!m) return vector;
  Walk<T> walk(m, spot);
  if (walk.template is_vector<N>(spot)) {
    vector.load(walk.next());
  } else {
    vector.generate([&](int k) {
      const T* element = walk.next();
      return k < spot.count ? *element : std::remove_const_t<T>{};
    });
  }
  return vector;
}

template <int N, class T>
__device__ __forceinline__ void store(const View<T>& m, Spot spot, const Vector<T, N>& vector) {
  Walk<T> walk(m, spot);
  if (walk.template is_vector<N>(spot)) return vector.store(walk.next());
  NERV_UNROLL
  for (int k = 0; k < N; ++k) {
    T* element = walk.next();
    if (k < spot.count) *element = vector.element(k);
  }
}

// The value that lane `own ^ step` holds.
template <class S>
__device__ __forceinline__ S exchange(const S& value, int step) {
  static_assert(sizeof(S) % 4 == 0);
  auto words = bit_cast<std::array<uint32_t, sizeof(S) / 4>>(value);
  NERV_UNROLL
  for (size_t i = 0; i < sizeof(S) / 4; ++i) words[i] = __shfl_xor_sync(0xffffffff, words[i], step);
  return bit_cast<S>(words);
}

inline int next_power_of_two(int64_t n) {
  int power = 1;
  while (power < n) power *= 2;
  return power;
}

// Room for `count` values on the current GPU, from torch's allocator.
template <class S>
class Workspace {
 public:
  explicit Workspace(int64_t count) {
    if (count == 0) return;
    const int64_t bytes = count * sizeof(S), stride = 1;
    AtenTensorHandle made = nullptr;
    aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(), aoti_torch_device_type_cuda(),
                             current_gpu().index, &made);
    NERV_CHECK(made, "out of memory for a workspace of ", bytes, " bytes");
    tensor_ = Tensor(made);
  }

  S* data() const { return static_cast<S*>(tensor_.address()); }

 private:
  Tensor tensor_;
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, dim3 threads, size_t shared_bytes,
            const Arguments&... args) {
  NERV_CHECK(blocks <= INT32_MAX, "the input needs ", blocks, " blocks, more than a grid can have");
  if (blocks > 0) kernel<<<static_cast<unsigned>(blocks), threads, shared_bytes, current_stream()>>>(args...);
}

}  // namespace loops
}  // namespace nerv
