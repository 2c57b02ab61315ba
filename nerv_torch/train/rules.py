"""From a recipe to its update rule, and to the learning rate of each step."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ..optim import SCHEDULE_TYPES, SGD, Optimizer, RateSchedule
from ..recipe.builder import Builder, keyed
from ..recipe.schema import Recipe, Table

_BASE = torch.optim.Optimizer
_TORCH = {name: kind for name, kind in vars(torch.optim).items() if inspect.isclass(kind) and issubclass(kind, _BASE)}
del _TORCH["Optimizer"]
OPTIMIZERS = Builder(_BASE, _TORCH)
SCHEDULES = Builder(RateSchedule, SCHEDULE_TYPES)


def as_table(entry: str | Table) -> Table:
    """A recipe may give a `type` alone, in place of a table with no other key."""
    return {"type": entry} if isinstance(entry, str) else dict(entry)


def make_rule(recipe: Recipe, batch_size: int = 1) -> SGD | Optimizer:
    """`batch_size` counts the streams of all the processes whose gradients are summed."""
    train = recipe.train
    accumulate = train.accumulate or 1
    common: Any = {"clip_norm": train.clip_norm, "accumulate": accumulate, "average": train.average}
    common["l1"] = train.l1 or 0.0
    if train.optimizer is None:
        assert train.lrate is not None
        with keyed("train"):
            numbers = train.lrate, train.momentum or 0.0, train.wcost or 0.0, train.clip, batch_size * accumulate
            return SGD(*numbers, rates=train.rates, **common)
    options = as_table(train.optimizer)
    name = str(options.pop("type", None)).removeprefix("torch.optim.")
    name = {known.lower(): known for known in _TORCH}.get(name, name)
    kind: Any = OPTIMIZERS.find(name, "train.optimizer")
    with keyed("train.optimizer"):
        if "lr" in options and train.lrate is not None:
            raise ValueError("give the rate once: as lr here, or as train.lrate")
        options = {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}
        return Optimizer(kind, options.pop("lr", train.lrate), rates=train.rates, **common, **options)


def make_rate_schedule(recipe: Recipe) -> RateSchedule:
    """A constant one, if the recipe has none."""
    return SCHEDULES(as_table(recipe.schedule.rate or "constant"), "schedule.rate")
