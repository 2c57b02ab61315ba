"""Times a Network's training step beside the same model's in PyTorch, after checking its gradients against float64."""

from __future__ import annotations

import copy
import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

import nerv_torch as nt
from nerv_torch.check.measure import Work
from nerv_torch.layers import DropoutLayer, GraphLayer, Layer, MatrixParam, SoftmaxCELayer

from .harness import Bench

RULE = nt.SGD(lrate=1e-3, momentum=0.9, wcost=1e-6)
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "bf16": 3e-2}
RELU_TOLERANCES = {"fp32": 1e-2, "tf32": 0.1, "bf16": 0.3}  # rounding turns a few units on or off, gradient and all


@dataclass
class Classifier:
    """One model twice over. `matching` gives a PyTorch copy's parameters, or their gradients, under our ids."""

    layers: Sequence[Layer]
    model: nn.Module
    matching: Callable[[nn.Module, Callable[[Tensor], Tensor]], dict[str, Tensor]]
    frames: Tensor
    labels: Tensor
    uncompiled: int = 0  # the model's first modules that torch.compile cannot trace

    def network(self, device: str, precision: str, overlap: bool = True) -> nt.Network:
        layers = [*self.layers, SoftmaxCELayer("ce", self.layers[-1].dim_out[0], compressed=True)]
        ports = ["<input>[1]", *(f"{layer.id}[1]" for layer in layers), "<output>[1]"]
        graph = GraphLayer("net", copy.deepcopy(layers), [*pairwise(ports), ("<input>[2]", "ce[2]")])
        params = nt.ParamRepo(MatrixParam(*item) for item in self.matching(self.model, Tensor.detach).items())
        steps, streams = [1, *self.labels.shape][-2:]
        return nt.Network(graph, params, streams, steps, device, precision, overlap=overlap)


def compare(
    bench: Bench,
    name: str,
    case: Classifier,
    precision: str,
    target: float,
    floor: float | None = None,
    serial: bool = False,
) -> None:
    """`serial` adds our time with the updates kept off the side streams."""
    exact = _expected_gradients(case, bench.device, precision)
    ours, our_memory = _time_ours(bench, name, case, precision, exact, overlap=True)
    with products_in(precision):
        peers, peer_memory = time_peers(bench, case, precision)
    more: dict[str, float | str] = {"eager ratio": f"{peers['eager'] / ours:.2f}x"}
    if bench.cuda:
        more |= {"our MB": our_memory, "eager MB": peer_memory}
    if bench.cuda and serial:
        more["ours, one stream"] = _time_ours(bench, name, case, precision, exact, overlap=False)[0]
    bench.row(name, ours, peers, floor, target, more)


def _gradients(case: Classifier, device: str, precision: str) -> dict[str, Tensor]:
    dtype = torch.float64 if precision == "fp64" else torch.float32
    model = copy.deepcopy(case.model).to(device, dtype)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.eval()
    with products_in(precision):
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            logits = model(case.frames.to(dtype)).flatten(0, -2)
            loss = nn.functional.cross_entropy(logits, case.labels.flatten(), reduction="sum")
        loss.backward()
    return case.matching(model, lambda p: torch.zeros_like(p) if p.grad is None else p.grad)


def _expected_gradients(case: Classifier, device: str, precision: str) -> dict[str, tuple[Tensor, float]]:
    """Each gradient in float64, and how far from it ours may be.

    Over thousands of rows of random labels the true terms cancel and bf16's rounding does not, for PyTorch as for us.
    So where PyTorch at the same precision nears the tolerance itself, we may be a quarter further out than it is.
    """
    tolerances = RELU_TOLERANCES if any(isinstance(m, nn.ReLU) for m in case.model.modules()) else TOLERANCES
    exact, peer = _gradients(case, device, "fp64"), _gradients(case, device, precision)
    return {
        id: (gradient, max(tolerances[precision], 1.25 * float((peer[id] - gradient).norm() / gradient.norm())))
        for id, gradient in exact.items()
        if gradient.any()
    }


def _time_ours(
    bench: Bench, name: str, case: Classifier, precision: str, exact: dict[str, tuple[Tensor, float]], overlap: bool
) -> tuple[float, float]:
    before = _start_counting_memory(bench)
    net = case.network(bench.device, precision, overlap)

    # The first step leaves the gradient in the momentum. It comes before the capture, so it can go without dropout.
    rates = {layer: layer.rate for layer in net.layers.values() if isinstance(layer, DropoutLayer)}
    for layer in rates:
        layer.rate = 0.0
    net.train_step([case.frames, case.labels], RULE)
    megabytes = _peak_megabytes(bench, before)
    for layer, rate in rates.items():
        layer.rate = rate
    for id, (gradient, tolerance) in exact.items():
        bench.check(f"{name}: the gradient of {id}", net.weights[id].velocity, gradient, tolerance)

    net.train_step(net.inputs, RULE)
    microseconds = bench.time(lambda: net.train_step(net.inputs, RULE))
    if not math.isfinite(net.totals()["ce"].loss):
        raise AssertionError(f"{name} diverged, so its updates were skipped")
    return microseconds, megabytes


def time_peers(bench: Bench, case: Classifier, precision: str) -> tuple[dict[str, float], float]:
    before = _start_counting_memory(bench)
    model = copy.deepcopy(case.model).to(bench.device)  # `to` puts an LSTM's weights back in one block
    optimiser = torch.optim.SGD(model.parameters(), RULE.lrate, RULE.momentum, weight_decay=RULE.wcost, fused=True)
    body, head = (
        nn.Sequential(*part)
        for part in ([*model.children()][: case.uncompiled], [*model.children()][case.uncompiled :])
    )

    def loss(hidden: Tensor) -> Tensor:
        return nn.functional.cross_entropy(head(hidden).flatten(0, -2), case.labels.flatten())

    def step_with(objective: Callable[[Tensor], Tensor]) -> Work:
        def step() -> None:
            optimiser.zero_grad()
            with torch.autocast(bench.device, torch.bfloat16, enabled=precision == "bf16", cache_enabled=False):
                value = objective(body(case.frames))
            value.backward()
            optimiser.step()

        return step

    peers = {"eager": bench.time(step_with(loss))}
    megabytes = _peak_megabytes(bench, before)
    if bench.cuda:
        peers["graph"] = bench.time_graph(step_with(loss))
    if bench.cuda and bench.compile:
        torch.compiler.reset()
        peers["compiled graph"] = bench.time_graph(step_with(torch.compile(loss, dynamic=False)))
    return peers, megabytes


def _start_counting_memory(bench: Bench) -> int:
    gc.collect()
    if not bench.cuda:
        return 0
    torch._C._cuda_clearCublasWorkspaces()  # so that each side pays for those it uses
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def _peak_megabytes(bench: Bench, before: int) -> float:
    return (torch.cuda.max_memory_allocated() - before) / 1e6 if bench.cuda else 0.0


@contextmanager
def products_in(precision: str) -> Iterator[None]:
    flags = torch.backends.cuda.matmul
    before, flags.allow_tf32 = flags.allow_tf32, precision != "fp32"
    try:
        yield
    finally:
        flags.allow_tf32 = before
