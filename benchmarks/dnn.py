"""The training step of NERV's Switchboard network, and of stacks drawn at random."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from nerv_torch import extension
from nerv_torch.layers import ActivationLayer, AffineLayer, DropoutLayer, Layer

from ._steps import Classifier, compare
from .harness import Bench

SWITCHBOARD = (429, *[2048] * 7, 3001)
TARGETS = {"bf16": 2.0, "tf32": 1.6, "fp32": 1.0}
TARGETS_WITHOUT_WGMMA = TARGETS | {"bf16": 1.5, "tf32": 1.5}
CPU_TARGET = 1.2
BYTES_A_WEIGHT = {"bf16": 22, "tf32": 24, "fp32": 24}  # two products read it; the update rewrites it and its momentum


def stack(device: str, widths: Sequence[int], batch: int, activation: str, dropout: float = 0.0) -> Classifier:
    layers: list[Layer] = []
    model = nn.Sequential()
    for i, (dim_in, dim_out) in enumerate(pairwise(widths)):
        layers.append(AffineLayer(f"affine{i}", dim_in, dim_out))
        model.append(nn.Linear(dim_in, dim_out, device=device))
        if i < len(widths) - 2:
            layers.append(ActivationLayer(f"{activation}{i}", dim_out, activation))
            model.append(nn.Sigmoid() if activation == "sigmoid" else nn.ReLU())
            if dropout:
                layers.append(DropoutLayer(f"dropout{i}", dim_out, dropout))
                model.append(nn.Dropout(dropout))
    frames, labels = torch.randn(batch, widths[0], device=device), torch.randint(widths[-1], (batch,), device=device)
    return Classifier(layers, model, _matching, frames, labels)


def _matching(model: nn.Module, take: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    matrices = {}
    for i, linear in enumerate(module for module in model.modules() if isinstance(module, nn.Linear)):
        matrices |= {f"affine{i}_ltp": take(linear.weight).T, f"affine{i}_bp": take(linear.bias)[None]}
    return matrices


def _targets(bench: Bench) -> dict[str, float]:
    """For each precision that the device has."""
    if not bench.cuda:
        return {"fp32": CPU_TARGET}
    if not extension.gpu().has_mma:
        return {"fp32": TARGETS["fp32"]}
    return TARGETS if extension.gpu().has_wgmma else TARGETS_WITHOUT_WGMMA


def run(bench: Bench) -> None:
    bench.table("The training step of a DNN")
    weights = sum(rows * columns for rows, columns in pairwise(SWITCHBOARD))
    for precision, target in _targets(bench).items():
        if bench.wants(name := f"Switchboard, batch 256, {precision}"):
            case = stack(bench.device, SWITCHBOARD, 256, "sigmoid")
            compare(bench, name, case, precision, target, bench.floor(weights * BYTES_A_WEIGHT[precision]), serial=True)

    draw = bench.random()
    largest = 4096 if bench.cuda else 700

    def size(smallest: int) -> int:
        return round(smallest * (largest / smallest) ** draw.random())

    for i, precision in enumerate(2 * list(_targets(bench))):
        dim_in, width, depth, classes, batch = size(300), size(300), draw.randint(2, 5), size(300), size(64)
        if bench.wants(
            name := f"stack {i}: {dim_in} - {depth} x {width} relu, dropout - {classes}, batch {batch}, {precision}"
        ):
            case = stack(bench.device, (dim_in, *[width] * depth, classes), batch, "relu", 0.2)
            compare(bench, name, case, precision, 1.0)
