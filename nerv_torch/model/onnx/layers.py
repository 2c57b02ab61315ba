"""Each built-in layer in ONNX."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import layers as L
from ...layers.recurrent import RecurrentLayer
from .builder import END, FLOAT, INT64, Builder, Signal
from .features import cmvn, fbank
from .recurrent import Weights, recurrent

_SAME_NAME = {"linear": "Identity", "softrelu": "Softplus", "exponential": "Exp"}


def activation(g: Builder, name: str, x: str) -> str:
    """Any of the table of activations, "gelu", "silu" or "softmax"."""
    match name:
        case "stanh":
            return g.Mul(g.Tanh(g.Mul(x, 2 / 3)), 1.7159)
        case "brelu":
            return g.Clip(x, 0.0, 24.0)
        case "square":
            return g.Mul(x, x)
        case "silu":
            return g.Mul(x, g.Sigmoid(x))
        case "gelu":
            return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, math.sqrt(2))), 1.0)), 0.5)
    return getattr(g, _SAME_NAME.get(name, name.capitalize()))(x)


def is_built_in(layer: L.Layer) -> bool:
    """Whether our own code computes its outputs, and not a user's subclass."""
    return type(layer).propagate.__module__.startswith(f"{L.__name__}.")


def across_rows(g: Builder, layer: L.Layer, weights: Weights, x: Signal) -> Signal | None:
    """The output of a layer that reads other rows than its own, or None for any other layer."""
    clock = x.clock
    match layer:
        case L.StackLayer():
            offsets = [layer.start + tap * layer.dilation for tap in range(layer.length)]
            return g.window(x, offsets, layer.stride, weights.get("padding", "zeros"))
        case L.RowConvLayer():
            window = g.window(x, range(layer.length))
            taps = g.Reshape(window, [0, 0, layer.length, x.width])
            y, clock = g.ReduceSum(g.Mul(taps, weights["filter"]), [2], keepdims=0), window.clock
        case L.FbankLayer():
            return fbank(g, layer, x)
        case L.CmvnLayer():
            y = cmvn(g, layer, x)
        case L.RepeatLayer():
            return g.repeat(x, g.network_clock)
        case RecurrentLayer():
            y = recurrent(g, layer, weights, x)
        case L.GlobalPoolLayer():
            y, clock = _pool(g, layer.mode, x), None
        case L.SequencePoolLayer():
            y = g.Expand(_pool(g, layer.mode, x), g.Shape(x))
        case L.SequenceSoftmaxLayer():
            y = g.Softmax(x, axis=1)
        case _:
            return None
    return Signal(y, layer.dim_out[0], clock)


