// Viterbi beam search over CTC scores, through a lexicon's prefix tree and an n-gram model. CPU only.
//
// One call takes some frames of one utterance. All that it must remember is in tensors that Python owns
// (decode/ctc_search.py), so the next call can go on from there, and threads share nothing that is written.
#ifndef __CUDACC__

#include <algorithm>
#include <tuple>
#include <vector>

#include "common/op.h"
#include "decode/beam.h"
#include "decode/ngram.h"

namespace nerv::decode {
namespace {

// Node 0 is the root. A node's children and spellings end where those of the next node begin.
struct Node {
  int32_t token;
  float look_ahead;  // the best weighted unigram score of the words below; a path carries it until its word is known
  int32_t first_child, first_spelling;
};

// One way to spell a word. It ends in the separator, if the model has one.
struct Spelling {
  int32_t lm_word;
  float bonus;  // what the word adds to the score besides its n-gram
};

struct Word {
  int32_t previous;    // its row in the traceback, or kNone
  int32_t spelling;    // kNone while it is not known
  int32_t start, end;  // the frames of its tokens, without the separator
  float evidence;      // the sum over those tokens of each one's highest log-probability
};

struct Path {
  float score;  // relative to the best path
  int32_t lm_state, node;
  int32_t token;  // of the last frame
  float peak;     // that token's part of `word.evidence`
  Word word;      // the one being spelled; it goes into the traceback once its last token has ended
};

struct Candidate {
  float score;
  int32_t lm_state;
  uint32_t place;  // stands for `node` and `token`
  int32_t node, token, parent;
  int32_t spelling;  // of the word that this token completes, or kNone
};

// What a call is told, and what it reports.
struct Progress {
  double frames, paths, words;  // the frames so far, and the rows in use of the two arrays
  double settled;               // how many of the first words all paths share
  double score;                 // of the best path
};

struct Options {
  int32_t blank, separator, sentence_start, sentence_end;  // all but the first may be kNone
  float lm_weight;
};

class Search {
 public:
  Search(const Node* nodes, const Spelling* spellings, const NgramModel& lm, const Options& options,
         Beam<Candidate> beam, int tokens, Word* traceback, int32_t words)
      : nodes_(nodes),
        spellings_(spellings),
        lm_(lm),
        options_(options),
        beam_(std::move(beam)),
        scores_(tokens),
        traceback_(traceback),
        words_(words) {}

  std::vector<Path> paths;

  void start() {
    const int32_t state = options_.sentence_start == kNone ? 0 : lm_.step(0, options_.sentence_start).state;
    paths = {{0, state, 0, options_.blank, 0, {kNone, kNone, 0, 0, 0}}};
  }

  // Takes one frame, and returns what the best score has gained.
  float advance(const float* log_probs, int32_t frame) {
    read(log_probs, frame);
    beam_.clear();
    // Paths that stay in place come first. They are cheap, and give a cutoff that most of the others fail.
    for (size_t i = 0; i < paths.size(); ++i) stay(i);
    beam_.tighten();
    rank_first_tokens();
    for (size_t i = 0; i < paths.size(); ++i) extend(i);
    next_.clear();
    for (const Candidate& candidate : beam_.prune()) next_.push_back(follow(candidate, frame));
    paths.swap(next_);
    return beam_.best();
  }

  // Keeps only the best path that ends a sentence, and returns what its score has gained. The last word needs no
  // separator. If every path is inside a word, as when the audio is cut off, the best one loses that word.
  float finish() {
    Path best = best_path();
    bool found = false;
    const auto consider = [&](Path path) {
      if (options_.sentence_end != kNone) {
        path.score += options_.lm_weight * lm_.step(path.lm_state, options_.sentence_end).log_prob;
      }
      if (!found || path.score > best.score) best = path, found = true;
    };
    for (const Path& path : paths) {
      if (path.node == 0) consider(path);
      for (int32_t child = nodes_[path.node].first_child; child < nodes_[path.node + 1].first_child; ++child) {
        if (nodes_[child].token != options_.separator) continue;
        const float score = path.score - nodes_[path.node].look_ahead;
        each_word(child, path.lm_state, score, -INFINITY, [&](float total, int32_t lm_state, int32_t spelling) {
          Path ended = path;
          ended.score = total, ended.lm_state = lm_state, ended.word.spelling = spelling;
          consider(ended);
        });
      }
    }
    if (!found) {
      best.score -= nodes_[best.node].look_ahead;
      consider(best);
    }
    record(best.word);
    paths = {best};
    return best.score;
  }

