// Inverted dropout with no stored mask: whether an element stays is a hash of (seed, step, salt, position). So the
// backward pass is the same call on the gradient, a graph replay sees the new step, and the CPU and GPU agree.
#include "common/operands.h"
#include "loops/map.h"

namespace nerv {
namespace {

// The finalisers of SplitMix64 and of MurmurHash3.
NERV_HD uint64_t mix(uint64_t h) {
  h = (h ^ h >> 30) * 0xbf58476d1ce4e5b9;
  h = (h ^ h >> 27) * 0x94d049bb133111eb;
  return h ^ h >> 31;
}

NERV_HD uint32_t mix(uint32_t h) {
  h = (h ^ h >> 16) * 0x85ebca6b;
  h = (h ^ h >> 13) * 0xc2b2ae35;
  return h ^ h >> 16;
}

template <class A>
struct Dropout {
  View<const int64_t> state;
  uint64_t key;        // the salt, until `prepare` mixes the state in
  uint32_t threshold;  // of 2^31
  A scale;

  NERV_HD void prepare() {
    constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
    key = mix(mix(mix(state(0, 0) + kOdd) + state(1, 0) * kOdd) + key * kOdd);
  }

  // Half of the key enters each round: with one round, two steps' masks would be permutations of each other.
  NERV_HD A operator()(FlatIndex index, A x) const {
    const uint32_t low = mix(static_cast<uint32_t>(index.value) ^ static_cast<uint32_t>(key));
    const uint32_t draw = mix(low + static_cast<uint32_t>((key + index.value) >> 32));
    return x * (draw >> 1 >= threshold ? scale : 0);
  }
};

void dropout(const Tensor& x, double rate, const Tensor& state, int64_t salt, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  NERV_CHECK(0 <= rate && rate <= 1, "rate must be in [0, 1], got ", rate);
  check_same_or_apart(out, {&x});
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const Dropout<Acc<T>> f{every_col<int64_t>("state", state, {2, 1}), static_cast<uint64_t>(salt),
                            static_cast<uint32_t>(rate * 0x1p31), static_cast<Acc<T>>(rate < 1 ? 1 / (1 - rate) : 0)};
    map(f, matrix<T>("out", out, shape), x.view<const T>());
  });
}

}  // namespace

NERV_OP(dropout);

}  // namespace nerv
