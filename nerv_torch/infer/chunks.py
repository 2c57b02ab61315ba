"""Running sequences of any length through a network of a fixed shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..network import Network


def run_chunks(
    network: Network, sequences: Sequence[Sequence[Tensor]], scores: Callable[[Tensor], Tensor], *, final: bool = True
) -> list[Tensor]:
    """Runs up to `batch_size` sequences side by side, from the network's present state.

    Each sequence is a [frames, width] tensor for each input. The result is, for each, `scores` of the first output,
    [frames, dim_out] on the host. Chunks overlap by the look-ahead. Unless the sequences are `final`, their last
    `look_ahead` frames get no row and leave no trace in the state, so the next call must begin with them.
    """
    steps, streams = network.chunk_size, network.batch_size
    overlap = 0 if network.look_ahead == math.inf else int(network.look_ahead)
    stride = steps - overlap
    lengths = torch.tensor([len(inputs[0]) for inputs in sequences] + [0] * (streams - len(sequences)))
    ready = lengths if final else (lengths - overlap).clamp(min=0)
    width, dtype = network.outputs[0].shape[-1], torch.promote_types(network.outputs[0].dtype, torch.float32)
    results = [torch.empty(rows, width, dtype=dtype) for rows in ready[: len(sequences)].tolist()]
    for start in range(0, int(ready.max()), stride):
        chunks = [port.new_zeros(steps, streams, port.shape[1]) for port in sequences[0]]
        for stream, inputs in enumerate(sequences):
            for chunk, values in zip(chunks, inputs, strict=True):
                piece = values[start : start + steps]
                chunk[: len(piece), stream] = piece
        advance = (ready - start).clamp(0, stride) if overlap else None
        output = scores(network.propagate(chunks, (lengths - start).clamp(0, steps), advance=advance)[0][:stride])
        for stream, result in enumerate(results):
            rows = result[start : start + stride]
            rows.copy_(output[: len(rows), stream])
    return results
