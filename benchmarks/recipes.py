"""The training steps of the AN4 recipes that train on whole utterances with AdamW, beside the same models in PyTorch.

Each has two cases. With uneven lengths like AN4's, we pack the utterances as the trainer does, and PyTorch pads them.
With equal lengths, as perfect bucketing would give, both run the same shape and neither has any padding.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import rnn

import nerv_torch as nt
from nerv_torch import data
from nerv_torch import layers as L
from nerv_torch.check.measure import Work
from nerv_torch.model import graph as graphs
from nerv_torch.train import Recipe
from nerv_torch.train.rules import make_rule

from ._steps import check_gradients, products_in, relu_outputs
from .harness import Bench

EXAMPLES = Path(__file__).parent.parent / "examples/an4"
RECIPES = {"tdnn": (39, 336), "blstm": (39, 336), "sex": (13, 2)}  # the features' width, and the classes
MEAN_FRAMES, FEWEST_FRAMES, MOST_FRAMES = 266, 68, 638  # of AN4's training utterances


class Peer(nn.Module):
    """A stack of our layers in PyTorch, on `[N, T, D]`. `views` shows each of its parameters as we lay it out."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.layers, self.parts = layers, nn.ModuleList(map(self._part, layers))

    @staticmethod
    def _part(layer: Any) -> nn.Module:
        (width,), (out,) = layer.dim_in, layer.dim_out
        if isinstance(layer, L.TDNNLayer):  # with channels last, cuDNN needs no transposes
            window = next(iter(layer.layers.values()))
            conv = nn.Conv2d(width, out, (1, window.length), 1, (0, -window.start), (1, window.dilation))
            return conv.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if isinstance(layer, L.ResidualLayer):
            return Peer([*layer.layers.values()][:-1])
        if isinstance(layer, L.LSTMLayer):
            return nn.LSTM(width, out // 2, layer.num_layers, True, True, layer.dropout, bidirectional=True)
        makers: dict[type, Callable[[], nn.Module]] = {
            L.AffineLayer: lambda: nn.Linear(width, out),
            L.LayerNormLayer: lambda: nn.LayerNorm(width),
            L.DropoutLayer: lambda: nn.Dropout(layer.rate),
            L.ReluLayer: nn.ReLU,
            L.GlobalPoolLayer: nn.Identity,
        }
        return makers[type(layer)]()

    def forward(self, x: Tensor, mask: Tensor | None, lengths: Tensor | None = None, first: int = 0) -> Tensor:
        """Without `lengths`, an LSTM's reverse half reads the padding: that is wrong, but a graph can hold it."""
        for layer, part in [*zip(self.layers, self.parts, strict=True)][first:]:
            if isinstance(part, Peer):
                x = x + part(x, mask)
            elif isinstance(part, nn.Conv2d):
                x = part((x if mask is None else x * mask)[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[:, 0]
            elif isinstance(part, nn.LSTM) and lengths is not None:
                x = rnn.pad_packed_sequence(part(rnn.pack_padded_sequence(x, lengths, True, False))[0], True)[0]
            elif isinstance(layer, L.GlobalPoolLayer):
                x = x.mean(1) if mask is None else (x * mask).sum(1) / mask.sum(1)
            else:
                x = part(x)[0] if isinstance(part, nn.LSTM) else part(x)
        return x

    def views(self, take: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """In the order of a network's weights."""
        found: list[Tensor] = []
        for part in self.parts:
            if isinstance(part, Peer):
                found += part.views(take)
                continue
            for name, parameter in part.named_parameters():
                value = take(parameter)
                if "bias_hh" not in name:
                    found.append(value.permute(2, 3, 1, 0).flatten(0, 2) if value.dim() == 4 else value.t())
        return [torch.atleast_2d(value) for value in found]


def _batch(bench: Bench, name: str, frames: int, even: bool) -> tuple[data.Batch, list[dict[str, Tensor]]]:
    """A batch of made-up utterances from the middle of an epoch, and those that it holds."""
    (width, classes), random = RECIPES[name], np.random.default_rng(bench.seed)
    steps = MEAN_FRAMES if even else MOST_FRAMES
    lengths = random.gamma(5, MEAN_FRAMES / 5, 12 * frames // MEAN_FRAMES).clip(FEWEST_FRAMES, MOST_FRAMES).astype(int)
    utterances = [
        {"feats": torch.randn(n, width), "labels": torch.randint(classes, (1 if name == "sex" else n,)), "number": at}
        for at, n in enumerate([steps] * len(lengths) if even else lengths)
    ]
    reader = data.DatasetReader(utterances, per_utterance=["number", *["labels"] * (name == "sex")])
    options: Any = {"batch_size": frames // steps, "chunk_size": steps, "device": bench.device}
    batch = next(data.SeqBuffer(reader, whole=True, fill=True, **options).epoch(0, start=6))
    assert batch.reset is not None
    numbers = batch.slots["number"]
    held = numbers[torch.arange(len(numbers), device=bench.device)[:, None] < batch.reset.sum(0)]
    return batch, [utterances[number] for number in held.tolist()]  # type: ignore[misc]


def _rows_of_frames(batch: data.Batch, longest: int) -> Tensor:
    """`[N, longest]`: the row of our packed batch for each frame of PyTorch's padded one. Padding gets any row."""
    assert batch.reset is not None
    (steps, streams), (step, stream) = batch.reset.shape, batch.reset.nonzero().T
    order = (batch.reset.cumsum(0)[step, stream] * streams + stream).argsort()
    frames = step[order, None] + torch.arange(longest, device=step.device)
    return frames.clamp(max=steps - 1) * streams + stream[order, None]


def compare(bench: Bench, title: str, name: str, precision: str, even: bool) -> None:
    recipe = Recipe.load(EXAMPLES / f"{name}.toml")
    batch, utterances = _batch(bench, name, (recipe.train.batch_frames or 0) // (1 if bench.cuda else 4), even)
    outline = {"layers": recipe.model.layers, "axes": ["time", "sequence" if name == "sex" else "time"]}
    graph = graphs.build(graphs.complete(outline, [RECIPES[name][0], 1]))
    *layers, ce = graph.layers.values()
    model = Peer(layers).to(bench.device)
    for label, bias in model.named_parameters():
        if "bias_hh" in label:
            nn.init.zeros_(bias)

    x = rnn.pad_sequence([each["feats"] for each in utterances], True).to(bench.device)
    labels = rnn.pad_sequence([each["labels"] for each in utterances], True, -100).flatten().to(bench.device)
    lengths = torch.tensor([len(each["feats"]) for each in utterances])
    mask = None if even else (torch.arange(x.shape[1]) < lengths[:, None])[..., None].to(bench.device)

    def loss_of(logits: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, -2), labels, label_smoothing=ce.label_smoothing)

    steps, streams, _ = batch.slots["feats"].shape
    net = nt.Network(graph, None, streams, steps, bench.device, precision, max_sequences=len(batch.slots["number"]))
    net.set_params({id: L.MatrixParam(id, v) for id, v in zip(net.weights, model.views(Tensor.detach), strict=True)})
    net.eval().propagate([batch.slots["feats"], batch.slots["labels"]], batch.lengths, batch.reset, differentiable=True)
    net.back_propagate()

    def gradients(model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
        loss_of(model(x.to(dtype), mask, lengths)).mul((labels >= 0).sum()).backward()
        return dict(zip(net.weights, model.views(lambda p: p.grad), strict=True))

    rows, found = _rows_of_frames(batch, x.shape[1]), {id: weight.grad for id, weight in net.weights.items()}
    error = check_gradients(bench, precision, found, [y[rows] for y in relu_outputs(net)], model, gradients, mask)
    net.zero_grad()

    rule: Any = make_rule(recipe)
    rule.lr = 1e-4

    def ours() -> None:
        rule.lr *= 0.9999  # as under the recipe's schedule, which PyTorch is spared
        net.train_step(net.inputs, rule, batch.lengths, batch.reset)

    ours(), ours()  # type: ignore[func-returns-value]
    microseconds = bench.time(ours)
    if not math.isfinite(net.total_loss()):
        raise AssertionError(f"{title} diverged, so its updates were skipped")

    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=bench.cuda, **rule.options)

    def step_with(objective: Callable[[], Tensor]) -> Work:
        def step() -> None:
            optimiser.zero_grad()
            with torch.autocast(bench.device, torch.bfloat16, enabled=precision == "bf16", cache_enabled=False):
                value = objective()
            value.backward()
            if rule.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), rule.clip_norm)
            optimiser.step()

        return step

    with products_in(precision):
        peers = {"eager": bench.time(step_with(lambda: loss_of(model(x, mask, None if even else lengths))))}
        if bench.cuda:
            peers["graph"] = bench.time_graph(step_with(lambda: loss_of(model(x, mask))))
        if bench.cuda and bench.compile:
            torch.compiler.reset()
            first = int(isinstance(model.parts[0], nn.LSTM))  # torch.compile cannot trace it
            head = torch.compile(lambda hidden: loss_of(model(hidden, mask, first=first)), dynamic=False)
            peers["compiled graph"] = bench.time_graph(step_with(lambda: head(model.parts[0](x)[0] if first else x)))
    shapes = {
        "frames": f"{int(lengths.sum()):,}",
        "our shape": f"{steps} x {streams}",
        "theirs": f"{x.shape[1]} x {len(x)}",
    }
    bench.row(title, microseconds, peers, None, 2.0 if bench.cuda else 1.0, {**shapes, "our error": error})


def run(bench: Bench) -> None:
    bench.table("The training steps of the AN4 recipes with AdamW")
    for precision in ("tf32", "bf16") if bench.cuda else ("fp32",):
        for even in False, True:
            for name in RECIPES:
                if bench.wants(title := f"{name}, {'equal' if even else 'uneven'} lengths, {precision}"):
                    compare(bench, title, name, precision, even)
