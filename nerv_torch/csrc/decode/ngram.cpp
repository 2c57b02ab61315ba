// Builds the tables of ngram.h, and scores words with them. CPU only.
#ifndef __CUDACC__

#include "decode/ngram.h"

#include <algorithm>
#include <vector>

#include "common/op.h"

namespace nerv::decode {
namespace {

class Builder {
 public:
  Builder(const NgramModel& model, int64_t max_states) : model_(model), max_states_(max_states) {
    model_.history(0) = {0, 0};
  }

  // Adds the n-grams of one order: `words` is [count, order], and `scores` [count, 2] has probabilities and back-off
  // weights. Returns false if a table is full.
  bool add(const Tensor& words, const Tensor& scores, bool is_highest) {
    const int64_t count = words.size(0), order = words.size(1);
    const View<const int32_t> ids = words.view<const int32_t>();
    const View<const float> values = scores.view<const float>();
    // Nearly every access misses the cache, so a group of n-grams goes down the orders together, with prefetches.
    for (int64_t first = 0; first < count; first += kGroup) {
      const int64_t size = std::min(kGroup, count - first);
      if (!has_room(size * order)) return false;
      int32_t states[kGroup] = {};
      for (int64_t k = 0; k < order; ++k) {
        for (int64_t i = 0; k > 0 && i < size; ++i) model_.prefetch(states[i], ids(first + i, k));
        for (int64_t i = 0; i < size; ++i) {
          Ngram& ngram = find_or_add(states[i], ids(first + i, k));
          if (k + 1 < order) {
            states[i] = state_of(ngram);
            continue;
          }
          ngram.log_prob = values(first + i, 0);
          const float backoff = values(first + i, 1);
          if (backoff != 0 && !is_highest) model_.history(state_of(ngram)).backoff = backoff;
        }
      }
    }
    return true;
  }

  // Finds each state's suffix, shorter histories first. Returns the number of states.
  int64_t link(int64_t order) {
    for (int length = 2; length < order; ++length) {
      for (size_t state = 1; state < origins_.size(); ++state) {
        if (const Origin& origin = origins_[state]; origin.length == length) {
          model_.history(state).suffix = model_.step(model_.history(origin.history).suffix, origin.word).state;
        }
      }
    }
    return origins_.size();
  }

 private:
  static constexpr int64_t kGroup = 32;

  struct Origin {
    int32_t history, word, length;
  };

  bool has_room(int64_t more) const {
    return hashed_ + more < model_.slots() * 0.8 && static_cast<int64_t>(origins_.size()) + more <= max_states_;
  }

  Ngram& find_or_add(int32_t history, int32_t word) {
    Ngram& ngram = model_.slot(history, word);
    if (ngram.history == kNone) {
      ngram = {history, word, NAN, kNone};
      hashed_ += history != 0;
    }
    return ngram;
  }

  int32_t state_of(Ngram& ngram) {
    if (ngram.state == kNone) {
      ngram.state = origins_.size();
      origins_.push_back({ngram.history, ngram.word, origins_[ngram.history].length + 1});
      model_.history(ngram.state) = {0, 0};
    }
    return ngram.state;
  }

  NgramModel model_;
  int64_t max_states_, hashed_ = 0;
  std::vector<Origin> origins_{{0, 0, 0}};  // by state
};

}  // namespace

// `ngrams` comes filled with kNone. `states` gets the number of rows of `histories` that are used, or 0 if the tables
// are too small.
void ngram_build(const TensorList& words, const TensorList& scores, int64_t vocabulary, const Tensor& ngrams,
                 const Tensor& histories, const Tensor& states) {
  Builder builder(NgramModel(ngrams, histories, vocabulary), histories.size(0));
  bool fits = true;
  for (size_t k = 0; fits && k < words.size(); ++k) fits = builder.add(words[k], scores[k], k + 1 == words.size());
  *states.data<int64_t>() = fits ? builder.link(words.size()) : 0;
}

// Each word's probability after those before it, from the empty history.
void ngram_score(const Tensor& ngrams, const Tensor& histories, int64_t vocabulary, const std::vector<int64_t>& words,
                 const Tensor& out) {
  const NgramModel model(ngrams, histories, vocabulary);
  NERV_CHECK(out.has_shape({static_cast<int64_t>(words.size())}), "expected one score for each word, got ", out);
  NgramModel::Step step{0, 0};
  for (size_t i = 0; i < words.size(); ++i) {
    NERV_CHECK(0 <= words[i] && words[i] < vocabulary, "word ", words[i], " is outside [0, ", vocabulary, ")");
    step = model.step(step.state, words[i]);
    out.view<float>()(0, i) = step.log_prob;
  }
}

NERV_OP(ngram_build);
NERV_OP(ngram_score);

}  // namespace nerv::decode

#endif
