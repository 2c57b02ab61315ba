"""NERV's update rule, for dense gradients and for listed rows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ._library import kernel
from ._modes import refuse_tangents
from ._op import mark_written

_momentum_update = kernel(
    "momentum_update",
    "Tensor grad, Tensor(a!) weight, Tensor(b!) velocity, Tensor(c!)? copy, Tensor(d!) rule, bool decay, Tensor? guard",
)
kernel(  # momentum_update for the gradient x.T @ err, and for its column sums on the bias, in one pass
    "affine_update",
    "Tensor x, Tensor err, Tensor(a!) weight, Tensor(b!) velocity, Tensor(c!)? copy, Tensor(d!)? bias, "
    "Tensor(e!)? bias_velocity, Tensor(f!) rule, bool tf32, Tensor? guard",
)
_update_rows = kernel(
    "update_rows", "Tensor err, Tensor ids, Tensor? mask, Tensor(a!) weight, Tensor(b!) rule, Tensor? guard"
)
_check_gradient_flag = kernel("check_gradient_flag", "Tensor(a!) flag")


@contextlib.contextmanager
def _flagged(rule: Tensor) -> Iterator[Tensor]:
    """`rule` with a flag: the caller's, or one that becomes an error."""
    if rule.numel() != 4:
        yield rule
        return
    rule = torch.nn.functional.pad(rule.reshape(4), (0, 1))
    yield rule
    _check_gradient_flag(rule[4:])


def momentum_update(
    grad: Tensor,
    weight: Tensor,
    velocity: Tensor,
    rule: Tensor,
    *,
    decay: bool = True,
    copy: Tensor | None = None,
    guard: Tensor | None = None,
) -> None:
    """`velocity = momentum velocity + clamp(grad, -clip, clip)`, then `weight = (weight - step velocity) keep`.

    An element of `grad` that is not finite counts as zero, and is then an error, raised as that of a bad index is. If
    `rule` has a fifth element, that is set to 1 instead.

    Args:
        grad, weight, velocity: `[R, C]`. The last two change in place.
        rule: float64 `(step, momentum, keep, clip)`, on the weight's device.
        decay: if False, `keep` counts as 1.
        copy: `[R, C]`, which receives the new weight in bfloat16.
        guard: float64 values, such as losses. Nothing changes unless all are finite.
    """
    refuse_tangents("momentum_update", grad, weight, velocity, rule, copy)
    mark_written("momentum_update", weight, velocity, *([] if copy is None else [copy]))
    with _flagged(rule) as flagged:
        _momentum_update(grad, weight, velocity, copy, flagged, decay, guard)


def update_rows(
    err: Tensor, ids: Tensor, weight: Tensor, rule: Tensor, *, mask: Tensor | None = None, guard: Tensor | None = None
) -> None:
    """`momentum_update` of the listed rows alone, with no velocity and the step `step / (1 - momentum)`.

    Args:
        err, ids: gradients `[N, C]`, and the row `[N]` of the weight that each belongs to. Those of one row add up.
        weight: `[R, C]`, which changes in place.
        mask: bool `[N]`, False for the gradients to leave out.
        rule, guard: as in `momentum_update`.
    """
    refuse_tangents("update_rows", err, weight, rule)
    mark_written("update_rows", weight)
    with _flagged(rule) as flagged:
        _update_rows(err, ids, mask, weight, flagged, guard)
