"""Connectionist temporal classification: the loss, and forced alignment."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._library import kernel
from .._op import Needs, Op, sum_dtype
from ._arguments import (
    Lengths,
    check_reduction,
    device_lengths,
    expects_backward,
    gradient_like,
    moved,
    on_host,
)


class _Batch(NamedTuple):
    """The leading arguments of every kernel. csrc/trellis/batch.h and ctc.h describe them."""

    logits: Tensor
    targets: Tensor
    input_lengths: Tensor
    target_lengths: Tensor
    target_ends: Tensor | None
    starts: Tensor | None
    blank: int
    most_labels: int


_BATCH = (
    "Tensor logits, Tensor targets, Tensor input_lengths, Tensor target_lengths, Tensor? target_ends, Tensor? starts, "
    "int blank, int most_labels"
)
_write_loss = kernel("ctc_loss", f"{_BATCH}, bool mean, bool zero_infinity, Tensor(a!) losses, Tensor(b!) saved")
_GRAD = f"Tensor? errs, Tensor saved, {_BATCH}, bool mean, bool norm_by_times"
_UNKNOWN = 2**31  # as a bound on the labels of a target


def _new_saved(batch: _Batch, wanted: bool) -> Tensor:
    """Three values for each frame, and the occupancy of each label at each frame."""
    steps, streams, _ = batch.logits.shape
    by_label = batch.target_ends is not None and batch.starts is None
    most_labels = torch.sym_min(batch.most_labels, torch.sym_min(batch.targets.shape[-1], steps))
    cells = batch.targets.shape[0] if by_label else streams * most_labels
    return batch.logits.new_empty(steps * (3 * streams + cells) if wanted else 0, dtype=sum_dtype(batch.logits))


def _new_losses(batch: _Batch) -> Tensor:
    return batch.logits.new_empty(batch.input_lengths.shape[0], dtype=sum_dtype(batch.logits))


_loss = Op(
    "ctc_loss",
    f"{_BATCH}, bool mean, bool zero_infinity, bool norm_by_times, bool save",
    lambda *args: (_new_losses(batch := _Batch(*args[:8])), _new_saved(batch, args[-1])),
    outputs=("losses", "saved"),
    write=lambda *args: _write_loss(*args[:10], *args[12:]),
)
_grad = Op(
    "ctc_loss_grad",
    _GRAD,
    lambda errs, saved, logits, *_: gradient_like(logits),
)
_align = Op(
    "ctc_align",
    _BATCH,
    lambda logits, *args: (logits.new_empty(logits.shape[:2], dtype=torch.int64), _new_losses(_Batch(logits, *args))),
    outputs=("path", "scores"),
    differentiable=False,
)


def _batch(
    name: str,
    logits: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int,
    starts: Lengths | None,
) -> _Batch:
    if logits.dim() not in (2, 3) or targets.dim() not in (1, 2):
        raise RuntimeError(
            f"{name}: expected logits [T, B, V] or [T, V], and targets [B, L] or [L]; "
            f"got {list(logits.shape)} and {list(targets.shape)}"
        )
    frames, labels = device_lengths(name, input_lengths, logits), device_lengths(name, target_lengths, logits)
    first_rows = None if starts is None else device_lengths(name, starts, logits)
    if logits.dim() == 2:
        logits = logits.unsqueeze(1)
        if first_rows is None and frames.shape[0] != 1:
            first_rows = frames.cumsum(0) - frames
    # The shapes bound the workspaces and the grid. Lengths on the host may give a tighter bound.
    known = on_host(name, target_lengths, logits)
    most_labels = max(0, *known) if known else _UNKNOWN
    ends = labels.cumsum(0) if targets.dim() == 1 else None
    return _Batch(logits, moved(targets, logits), frames, labels, ends, first_rows, blank, most_labels)


def _per_sequence(values: Tensor, logits: Tensor, targets: Tensor, starts: Lengths | None) -> Tensor:
    """As in torch, a single utterance without a batch axis gives a scalar."""
    return values.squeeze(0) if logits.dim() == 2 and targets.dim() == 1 and starts is None else values


def ctc_loss(
    logits: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    norm_by_times: bool = False,
    starts: Lengths | None = None,
) -> Tensor:
    """The CTC loss, as `torch.nn.functional.ctc_loss`, of logits or of log-probabilities.

    Args:
        logits: `[T, B, V]`, padded; or `[R, V]`, with the utterances one after another. Any float dtype.
        targets: `[B, L]`, padded; or a vector with the targets one after another. They may not hold the blank.
        input_lengths: The frames of each utterance, as a list or as a tensor on any device.
        target_lengths: The labels of each utterance, likewise.
        blank: The class of the blank.
        reduction: "none", "sum", or "mean", which first divides each loss by its number of labels.
        zero_infinity: Gives 0 for a target that cannot fit, and not infinity. Its gradient is zero either way.
        norm_by_times: Divides an utterance's gradient, but not its loss, by its number of frames.
        starts: For utterances that share streams, the row `t * B + b` of each one's first frame.

    Returns:
        A scalar, or one loss for each utterance. It is float32, or float64 for float64 logits.
    """
    check_reduction("ctc_loss", reduction)
    batch = _batch("ctc_loss", logits, targets, input_lengths, target_lengths, blank, starts)
    losses, _ = _loss(*batch, reduction == "mean", zero_infinity, norm_by_times, expects_backward(logits))
    return _per_sequence(losses, logits, targets, starts) if reduction == "none" else losses.sum()


def ctc_loss_with_grad(
    logits: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    zero_infinity: bool = False,
    *,
    norm_by_times: bool = False,
    starts: Lengths | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The losses of `ctc_loss` and their gradient, with no autograd.

    Args:
        logits, targets, input_lengths, target_lengths, blank, zero_infinity, norm_by_times, starts: as in `ctc_loss`.
        out: receives the two results. The gradient may overwrite `logits`.

    Returns:
        The losses `[B]`, and the gradient of their sum, like `logits`. It is zero in rows that belong to no utterance.
    """
    with torch.no_grad():
        options = blank, zero_infinity, norm_by_times, starts
        losses, backward = ctc_passes(logits, targets, input_lengths, target_lengths, *options, True, out and out[0])
        grad = backward(None, out and (out[1].unsqueeze(1) if logits.dim() == 2 else out[1]))
    return out or (losses, grad.squeeze(1) if logits.dim() == 2 else grad)


