"""A stack of recurrent layers in eager use, as one node of the autograd graph.

On short sequences the host's time is all there is. One node pays for autograd once, and its layers write their outputs
and final states where they belong, so nothing is concatenated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import recurrent_unrolled
from ._library import bare
from ._torch_private import eager, free_saved_tensors
from .recurrent_pass import Weights, empty, has_bfloat16, has_cell, room_to_save

SLOTS = len(Weights._fields)
_forward, _backward = eager(bare.recurrent), eager(bare.recurrent_backward)


class Plan(NamedTuple):
    """The arguments that are not tensors. Weights come flat beside it: `SLOTS` for each direction of each layer."""

    settings: Sequence[Sequence[int]]  # for each direction
    clip: float
    dtype: torch.dtype
    dropout: float = 0.0  # between layers
    stacked: bool = False  # whether states have a first axis for the layer and direction

    def sides(self, y: Tensor) -> Sequence[Tensor]:
        return y.chunk(2, 2) if len(self.settings) == 2 else (y,)

    def new_states(self, x: Tensor, weights: Sequence[Any], h: bool, c: bool) -> tuple[Any, Any]:
        rows, outputs = weights[1].shape
        shape = (len(weights) // SLOTS, x.shape[1]) if self.stacked else (x.shape[1],)
        return (
            empty(x, self.dtype, *shape, outputs) if h else None,
            empty(x, self.dtype, *shape, rows // 4) if c else None,
        )


def forward(
    plan: Plan, x: Tensor, h0: Any, c0: Any, lengths: Any, reset: Any, weights: Sequence[Any], train_from: float
) -> tuple[Tensor, Tensor, Any, list[Any]]:
    """y, h_n, c_n, and a flat list of what the backward pass needs.

    That is each layer's input, dropout mask and directions' activations. Layers below `train_from` give the mask alone.
    """
    directions, clip, dtype, dropout, stacked = plan
    if dtype is torch.bfloat16 and not has_bfloat16(x):
        raise RuntimeError(
            f"recurrent: bfloat16 needs an Ampere GPU (sm_80) or newer, which {x.device} is not; use float16"
        )
    try:
        (steps, batch, _), (_, outputs) = x.shape, weights[1].shape
    except ValueError:
        shapes = f"{tuple(x.shape)} and {tuple(weights[1].shape)}"
        raise RuntimeError(f"recurrent: x must be [steps, batch, width] and w_hh a matrix, got {shapes}") from None
    h_n, c_n = plan.new_states(x, weights, True, has_cell(directions[0]))
    kept: list[Tensor | None] = []
    run = 0
    for layer in range(len(weights) // SLOTS // len(directions)):
        x, mask = torch.native_dropout(x, dropout, True) if layer and dropout else (x, None)
        y, room = empty(x, dtype, steps, batch, len(directions) * outputs), None
        if train := layer >= train_from:
            kept += x, mask
        else:
            kept.append(mask)
        for settings, side in zip(directions, plan.sides(y), strict=True):
            own = weights[run * SLOTS : (run + 1) * SLOTS]
            if train:
                kept.append(room := room_to_save(x, own[1], settings, dtype))
            _forward(x, *own, h0, c0, lengths, reset, settings, clip, side, h_n, c_n, room, run if stacked else -1)
            run += 1
        x = y
    return x, h_n, c_n, kept


def output_error(dy: Tensor | None, x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """What a backward pass starts from."""
    return x.new_zeros((), dtype=dtype).expand(x.size(0), x.size(1), width) if dy is None else dy


def _gradient_room(weight: Tensor, needed: bool) -> Tensor | None:
    return torch.empty_like(weight) if needed else None


class RecurrentStack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, h0: Any, c0: Any, lengths: Any, reset: Any, *weights: Any) -> Any:
        # Frozen layers at the bottom of the stack need no backward pass.
        first = max(ctx.needs_input_grad.index(True) - 6, 0) // (SLOTS * len(plan.settings))
        y, h_n, c_n, kept = forward(plan, x, h0, c0, lengths, reset, weights, first)
        ctx.plan, ctx.first = plan, first
        ctx.save_for_backward(x, h0, c0, lengths, reset, *weights, *kept)
        ctx.set_materialize_grads(False)
        return y, h_n, c_n

    @staticmethod
    def backward(ctx: Any, dy: Any, dh_n: Any, dc_n: Any) -> tuple[Any, ...]:
        plan, (_, needs_x, needs_h, needs_c, _, _, *needs) = ctx.plan, ctx.needs_input_grad
        x, h0, c0, lengths, reset, *kept = ctx.saved_tensors
        free_saved_tensors(ctx)  # Each layer's activations are then freed as it is done.
        directions, run = len(plan.settings), len(needs) // SLOTS
        weights, frozen_masks, kept = (
            kept[: len(needs)],
            kept[len(needs) :][: ctx.first],
            kept[len(needs) + ctx.first :],
        )
        if recurrent_unrolled.is_needed_backward(dy, dh_n, dc_n):
            inputs, masks = (x, h0, c0, lengths, reset, *weights), [*frozen_masks, *kept[1 :: 2 + directions]][1:]
            return None, *recurrent_unrolled.backward(plan, inputs, ctx.needs_input_grad[1:], masks, (dy, dh_n, dc_n))
        gradients: list[Tensor | None] = [None] * len(needs)
        dy = output_error(dy, kept[0], directions * weights[1].shape[1], plan.dtype)
        dh0, dc0 = plan.new_states(kept[0], weights, needs_h, needs_c) if needs_h or needs_c else (None, None)
        while kept:
            x, mask, *rooms = kept[-2 - directions :]
            del kept[-2 - directions :]
            sides, dy = plan.sides(dy), None
            for direction in reversed(range(directions)):
                run -= 1
                own = slice(run * SLOTS, (run + 1) * SLOTS)
                dx = torch.empty_like(x) if needs_x or kept else None
                gradients[own] = map(_gradient_room, weights[own], needs[own])
                inputs = x, *weights[own], lengths, reset, plan.settings[direction], plan.clip, rooms.pop()
                errors = sides[direction], dh_n, dc_n
                _backward(*inputs, *errors, dx, *gradients[own], dh0, dc0, run if plan.stacked else -1)
                dy = dx if dy is None else dy.add_(dx)
            if mask is not None and kept:
                dy = torch.ops.aten.native_dropout_backward(dy, mask, 1 / (1 - plan.dropout) if plan.dropout < 1 else 0)
        return None, dy, dh0, dc0, None, None, *gradients
