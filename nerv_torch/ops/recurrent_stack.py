"""A stack of recurrent layers in eager use, as one node of the autograd graph.

On short sequences the host's time is all there is. One node pays for autograd once, and its layers write their outputs
and final states where they belong, so nothing is concatenated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from . import recurrent_unrolled
from ._library import bare
from ._torch_private import eager, free_saved_tensors, retains_graph
from .recurrent_pass import SLOTS, batch_size, empty, has_bfloat16, has_cell, room_to_save

_forward, _backward = eager(bare.recurrent), eager(bare.recurrent_backward)
_STEPS_THAT_REPAY_A_SPARE = 8  # on average. Every layer pays for the spare step, and only one at a time gains by it


class Plan(NamedTuple):
    """The arguments that are not tensors. Weights come flat beside it: `SLOTS` for each direction of each layer."""

    settings: Sequence[Sequence[int]]  # for each direction
    clip: float
    dtype: torch.dtype
    dropout: float = 0.0  # between layers
    stacked: bool = False  # whether states have a first axis for the layer and direction
    batch_sizes: Sequence[int] = ()  # of a PackedSequence, for csrc/recurrent/segments.h

    def new_states(self, x: Tensor, weights: Sequence[Any], batch: int, h: bool, c: bool) -> tuple[Any, Any]:
        rows, outputs = weights[1].shape
        shape = (len(weights) // SLOTS, batch) if self.stacked else (batch,)
        return (
            empty(x, self.dtype, *shape, outputs) if h else None,
            empty(x, self.dtype, *shape, rows // 4) if c else None,
        )


Layout = tuple[Any, Any, Any]
"""A batch's `lengths`, `reset` and, if it is packed, `starts`. Any may be None."""


def forward(
    plan: Plan,
    x: Tensor,
    h0: Any,
    c0: Any,
    layout: Layout,
    weights: Sequence[Any],
    train_from: float,
    spare: bool = False,
) -> tuple[Tensor, Tensor, Any, list[Any]]:
    """y, h_n, c_n, and a flat list of each layer's input, dropout mask and activations, for the backward pass.

    Layers below `train_from` have only their mask there. `spare` is that of `room_to_save`.
    """
    (settings, *reverse), clip, dtype, dropout, stacked, _ = plan
    lengths, reset, starts = layout
    if dtype is torch.bfloat16 and not has_bfloat16(x):
        raise RuntimeError(
            f"recurrent: bfloat16 needs an Ampere GPU (sm_80) or newer, which {x.device} is not; use float16"
        )
    *frames, _ = x.shape
    if len(frames) != (2 if starts is None else 1) or weights[1].dim() != 2:
        shapes = f"{tuple(x.shape)} and {tuple(weights[1].shape)}"
        raise RuntimeError(f"recurrent: x must be [steps, batch, width] and w_hh a matrix, got {shapes}")
    batch, directions = batch_size(x, lengths, starts), 1 + len(reverse)
    h_n, c_n = plan.new_states(x, weights, batch, True, has_cell(settings))
    width = directions * weights[1].shape[1]
    kept: list[Tensor | None] = []
    for run in range(0, len(weights) // SLOTS, directions):
        x, mask = torch.native_dropout(x, dropout, True) if run and dropout else (x, None)
        own, y = weights[run * SLOTS : (run + directions) * SLOTS], empty(x, dtype, *frames, width)
        trained = run >= train_from * directions
        room = room_to_save(x, own[1], settings, dtype, batch, directions, spare) if trained else None
        kept += (None if room is None else x), mask, room
        _forward(x, own, h0, c0, lengths, reset, starts, settings, clip, y, h_n, c_n, room, run if stacked else -1)
        x = y
    return x, h_n, c_n, kept


def output_gradient(dy: Tensor | None, x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """What a backward pass starts from."""
    return x.new_zeros((), dtype=dtype).expand(*x.shape[:-1], width) if dy is None else dy


def _gradient_room(weight: Tensor, needed: bool) -> Tensor | None:
    return torch.empty_like(weight) if needed else None


class RecurrentStack(torch.autograd.Function):
    """Takes the plan, x, h0, c0, the three parts of the layout, and the weights."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, h0: Any, c0: Any, *rest: Any) -> Any:
        # Frozen layers at the bottom of the stack need no backward pass.
        first = max(ctx.needs_input_grad.index(True) - 7, 0) // (SLOTS * len(plan.settings))
        spare = x.shape[:-1].numel() >= _STEPS_THAT_REPAY_A_SPARE * batch_size(x, rest[0], rest[2])
        y, h_n, c_n, kept = forward(plan, x, h0, c0, rest[:3], rest[3:], first, spare)
        ctx.plan = plan
        ctx.save_for_backward(x, h0, c0, *rest, *kept)
        ctx.set_materialize_grads(False)
        return y, h_n, c_n

    @staticmethod
    def backward(ctx: Any, dy: Any, dh_n: Any, dc_n: Any) -> tuple[Any, ...]:
        plan, needs = ctx.plan, ctx.needs_input_grad[1:]
        kept = list(ctx.saved_tensors)
        is_eager = isinstance(ctx, FunctionCtx)  # Compiled autograd passes a stand-in.
        if is_eager:
            free_saved_tensors(ctx)  # Each layer's activations are then freed as it is done.
        is_last_use = is_eager and not retains_graph()
        inputs, kept = kept[: len(needs)], kept[len(needs) :]
        if recurrent_unrolled.is_needed_backward(dy, dh_n, dc_n):
            return None, *recurrent_unrolled.backward(plan, inputs, needs, kept[4::3], (dy, dh_n, dc_n))
        (x, _, _, lengths, reset, starts, *weights), (needs_x, needs_h, needs_c, _, _, _, *needs) = inputs, needs
        directions, options = len(plan.settings), (lengths, reset, starts, plan.settings[0], plan.clip)
        dy = output_gradient(dy, x, directions * weights[1].shape[1], plan.dtype)
        dh0, dc0 = plan.new_states(x, weights, batch_size(x, lengths, starts), needs_h, needs_c)
        gradients: list[Tensor | None] = [None] * len(weights)
        while kept and kept[-1] is not None:
            room, mask, x = kept.pop(), kept.pop(), kept.pop()
            run = len(kept) // 3 * directions
            own = slice(run * SLOTS, (run + directions) * SLOTS)
            dx = torch.empty_like(x) if needs_x or (kept and kept[-1] is not None) else None
            gradients[own] = map(_gradient_room, weights[own], needs[own])
            outputs = dx, gradients[own], dh0, dc0, room if is_last_use else None
            at_peak, run = own.stop == len(weights), run if plan.stacked else -1
            _backward(x, weights[own], *options, room, dy, dh_n, dc_n, *outputs, at_peak, plan.batch_sizes, run)
            dy = dx
            if mask is not None and dy is not None:
                dy = torch.ops.aten.native_dropout_backward(dy, mask, 1 / (1 - plan.dropout) if plan.dropout < 1 else 0)
        return None, dy, dh0, dc0, None, None, None, *gradients