def ctc_passes(
    logits: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int,
    zero_infinity: bool,
    norm_by_times: bool,
    starts: Lengths | None,
    save: bool,
    out: Tensor | None,
) -> tuple[Tensor, Callable[[Tensor | None, Tensor | None], Tensor]]:
    """The losses, and for a caller with no autograd their backward pass, which needs `save`.

    That takes the gradient of each loss, or None for ones, and a tensor to write the logits' gradient into, or None.
    """
    batch = _batch("ctc_loss", logits, targets, input_lengths, target_lengths, blank, starts)
    outputs = None if out is None else (out, _new_saved(batch, save))
    losses, saved = _loss(*batch, False, zero_infinity, norm_by_times, save, out=outputs)
    return losses, lambda errs, grad: _grad(errs, saved, *batch, False, norm_by_times, out=grad)


def ctc_align(
    logits: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    *,
    starts: Lengths | None = None,
) -> tuple[Tensor, Tensor]:
    """Forced alignment: the most probable path that spells each target.

    Args:
        logits, targets, input_lengths, target_lengths, blank, starts: as in `ctc_loss`.

    Returns:
        The class of each frame, as int64 `[T, B]` or `[R]`, and each path's log-probability `[B]`. Padding gets the
        class -1. So does all of an utterance whose target cannot fit, and its score is minus infinity.
    """
    path, scores = _align(*_batch("ctc_align", logits, targets, input_lengths, target_lengths, blank, starts))
    return path.squeeze(1) if logits.dim() == 2 else path, _per_sequence(scores, logits, targets, starts)


@_loss.gradient(lambda *args: (*args[:11], args[-1]))
def _(needs: Needs, errs: Tensor, *kept: Any) -> tuple[Tensor]:
    *batch, mean, zero_infinity, norm_by_times, saved = kept
    if saved.numel() == 0:
        _, saved = _loss(batch[0].detach(), *batch[1:], mean, zero_infinity, norm_by_times, True)
    return (_grad(errs, saved, *batch, mean, norm_by_times),)