  // Keeps the words that some path has, in their order. Those that all paths share are then the first rows, and no
  // link leads to them: the caller takes them away. Returns their number and that of all rows.
  std::pair<int32_t, int32_t> compact() {
    std::vector<int32_t> users(words_ + 1), moved(words_ + 1, kNone);  // by row + 1, so that kNone has a place
    for (const Path& path : paths) ++users[path.word.previous + 1];
    for (int32_t row = words_ - 1; row >= 0; --row) users[traceback_[row].previous + 1] += users[row + 1];
    int32_t settled = 0, kept = 0;
    for (int32_t row = 0; row < words_; ++row) {
      if (users[row + 1] == 0) continue;
      if (users[row + 1] == static_cast<int32_t>(paths.size())) {
        ++settled;
      } else {
        moved[row + 1] = kept - settled;
      }
      traceback_[kept] = traceback_[row];
      traceback_[kept].previous = moved[traceback_[kept].previous + 1];
      ++kept;
    }
    for (Path& path : paths) path.word.previous = moved[path.word.previous + 1];
    return {settled, kept};
  }

 private:
  // A floor on log-probabilities keeps every score finite, so some path always survives.
  static constexpr float kFloor = -1e4;
  // Only a frame's best tokens may extend a path. Thousands of subwords are words, and each would cost an n-gram
  // lookup.
  static constexpr size_t kBestTokens = 50;

  void read(const float* log_probs, int32_t frame) {
    int invalid = 0;
    for (size_t token = 0; token < scores_.size(); ++token) {
      invalid |= !(log_probs[token] < INFINITY);
      scores_[token] = std::max(log_probs[token], kFloor);
    }
    NERV_CHECK(!invalid, "frame ", frame, " has a score that is NaN or infinite");
    if (scores_.size() <= kBestTokens) return;
    float best[kBestTokens];
    std::partial_sort_copy(scores_.begin(), scores_.end(), best, best + kBestTokens, std::greater<>());
    least_score_ = best[kBestTokens - 1];
  }

  const Path& best_path() const {
    return *std::max_element(paths.begin(), paths.end(), [](auto& a, auto& b) { return a.score < b.score; });
  }

  void propose(float score, int32_t lm_state, int32_t node, int32_t token, int32_t parent, int32_t spelling = kNone) {
    if (score < beam_.cutoff()) return;
    const uint32_t place = node == 0 ? token : scores_.size() + 2u * node + (token == options_.blank);
    beam_.add({score, lm_state, place, node, token, parent, spelling});
  }

  // A blank, the same token again, or a spare separator between words.
  void stay(int32_t parent) {
    const Path& path = paths[parent];
    const auto with = [&](int32_t token) {
      propose(path.score + scores_[token], path.lm_state, path.node, token, parent);
    };
    with(options_.blank);
    if (path.token != options_.blank) {
      with(path.token);
    } else if (path.node == 0 && options_.separator != kNone) {
      with(options_.separator);
    }
  }

  // The root may have thousands of children, and many paths are there. So they are sorted once for the frame.
  void rank_first_tokens() {
    first_tokens_.clear();
    for (int32_t child = nodes_[0].first_child; child < nodes_[1].first_child; ++child) {
      if (scores_[nodes_[child].token] < least_score_) continue;
      const float gain = upper_bound(child);
      if (gain >= beam_.cutoff()) first_tokens_.emplace_back(-gain, child);
    }
    std::sort(first_tokens_.begin(), first_tokens_.end());
  }

  // The most that a path at the root can gain by entering `child`. No n-gram's log-probability is above 0.
  float upper_bound(int32_t child) const {
    const Node& node = nodes_[child];
    float most = node.look_ahead;
    for (int32_t s = node.first_spelling; s < (&node + 1)->first_spelling; ++s) {
      most = std::max(most, spellings_[s].bonus);
    }
    return scores_[node.token] + most;
  }

  void extend(int32_t parent) {
    const Path& path = paths[parent];
    if (path.node != 0) {
      const Node* const node = nodes_ + path.node;
      const float score = path.score - node->look_ahead;
      for (int32_t child = node[0].first_child; child < node[1].first_child; ++child) {
        if (scores_[nodes_[child].token] >= least_score_) enter(parent, score, child);
      }
      return;
    }
    for (const auto& [loss, child] : first_tokens_) {
      if (path.score - loss < beam_.cutoff()) break;
      enter(parent, path.score, child);
    }
  }

  // `score` is the parent's, without its look-ahead.
  void enter(int32_t parent, float score, int32_t child) {
    const Path& path = paths[parent];
    const Node* const node = nodes_ + child;
    if (node->token == path.token) return;  // CTC needs a blank between equal tokens
    score += scores_[node->token];
    if (node[0].first_child < node[1].first_child) {
      propose(score + node->look_ahead, path.lm_state, child, node->token, parent);
    }
    each_word(child, path.lm_state, score, beam_.cutoff(), [&](float total, int32_t lm_state, int32_t spelling) {
      propose(total, lm_state, 0, node->token, parent, spelling);
    });
  }

