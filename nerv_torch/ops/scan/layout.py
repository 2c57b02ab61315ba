"""Where the rows of a batch of sequences lie."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """A padded batch has `steps * batch` rows. A packed one has `starts`, as in ops/recurrent_packing.py."""

    steps: int
    batch: int
    rows: int
    reverse: bool
    lengths: Tensor | None = None
    reset: Tensor | None = None
    starts: Tensor | None = None
    order: Tensor | None = None  # of a packed batch: the caller's number for each of its streams

    def steps_and_streams(self, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Of each row of a packed batch, with the streams numbered as the caller does."""
        rows = torch.arange(self.rows, device=starts.device)
        steps = torch.searchsorted(starts, rows, right=True) - 1
        streams = rows - starts[steps]
        return steps, streams if self.order is None else self.order[streams]
