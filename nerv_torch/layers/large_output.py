"""Losses over very many classes. Each holds the output weights, and takes the place of `affine` and `softmax_ce`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from ..ops import bare
from ..ops.selected import tree_depth, tree_log_probs
from .context import Context
from .elementwise import dropout_mask
from .layer import Errors, Layer, Tensors, as_ids
from .loss import LossLayer
from .params import Param
from .row_sparse import RowSparseLayer, table_slots
from .weight import Slot, Weight

_LOGITS_AT_ONCE = 1 << 27


class DecisionLossLayer(RowSparseLayer, LossLayer):
    """Turns each label into `decisions` binary decisions, each scored by a row of `ltp` and of `bp`.

    The inputs are `x [rows, dim]`, the class ids and, if `weighted`, a factor on each row's loss.
    """

    native, fusion = True, "decisions"
    id_ports = (2,)
    decisions: int
    _shifts: Tensor | None = None  # by id: what is taken from the score of a decision

    def __init__(
        self,
        id: str,
        dim: int,
        *,
        num_classes: int,
        weighted: bool = False,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, [dim, 1, 1] if weighted else [dim, 1], 1, params=params, frozen=frozen)
        (self.num_classes,), self.targets = self._widths(num_classes), (2, 3)
        if num_classes < 2:
            raise ValueError(f"{self} needs at least 2 classes")

    def classes(self) -> dict[int, int]:
        return {2: self.num_classes}

    def scorer(self) -> Layer:
        return _Scorer(self)

    def predictions(self, input: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return self.logits(input[0], self.weights, self.context), input[1]

    def logits(self, x: Tensor, weights: Mapping[str, Weight], context: Context) -> Tensor:
        """`[rows, num_classes]`, whose softmax is the model's distribution."""
        scores = weights["bp"].trans.t().repeat(len(x), 1)
        bare.gemm(x.to(scores.dtype), weights["ltp"].trans.t(), scores, 1.0, 1.0, context.precision in ("tf32", "bf16"))
        return scores

    def propagate(self, input: Tensors, output: Tensors) -> None:
        self.decide(input)
        self.score(input, output)
        self.count(output)

    # The parts, between which a plan starts the sort on a side stream

    def decide(self, input: Tensors) -> None:
        """Finds the rows of the table that each label needs."""
        context, shape = self.context, (len(input[0]), self.decisions)
        self._ids = torch.empty(shape, dtype=torch.int32, device=context.device)
        self._signs = torch.empty_like(self._ids, dtype=context.master_dtype)
        self._decide(as_ids(input[1]), self._ids, self._signs)

    def score(self, input: Tensors, output: Tensors) -> None:
        """Gives the losses."""
        losses = self._losses(output[0])
        self._grad = self._score(input[0], as_ids(input[1]), losses)
        if input[2:]:
            self._plain_losses = losses.clone()
            losses.mul_(input[2][:, 0])
        self._publish(losses, output[0])

    def count(self, output: Tensors) -> None:
        """Adds the losses that `score` gave for `output` to the totals."""
        self.tally(self._losses(output[0]))

    def pass_gradient(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors) -> None:
        self._factors = self._grad
        for factor in (*bp_err, *input[2:]):
            self._factors = self._factors * factor
        super().pass_gradient(bp_err, next_bp_err, input)
        if next_bp_err[2:] and next_bp_err[2] is not None:
            next_bp_err[2].copy_(self._plain_losses[:, None] * (bp_err[0] if bp_err else 1))

    def selection(self, input: Tensors) -> Tensor:
        return self._ids

    def terms(self, bp_err: Tensors, input: Tensors) -> tuple[Tensor | None, Tensor]:
        return self._factors, input[0]

    def _decide(self, labels: Tensor, ids: Tensor, signs: Tensor) -> None:
        raise NotImplementedError

    def _valid_ids(self, input: Tensors) -> Tensor:
        return self._ids

    def _score(self, x: Tensor, labels: Tensor, losses: Tensor) -> Tensor:
        """Fills `losses`, and returns their gradients for the scores of the rows `_ids`."""
        scores, grad = losses.new_empty(2, *self._ids.shape)
        bare.dot_selected(x, self.weights["ltp"].trans, self.weights["bp"].trans, self._ids, scores)
        bare.decision_losses(scores, self._ids, self._signs, self._shifts, losses, grad)
        return grad


