"""A model's feature transforms in ONNX."""

from __future__ import annotations

import numpy as np

from ...data import transforms as T
from .builder import FLOAT, Builder, Signal
from .layers import activation


def transform(g: Builder, step: T.Transform, x: Signal) -> Signal:
    """Raises ValueError for a class that is not built in."""
    width = step.output_dim(x.width)
    match step:
        case _ if type(step).__call__.__module__ != T.__name__:
            raise ValueError("only built-in transforms have an ONNX form")
        case T.Splice():
            return g.window(x, step.shifts.tolist(), beyond="edge")
        case T.Deltas():
            reach = step.order * step.window
            # What it makes of an impulse gives its filters.
            filters = step(np.eye(2 * reach + 1))[reach].reshape(step.order + 1, -1)
            window = g.window(x, range(-reach, reach + 1), beyond="edge")
            parts = g.MatMul(filters, g.Reshape(window, [0, 0, 2 * reach + 1, x.width]))
            return Signal(g.Reshape(parts, [0, 0, width]), width, window.clock)
        case T.Cmvn():
            y = _cmvn(g, step, x)
        case T.Rearrange():
            y = g.Gather(x, step(np.arange(width)[None])[0], axis=2)
        case T.Normalize():
            shift, scale = step.arrays()
            y = g.Mul(g.Add(x, shift), scale)
        case T.Affine():
            y = g.MatMul(x, step.weight)
            y = y if step.bias is None else g.Add(y, step.bias)
        case T.Activation():
            y = activation(g, step.function, x.name)
        case _:
            raise ValueError("this kind of transform has no ONNX form")
    return Signal(y, width, x.clock)


def _cmvn(g: Builder, step: T.Cmvn, x: Signal) -> str:
    if step.per == "utterance":
        centred = g.Sub(x, g.ReduceMean(x, [1]))
        variance = g.ReduceMean(g.Mul(centred, centred), [1])
    else:
        statistics = g.input("cmvn", FLOAT, ["batch", 2, x.width + 1])
        moments = g.Div(
            g.Slice(statistics, [0], [-1], [2]), g.Slice(statistics, [0, x.width], [1, x.width + 1], [1, 2])
        )
        mean, square = g.Split(moments, axis=1, num_outputs=2, outputs=2)
        centred, variance = g.Sub(x, mean), g.Sub(square, g.Mul(mean, mean))
    return g.Div(centred, g.Sqrt(g.Max(variance, 1e-20))) if step.variance else centred
