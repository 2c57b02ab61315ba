"""Parameters at work: on the device, with their gradient, momentum and low-precision copy."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..ops import bare
from .context import Context
from .padding import padded_shape
from .params import BiasParam, MatrixParam, Param


@dataclass(frozen=True)
class Slot:
    """A parameter that a layer needs. A missing one starts as `fill` plus uniform noise within `spread`."""

    rows: int
    columns: int
    kind: type[Param] = MatrixParam
    spread: float = 0.0
    fill: float | Tensor = 0.0
    frozen: bool = False  # unless the layer's `frozen` argument says otherwise
    operand: bool = False  # products read it as `Weight.operand`, in the activations' dtype
    sparse: bool = False  # the layer gives its gradient through `Weight.add_rows`
    statistic: bool = False  # the forward pass writes it, and the update rule never does

    def draw(self, generator: torch.Generator) -> Tensor:
        return torch.empty(self.rows, self.columns).uniform_(-self.spread, self.spread, generator=generator) + self.fill


def glorot(dim_in: int, dim_out: int) -> float:
    """The spread that keeps the variance of activations and errors about level."""
    return math.sqrt(6 / (dim_in + dim_out))


class Weight:
    """`trans` is the master copy. Gradients add up in `grad` until `update` applies and forgets them."""

    def __init__(self, param: Param, context: Context) -> None:
        self.id, self.kind, self.info = param.id, type(param), param.info
        self.frozen = self._frozen_at_rest = param.frozen
        self.decays = not isinstance(param, BiasParam)
        self.statistic = False
        self.sparse = True  # while every use of it is
        self.uses = 0
        self.shape = len(param.trans), param.trans.shape[1]
        self.trans = context.zeros(*self.shape, context.master_dtype).copy_(param.trans)
        self.copy: Tensor | None = None
        self.pending = False  # whether `accumulator` holds a gradient
        self._context = context

    def use(self, slot: Slot, frozen: bool) -> None:
        self.uses += 1
        self.statistic |= slot.statistic
        self.frozen |= frozen or slot.statistic
        self.sparse &= slot.sparse
        self.decays &= not issubclass(slot.kind, BiasParam)
        if slot.operand and self.copy is None and self._context.dtype != self.trans.dtype:
            self.copy = self._context.zeros(*self.shape).copy_(self.trans)

    @property
    def operand(self) -> Tensor:
        return self.trans if self.copy is None else self.copy

    def refresh(self) -> None:
        """Brings the low-precision copy in line after a write to `trans`."""
        if self.copy is not None:
            self.copy.copy_(self.trans)

    def to_param(self) -> Param:
        values = self.trans.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return self.kind(self.id, values, info=self.info, frozen=self._frozen_at_rest)

    @cached_property
    def velocity(self) -> Tensor:
        return self._context.zeros(*self.shape, self.trans.dtype)

    @property
    def accumulator_shape(self) -> tuple[int, int]:
        """A sparse weight has one more column, which counts the uses of each row."""
        return self.shape[0], self.shape[1] + self.sparse

    @cached_property
    def accumulator(self) -> Tensor:
        """The gradient's memory. A fused step never asks for it."""
        return self._context.zeros(*self.accumulator_shape, self.trans.dtype)

    @property
    def grad(self) -> Tensor:
        """The gradient so far, to read or to add to."""
        if not self.pending:
            self.accumulator.zero_()
            self.pending = True
        return self.accumulator[:, : self.shape[1]]

    @grad.setter
    def grad(self, values: Tensor) -> None:
        self.grad.copy_(values)

    def blank_grad(self) -> Tensor:
        """A matrix to overwrite and pass to `add_grad`. The first is the gradient itself, and costs no addition."""
        first, self.pending = not self.pending, True
        return self.accumulator if first else self.trans.new_empty(self.shape)

    def add_grad(self, grad: Tensor) -> None:
        if grad is not self.accumulator:
            self.grad.add_(grad)

    def add_product(self, x: Tensor, err: Tensor) -> None:
        """Adds `x.T @ err`."""
        if not self.frozen:
            self._context.correlate(x, err, self.accumulator, add=self.pending)
            self.pending = True

    def add_colsum(self, err: Tensor) -> None:
        """Adds the sum of the rows."""
        if not self.frozen:
            bare.colsum(err, total := self.blank_grad())
            self.add_grad(total)

    def add_rows(self, ids: Tensor, err: Tensor, mask: Tensor | None) -> None:
        """Adds row `i` of `err` to row `ids[i]`."""
        if self.frozen:
            return
        bare.update_rows(err, ids, mask, self.grad, self._adding_rule, None)
        if self.sparse:
            bare.update_rows(err.new_ones(len(ids), 1), ids, mask, self.accumulator[:, -1:], self._adding_rule, None)

    @cached_property
    def _adding_rule(self) -> Tensor:
        """A step of -1 with no decay makes the row update a scatter-add that gives the same bits on every run.

        It has no flag, so a gradient that is not finite stays so.
        """
        return torch.tensor([-1, 0, 1, math.inf], dtype=torch.float64, device=self.trans.device)

    def update(self) -> None:
        """Applies the context's rule."""
        if not self.frozen:
            grad = self.grad
            if self.sparse:
                self.update_rows(torch.arange(len(grad), device=grad.device), grad, self.accumulator[:, -1] != 0)
            else:
                self._apply(grad)
        self.pending = False

    def update_by_product(self, x: Tensor, err: Tensor) -> None:
        """Applies the rule to `x.T @ err`, whose memory the next weight's gradient can then have."""
        if not self.frozen:
            grad = self.trans.new_empty(padded_shape(*self.shape, self.trans.dtype))[: self.shape[0], : self.shape[1]]
            self._context.correlate(x, err, grad, add=False)
            self._apply(grad)

    def _apply(self, grad: Tensor) -> None:
        context = self._context
        bare.momentum_update(grad, self.trans, self.velocity, self.copy, context.rule, self.decays, context.guard)

    def update_rows(self, ids: Tensor, err: Tensor, mask: Tensor | None) -> None:
        """Applies the rule, without momentum, to the listed rows alone."""
        bare.update_rows(err, ids, mask, self.trans, self._context.rule, self._context.guard)
