// One step of beam search over a step function, for a batch of sources (decode/generation.py).
//
// A source has `beam` live paths and then its results, each group best first. A score of -inf marks an unused place.
// The first launch finds each live path's best tokens, and the second chooses among those for each source.
#include "common/operands.h"
#include "loops/tiles.h"

#ifdef __CUDACC__
#include "loops/block_reduce.cuh"
#endif

namespace nerv::decode {
namespace {

constexpr int kNone = -1;
constexpr double kUnused = -kInfinity<double>;

// A phase of a tile. Fills `best[0, wanted)` with the items of the highest scores, in order, and with kNone if too few
// are above -inf. NaN is the highest score, so that it reaches the results, and a tie goes to the first item.
template <class Score>
NERV_HD void select_best(int items, const Score& score, int wanted, int* best) {
  using A = decltype(score(0));
  const auto key = [&](int item) {
    const A value = score(item);
    return value != value ? kInfinity<A> : value;
  };
#ifdef __CUDA_ARCH__
  // Each thread offers the best of its items, and looks for the next once that one is taken.
  A offer = kInfinity<A>;
  int offered = kNone, taken = kNone;
  loops::ThreadGroup block;
  for (int rank = 0; rank < wanted; ++rank) {
    if (offered == taken) {
      const A limit = offer;
      offer = -kInfinity<A>, offered = INT32_MAX;
#pragma unroll 8
      for (int item = threadIdx.x; item < items; item += loops::kBlock) {
        const A value = key(item);
        if ((value > offer) & ((value < limit) | ((value == limit) & (item > taken)))) offer = value, offered = item;
      }
    }
    const A top = block.reduce(offer, -kInfinity<A>, loops::MaxOp{});
    taken = block.reduce(offer == top ? offered : INT32_MAX, INT32_MAX, loops::MinOp{});
    if (threadIdx.x == 0) best[rank] = taken == INT32_MAX ? kNone : taken;
  }
  __syncthreads();
#else
  std::fill_n(best, wanted, kNone);
  A bar = -kInfinity<A>;
  for (int item = 0, found = 0; item < items; ++item) {
    if (score(item) <= bar || key(item) == bar) continue;
    int rank = found < wanted ? found++ : wanted - 1;
    for (; rank > 0 && key(best[rank - 1]) < key(item); --rank) best[rank] = best[rank - 1];
    best[rank] = item;
    if (found == wanted) bar = key(best[wanted - 1]);
  }
#endif
}

// A path after the step: the place that it comes from, and the token that it adds, if any.
struct Choice {
  double score = kUnused;
  int from = kNone, token = kNone;
};

template <class T>
struct Step {
  View<const T> log_probs;  // [sources * beam, tokens]
  int beam, places, max_length, eos, tokens_each;
  double length_penalty;
  double* scores;          // [sources, places]
  int64_t* paths;          // [sources, places, max_length], with -1 after each path
  int64_t* lengths;        // [sources], of the live paths
  int64_t *ids, *parents;  // [sources * beam]

  // Workspaces
  int* best_tokens;  // [sources * beam, tokens_each]
  int* ranking;      // [sources, places]
  Choice* choices;   // [sources, places]
  int* new_paths;    // as `paths`

  NERV_HD double penalized(double score, int length) const {
    return length_penalty == 0 ? score : score / std::pow(static_cast<double>(length), length_penalty);
  }
};

template <class T>
struct FindBestTokens : Step<T> {
  NERV_HD void operator()(int64_t row, void*) const {
    const Step<T>& s = *this;
    const bool live = s.scores[row / s.beam * s.places + row % s.beam] != kUnused;
    const auto score = [&](int token) {
      const Acc<T> value = value_of(s.log_probs(row, token));
      return token == s.eos ? -kInfinity<Acc<T>> : value;
    };
    select_best(live ? s.log_probs.cols : 0, score, s.tokens_each, s.best_tokens + row * s.tokens_each);
  }
};

template <class T>
struct ChoosePaths : Step<T> {
  NERV_HD void operator()(int64_t source, void*) const {
    const Step<T>& s = *this;
    const int64_t first_row = source * s.beam, first_place = source * s.places;
    double* const scores = s.scores + first_place;
    if (scores[0] == kUnused || s.lengths[source] < 0 || s.lengths[source] >= s.max_length)
      return block_for(s.beam, [&](int path) { s.parents[first_row + path] = first_row + path; });

    const int length = s.lengths[source] + 1, results = s.places - s.beam, extensions = s.beam * s.tokens_each;
    const bool is_last = length == s.max_length;
    const auto extend = [&](int path, int token) {
      if (token == kNone || scores[path] == kUnused) return Choice{};
      return Choice{scores[path] + value_of(s.log_probs(first_row + path, token)), path, token};
    };
    const auto live = [&](int item) {
      return extend(item / s.tokens_each, s.best_tokens[first_row * s.tokens_each + item]);
    };
    // The results so far, then the paths that end with eos, then those that reach the greatest length.
    const auto finished = [&](int item) {
      if (item < results) return Choice{scores[s.beam + item], s.beam + item};
      Choice choice = item < s.places ? extend(item - results, s.eos) : live(item - s.places);
      choice.score = s.penalized(choice.score, length);
      return choice;
    };
    int* const ranking = s.ranking + first_place;
    Choice* const choices = s.choices + first_place;
    select_best(is_last ? 0 : extensions, [&](int item) { return live(item).score; }, s.beam, ranking);
    select_best(
        s.places + is_last * extensions, [&](int item) { return finished(item).score; }, results, ranking + s.beam);
    block_for(s.places, [&](int place) {
      const int item = ranking[place];
      choices[place] = item == kNone ? Choice{} : place < s.beam ? live(item) : finished(item);
    });
    move_paths(first_place * s.max_length, choices, length);

    // No log-probability is positive, so a path can gain only through the length penalty.
    const double best = choices[0].score, bound = s.penalized(best, s.length_penalty > 0 ? s.max_length : length + 1);
    const bool goes_on = best != kUnused && !(bound <= choices[s.places - 1].score);
    block_for(s.places, [&](int place) {
      const Choice choice = place < s.beam && !goes_on ? Choice{} : choices[place];
      scores[place] = choice.score;
      if (place >= s.beam) return;
      s.parents[first_row + place] = first_row + (choice.from == kNone ? place : choice.from);
      if (choice.token != kNone) s.ids[first_row + place] = choice.token;
      if (place == 0 && goes_on) s.lengths[source] = length;
    });
  }

