// The arguments that the forward and backward ops share, and their one check.
#pragma once

#include <vector>

#include "common/tensor.h"
#include "recurrent/persistent.h"

namespace nerv::recurrent {

struct Arguments {
  // `settings` is packed by ops/recurrent.py.
  Arguments(const Tensor& x, const Tensor& w_ih, const Tensor& w_hh, const Tensor& w_proj, const Tensor& b_ih,
            const Tensor& b_hh, const Tensor& peepholes, const Tensor& lengths, const Tensor& reset,
            const std::vector<int64_t>& settings, double cell_clip);

  // Each passes an absent tensor.
  void expect(const char* name, const Tensor& tensor, std::initializer_list<int64_t> shape) const;
  void expect_like(const char* name, const Tensor& gradient, const Tensor& of) const;

  const Tensor &x, &w_ih, &w_hh, &w_proj, &b_ih, &b_hh, &peepholes;
  Cell cell;
  int gate_activation, candidate_activation, cell_activation;
  bool gate_keeps_state, tf32;
  Path path;
  double cell_clip;
  Schedule schedule;
  int gates, hidden, outputs;  // outputs is the projection's width, or hidden
};

}  // namespace nerv::recurrent
