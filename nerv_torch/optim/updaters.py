"""Updaters: each applies one kind of rule to weights on a device.

A rule's numbers live in device tensors, which `set` changes with kernels that carry the value. So a captured graph
follows them, and the host never waits.
"""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..ops import bare
from .rules import SGD, Optimizer, Rule

_NUMBER = ":number"  # ends the name of a piece of state that the optimiser holds as a Python number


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


class _Numbers:
    """A float64 vector on the device, and what was last written to it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.tensor, self._values = torch.zeros(size, dtype=torch.float64, device=device), [0.0] * size

    def write(self, *values: float) -> None:
        for index, value in enumerate(values):
            if value != self._values[index]:
                self.tensor[index].fill_(value)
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
        self._clip_norm = _Numbers(1, guard.device)
        self._verdict = guard.new_zeros(2)  # the gradient's factor, or NaN to skip the step; the steps taken
        self.flags = [guard.new_zeros(1)]  # each becomes 1 on meeting a gradient that is not finite

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold the next update."""
        return self.can_be_captured and self._started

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
        self.guard = self._verdict[:1] if self.needs_whole_gradient else guard
        self._coefficients = {rate: _Numbers(5, guard.device) for rate in set(self._rates.values())}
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
            self.apply_rows(weight, torch.arange(len(grad), device=grad.device), grad, weight.row_uses[:, 0] != 0)
        else:
            self.apply_gradient(weight, grad)

    def apply_gradient(self, weight: Trainable, grad: Tensor) -> None:
        """Applies a gradient that is held outside the weight."""
        rule = self.coefficients(weight)
        bare.momentum_update(grad, weight.trans, weight.velocity, weight.copy, rule, weight.decays, self.guard)

    def apply_rows(self, weight: Trainable, ids: Tensor, err: Tensor, mask: Tensor | None) -> None:
        """Applies the rule, without momentum, to the listed rows alone."""
        bare.update_rows(err, ids, mask, weight.trans, self.coefficients(weight), self.guard)

    def state_dict(self) -> dict[str, Tensor]:
        return {}


class AdamUpdater(Updater):
    """`torch.optim.Adam` and `AdamW`, with the mean, the clipping and the bf16 copies, in one launch for each rate."""

    def __init__(self, rule: Optimizer, weights: Sequence[Trainable], guard: Tensor, rows: Tensor) -> None:
        super().__init__(rule, weights, guard, rows)
        self._options = rule.defaults()
        self._settings = {rate: _Numbers(6, guard.device) for rate in set(self._rates.values())}
        self._moments = {weight.id: (weight.zeros(), weight.zeros()) for weight in weights}

    @staticmethod
    def fits(rule: Optimizer) -> bool:
        plain = not any(rule.options.get(name) for name in ("amsgrad", "maximize"))
        return plain and rule.kind in (torch.optim.Adam, torch.optim.AdamW)

    def set(self, rule: Optimizer, batch_size: int) -> None:
        super().set(rule, batch_size)
        options = self._options
        logs = [-math.log(beta) if beta else math.inf for beta in options["betas"]]
        decay = options["weight_decay"]
        decays = (0.0, decay) if options["decoupled_weight_decay"] else (decay, 0.0)
        for rate, numbers in self._settings.items():
            numbers.write(rule.lr * rate, *logs, options["eps"], *decays)

    def step(self, gradient: Tensor) -> None:
        super().step(gradient)
        for rate, settings in self._settings.items():
            rows = [(w.grad, w.trans, *self._moments[w.id], w.copy) for w in self._weights if self._rates[w.id] == rate]
            bare.adam_update(*map(list, zip(*rows, strict=True)), settings.tensor, self._verdict)

    def state_dict(self) -> dict[str, Tensor]:
        state = super().state_dict()
        for id, (mean, square) in self._moments.items():
            state |= {f"{id}/exp_avg": mean, f"{id}/exp_avg_sq": square}
        return state


