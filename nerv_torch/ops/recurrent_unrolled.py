"""Recurrent layers as a loop of PyTorch's own ops, for the derivatives that the kernels lack.

Those are second derivatives, batched gradients, forward-mode AD and torch.func. torch.nn.LSTM has them only while cuDNN
and oneDNN are off, and those flags belong to the whole process.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ._modes import has_dispatch_subclass, in_forward_ad
from ._torch_private import in_torch_func, is_batched_gradient
from .index import check_lengths
from .recurrent_pass import ACTIVATIONS, CELLS, SLOTS, Settings, Weights, has_cell

if TYPE_CHECKING:
    from .recurrent_stack import Layout, Plan

_FUNCTIONS = [getattr(torch, name, torch.positive) for name in ACTIVATIONS]  # torch.positive is the identity
_KINDS = list(CELLS)


def is_needed(*tensors: Tensor | None) -> bool:
    """Whether a forward pass may be differentiated in a way that the kernels cannot follow, or a tensor lacks them."""
    return in_torch_func() or in_forward_ad() or has_dispatch_subclass(tensors)


def is_needed_backward(*grad_outputs: Tensor | None) -> bool:
    """Whether a backward pass is batched, or is itself differentiated."""
    if torch.is_grad_enabled() or in_torch_func() or in_forward_ad():
        return True
    return any(grad is not None and is_batched_gradient(grad) for grad in grad_outputs)


def forward(
    plan: Plan,
    x: Tensor,
    h0: Any,
    c0: Any,
    layout: Layout,
    weights: Sequence[Any],
    masks: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor, Any]:
    """y, h_n and c_n, as from `recurrent_stack.forward`. Any `masks` are those of dropout between the layers."""
    lengths, reset, starts = layout
    if starts is not None:  # A packed batch is padded here.
        rows = starts[:-1, None] + torch.arange(len(lengths), device=x.device)
        has_row, rows = rows < starts[1:, None], rows.clamp(max=len(x) - 1)
        padded_masks = [mask if mask is None else mask[rows] for mask in masks]
        y, h_n, c_n = forward(plan, x[rows], h0, c0, (lengths, None, None), weights, padded_masks)
        return y[has_row], h_n, c_n
    wide, runs = torch.promote_types(plan.dtype, torch.float32), len(weights) // SLOTS
    (steps, batch, _), (rows, outputs) = x.shape, weights[1].shape
    x, weights = x.to(wide), [None if weight is None else weight.to(wide) for weight in weights]
    initial = []
    for name, state, width in [("h0", h0, outputs), ("c0", c0, rows // 4)][: 1 + has_cell(plan.settings[0])]:
        _check_shape(name, state, (runs, batch, width) if plan.stacked else (batch, width))
        initial.append(x.new_zeros(runs, batch, width) if state is None else state.to(wide).reshape(runs, batch, width))
    _check_shape("lengths", lengths, (batch,))
    _check_shape("reset", reset, (steps, batch))
    live = None
    if lengths is not None:
        lengths = check_lengths(lengths, steps + 1)[:, None]  # On a GPU a bad one is now -1, and its stream gets NaN.
        live = torch.arange(steps, device=x.device)[:, None, None] < lengths
        x, initial = x.where(live, 0), [state.where(lengths >= 0, math.nan) for state in initial]
    if reset is not None:
        reset = reset[..., None] if live is None else reset[..., None] & live

    finals: list[Sequence[Tensor]] = []
    for layer in range(runs // len(plan.settings)):
        if layer and plan.dropout:
            scale = 1 / (1 - plan.dropout) if plan.dropout < 1 else 0
            x = x * masks[layer - 1] * scale if masks else torch.nn.functional.dropout(x, plan.dropout)
        sides = []
        for settings in plan.settings:
            run = len(finals)
            own, states = Weights(*weights[run * SLOTS : (run + 1) * SLOTS]), [state[run] for state in initial]
            y, *states = _one_direction(Settings(*settings), plan.clip, own, x, states, live, reset)
            sides.append(y)
            finals.append(states)
        x = torch.cat(sides, 2)
    h_n, *c_n = [(torch.stack(of) if plan.stacked else of[0]).to(plan.dtype) for of in zip(*finals, strict=True)]
    return x.to(plan.dtype), h_n, c_n[0] if c_n else None


def backward(
    plan: Plan, inputs: Sequence[Any], needs: Sequence[bool], masks: Sequence[Tensor], grad_outputs: Sequence[Any]
) -> list[Tensor | None]:
    """The gradients of `inputs`, which are x, h0, c0, the layout and the weights, from a new forward pass."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view takes only this call's share of the gradient, even if inputs are tied or computed from one another.
        inputs = [tensor.view_as(tensor) if need else tensor for tensor, need in zip(inputs, needs, strict=True)]
        x, h0, c0, lengths, reset, starts, *weights = inputs
        outputs = forward(plan, x, h0, c0, (lengths, reset, starts), weights, masks)
    used = [at for at, grad in enumerate(grad_outputs) if grad is not None and outputs[at].requires_grad]
    if not used:
        return [None] * len(needs)
    wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
    roots, seeds = [outputs[at] for at in used], [grad_outputs[at] for at in used]
    grads = iter(torch.autograd.grad(roots, wanted, seeds, create_graph=create_graph, allow_unused=True))
    return [next(grads) if need else None for need in needs]


