"""The recurrent modules against torch's, which are cuDNN on a GPU and oneDNN or ATen on the CPU.

`--only` picks cases by their name, or a table by its tag, and may be repeated. On Hopper the tags are `fixed` and
`hopper`, which covers `wide`, `narrow`, `step`, `packed` and `projected`. Any other card, real or emulated, has
`ported` in their place. All have `drawn`.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
from collections.abc import Callable
from typing import Any

import torch

import nerv_torch as nt
from nerv_torch import extension
from nerv_torch.check.measure import Work
from nerv_torch.check.recurrent import Case, Shape, gpu_has

from .harness import Bench

GPU_PRECISIONS = ("tf32", "bf16", "fp16", "autocast")
LSTMP = Shape("LSTM", 1024, 200, 32, 512)

# Each shape's targets on Hopper, where they are not 2x.
TARGETS: dict[Shape, dict[str, float]] = {
    LSTMP: dict.fromkeys(GPU_PRECISIONS, 3),
    Shape("LSTM", 1024, 20, 64, 256): {},
    Shape("LSTM", 800, 20, 64, 512): {},
    Shape("LSTM", 256, 200, 32): {"tf32": 3},
    Shape("LSTM", 512, 200, 32): {"tf32": 3},
    Shape("LSTM", 1024, 200, 32): {"tf32": 3, "fp16": 1.5, "autocast": 1.5},
    Shape("LSTM", 650, 35, 20): {},
    Shape("GRU", 512, 200, 32): {"tf32": 3},
}
# On other cards since Ampere: in tf32, and in 16 bits.
PORTED_TARGETS = {
    Shape("LSTM", 256, 200, 32): (3, 3),
    Shape("LSTM", 512, 200, 32): (2.5, 2.5),
    Shape("GRU", 512, 200, 32): (4, 4),
    LSTMP: (2, 2.8),
}
LEAST_TARGET = 0.95  # for any shape on any card
CPU_TARGETS = {
    Shape("LSTM", 512, 50, 16, 128): 2,
    Shape("LSTM", 512, 50, 16): 0.9,
    Shape("LSTM", 200, 100, 1): 0.9,
    Shape("LSTM", 650, 35, 64): 0.9,
    Shape("GRU", 300, 50, 8): 0.9,
    Shape("RNN", 256, 50, 32): 0.9,
}

# Fills a case's rows: (bench, the case, its name, its target, whether with a backward pass)
Rows = Callable[[Bench, Case, str, float, bool], None]


def measure(
    bench: Bench, tag: str, rows: Rows, shape: Shape, precision: str, target: float, training: bool = True
) -> None:
    """Checks a case against float64 and fills its rows, if it is wanted."""
    name = f"{shape}, {precision}" + ", inference" * (not training)
    if bench.wants(f"{tag}: {name}") and (not bench.cuda or gpu_has(precision)):
        case = Case(shape, precision, bench.device)
        case.verify(training)
        rows(bench, case, name, target, training)


def _calls(case: Case, training: bool) -> tuple[Work, Work]:
    work = case.training if training else case.inference
    return work(case.ours), work(case.peer)


def _memory_and_kernels(bench: Bench, case: Case, ours: Work, peer: Work, training: bool) -> dict[str, Any]:
    our_megabytes, peer_megabytes = bench.peak_megabytes(ours), bench.peak_megabytes(peer)
    return {
        "MB, ours / cuDNN": f"{our_megabytes:.0f} / {peer_megabytes:.0f}" + " above" * (our_megabytes > peer_megabytes),
        "kernels": "cuDNN's" * case.handed_to_cudnn(training),
    }


def eager_row(bench: Bench, case: Case, name: str, target: float, training: bool, **more: Any) -> None:
    ours, peer = _calls(case, training)
    our_time, peer_time = bench.race(ours, peer)
    more |= _memory_and_kernels(bench, case, ours, peer, training)
    bench.row(name, our_time, {"cuDNN, eager": peer_time}, target=target, more=more)


def eager_and_graph_row(bench: Bench, case: Case, name: str, target: float, training: bool) -> None:
    """The ratio and its target are those of eager calls. The times in a CUDA graph stand beside them."""
    ours, peer = map(bench.time_graph, _calls(case, training))
    more = {"ours, graph": ours, "cuDNN, graph": peer, "graph ratio": peer / ours}
    eager_row(bench, case, name, target, training, **more)


def graph_row(bench: Bench, case: Case, name: str, target: float, training: bool, **more: Any) -> None:
    """The ratio and its target are those in a CUDA graph. The eager times stand beside them."""
    ours, peer = _calls(case, training)
    our_eager, peer_eager = bench.time(ours), bench.time(peer)
    more |= {"ours, eager": our_eager, "cuDNN, eager": peer_eager, "eager ratio": peer_eager / our_eager}
    more |= _memory_and_kernels(bench, case, ours, peer, training)
    bench.row(name, bench.time_graph(ours), {"cuDNN, graph": bench.time_graph(peer)}, target=target, more=more)


def fixed_rows(bench: Bench, case: Case, name: str, target: float, training: bool) -> None:
    shape = case.shape
    full = shape.module(nt.nn, **({"peepholes": True} if shape.cell == "LSTM" else {})).to(case.x)
    reset = torch.rand(shape.steps, shape.batch, device="cuda") < 0.05
    more = {"ours with peepholes, resets": bench.time_graph(case.training(full, reset=reset))}
    bench.table("Recurrent layers, forward and backward")
    graph_row(bench, case, name, target, training, **more)
    bench.table("Recurrent layers, forward alone")
    ours, peer = map(bench.time_graph, _calls(case, training=False))
    bench.row(name, ours, {"cuDNN, graph": peer}, target=2)


def cpu_rows(bench: Bench, case: Case, name: str, target: float, training: bool) -> None:
    for passes, with_backward in ("forward and backward", True), ("forward", False):
        ours, peer = bench.race(*_calls(case, with_backward), seconds=0.3)
        bench.row(f"{case.shape}, {passes}", ours, {"torch": peer}, target=target)


def fixed_shapes(bench: Bench) -> None:
    for (shape, targets), precision in itertools.product(TARGETS.items(), GPU_PRECISIONS):
        measure(bench, "fixed", fixed_rows, shape, precision, targets.get(precision, 2))


def ported_shapes(bench: Bench) -> None:
    bench.table("Recurrent layers on a card other than Hopper, forward and backward")
    for (shape, targets), precision in itertools.product(PORTED_TARGETS.items(), ("tf32", "bf16", "fp16")):
        target = targets[precision != "tf32"] if extension.gpu().has_mma else LEAST_TARGET
        measure(bench, "ported", graph_row, shape, precision, target)


def hopper_shapes(bench: Bench) -> None:
    bench.table("Recurrent layers that are too wide for the chip, forward and backward, eager")
    measure(bench, "hopper wide", eager_and_graph_row, Shape("LSTM", 2048, 100, 128), "tf32", 1.7)
    for precision in "tf32", "bf16":
        measure(bench, "hopper wide", eager_and_graph_row, Shape("LSTM", 4096, 100, 128, 512), precision, 1.7)

    bench.table("Narrow recurrent layers with thousands of streams, forward and backward, eager")
    for batch, both, precision in itertools.product((1000, 4096), (False, True), ("bf16", "fp16")):
        shape = Shape("LSTM", 128, 100, batch, bidirectional=both)
        measure(bench, "hopper narrow", eager_and_graph_row, shape, precision, 2.5)

    bench.table("One step of a recurrent layer, from a given state, eager")
    for hidden, layers, batch in itertools.product((256, 512, 1024), (1, 2), (1, 16, 64)):
        shape = Shape("LSTM", hidden, 1, batch, layers=layers, carries_state=True)
        measure(bench, "hopper step", eager_row, shape, "tf32", 2, training=False)

    bench.table("Recurrent layers on a PackedSequence, forward and backward, eager")
    draw = bench.random()
    one_long = (1000, *(draw.randint(10, 30) for _ in range(255)))
    uneven = tuple(draw.randint(50, 200) for _ in range(32))
    for lengths, precision in itertools.product((one_long, uneven), ("tf32", "fp16")):
        shape = Shape("LSTM", 512, max(lengths), len(lengths), lengths=lengths)
        measure(bench, "hopper packed", eager_row, shape, precision, LEAST_TARGET)

    bench.table("A projected LSTM in bf16, forward and backward")
    measure(bench, "hopper projected", graph_row, LSTMP, "bf16", 5)


def draw_shape(draw: random.Random) -> Shape:
    """Any cell, width and batch. The steps are limited, so that a case and its float64 check take under a second."""

    def between(low: int, high: int) -> int:
        return round(math.exp(draw.uniform(math.log(low), math.log(high))))

    cell, hidden = draw.choice(["LSTM", "LSTM", "LSTMP", "GRU", "RNN"]), between(64, 4096)
    projection = between(hidden // 8, hidden // 2) if cell == "LSTMP" else 0
    layers, both = draw.choice([1, 1, 2, 3]) if hidden <= 2048 else 1, draw.random() < 0.3
    shape = Shape(cell.removesuffix("P"), hidden, 1, between(1, 4096), projection, layers, both)
    passes = layers * (1 + both)
    units = passes * shape.batch * hidden
    # These bound the chain of steps, the memory and the arithmetic.
    most_steps = max(1, min(1000 // passes, 2**25 // units, 2**35 // (units * shape.width)))
    steps, packed = between(1, most_steps), draw.random() < 0.25
    lengths = (steps, *(draw.randint(1, steps) for _ in range(shape.batch - 1))) if packed else ()
    return dataclasses.replace(shape, steps=steps, lengths=lengths)


def drawn_shapes(bench: Bench, count: int = 32) -> None:
    bench.table("Recurrent layers on drawn shapes, eager: forward and backward, or inference")
    draw = bench.random()
    for _ in range(count):
        shape, precision, training = draw_shape(draw), draw.choice(GPU_PRECISIONS), draw.random() < 0.7
        measure(bench, "drawn", eager_row, shape, precision if gpu_has(precision) else "fp16", LEAST_TARGET, training)


def run(bench: Bench) -> None:
    if not bench.cuda:
        bench.table("Recurrent layers on the CPU")
        for shape, target in CPU_TARGETS.items():
            measure(bench, "cpu", cpu_rows, shape, "fp32", target)
        return
    if extension.gpu().has_wgmma:
        fixed_shapes(bench)
        hopper_shapes(bench)
    else:
        ported_shapes(bench)
    drawn_shapes(bench)
