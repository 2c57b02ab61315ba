"""All that turns gradients into new weights: the rule's updater, accumulation, the hook and the weights' average."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..layers import Context, Weight
from ..optim import SGD, Optimizer, Rule
from ..optim.accumulation import Accumulation
from ..optim.average import Average
from ..optim.l1 import L1Decay
from ..optim.torch_updaters import AdamUpdater, TorchUpdater
from ..optim.updaters import MomentumUpdater, Updater

GradientHook = Callable[[Tensor, Tensor], Any]
STATE = "optimizer/"  # starts the names of its state, other than the velocities of NERV's rule


def overwrite(own: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> None:
    """Copies each of `own` from `given`, or none if one is missing or has another shape."""
    for name, tensor in own.items():
        if name not in given:
            raise ValueError(f"{name} is missing")
        if given[name].shape != tensor.shape:
            raise ValueError(f"{name} must be {list(tensor.shape)}, not {list(given[name].shape)}")
    for name, tensor in own.items():
        tensor.copy_(given[name])


class Learner:
    """Shared by the networks of different shapes that train one set of weights.

    Until it is given a rule it has NERV's. `version` changes whenever plans and CUDA graphs must be made again.
    """

    updater: Updater

    def __init__(self, context: Context) -> None:
        assert context.ledger
        self._run, self._ledger, self._dtype = context.run, context.ledger, context.master_dtype
        self.weights = [weight for weight in context.weights.values() if not weight.frozen]
        self.version = 0
        self.hook: GradientHook | None = None
        self._has_rule = False
        self._waiting: dict[str, Tensor] = {}  # state that was loaded before its rule was known
        self._bind(SGD(0.0))

    @property
    def fusable(self) -> MomentumUpdater | None:
        """The updater, if weights can be updated one by one in the backward pass."""
        apart = not (self.pauses or self.updater.needs_whole_gradient)
        return self.updater if apart and isinstance(self.updater, MomentumUpdater) else None

    @property
    def pauses(self) -> bool:
        """Whether the host has work of its own between the backward pass and the update."""
        return self.hook is not None or self._accumulation is not None

    @property
    def interrupts(self) -> bool:
        """Whether the next update must stay out of the step's CUDA graph."""
        return self.pauses or not self.updater.capturable

    def set_rule(self, rule: Rule, batch_size: int) -> None:
        """Takes a rule's numbers. One of another structure gets a new updater, with whatever state still applies."""
        if not isinstance(rule, SGD | Optimizer):
            raise TypeError(
                "the rule must be a nerv_torch.SGD or a nerv_torch.Optimizer, which takes torch's class; "
                f"for an optimiser that is already made, use NetworkModule. Got {rule}"
            )
        rule.check()
        if rule.structure() != self._structure or self._waiting:
            for pattern in rule.rates:
                if not any(fnmatchcase(weight.id, pattern) for weight in self.weights):
                    ids = ", ".join(weight.id for weight in self.weights)
                    raise ValueError(f"rates: no trained parameter matches {pattern!r}; they are {ids}")
            same_kind = getattr(rule, "kind", None) is getattr(self._rule, "kind", None)
            old = self._own_state() if same_kind and not self._waiting else {}
            self._bind(rule, self._waiting or old, whole=bool(self._waiting))
            self._waiting = {}
        self._has_rule = True
        if not self.fusable:
            self.gradients  # noqa: B018 (the plan that comes next must find them there)
        self.updater.set(rule, batch_size)
        if self.l1:
            self.l1.set(rule.lrate * rule.l1)

    def set_hook(self, hook: GradientHook | None) -> None:
        self.version += (hook is None) != (self.hook is None)
        self.hook = hook

    # One update

    @cached_property
    def gradients(self) -> Tensor:
        """One vector that holds every gradient, and then the counts of the rows that sparse weights have used."""
        sparse = [weight for weight in self.weights if weight.sparse]
        sizes = [math.prod(weight.storage_shape) for weight in self.weights] + [weight.shape[0] for weight in sparse]
        aligned = [-(-size // 32) * 32 for size in sizes]
        flat = torch.zeros(sum(aligned), dtype=self._dtype, device=self._ledger.sums.device)
        parts = iter(part[:size] for part, size in zip(flat.split(aligned), sizes, strict=True))
        for weight in self.weights:
            _move(weight, "accumulator", weight.within(next(parts)))
        for weight in sparse:
            _move(weight, "row_uses", next(parts)[:, None])
        self._gradient_size = sum(aligned[: len(self.weights)])
        self.version += 1
        return flat

    def settle(self) -> None:
        """Zeroes the gradients that the backward pass has not written."""
        for weight in self.weights:
            weight.grad  # noqa: B018

    def is_due(self) -> bool:
        """Adds the settled gradients to those accumulated. If an update is due, it calls the hook and is True."""
        ledger = self._ledger
        for weight in self.weights:
            weight.pending = True  # a replayed graph fills them without running Python
        if self.pauses:  # only the losses are summed over batches and processes, so one must carry a bad batch's NaN
            ledger.losses[:1].add_(ledger.bad_batch)
        if self._accumulation and not self._accumulation.add():
            return False
        if self.hook:
            self.hook(self.gradients, ledger.sums if self.updater.takes_mean else ledger.losses)
        return True

    def step(self) -> None:
        """Gives the updater the whole gradient."""
        self.updater.step(self.gradients[: self._gradient_size])

    def swap_averages(self) -> None:
        """Exchanges the weights with their averages."""
        if self._waiting:
            raise RuntimeError("the state that was loaded waits for its rule; call set_rule first")
        if self.average:
            self.average.swap()

    # State

    def state_dict(self) -> dict[str, Tensor]:
        if self._waiting:
            return dict(self._waiting)
        return self._own_state() | (self._velocities() if isinstance(self.updater, MomentumUpdater) else {})

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """The state of NERV's rule is copied in place. Any other is a new start for the updater and its graphs."""
        own = {name: tensor for name, tensor in state.items() if name.startswith(STATE)}
        if len(own) < len(state) or not own:
            velocities = self._velocities()
            if extra := sorted(state.keys() - own.keys() - velocities.keys()):
                raise ValueError(f"the network has no {', '.join(extra)}")
            overwrite(velocities, state)
        if own and not self._has_rule:
            self._waiting = {name: tensor.clone() for name, tensor in state.items()}
        elif own or self._own_state() or self._waiting:
            self._bind(self._rule, own, whole=bool(own))
            self._waiting = {}

    def clear_flags(self) -> None:
        for flag in self.updater.flags:
            flag.zero_()

    def _velocities(self) -> dict[str, Tensor]:
        return {f"velocity/{weight.id}": weight.velocity for weight in self.weights if not weight.sparse}

    def _own_state(self) -> dict[str, Tensor]:
        parts = [part for part in (self.updater, self._accumulation, self.average) if part]
        return {STATE + name: tensor for part in parts for name, tensor in part.state_dict().items()}

    def _bind(self, rule: Rule, state: Mapping[str, Tensor] | None = None, *, whole: bool = False) -> None:
        """Starts afresh for `rule`, with what fits of `state`. If that must fit `whole`, a mismatch is an error."""
        ledger, state = self._ledger, {name: v for name, v in (state or {}).items() if name.startswith(STATE)}
        updater = _updater_for(rule, self.weights)(rule, self.weights, ledger.guard, ledger.rows)
        updater.adopt({name.removeprefix(STATE): tensor for name, tensor in state.items()})
        if self.version:
            updater.flags[0].copy_(torch.cat(self.updater.flags).max())
        self.updater, self._run.updater = updater, updater if isinstance(updater, MomentumUpdater) else None
        self._rule, self._structure = copy.deepcopy(rule), rule.structure()
        self.version += 1
        self._accumulation = Accumulation(rule.accumulate, self.gradients, ledger.sums) if rule.accumulate > 1 else None
        self.l1 = L1Decay(rule, self.weights, updater.outcome) if rule.l1 else None
        self.average = Average(self.weights, rule.average) if rule.average is not None and self.weights else None

        own = self._own_state()
        if whole and (extra := sorted(state.keys() - own.keys())):
            raise ValueError(f"the state is of another rule than {rule}, which has no {extra[0]}")
        overwrite(own if whole else {name: own[name] for name in own.keys() & state.keys()}, state)


def _updater_for(rule: Rule, weights: Sequence[Weight]) -> type[Updater]:
    if not isinstance(rule, Optimizer):
        return MomentumUpdater
    if not weights:  # torch refuses an empty list
        return Updater
    return AdamUpdater if AdamUpdater.fits(rule) else TorchUpdater


def _move(weight: Weight, name: str, home: Tensor) -> None:
    """Gives one of a weight's buffers a new home, with the gradient that may be waiting in it."""
    if weight.pending:
        home.copy_(getattr(weight, name))
    setattr(weight, name, home)
