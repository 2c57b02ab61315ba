"""The transducer (RNN-T) loss of given logits."""

from __future__ import annotations

from typing import Any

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
)

Transcripts = tuple[Tensor, Tensor, Tensor]
TRANSCRIPTS = "Tensor targets, Tensor logit_lengths, Tensor target_lengths"

# csrc/trellis/transducer_loss.cpp describes these three, and `nodes`, which passes between them.
write_arcs = kernel("transducer_arcs", f"Tensor logits, int first_frame, int blank, {TRANSCRIPTS}, Tensor(a!) nodes")
write_losses = kernel(
    "transducer_loss", f"int classes, bool for_gradient, {TRANSCRIPTS}, Tensor(a!) losses, Tensor(b!) nodes"
)
_GRAD = f"Tensor? errs, Tensor nodes, Tensor logits, int first_frame, int blank, {TRANSCRIPTS}, float limit"
_grad = Op("transducer_loss_grad", _GRAD, lambda errs, nodes, logits, *_: gradient_like(logits))
write_gradient = _grad.write


def _outputs(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    dtype = sum_dtype(logits)
    return logits.new_empty(logits.shape[0], dtype=dtype), logits.new_empty((*logits.shape[:3], 4), dtype=dtype)


def _write(logits: Tensor, blank: int, *args: Any) -> None:
    *transcripts, _, save, losses, nodes = args
    write_arcs(logits, 0, blank, *transcripts, nodes)
    write_losses(logits.shape[3], save, *transcripts, losses, nodes)


_loss = Op(
    "transducer_loss",
    f"Tensor logits, int blank, {TRANSCRIPTS}, float limit, bool save",
    _outputs,
    outputs=("losses", "nodes"),
    write=_write,
)


def transcripts_of(
    name: str, scores: Tensor, columns: int, targets: Tensor, logit_lengths: Lengths, target_lengths: Lengths
) -> Transcripts:
    """Checked, and on the device of `scores`. The targets are cut or padded to `columns - 1`, which is U."""
    frames, labels = device_lengths(name, logit_lengths, scores), device_lengths(name, target_lengths, scores)
    count = scores.shape[0]
    if frames.shape[0] != count or labels.shape[0] != count:
        raise RuntimeError(f"{name}: expected {count} lengths of each kind, got {len(frames)} and {len(labels)}")
    if columns == 0 or targets.dim() != 2 or targets.shape[0] != count:
        raise RuntimeError(f"{name}: targets {list(targets.shape)} do not fit {count} lattices with U + 1 = {columns}")
    if targets.shape[1] != columns - 1:  # A length that reaches into the added padding meets a bad label.
        targets = torch.nn.functional.pad(targets, (0, columns - 1 - targets.shape[1]), value=-1)
    return moved(targets, scores), frames, labels


def class_of_blank(name: str, blank: int, classes: int) -> int:
    """A negative blank counts from the last class."""
    if not -classes <= blank < classes:
        raise RuntimeError(f"{name}: the blank {blank} is outside [{-classes}, {classes})")
    return blank + classes if blank < 0 else blank


def _arguments(logits: Tensor, blank: int, *transcripts: Any) -> tuple[Any, ...]:
    name = "transducer_loss"
    if logits.dim() != 4:
        raise RuntimeError(f"{name}: expected logits [B, T, U + 1, V], got {list(logits.shape)}")
    blank = class_of_blank(name, blank, int(logits.shape[3]))
    return logits, blank, *transcripts_of(name, logits, logits.shape[2], *transcripts)


def transducer_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = -1,
    reduction: str = "mean",
    *,
    clamp: float = -1,
) -> Tensor:
    """The transducer loss, as `torchaudio.functional.rnnt_loss`.

    Args:
        logits: `[B, T, U + 1, V]`, the joiner's output, of any float dtype. Padding is not read.
        targets: `[B, U]`, padded.
        logit_lengths: The frames of each utterance, as a list or as a tensor on any device.
        target_lengths: The labels of each utterance, likewise.
        blank: The class of the blank. A negative one counts from the end.
        reduction: "none", "sum", or "mean" over the utterances.
        clamp: If positive, the gradient of each utterance's loss is clamped to `[-clamp, clamp]`.

    Returns:
        A scalar, or `[B]`. It is float32, or float64 for float64 logits.
    """
    check_reduction("transducer_loss", reduction)
    arguments = _arguments(logits, blank, targets, logit_lengths, target_lengths)
    losses, _ = _loss(*arguments, float(clamp), expects_backward(logits))
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def transducer_loss_with_grad(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = -1,
    *,
    clamp: float = -1,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The losses `[B]` of `transducer_loss`, and the gradient of their sum, like `logits`. There is no autograd.

    Args:
        logits, targets, logit_lengths, target_lengths, blank, clamp: as in `transducer_loss`.
        out: receives the two results. The gradient may overwrite `logits`, which halves the memory.
    """
    with torch.no_grad():
        logits, *rest = _arguments(logits, blank, targets, logit_lengths, target_lengths)
        losses, nodes = _loss(logits, *rest, float(clamp), True, out=out and (out[0], _outputs(logits)[1]))
        return losses, _grad(None, nodes, logits, 0, *rest, float(clamp), out=out and out[1])


@_loss.gradient(lambda *args: (*args[:7], args[-1]))
def _(needs: Needs, errs: Tensor, logits: Tensor, *kept: Any) -> tuple[Tensor]:
    *rest, saved, nodes = kept
    if not saved:
        _, nodes = _loss(logits.detach(), *rest, True)
    return (_grad(errs, nodes, logits, 0, *rest),)
