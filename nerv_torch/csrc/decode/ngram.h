// A back-off n-gram model of any order, as an automaton in two arrays that Python owns (decode/language_model.py).
//
// A state is a history of words, and state 0 is the empty one. A history has a state only if it can change a score:
// it has a back-off weight, or some n-gram extends it. A search can therefore merge paths as early as possible.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/tensor.h"

namespace nerv::decode {

constexpr int32_t kNone = -1;

// The rows of a contiguous int32 matrix, as structs of 32-bit fields.
template <class Row>
Row* rows_as(const Tensor& matrix) {
  NERV_CHECK(matrix.dim() == 2 && matrix.size(1) * sizeof(int32_t) == sizeof(Row) && matrix.is_contiguous(),
             "expected contiguous rows of ", sizeof(Row), " bytes, got ", matrix);
  return reinterpret_cast<Row*>(matrix.data<int32_t>());
}

// 32 well-mixed bits.
inline uint64_t hash_pair(uint32_t a, uint32_t b) {
  const uint64_t mixed = (uint64_t{a} << 32 | b) * 0x9e3779b97f4a7c15;
  return (mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15 >> 32;
}

struct Ngram {
  int32_t history;  // the state of all its words but the last; kNone in an empty slot
  int32_t word;
  float log_prob;  // NaN if the file lists it only as the start of longer n-grams
  int32_t state;   // the state of all its words, or kNone
};

struct History {
  float backoff;
  int32_t suffix;  // the longest shorter history that has a state
};

class NgramModel {
 public:
  // The first `vocabulary` rows of `ngrams` are the unigrams. The rest are a hash table with linear probing.
  NgramModel(const Tensor& ngrams, const Tensor& histories, int64_t vocabulary)
      : unigrams_(rows_as<Ngram>(ngrams)),
        table_(unigrams_ + vocabulary),
        slots_(ngrams.size(0) - vocabulary),
        histories_(rows_as<History>(histories)) {}

  struct Step {
    float log_prob;
    int32_t state;
  };

  // The probability of `word` in `state`, and the state after it.
  Step step(int32_t state, int32_t word) const {
    Step result{0, kNone};
    for (bool scored = false;; state = histories_[state].suffix) {
      if (const Ngram& ngram = slot(state, word); ngram.history != kNone) {
        if (result.state == kNone) result.state = ngram.state;
        if (!scored && !std::isnan(ngram.log_prob)) result.log_prob += ngram.log_prob, scored = true;
      }
      if (state == 0 || (scored && result.state != kNone)) break;
      if (!scored) result.log_prob += histories_[state].backoff;
    }
    if (result.state == kNone) result.state = 0;
    return result;
  }

  // Where the n-gram is, or else the empty slot where it belongs.
  Ngram& slot(int32_t history, int32_t word) const {
    if (history == 0) return unigrams_[word];
    for (uint64_t at = home(history, word);; at = at + 1 == slots_ ? 0 : at + 1) {
      Ngram& ngram = table_[at];
      if (ngram.history == kNone || (ngram.history == history && ngram.word == word)) return ngram;
    }
  }

  void prefetch(int32_t history, int32_t word) const { __builtin_prefetch(table_ + home(history, word)); }
  History& history(int32_t state) const { return histories_[state]; }
  int64_t slots() const { return slots_; }

 private:
  uint64_t home(int32_t history, int32_t word) const { return hash_pair(history, word) * slots_ >> 32; }

  Ngram* unigrams_;
  Ngram* table_;
  uint64_t slots_;
  History* histories_;
};

}  // namespace nerv::decode
