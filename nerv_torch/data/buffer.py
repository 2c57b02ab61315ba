"""What the two buffers share: an epoch is a series of pools, each planned from the lengths alone and then loaded."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ..io.source import Array
from ..ops import bare
from .feed import feed
from .pipeline import Pipeline, Tail
from .reader import DataError, Reader, UtteranceError, frame_count

ArrayName = tuple[str, str]  # of an array in a pool: its part and its slot, or "batch" and a field of Batch

MOST_KEPT_BYTES = 64 << 20  # a corpus up to this size is read once, and then stays in memory
_SLOT_BYTES = 300  # what Python and NumPy need for one slot of one utterance, besides its values


class Batch(NamedTuple):
    """One mini-batch from a buffer. Its padding holds copies of real frames.

    Attributes:
        slots: the data by name. `[B, ...]` from a `FrmBuffer`. From a `SeqBuffer`, `[T, B, ...]` on the time axis,
            `[S, B, ...]` on the sequence axis, and `[L, S * B]` for transcripts.
        lengths: int64 `[B]`, each stream's valid steps; None for a `FrmBuffer`'s full batch.
        reset: bool `[T, B]`, True at the first step of an utterance.
        mask: bool `[T, B]`, the steps that have a target; None without a target delay.
        frames: how many targets it holds.
    """

    slots: dict[str, torch.Tensor]
    lengths: torch.Tensor | None
    reset: torch.Tensor | None
    mask: torch.Tensor | None
    frames: int


@dataclass
class Plan:
    """One pool. It loads a piece of some utterances; each cell of each batch then names a piece and a frame."""

    utterances: Array  # of each piece
    starts: Array
    ends: Array
    pieces: Array  # [batches, ...cells]
    frames: Array  # the same shape; counted from the utterance's start
    target_frames: Array
    counts: list[int]  # each batch's `frames`
    fields: dict[str, Array] = field(default_factory=dict)  # [batches, ...] for `lengths`, `reset` and `mask`
    sequences: Array | None = None  # [batches, S, B]: each stream's pieces in turn, if that is not `pieces` itself

    def by_sequence(self, tokens: Array) -> Array:
        """The pieces' transcripts `[pieces, L]` as each batch has them: `[batches, L, S * B]`."""
        assert self.sequences is not None
        return tokens[self.sequences.reshape(len(self.counts), -1)].swapaxes(1, 2)


def check_positive(**values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, int | np.integer) or value < 1:
            raise ValueError(f"{name} must be a positive whole number, not {value!r}")


