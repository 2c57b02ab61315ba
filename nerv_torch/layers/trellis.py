"""Losses over whole sequences: CTC and the linear-chain CRF. They read the packed streams where they lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..decode import greedy_search
from ..ops.trellis.crf import crf_decode, crf_passes
from ..ops.trellis.ctc import ctc_passes
from .axis import Axis
from .layer import Errors, as_ids
from .ledger import Totals
from .loss import LossLayer
from .params import Param
from .weight import Slot


class SequenceLossLayer(LossLayer):
    """Outputs one loss for each sequence, on the sequence axis. Its totals count frames, so their mean is a frame's."""

    finds_sequences = True
    id_ports = (2,)
    look_ahead = math.inf
    _backward: Callable[..., Any]  # of the latest forward pass

    def output_axis(self, axis: Axis) -> Axis:
        if axis.per_sequence:
            raise ValueError(f"{self} scores frames, but its input has one row for each sequence")
        return axis.sequences()

    def classes(self) -> dict[int, int]:
        return {2: self.dim_in[0]}

    def best_path(self, scores: Tensor, params: Mapping[str, Param]) -> Tensor:
        """The int64 ids that one sequence's `[frames, classes]` stand for. `params` are those of the model."""
        raise NotImplementedError

    def _report(
        self, losses: Tensor, lasts: Tensor, output: Tensor, path: Tensor | None = None, labels: Tensor | None = None
    ) -> None:
        """Writes the output, and adds each loss to the totals as that of its sequence's last frame."""
        output[:, 0].copy_(losses)
        by_frame = self.scratch("loss", None, losses.dtype).zero_().index_add_(0, lasts, losses)
        self.tally(by_frame, path, labels)

    def _spans(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each sequence's first row, its frames and its last row. That has a label even under a target delay."""
        axis = self.context.axis
        starts, frames = axis.spans()
        return starts, frames, torch.add(starts, (frames - 1).clamp_(min=0), alpha=axis.streams)

    def _errors(self, bp_err: Sequence[Tensor]) -> Tensor | None:
        return bp_err[0][:, 0].to(self.context.master_dtype) if bp_err else None


class CTCLayer(SequenceLossLayer):
    """`ops.ctc_loss` of the logits `[rows, dim]` and a transcript on the token axis.

    Args:
        blank: the class of the blank. It may count from the end: Paddle's is -1.
        zero_infinity: a target that cannot fit costs 0. Otherwise its loss is infinite, and the step changes no weight.
        norm_by_times: divides an utterance's gradient, but not its loss, by its number of frames.
    """

    native = True
    token_ports = (2,)

    def __init__(
        self, id: str, dim: int, *, blank: int = 0, zero_infinity: bool = False, norm_by_times: bool = False
    ) -> None:
        super().__init__(id, [dim, 1], 1)
        if not isinstance(blank, int) or not -dim <= blank < dim:
            raise ValueError(f"{self}: the blank must be one of its {dim} classes, not {blank!r}")
        self.blank, self.zero_infinity, self.norm_by_times = blank % dim, zero_infinity, norm_by_times

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        context = self.context
        if not context.input_axes:
            raise RuntimeError(f"{self} runs only in a Network; alone, use nerv_torch.ops.ctc_loss_with_grad")
        tokens, (starts, frames, lasts) = context.input_axes[1], self._spans()
        batch = context.axis.grid(input[0]), tokens.grid(input[1][:, 0]).t(), frames, tokens.lengths
        options = self.blank, self.zero_infinity, self.norm_by_times, starts
        losses, self._backward = ctc_passes(*batch, *options, context.run.differentiable, None)
        self._report(losses, lasts, output[0])

    def back_propagate(
        self, bp_err: Sequence[Tensor], next_bp_err: Errors, input: Sequence[Tensor], output: Sequence[Tensor]
    ) -> None:
        if next_bp_err[0] is not None:
            self._backward(self._errors(bp_err), self.context.axis.grid(next_bp_err[0]))

    def predictions(self, input: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The labels are each sequence's tokens, filled up with blanks."""
        axis, tokens = self.context.axis, self.context.input_axes[1]
        stream = axis.number.clamp(max=axis.sequences().steps - 1) * axis.streams + axis.stream_numbers
        place = axis.times - axis.begin
        labels = tokens.grid(input[1][:, 0])[place.clamp(max=tokens.steps - 1), stream]
        return input[0], torch.where(place < tokens.lengths[stream], labels, self.blank).view(-1, 1)

    def best_path(self, scores: Tensor, params: Mapping[str, Param]) -> Tensor:
        """Each frame's best class, with repeats merged and then blanks dropped."""
        return torch.from_numpy(greedy_search(scores, self.blank).ids)


class CRFLayer(SequenceLossLayer):
    """`ops.crf_loss` of the emissions `[rows, dim]` and a tag for each frame. Its accuracy is that of the best path.

    The slot `transitions` is `[dim + 2, dim]`: the start scores, the end scores, and then the scores from each tag.
    """

    native = True
    reads_logits = False

    def __init__(
        self, id: str, dim: int, *, params: Mapping[str, str] | None = None, frozen: bool | Sequence[str] | None = None
    ) -> None:
        super().__init__(id, [dim, 1], 1, params=params, frozen=frozen)

    def slots(self) -> dict[str, Slot]:
        return {"transitions": Slot(self.dim_in[0] + 2, self.dim_in[0], spread=0.1)}

    def metrics(self, totals: Totals) -> dict[str, float]:
        return {"accuracy": totals.accuracy}

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        axis, transitions, (starts, frames, lasts) = self.context.axis, self.weights["transitions"].trans, self._spans()
        emissions, tags, mask = axis.grid(input[0]), as_ids(input[1]), axis.grid(axis.scored)
        layout, save = (frames, starts, mask), self.context.run.differentiable
        losses, self._backward = crf_passes(emissions, axis.grid(tags), transitions, layout, save, None)
        crf_decode(emissions, transitions, lengths=frames, starts=starts, mask=mask, out=axis.grid(self._path))
        self._report(losses, lasts, output[0], self._path, tags)

    def back_propagate(
        self, bp_err: Sequence[Tensor], next_bp_err: Errors, input: Sequence[Tensor], output: Sequence[Tensor]
    ) -> None:
        weight, dx = self.weights["transitions"], next_bp_err[0]
        dx = self.scratch("unread", self.dim_in[0]) if dx is None else dx
        grad = torch.empty_like(weight.trans) if weight.frozen else weight.blank_grad()
        self._backward(self._errors(bp_err), (self.context.axis.grid(dx), grad))
        if not weight.frozen:
            weight.add_grad(grad)

    def predictions(self, input: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The scores are 1 for the tag on the best path, and 0 for the others."""
        return torch.zeros_like(input[0]).scatter_(1, self._path.clamp(min=0)[:, None], 1), input[1]

    def best_path(self, scores: Tensor, params: Mapping[str, Param]) -> Tensor:
        """Viterbi's tag for each frame."""
        return crf_decode(scores, params[self.slot_ids()["transitions"]].trans.to(scores))

    @property
    def _path(self) -> Tensor:
        return self.scratch("path", None, torch.int64)