def _check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is not None and tensor.shape != shape:
        raise RuntimeError(f"recurrent: {name} must have the shape {list(shape)}, got {list(tensor.shape)}")


def _one_direction(
    settings: Settings, clip: float, weights: Weights, x: Tensor, states: Sequence[Tensor], live: Any, reset: Any
) -> tuple[Tensor, ...]:
    """y and the final states. `live` and `reset` are bool [steps, batch, 1], or None."""
    x = x if weights.w_ih is None else linear(x, weights.w_ih)
    projected = (x if weights.b_ih is None else x + weights.b_ih).unbind()
    order, outputs = range(len(projected)), []
    for t in reversed(order) if settings.reverse else order:
        boundary = t + settings.reverse  # reset[t] lies between the steps t - 1 and t
        if reset is not None and boundary in order:
            states = [state.masked_fill(reset[boundary], 0) for state in states]
        new = _step(settings, clip, weights, projected[t], *states)
        outputs.append(new[0] if live is None else new[0].where(live[t], 0))
        states = new if live is None else [after.where(live[t], old) for after, old in zip(new, states, strict=True)]
    y = torch.stack(outputs[::-1] if settings.reverse else outputs) if outputs else states[0][None][:0]
    return y, *states


def _step(settings: Settings, clip: float, weights: Weights, x: Tensor, h: Tensor, c: Any = None) -> Sequence[Tensor]:
    """The next states, by the equations in docs/recurrent.md. `x` is the step's input GEMM, with its bias."""
    kind, gate, candidate = _KINDS[settings.cell], _FUNCTIONS[settings.gate], _FUNCTIONS[settings.candidate]
    recurrent = linear(h, weights.w_hh, weights.b_hh)
    if kind == "rnn":
        return (candidate(x + recurrent),)
    if c is None:
        (x_r, x_u, x_k), (h_r, h_u, h_k) = x.chunk(3, 1), recurrent.chunk(3, 1)
        r, u = gate(x_r + h_r), gate(x_u + h_u)
        k = candidate(x_k + (r * h_k if kind == "gru" else linear(r * h, weights.w_hh, weights.b_hh).chunk(3, 1)[2]))
        return (u * h + (1 - u) * k if settings.gate_keeps_state else (1 - u) * h + u * k,)
    (i, f, g, o), peepholes = (x + recurrent).chunk(4, 1), weights.peepholes
    if peepholes is not None:
        i, f = i + peepholes[0] * c, f + peepholes[1] * c
    c = gate(f) * c + gate(i) * candidate(g)
    c = c if clip == math.inf else c.clamp(-clip, clip)
    h = gate(o if peepholes is None else o + peepholes[2] * c) * _FUNCTIONS[settings.cell_activation](c)
    return h if weights.w_proj is None else linear(h, weights.w_proj), c
