"""The updaters for the classes of `torch.optim`: our own kernel for Adam, and torch's code for any other."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..ops import bare
from .rules import Optimizer
from .updaters import Numbers, Trainable, Updater

_NUMBER = ":number"  # ends the name of a piece of state that the optimiser holds as a Python number


class AdamUpdater(Updater):
    """`torch.optim.Adam` and `AdamW`, with the mean, the clipping and the bf16 copies, in one launch for each rate."""

    def __init__(self, rule: Optimizer, weights: Sequence[Trainable], guard: Tensor, rows: Tensor) -> None:
        super().__init__(rule, weights, guard, rows)
        self._options = rule.defaults()
        self._settings = {rate: Numbers(6, guard.device) for rate in set(self._rates.values())}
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
