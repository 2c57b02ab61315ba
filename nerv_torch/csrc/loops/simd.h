// Loops over short arrays that g++ vectorises in full, with no scalar remainder.
#pragma once

#include "loops/values.h"

namespace nerv {

#if defined(__AVX512F__)
constexpr int kSimdBytes = 64;
#elif defined(__AVX2__)
constexpr int kSimdBytes = 32;
#else
constexpr int kSimdBytes = 16;
#endif

// The elements in one step of a loop over arrays of these types: as many of the smallest type as fill a register.
template <class... T>
constexpr int kSimdStep = kSimdBytes / std::min({sizeof(float), sizeof(T)...});

template <class T, class V>
NERV_HD void assign(T& element, V value) {
  element = static_cast<T>(value);
}

// Rounds to nearest even, with no branch.
NERV_HD void assign(BFloat16& element, float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  element.x = (value == value ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000) >> 16;
}

// `lane < count`, for both up to 32, as a load that g++ turns into a mask. It would split the loop at the plain test.
NERV_HD bool among_first(int count, int lane) {
  static constexpr int kOnesThenZeros[64] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
                                             1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  return (kOnesThenZeros + 32 - count)[lane] != 0;
}

// Calls `body(i)` for i in [0, count). The last few are one masked step, for which g++ needs a 64-bit `i`.
template <int kStep, class Body>
NERV_HD void simd_for(int count, const Body& body) {
  int first = 0;
  for (; first + kStep <= count; first += kStep) {
#pragma omp simd
    for (int lane = 0; lane < kStep; ++lane) body(first + lane);
  }
  const int rest = count - first;
  if (rest == 0) return;
#pragma omp simd
  for (int lane = 0; lane < kStep; ++lane) {
    if (among_first(rest, lane)) body(int64_t{first} + lane);
  }
}

// Like simd_for, but calls `body(first, lane)` for element `first + lane`. A masked first step takes `head` elements.
template <int kStep, class Body>
NERV_HD void simd_steps(int head, int count, const Body& body) {
  for (int64_t first = 0;;) {
    const int few = std::min<int>(head, count - first);
    if (few > 0) {
#pragma omp simd
      for (int lane = 0; lane < kStep; ++lane) {
        if (among_first(few, lane)) body(first, lane);
      }
    }
    if ((first += few) == count) return;
    for (; first + kStep <= count; first += kStep) {
#pragma omp simd
      for (int lane = 0; lane < kStep; ++lane) body(first, lane);
    }
    head = kStep;
  }
}

template <class V>
NERV_HD void repeat(V value, int count, V* to) {
  using Bits = std::conditional_t<sizeof(V) == 2, uint16_t, V>;
  simd_for<kSimdStep<V>>(
      count, [bits = nerv::bit_cast<Bits>(value), out = reinterpret_cast<Bits*>(to)](auto i) { out[i] = bits; });
}

template <class R, int kBytes>
struct Simd {
  typedef R Register __attribute__((vector_size(kBytes)));
  typedef Register InMemory __attribute__((may_alias, aligned(sizeof(R))));  // memcpy would go by halves under AVX2

  // Merges the registers that lie one after another in `values`.
  template <class Values, class Merge>
  static NERV_HD Register merge_all(const Values& values, const Merge& merge) {
    const InMemory* const registers = reinterpret_cast<const InMemory*>(&values);
    if constexpr (sizeof values == kBytes) {
      return registers[0];
    } else {
      static_assert(sizeof values == 2 * kBytes);
      return merge(Register(registers[0]), Register(registers[1]));
    }
  }

  template <class Merge>
  static NERV_HD R merge_lanes(Register all, const Merge& merge) {
    if constexpr (kBytes == 2 * sizeof(R)) {
      return merge(all[0], all[1]);
    } else {
      using Half = Simd<R, kBytes / 2>;
      return Half::merge_lanes(Half::merge_all(all, merge), merge);
    }
  }
};

// Reduces `term(i)` for i in [0, count). `merge` takes two values of type R, or two registers of them.
template <int kStep, class R, class Term, class Merge>
NERV_HD R simd_reduce(int count, R identity, const Term& term, const Merge& merge) {
  using Wide = Simd<R, kSimdBytes>;
  const auto step = [&](const auto& f) {
    R lanes[kStep];
#pragma omp simd
    for (int lane = 0; lane < kStep; ++lane) lanes[lane] = f(lane);
    return Wide::merge_all(lanes, merge);
  };
  const int whole = count & -kStep;
  const int rest = count % kStep;
  auto total = step([&](int lane) { return lane < rest ? term(int64_t{whole} + lane) : identity; });
  int i = 0;
  // Each step merges scalars first: g++ would turn a loop that only copies into memcpy, and stall on its halves.
  for (; i + 2 * kStep <= whole; i += 2 * kStep) {
    total = merge(total, step([&](int lane) { return merge(term(i + lane), term(i + kStep + lane)); }));
  }
  if (i < whole) total = merge(total, step([&](int lane) { return merge(term(i + lane), identity); }));
  return Wide::merge_lanes(total, merge);
}

}  // namespace nerv
