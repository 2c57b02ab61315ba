"""Update rules. A rule is settings alone: the network holds the momentum, so one rule can serve several networks."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch


@dataclass(kw_only=True)
class Rule:
    """What every rule takes.

    Args:
        clip_norm: the gradient of all the parameters together is scaled down to at most this Euclidean length.
        accumulate: how many mini-batches make one update.
        average: keeps an exponential moving average of the weights, which retains this share at each update.
        l1: after each update, every weight but a bias moves towards 0 by the learning rate times this, and stops at 0.
        rates: factors on the learning rate, by parameter id or by a pattern such as "lstm0_*". The last match counts.
    """

    clip_norm: float | None = None
    accumulate: int = 1
    average: float | None = None
    l1: float = 0.0
    rates: Mapping[str, float] = field(default_factory=dict)

    def check(self) -> None:
        """Raises a ValueError for a setting that is out of range."""
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise ValueError(f"clip_norm must be positive or None, not {self.clip_norm}")
        if not isinstance(self.accumulate, int) or self.accumulate < 1:
            raise ValueError(f"accumulate must be a whole number from 1, not {self.accumulate!r}")
        if self.average is not None and not 0 <= self.average <= 1:
            raise ValueError(f"average must be from 0 to 1, or None, not {self.average}")
        if not 0 <= self.l1 < math.inf:
            raise ValueError(f"l1 must be finite and not negative, not {self.l1}")
        for pattern, rate in self.rates.items():
            if not 0 <= rate < math.inf:
                raise ValueError(f"the rate of {pattern!r} must be finite and not negative, not {rate}")

    def rate_of(self, id: str) -> float:
        """The factor that `rates` gives the parameter `id`."""
        return next((rate for pattern, rate in reversed([*self.rates.items()]) if fnmatchcase(id, pattern)), 1.0)

    def structure(self) -> tuple[Any, ...]:
        """The settings that shape the step. A change in one makes the network plan it again; the others are free."""
        return self.clip_norm is None, self.accumulate, self.average, self.l1 > 0, tuple(self.rates.items())


@dataclass
class SGD(Rule):
    """NERV's rule. With `G` the gradient summed over a mini-batch, each element first clamped to `clip`:

        V = momentum V + G
        W = (W - lrate (1 - momentum) / batch_size * V) * (1 - lrate wcost)

    A bias gets no decay. `batch_size` is the network's, times `accumulate`, unless given here. `clip_norm` bounds
    `G / batch_size`. Any field may change between steps.
    """

    lrate: float
    momentum: float = 0.0
    wcost: float = 0.0
    clip: float | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        super().check()
        if not (0 <= self.lrate < math.inf and 0 <= self.wcost < math.inf and 0 <= self.momentum < 1):
            raise ValueError(f"{self} needs a finite lrate >= 0, a finite wcost >= 0 and 0 <= momentum < 1")
        if not all(value is None or value > 0 for value in (self.clip, self.batch_size)):
            raise ValueError(f"{self} needs a positive clip and batch_size, or None")

    def divisor(self, batch_size: int) -> int:
        """What the summed gradient is divided by, in a network of that `batch_size`."""
        return batch_size * self.accumulate if self.batch_size is None else self.batch_size

    def coefficients(self, batch_size: int, rate: float = 1.0) -> tuple[float, float, float, float]:
        """What the update kernels read: the step, the momentum, the decay factor and the clip.

        They are for a network of that `batch_size`, and a parameter whose learning rate has the factor `rate`.
        """
        lrate, clip = self.lrate * rate, math.inf if self.clip is None else self.clip
        return lrate * (1 - self.momentum) / self.divisor(batch_size), self.momentum, 1 - lrate * self.wcost, clip


class Optimizer(Rule):
    """Updates with `kind`, any `torch.optim` class, on the mean loss over the rows that have a label.

    `lr` and `options` go to that class, and the other arguments are those of `Rule`. `lr` may change between steps at
    no cost.
    """

    def __init__(
        self,
        kind: type[torch.optim.Optimizer],
        lr: float | None = None,
        *,
        clip_norm: float | None = None,
        accumulate: int = 1,
        average: float | None = None,
        l1: float = 0.0,
        rates: Mapping[str, float] | None = None,
        **options: Any,
    ) -> None:
        if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
            raise TypeError(f"Optimizer takes a class such as torch.optim.AdamW, not {kind!r:.80}")
        closure = inspect.signature(kind.step).parameters.get("closure")
        if kind is torch.optim.SparseAdam or (closure and closure.default is closure.empty):
            raise ValueError(f"{kind.__name__} cannot step on one dense gradient; use it with a NetworkModule")
        super().__init__(clip_norm=clip_norm, accumulate=accumulate, average=average, l1=l1, rates=dict(rates or {}))
        self.kind, self.options = kind, options
        self.lr: float = self.defaults(**({} if lr is None else {"lr": lr}))["lr"]
        self.check()

    @property
    def lrate(self) -> float:
        """`lr`, under the name that `SGD` gives it."""
        return self.lr

    @lrate.setter
    def lrate(self, value: float) -> None:
        self.lr = value

    def defaults(self, **more: Any) -> dict[str, Any]:
        """All the options of the torch class, given ours and `more`. The class checks them."""
        return self.kind([torch.zeros(1, 1, device="cpu")], **self.options, **more).defaults

    def check(self) -> None:
        super().check()
        if not 0 <= self.lr < math.inf:
            raise ValueError(f"lr must be finite and not negative, not {self.lr}")

    def structure(self) -> tuple[Any, ...]:
        return *super().structure(), self.kind, dict(self.options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Optimizer) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Optimizer({self.kind.__name__}, lr={self.lr}, {self.options})"
