"""Audio, and the layers that make features of it, in ONNX."""

from __future__ import annotations

from ...layers import CmvnLayer, FbankLayer
from ...ops.features import fbank_matrices
from .builder import DOUBLE, END, FLOAT, Builder, Signal


def audio_input(g: Builder, hop: int) -> Signal:
    """Declares the samples, and gives them as rows of `hop`. The last row is filled up with zeros."""
    g.start(g.input("audio", FLOAT, ["batch", "samples"]))
    return g.window(Signal(g.Unsqueeze("audio", [2]), 1), range(hop), hop)


def fbank(g: Builder, layer: FbankLayer, x: Signal) -> Signal:
    """The FFT is a product with a matrix, which every runtime has."""
    transform, filters = (matrix.numpy(force=True) for matrix in fbank_matrices(layer.settings, layer.dim_out[0]))
    stacked = g.window(x, range(layer.look_ahead + 1))
    frames = g.Slice(stacked, [0], [layer.settings.window], [2])
    spectrum = g.MatMul(g.Sub(frames, g.ReduceMean(frames, [2])), transform)
    power = g.Add(*g.Split(g.Mul(spectrum, spectrum), axis=2, num_outputs=2, outputs=2))
    return Signal(g.Log(g.Max(g.MatMul(power, filters), float(layer.settings.floor))), layer.dim_out[0], stacked.clock)


def cmvn(g: Builder, layer: CmvnLayer, x: Signal) -> str:
    """The causal form's state is the mean and the sum of squared deviations. Sums within a piece are float64."""
    if layer.causal and x.clock:
        states, keepers = zip(*(g.state(name, 1, x.width) for name in ("mean", "deviations")), strict=True)
        begin, end = g.span(x.clock)
        counts = g.Unsqueeze(g.Range(g.Squeeze(begin), g.Squeeze(g.Add(end, 1)), 1), [1])
        wide, mean, deviations, seen, counted = (
            g.Cast(value, to=DOUBLE) for value in (x, *states, begin, g.Max(counts, 1))
        )
        # Row 0 stands for the earlier pieces.
        total = g.Mul(mean, seen)
        sums = g.CumSum(g.Concat(total, wide, axis=1), 1)
        squares = g.CumSum(g.Concat(g.Add(deviations, g.Mul(total, mean)), g.Mul(wide, wide), axis=1), 1)
        mean = g.Div(sums, counted)
        mean, deviations = g.Cast(mean, to=FLOAT), g.Max(g.Cast(g.Sub(squares, g.Mul(sums, mean)), to=FLOAT), 0.0)
        for keep, rows in zip(keepers, (mean, deviations), strict=True):
            keep(g.Slice(rows, [-1], [END], [1]))
        mean, deviations, count = (g.Slice(rows, [1], [END], [-2]) for rows in (mean, deviations, counts))
        centred = g.Sub(x, mean)
    else:
        centred, count = g.Sub(x, g.ReduceMean(x, [1])), g.Shape(x, start=1, end=2)
        deviations = g.ReduceSumSquare(centred, [1])
    if not layer.variance:
        return centred
    return g.Mul(centred, g.Sqrt(g.Div(g.Cast(g.Add(count, 1), to=FLOAT), g.Add(deviations, 1.0))))
