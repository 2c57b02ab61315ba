"""The linear-chain conditional random field: its loss, marginals and best path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._library import kernel
from .._op import Needs, Op, sum_dtype
from ._arguments import Lengths, device_lengths, expects_backward, gradient_like, moved

# The kernels take emissions [T, B, K], and csrc/trellis/batch.h tells how these three place the sequences in them.
_LAYOUT = "Tensor? lengths, Tensor? starts, Tensor? mask"
_Layout = tuple[Tensor | None, Tensor | None, Tensor | None]
_LOSS = f"Tensor emissions, Tensor transitions, Tensor tags, {_LAYOUT}"
_PATHS = f"Tensor emissions, Tensor transitions, {_LAYOUT}"

_write_loss = kernel("crf_loss", f"{_LOSS}, Tensor(a!) losses, Tensor(b!) saved")
_write_grads = kernel(
    "crf_loss_grad", f"Tensor? errs, Tensor saved, {_LOSS}, Tensor(a!) emissions_grad, Tensor(b!) transitions_grad"
)


def _new_saved(emissions: Tensor, wanted: bool) -> Tensor:
    """The scores of both recursions, in rows that are padded to a multiple of 16."""
    steps, streams, tags = emissions.shape
    return emissions.new_empty(
        2 * steps * streams * ((tags + 15) // 16 * 16) if wanted else 0, dtype=sum_dtype(emissions)
    )


def _loss_outputs(emissions: Tensor, transitions: Tensor, tags: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    lengths, starts, _, save = options
    count = emissions.shape[1] if starts is None else starts.shape[0] - int(lengths is None)
    return emissions.new_empty(count, dtype=sum_dtype(emissions)), _new_saved(emissions, save)


_loss = Op(
    "crf_loss",
    f"{_LOSS}, bool save",
    _loss_outputs,
    outputs=("losses", "saved"),
    write=lambda *args: _write_loss(*args[:6], *args[7:]),
)
_grads = Op(
    "crf_loss_grad",
    f"Tensor? errs, Tensor saved, {_LOSS}, bool of_transitions",
    lambda errs, saved, emissions, transitions, *rest: (
        gradient_like(emissions),
        transitions.new_empty(transitions.shape if rest[-1] else 0),
    ),
    outputs=("emissions_grad", "transitions_grad"),
    write=lambda *args: _write_grads(*args[:8], *args[9:]),
)
_marginals = Op(
    "crf_marginals",
    _PATHS,
    lambda emissions, *_: gradient_like(emissions),
)
_decode = Op(
    "crf_decode",
    _PATHS,
    lambda emissions, *_: emissions.new_empty(emissions.shape[:2], dtype=torch.int64),
    differentiable=False,
)


def _in_streams(
    name: str,
    emissions: Tensor,
    offsets: Tensor | None,
    lengths: Lengths | None,
    starts: Lengths | None,
    mask: Tensor | None,
) -> tuple[Tensor, _Layout]:
    """The emissions as `[T, B, K]`, and their layout."""
    if emissions.dim() not in (2, 3):
        raise RuntimeError(f"{name}: expected emissions [R, K] or [T, B, K], got {list(emissions.shape)}")
    if offsets is not None and (emissions.dim() == 3 or lengths is not None or starts is not None):
        raise RuntimeError(f"{name}: offsets go with emissions [R, K], and with neither lengths nor starts")
    if starts is not None and lengths is None:
        raise RuntimeError(f"{name}: starts need lengths")
    counts = None if lengths is None else device_lengths(name, lengths, emissions)
    first_rows = offsets if starts is None else device_lengths(name, starts, emissions)
    if emissions.dim() == 2:
        emissions, mask = emissions.unsqueeze(1), None if mask is None else mask.unsqueeze(1)
    return emissions, (counts, first_rows, mask)


def _as_streams(tags: Tensor) -> Tensor:
    return tags.unsqueeze(1) if tags.dim() == 1 else tags


def crf_loss(
    emissions: Tensor,
    tags: Tensor,
    transitions: Tensor,
    offsets: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
    starts: Lengths | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The negative log-likelihood of the given tags, for each sequence.

    Args:
        emissions: The score of each tag at each frame: `[R, K]`, ragged, or `[T, B, K]`. Any float dtype.
        tags: `[R]` or `[T, B]`.
        transitions: `[K + 2, K]`. Row 0 holds the start scores, row 1 the end scores, and row `2 + i` the scores from
            tag `i`. Minus infinity forbids a transition.
        offsets: For ragged emissions, int64 `[B + 1]`, from 0 to `R`.
        lengths: For `[T, B, K]`, the frames of each sequence. The default is `T`.
        starts: For sequences that share streams, the row `t * B + b` of each one's first frame.
        mask: A bool for each frame. One that is False is left out of its sequence, and its tag is not read.

    Returns:
        `[B]`, in float32, or in float64 for float64 emissions. An empty sequence costs 0.
    """
    streams, layout = _in_streams("crf_loss", emissions, offsets, lengths, starts, mask)
    return _loss(
        streams, transitions, _as_streams(moved(tags, emissions)), *layout, expects_backward(emissions, transitions)
    )[0]


