"""Where losses are added up, on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Totals(NamedTuple):
    """A loss layer's sums: of its `loss`, of the rows that were `correct`, and of the `frames` that had a label.

    On the sequence axis, those rows are sequences.
    """

    loss: float
    correct: int
    frames: int

    @property
    def accuracy(self) -> float:
        """In per cent."""
        return 100 * self.correct / max(self.frames, 1)


class Ledger:
    """The float64 sums of the loss layers with these `names`: `totals` since they were reset, and the latest step's.

    Attributes:
        guard: a value that is NaN for a batch with bad lengths, then `losses`. No update happens unless all are finite.
        sums: `losses`, then `rows`, the count that their mean divides by.
        weighted: the totals of the objective's terms that later layers compute from the losses.
    """

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        step = torch.zeros(max(len(names), 1) + 2, dtype=torch.float64, device=device)
        self.bad_batch, self.losses, self.rows = step[:1], step[1:-1], step[-1:]
        self.guard, self.sums = step[:-1], step[1:]
        self.step_losses = dict(zip(names, self.losses.split(1), strict=False))
        self.totals = {name: step.new_zeros(3) for name in names}
        self.weighted = step.new_zeros(3)
