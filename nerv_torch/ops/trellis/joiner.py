"""A transducer's joiner and its loss together, a few utterances at a time, so that the logits never exist all at once.

For a summed or mean loss, the gradients are made while a piece's logits are still there: three GEMMs, as in an ordinary
linear layer. The backward pass then only scales them. An utterance that is too large for a piece is cut into runs of
frames, whose logits are made twice.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._library import bare, kernel
from .._modes import check_one_device
from .._op import Needs, Op, sum_dtype
from .._torch_private import fp32_precision
from ..activation import ACTIVATIONS
from ..product import gemm
from ._arguments import Lengths, check_reduction, expects_backward
from .transducer import TRANSCRIPTS, class_of_blank, transcripts_of, write_arcs, write_gradient, write_losses

PIECE_BYTES = 420 << 20  # of hidden values and logits; large enough that the GEMMs and the sweeps fill an H100
_ALIGNMENT = 16  # of the width and the classes, for the tensor cores and for our vector loads
_FLOAT16_SCALE = 256.0  # lifts the gradients of unlikely classes out of float16's subnormal numbers

_HIDDEN = "Tensor f, Tensor g, Tensor logit_lengths, Tensor target_lengths, int activation, int first_frame"
_write_hidden = kernel("joiner_hidden", f"{_HIDDEN}, Tensor(a!) hidden")
_add_hidden_grad = kernel("joiner_hidden_grad", f"{_HIDDEN}, Tensor errs, Tensor(a!) f_grad, Tensor(b!) g_grad")


def _padded_shapes(f: Tensor, g: Tensor, weight: Tensor) -> list[tuple[int, ...]]:
    """Of f, g, the weight and the bias."""
    classes, width = ((size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT for size in weight.shape)
    return [(*f.shape[:2], width), (*g.shape[:2], width), (classes, width), (classes,)]


def _corner(padded: Tensor, shape: Sequence[int]) -> Tensor:
    return padded if padded.shape == shape else padded[tuple(slice(size) for size in shape)]


def _padded(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Contiguous and aligned, in `dtype`, and filled up to `shape` with zeros."""
    if x.shape == shape and x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x.to(dtype)
    _corner(padded := x.new_zeros(shape, dtype=dtype), x.shape).copy_(x)
    return padded


