"""The time loop for any cell: one call from Python for each step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..index import check_lengths
from .layout import Layout

Step = Callable[..., Sequence[Tensor]]
"""From a step's input and the states, to the new states."""


def with_harmless_padding(x: Tensor, layout: Layout) -> Tensor:
    """x with a real frame in its padding. A NaN there, or the `log` of a zero, would reach the weights' gradients."""
    return x if layout.lengths is None or layout.starts is not None else _fill_padding(x, layout.steps, layout.lengths)


def _fill_padding(rows: Tensor, steps: int, lengths: Tensor) -> Tensor:
    longest, stream = lengths.max(0, keepdim=True)
    frame = where(longest > 0, rows.detach().index_select(0, stream))
    return where(_live_steps(steps, lengths).flatten(), rows, frame)


def _live_steps(steps: int, lengths: Tensor) -> Tensor:
    """bool [steps, batch]"""
    return torch.arange(steps, device=lengths.device)[:, None] < lengths


def where(condition: Tensor, value: Tensor, other: Tensor | int = 0) -> Tensor:
    """`condition` has the leading axes of `value`."""
    return torch.where(condition.view(*condition.shape, *[1] * (value.dim() - condition.dim())), value, other)


def run(step: Step, x: Tensor, states: Sequence[Tensor], layout: Layout) -> tuple[Tensor, Sequence[Tensor]]:
    """y and the final states. x and y have the layout's rows. With no `states`, the first step makes its own."""
    steps, batch, _, reverse, lengths, reset, starts, order = layout
    if starts is None:
        if lengths is not None:
            check_lengths(lengths, steps + 1)
        y, states = _run_padded(step, x.unflatten(0, (steps, batch)), states, lengths, reset, reverse)
        return y.flatten(0, 1), states
    # The cell may hold tensors with a row for each stream, so every step gets all streams, in the caller's order.
    places = layout.steps_and_streams(starts)
    lengths = lengths if lengths is None or order is None else lengths[order.argsort()]
    y, states = _run_padded(
        step, x.new_zeros(steps, batch, *x.shape[1:]).index_put(places, x), states, lengths, None, reverse
    )
    return y[places], states


def _run_padded(
    step: Step, x: Tensor, states: Sequence[Tensor], lengths: Tensor | None, reset: Tensor | None, reverse: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    live = None if lengths is None else _live_steps(x.shape[0], lengths)
    if reverse and not states and live is not None and lengths is not None:
        # Only the first step gets None, so every stream must start there: each is reversed within its length.
        times = torch.arange(x.shape[0], device=x.device)[:, None]
        mirror = torch.where(live, lengths - 1 - times, times), torch.arange(x.shape[1], device=x.device)
        y, states = _run_padded(
            step, x[mirror], (), lengths, None if reset is None else reset[mirror].roll(1, 0), False
        )
        return y[mirror], states
    keeps = None if reset is None else ~(reset if live is None else reset & live)
    x = x if lengths is None else _fill_padding(x.flatten(0, 1), x.shape[0], lengths).reshape(x.shape)
    frames, outputs = x.unbind(), []
    for t in range(len(frames))[:: -1 if reverse else 1]:
        if keeps is not None and t + reverse < len(frames):
            states = [where(keeps[t + reverse], state) for state in states]
        new = step(frames[t], *states)
        outputs.append(new[0])
        old = states or list(map(torch.zeros_like, new))
        states = new if live is None else [where(live[t], *pair) for pair in zip(new, old, strict=True)]
    y = torch.stack(outputs[:: -1 if reverse else 1])
    return y if live is None else where(live, y), states
