"""Updaters, which apply a rule to weights on a device: their base class, and the one for NERV's rule.

A rule's numbers live in device tensors, which `set` changes with kernels that carry the value. So a captured graph
follows them, and the host never waits.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..ops import bare
from .rules import SGD, Rule


class GradientWarning(RuntimeWarning):
    """A gradient was not finite, though the loss was."""


class Trainable(Protocol):
    """What an updater needs of a `nerv_torch.layers.Weight`."""

    id: str
    rate: float
    decays: bool
    sparse: bool
    trans: Tensor
    copy: Tensor | None
    natural_shape: tuple[int, ...]

    @property
    def grad(self) -> Tensor: ...
    @property
    def velocity(self) -> Tensor: ...
    @property
    def row_uses(self) -> Tensor: ...
    def zeros(self) -> Tensor: ...
    def refresh(self) -> None: ...


class Numbers:
    """A float64 vector on the device, and what was last written to it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.tensor, self._values = torch.zeros(size, dtype=torch.float64, device=device), [0.0] * size
        self._elements = self.tensor.unbind()

    def write(self, *values: float) -> None:
        for index, value in enumerate(values):
            if value != self._values[index]:
                self._elements[index].fill_(value)
                self._values[index] = value


class Updater:
    """An update is one call of `step` or, for NERV's rule without clipping, one of `apply` for each weight.

    Args:
        rule: gives the structure of the step. `set` takes its numbers.
        weights: those that are trained.
        guard: float64 values that must all be finite, or the update changes nothing.
        rows: a float64 count of the rows whose losses were summed.
    """

    needs_whole_gradient = True  # whether `step` reads it, so that no weight can be updated in the backward pass
    takes_mean = True  # whether it reads `rows`
    can_be_captured = True  # whether a CUDA graph can hold an update
    _started = True  # whether its state exists

    def __init__(self, rule: Rule, weights: Sequence[Trainable], guard: Tensor, rows: Tensor) -> None:
        self._weights, self._guard, self._rows = weights, guard, rows
        self._rates = {weight.id: weight.rate * rule.rate_of(weight.id) for weight in weights}
        self._clip_norm = Numbers(1, guard.device)
        self._verdict = guard.new_zeros(2)  # the gradient's factor, or NaN to skip the step; the steps taken
        self.flags = [guard.new_zeros(1)]  # each becomes 1 on meeting a gradient that is not finite

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold the next update."""
        return self.can_be_captured and self._started

    @property
    def outcome(self) -> Tensor:
        """Values that are all finite unless the latest update changed nothing."""
        return self._verdict[:1] if self.needs_whole_gradient else self._guard

    def set(self, rule: Any, batch_size: int) -> None:
        """Takes the numbers of a rule of the same structure."""
        self._clip_norm.write(rule.clip_norm or math.inf)

    def step(self, gradient: Tensor) -> None:
        """Decides how to scale the whole `gradient`, one vector, and whether to step. A subclass then steps."""
        rows, clip_norm = self._rows if self.takes_mean else None, self._clip_norm.tensor
        bare.judge_gradient(gradient, self._guard, rows, clip_norm, self._verdict, self.flags[0])

    def state_dict(self) -> dict[str, Tensor]:
        """What it holds besides the weights' `velocity`."""
        return {"steps": self._verdict[1]}

    def adopt(self, state: Mapping[str, Tensor]) -> None:
        """Makes room for the state of an earlier run, if that comes into being only with the first step."""

    def all_finite(self) -> bool:
        """Whether no flag is set. Waits for the device."""
        return not any(flag.item() for flag in self.flags)

    def warn_if_flagged(self, *, wait: bool) -> None:
        """On a GPU it looks only if it may `wait`."""
        if (wait or self._guard.is_cpu) and not self.all_finite():
            effect = "that step was skipped" if self.needs_whole_gradient else "those elements counted as zero"
            message = f"a gradient was not finite, though the loss was, as happens with sqrt or log at 0; {effect}"
            warnings.warn(message, GradientWarning, stacklevel=1)


class MomentumUpdater(Updater):
    """NERV's rule. Without `clip_norm` each weight is on its own, so layers can fuse its update with its gradient."""

    takes_mean = False

    def __init__(self, rule: SGD, weights: Sequence[Trainable], guard: Tensor, rows: Tensor) -> None:
        super().__init__(rule, weights, guard, rows)
        self.needs_whole_gradient = rule.clip_norm is not None
        self.guard = self.outcome
        self._coefficients = {rate: Numbers(5, guard.device) for rate in set(self._rates.values())}
        self.flags += [numbers.tensor[4:] for numbers in self._coefficients.values()]

    def set(self, rule: SGD, batch_size: int) -> None:
        if rule.clip_norm is not None:
            self._clip_norm.write(rule.clip_norm * rule.divisor(batch_size))
        for rate, numbers in self._coefficients.items():
            numbers.write(*rule.coefficients(batch_size, rate))

    def coefficients(self, weight: Trainable) -> Tensor:
        """The `rule` argument of the update kernels. Weights of one rate get the same tensor."""
        return self._coefficients[self._rates[weight.id]].tensor

    def step(self, gradient: Tensor) -> None:
        """Only scales the gradient: `apply` follows for each weight."""
        super().step(gradient)
        gradient.mul_(self._verdict[0])

    def apply(self, weight: Trainable) -> None:
        """Updates one weight. Several calls may run side by side."""
        grad = weight.grad
        if weight.sparse:
            rows, rule = torch.arange(len(grad), device=grad.device), self.coefficients(weight)
            used = torch.where(weight.row_uses[:, 0] != 0, rows, -1).int()
            bare.update_selected(
                None, grad, used, rows, weight.trans, None, None, None, rule, weight.decays, self.guard
            )
        else:
            self.apply_gradient(weight, grad)

    def apply_gradient(self, weight: Trainable, grad: Tensor) -> None:
        """Applies a gradient that is held outside the weight."""
        rule = self.coefficients(weight)
        bare.momentum_update(grad, weight.trans, weight.velocity, weight.copy, rule, weight.decays, self.guard)

    def state_dict(self) -> dict[str, Tensor]:
        return {}
