// Inverted dropout with no stored mask: whether an element stays is a hash of (seed, step, salt, position). So the
// backward pass draws the same mask again, a graph replay sees the new step, and the CPU and GPU agree.
#pragma once

#include "common/operands.h"

namespace nerv {

template <class A>
class DropoutMask {
 public:
  // `state` is int64 (seed, step). Without it there is no dropout.
  DropoutMask(double rate, const Tensor& state, int64_t salt)
      : state_(every_col<int64_t>("state", state, {2, 1})),
        key_(salt),
        threshold_(static_cast<uint32_t>(rate * 0x1p31)),
        scale_(rate < 1 ? 1 / (1 - rate) : 0) {
    NERV_CHECK(0 <= rate && rate <= 1, "rate must be in [0, 1], got ", rate);
  }

  NERV_HD explicit operator bool() const { return bool(state_); }

  // Reads the state. Call it on the device, before `factor`.
  NERV_HD void prepare() { load(), make_key(); }

  // Its two halves. Work between them hides the loads.
  NERV_HD void load() {
    if (state_) seed_ = state_(0, 0), step_ = state_(1, 0);
  }
  NERV_HD void make_key() {
    constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
    key_ = mix(mix(mix(seed_ + kOdd) + step_ * kOdd) + key_ * kOdd);
  }

  // 32 random bits for each index.
  // Half of the key enters each round: with one round, two steps' masks would be permutations of each other.
  NERV_HD uint32_t draw(int64_t index) const {
    const uint32_t low = mix(static_cast<uint32_t>(index) ^ static_cast<uint32_t>(key_));
    return mix(low + static_cast<uint32_t>((key_ + index) >> 32));
  }

  // 0 or 1 / (1 - rate), for the element at this row-major position.
  NERV_HD A factor(int64_t index) const { return draw(index) >> 1 >= threshold_ ? scale_ : 0; }

 private:
  // The finalisers of SplitMix64 and of MurmurHash3.
  static NERV_HD uint64_t mix(uint64_t h) {
    h = (h ^ h >> 30) * 0xbf58476d1ce4e5b9;
    h = (h ^ h >> 27) * 0x94d049bb133111eb;
    return h ^ h >> 31;
  }

  static NERV_HD uint32_t mix(uint32_t h) {
    h = (h ^ h >> 16) * 0x85ebca6b;
    h = (h ^ h >> 13) * 0xc2b2ae35;
    return h ^ h >> 16;
  }

  View<const int64_t> state_;
  uint64_t seed_ = 0, step_ = 0;
  uint64_t key_;        // the salt, until `prepare` mixes the state in
  uint32_t threshold_;  // of 2^31
  A scale_;
};

}  // namespace nerv
