"""Layers that output each row's loss, and keep totals of it on the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..ops import bare, raise_faults
from .context import Context
from .layer import Errors, Layer, as_ids
from .ledger import Ledger, Totals
from .params import Param


class LossLayer(Layer):
    """Its one output is a column of losses. A subclass passes them to `tally`.

    A network minimises the sum of these, and leaves the weights alone in a step where that is not finite.
    """

    whole_chunk = True
    targets: tuple[int, ...] = (2,)
    token_ports: tuple[int, ...] = ()  # those of them that are transcripts, on a token axis
    reads_logits = True  # whether the softmax of its first input gives class posteriors

    def init(self, params: Mapping[str, Param] | None = None, context: Context | None = None) -> None:
        super().init(params, context)
        name = self.context.name or self.id
        ledger = self.context.ledger or Ledger([name], self.context.device)
        self.totals, self.step_loss = ledger.totals[name], ledger.step_losses[name]

    def metrics(self, totals: Totals) -> dict[str, float]:
        """What the trainer reports from `totals`, besides the mean loss. A schedule can follow "accuracy"."""
        return {}

    def predictions(self, input: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """What evaluators score after a forward pass: the class scores, and the labels. Both have the input's rows."""
        return input[0], input[1]

    def scorer(self) -> Layer | None:
        """For a loss that holds the output weights: the layer that makes class scores of its first input."""
        return None

    def tally(self, loss: Tensor, argmax: Tensor | None = None, labels: Tensor | None = None) -> None:
        """Adds the valid rows of `loss [rows]` to the totals, and counts those where `argmax` equals `labels`."""
        bare.tally(
            loss.reshape(-1).to(self.context.master_dtype),
            argmax,
            labels,
            self.context.axis.scored,
            self.totals,
            self.step_loss,
        )

    def read_totals(self) -> Totals:
        """Waits for the device."""
        loss, correct, frames = self.totals.tolist()
        raise_faults()
        return Totals(loss, int(correct), int(frames))

    @property
    def total_frames(self) -> int:
        """How many rows with a label it has seen."""
        return self.read_totals().frames

    def _losses(self, output: Tensor) -> Tensor:
        """A vector for the losses, in full precision: the output itself where that will do."""
        dtype = self.context.master_dtype
        return output[:, 0] if output.dtype == dtype and output.is_contiguous() else self.scratch("loss", None, dtype)

    def _clear_unscored(self, matrix: Tensor) -> None:
        bare.mask_rows(matrix, self.context.axis.scored, 0.0, matrix)

    def _publish(self, losses: Tensor, output: Tensor) -> None:
        if losses.data_ptr() != output.data_ptr():
            output[:, 0].copy_(losses)


class SoftmaxCELayer(LossLayer):
    """The cross-entropy `-sum y log softmax(x)` of the logits `x [rows, dim]`, as `[rows, 1]`.

    The second input is `y [rows, dim]` or, if `compressed`, a column of class ids. `label_smoothing` is torch's: that
    share of `y` is spread evenly over the classes.
    """

    native = True
    fusion = "softmax_ce"

    def __init__(self, id: str, dim: int, compressed: bool = False, *, label_smoothing: float = 0.0) -> None:
        super().__init__(id, [dim, 1 if compressed else dim], 1)
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"{self}: label_smoothing must be from 0 to 1, not {label_smoothing}")
        self.compressed, self.label_smoothing = compressed, label_smoothing
        self.id_ports = (2,) if compressed else ()

    def classes(self) -> dict[int, int]:
        return {2: self.dim_in[0]}

    def metrics(self, totals: Totals) -> dict[str, float]:
        return {"accuracy": totals.accuracy}

    @property
    def total_ce(self) -> float:
        """The sum of the losses so far."""
        return self.read_totals().loss

    @property
    def total_correct(self) -> int:
        """How many rows so far had their label as the best class."""
        return self.read_totals().correct

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        self.score(input, output[0], None)
        self.count(input, output[0])

    def back_propagate(
        self, bp_err: Sequence[Tensor], next_bp_err: Errors, input: Sequence[Tensor], output: Sequence[Tensor]
    ) -> None:
        weight = bp_err[0] if bp_err else None
        dx, dy = [*next_bp_err, None][:2]
        if dx is not None:
            self.score(input, output[0], dx)
        if dy is not None and self.compressed:
            dy.zero_()
        elif dy is not None:
            self._clear_unscored(torch.mul(input[0].log_softmax(1), self.label_smoothing - 1, out=dy))
        for err in (dx, None if self.compressed else dy):
            if err is not None and weight is not None:
                err.mul_(weight)

    def score(self, input: Sequence[Tensor], output: Tensor, grad: Tensor | None) -> None:
        """Writes the losses of `input` into `output` and, in the same pass, the logits' gradient into `grad`."""
        losses, labels, share = self._losses(output), self._labels(input), self.label_smoothing
        logits, scored = input[0], self.context.axis.scored
        if share and self.compressed:
            bare.smoothed_ce_with_grad(logits, labels, scored, share, losses, self._argmax, grad)
        else:
            if share:
                labels = labels.to(self.context.master_dtype) * (1 - share) + share / self.dim_in[0]
            bare.softmax_ce_with_grad(logits, labels, scored, losses, self._argmax, grad)
        self._publish(losses, output)

    def count(self, input: Sequence[Tensor], output: Tensor) -> None:
        """Adds to the totals what `score(input, output, ...)` found."""
        self.tally(self._losses(output), self._argmax, self._labels(input) if self.compressed else input[1].argmax(1))

    def _labels(self, input: Sequence[Tensor]) -> Tensor:
        return as_ids(input[1]) if self.compressed else input[1]

    @property
    def _argmax(self) -> Tensor:
        return self.scratch("argmax", None, torch.int64)


class MSELayer(LossLayer):
    """Each row's mean of `(x1 - x2)^2`, from two inputs `[rows, dim]` to `[rows, 1]`."""

    native = True
    reads_logits = False

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, [dim, dim], 1)

    @property
    def total_mse(self) -> float:
        """The sum of the losses so far."""
        return self.read_totals().loss

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        difference, losses = self._difference.copy_(input[0]).sub_(input[1]), self._losses(output[0])
        self._clear_unscored(difference)
        torch.mean(difference.square(), 1, out=losses)
        self._publish(losses, output[0])
        self.tally(losses)

    def back_propagate(
        self, bp_err: Sequence[Tensor], next_bp_err: Errors, input: Sequence[Tensor], output: Sequence[Tensor]
    ) -> None:
        weight = bp_err[0] if bp_err else None
        weighted = self._difference if weight is None else self._difference * weight
        for err, factor in zip(next_bp_err, (2, -2), strict=False):
            if err is not None:
                torch.mul(weighted, factor / self.dim_in[0], out=err)

    @property
    def _difference(self) -> Tensor:
        return self.scratch("difference", self.dim_in[0], self.context.master_dtype)
