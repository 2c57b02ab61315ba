"""Kernels that only the engine calls, through `bare`. Their sources in csrc say what the arguments hold."""

from ._library import kernel

_TAPS = "int start, int dilation"

# csrc/axis
kernel(
    "mask_steps",
    "Tensor? given_lengths, Tensor? given_reset, Tensor? given_scored, bool counts_sequences, "
    "Tensor(a!) lengths, Tensor(b!) mask, Tensor(c!) reset, Tensor(d!) scored, Tensor(e!)? guard",
)
kernel(
    "find_sequences",
    "Tensor lengths, Tensor reset, Tensor? advance, "
    "Tensor(a!) age, Tensor(b!) number, Tensor(c!) begin, Tensor(d!) end, Tensor(e!) counts",
)
kernel(
    "stack_frames",
    f"Tensor x, Tensor begin, Tensor end, Tensor? centres, {_TAPS}, Tensor? history, Tensor? table, Tensor(a!) out",
)
kernel("stack_frames_grad", f"Tensor err, Tensor begin, Tensor end, Tensor? kept, {_TAPS}, Tensor(a!) out")
kernel("keep_history", "Tensor x, Tensor ends, Tensor(a!) history")

# csrc/norm
kernel("layer_norm", "Tensor x, Tensor scale, Tensor bias, float epsilon, Tensor(a!) out, Tensor(b!) saved")
kernel("layer_norm_grad", "Tensor err, Tensor x, Tensor scale, Tensor saved, Tensor(a!) out")
kernel("layer_norm_parameter_grads", "Tensor err, Tensor x, Tensor saved, Tensor(a!) by_scale, Tensor(b!) by_bias")

# csrc/softmax/smoothing.cpp
kernel("smooth_labels", "Tensor logits, Tensor labels, Tensor? mask, float share, Tensor(a!) loss, Tensor(b!)? grad")

# csrc/optim
kernel(
    "judge_gradient", "Tensor norm, Tensor guard, Tensor? rows, Tensor clip_norm, Tensor(a!) verdict, Tensor(b!) flag"
)
kernel(
    "adam_update",
    "Tensor grad, Tensor(a!) weight, Tensor(b!) mean, Tensor(c!) square, Tensor(d!)? copy, Tensor settings, "
    "Tensor verdict",
)