  NERV_HD void move_paths(int64_t offset, const Choice* choices, int length) const {
    const Step<T>& s = *this;
    int64_t* const paths = s.paths + offset;
    int* const moved = s.new_paths + offset;
    block_for(s.places * length, [&](int item) {
      const Choice choice = choices[item / length];
      const int t = item % length;
      moved[item] = t + 1 == length        ? choice.token
                    : choice.from == kNone ? kNone
                                           : paths[choice.from * s.max_length + t];
    });
    block_for(s.places * length, [&](int item) { paths[item / length * s.max_length + item % length] = moved[item]; });
  }
};

// `eos` is -1 if there is none. `parents` gets the row that each live path has come from.
void extend_paths(const Tensor& log_probs, int64_t eos, double length_penalty, const Tensor& scores,
                  const Tensor& paths, const Tensor& lengths, const Tensor& ids, const Tensor& parents) {
  const auto [rows, tokens] = matrix_shape("log_probs", log_probs);
  const auto [sources, places] = matrix_shape("scores", scores);
  if (sources == 0) return;
  const int64_t beam = rows / sources, max_length = paths.numel() / std::max<int64_t>(scores.numel(), 1);
  NERV_CHECK(0 < beam && beam < places && rows == sources * beam && paths.has_shape({sources, places, max_length}) &&
                 lengths.has_shape({sources}) && ids.has_shape({rows}) && parents.has_shape({rows}),
             "the paths ", paths, " do not suit the scores ", scores, " and the log-probabilities ", log_probs);
  for (const Tensor* table : {&scores, &paths, &lengths, &ids, &parents})
    NERV_CHECK(table->is_contiguous(), "expected a contiguous tensor, got ", *table);
  NERV_CHECK(tokens > 0 && kNone <= eos && eos < tokens, "eos is ", eos, ", but there are ", tokens, " tokens");
  const int64_t tokens_each = std::min(tokens, std::max(beam, places - beam));
  NERV_CHECK(std::max({tokens, places * max_length, places * (tokens_each + 1)}) < 1 << 30,
             "the beam, the paths or the vocabulary are too large");

  const Tensor best_tokens = scores.new_empty({rows, tokens_each}, Dtype::kInt32);
  const Tensor ranking = scores.new_empty({sources, places}, Dtype::kInt32);
  const Tensor choices = scores.new_empty({sources, places, sizeof(Choice)}, Dtype::kUInt8);
  const Tensor new_paths = scores.new_empty({paths.numel()}, Dtype::kInt32);
  dispatch_floating(log_probs, [&, rows = rows, sources = sources, places = places](auto type) {
    using T = typename decltype(type)::type;
    const Step<T> step{log_probs.view<const T>(),
                       static_cast<int>(beam),
                       static_cast<int>(places),
                       static_cast<int>(max_length),
                       static_cast<int>(eos),
                       static_cast<int>(tokens_each),
                       length_penalty,
                       scores.data<double>(),
                       paths.data<int64_t>(),
                       lengths.data<int64_t>(),
                       ids.data<int64_t>(),
                       parents.data<int64_t>(),
                       best_tokens.data<int>(),
                       ranking.data<int>(),
                       static_cast<Choice*>(choices.address()),
                       new_paths.data<int>()};
    for_tiles(FindBestTokens<T>{step}, rows);
    for_tiles(ChoosePaths<T>{step}, sources);
  });
}
NERV_OP(extend_paths);

}  // namespace
}  // namespace nerv::decode
