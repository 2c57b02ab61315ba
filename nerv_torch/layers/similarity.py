"""Cosine similarity as a layer."""

from __future__ import annotations

from torch import Tensor

from ..ops import bare
from .layer import Errors, Layer, Tensors


class CosSimLayer(Layer):
    """`scale` times the cosine between the rows of two inputs `[rows, dim]`, as `[rows, 1]`."""

    native = True

    def __init__(self, id: str, dim: int, scale: float = 1.0) -> None:
        super().__init__(id, [dim, dim], [1])
        self.scale = scale

    def propagate(self, input: Tensors, output: Tensors) -> None:
        bare.cos_sim(*input, output[0], self._saved())
        if self.scale != 1:
            output[0].mul_(self.scale)

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        bare.cos_sim_grad(bp_err[0] * self.scale if self.scale != 1 else bp_err[0], *input, self._saved(), *next_bp_err)

    def _saved(self) -> Tensor:
        return self.scratch("saved", 3, self.context.master_dtype)
