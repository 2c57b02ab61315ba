// Loads a vector from any address. `load` only issues the loads and `vector` uses them, so several can be in flight.
#pragma once

#include "loops/vector.cuh"

namespace nerv {
namespace loops {

// 16-bit elements are loaded as aligned 32-bit words, which halves the loads, and are then funnel-shifted into place.
// Of a word at either end, only the half that belongs to the vector is read: the other may lie outside the tensor.
template <class T, int N>
class Unaligned {
 public:
  __device__ __forceinline__ void load(const T* from) {
    if (vector_.fits(from)) return vector_.load(from);
    if constexpr (sizeof(T) == 2) {
      const bool odd = reinterpret_cast<uintptr_t>(from) & 2;
      const uint32_t* const words = reinterpret_cast<const uint32_t*>(from - odd);
      const uint16_t* const halves = reinterpret_cast<const uint16_t*>(from);
      Pack<uint32_t, N / 2> low;
      low.at[0] = odd ? halves[0] : words[0];
      NERV_UNROLL
      for (int i = 1; i < N / 2; ++i) low.at[i] = words[i];
      vector_ = nerv::bit_cast<Vector<T, N>>(low);
      if (odd) last_ = halves[N - 1], shift_ = 16;
    } else {
      vector_.generate([&](int k) { return from[k]; });
    }
  }

  __device__ __forceinline__ void load_aligned(const T* from) { vector_.load(from); }

  template <class F>
  __device__ __forceinline__ void generate(const F& f) {
    vector_.generate(f);
  }

  __device__ __forceinline__ Vector<T, N> vector() const {
    if constexpr (sizeof(T) == 2) {
      auto words = nerv::bit_cast<Pack<uint32_t, N / 2>>(vector_);
      words.at[0] <<= shift_;
      NERV_UNROLL
      for (int i = 0; i < N / 2; ++i)
        words.at[i] = __funnelshift_r(words.at[i], i + 1 < N / 2 ? words.at[i + 1] : last_, shift_);
      return nerv::bit_cast<Vector<T, N>>(words);
    } else {
      return vector_;
    }
  }

 private:
  Vector<T, N> vector_;
  uint32_t last_ = 0, shift_ = 0;
};

}  // namespace loops
}  // namespace nerv
