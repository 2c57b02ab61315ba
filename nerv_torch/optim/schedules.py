"""Rate schedules. Each is a pure function of how far training has come, so there is no state to resume.

    rule.lrate = schedule(lrate, done, total)

`done` and `total` count whatever the caller counts: updates, as a recipe does by default, or samples, as gserver did.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RateSchedule:
    """A constant rate, and the base of the other schedules.

    The rate rises in a straight line during `warmup`, which is a count or, if below 1, a share of the total.
    """

    warmup: float = 0

    def __post_init__(self) -> None:
        if not 0 <= self.warmup < math.inf:
            raise ValueError(f"warmup must be a count, or a share from 0 to 1, not {self.warmup}")

    def __call__(self, lrate: float, done: float, total: float) -> float:
        """The rate after `done` of `total`, given the base rate `lrate`."""
        warmup = self._warmup(total)
        return self.rate(lrate, done, total) * (min(1, (done + 1) / warmup) if warmup else 1)

    @property
    def needs_total(self) -> bool:
        """Whether the rates would be others in a longer run."""
        return 0 < self.warmup < 1 or isinstance(self, Cosine | OneCycle)

    def rate(self, lrate: float, done: float, total: float) -> float:
        """The rate after `done` of `total`, given the base rate `lrate`, without the warm-up."""
        return lrate

    def _warmup(self, total: float) -> float:
        return self.warmup * total if self.warmup < 1 else self.warmup

    def _require(self, condition: bool, what: str) -> None:
        if not condition:
            raise ValueError(f"{self} needs {what}")


def _half_cosine(start: float, end: float, done: float, span: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * (min(max(done / span, 0), 1) if span > 0 else 1))) / 2


@dataclass(frozen=True, kw_only=True)
class Cosine(RateSchedule):
    """After the warm-up, half a cosine down to the share `final` of the rate."""

    final: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.final >= 0, "final >= 0")

    def rate(self, lrate: float, done: float, total: float) -> float:
        warmup = self._warmup(total)
        return lrate * _half_cosine(1, self.final, done - warmup, total - warmup)


@dataclass(frozen=True, kw_only=True)
class OneCycle(RateSchedule):
    """The rates of torch's `OneCycleLR`, with its options and `lrate` as the peak. The momentum does not cycle."""

    pct_start: float = 0.3
    div_factor: float = 25.0
    final_div_factor: float = 1e4

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0 <= self.pct_start <= 1, "pct_start from 0 to 1")
        self._require(min(self.div_factor, self.final_div_factor) > 0, "positive factors")

    def rate(self, lrate: float, done: float, total: float) -> float:
        peak, first = self.pct_start * total - 1, lrate / self.div_factor
        if done <= peak:
            return _half_cosine(first, lrate, done, peak)
        return _half_cosine(lrate, first / self.final_div_factor, done - peak, total - 1 - peak)


@dataclass(frozen=True, kw_only=True)
class _Decay(RateSchedule):
    """gserver's schedules have two numbers, its `learning_rate_decay_a` and `_b`."""

    a: float
    b: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.a > 0 and self.b >= 0, "a > 0 and b >= 0")


class Poly(_Decay):
    """`lrate (1 + a done)^-b`."""

    def rate(self, lrate: float, done: float, total: float) -> float:
        return lrate * (1 + self.a * done) ** -self.b


class CaffePoly(_Decay):
    """`lrate (1 - done / a)^b`, and 0 after `a`."""

    def rate(self, lrate: float, done: float, total: float) -> float:
        return lrate * (1 - done / self.a) ** self.b if done <= self.a else 0.0


class Linear(_Decay):
    """`max(lrate - a done, b)`."""

    def rate(self, lrate: float, done: float, total: float) -> float:
        return max(lrate - self.a * done, self.b)


class Exponential(_Decay):
    """`lrate a^(done / b)`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.a <= 1 and self.b > 0, "a <= 1 and b > 0")

    def rate(self, lrate: float, done: float, total: float) -> float:
        return lrate * self.a ** (done / self.b)


class Stairs(Exponential):
    """`lrate a^floor(done / b)`."""

    def rate(self, lrate: float, done: float, total: float) -> float:
        return lrate * self.a ** (done // self.b)


@dataclass(frozen=True, kw_only=True)
class Manual(RateSchedule):
    """`lrate factors[i]` up to and including `boundaries[i]`. The last factor goes on after the last boundary."""

    boundaries: Sequence[float]
    factors: Sequence[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(list(self.boundaries) == sorted(self.boundaries), "rising boundaries")
        self._require(len(self.factors) - len(self.boundaries) in (0, 1), "a factor for each boundary, or one more")
        self._require(min(self.factors, default=-1) >= 0, "factors that are not negative")

    def rate(self, lrate: float, done: float, total: float) -> float:
        return lrate * self.factors[min(bisect.bisect_left(self.boundaries, done), len(self.factors) - 1)]


SCHEDULE_TYPES: dict[str, type[RateSchedule]] = {
    "caffe_poly": CaffePoly,
    "constant": RateSchedule,
    "cosine": Cosine,
    "discexp": Stairs,
    "exp": Exponential,
    "linear": Linear,
    "manual": Manual,
    "one_cycle": OneCycle,
    "poly": Poly,
}
"""The schedules by the names that recipes use, which for gserver's are its own."""
