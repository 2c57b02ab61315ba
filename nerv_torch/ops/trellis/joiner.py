"""A transducer's joiner and its loss together, a few utterances at a time, so that the logits never exist all at once.

For a summed or mean loss, the gradients are made while a piece's logits are still there: three GEMMs, as in an ordinary
linear layer. The backward pass then only scales them. An utterance that is too large for a piece is cut into runs of
frames, whose logits are made twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._library import bare, kernel
from .._modes import check_one_device
from .._op import Needs, Op
from .._torch_private import fp32_precision
from ..activation import ACTIVATIONS
from ..product import gemm
from ._arguments import Lengths, check_reduction, expects_backward, sum_dtype
from .transducer import TRANSCRIPTS, class_of_blank, transcripts_of, write_arcs, write_gradient, write_losses

PIECE_BYTES = 420 << 20  # of hidden values and logits; large enough that the GEMMs and the sweeps fill an H100
_ALIGNMENT = 16  # of the width and the classes, for the tensor cores and for our vector loads
_FLOAT16_SCALE = 256.0  # lifts the gradients of unlikely classes out of float16's subnormal numbers

_HIDDEN = "Tensor f, Tensor g, Tensor logit_lengths, Tensor target_lengths, int activation, int first_frame"
_write_hidden = kernel("joiner_hidden", f"{_HIDDEN}, Tensor(a!) hidden")
_add_hidden_grad = kernel("joiner_hidden_grad", f"{_HIDDEN}, Tensor errs, Tensor(a!) f_grad, Tensor(b!) g_grad")


def _padded(x: Tensor, axes: int) -> Tensor:
    """Contiguous and aligned, with zeros that round the last `axes` up."""
    padding = [amount for size in x.shape[: -axes - 1 : -1] for amount in (0, -size % _ALIGNMENT)]
    x = (F.pad(x, padding) if any(padding) else x).contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def _even_parts(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`, and at least 1."""
    return max(-(-total // max(-(-total // max(most, 1)), 1)), 1)


def _padded_inputs(f: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    check_one_device("joiner_loss", (f, g, weight, bias))
    weight = _padded(weight, 2)
    return [_padded(f, 1), _padded(g, 1), weight, weight.new_zeros(len(weight)) if bias is None else _padded(bias, 1)]


def _evaluate(
    padded: list[Tensor], classes: int, rest: Sequence[Any], errs: Tensor | None, losses: Tensor, grads: list[Tensor]
) -> None:
    """Fills `losses`, and adds the gradients of `losses @ errs` to `grads`, if there are any. `errs` default to 1."""
    (f, g, weight, bias), (targets, logit_lengths, target_lengths, blank, activation) = padded, rest
    (count, steps, width), columns = f.shape, g.shape[1]
    tf32 = f.is_cuda and fp32_precision("cuda", "matmul") == "tf32"

    frames_that_fit = PIECE_BYTES // (columns * (width + len(weight)) * f.element_size())
    together, run = _even_parts(count, frames_that_fit // max(steps, 1)), _even_parts(steps, frames_that_fit)
    hidden_buffer, logits_buffer = (f.new_empty(together * run * columns, size) for size in (width, len(weight)))

    def piece(some: slice) -> None:
        transcripts = targets[some], logit_lengths[some], target_lengths[some]
        inputs, size = (f[some], g[some], *transcripts[1:], activation), len(transcripts[0])
        nodes = losses.new_empty(size, steps, columns, 4)

        def project(first: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            """The hidden values and the logits of a run of frames, as matrices and as `[B, frames, U + 1, *]`."""
            shape = size, min(run, steps - first), columns
            hidden, logits = (buffer[: shape[0] * shape[1] * columns] for buffer in (hidden_buffer, logits_buffer))
            _write_hidden(*inputs, first, hidden_by_node := hidden.view(*shape, width))
            torch.addmm(bias, hidden, weight.t(), out=logits)
            return hidden, logits, hidden_by_node, logits.view(*shape, len(weight))[..., :classes]

        for first in range(0, steps, run):
            projected = project(first)
            write_arcs(projected[3], first, blank, *transcripts, nodes)
        write_losses(classes, bool(grads), *transcripts, losses[some], nodes)
        if not grads:
            return
        scales = None if errs is None else errs[some]
        for first in reversed(range(0, steps, run)):
            # Each gradient takes the place of its value. The last run's values are still there.
            hidden, logits, hidden_by_node, logits_by_node = projected if first + run >= steps else project(first)
            write_gradient(scales, nodes, logits_by_node, first, blank, *transcripts, -1.0, logits_by_node)
            gemm(logits.t(), hidden, grads[2], 1.0, 1.0, tf32)
            bare.colsum(logits, bias_grad := losses.new_empty(1, len(weight)))
            grads[3] += bias_grad[0]
            torch.mm(logits, weight, out=hidden)
            _add_hidden_grad(*inputs, first, hidden_by_node, grads[0][some], grads[1][some])

    for start in range(0, count, together):
        piece(slice(start, start + together))


def _write_sum(*args: Any) -> None:
    padded, (errs, total, *outs) = _padded_inputs(*args[:4]), args[9:]
    losses = total.new_empty(padded[0].shape[0])
    scale = _FLOAT16_SCALE if padded[0].dtype == torch.float16 else 1
    if scale != 1:
        errs = torch.full_like(losses, scale) if errs is None else errs * scale
    grads = [
        out.zero_() if out.shape == x.shape else out.new_zeros(x.shape) for x, out in zip(padded, outs, strict=True)
    ]
    _evaluate(padded, args[2].shape[0], args[4:9], errs, losses, grads)
    torch.sum(losses, 0, out=total)
    for grad, out in zip(grads, outs, strict=True):
        if grad is not out or scale != 1:
            torch.mul(grad[tuple(map(slice, out.shape))], 1 / scale, out=out)


def _write_losses(*args: Any) -> None:
    _evaluate(_padded_inputs(*args[:4]), args[2].shape[0], args[4:9], None, args[9], [])


_JOINER = f"Tensor f, Tensor g, Tensor weight, Tensor? bias, {TRANSCRIPTS}, int blank, int activation"
_losses = Op("joiner_loss", _JOINER, lambda f, *_: f.new_empty(f.shape[0], dtype=sum_dtype(f)), write=_write_losses)
# The sum of the losses, and the gradients of `losses @ errs`.
_sum = Op(
    "joiner_loss_with_grad",
    f"{_JOINER}, Tensor? errs",
    lambda f, g, weight, *_: tuple(
        f.new_empty(shape, dtype=sum_dtype(f)) for shape in ((), f.shape, g.shape, weight.shape, weight.shape[:1])
    ),
    outputs=("total", "f_grad", "g_grad", "weight_grad", "bias_grad"),
    write=_write_sum,
)


def joiner_loss(
    f: Tensor,
    g: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = -1,
    reduction: str = "mean",
    activation: str = "tanh",
) -> Tensor:
    """`transducer_loss` of `linear(activation(f[:, :, None] + g[:, None]), weight, bias)`, exactly, in bounded memory.

    Args:
        f: `[B, T, H]`, from the encoder.
        g: `[B, U + 1, H]`, from the predictor.
        weight: `[V, H]`, as in `torch.nn.Linear`. All four have one dtype, or else autocast gives them its own.
        bias: `[V]`, or None.
        targets: This and the next four are those of `transducer_loss`.
        activation: "tanh", "relu" or "sigmoid".

    Returns:
        A scalar, or `[B]`. It is float32, or float64 for float64 inputs.
    """
    name = "joiner_loss"
    check_reduction(name, reduction)
    if activation not in ("tanh", "relu", "sigmoid"):
        raise ValueError(f"{name}: activation must be tanh, relu or sigmoid; got {activation!r}")
    inputs = [f, g, weight] if bias is None else [f, g, weight, bias]
    if (
        (f.dim(), g.dim(), weight.dim()) != (3, 3, 2)
        or (g.shape[0], g.shape[2], weight.shape[1]) != (f.shape[0], f.shape[2], f.shape[2])
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        shapes = ", ".join(str(list(x.shape)) for x in inputs)
        raise RuntimeError(f"{name}: expected f [B, T, H], g [B, U + 1, H], weight [V, H] and bias [V]; got {shapes}")
    if not f.is_meta and torch.is_autocast_enabled(f.device.type) and f.dtype != torch.float64:
        inputs = [x.to(torch.get_autocast_dtype(f.device.type)) for x in inputs]
    if any(x.dtype != inputs[0].dtype for x in inputs):
        raise RuntimeError(f"{name}: expected one dtype, got {', '.join(str(x.dtype) for x in inputs)}")

    arguments = (
        *[*inputs, None][:4],
        *transcripts_of(name, f, g.shape[1], targets, logit_lengths, target_lengths),
        class_of_blank(name, blank, int(weight.shape[0])),
        ACTIVATIONS[activation].code,
    )
    if reduction == "none":
        return _losses(*arguments)
    total = _sum(*arguments, None)[0] if expects_backward(*inputs) else _losses(*arguments).sum()
    return total / f.shape[0] if reduction == "mean" else total


def _scaled(needs: Needs, scale: Tensor, grads: Any) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("joiner_loss has no second derivative, so its backward pass cannot create a graph")
    return tuple(scale * grad if needed else None for needed, grad in zip(needs, grads, strict=False))


@_sum.gradient(lambda *args: args[-4:])
def _(needs: Needs, err: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
    return _scaled(needs, err, grads)


@_losses.gradient(lambda *args: args[:-1])
def _(needs: Needs, errs: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    # The logits' gradient may have 16 bits, so a loss scale stays out of it.
    largest = F.pad(errs.abs(), (1, 0), value=torch.finfo(errs.dtype).tiny).max()
    return _scaled(needs, largest, _sum(*arguments, errs / largest)[1:])
