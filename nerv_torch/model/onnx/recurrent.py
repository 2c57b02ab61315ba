"""Recurrent layers in ONNX: its LSTM, GRU and RNN, or a Scan for a cell that those cannot express."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...io.source import Array
from ...layers import GRULayer, LSTMLayer, RNNLayer
from ...layers.recurrent import SLOTS, RecurrentLayer
from .builder import END, Builder, Signal

Weights = Mapping[str, Array]


def recurrent(g: Builder, layer: RecurrentLayer, weights: Weights, x: Signal) -> str:
    """Each direction of each level is a node of its own."""
    rows, widths = x.name, layer._state_widths
    for level in layer._levels:
        parts = []
        for side in layer._directions:
            own = {slot: weights[slot + level + side] for slot in SLOTS if slot + level + side in weights}
            states, keepers = zip(*(g.state(name + level, width) for name, width in widths.items()), strict=True)
            backwards = layer.reverse or bool(side)
            scanned = isinstance(layer, LSTMLayer) and ("ltp_proj" in own or layer.cell_clip is not None)
            run = functools.partial(_scanned_lstm if scanned else _native, g, layer, own)
            (y,), last = g.recur([_reversed(g, rows) if backwards else rows], states, run)
            parts.append(_reversed(g, y) if backwards else y)
            for keep, state in zip(keepers, last, strict=True):
                keep(state)
        rows = g.Concat(*parts, axis=2)
    return rows


def _reversed(g: Builder, rows: str) -> str:
    return g.Slice(rows, [-1], [-END], [1], [-1])


def _native(g: Builder, layer: Any, weights: Weights, inputs: Sequence[str], states: Sequence[str]) -> Any:
    options: dict[str, Any]
    if isinstance(layer, RNNLayer):
        kind, order, signs, options = "RNN", [0], [1], {"activations": [layer.activation.capitalize()]}
    elif isinstance(layer, GRULayer):  # in the reset-before form, our update gate is one minus ONNX's
        kind, order, signs = "GRU", [1, 0, 2], [1 if layer.reset_after else -1, 1, 1]
        options = {"linear_before_reset": int(layer.reset_after)}
    else:
        kind, order, signs, options = "LSTM", [0, 3, 1, 2], [1] * 4, {}

    def gates(slot: str) -> Array:
        """[1, gates * cells, rows], in ONNX's order."""
        blocks = np.split(weights.get(slot, np.zeros_like(weights["bp"])).T, len(order))
        return np.concatenate([sign * blocks[gate] for gate, sign in zip(order, signs, strict=True)])[None]

    bias = np.concatenate([gates("bp"), gates("bp_rec")], 1)[..., 0]
    arguments = [inputs[0], gates("ltp"), gates("ltp_rec"), bias, "", *(g.Unsqueeze(state, [0]) for state in states)]
    if "peepholes" in weights:
        arguments.append(weights["peepholes"][[0, 2, 1]].reshape(1, -1))
    y, *last = getattr(g, kind)(*arguments, outputs=1 + len(states), hidden_size=layer.cell_dim, **options)
    return [g.Squeeze(y, [1])], [g.Squeeze(state, [0]) for state in last]


def _scanned_lstm(g: Builder, layer: Any, weights: Weights, inputs: Sequence[str], states: Sequence[str]) -> Any:
    def gate(total: str, row: int, cell: str) -> str:
        return g.Sigmoid(g.Add(total, g.Mul(cell, weights["peepholes"][row])) if "peepholes" in weights else total)

    def step(inputs: Sequence[str], states: Sequence[str]) -> Any:
        h, c = states
        i, f, k, o = g.Split(g.Add(inputs[0], g.MatMul(h, weights["ltp_rec"])), axis=1, num_outputs=4, outputs=4)
        c = g.Add(g.Mul(gate(f, 1, c), c), g.Mul(gate(i, 0, c), g.Tanh(k)))
        if layer.cell_clip is not None:
            c = g.Clip(c, -float(layer.cell_clip), float(layer.cell_clip))
        h = g.Mul(gate(o, 2, c), g.Tanh(c))
        h = g.MatMul(h, weights["ltp_proj"]) if "ltp_proj" in weights else h
        return [h], [h, c]

    return g.scan([g.Add(g.MatMul(inputs[0], weights["ltp"]), weights["bp"][0])], states, step)
