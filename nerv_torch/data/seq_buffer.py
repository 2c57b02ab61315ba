"""Utterances in parallel streams, for recurrent networks."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from ..io.source import Array
from .buffer import Buffer, Plan, check_positive
from .pipeline import Pipeline
from .reader import Reader, UtteranceError

_BALANCED = 4  # how many of each stream's utterances are dealt longest first, so that the streams end together


def _deal_streams(steps: Array, count: int) -> tuple[Array, Array]:
    """Each utterance's stream and first step. It goes to the stream that is free first."""
    head = max(0, len(steps) - _BALANCED * count)
    sizes, streams = steps.tolist(), np.empty(len(steps), np.int64)
    free = [(0, stream) for stream in range(count)]
    for at in [*range(head), *(head + np.argsort(-steps[head:], kind="stable")).tolist()]:
        end, stream = free[0]
        heapq.heapreplace(free, (end + sizes[at], stream))
        streams[at] = stream
    # Within its stream an utterance keeps its place in the shuffled order.
    ends, begins = [0] * count, np.empty_like(streams)
    for at, stream in enumerate(streams.tolist()):
        begins[at] = ends[stream]
        ends[stream] += sizes[at]
    return streams, begins


def _deal_whole(steps: Array, count: int, chunk: int, most: int, patience: int) -> tuple[Array, Array]:
    """The same, but no utterance is cut, and a stream takes at most `most` in a chunk.

    One that fits in no stream is put off to the next chunk, which starts once more than `patience` have been.
    """
    streams, begins = np.empty((2, len(steps)), np.int64)
    sizes, waiting, origin = steps.tolist(), deque(range(len(steps))), 0
    while waiting:
        free, taken = [(0, stream) for stream in range(count)], [0] * count
        put_off: list[int] = []
        while waiting and len(put_off) <= patience:
            at, (end, stream) = waiting.popleft(), free[0]
            if end + sizes[at] > chunk:
                put_off.append(at)
                continue
            taken[stream] += 1
            heapq.heapreplace(free, (end + sizes[at] if taken[stream] < most else chunk, stream))
            streams[at], begins[at] = stream, origin + end
        waiting.extendleft(reversed(put_off))
        origin += chunk
    return streams, begins


def most_sequences(reader: Reader, chunk_size: int, target_delay: int = 0, whole: bool = False) -> int:
    """How many of a reader's utterances one stream can hold in a chunk, in any epoch."""
    used = reader.lengths > 0
    steps = np.sort((reader.lengths[used] + target_delay).repeat(np.ceil(reader.weights[used]).astype(int)))
    fitting = int(np.searchsorted(steps.cumsum(), chunk_size, "right"))
    return max(1, min(chunk_size, fitting + (0 if whole else 2)))  # the first and the last may be cut


