"""Layers that join, pick or rescale the columns of each row. Kaldi's nnet1 models need them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..ops import bare
from .context import Context
from .layer import Dims, Errors, Layer, Tensors
from .params import BiasParam, Param
from .weight import Slot


class ConcatLayer(Layer):
    """Puts its inputs, of widths `dim_in`, side by side."""

    native = True

    def __init__(self, id: str, dim_in: Dims) -> None:
        super().__init__(id, dim_in, 1)
        self._expect_ports(None, 1)
        self.dim_out = self._widths(sum(self.dim_in))

    def propagate(self, input: Tensors, output: Tensors) -> None:
        for x, part in zip(input, output[0].split(self.dim_in, 1), strict=True):
            part.copy_(x)

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        for dx, part in zip(next_bp_err, bp_err[0].split(self.dim_in, 1), strict=True):
            if dx is not None:
                dx.copy_(part)


class SelectLayer(Layer):
    """`x[:, columns]`, from `[rows, dim_in]` to `[rows, len(columns)]`. Columns count from 0, and may repeat."""

    native = True

    def __init__(self, id: str, dim_in: int, columns: Sequence[int]) -> None:
        super().__init__(id, [dim_in], [len(columns)])
        if bad := [column for column in columns if not isinstance(column, int) or not 0 <= column < dim_in]:
            raise ValueError(f"{self}: a column is a whole number from 0 to {dim_in - 1}, not {bad[0]!r}")
        self.columns = list(columns)

    def init(self, params: Mapping[str, Param] | None = None, context: Context | None = None) -> None:
        super().init(params, context)
        self._index = torch.tensor(self.columns, device=self.context.device)

    def propagate(self, input: Tensors, output: Tensors) -> None:
        output[0].copy_(input[0].index_select(1, self._index))

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            bare.sum_rows_by_idx(bp_err[0].t(), self._index, next_bp_err[0].t())


class BlockSoftmaxLayer(Layer):
    """A softmax over each group of adjacent columns of `[rows, dim]`. `blocks` are the groups' widths."""

    native = True

    def __init__(self, id: str, dim: int, blocks: Sequence[int]) -> None:
        super().__init__(id, [dim], [dim])
        self.blocks = self._widths(blocks)
        if sum(self.blocks) != dim:
            raise ValueError(f"{self}: the blocks {self.blocks} do not add up to the width {dim}")

    def propagate(self, input: Tensors, output: Tensors) -> None:
        for x, y in zip(input[0].split(self.blocks, 1), output[0].split(self.blocks, 1), strict=True):
            bare.softmax(x, y, None)

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            parts = (matrix.split(self.blocks, 1) for matrix in (bp_err[0], output[0], next_bp_err[0]))
            for err, y, dx in zip(*parts, strict=True):
                bare.softmax_grad(err, y, dx)


class LengthNormLayer(Layer):
    """Scales each row of `[rows, dim]` to a Euclidean length of 1. A row of zeros stays so."""

    native = True

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, [dim], [dim])

    def propagate(self, input: Tensors, output: Tensors) -> None:
        torch.div(input[0], self._lengths(input[0]), out=output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            err, y = bp_err[0], output[0]
            torch.div(err - y * (err * y).sum(1, keepdim=True), self._lengths(input[0]), out=next_bp_err[0])

    @staticmethod
    def _lengths(x: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        return lengths.masked_fill_(lengths == 0, 1)


class ParametricReluLayer(Layer):
    """`alpha * x` where `x [rows, dim]` is positive, and `beta * x` elsewhere.

    The two parameters have a value for each column, and start as a plain ReLU.
    """

    native = True

    def __init__(
        self, id: str, dim: int, *, params: Mapping[str, str] | None = None, frozen: bool | Sequence[str] | None = None
    ) -> None:
        super().__init__(id, [dim], [dim], params=params, frozen=frozen)

    def slots(self) -> dict[str, Slot]:
        return {"alpha": Slot(1, self.dim_in[0], BiasParam, fill=1.0), "beta": Slot(1, self.dim_in[0], BiasParam)}

    def propagate(self, input: Tensors, output: Tensors) -> None:
        torch.mul(input[0], self._slopes(input[0]), out=output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        for slot, side in ("alpha", torch.clamp_min), ("beta", torch.clamp_max):
            if not self.weights[slot].frozen:
                self.weights[slot].add_colsum(bp_err[0] * side(input[0], 0))
        if next_bp_err[0] is not None:
            torch.mul(bp_err[0], self._slopes(input[0]), out=next_bp_err[0])

    def _slopes(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, self.weights["alpha"].trans, self.weights["beta"].trans)
