// The arguments that the forward and backward ops share, and their one check.
#pragma once

#include <vector>

#include "common/op.h"
#include "recurrent/loop.h"
#include "recurrent/transfer.h"

namespace nerv::recurrent {

// One direction's parameters, or their gradients. The ops take a list with these six for each direction.
struct Weights {
  static constexpr int kCount = 6;
  const Tensor &w_ih, &w_hh, &w_proj, &b_ih, &b_hh, &peepholes;

  static Weights of(const TensorList& list, int direction) {
    const OptionalTensor* own = &list[direction * kCount];
    return {own[0], own[1], own[2], own[3], own[4], own[5]};
  }
};

// h and c, or their gradients. Either may be absent.
struct States {
  const Tensor &h, &c;
};

Schedule checked_schedule(int64_t steps, int64_t batch, int64_t rows, bool reverse, const Tensor& lengths,
                          const Tensor& reset, const Tensor& starts);

struct Arguments {
  // `settings` is packed by ops/recurrent_pass.py. With `starts`, the batch is packed and x is a matrix; `starts` must
  // then agree with `lengths` and with x's rows, which ops/recurrent_packing.py sees to. `run` is explained at `state`.
  Arguments(const Tensor& x, const TensorList& weights, const Tensor& lengths, const Tensor& reset,
            const Tensor& starts, const std::vector<int64_t>& settings, double cell_clip, int64_t run);

  // See segments.h. A packed batch needs the rows of each step for that, so with no `sizes` it stays whole.
  void allow_segments(const std::vector<int64_t>& sizes);

  // Each check passes an absent tensor.
  void expect(const char* name, const Tensor& tensor, std::initializer_list<int64_t> shape) const;
  void expect_like(const char* name, const Tensor& gradient, const Tensor& of) const;
  void expect_sequence(const char* name, const Tensor& tensor, int64_t width) const;
  void expect_state(const char* name, const Tensor& tensor, int64_t width) const;

  // One direction's [batch, width]. A stack of layers keeps its states as [runs, batch, width], where this layer's
  // start at `run`. With a `run` of -1 there is one direction, and they are matrices already.
  Grid state(const Tensor& states, int direction) const { return Grid::of(states).slab(run < 0 ? 0 : run + direction); }
  // One direction's columns of y or dy.
  Grid output(const Tensor& y, int direction) const { return Grid::of(y).columns(direction * outputs, outputs); }

  const Tensor& x;
  const TensorList& weights;
  Cell cell;
  int gate_activation, candidate_activation, cell_activation;
  bool gate_keeps_state, tf32;
  Path path;
  double cell_clip;
  Schedule schedule;                   // of the first direction; a second runs the other way
  int directions, run;                 // 1 or 2; see `state`
  int gates, inputs, hidden, outputs;  // outputs is the projection's width, or hidden
  bool allows_segments = false;
  std::vector<int64_t> batch_sizes;  // of a packed batch that allows them

  template <class F, bool kQuick = false>
  Options<F, kQuick> options() const {
    const auto activation = [](int kind) {  // sigmoid, tanh, relu, identity
      return Activation<F, kQuick>{kind < 2 ? F(kind + 1) : F(0), kind == 2 ? F(0) : -F(INFINITY)};
    };
    return {activation(gate_activation), activation(candidate_activation), activation(cell_activation), F(cell_clip),
            F(!gate_keeps_state),        F(gate_keeps_state ? 1 : -1)};
  }
};

}  // namespace nerv::recurrent
