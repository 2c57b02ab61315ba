// The loop over a dense trellis, in which any state may follow any other: that of the CRF's loss and of its Viterbi.
//
// It works in the log domain, and subtracts the best score at every step. The usual shortcut, a matrix-vector product
// of probabilities, underflows when forbidden transitions rule out the states that the emissions favour.
//
//   struct Trellis {
//     int steps();
//     bool is_live(int step);                    false skips the step
//     T emission(int step, int j);
//     A start(int j);
//     void store(int step, int j, A arrival);    the score before the emission, less the best of the step before
//     void finish(double subtracted);            the sum of those best scores
//   };
#pragma once

#include "trellis/softmax.h"

namespace nerv::trellis {

// The states that a thread of a GPU, or a SIMD loop of a CPU, takes at once.
template <class A>
constexpr int kStatesAtOnce = 64 / sizeof(A);

// On the GPU, the lanes that share the sum for one state.
template <class A>
NERV_HD int lanes_per_state(int states) {
  int lanes = 1;
  while (lanes < 8 && lanes * kStatesAtOnce<A> < states) lanes *= 2;
  return lanes;
}

// The scores of the transitions, in both orders, as square matrices that are padded with minus infinity.
template <class A>
struct Transitions {
  int states, pitch;
  const A *from_to, *to_from;

  // The transitions that one state's lanes take at once.
  static NERV_HD int at_once(int states) { return lanes_per_state<A>(states) * kStatesAtOnce<A>; }

  // A row is that long, or several times that. The last of several may be half as long.
  static int pitch_for(int states) { return std::max(at_once(states), round_up(states, at_once(states) / 2)); }
  NERV_INLINE Transitions reversed() const { return {states, pitch, to_from, from_to}; }
};

}  // namespace nerv::trellis

#ifdef __CUDACC__
#include "trellis/dense_cuda.cuh"
#else
#include "trellis/dense_cpu.h"
#endif

namespace nerv::trellis {

// Sweeps each `trellises[number]`, which has a member `transitions`. kSum chooses the sum of paths, or the best one.
template <bool kSum, class A, class Trellises>
void sweep_dense(int64_t count, const Transitions<A>& shape, const Trellises& trellises) {
  const auto body = [=] NERV_DEVICE(const Block&, int64_t number) {
    const auto trellis = trellises[number];
    sweep<kSum>(trellis, trellis.transitions);
  };
  for_each_block<1024>(count, shape.states * lanes_per_state<A>(shape.states), 2 * shape.pitch * sizeof(A), body);
}

}  // namespace nerv::trellis