  // Calls `visit(score, lm_state, spelling)` for the words that end at `node`, unless they cannot reach `cutoff`.
  template <class Visit>
  void each_word(int32_t node, int32_t lm_state, float score, float cutoff, const Visit& visit) const {
    for (int32_t s = nodes_[node].first_spelling; s < nodes_[node + 1].first_spelling; ++s) {
      const float before_lm = score + spellings_[s].bonus;
      if (before_lm < cutoff) continue;
      const NgramModel::Step step = lm_.step(lm_state, spellings_[s].lm_word);
      visit(before_lm + options_.lm_weight * step.log_prob, step.state, s);
    }
  }

  // The path of a candidate that has survived.
  Path follow(const Candidate& candidate, int32_t frame) {
    const Path& parent = paths[candidate.parent];
    const bool repeats = candidate.token == parent.token;
    Path path{
        candidate.score - beam_.best(), candidate.lm_state, candidate.node, candidate.token, parent.peak, parent.word};
    Word& word = path.word;
    if (!repeats) record(word);
    if (candidate.token != options_.blank && candidate.token != options_.separator) {
      if (!repeats && parent.node == 0) word.start = frame, word.evidence = 0;
      const float score = scores_[candidate.token], peak = repeats ? std::max(path.peak, score) : score;
      word.evidence += repeats ? peak - path.peak : peak;
      word.end = frame + 1;
      path.peak = peak;
    }
    if (candidate.spelling != kNone) word.spelling = candidate.spelling;
    return path;
  }

  // Moves a word that is complete into the traceback.
  void record(Word& word) {
    if (word.spelling == kNone) return;
    traceback_[words_] = word;
    word.previous = words_++;
    word.spelling = kNone;
  }

  const Node* nodes_;
  const Spelling* spellings_;
  NgramModel lm_;
  Options options_;
  Beam<Candidate> beam_;
  std::vector<float> scores_;   // of this frame
  float least_score_ = kFloor;  // of its best tokens
  std::vector<std::pair<float, int32_t>> first_tokens_;
  std::vector<Path> next_;
  Word* traceback_;
  int32_t words_;
};

}  // namespace

// `paths` has a row for each place in the beam. `traceback` needs room for that many more rows for each frame, and one.
// `ids` are those of `Options`.
void ctc_search(const Tensor& log_probs, const Tensor& nodes, const Tensor& spellings, const Tensor& ngrams,
                const Tensor& histories, int64_t vocabulary, const std::vector<int64_t>& ids, double lm_weight,
                double threshold, bool is_last, const Tensor& paths, const Tensor& traceback, const Tensor& progress) {
  NERV_CHECK(log_probs.dim() == 2 && log_probs.is_contiguous(), "expected contiguous [T, V] scores, got ", log_probs);
  NERV_CHECK(ids.size() == 4 && progress.has_shape({sizeof(Progress) / sizeof(double)}), "expected 4 ids and 5 counts");
  Progress& done = *reinterpret_cast<Progress*>(progress.data<double>());
  const int64_t frames = log_probs.size(0), tokens = log_probs.size(1), beam = paths.size(0);
  NERV_CHECK(traceback.size(0) > done.words + frames * beam, "the traceback is too small: ", traceback);
  NERV_CHECK(done.frames + frames < INT32_MAX, "an utterance may have at most ", INT32_MAX, " frames");

  const auto id = [&](int i) { return static_cast<int32_t>(ids[i]); };
  Search search(rows_as<const Node>(nodes), rows_as<const Spelling>(spellings), {ngrams, histories, vocabulary},
                {id(0), id(1), id(2), id(3), static_cast<float>(lm_weight)}, Beam<Candidate>(beam, threshold), tokens,
                rows_as<Word>(traceback), done.words);
  Path* const saved = rows_as<Path>(paths);
  search.paths.assign(saved, saved + static_cast<int64_t>(done.paths));
  if (search.paths.empty()) search.start();

  const float* const scores = log_probs.data<const float>();
  for (int64_t t = 0; t < frames; ++t) done.score += search.advance(scores + t * tokens, done.frames + t);
  done.frames += frames;
  if (is_last) done.score += search.finish();
  std::tie(done.settled, done.words) = search.compact();
  done.paths = std::copy(search.paths.begin(), search.paths.end(), saved) - saved;
}

NERV_OP(ctc_search);

}  // namespace nerv::decode

#endif
