"""Layers that keep the width and treat each element alone."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..ops import bare
from .activation import activation_code
from .layer import Errors, Layer, Tensors
from .params import BiasParam
from .weight import Slot


def _weighted_sum(terms: Tensors, factors: Sequence[float], out: Tensor) -> None:
    done = 2 if len(terms) > 1 and factors[0] == 1 else 1
    if done == 2:
        torch.add(terms[0], terms[1], alpha=factors[1], out=out)
    else:
        torch.mul(terms[0], factors[0], out=out)
    for term, factor in zip(terms[done:], factors[done:], strict=True):
        out.add_(term, alpha=factor)


class CombinerLayer(Layer):
    """`sum lambdas[i] * x_i`, of one input `[rows, dim]` for each factor. Each of `copies` outputs gets the sum."""

    native = True
    fusion = "sum"

    def __init__(self, id: str, dim: int, lambdas: Sequence[float] = (1.0, 1.0), *, copies: int = 1) -> None:
        super().__init__(id, [dim] * len(lambdas), [dim] * copies)
        self._expect_ports(None, max(copies, 1))
        self.lambdas = list(lambdas)

    def propagate(self, input: Tensors, output: Tensors) -> None:
        _weighted_sum(input, self.lambdas, output[0])
        for copy in output[1:]:
            copy.copy_(output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        for dx, factor in zip(next_bp_err, self.lambdas, strict=True):
            if dx is not None:
                _weighted_sum(bp_err, [factor] * len(bp_err), dx)


class DuplicateLayer(CombinerLayer):
    """Copies its input `[rows, dim]` to each of `copies` outputs. In a network it costs nothing."""

    fusion = "copy"

    def __init__(self, id: str, dim: int, copies: int = 2) -> None:
        super().__init__(id, dim, [1.0], copies=copies)


class IdentityLayer(DuplicateLayer):
    """Copies its input `[rows, dim]`. In a network it costs nothing."""

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, dim, 1)


class ElemMulLayer(Layer):
    """The elementwise product of two inputs `[rows, dim]`."""

    native = True

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, [dim, dim], dim)

    def propagate(self, input: Tensors, output: Tensors) -> None:
        torch.mul(input[0], input[1], out=output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        for dx, other in zip(next_bp_err, reversed(input), strict=True):
            if dx is not None:
                torch.mul(bp_err[0], other, out=dx)


class _RowLayer(Layer):
    """Its one parameter is a row, frozen by default."""

    def __init__(
        self, id: str, dim: int, *, params: Mapping[str, str] | None = None, frozen: bool | Sequence[str] = True
    ) -> None:
        super().__init__(id, [dim], [dim], params=params, frozen=frozen)


class BiasLayer(_RowLayer):
    """Adds the parameter `bias` to each row of `[rows, dim]`. It is frozen by default."""

    native = True

    def slots(self) -> dict[str, Slot]:
        return {"bias": Slot(1, self.dim_in[0], BiasParam)}

    def propagate(self, input: Tensors, output: Tensors) -> None:
        bare.bias_act(input[0], self.weights["bias"].trans, activation_code("linear"), output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        self.weights["bias"].add_colsum(bp_err[0])
        if next_bp_err[0] is not None:
            next_bp_err[0].copy_(bp_err[0])


class WindowLayer(_RowLayer):
    """Multiplies each row of `[rows, dim]` elementwise by the parameter `window`. It is frozen by default."""

    native = True

    def slots(self) -> dict[str, Slot]:
        return {"window": Slot(1, self.dim_in[0], fill=1.0)}

    def propagate(self, input: Tensors, output: Tensors) -> None:
        torch.mul(input[0], self.weights["window"].trans, out=output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        window = self.weights["window"]
        if not window.frozen:
            window.add_colsum(bp_err[0] * input[0])
        if next_bp_err[0] is not None:
            torch.mul(bp_err[0], window.trans, out=next_bp_err[0])


class DropoutLayer(Layer):
    """In training, zeroes each element of `[rows, dim]` with probability `rate`, and divides the rest by `1 - rate`.

    The mask is a function of the context's seed and step count, so the backward pass draws it again.
    """

    native = True
    in_place = True
    fusion = draws = "dropout"

    def __init__(self, id: str, dim: int, rate: float = 0.5) -> None:
        super().__init__(id, [dim], [dim])
        if not 0 <= rate < 1:
            raise ValueError(f"{self}: the rate must be at least 0 and below 1, not {rate}")
        self.rate = rate

    def propagate(self, input: Tensors, output: Tensors) -> None:
        drop(self, self.rate, input[0], output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            drop(self, self.rate, bp_err[0], next_bp_err[0])


def drop(layer: Layer, rate: float, x: Tensor, out: Tensor, place: str = "") -> None:
    """Dropout in training, and a copy otherwise."""
    if layer.context.training:
        bare.dropout(x, *dropout_mask(layer, rate, place), out)
    elif out is not x:
        out.copy_(x)


def folded_mask(dropout: DropoutLayer | None) -> tuple[float, Tensor | None, int]:
    """`dropout_mask` for a kernel that can do the work of a dropout layer after its own."""
    return dropout_mask(dropout, dropout.rate) if dropout and dropout.context.training else (0.0, None, 0)


def dropout_mask(layer: Layer, rate: float, place: str = "") -> tuple[float, Tensor, int]:
    """The kernels' `rate`, `state` and `salt`. Within a step, a layer gets the same mask for the same `place`."""
    context = layer.context
    return rate, context.random.state, zlib.crc32(f"{context.name or layer.id}{place} {context.run.t}".encode())
