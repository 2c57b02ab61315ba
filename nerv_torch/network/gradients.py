"""The small gradients of a training step, which are computed together at the end of its backward pass."""

from __future__ import annotations

from torch import Tensor

from ..layers import Weight
from ..ops import bare


class DeferredGradients:
    """Operations list gradients here while the plan is made, and `compute` later fills them all in two launches.

    Nothing else may add to those weights' gradients, or overwrite the listed matrices, during the backward pass.

    Attributes:
        column_sums: for some matrices, a few rows with the same column sums, left by the kernel that wrote the matrix.
    """

    def __init__(self, tf32: bool) -> None:
        self._tf32 = tf32
        self._factors: dict[Weight, tuple[Tensor | None, Tensor]] = {}
        self.column_sums: dict[Tensor, Tensor] = {}

    def __contains__(self, weight: object) -> bool:
        return weight in self._factors

    def __len__(self) -> int:
        return len(self._factors)

    def add(self, weight: Weight, x: Tensor | None, terms: Tensor) -> None:
        """The weight's gradient is `x.T @ terms` or, without `x`, the sum of the rows of `terms`."""
        if not weight.frozen:
            self._factors[weight] = x, terms

    def compute(self) -> None:
        xs, terms = zip(*self._factors.values(), strict=True)
        bare.parameter_gradients(list(xs), list(terms), [weight.blank_grad() for weight in self._factors], self._tf32)
