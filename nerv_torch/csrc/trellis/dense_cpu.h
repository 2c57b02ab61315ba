// The CPU side of dense.h: a thread sweeps a sequence, with a state in each SIMD lane.
//
// An exp for every transition would be most of the work here. So a sum is first tried as a product of probabilities,
// and is made in the log domain only if it is so small that terms may have underflowed.
#pragma once

#include <vector>

#include "loops/lanes.h"

namespace nerv::trellis {

// One step, for N adjacent states at a time.
template <class A>
class DenseStep {
 public:
  static constexpr int N = kStatesAtOnce<A>;
  using Scores = Lanes<A, N>;

  DenseStep(const Transitions<A>& transitions, bool sums) : transitions_(transitions), states_(transitions.states) {
    if (!sums) return;
    const std::vector<A> zeros(states_);
    for (int first = 0; first < states_; first += N) {
      const Scores top = tops_.emplace_back(best_arrivals(zeros, first));
      for (int i = 0; i < states_; ++i)
        factors_.push_back(lanes<N>([&, w = weights(i, first)](int k) { return falloff(w[k] - shift_for(top[k])); }));
    }
  }

  Scores best_arrivals(const std::vector<A>& scores, int first) const {
    Scores top = all_lanes<N>(-kInfinity<A>);
    for (int i = 0; i < states_; ++i)
      each_lane<N>([&, w = weights(i, first), x = scores[i]](int k) { top.at[k] = Larger()(top[k], x + w[k]); });
    return top;
  }

  Scores summed_arrivals(const std::vector<A>& scores, const std::vector<A>& probabilities, int first) const {
    Scores top = tops_[first / N], sum = all_lanes<N>(A{0});
    const Scores* const factors = &factors_[first / N * states_];
    for (int i = 0; i < states_; ++i)
      each_lane<N>([&, p = probabilities[i]](int k) { sum.at[k] += p * factors[i][k]; });
    int doubtful = 0;
    for (int k = 0; k < N; ++k) doubtful |= (sum[k] < A{1e-20}) & (top[k] > -kInfinity<A>);
    if (doubtful) {
      top = best_arrivals(scores, first), sum = all_lanes<N>(A{0});
      for (int i = 0; i < states_; ++i)
        each_lane<N>(
            [&, w = weights(i, first), x = scores[i]](int k) { sum.at[k] += falloff(x + w[k] - shift_for(top[k])); });
    }
    return lanes<N>([&](int k) { return top[k] + log(sum[k]); });
  }

 private:
  const A* weights(int from, int first) const { return transitions_.from_to + from * transitions_.pitch + first; }

  Transitions<A> transitions_;
  int states_;
  std::vector<Scores> tops_, factors_;  // the best transition into each state, and exp(transition - that)
};

template <bool kSum, class Trellis, class A>
void sweep(const Trellis& trellis, const Transitions<A>& transitions) {
  const int states = transitions.states;
  const DenseStep<A> dense(transitions, kSum);
  std::vector<A> before(states, -kInfinity<A>), after(states), probabilities(states);
  bool started = false;
  double subtracted = 0;
  for (int step = 0; step < trellis.steps(); ++step) {
    if (!trellis.is_live(step)) continue;
    const A best =
        shift_for(Group().reduce(states, -kInfinity<A>, [x = before.data()](auto i) { return x[i]; }, Larger()));
    for (int i = 0; i < states; ++i) before[i] -= best;
    if (kSum) Group().each(states, [x = before.data(), p = probabilities.data()](auto i) { p[i] = falloff(x[i]); });
    for (int first = 0; first < states; first += dense.N) {
      const auto arrivals =
          kSum ? dense.summed_arrivals(before, probabilities, first) : dense.best_arrivals(before, first);
      for (int j = first; j < std::min(first + dense.N, states); ++j) {
        const A arrival = started ? arrivals[j - first] : trellis.start(j);
        after[j] = arrival + value_of(trellis.emission(step, j));
        trellis.store(step, j, arrival);
      }
    }
    subtracted += best, started = true;
    before.swap(after);
  }
  trellis.finish(subtracted);
}

}  // namespace nerv::trellis
