// The CPU side of dense.h: a thread sweeps a sequence, with a state in each SIMD lane.
#pragma once

#include <vector>

#include "loops/lanes.h"

namespace nerv::trellis {

template <bool kSum, class Trellis, class A>
void sweep(const Trellis& trellis, const Transitions<A>& transitions) {
  constexpr int N = kStatesAtOnce<A>;
  const int states = transitions.states;
  std::vector<A> before(states, -kInfinity<A>), after(states);
  bool started = false;
  double subtracted = 0;
  for (int step = 0; step < trellis.steps(); ++step) {
    if (!trellis.is_live(step)) continue;
    const A best = shift_for(*std::max_element(before.begin(), before.end()));
    for (int first = 0; first < states; first += N) {
      const auto each_term = [&](const auto& use) {
        for (int i = 0; i < states; ++i) {
          const A score = before[i], *const weights = transitions.from_to + int64_t{i} * transitions.pitch + first;
          each_lane<N>([&](int k) { use(k, score + weights[k]); });
        }
      };
      A top[N], sum[N];
      each_lane<N>([&](int k) { top[k] = -kInfinity<A>, sum[k] = 0; });
      each_term([&](int k, A term) { top[k] = Larger()(top[k], term); });
      if (kSum) each_term([&](int k, A term) { sum[k] += exp_of_log(term - shift_for(top[k])); });
      each_lane<N>([&](int k) { top[k] = top[k] - best + (kSum ? log(sum[k]) : 0); });
      for (int j = first; j < std::min(first + N, states); ++j) {
        const A arrival = started ? top[j - first] : trellis.start(j);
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
