"""Times a Network's training step beside the same model's in PyTorch, after checking its gradients against float64."""

from __future__ import annotations

import copy
import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

import nerv_torch as nt
from nerv_torch.check.measure import Work, relative_error
from nerv_torch.layers import ActivationLayer, DropoutLayer, GraphLayer, Layer, MatrixParam, SoftmaxCELayer

from .harness import Bench

RULE = nt.SGD(lrate=1e-3, momentum=0.9, wcost=1e-6)
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "bf16": 3e-2}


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
    ours, our_memory, error = _time_ours(bench, name, case, precision, overlap=True)
    with products_in(precision):
        peers, peer_memory = time_peers(bench, case, precision)
    more: dict[str, float | str] = {"eager ratio": peers["eager"] / ours, "our error": error}
    if bench.cuda:
        more |= {"our MB": our_memory, "eager MB": peer_memory}
    if bench.cuda and serial:
        more["ours, one stream"] = _time_ours(bench, name, case, precision, overlap=False)[0]
    bench.row(name, ours, peers, floor, target, more)


def check_gradients(
    bench: Bench,
    precision: str,
    ours: dict[str, Tensor],
    activations: Sequence[Tensor],
    model: nn.Module,
    gradients: Callable[[nn.Module, torch.dtype], dict[str, Tensor]],
    valid: Tensor | None = None,
) -> float:
    """Fails unless `ours` are near the `gradients` of a float64 copy of `model` with no dropout. Gives the worst error.

    Rounding turns a few ReLU units on or off, gradient and all, which in bf16 moves a gradient by up to 30%. So each
    ReLU of the copy is first compared with our `activations`, in the rows that are `valid`, and then takes their mask.

    Over thousands of rows of random labels the true terms cancel and bf16's rounding does not, for PyTorch as for us.
    So where PyTorch at the same precision nears the tolerance itself, we may be a quarter further out than it is.
    """

    def masked(ours: Tensor, relu: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor:
        ours = ours if valid is None else torch.where(valid, ours, y.detach())
        if y.dtype == torch.float64:
            bench.check("a ReLU's output", ours, y, TOLERANCES[precision])
        return inputs[0] * (ours > 0)

    def gradients_in(dtype: torch.dtype) -> dict[str, Tensor]:
        twin = copy.deepcopy(model).to(bench.device, dtype)
        relus = [module for module in twin.modules() if isinstance(module, nn.ReLU)]
        for relu, output in zip(relus, activations, strict=True):
            relu.register_forward_hook(partial(masked, output))
        for module in twin.modules():
            module.training = not isinstance(module, nn.Dropout)
            if isinstance(module, nn.LSTM):  # cuDNN has no backward pass in evaluation mode
                module.dropout = 0.0
        return gradients(twin, dtype)

    exact = gradients_in(torch.float64)
    with products_in(precision), torch.autocast(bench.device, torch.bfloat16, enabled=precision == "bf16"):
        peer = gradients_in(torch.float32)
    allowed = {id: max(TOLERANCES[precision], 1.25 * relative_error(peer[id], exact[id])) for id in exact}
    return max(
        bench.check(f"the gradient of {id}", ours[id], exact[id], allowed[id]) for id in exact if exact[id].any()
    )


def _check_first_step(bench: Bench, case: Classifier, net: nt.Network) -> float:
    """It has left the gradient in the momentum."""

    def gradients(model: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
        logits = model(case.frames.to(dtype)).flatten(0, -2)
        nn.functional.cross_entropy(logits, case.labels.flatten(), reduction="sum").backward()
        return case.matching(model, lambda p: torch.zeros_like(p) if p.grad is None else p.grad)

    ours = {id: weight.velocity for id, weight in net.weights.items()}
    return check_gradients(bench, net.precision, ours, relu_outputs(net), case.model, gradients)


def relu_outputs(net: nt.Network) -> list[Tensor]:
    """Those of the latest pass through a stack of layers. Each is the input of the layer after its ReLU."""
    return [
        net.layer_inputs(after)[0]
        for (_, layer), (after, _) in pairwise(net.layers.items())
        if isinstance(layer, ActivationLayer) and layer.activation == "relu"
    ]


def _time_ours(bench: Bench, name: str, case: Classifier, precision: str, overlap: bool) -> tuple[float, ...]:
    """The microseconds and megabytes of a step, and the error of its gradients."""
    before = _start_counting_memory(bench)
    net = case.network(bench.device, precision, overlap)

    # The first step comes before the capture, so it can go without dropout.
    rates = {layer: layer.rate for layer in net.layers.values() if isinstance(layer, DropoutLayer)}
    for layer in rates:
        layer.rate = 0.0
    net.train_step([case.frames, case.labels], RULE)
    megabytes = _peak_megabytes(bench, before)
    for layer, rate in rates.items():
        layer.rate = rate
    error = _check_first_step(bench, case, net)

    net.train_step(net.inputs, RULE)
    microseconds = bench.time(lambda: net.train_step(net.inputs, RULE))
    if not math.isfinite(net.totals()["ce"].loss):
        raise AssertionError(f"{name} diverged, so its updates were skipped")
    return microseconds, megabytes, error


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