def _parts(flat: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    """The four gradients lie in one tensor, which one kernel clears and one scales."""
    parts = flat.split_with_sizes([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _even_parts(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`, and at least 1."""
    return max(-(-total // max(-(-total // max(most, 1)), 1)), 1)


def _evaluate(arguments: Sequence[Any], errs: Tensor | None, losses: Tensor, flat_grads: Tensor | None) -> None:
    """Fills `losses` and, if they are given, the gradients of `losses @ errs`. `errs` default to 1."""
    f, g, weight, bias, targets, logit_lengths, target_lengths, blank, activation, dtype = arguments
    check_one_device("joiner_loss", (f, g, weight, bias))
    classes, shapes = weight.shape[0], _padded_shapes(f, g, weight)
    inputs = f, g, weight, weight.new_zeros(shapes[3]) if bias is None else bias
    f, g, weight, bias = (_padded(x, shape, dtype) for x, shape in zip(inputs, shapes, strict=True))
    grads = [] if flat_grads is None else _parts(flat_grads.zero_(), shapes)
    (count, steps, width), columns = f.shape, g.shape[1]
    tf32 = f.is_cuda and fp32_precision("cuda", "matmul") == "tf32"

    frames_that_fit = PIECE_BYTES // (columns * (width + weight.shape[0]) * f.element_size())
    together, run = _even_parts(count, frames_that_fit // max(steps, 1)), _even_parts(steps, frames_that_fit)
    buffers = [f.new_empty(together * run * columns, size) for size in (width, shapes[3][0])]

    def piece(some: Callable[[Tensor], Tensor]) -> None:
        transcripts = some(targets), some(logit_lengths), some(target_lengths)
        joined, size = (some(f), some(g), *transcripts[1:], activation), transcripts[0].shape[0]
        nodes = losses.new_empty(size, steps, columns, 4)

        def project(first: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            """The hidden values and the logits of a run of frames, as matrices and as `[B, frames, U + 1, *]`."""
            shape = size, min(run, steps - first), columns
            hidden, logits = (_corner(buffer, (math.prod(shape), buffer.shape[1])) for buffer in buffers)
            _write_hidden(*joined, first, hidden_by_node := hidden.view(*shape, width))
            torch.addmm(bias, hidden, weight.t(), out=logits)
            return hidden, logits, hidden_by_node, logits.view(*shape, -1).narrow(3, 0, classes)

        for first in range(0, steps, run):
            projected = project(first)
            write_arcs(projected[3], first, blank, *transcripts, nodes)
        write_losses(classes, bool(grads), *transcripts, some(losses), nodes)
        if not grads:
            return
        scales = None if errs is None else some(errs)
        for first in reversed(range(0, steps, run)):
            # Each gradient takes the place of its value. The last run's values are still there.
            hidden, logits, hidden_by_node, logits_by_node = projected if first + run >= steps else project(first)
            write_gradient(scales, nodes, logits_by_node, first, blank, *transcripts, -1.0, logits_by_node)
            gemm(logits.t(), hidden, grads[2], 1.0, 1.0, tf32)
            bare.colsum(logits, bias_grad := losses.new_empty(1, logits.shape[1]))
            grads[3].add_(bias_grad.view(-1))
            torch.mm(logits, weight, out=hidden)
            _add_hidden_grad(*joined, first, hidden_by_node, some(grads[0]), some(grads[1]))

    for start in range(0, count, together):
        piece(lambda x: x if together == count else x[start : start + together])  # noqa: B023


def _write_sum(*args: Any) -> None:
    *arguments, errs, total, grads = args
    losses, is_float16 = total.new_empty(arguments[0].shape[0]), arguments[-1] == torch.float16
    if is_float16:
        errs = torch.full_like(losses, _FLOAT16_SCALE) if errs is None else errs * _FLOAT16_SCALE
    _evaluate(arguments, errs, losses, grads)
    torch.sum(losses, 0, out=total)
    if is_float16:
        grads /= _FLOAT16_SCALE


def _sum_outputs(f: Tensor, g: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    size = sum(math.prod(shape) for shape in _padded_shapes(f, g, weight))
    return f.new_empty((), dtype=sum_dtype(f)), f.new_empty(size, dtype=sum_dtype(f))


_JOINER = f"Tensor f, Tensor g, Tensor weight, Tensor? bias, {TRANSCRIPTS}, int blank, int activation, ScalarType dtype"
_losses = Op(
    "joiner_loss",
    _JOINER,
    lambda f, *_: f.new_empty(f.shape[0], dtype=sum_dtype(f)),
    write=lambda *args: _evaluate(args[:-1], None, args[-1], None),
)
# The sum of the losses, and the gradients of `losses @ errs`.
_sum = Op(
    "joiner_loss_with_grad", f"{_JOINER}, Tensor? errs", _sum_outputs, outputs=("total", "grads"), write=_write_sum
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
        targets, logit_lengths, target_lengths, blank, reduction: As in `transducer_loss`.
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
    dtype = f.dtype
    if not f.is_meta and torch.is_autocast_enabled(f.device.type) and f.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(f.device.type)
    elif any(x.dtype != dtype for x in inputs):
        raise RuntimeError(f"{name}: expected one dtype, got {', '.join(str(x.dtype) for x in inputs)}")

    arguments = (
        *[*inputs, None][:4],
        *transcripts_of(name, f, g.shape[1], targets, logit_lengths, target_lengths),
        class_of_blank(name, blank, int(weight.shape[0])),
        ACTIVATIONS[activation].code,
        dtype,
    )
    if reduction == "none":
        return _losses(*arguments)
    total = _sum(*arguments, None)[0] if expects_backward(*inputs) else _losses(*arguments).sum()
    return total / f.shape[0] if reduction == "mean" else total


def _shapes(f: Tensor, g: Tensor, weight: Tensor) -> tuple[Any, Any]:
    return (f.shape, g.shape, weight.shape, weight.shape[:1]), _padded_shapes(f, g, weight)


def _scaled(needs: Needs, scale: Tensor, grads: Tensor, shapes: Any, padded_shapes: Any) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("joiner_loss has no second derivative, so its backward pass cannot create a graph")
    parts = zip(needs, _parts(scale * grads, padded_shapes), shapes, strict=False)
    return tuple(_corner(part, shape) if needed else None for needed, part, shape in parts)


@_sum.gradient(lambda *args: (args[-1], *_shapes(*args[:3])))
def _(needs: Needs, err: Tensor, *kept: Any) -> tuple[Tensor | None, ...]:
    return _scaled(needs, err, *kept)


@_losses.gradient(lambda *args: args[:-1])
def _(needs: Needs, errs: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    # The logits' gradient may have 16 bits, so a loss scale stays out of it.
    largest = F.pad(errs.abs(), (1, 0), value=torch.finfo(errs.dtype).tiny).max()
    return _scaled(needs, largest, _sum(*arguments, errs / largest)[1], *_shapes(*arguments[:3]))