class Buffer(abc.ABC):
    """Cuts the utterances of `reader` into batches, which depend only on the arguments and the epoch.

    Args:
        transforms: a `Pipeline` for each slot that has one.
        batch_size: the frames or streams in one rank's batch.
        buffer_size: how many frames are held at a time, by all ranks together.
        device, dtype: those of the batches.
        shuffle, seed: whether each epoch has a random order, and the seed of that order.
        rank, world_size: rank `r` gets the rows `r * batch_size` onwards of the batch that one process would get at
            `world_size` times the batch size, and reads only the utterances in them.
        targets: the slots that keep float32 or wider, and that a target delay moves. By default, those without
            transforms, other than the first.
    """

    max_tokens = 0  # the room for a transcript, in a buffer that can hold one

    def __init__(
        self,
        reader: Reader,
        transforms: Mapping[str, Pipeline] | None = None,
        *,
        batch_size: int,
        buffer_size: int = 81920,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        shuffle: bool = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        targets: Collection[str] | None = None,
    ) -> None:
        if not isinstance(reader, Reader):
            raise TypeError(f"a buffer takes a Reader, not a {type(reader).__name__}; wrap it in a DatasetReader")
        check_positive(batch_size=batch_size, buffer_size=buffer_size, world_size=world_size)
        if not 0 <= rank < world_size:
            raise ValueError(f"rank {rank} is outside 0 to {world_size - 1}")
        self.reader, self.batch_size, self.buffer_size = reader, batch_size, buffer_size
        self.device = torch.empty(0, device=device).device  # with its index
        self.dtype, self.shuffle, self.seed = dtype, shuffle, seed
        self.rank, self.world_size = rank, world_size
        self._lengths, self._weights = reader.lengths, reader.weights
        if not self._lengths.any():
            raise DataError("the data holds no frames")
        self._filler = int(np.flatnonzero(self._lengths)[0])  # pads a pool in which this rank has nothing
        sample = reader[self._filler]
        transforms = {slot: pipeline for slot, pipeline in (transforms or {}).items() if len(pipeline)}
        self.targets = [slot for slot in list(sample)[1:] if slot not in transforms] if targets is None else targets
        if absent := [slot for slot in (*transforms, *self.targets) if slot not in sample]:
            raise DataError(f"the reader has the slots {list(sample)}, and no {absent[0]!r}")
        if reader.token_slots and not self.max_tokens:
            raise DataError("transcripts need whole utterances, as from a SeqBuffer with whole=True")
        self._per_utterance, self._token_slots = set(reader.per_utterance), set(reader.token_slots)
        self._shapes = {slot: values.shape[1:] for slot, values in sample.items()}
        self._real = {  # the other slots hold integers, and are gathered on the host
            slot: transforms.get(slot, Pipeline()).split()
            for slot, values in sample.items()
            if slot in transforms or values.dtype.kind == "f"
        }
        self.dims = {slot: transforms.get(slot, Pipeline()).output_dim(sample[slot].shape[-1]) for slot in self._real}
        self._stored = np.float64 if dtype == torch.float64 else np.float32
        self._normalizers = {
            slot: [torch.tensor(values.astype(self._stored), device=self.device) for values in tail.normalize.arrays()]
            for slot, (_, tail) in self._real.items()
            if tail.normalize is not None
        }
        self._kept: dict[int, dict[str, Array]] = {}
        same_each_time = reader.repeatable and not any(len(host) for host, _ in self._real.values())
        self._keeps = same_each_time and self._corpus_bytes(sample) <= MOST_KEPT_BYTES

    @abc.abstractmethod
    def batches(self, epoch: int = 0) -> int:
        """How many batches the epoch has. Every rank has as many."""

    @abc.abstractmethod
    def _plans(self, epoch: int, start: int) -> Generator[Plan, None, None]:
        """The pools from batch `start` on."""

    def _order(self, epoch: int) -> Array:
        """The epoch's utterances. Unshuffled, each comes once, whatever its weight."""
        utterances = np.flatnonzero(self.reader.lengths)
        if not self.shuffle:
            return utterances
        random = np.random.default_rng([self.seed, epoch])
        uses = self._weights[utterances] + random.random(len(utterances))
        return random.permutation(utterances.repeat(np.minimum(uses, np.ceil(self._weights[utterances])).astype(int)))

    def _corpus_bytes(self, sample: Mapping[str, Array]) -> int:
        """About what all the utterances would take in memory, judged by one of them."""
        count, frames = len(self._lengths), int(self._lengths.sum())
        rows = dict.fromkeys(self._per_utterance, count) | dict.fromkeys(self._token_slots, count * self.max_tokens)
        return sum(
            count * _SLOT_BYTES + rows.get(slot, frames) * math.prod(values.shape[1:]) * max(values.itemsize, 4)
            for slot, values in sample.items()
        )

    def _read(self, index: int) -> dict[str, Array]:
        slots = self.reader[index]
        shapes = {slot: values.shape[1:] for slot, values in slots.items()}
        if shapes != self._shapes or frame_count(slots) != self._lengths[index]:
            expected = f"{self._lengths[index]} frames of {self._shapes}"
            raise UtteranceError(self.reader.keys[index], f"expected {expected}, not {frame_count(slots)} of {shapes}")
        if (count := self.reader.token_count(slots)) > self.max_tokens:
            raise UtteranceError(self.reader.keys[index], f"expected up to {self.max_tokens} tokens, not {count}")
        for slot, values in slots.items():
            if slot in self._real:
                slots[slot] = self._real[slot][0].read(self.reader, index, slot, values)
            elif values.dtype.kind == "f":
                raise UtteranceError(self.reader.keys[index], f"expected integers in {slot!r}, not {values.dtype}")
        if self._keeps:
            self._kept[index] = {slot: values.copy() for slot, values in slots.items()}  # a view would hold its base
        return slots

    def _load(self, plan: Plan, unfinished: dict[int, dict[str, Array]]) -> tuple[list[int], dict[ArrayName, Array]]:
        """`unfinished` carries the utterances that a pool cuts to the next pool, so that each is read only once."""
        margin = max((tail.context for _, tail in self._real.values()), default=0)
        starts = np.maximum(plan.starts - margin, 0)
        ends = np.minimum(plan.ends + margin, self._lengths[plan.utterances])
        edges = np.concatenate([[0], np.cumsum(ends - starts)])
        stored = {slot: np.full((len(starts), self.max_tokens), -1) for slot in self._token_slots}
        continuing = set(plan.utterances[plan.ends < self._lengths[plan.utterances]].tolist())
        columns = np.stack([plan.utterances, starts, ends, edges[:-1]]).tolist()  # a list for each would start the GC
        for piece, (index, start, end, at) in enumerate(zip(*columns, strict=True)):
            slots = self._kept.get(index) or unfinished.get(index) or self._read(index)
            if index in continuing:
                unfinished[index] = slots
            for slot, values in slots.items():
                if slot not in stored:
                    kind = self._stored if slot in self._real else np.int64
                    count = len(starts) if slot in self._per_utterance else edges[-1]
                    stored[slot] = np.empty((count, *values.shape[1:]), kind)
                if slot in self._per_utterance:
                    stored[slot][piece] = values[0]
                elif slot in self._token_slots:
                    stored[slot][piece, : len(values)] = values
                else:
                    stored[slot][at : at + end - start] = values[start:end]
        for index in unfinished.keys() - continuing:
            del unfinished[index]

        arrays = {("batch", name): values for name, values in plan.fields.items()}
        origins = (edges[:-1] - starts)[plan.pieces]
        for slot, values in stored.items():
            if slot in self._token_slots:
                values[-1] = -1  # the piece that pads
                arrays["ids", slot] = plan.by_sequence(values)
                continue
            if slot in self._per_utterance:
                rows = first = last = plan.pieces if plan.sequences is None else plan.sequences
            else:
                rows = origins + (plan.target_frames if slot in self.targets else plan.frames)
                first, last = edges[plan.pieces], edges[plan.pieces + 1] - 1
            if slot in self._real:
                index = np.empty((*rows.shape, 3), np.int32 if edges[-1] < 2**31 else np.int64)
                index[..., 0], index[..., 1], index[..., 2] = rows, first, last
                arrays["frames", slot], arrays["index", slot] = values, index
            else:
                arrays["ids", slot] = values[rows]
        return plan.counts, arrays

    def _taker(
        self, pool: Mapping[ArrayName, torch.Tensor], slot: str, out: torch.Tensor | None
    ) -> Callable[[int], torch.Tensor]:
        """A function from a batch's number in the pool to its slot. All that can be done once is done here."""
        if slot not in self._real:
            ids = pool["ids", slot]
            if out is None:
                return ids.unbind().__getitem__
            if out.numel() != ids[0].numel():
                raise ValueError(f"out[{slot!r}] has the shape {tuple(out.shape)}, not {tuple(ids.shape[1:])}")
            batches = ids.view(-1, *out.shape).unbind()
            return lambda number: out.copy_(batches[number])

        tail: Tail = self._real[slot][1]
        frames, index, dim = pool["frames", slot], pool["index", slot], self.dims[slot]
        shape, indices = (*index.shape[1:-1], dim), index.view(len(index), -1, 3).unbind()
        options = (tail.context, tail.rearrange, *self._normalizers.get(slot, (None, None)))
        dtype = torch.promote_types(self.dtype, torch.float32) if slot in self.targets else self.dtype
        if out is not None and (out.shape[-1], out.numel()) != (dim, len(indices[0]) * dim):
            raise ValueError(f"out[{slot!r}] has the shape {tuple(out.shape)}, not {shape}")
        rows = None if out is None else out.view(-1, dim)

        def take(number: int) -> torch.Tensor:
            result = frames.new_empty(shape, dtype=dtype) if out is None else out
            bare.splice_batch(frames, indices[number], *options, result.view(-1, dim) if rows is None else rows)
            return result

        return take

    def epoch(
        self, epoch: int = 0, start: int = 0, out: Mapping[str, torch.Tensor] | None = None
    ) -> Generator[Batch, None, None]:
        """The epoch's batches from number `start` on. A slot that has a tensor in `out` is written into it."""
        if min(epoch, start) < 0:
            raise ValueError(f"the epoch and the first batch cannot be negative, as in {epoch} and {start}")
        if absent := [slot for slot in out or () if slot not in self._shapes]:
            raise ValueError(f"the reader has the slots {list(self._shapes)}, and no {absent[0]!r}")
        unfinished: dict[int, dict[str, Array]] = {}
        plans = self._plans(epoch, start)
        loaded = (self._load(plan, unfinished) for plan in plans)
        with contextlib.closing(plans), contextlib.closing(feed(loaded, self.device)) as pools:
            for counts, pool in pools:
                takers = [(slot, self._taker(pool, slot, (out or {}).get(slot))) for slot in self._shapes]
                lengths, resets, masks = (
                    pool["batch", name].unbind() if ("batch", name) in pool else [None] * len(counts)
                    for name in ("lengths", "reset", "mask")
                )
                for number, frames in enumerate(counts):
                    slots = {slot: take(number) for slot, take in takers}
                    full = resets[number] is None and frames == self.batch_size
                    yield Batch(slots, None if full else lengths[number], resets[number], masks[number], frames)

    def __iter__(self) -> Iterator[Batch]:
        return self.epoch()