class HSigmoidLayer(DecisionLossLayer):
    """`ops.hsigmoid_loss`: the exact negative log-probability under a binary tree with `num_classes` leaves.

    The inputs are `x [rows, dim]`, the class ids and, if `weighted`, a factor on each row's loss.
    """

    def slots(self) -> dict[str, Slot]:
        return table_slots(self.num_classes - 1, self.dim_in[0])

    @property
    def decisions(self) -> int:  # type: ignore[override]
        """The depth of the tree."""
        return tree_depth(self.num_classes)

    def logits(self, x: Tensor, weights: Mapping[str, Weight], context: Context) -> Tensor:
        return tree_log_probs(super().logits(x, weights, context))

    def _decide(self, labels: Tensor, ids: Tensor, signs: Tensor) -> None:
        bare.hsigmoid_paths(labels, self.context.axis.scored, self.num_classes, ids, signs)


class NCELayer(DecisionLossLayer):
    """Noise-contrastive estimation: tells each label from `samples` classes that its row draws from the `noise`.

    The inputs are `x [rows, dim]`, ids below `num_classes` and, if `weighted`, a factor on each row's loss. In
    evaluation its loss is the cross-entropy of the full softmax.

    Args:
        noise: "uniform"; "zipf", which is `log((c + 2) / (c + 1))` and suits classes listed from the commonest down; or
            a positive number for each class, such as its count. New biases are the logarithms of its probabilities.
    """

    draws = "dropout"

    def __init__(
        self,
        id: str,
        dim: int,
        *,
        num_classes: int,
        samples: int = 10,
        noise: Literal["uniform", "zipf"] | Sequence[float] = "uniform",
        weighted: bool = False,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim, num_classes=num_classes, weighted=weighted, params=params, frozen=frozen)
        self.decisions = 1 + self._widths(samples)[0]
        ranks = torch.arange(1, num_classes + 1, dtype=torch.float64, device="cpu")
        named = {"uniform": torch.ones_like(ranks), "zipf": ranks.reciprocal().log1p()}
        shares = named.get(noise) if isinstance(noise, str) else torch.as_tensor(noise).to(ranks)
        if shares is None or shares.shape != ranks.shape or not ((shares > 0) & shares.isfinite()).all():
            raise ValueError(f"{self}: noise is 'uniform', 'zipf' or {num_classes} positive numbers, not {noise!r:.80}")
        self.noise = shares / shares.sum()

    def slots(self) -> dict[str, Slot]:
        return table_slots(self.num_classes, self.dim_in[0], self.noise.log())

    def init(self, params: Mapping[str, Param] | None = None, context: Context | None = None) -> None:
        super().init(params, context)
        context = self.context
        self._cumulative = self.noise.cumsum(0).to(context.device)
        self._shifts = (self.noise * (self.decisions - 1)).log().to(context.device, context.master_dtype)

    def _decide(self, labels: Tensor, ids: Tensor, signs: Tensor) -> None:
        _, state, salt = dropout_mask(self, 0)
        bare.nce_samples(labels, self.context.axis.scored, self._cumulative, state, salt, ids, signs)

    def _score(self, x: Tensor, labels: Tensor, losses: Tensor) -> Tensor:
        context, scored = self.context, self.context.axis.scored
        if context.training:
            return super()._score(x, labels, losses)
        # For a backward pass every class is one that was used. Without one, the logits of a few rows at a time will do.
        keeps = context.run.differentiable
        rows = max(len(x) if keeps else _LOGITS_AT_ONCE // self.num_classes, 1)
        for part, ids, mask, out in zip(*(each.split(rows) for each in (x, labels, scored, losses)), strict=True):
            logits = self.logits(part, self.weights, context)
            bare.softmax_ce_with_grad(logits, ids, mask, out, torch.empty_like(ids), logits if keeps else None)
        every = torch.arange(self.num_classes if keeps else 0, dtype=torch.int32, device=x.device)
        self._ids = torch.where(scored[:, None], every, -1)
        return logits if keeps else losses


class _Scorer(Layer):
    """What stands for the loss in a network that predicts. It has the same parameters, and outputs the logits."""

    native = True

    def __init__(self, loss: DecisionLossLayer) -> None:
        super().__init__(loss.id, loss.dim_in[0], loss.num_classes, params=loss.param_ids, frozen=True)
        self._loss = loss

    def __repr__(self) -> str:
        return repr(self._loss)

    def slots(self) -> dict[str, Slot]:
        return self._loss.slots()

    def propagate(self, input: Tensors, output: Tensors) -> None:
        output[0].copy_(self._loss.logits(input[0], self.weights, self.context))
