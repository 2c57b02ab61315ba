"""Whole utterances one after another in the streams of a batch, so that little of it is padding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..network import Network
from ..network.stream import frame_count, rows_before


class Packing(NamedTuple):
    """The utterances of each stream, by their numbers, and the shape of a network that holds them."""

    streams: list[list[int]]
    batch_size: int
    chunk_size: int
    max_sequences: int


def round_up(count: int, bits: int = 1) -> int:
    """To a number with at most that many significant bits, so that few shapes of network are needed."""
    unit = 1 << max((count - 1).bit_length() - bits, 0)
    return -(-count // unit) * unit


def pack(lengths: Mapping[int, int], rows: int, per_stream: int, bits: int) -> Iterator[Packing]:
    """Batches that hold all these utterances. Each goes into the first stream with room, the longest first.

    Args:
        lengths: by each utterance's number.
        rows: the most in a batch, unless it has only one stream.
        per_stream: the most utterances in one stream.
        bits: of the sizes of a batch, as for `round_up`.
    """
    waiting, steps = sorted(lengths, key=lengths.__getitem__, reverse=True), 0
    while waiting:
        if not steps or lengths[waiting[0]] * max(per_stream - 1, 1) < steps:  # or else the last shape serves again
            steps = round_up(max(lengths[waiting[0]], 64), bits)
        most = 1 << max(rows // steps, 1).bit_length() - 1
        streams, free, left = list[list[int]](), list[int](), list[int]()
        for number in waiting:
            need = max(lengths[number], 1)
            at = next((at for at, room in enumerate(free) if room >= need), len(streams))
            if at == most:
                left.append(number)
                continue
            if at == len(streams):
                streams.append([])
                free.append(steps)
            streams[at].append(number)
            free[at] = free[at] - need if len(streams[at]) < per_stream else 0
        yield Packing(streams, round_up(len(streams), bits), steps, per_stream)
        waiting = left


def run_packed(
    network: Network, streams: Sequence[Sequence[Sequence[Tensor]]], convert: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """One pass. Returns each utterance's `[rows, width]` of the first output, stream by stream.

    Args:
        streams: their utterances, each with a tensor for each input, as in `run_chunks`.
        convert: maps the output, [steps, streams, width], to what is wanted.
    """
    width, axis = network.batch_size, network.output_axes[0]
    chunks = [x.new_zeros(a.steps, width, x.shape[1]) for x, a in zip(streams[0][0], network.input_axes, strict=True)]
    lengths, reset = [0] * width, torch.zeros(network.chunk_size, width, dtype=torch.bool, device="cpu")
    places = []
    for stream, utterances in enumerate(streams):
        row = 0
        for number, inputs in enumerate(utterances):
            start, frames = lengths[stream], frame_count(network, inputs)
            places.append((slice(row, row := row + rows_before(axis, frames)), stream))
            for chunk, x, own in zip(chunks, inputs, network.input_axes, strict=True):
                chunk[number if own.per_sequence else start :][: len(x), stream] = x
            reset[start, stream] = frames > 0
            lengths[stream] += frames
    output = convert(network.propagate(chunks, lengths, reset)[0].view(axis.steps, width, -1))
    if axis.is_regrouped:
        counts = axis.spans()[1].view(-1, width).cpu()
        ends = counts.cumsum(0)
        held = [(number, stream) for stream, utterances in enumerate(streams) for number in range(len(utterances))]
        places = [(slice(int(ends[at] - counts[at]), int(ends[at])), at[1]) for at in held]
    return [output[place].clone(memory_format=torch.contiguous_format) for place in places]
