// The GPU side of dense.h: a block sweeps a sequence, with the scores in shared memory and one barrier a step.
//
// A few lanes share the sum for each state. Up to 128 states in float32, all the transitions stay in their registers.
// With more, the block goes through the states in turns, and reads the transitions from the cache at every step.
#pragma once

namespace nerv::trellis {

// A lane's share of kCount * group.size values. Adjacent lanes take adjacent 16-byte vectors.
template <int kCount, class A>
NERV_INLINE void load_share(const Group& group, const A* from, A (&share)[kStatesAtOnce<A>]) {
  constexpr int N = kVectorWidth<A>;
  NERV_UNROLL
  for (int n = 0; n < kCount / N; ++n) {
    const Pack<A, N> vector = reinterpret_cast<const Pack<A, N>*>(from)[n * group.size + group.lane];
    NERV_UNROLL
    for (int k = 0; k < N; ++k) share[n * N + k] = vector.at[k];
  }
}

template <bool kSum, bool kResident, class Trellis, class A>
NERV_INLINE void sweep_steps(const Trellis& trellis, const Transitions<A>& transitions) {
  constexpr int N = kStatesAtOnce<A>;
  extern __shared__ uint4 dense_scores[];
  const int states = transitions.states, pitch = transitions.pitch, steps = trellis.steps();
  A *before = reinterpret_cast<A*>(dense_scores), *after = before + pitch;
  Block().each_scalar(2 * pitch, [&](int i) { before[i] = -kInfinity<A>; });
  __syncthreads();

  Group group(lanes_per_state<A>(states));
  group.mask = kAllLanes;  // the groups of a warp never diverge
  const int own = threadIdx.x / group.size, per_turn = blockDim.x / group.size, first_state = std::min(own, states - 1);
  A weights[N];
  if constexpr (kResident) load_share<N>(group, transitions.to_from + first_state * pitch, weights);

  bool started = false, next_is_live = steps > 0 && trellis.is_live(0);
  decltype(trellis.emission(0, 0)) next_emission{};
  if (steps > 0) next_emission = trellis.emission(0, first_state);
  double subtracted = 0;
  NERV_ROLLED
  for (int step = 0; step < steps; ++step) {
    const bool is_live = next_is_live;
    auto emission = next_emission;
    const int next = std::min(step + 1, steps - 1);
    next_is_live = trellis.is_live(next), next_emission = trellis.emission(next, first_state);
    if (!is_live) continue;

    A best = -kInfinity<A>;
    const auto take_turn = [&](int turn) {
      const int j = std::min(turn + own, states - 1);
      if (turn > 0) emission = trellis.emission(step, j);
      OnlineLogSum<A> total;
      const auto add_share = [&](auto count, int first) {
        if constexpr (!kResident) load_share<count()>(group, transitions.to_from + int64_t{j} * pitch + first, weights);
        A scores[N];
        load_share<count()>(group, before + first, scores);
        NERV_UNROLL
        for (int k = 0; k < count(); ++k) best = Larger()(best, scores[k]), scores[k] += weights[k];
        total.template add<count()>([&](int k) { return scores[k]; });  // the compiler drops the sum unless kSum
      };
      add_share(std::integral_constant<int, N>{}, 0);
      if constexpr (!kResident) {
        int first = N * group.size;
        NERV_ROLLED
        for (; first + N * group.size <= pitch; first += N * group.size)
          add_share(std::integral_constant<int, N>{}, first);
        if (first < pitch) add_share(std::integral_constant<int, N / 2>{}, first);
      }
      best = group.all_reduce(best, Larger());
      if constexpr (kSum) total.all_reduce(group);
      if constexpr (!kSum) total.maximum = group.all_reduce(total.maximum, Larger());
      if (group.leads() && turn + own < states) {
        const A arrival = started ? total.maximum - shift_for(best) + (kSum ? log(total.sum) : 0) : trellis.start(j);
        after[j] = arrival + value_of(emission);
        trellis.store(step, j, arrival);
      }
    };
    if constexpr (kResident) {
      take_turn(0);
    } else {
      NERV_ROLLED
      for (int turn = 0; __any_sync(kAllLanes, turn + own < states); turn += per_turn) take_turn(turn);
    }
    if (kSum && threadIdx.x == 0) subtracted += shift_for(best);
    A* const written = after;
    after = before, before = written, started = true;
    __syncthreads();
  }
  if (threadIdx.x == 0) trellis.finish(subtracted);
}

template <bool kSum, class Trellis, class A>
NERV_INLINE void sweep(const Trellis& trellis, const Transitions<A>& transitions) {
  if (transitions.pitch == transitions.at_once(transitions.states)) {
    sweep_steps<kSum, true>(trellis, transitions);
  } else {
    sweep_steps<kSum, false>(trellis, transitions);
  }
}

}  // namespace nerv::trellis
