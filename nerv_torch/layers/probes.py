"""Layers that pass their input on unchanged, and act on what flows through them."""

from __future__ import annotations

import sys

import torch
from torch import Tensor

from .layer import Errors, Layer, Tensors


class ClipGradientLayer(Layer):
    """Passes `[rows, dim]` on, and clamps each element of its gradient to `[-threshold, threshold]`.

    Put it after the layer to protect.
    """

    native = in_place = True

    def __init__(self, id: str, dim: int, threshold: float) -> None:
        super().__init__(id, dim, dim)
        if not threshold > 0:
            raise ValueError(f"{self}: the threshold must be positive, not {threshold}")
        self.threshold = threshold

    def propagate(self, input: Tensors, output: Tensors) -> None:
        output[0].copy_(input[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            torch.clamp(bp_err[0], -self.threshold, self.threshold, out=next_bp_err[0])


class PrintLayer(Layer):
    """Passes `[rows, dim]` on, and prints a summary of the valid rows' `values` and `gradients` on stderr.

    It prints the first `rows` rows too. It waits for the device, so a network that has one uses no CUDA graph.
    """

    def __init__(self, id: str, dim: int, *, values: bool = True, gradients: bool = False, rows: int = 4) -> None:
        super().__init__(id, dim, dim)
        self.values, self.gradients, self.rows = values, gradients, rows

    def propagate(self, input: Tensors, output: Tensors) -> None:
        output[0].copy_(input[0])
        if self.values:
            self._print("values", input[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            next_bp_err[0].copy_(bp_err[0])
        if self.gradients:
            self._print("gradients", bp_err[0])

    def _print(self, what: str, matrix: Tensor) -> None:
        if len(valid := matrix[self.context.mask].double().cpu()):
            summary = f"min {valid.min():.4g}, mean {valid.mean():.4g}, max {valid.max():.4g}"
            title = f"{self.context.name or self.id}: {what} of {len(valid)} rows, {summary}"
            print(title, *valid[: self.rows].numpy().round(6), sep="\n  ", file=sys.stderr)
