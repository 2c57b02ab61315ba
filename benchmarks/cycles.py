"""The training step of an LSTM wired by hand from NERV's gate layers, beside `LSTMLayer` and the stepped cycle."""

from __future__ import annotations

import torch

import nerv_torch as nt
from nerv_torch import layers as L
from nerv_torch.network.fusions import FUSIONS

from ._steps import RULE, TOLERANCES
from .harness import Bench

CLASSES = 64  # few, so that the recurrent layer is nearly all of the step


def lstm_by_hand(dim_in: int, dim: int) -> L.GraphLayer:
    gates = [L.LSTMGateLayer(id, [dim_in, dim, dim], dim, diagonal=[3]) for id in "ifo"]
    layers = [*gates, L.AffineLayer("a", [dim_in, dim], dim), L.CombinerLayer("c", dim)]
    layers += [L.TanhLayer(id, dim) for id in "gt"] + [L.ElemMulLayer(id, dim) for id in "nkh"]
    # Each layer's inputs. A capital is the value from the step before.
    inputs = {
        "i": "xHC",
        "f": "xHC",
        "o": "xHc",
        "a": "xH",
        "g": "a",
        "n": "ig",
        "k": "fC",
        "c": "nk",
        "t": "c",
        "h": "ot",
    }
    connections = [
        ("<input>[1]" if source == "x" else f"{source.lower()}[1]", f"{id}[{port}]", int(source.isupper()))
        for id, sources in inputs.items()
        for port, source in enumerate(sources, 1)
    ]
    return L.GraphLayer("lstm", layers, [*connections, ("h[1]", "<output>[1]", 0)])


def classifier(recurrent: L.Layer) -> L.GraphLayer:
    layers = [recurrent, L.AffineLayer("top", recurrent.dim_out, CLASSES), L.SoftmaxCELayer("ce", CLASSES, True)]
    return L.GraphLayer("net", layers, [*L.chain(layers), ("<input>[2]", "ce[2]")])


def compare(bench: Bench, width: int, steps: int, batch: int, precision: str) -> None:
    if not bench.wants(name := f"LSTM {width}, T {steps}, batch {batch}, {precision}"):
        return
    by_hand, shape = classifier(lstm_by_hand(width, width)), (None, batch, steps, bench.device)
    compiled = nt.Network(by_hand, *shape, precision)
    built_in = nt.Network(classifier(L.LSTMLayer("lstm", width, width)), *shape, precision)
    stepped = nt.Network(by_hand, *shape, precision, fuse=set(FUSIONS) - {"cycle"})
    exact = nt.Network(by_hand, *shape, "fp64", fuse=False)
    inputs = [torch.randn(steps, batch, width), torch.randint(CLASSES, (steps, batch))]
    for net in compiled, built_in, stepped, exact:
        net.train_step(inputs, RULE)
    for id, weight in exact.weights.items():  # The first step leaves the gradient in the momentum.
        bench.check(f"{name}: {id}", compiled.weights[id].velocity, weight.velocity, TOLERANCES[precision])
    ours, layer, slow = bench.race(
        *(lambda net=net: net.train_step(net.inputs, RULE) for net in (compiled, built_in, stepped))
    )
    bench.row(name, ours, {"LSTMLayer": layer}, target=0.8, more={"stepped": slow})


def run(bench: Bench) -> None:
    bench.table("The training step of an LSTM wired by hand")
    rng = bench.random()
    drawn = 8 * rng.randint(20, 100), rng.randint(30, 100), rng.randint(8, 64)
    for shape in [(512, 200, 32), (512, 20, 64), drawn] if bench.cuda else [(256, 100, 16), (256, 20, 16)]:
        for precision in ("bf16", "tf32") if bench.cuda else ("fp32",):
            compare(bench, *shape, precision)
