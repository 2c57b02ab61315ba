"""The moving average of the weights."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .updaters import Trainable


class Average:
    """Retains the share `retained` of itself at each update. An update is one `advance`, then `add` for each weight.

    It starts as the plain mean of the weights so far, so that the first ones do not linger in it.
    """

    def __init__(self, weights: Sequence[Trainable], retained: float) -> None:
        self._least_share = 1 - retained
        self._means = {weight: weight.zeros().copy_(weight.trans) for weight in weights}
        self._count, self._share = weights[0].trans.new_zeros(2)

    def advance(self) -> None:
        self._count.add_(1)
        torch.clamp(self._count.reciprocal(), min=self._least_share, out=self._share)

    def add(self, weight: Trainable) -> None:
        self._means[weight].lerp_(weight.trans, self._share)

    def swap(self) -> None:
        """Exchanges the weights with their averages."""
        for weight, mean in self._means.items():
            latest = weight.trans.clone()
            weight.trans.copy_(mean)
            mean.copy_(latest)

    def state_dict(self) -> dict[str, Tensor]:
        return {"<averaged>": self._count, **{f"<average>/{w.id}": mean for w, mean in self._means.items()}}