class TorchUpdater(Updater):
    """Any other optimiser. It steps on contiguous copies in the parameters' own shapes, and writes them back.

    A graph cannot branch, so an optimiser that torch can capture always steps, and a bad step is then undone. For any
    other, and for the first step, which creates the state, the host reads the verdict and so waits for the GPU.
    """

    def __init__(self, rule: Optimizer, weights: Sequence[Trainable], guard: Tensor, rows: Tensor) -> None:
        super().__init__(rule, weights, guard, rows)
        self._params = {weight.id: weight.trans.new_zeros(weight.natural_shape) for weight in weights}
        self._grads = [torch.zeros_like(param) for param in self._params.values()]
        self._good = guard.new_zeros((), dtype=torch.bool)
        self.can_be_captured = rule.kind is torch.optim.SGD or "capturable" in inspect.signature(rule.kind).parameters
        self._on_device = self.can_be_captured and guard.is_cuda  # whether its rates and step counts are
        self._started = False

        groups: dict[float, list[Tensor]] = {}
        for (id, param), grad in zip(self._params.items(), self._grads, strict=True):
            param.grad = grad
            groups.setdefault(self._rates[id], []).append(param)
        options = dict(rule.options)
        if self._on_device:  # only the fused SGD takes its rate as a tensor without reading it
            options |= {"fused": True, "foreach": None} if rule.kind is torch.optim.SGD else {"capturable": True}
        self._optimizer = rule.kind([{"params": params} for params in groups.values()], lr=rule.lr, **options)  # type: ignore[call-arg]
        self._groups = dict(zip(groups, self._optimizer.param_groups, strict=True))
        for group in self._groups.values() if self._on_device else ():
            group["lr"] = guard.new_zeros((), dtype=torch.float32)
        self._lr: float | None = None

    def set(self, rule: Optimizer, batch_size: int) -> None:
        super().set(rule, batch_size)
        for rate, group in self._groups.items() if rule.lr != self._lr else ():
            group["lr"] = group["lr"].fill_(rule.lr * rate) if self._on_device else rule.lr * rate
        self._lr = rule.lr

    def step(self, gradient: Tensor) -> None:
        super().step(gradient)
        scale = self._verdict[0]
        torch.eq(scale, scale, out=self._good)
        if not (self.capturable or self._good.item()):
            return
        for weight, param, grad in zip(self._weights, self._params.values(), self._grads, strict=True):
            param.view(weight.trans.shape).copy_(weight.trans)
            torch.mul(weight.grad, scale, out=grad.view(weight.trans.shape))
        state = self._optimizer.state.values() if self.capturable else ()
        before = [(value, value.clone()) for entries in state for value in entries.values() if torch.is_tensor(value)]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*capturable=True")  # about the steps that come before the capture
            self._optimizer.step()
        for value, old in before:
            torch.where(self._good, value, old, out=value)
        for weight, param in zip(self._weights, self._params.values(), strict=True):
            torch.where(self._good, param.view(weight.trans.shape), weight.trans, out=weight.trans)
            weight.refresh()
        self._started = True

    def state_dict(self) -> dict[str, Tensor]:
        state = super().state_dict()
        for id, param in self._params.items():
            for name, value in self._optimizer.state.get(param, {}).items():
                if isinstance(value, int | float):
                    dtype = torch.float64 if isinstance(value, float) else torch.int64
                    state[f"{id}/{name}{_NUMBER}"] = torch.tensor(value, dtype=dtype, device="cpu")
                elif isinstance(value, Tensor):
                    state[f"{id}/{name}"] = value
                elif value is not None:
                    raise TypeError(f"the optimiser's {name!r} is a {type(value).__name__}, which cannot be saved")
        return state

    def adopt(self, state: Mapping[str, Tensor]) -> None:
        for key, value in state.items():
            id, _, name = key.rpartition("/")
            if id not in self._params:
                continue
            param, self._started = self._params[id], True
            device = "cpu" if name == "step" and not self._on_device else param.device
            copy = value.item() if name.endswith(_NUMBER) else value.to(device, copy=True).contiguous()
            self._optimizer.state[param][name.removesuffix(_NUMBER)] = copy


def make_updater(rule: Rule, weights: Sequence[Trainable], guard: Tensor, rows: Tensor) -> Updater:
    """The updater for a rule. The arguments are those of `Updater`."""
    if isinstance(rule, SGD):
        return MomentumUpdater(rule, weights, guard, rows)
    assert isinstance(rule, Optimizer)
    if not weights:  # torch refuses an empty list
        return Updater(rule, weights, guard, rows)
    return (AdamUpdater if AdamUpdater.fits(rule) else TorchUpdater)(rule, weights, guard, rows)
