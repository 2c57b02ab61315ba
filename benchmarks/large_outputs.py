"""Training steps of hsigmoid and NCE with 200,000 classes, beside our full softmax and PyTorch. Also row_conv."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import nerv_torch as nt
from nerv_torch import layers as L
from nerv_torch.check.measure import Work

from ._steps import products_in
from .harness import Bench

SAMPLES, RULE = 20, nt.SGD(1e-3)
# The steps, the streams and the width. The language model is that of examples/lm/lstm.toml, with a larger vocabulary.
MODELS = {"hidden layer": (1, 2048, 256), "language model": (35, 32, 200)}


class Peer(nn.Module):
    """The same model in PyTorch. With `sparse`, the gradients of its tables are sparse tensors."""

    def __init__(self, model: str, method: str, classes: int, sparse: bool = False) -> None:
        super().__init__()
        width, self.method, self.classes = MODELS[model][2], method, classes
        self.words = nn.Embedding(classes, width, sparse=sparse) if model == "language model" else None
        self.body = nn.LSTM(width, width) if self.words else nn.Linear(width, width)
        self.rows, self.biases = (nn.Embedding(classes, size, sparse=sparse) for size in (width, 1))
        nn.init.uniform_(self.rows.weight, -(width**-0.5), width**-0.5)

    def hidden(self, x: Tensor) -> Tensor:
        return self.body(self.words(x))[0].flatten(0, 1) if self.words else self.body(x).tanh()

    def decisions(self, labels: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        """The rows of the table, the signs that their scores should have, and what is taken from those."""
        if self.method == "hsigmoid":
            codes = (labels[:, None] + self.classes) >> torch.arange(
                (self.classes - 1).bit_length(), device=labels.device
            )
            return ((codes >> 1) - 1).clamp(min=0), (2 * (codes & 1) - 1) * (codes > 1), 0.0
        ids = torch.cat([labels[:, None], zipf((len(labels), SAMPLES), self.classes, labels.device)], 1)
        noise = (1 / (ids + 1)).log1p() / math.log(self.classes + 1)
        return ids, 1 - 2 * torch.arange(1 + SAMPLES, device=labels.device).sign(), (SAMPLES * noise).log()

    def loss(self, hidden: Tensor, labels: Tensor) -> Tensor:
        ids, signs, shifts = self.decisions(labels)
        scores = (self.rows(ids) * hidden[:, None]).sum(2) + self.biases(ids)[..., 0] - shifts
        return -(F.logsigmoid(signs * scores) * signs.abs()).sum(1).mean()

    @torch.no_grad()
    def update_by_hand(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Writes out the gradient, and adds it to the rows with atomics. Returns that of `hidden`."""
        ids, signs, shifts = self.decisions(labels)
        rows = self.rows(ids)
        scores = (rows * hidden[:, None]).sum(2) + self.biases(ids)[..., 0] - shifts
        grads = (-signs * (-signs * scores).sigmoid() / len(labels))[..., None]
        self.rows.weight.index_put_((ids,), -RULE.lrate * grads * hidden[:, None], accumulate=True)
        self.biases.weight.index_put_((ids,), -RULE.lrate * grads, accumulate=True)
        return (grads * rows).sum(1)


def zipf(shape: tuple[int, ...], classes: int, device: str | torch.device) -> Tensor:
    return ((classes + 1) ** torch.rand(shape, device=device) - 1).long().clamp(max=classes - 1)


def network(bench: Bench, model: str, method: str, classes: int) -> nt.Network:
    steps, streams, width = MODELS[model]
    layers: list[L.Layer] = [L.AffineLayer("hidden", width, width), L.TanhLayer("tanh", width)]
    if model == "language model":
        layers = [
            L.EmbeddingLayer("words", 1, width, vocab_size=classes),
            L.LSTMLayer("lstm", width, width, peepholes=False),
        ]
    if method == "softmax":
        layers += [L.AffineLayer("logits", width, classes), L.SoftmaxCELayer("top", classes, compressed=True)]
    elif method == "hsigmoid":
        layers.append(L.HSigmoidLayer("top", width, num_classes=classes))
    else:
        layers.append(L.NCELayer("top", width, num_classes=classes, samples=SAMPLES, noise="zipf"))
    graph = L.GraphLayer("net", layers, [*L.chain(layers), ("<input>[2]", "top[2]")])
    return nt.Network(graph, None, streams, steps, bench.device, "tf32")


def time_ours(bench: Bench, net: nt.Network, x: Tensor, labels: Tensor) -> float:
    for _ in range(2):
        net.train_step([x, labels], RULE)
    microseconds = bench.time(lambda: net.train_step(net.inputs, RULE))
    if not math.isfinite(net.total_loss()):
        raise AssertionError("the loss diverged, so the updates were skipped")
    return microseconds


