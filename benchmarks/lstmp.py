"""The training step of an LSTMP acoustic model. Ours has peepholes, which PyTorch's lacks."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nerv_torch.layers import AffineLayer, Layer, LSTMPLayer

from ._steps import Classifier, compare
from .harness import Bench

INPUTS, DEPTH, CLASSES = 40, 3, 3001


class _Outputs(nn.LSTM):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)[0]


def acoustic_model(device: str, cells: int, width: int, steps: int, batch: int) -> Classifier:
    layers: list[Layer] = [LSTMPLayer(f"lstmp{i}", width if i else INPUTS, width, cell_dim=cells) for i in range(DEPTH)]
    model = nn.Sequential(
        _Outputs(INPUTS, cells, DEPTH, proj_size=width, device=device), nn.Linear(width, CLASSES, device=device)
    )
    frames = torch.randn(steps, batch, INPUTS, device=device)
    labels = torch.randint(CLASSES, (steps, batch), device=device)
    for name, bias in model.named_parameters():
        if "bias_hh" in name:
            nn.init.zeros_(bias)
    return Classifier([*layers, AffineLayer("top", width, CLASSES)], model, _matching, frames, labels, uncompiled=1)


def _matching(model: nn.Module, take: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """Our peepholes start at zero, so that the first step can be checked against PyTorch's."""
    lstm, top = model.children()
    matrices = {"top_ltp": take(top.get_parameter("weight")).T, "top_bp": take(top.get_parameter("bias"))[None]}
    for i in range(DEPTH):
        for slot, name in {"ltp": "weight_ih", "ltp_rec": "weight_hh", "ltp_proj": "weight_hr"}.items():
            matrices[f"lstmp{i}_{slot}"] = take(lstm.get_parameter(f"{name}_l{i}")).T
        bias = matrices[f"lstmp{i}_bp"] = take(lstm.get_parameter(f"bias_ih_l{i}"))[None]
        matrices[f"lstmp{i}_peepholes"] = bias.new_zeros(3, bias.numel() // 4)
    return matrices


def run(bench: Bench) -> None:
    bench.table("The training step of an LSTMP acoustic model")
    cells, width, target = (1024, 512, 2.0) if bench.cuda else (512, 128, 1.0)
    for steps, batch in [(20, 64), (200, 32)] if bench.cuda else [(20, 16)]:
        for precision in ("bf16", "tf32") if bench.cuda else ("fp32",):
            if bench.wants(name := f"{DEPTH} x LSTMP {cells} to {width}, T {steps}, batch {batch}, {precision}"):
                compare(
                    bench,
                    name,
                    acoustic_model(bench.device, cells, width, steps, batch),
                    precision,
                    target,
                    serial=steps == 20,
                )
