"""Gradient accumulation: one update from several mini-batches."""

from __future__ import annotations

import torch
from torch import Tensor


class Accumulation:
    """Sums `batches` mini-batches' worth of `gradients` and `losses`, the tensors that each one leaves its own in."""

    def __init__(self, batches: int, gradients: Tensor, losses: Tensor) -> None:
        self._batches, self._latest = batches, {"gradients": gradients, "losses": losses}
        self._sums = {name: torch.zeros_like(latest) for name, latest in self._latest.items()}
        self._count = torch.zeros((), dtype=torch.int64, device="cpu")

    def add(self) -> bool:
        """Adds the latest mini-batch. If that completes an update, it moves the sums into its place and is True."""
        complete = int(self._count.add_(1)) >= self._batches
        for name, latest in self._latest.items():
            if complete:
                latest.add_(self._sums[name])
                self._sums[name].zero_()
            else:
                self._sums[name].add_(latest)
        if complete:
            self._count.zero_()
        return complete

    def state_dict(self) -> dict[str, Tensor]:
        return {f"<accumulated>/{name}": tensor for name, tensor in {"batches": self._count, **self._sums}.items()}
