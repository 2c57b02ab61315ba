"""Inference with an LSTM whose projection is folded into its recurrent weights.

`w_hh @ (w_proj @ h)` is `(w_hh @ w_proj) @ h`. So the time loop can be a plain LSTM's, with one exchange between SMs in
a step where a projection needs two, and the outputs are projected afterwards by one large GEMM. It cannot start from a
given state, because no unprojected output is known for that.

Training is not folded. `dy @ w_proj` would be rounded to 16 bits before the time loop, and where rows of `dy` repeat,
those errors add up in the weights' gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import extension
from .recurrent_pass import SLOTS, Weights
from .recurrent_stack import Layout


def pays(x: Tensor, weights: Sequence[Any], layout: Layout, dtype: torch.dtype) -> bool:
    """Whether folding wins: where steps are bound by latency, and are enough to repay the GEMMs of the weights.

    In tf32 the larger recurrent weights cost nearly all that the exchange saves.
    """
    starts = layout[2]
    if not x.is_cuda or dtype.itemsize != 2:
        return False
    (gate_rows, outputs), rows = weights[1].shape, x.shape[:-1].numel()
    hidden, steps = gate_rows // 4, len(x) if starts is None else len(starts) - 1
    if steps < 64 or rows < 6 * hidden or 4 * outputs < hidden or rows > 64 * steps:
        return False
    gpu = extension.gpu(x.get_device())
    return gpu.has_mma and hidden <= (1024 if gpu.has_clusters and gpu.sm_count >= 128 else 512)


def forward(
    run: Callable[[Tensor, Sequence[Tensor | None]], tuple[Tensor, Tensor, Tensor]],
    x: Tensor,
    weights: Sequence[Any],
    directions: int,
    dtype: torch.dtype,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """y, h_n and c_n, with the states stacked. `run(x, weights)` gives those of one plain layer."""
    runs = [Weights(*weights[first : first + SLOTS]) for first in range(0, len(weights), SLOTS)]
    h_n, c_n = [], []
    for first in range(0, len(runs), directions):
        x = torch.nn.functional.dropout(x, dropout) if first and dropout else x
        layer: list[Any] = runs[first : first + directions]
        projections = [own.w_proj.to(dtype) for own in layer]
        folded = [
            own._replace(w_hh=own.w_hh.to(dtype) @ p, w_proj=None) for own, p in zip(layer, projections, strict=True)
        ]
        y, h, c = run(x, [weight for own in folded for weight in own])
        if directions == 1:
            x, h = y @ projections[0].T, h @ projections[0].T
        else:
            x = torch.cat([side @ p.T for side, p in zip(y.chunk(2, -1), projections, strict=True)], -1)
            h = h @ torch.stack(projections).mT
        h_n.append(h)
        c_n.append(c)
    return (x, h, c) if len(h_n) == 1 else (x, torch.cat(h_n), torch.cat(c_n))