def crf_loss_with_grad(
    emissions: Tensor,
    tags: Tensor,
    transitions: Tensor,
    offsets: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
    starts: Lengths | None = None,
    mask: Tensor | None = None,
    out: tuple[Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The losses of `crf_loss` and their gradients, with no autograd.

    Args:
        emissions, tags, transitions, offsets, lengths, starts, mask: as in `crf_loss`.
        out: receives the three results.

    Returns:
        The losses `[B]`, and the gradients of their sum, in the shapes of `emissions` and of `transitions`.
    """
    with torch.no_grad():
        streams, layout = _in_streams("crf_loss", emissions, offsets, lengths, starts, mask)
        tags = _as_streams(moved(tags, emissions))
        losses, backward = crf_passes(streams, tags, transitions, layout, True, out and out[0])
        backward_out = out and (out[1].unsqueeze(1) if emissions.dim() == 2 else out[1], out[2])
        emissions_grad, transitions_grad = backward(None, backward_out)
    return out or (losses, emissions_grad.squeeze(1) if emissions.dim() == 2 else emissions_grad, transitions_grad)


def crf_passes(
    emissions: Tensor, tags: Tensor, transitions: Tensor, layout: _Layout, save: bool, out: Tensor | None
) -> tuple[Tensor, Callable[[Tensor | None, tuple[Tensor, Tensor] | None], tuple[Tensor, Tensor]]]:
    """The losses of emissions `[T, B, K]`, and for a caller with no autograd their backward pass, which needs `save`.

    `layout` holds the lengths, the starts and the mask. The backward pass takes the gradient of each loss, or None for
    ones, and tensors to write the gradients of the emissions and the transitions into, or None.
    """
    arguments = (emissions, transitions, tags, *layout)
    losses, saved = _loss(*arguments, save, out=None if out is None else (out, _new_saved(emissions, save)))
    return losses, lambda errs, grads: _grads(errs, saved, *arguments, True, out=grads)


def crf_marginals(
    emissions: Tensor,
    transitions: Tensor,
    offsets: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
    starts: Lengths | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The probability of each tag at each frame, like `emissions`, with zeros in padding. It has no derivative.

    Args:
        emissions, transitions, offsets, lengths, starts, mask: as in `crf_loss`.
    """
    streams, layout = _in_streams("crf_marginals", emissions, offsets, lengths, starts, mask)
    marginals = _marginals(streams, transitions, *layout)
    return marginals.squeeze(1) if emissions.dim() == 2 else marginals


def crf_decode(
    emissions: Tensor,
    transitions: Tensor,
    offsets: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
    starts: Lengths | None = None,
    mask: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Viterbi: the best path's tag at each frame, as int64 `[R]` or `[T, B]`, with -1 in padding.

    A tie goes to the lowest tag, from the last frame backwards.

    Args:
        emissions, transitions, offsets, lengths, starts, mask: as in `crf_loss`.
        out: receives the result.
    """
    streams, layout = _in_streams("crf_decode", emissions, offsets, lengths, starts, mask)
    path = _decode(streams, transitions, *layout, out=None if out is None else _as_streams(out))
    return out if out is not None else path.squeeze(1) if emissions.dim() == 2 else path


@_loss.gradient(lambda *args: (*args[:6], args[-1]))
def _(needs: Needs, errs: Tensor, emissions: Tensor, transitions: Tensor, *kept: Any) -> tuple[Tensor | None, ...]:
    *rest, saved = kept
    if saved.numel() == 0:
        _, saved = _loss(emissions.detach(), transitions.detach(), *rest, True)
    emissions_grad, transitions_grad = _grads(errs, saved, emissions, transitions, *rest, needs[1])
    if needs[1] and emissions_grad.requires_grad:
        # Only an Op's first output has a node, which refuses a second derivative. This one's must not pass for zero.
        transitions_grad = transitions_grad + emissions_grad[:0].sum()
    return emissions_grad, transitions_grad if needs[1] else None