class SeqBuffer(Buffer):
    """Yields `chunk_size` steps of `batch_size` streams. A stream's next utterance follows at once, marked by `reset`.

    With a `target_delay`, the targets come that many steps late. An utterance then takes that many more steps, on
    which its last input is repeated, and `mask` is False on its first ones. With `whole`, no utterance is cut
    between chunks, as bidirectional models need; `chunk_size` then defaults to the longest. With `fill` too, an
    utterance that does not fit waits for the next chunk while later ones fill the gaps, so little is padding.

    A slot in the reader's `per_utterance` is `[max_sequences, B, ...]`: row `s` is for each stream's sequence number
    `s` in the chunk. `max_sequences` defaults to the most that can occur. With `whole`, a lower one is kept to.
    A slot in its `token_slots` needs `whole`, and is `[max_tokens, max_sequences * B]`, with -1 after each transcript.

    `reader`, `transforms` and `options` are those of `Buffer`.
    """

    def __init__(
        self,
        reader: Reader,
        transforms: Mapping[str, Pipeline] | None = None,
        *,
        chunk_size: int | None = None,
        target_delay: int = 0,
        whole: bool = False,
        fill: bool = False,
        max_sequences: int | None = None,
        max_tokens: int | None = None,
        **options: Any,
    ) -> None:
        if whole and isinstance(reader, Reader):
            self.max_tokens = max_tokens or int(reader.token_lengths.max(initial=1))
        super().__init__(reader, transforms, **options)
        if not isinstance(target_delay, int) or target_delay < 0:
            raise ValueError(f"target_delay must be a whole number from 0, not {target_delay!r}")
        if target_delay and not self.targets:
            raise ValueError("target_delay has no slot to delay; name the slots of the labels in `targets`")
        longest = int(self._lengths.max()) + target_delay
        if chunk_size is None and not whole:
            raise ValueError("chunk_size is needed, unless utterances are kept whole")
        self.chunk_size = longest if chunk_size is None else chunk_size
        self.target_delay, self.whole, self.fill = target_delay, whole, fill
        self._batches: dict[int, int] = {}  # by epoch. A trainer asks often, and dealing a large corpus takes a while
        self._latest_schedule: tuple[int, tuple[Array, Array, Array, Array]] | None = None
        check_positive(chunk_size=self.chunk_size)
        most = most_sequences(reader, self.chunk_size, target_delay, whole)
        self.max_sequences = most if max_sequences is None else max_sequences
        check_positive(max_sequences=self.max_sequences)
        if self.max_sequences < most and not whole:
            raise ValueError(f"a chunk can hold {most} utterances, so max_sequences cannot be {max_sequences}")
        if whole and longest > self.chunk_size:
            key = reader.keys[int(self._lengths.argmax())]
            raise UtteranceError(key, f"its {longest} steps do not fit whole in a chunk_size of {chunk_size}")

    def _schedule(self, epoch: int) -> tuple[Array, Array, Array, Array]:
        """Each of the epoch's utterances, its stream among all ranks', its first step and its end."""
        if (latest := self._latest_schedule) is None or latest[0] != epoch:
            self._latest_schedule = latest = epoch, self._deal(epoch)
        return latest[1]

    def _deal(self, epoch: int) -> tuple[Array, Array, Array, Array]:
        order = self._order(epoch)
        steps, count = self._lengths[order] + self.target_delay, self.batch_size * self.world_size
        if self.whole:
            streams, begins = _deal_whole(steps, count, self.chunk_size, self.max_sequences, 2 * count * self.fill)
        else:
            streams, begins = _deal_streams(steps, count)
        return order, streams, begins, begins + steps

    def _chunks(self, ends: Array) -> int:
        return -(-int(ends.max(initial=0)) // self.chunk_size)

    def batches(self, epoch: int = 0) -> int:
        if epoch not in self._batches:
            self._batches[epoch] = self._chunks(self._schedule(epoch)[3])
        return self._batches[epoch]

    def _plans(self, epoch: int, start: int) -> Generator[Plan, None, None]:
        order, streams, begins, ends = self._schedule(epoch)
        total, streams = self._chunks(ends), streams - self.rank * self.batch_size
        mine = np.flatnonzero((streams >= 0) & (streams < self.batch_size))
        mine = mine[np.argsort(begins[mine], kind="stable")]
        firsts, reached = begins[mine], np.maximum.accumulate(ends[mine])
        depth = max(1, self.buffer_size // (self.batch_size * self.world_size * self.chunk_size))
        for chunk in range(start, total, depth):
            low, high = chunk * self.chunk_size, min(chunk + depth, total) * self.chunk_size
            near = mine[np.searchsorted(reached, low, "right") : np.searchsorted(firsts, high)]
            near = near[ends[near] > low]
            yield self._plan(order[near], streams[near], begins[near] - low, ends[near] - low, high - low)

    def _plan(self, utterances: Array, streams: Array, begins: Array, ends: Array, steps: int) -> Plan:
        """`begins` and `ends` count from the pool's first step."""
        pieces = np.full((steps, self.batch_size), len(utterances))  # padding is a last piece, of one frame
        for piece, (stream, begin, end) in enumerate(zip(*np.stack([streams, begins, ends]).tolist(), strict=True)):
            pieces[max(begin, 0) : end, stream] = piece
        valid = pieces < len(utterances)
        lengths = np.append(self._lengths[utterances], 1)
        utterances, begins = np.append(utterances, self._filler), np.append(begins, 0)
        position = (np.arange(steps)[:, None] - begins[pieces]) * valid

        def chunked(cells: Array) -> Array:
            return cells.reshape(-1, self.chunk_size, self.batch_size)

        mask = chunked(valid & (position >= self.target_delay))
        fields = {"lengths": chunked(valid).sum(1), "reset": chunked(valid & (position == 0))}
        sequences = None
        if self._per_utterance or self._token_slots:
            sequences = np.full((len(mask), self.max_sequences, self.batch_size), len(utterances) - 1)
            firsts = fields["reset"].copy()
            firsts[:, 0] = chunked(valid)[:, 0]
            batch, step, lane = firsts.nonzero()
            sequences[batch, firsts.cumsum(1)[firsts] - 1, lane] = chunked(pieces)[batch, step, lane]
        return Plan(
            utterances,
            starts=np.clip(-begins - self.target_delay, 0, lengths - 1),
            ends=np.minimum(steps - begins, lengths),
            pieces=chunked(pieces),
            frames=chunked(np.minimum(position, lengths[pieces] - 1)),
            target_frames=chunked(np.maximum(position - self.target_delay, 0)),
            counts=mask.sum((1, 2)).tolist(),
            fields=fields | {"mask": mask} if self.target_delay else fields,
            sequences=sequences,
        )
