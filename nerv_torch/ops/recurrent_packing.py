"""Sequences of uneven lengths for the recurrent kernels, without padding.

The kernels take a PackedSequence's layout: streams sorted by falling length, and the rows in time-step order. `starts`
[steps + 1] has the first row of each step. The kernels trust it to agree with the lengths and to stay within the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .index import check_lengths
from .ragged import batch2sequence, longest, offsets_of, sequence2batch_with_order

States = Sequence[Any]  # tensors [..., batch, width], or None


def describe_packed(data: Tensor, batch_sizes: Tensor) -> Sequence[Tensor]:
    """The lengths and the starts of a PackedSequence, on the device of its data."""
    if torch.compiler.is_dynamo_compiling():  # As a decorator, `disable` would import Dynamo with this package.
        return torch.compiler.disable(describe_packed)(data, batch_sizes)
    sizes = batch_sizes.numpy()
    if not len(sizes) or sizes[-1] <= 0 or sizes.sum() != len(data) or (sizes[1:] > sizes[:-1]).any():
        raise RuntimeError(f"batch_sizes must be positive, never rise, and add up to {len(data)} rows; got {sizes}")
    lengths = np.searchsorted(-sizes, -np.arange(sizes[0]))
    both = torch.from_numpy(np.concatenate([lengths, [0], sizes.cumsum()]))
    return both.to(data.device, non_blocking=True).split_with_sizes([len(lengths), len(sizes) + 1])


def run_ragged(
    run: Callable[[Tensor, States, Tensor, Tensor], tuple[Tensor, States]],
    x: Tensor,
    offsets: Tensor,
    states: States,
    max_length: int | None = None,
) -> tuple[Tensor, States]:
    """Calls `run(x, states, lengths, starts) -> y, states` on a ragged batch, and gives y and the states in its order.

    Without `max_length`, it waits for the device to learn the longest sequence.
    """
    packed, order, inverse = sequence2batch_with_order(x, offsets)
    steps = longest(x, offsets) if max_length is None else max_length
    lengths = offsets.diff()[order]
    if max_length is not None:
        check_lengths(lengths, steps + 1)
    # A GPU reports bad offsets only later, so even then these must fit the rows.
    lengths = offsets_of(lengths.clamp(0, steps)).clamp(max=x.size(0)).diff()
    ended = torch.searchsorted(lengths.flip(0), torch.arange(steps, device=x.device), right=True)
    for state in states:
        if state is not None and state.shape[-2:-1] != order.shape:
            raise RuntimeError(f"a state must have a row for each of {len(order)} sequences, got {list(state.shape)}")
    y, final = run(packed, reordered(states, order), lengths, offsets_of(lengths.size(0) - ended))
    return batch2sequence(y, offsets), reordered(final, inverse)


def reordered(states: States, order: Tensor | None) -> States:
    """The states with their streams in that order."""
    return [state if state is None or order is None else state.index_select(-2, order) for state in states]