def check_update(bench: Bench, name: str, net: nt.Network, peer: Peer, x: Tensor, labels: Tensor) -> None:
    """One step's change of the tree's rows, against float64's for the same hidden values."""
    table, bias = (net.weights[id].trans for id in ("top_ltp", "top_bp"))
    exact = table.double().requires_grad_(), bias.double()
    net.train_step([x, labels], nt.SGD(10.0))
    (ids, signs, _), hidden = peer.decisions(labels), net.layer_inputs("top")[0].double()
    scores = (exact[0][ids] * hidden[:, None]).sum(2) + exact[1][ids, 0]
    (F.logsigmoid(signs * scores) * signs.abs()).sum().backward()
    bench.check(f"{name}: the update", table - exact[0], 10 / net.batch_size * exact[0].grad, 1e-4)


def compare(bench: Bench, name: str, model: str, method: str, classes: int) -> None:
    steps, streams, width = MODELS[model]
    labels = zipf((steps * streams,), classes, bench.device)
    x = labels.roll(streams).view(steps, streams) if steps > 1 else torch.randn(streams, width, device=bench.device)
    with torch.device(bench.device):
        dense, sparse = (Peer(model, method, classes, sparse) for sparse in (False, True))
    if method == "hsigmoid":
        check_update(bench, name, network(bench, model, method, classes), dense, x, labels)
    ours, softmax = (time_ours(bench, network(bench, model, each, classes), x, labels) for each in (method, "softmax"))

    def step_of(peer: Peer, loss: Callable[[Tensor, Tensor], Tensor]) -> Work:
        optimiser = torch.optim.SGD(peer.parameters(), RULE.lrate, fused=peer is dense)
        return lambda: (optimiser.zero_grad(), loss(peer.hidden(x), labels).backward(), optimiser.step())

    more: dict[str, float | str] = {"our full softmax": softmax, "its ratio, where the target is 10": softmax / ours}
    with products_in("tf32"):
        peers = {"eager, sparse gradients": bench.time(step_of(sparse, sparse.loss))}
        if bench.cuda:
            peers["graph"] = bench.time_graph(step_of(dense, dense.loss))
        if bench.cuda and bench.compile:
            torch.compiler.reset()
            peers["compiled graph"] = bench.time_graph(step_of(dense, torch.compile(dense.loss, dynamic=False)))
            update = torch.compile(dense.update_by_hand, dynamic=False)
            optimiser = torch.optim.SGD(dense.body.parameters(), RULE.lrate, fused=True)

            def by_hand() -> None:
                optimiser.zero_grad()
                vectors = dense.words.weight.detach()[x].requires_grad_() if dense.words else x
                hidden = dense.body(vectors)[0].flatten(0, 1) if dense.words else dense.hidden(x)
                hidden.backward(update(hidden.detach(), labels))
                optimiser.step()
                if dense.words:
                    dense.words.weight.data.index_add_(0, x.flatten(), vectors.grad.flatten(0, 1), alpha=-RULE.lrate)

            more["compiled graph, rows updated by hand"] = bench.time_graph(by_hand)
    bench.row(name, ours, peers, None, 2.0 if bench.cuda else None, more)


def row_conv(bench: Bench, name: str, sequences: int, frames: int, width: int, taps: int) -> None:
    x, weight = (
        torch.randn(rows, width, device=bench.device, requires_grad=True) for rows in (sequences * frames, taps)
    )
    offsets, err = torch.arange(sequences + 1, device=bench.device) * frames, torch.randn_like(x)

    def depthwise(x: Tensor, weight: Tensor) -> Tensor:
        padded = F.pad(x.view(sequences, frames, width).mT, (0, taps - 1))
        return F.conv1d(padded, weight.t()[:, None], groups=width).mT.flatten(0, 1)

    bench.check(name, nt.ops.row_conv(x, weight, offsets), depthwise(x.double(), weight.double()), 1e-5)
    ours, peer = (
        bench.time_graph(lambda conv=conv: torch.autograd.grad(conv(x, weight), (x, weight), err))  # type: ignore[misc]
        for conv in (lambda x, weight: nt.ops.row_conv(x, weight, offsets), depthwise)
    )
    bench.row(name, ours, {"depthwise conv1d": peer}, bench.floor(5 * x.nbytes))


def run(bench: Bench) -> None:
    classes = 200_000 if bench.cuda else 20_000
    bench.table(f"A training step with {classes:,} classes, in tf32")
    for model in MODELS:
        for method in "hsigmoid", "nce":
            if bench.wants(name := f"{method} after a {model}"):
                compare(bench, name, model, method, classes)
    bench.table("row_conv, forward and backward, in float32")
    for shape in (32, 500, 1024, 20), (64, 1000, 161, 5), (8, 100, 256, 3):
        if bench.wants(name := "row_conv: {} x {} frames of {}, {} taps".format(*shape)):
            row_conv(bench, name, *shape)
