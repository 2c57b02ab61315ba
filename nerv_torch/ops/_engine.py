"""Kernels that only the engine calls, through `bare`. Their sources in csrc say what the arguments hold."""

from ._library import kernel

_TAPS = "int start, int dilation"
_DROPOUT = "float rate, Tensor? state, int salt"
_POOLING = f"Tensor number, Tensor begin, Tensor end, int mode, {_DROPOUT}"

# csrc/axis
kernel(
    "mask_steps",
    "Tensor? given_lengths, Tensor? given_reset, Tensor? given_scored, "
    "Tensor(a!) lengths, Tensor(b!) mask, Tensor(c!) reset, Tensor(d!) scored, Tensor(e!)? guard",
)
kernel(
    "find_sequences",
    "Tensor lengths, Tensor reset, Tensor? advance, "
    "Tensor(a!) age, Tensor(b!)? number, Tensor(c!) begin, Tensor(d!) end, "
    "Tensor(e!)? counts, Tensor(f!)? present, Tensor(g!)? guard, Tensor(h!)? counter",
)
kernel(
    "stride_steps",
    "Tensor parent_lengths, Tensor? parent_advance, Tensor parent_number, Tensor parent_begin, Tensor parent_reset, "
    "Tensor parent_scored, int stride, Tensor(a!) lengths, Tensor(b!)? advance, Tensor(c!)? number, "
    "Tensor(d!) centres, Tensor(e!) kept, Tensor(f!) mask, Tensor(g!) reset, Tensor(h!) scored",
)
kernel(
    "stack_frames",
    f"Tensor x, Tensor begin, Tensor end, Tensor? centres, {_TAPS}, Tensor? history, Tensor? table, Tensor(a!) out",
)
kernel("stack_frames_grad", f"Tensor err, Tensor begin, Tensor end, Tensor? kept, {_TAPS}, Tensor(a!) out")
kernel("keep_history", "Tensor x, Tensor ends, Tensor(a!) history")
kernel("pool_frames", f"Tensor x, {_POOLING}, Tensor(a!)? argmax, Tensor(b!) pooled")
kernel("spread_over_frames", f"Tensor pooled, {_POOLING}, Tensor? argmax, Tensor? x, int act, Tensor(a!) out")

# csrc/norm
_STEPS = f"bool relu, {_DROPOUT}, Tensor? begin, Tensor? end, {_TAPS}"
kernel(
    "layer_norm",
    f"Tensor x, Tensor scale, Tensor bias, Tensor(a!) saved, {_STEPS}, "
    "float epsilon, Tensor? residual, Tensor? history, Tensor(b!) out, Tensor(c!)? stacked",
)
kernel(
    "layer_norm_grad",
    f"Tensor x, Tensor scale, Tensor bias, Tensor saved, {_STEPS}, bool x_is_relu, Tensor? grad, Tensor? more_grad, "
    "Tensor? stacked_grad, Tensor(a!)? x_grad, Tensor(b!)? residual_grad, Tensor(c!) partial_sums",
)

# csrc/selected
kernel("look_up_rows", f"Tensor table, Tensor ids, Tensor valid, {_DROPOUT}, Tensor(a!) out")
kernel("sort_few_ids", "Tensor ids, Tensor? valid, Tensor(a!) sorted, Tensor(b!) order")

# csrc/softmax/cross_entropy.cpp
kernel(
    "smoothed_ce_with_grad",
    "Tensor logits, Tensor labels, Tensor? mask, float share, Tensor(a!) loss, Tensor(b!) argmax, Tensor(c!)? grad",
)

# csrc/optim
kernel("parameter_gradients", "Tensor?[] xs, Tensor?[] terms, Tensor(a!)?[] outs, bool tf32")
kernel(
    "judge_gradient",
    "Tensor gradient, Tensor guard, Tensor? rows, Tensor clip_norm, Tensor(a!) verdict, Tensor(b!) flag",
)
kernel(
    "adam_update",
    "Tensor?[] grads, Tensor(a!)?[] weights, Tensor(b!)?[] means, Tensor(c!)?[] squares, Tensor(d!)?[] copies, "
    "Tensor settings, Tensor verdict",
)
