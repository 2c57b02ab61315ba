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
    """A parameter `[rows, columns]` that a layer needs. A missing one starts as `fill`, plus noise within `spread`.

    Args:
        kind: its class. A `BiasParam` gets no weight decay.
        frozen: whether training leaves it alone, unless the layer's `frozen` argument says otherwise.
        operand: GEMMs read it as `Weight.operand`, in the activations' dtype.
        sparse: a step uses only some of its rows, as of an embedding, and marks those in `Weight.row_uses`.
        statistic: the forward pass writes it, and the update rule never does.
        like: a torch module's tensor. The weight starts as this, and is contiguous like it.
    """

    rows: int
    columns: int
    kind: type[Param] = MatrixParam
    spread: float = 0.0
    fill: float | Tensor = 0.0
    frozen: bool = False
    operand: bool = False
    sparse: bool = False
    statistic: bool = False
    like: Tensor | None = None

    def draw(self, generator: torch.Generator) -> Tensor:
        """The values of a new parameter, with the noise from `generator`."""
        if self.like is not None:
            return self.like.detach().reshape(self.rows, self.columns)
        return torch.empty(self.rows, self.columns).uniform_(-self.spread, self.spread, generator=generator) + self.fill


def glorot(dim_in: int, dim_out: int) -> float:
    """The spread that keeps the variance of activations and gradients about level."""
    return math.sqrt(6 / (dim_in + dim_out))


class Weight:
    """A `param` on the device of `context`, with its gradient. `like` is as in `Slot`.

    `trans` is the master copy. Gradients add up in `grad` until an update applies and forgets them.
    """

    def __init__(self, param: Param, context: Context, like: Tensor | None = None) -> None:
        self.id, self.kind, self.info, self.rate = param.id, type(param), param.info, param.rate
        self.frozen = self._frozen_at_rest = param.frozen
        self.decays = not isinstance(param, BiasParam)
        self.statistic = False
        self.sparse = True  # while every use of it is
        self.shape = len(param.trans), param.trans.shape[1]
        self.natural_shape: tuple[int, ...] = self.shape if like is None else tuple(like.shape)
        self._dtype = context.master_dtype if like is None or like.is_floating_point() else like.dtype
        self.storage_shape = padded_shape(*self.shape, self._dtype) if like is None else self.shape
        self._context = context
        self.trans = self.zeros().copy_(param.trans)
        self.copy: Tensor | None = None
        self.pending = False  # whether `accumulator` holds a gradient

    def use(self, slot: Slot, frozen: bool) -> None:
        """Notes that a layer uses this weight for `slot`, and whether it wants it `frozen`."""
        self.statistic |= slot.statistic
        self.frozen |= frozen or slot.statistic
        self.sparse &= slot.sparse
        self.decays &= not issubclass(slot.kind, BiasParam)
        if slot.operand and self.copy is None and self._context.dtype != self.trans.dtype:
            self.copy = self._context.zeros(*self.shape).copy_(self.trans)

    def within(self, storage: Tensor) -> Tensor:
        """The matrix of this weight's shape and layout in `storage`, which has the size of `storage_shape`."""
        return storage.view(self.storage_shape)[: self.shape[0], : self.shape[1]]

    def zeros(self) -> Tensor:
        """A new matrix like `trans`."""
        return self.within(torch.zeros(self.storage_shape, dtype=self._dtype, device=self._context.device))

    @property
    def operand(self) -> Tensor:
        """The values in the activations' dtype, for GEMMs."""
        return self.trans if self.copy is None else self.copy

    def refresh(self) -> None:
        """Brings the low-precision copy in line after a write to `trans`."""
        if self.copy is not None:
            self.copy.copy_(self.trans)

    def to_param(self) -> Param:
        """A copy on the host."""
        values = self.trans.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return self.kind(self.id, values, info=self.info, frozen=self._frozen_at_rest, rate=self.rate)

    @cached_property
    def velocity(self) -> Tensor:
        """The momentum of NERV's rule."""
        return self.zeros()

    @cached_property
    def accumulator(self) -> Tensor:
        """The gradient's memory. A fused step never asks for it."""
        return self.zeros()

    @cached_property
    def row_uses(self) -> Tensor:
        """[rows, 1]: not 0 for each row of a sparse weight that has a part in `grad`."""
        return self.trans.new_zeros(self.shape[0], 1)

    @property
    def grad(self) -> Tensor:
        """The gradient so far, to read or to add to."""
        if not self.pending:
            self.accumulator.zero_()
            if self.sparse:
                self.row_uses.zero_()
            self.pending = True
        return self.accumulator

    @grad.setter
    def grad(self, values: Tensor) -> None:
        self.grad.copy_(values)

    def blank_grad(self) -> Tensor:
        """A matrix to overwrite and pass to `add_grad`. The first is the gradient itself, and costs no addition."""
        first, self.pending = not self.pending, True
        return self.accumulator if first else self.trans.new_empty(self.shape)

    def add_grad(self, grad: Tensor) -> None:
        """Adds `grad`, which has the weight's shape, to the gradient."""
        if grad is not self.accumulator:
            self.grad.add_(grad)

    def add_product(self, x: Tensor, err: Tensor) -> None:
        """Adds `x.T @ err`."""
        if not self.frozen:
            self._context.correlate(x, err, self.accumulator, add=self.pending)
            self.pending = True

    def add_colsum(self, err: Tensor) -> None:
        """Adds the sum of the rows of `err` to the gradient."""
        if not self.frozen:
            bare.colsum(err, total := self.blank_grad())
            self.add_grad(total)
