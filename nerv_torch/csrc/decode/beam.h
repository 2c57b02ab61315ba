// The candidates of one frame of a beam search: merged by state, and pruned by score and by number as they come.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "decode/ngram.h"

namespace nerv::decode {

// `Candidate` has a float `score`. Those with the same `lm_state` and `place` have the same future, so one is kept.
template <class Candidate>
class Beam {
 public:
  // It keeps the `size` best, but none that is more than `threshold` behind the best of all.
  Beam(int size, float threshold) : size_(size), threshold_(threshold), capacity_(3 * size + 16) {
    size_t slots = 64;
    while (slots < 4 * capacity_) slots *= 2;
    slots_.resize(slots);
    candidates_.reserve(capacity_);
  }

  void clear() {
    candidates_.clear();
    best_ = cutoff_ = -INFINITY;
    ++stamp_;
  }

  // A candidate with a lower score cannot be among those kept.
  float cutoff() const { return cutoff_; }
  float best() const { return best_; }

  void add(const Candidate& candidate) {
    if (candidate.score < cutoff_) return;
    if (candidate.score > best_) {
      best_ = candidate.score;
      cutoff_ = std::max(cutoff_, best_ - threshold_);
    }
    if (Slot& slot = find(candidate); slot.stamp == stamp_) {
      if (candidate.score > candidates_[slot.index].score) candidates_[slot.index] = candidate;
    } else {
      slot = {stamp_, static_cast<uint32_t>(candidates_.size())};
      candidates_.push_back(candidate);
      if (candidates_.size() == capacity_) make_room();
    }
  }

  // Raises the cutoff as far as the candidates so far allow.
  void tighten() {
    scores_.clear();
    for (const Candidate& candidate : candidates_) {
      if (candidate.score >= cutoff_) scores_.push_back(candidate.score);
    }
    if (scores_.size() < size_) return;
    std::nth_element(scores_.begin(), scores_.begin() + (size_ - 1), scores_.end(), std::greater<>());
    cutoff_ = scores_[size_ - 1];
  }

  // Those that are kept, in the order in which they came. Of those tied for the last place, the first stay.
  const std::vector<Candidate>& prune() {
    tighten();
    size_t kept = 0, ties = size_;
    for (const float score : scores_) ties -= score > cutoff_;
    for (const Candidate& candidate : candidates_) {
      if (candidate.score > cutoff_ || (candidate.score == cutoff_ && ties > 0 && ties--)) {
        candidates_[kept++] = candidate;
      }
    }
    candidates_.resize(kept);
    return candidates_;
  }

 private:
  struct Slot {
    uint32_t stamp, index;  // it is empty unless it has the current stamp
  };

  Slot& find(const Candidate& candidate) {
    for (size_t at = hash_pair(candidate.lm_state, candidate.place);; ++at) {
      Slot& slot = slots_[at & (slots_.size() - 1)];
      if (slot.stamp != stamp_) return slot;
      const Candidate& held = candidates_[slot.index];
      if (held.lm_state == candidate.lm_state && held.place == candidate.place) return slot;
    }
  }

  void make_room() {
    prune();
    ++stamp_;
    for (uint32_t index = 0; index < candidates_.size(); ++index) find(candidates_[index]) = {stamp_, index};
  }

  size_t size_;
  float threshold_, best_ = -INFINITY, cutoff_ = -INFINITY;
  size_t capacity_;
  uint32_t stamp_ = 1;
  std::vector<Candidate> candidates_;
  std::vector<Slot> slots_;
  std::vector<float> scores_;
};

}  // namespace nerv::decode
