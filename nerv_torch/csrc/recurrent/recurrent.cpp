#include "common/op.h"
#include "recurrent/layer.h"
#include "recurrent/single_step.h"

namespace nerv::recurrent {
namespace {

using Maybe = const OptionalTensor&;

// The dtype of `like` is the precision of the pass. The CPU computes the 16-bit types in float32.
template <class Body>
void with_layer(const Arguments& in, const Tensor& like, const Tensor& saved, bool expendable, Body body) {
  dispatch_floating(like, [&](auto type) {
    using T = typename decltype(type)::type;
    Layer<std::conditional_t<kOnGpu, T, Acc<T>>> layer(in, saved, expendable);
    body(layer);
  });
}

void recurrent(const Tensor& x, const TensorList& weights, Maybe h0, Maybe c0, Maybe lengths, Maybe reset, Maybe starts,
               const std::vector<int64_t>& settings, double cell_clip, const Tensor& y, const Tensor& h_n, Maybe c_n,
               Maybe saved, int64_t run) {
  const Arguments in(x, weights, lengths, reset, starts, settings, cell_clip, run);
  in.expect_state("h0", h0, in.outputs), in.expect_state("h_n", h_n, in.outputs);
  in.expect_state("c0", c0, in.hidden), in.expect_state("c_n", c_n, in.hidden);
  in.expect_sequence("y", y, in.directions * in.outputs);
  if constexpr (kOnGpu) {
    if (!saved && try_single_step(in, {h0, c0}, y, {h_n, c_n})) return;
  }
  with_layer(in, y, saved, false, [&](auto& layer) { layer.forward({h0, c0}, y, {h_n, c_n}); });
}
NERV_OP(recurrent);

// `scratch` is `saved` again if the pass may overwrite it, and absent otherwise. `at_peak` is for the top layer of a
// stack, which runs while all layers still hold their activations.
void recurrent_backward(const Tensor& x, const TensorList& weights, Maybe lengths, Maybe reset, Maybe starts,
                        const std::vector<int64_t>& settings, double cell_clip, const Tensor& saved, const Tensor& dy,
                        Maybe dh_n, Maybe dc_n, Maybe dx, const TensorList& gradients, Maybe dh0, Maybe dc0,
                        Maybe scratch, bool at_peak, const std::vector<int64_t>& batch_sizes, int64_t run) {
  Arguments in(x, weights, lengths, reset, starts, settings, cell_clip, run);
  if (at_peak) in.allow_segments(batch_sizes);
  in.expect_state("dh0", dh0, in.outputs), in.expect_state("dh_n", dh_n, in.outputs);
  in.expect_state("dc0", dc0, in.hidden), in.expect_state("dc_n", dc_n, in.hidden);
  in.expect_sequence("dy", dy, in.directions * in.outputs);
  in.expect_like("dx", dx, x);
  NERV_CHECK(gradients.size() == weights.size(), "expected ", weights.size(), " gradients, got ", gradients.size());
  for (size_t i = 0; i < weights.size(); ++i) in.expect_like("a weight's gradient", gradients[i], weights[i]);
  const bool expendable = scratch && scratch.address() == saved.address();
  with_layer(in, saved, saved, expendable,
             [&](auto& layer) { layer.backward(dy, {dh_n, dc_n}, dx, gradients, {dh0, dc0}); });
}
NERV_OP(recurrent_backward);

}  // namespace
}  // namespace nerv::recurrent