def by_row(g: Builder, layer: L.Layer, weights: Weights, inputs: Sequence[str]) -> str | None:
    """The output of a layer that treats each row alone, or None for any other layer."""
    x, rows = inputs[0], {slot: matrix[0] for slot, matrix in weights.items()}
    match layer:
        case L.AffineLayer():
            factors = [matrix for slot, matrix in weights.items() if slot != "bp"]
            terms = [
                (g.Mul if port in layer.diagonal else g.MatMul)(x, factor)
                for port, (x, factor) in enumerate(zip(inputs, factors, strict=True), 1)
            ]
            return activation(g, layer.activation, functools.reduce(g.Add, terms + [rows.get("bp")] * layer.biased))
        case L.TransposedAffineLayer():
            y = g.MatMul(x, weights["ltp"].T)
            return g.Add(y, rows["bp"]) if layer.biased else y
        case L.ActivationLayer():
            return activation(g, layer.activation, x)
        case L.SoftmaxLayer():
            return g.Softmax(x)
        case L.BlockSoftmaxLayer():
            ends = np.cumsum(layer.blocks)
            blocks = (g.Slice(x, [end - size], [end], [2]) for end, size in zip(ends, layer.blocks, strict=True))
            return g.Concat(*map(g.Softmax, blocks), axis=2)
        case L.DropoutLayer() | L.SpecAugmentLayer() | L.ClipGradientLayer() | L.PrintLayer():
            return x
        case L.CombinerLayer():
            terms = [x if by == 1 else g.Mul(x, float(by)) for x, by in zip(inputs, layer.lambdas, strict=True)]
            return functools.reduce(g.Add, terms)
        case L.ElemMulLayer():
            return g.Mul(*inputs)
        case L.BiasLayer():
            return g.Add(x, rows["bias"])
        case L.WindowLayer():
            return g.Mul(x, rows["window"])
        case L.ConcatLayer():
            return g.Concat(*inputs, axis=2)
        case L.SelectLayer():
            return g.Gather(x, layer.columns, axis=2)
        case L.EmbeddingLayer():
            return g.Gather(weights["ltp"], g.Cast(g.Squeeze(x, [2]), to=INT64))
        case L.LayerNormLayer():
            return g.LayerNormalization(x, rows["scale"], rows["bp"], epsilon=float(layer.epsilon))
        case L.LengthNormLayer():
            return _unit(g, x)
        case L.CosSimLayer():
            return g.Mul(g.ReduceSum(g.Mul(*(_unit(g, x) for x in inputs)), [2]), float(layer.scale))
        case L.ParametricReluLayer():
            return g.Mul(x, g.Where(g.Greater(x, 0.0), rows["alpha"], rows["beta"]))
        case L.BatchNormLayer():
            scale, pixels = rows["scale"] / np.sqrt(rows["variance"] + layer.epsilon), layer.dim_in[0] // layer.channels
            return g.Add(g.Mul(x, scale.repeat(pixels)), (rows["bp"] - rows["mean"] * scale).repeat(pixels))
        case L.MaxoutLayer():
            groups = [layer.channels // layer.groups, layer.groups, layer.dim_in[0] // layer.channels]
            return _as_images(g, layer, x, groups, lambda maps: g.ReduceMax(maps, [2]))
        case L.CrossMapNormLayer():
            size, alpha, beta = layer._settings
            window = {"kernel_shape": [size, 1], "pads": [(size - 1) // 2, 0, size // 2, 0], "count_include_pad": 1}
            shape = [1, layer.channels, layer.dim_in[0] // layer.channels]
            means = _as_images(g, layer, g.Mul(x, x), shape, lambda maps: g.AveragePool(maps, **window))
            return g.Mul(x, g.Pow(g.Add(g.Mul(means, float(alpha * size)), 1.0), -float(beta)))
        case L.ConvLayer():
            filters = weights["ltp"].T.reshape(layer.shape_out[0], -1, *layer.kernel)
            window = {
                "strides": layer.stride,
                "pads": layer.padding,
                "dilations": layer.dilation,
                "group": layer.groups,
            }
            return _as_images(g, layer, x, layer.shape, lambda maps: g.Conv(maps, filters, rows["bp"], **window))
        case L.PoolLayer():
            pool = g.MaxPool if layer.mode == "max" else g.AveragePool
            window = {"kernel_shape": layer.kernel, "strides": layer.stride, "pads": layer.padding}
            return _as_images(g, layer, x, layer.shape, lambda maps: pool(maps, **window))
    return None


def _unit(g: Builder, x: str) -> str:
    length = g.ReduceL2(x, [2])
    return g.Div(x, g.Where(g.Equal(length, 0.0), 1.0, length))


def _as_images(g: Builder, layer: L.Layer, x: str, shape: Sequence[int], change: Callable[[str], Any]) -> str:
    rows = g.Concat(g.Shape(x, end=2), layer.dim_out, axis=0)
    return g.Reshape(change(g.Reshape(x, [-1, *shape])), rows, allowzero=1)


def _pool(g: Builder, mode: str, x: Signal) -> str:
    match mode:
        case "first":
            return g.Slice(x, [0], [1], [1])
        case "last":
            return g.Slice(x, [-1], [END], [1])
        case "sqrt":
            return g.Div(g.ReduceSum(x, [1]), g.Sqrt(g.Cast(g.Shape(x, start=1, end=2), to=FLOAT)))
    return getattr(g, f"Reduce{mode.capitalize()}")(x, [1])
