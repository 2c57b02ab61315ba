"""NERV's update rule."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass
class SGD:
    """With `G` the gradient summed over a mini-batch, each element first clamped to `clip`:

        V = momentum V + G
        W = (W - lrate (1 - momentum) / batch_size * V) * (1 - lrate wcost)

    A bias gets no decay. `batch_size` is the network's unless given here. Any field may change between steps.
    """

    lrate: float
    momentum: float = 0.0
    wcost: float = 0.0
    clip: float | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        self.coefficients(1)

    def coefficients(self, batch_size: int) -> tuple[float, float, float, float]:
        """What the update kernels read: the step, the momentum, the decay factor and the clip."""
        clip = math.inf if self.clip is None else self.clip
        rows = batch_size if self.batch_size is None else self.batch_size
        if not (0 <= self.lrate < math.inf and 0 <= self.wcost < math.inf and 0 <= self.momentum < 1):
            raise ValueError(f"{self} needs a finite lrate >= 0, a finite wcost >= 0 and 0 <= momentum < 1")
        if not (clip > 0 and rows > 0):
            raise ValueError(f"{self} needs a positive clip and batch_size, or None")
        return self.lrate * (1 - self.momentum) / rows, self.momentum, 1 - self.lrate * self.wcost, clip
