"""Whole utterances in batches of a few shapes, so that one very long utterance does not size them all."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..io.source import Array
from .buffer import Batch
from .pipeline import Pipeline
from .reader import Reader, UtteranceError
from .seq_buffer import SeqBuffer


class Shape(NamedTuple):
    """Of a batch, in the order in which `Network.reshaped` takes it."""

    batch_size: int
    chunk_size: int
    max_sequences: int | None = None
    max_tokens: int | None = None


def bucket_sizes(steps: Array) -> list[int]:
    """The chunk sizes for whole utterances of these many `steps`, from the shortest.

    The first holds all but the outliers, which are over twice as long as nine in ten. Each further one holds the
    outliers up to twice the length of the shortest that is left.
    """
    steps, sizes = np.sort(steps), []
    typical = int(np.quantile(steps, 0.9, method="lower"))
    while len(steps):
        sizes.append(max(2, int(steps[steps <= 2 * typical].max())))
        steps = steps[steps > sizes[-1]]
        typical = int(steps[0]) if len(steps) else 0
    return sizes


class BucketBuffer:
    """A `SeqBuffer` of whole utterances for each of `shapes`, with their batches shuffled together.

    Each utterance of `reader` goes to the shortest shape that holds it. `transforms` and `options` go to `kind`, the
    buffers' class.
    """

    def __init__(
        self,
        reader: Reader,
        transforms: Mapping[str, Pipeline] | None = None,
        *,
        shapes: Sequence[Shape],
        kind: type[SeqBuffer] = SeqBuffer,
        **options: Any,
    ) -> None:
        shapes = sorted(shapes, key=lambda shape: shape.chunk_size)
        steps = reader.lengths + options.get("target_delay", 0)
        buckets = np.searchsorted([shape.chunk_size for shape in shapes], steps)
        if buckets.max(initial=0) == len(shapes):
            raise UtteranceError(reader.keys[int(steps.argmax())], f"its {steps.max()} steps fit none of {shapes}")
        self.buffers = [
            kind(reader.subset(members), transforms, whole=True, **shape._asdict(), **options)
            for bucket, shape in enumerate(shapes)
            if len(members := np.flatnonzero((buckets == bucket) & (reader.lengths > 0)))
        ]

    def batches(self, epoch: int = 0) -> int:
        """How many batches the epoch has. Every rank has as many."""
        return sum(buffer.batches(epoch) for buffer in self.buffers)

    def epoch(
        self, epoch: int = 0, start: int = 0, out: Mapping[int, Mapping[str, torch.Tensor]] | None = None
    ) -> Generator[Batch, None, None]:
        """The epoch's batches from number `start` on. `out` has, by chunk size, the tensors to write them into."""
        turns = np.arange(len(self.buffers)).repeat([buffer.batches(epoch) for buffer in self.buffers])
        if self.buffers[0].shuffle:
            np.random.default_rng([self.buffers[0].seed, epoch, 1]).shuffle(turns)
        with contextlib.ExitStack() as stack:
            sources = [
                buffer.epoch(epoch, int((turns[:start] == number).sum()), (out or {}).get(buffer.chunk_size))
                for number, buffer in enumerate(self.buffers)
            ]
            for source in sources:
                stack.callback(source.close)
            for turn in turns[start:].tolist():
                yield next(sources[turn])

    def __iter__(self) -> Iterator[Batch]:
        return self.epoch()
