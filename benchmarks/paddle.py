"""The three recipes of examples/paddle beside plain PyTorch: one step on the same batch, and then whole runs.

They need WikiText-2's valid.txt and test.txt in $NERV_TEST_DATA/text.
"""

from __future__ import annotations

import os
import random
import runpy
import tempfile
from pathlib import Path
from typing import Any

import torch

import nerv_torch as nt
from nerv_torch.model import graph as graphs
from nerv_torch.train import Recipe, Trainer
from nerv_torch.train.rules import make_rule

from ._steps import products_in
from .harness import Bench

EXAMPLES = Path(__file__).parent.parent / "examples/paddle"
NAMES = "tagger", "classifier", "word_vectors"


def step(bench: Bench, name: str, data: Path, plain: dict[str, Any]) -> None:
    """On PyTorch's batch of middling length. That has almost no padding, so in a CUDA graph its LSTM ignores it."""
    model, (batches, _) = plain["load"](name, data)
    words, labels, lengths = batches[len(batches) // 2]
    words, labels, recipe = words.to(bench.device), labels.to(bench.device), Recipe.load(EXAMPLES / f"{name}.toml")

    outline = {"layers": recipe.model.layers, "axes": ["time", "sequence" if name == "classifier" else "time"]}
    graph = graphs.build(
        graphs.complete(outline, [1, 1], names={"vocabulary": model.embedding.num_embeddings, "tags": 3})
    )
    inputs = [words[:, -labels.shape[1] if lengths is None else 0 :].t(), labels.t()]
    steps, streams = inputs[0].shape
    net, rule = nt.Network(graph, None, streams, steps, bench.device, recipe.precision), make_rule(recipe, streams)
    reset = (torch.arange(steps, device=bench.device)[:, None] == 0).repeat(1, streams)
    masks = () if lengths is None else (lengths.to(bench.device), reset)
    rule.lrate *= 0.01
    for batch in inputs, net.inputs:  # As PyTorch's graphs do, later steps read the batch where it already is.
        net.train_step(batch, rule, *masks)
    ours = bench.time(lambda: net.train_step(net.inputs, rule, *masks))
    if not net.gradients_finite():
        raise AssertionError(f"{name} diverged, so its updates were skipped")

    optimiser = plain["optimizer_for"](model.to(bench.device), capturable=bench.cuda)
    optimiser.param_groups[0]["lr"] *= 0.01

    def peer(loss: Any, lengths: torch.Tensor | None) -> Any:
        return lambda: (optimiser.zero_grad(), loss(words, labels, lengths).backward(), optimiser.step())

    peers = {"eager": bench.time(peer(model, lengths))}
    if bench.cuda:
        peers["graph"] = bench.time_graph(peer(model, None))
    if bench.cuda and bench.compile:  # It compiles what comes before and after the tagger's LSTM, which is cuDNN's.
        torch.compiler.reset()
        peers["compiled graph"] = bench.time_graph(peer(torch.compile(model, dynamic=False), None))
    bench.row(f"{name}, {steps} x {streams} words", ours, peers, None, 2.0 if bench.cuda else None)


def whole_run(bench: Bench, name: str, data: Path, plain: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as out, bench.alone():
        recipe = Recipe.load(EXAMPLES / f"{name}.toml", [f"device={bench.device}", f"seed={bench.seed}"])
        trainer = Trainer(recipe, out, data=data, quiet=True)
        trainer.run()
        result, speed = plain["train"](name, data, bench.device)
    last, metric = trainer.history[-1], "perplexity" if name == "word_vectors" else "accuracy"
    more: Any = {"metric": metric, "our result": f"{last[f'valid_{metric}']:.2f}", "PyTorch's": f"{result:.2f}"}
    bench.row(name, 1e9 / last["frames_per_second"], {"plain PyTorch": 1e9 / speed}, more=more)


def run(bench: Bench) -> None:
    if "NERV_TEST_DATA" not in os.environ:
        return print("paddle: left out, because NERV_TEST_DATA is not set")
    text, plain = Path(os.environ["NERV_TEST_DATA"], "text"), runpy.run_path(str(EXAMPLES / "plain_pytorch.py"))
    random.seed(bench.seed)
    with tempfile.TemporaryDirectory() as made, products_in("tf32"):
        runpy.run_path(str(EXAMPLES / "prepare.py"))["prepare"](text, Path(made))
        titles = "A training step of Paddle's classic models", "Their last epoch, in microseconds for 1,000 words"
        for part, title in zip((step, whole_run), titles, strict=True):
            bench.table(title)
            for name in NAMES:
                if bench.wants(f"{name} {part.__name__}"):
                    part(bench, name, text if name == "word_vectors" else Path(made), plain)
