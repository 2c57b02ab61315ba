"""L1 decay, as a proximal step after each update."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .rules import Rule
from .updaters import Numbers, Trainable


class L1Decay:
    """Moves each weight that decays towards 0 by the learning rate times `l1`, and no further than 0."""

    def __init__(self, rule: Rule, weights: Sequence[Trainable], guard: Tensor) -> None:
        self._rates = {weight: weight.rate * rule.rate_of(weight.id) for weight in weights if weight.decays}
        self._guard, self._amount = guard, Numbers(1, guard.device)

    def set(self, amount: float) -> None:
        self._amount.write(amount)

    def apply(self) -> None:
        """Changes nothing unless the guard is finite."""
        amount = torch.where(self._guard.isfinite().all(), self._amount.tensor[0], 0)
        for weight, rate in self._rates.items():
            limit = (rate * amount).to(weight.trans.dtype)
            weight.trans.sub_(weight.trans.clamp(-limit, limit))
            weight.refresh()
