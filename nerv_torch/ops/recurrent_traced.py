"""Recurrent layers under torch.compile and torch.export, where each direction of each layer is one op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import recurrent_pass, recurrent_stack, recurrent_unrolled
from ._library import library
from ._modes import in_forward_ad
from ._torch_private import cudnn_enabled, fp32_precision
from .recurrent_pass import SLOTS, Saved, Settings
from .recurrent_stack import Layout, Plan

AS_CUDNN = 2
"""A value of `Settings.tf32` that is looked up at each run of the graph."""
_TF32 = Settings._fields.index("tf32")


def cudnn_uses_tf32() -> bool:
    """Whether torch's own recurrent modules would use TF32: by cuDNN's flag, or by matmul's if cuDNN is off."""
    return fp32_precision("cuda", "rnn" if cudnn_enabled() else "matmul") == "tf32"


def forward(
    plan: Plan, x: Tensor, h0: Any, c0: Any, layout: Layout, weights: Sequence[Any]
) -> tuple[Tensor, Tensor, Tensor]:
    (lengths, reset, starts), passes = layout, len(weights) // SLOTS
    h, c = ([None] * passes if state is None else state.unbind() if plan.stacked else [state] for state in (h0, c0))
    finals: list[Sequence[Tensor]] = []
    for layer in range(passes // len(plan.settings)):
        x = torch.nn.functional.dropout(x, plan.dropout) if layer and plan.dropout else x
        sides = []
        for settings in plan.settings:
            at = len(finals)
            tensors = (x, *weights[at * SLOTS : (at + 1) * SLOTS], h[at], c[at])
            train = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
            options = lengths, reset, settings, plan.clip, plan.dtype, train, starts
            y, *last, _ = torch.ops.nerv.recurrent(*tensors, *options)
            sides.append(y)
            finals.append(last)
        x = torch.cat(sides, -1) if len(sides) == 2 else sides[0]
    h_n, c_n = [torch.stack(state) for state in zip(*finals, strict=True)] if plan.stacked else finals[0]
    return x, h_n, c_n


def _resolved(settings: Sequence[int]) -> Sequence[int]:
    if settings[_TF32] != AS_CUDNN:
        return settings
    return [*settings[:_TF32], int(cudnn_uses_tf32()), *settings[_TF32 + 1 :]]


def _forward(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *weights, h0, c0, lengths, reset, settings, clip, dtype, train, starts = rest
    if in_forward_ad():
        raise NotImplementedError("an exported recurrent layer has no forward-mode derivative; call it eagerly")
    plan, layout = Plan([_resolved(settings)], clip, dtype), (lengths, reset, starts)
    y, h_n, c_n, kept = recurrent_stack.forward(plan, x, h0, c0, layout, weights, 0 if train else math.inf)
    return y, h_n, x.new_empty(0) if c_n is None else c_n, kept[-1] if train else x.new_empty(0)


def decompose(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The op `nerv::recurrent` in torch's own ops, for the number of steps that x has."""
    arguments: Sequence[Any] = (*rest, None)  # The dispatcher leaves out a `starts` of None.
    *weights, h0, c0, lengths, reset, settings, clip, dtype, _train, starts = arguments[: SLOTS + 9]
    y, h_n, c_n = recurrent_unrolled.forward(
        Plan([settings], clip, dtype), x, h0, c0, (lengths, reset, starts), weights
    )
    return y, h_n, x.new_empty(0) if c_n is None else c_n, x.new_empty(0)


def _backward(x: Tensor, *rest: Any) -> list[Tensor]:
    *weights, lengths, reset, settings, clip, activations, dy, dh_n, dc_n, wanted, starts = rest
    saved = Saved(x, weights, lengths, reset, _resolved(settings), clip, activations, starts)
    dx, d_weights, dh0, dc0 = recurrent_pass.backward(saved, dy, dh_n, dc_n, wanted)
    return [gradient for gradient in (dx, *d_weights, dh0, dc0) if gradient is not None]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    *tensors, ctx.settings, ctx.clip, ctx.dtype, ctx.train, starts = inputs
    ctx.save_for_backward(*tensors, starts, output[3])
    ctx.mark_non_differentiable(output[3])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Any, dh_n: Any, dc_n: Any, _: Any) -> tuple[Any, ...]:
    x, *weights, h0, c0, lengths, reset, starts, activations = ctx.saved_tensors
    dc_n = dc_n if recurrent_pass.has_cell(ctx.settings) else None
    wanted, options = ctx.needs_input_grad[:9], (lengths, reset, ctx.settings, ctx.clip)
    rest = [None] * (len(ctx.needs_input_grad) - len(wanted))
    if recurrent_unrolled.is_needed_backward(dy, dh_n, dc_n):
        plan, inputs = Plan([ctx.settings], ctx.clip, ctx.dtype), (x, h0, c0, lengths, reset, starts, *weights)
        needs = (wanted[0], *wanted[7:], False, False, False, *wanted[1:7])
        dx, dh0, dc0, _, _, _, *d_weights = recurrent_unrolled.backward(plan, inputs, needs, (), (dy, dh_n, dc_n))
        return dx, *d_weights, dh0, dc0, *rest
    if not ctx.train:  # A program that was exported for inference keeps no activations.
        activations = torch.ops.nerv.recurrent(x, *weights, h0, c0, *options, ctx.dtype, True, starts)[3]
    dy = recurrent_stack.output_gradient(dy, x, weights[1].size(1), ctx.dtype)
    made = iter(torch.ops.nerv.recurrent_backward(x, *weights, *options, activations, dy, dh_n, dc_n, wanted, starts))
    return *[next(made) if want else None for want in wanted], *rest


def _define(name: str, arguments: str, returns: str, run: Any) -> None:
    weights = "Tensor? w_ih, Tensor w_hh, Tensor? w_proj, Tensor? b_ih, Tensor? b_hh, Tensor? peepholes"
    schema = f"{name}(Tensor x, {weights}, {arguments}, Tensor? starts=None) -> {returns}"
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    count = schema.partition("->")[0].count(",") + 1
    for key in ("CompositeExplicitAutograd", "Meta"):  # The dispatcher leaves out a `starts` of None.
        library.impl(name, lambda *args: run(*(*args, None)[:count]), key)


_OPTIONS = "Tensor? lengths, Tensor? reset, int[] settings, float cell_clip"
_define(
    "recurrent",
    f"Tensor? h0, Tensor? c0, {_OPTIONS}, ScalarType dtype, bool train",
    "(Tensor y, Tensor h_n, Tensor c_n, Tensor saved)",
    _forward,
)
_define(
    "recurrent_backward",
    f"{_OPTIONS}, Tensor saved, Tensor dy, Tensor? dh_n, Tensor? dc_n, bool[] wanted",
    "Tensor[]",
    _backward,
)
torch.library.register_autograd("nerv::recurrent", _differentiate, setup_context=_keep, lib=library)
