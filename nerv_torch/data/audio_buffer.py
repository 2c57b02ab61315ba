"""Batches of audio: workers decode the next pools, and the device lays each batch out and changes its speeds."""

from __future__ import annotations

import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..io.audio_workers import Wait
from ..io.source import Array
from ..ops import bare
from .audio_reader import AUDIO, TOKENS, recordings_of
from .buffer import ArrayName, Plan
from .feed import ahead_of
from .pipeline import Pipeline
from .reader import DataError, Reader, Slots, UtteranceError
from .seq_buffer import SeqBuffer

_TAPS = 32  # of a resampling filter, as in csrc/features/resample.cpp
_AHEAD = 2  # pools whose decoding has begun, after the one that is awaited
_CPU_POOL = 8192  # frames. Only a GPU gains from large pools, which are one transfer each


def _filters(taken: Array, hop: int) -> Array:
    """Hann-windowed sincs `[len(taken) * hop, taps]`, for each sample of a row that is made of `taken` samples."""
    phases = (np.arange(hop) * taken[:, None] % hop / hop)[..., None]
    distances = np.arange(1 - _TAPS // 2, 1 + _TAPS // 2) - phases
    cutoff = np.minimum(1, hop / taken)[:, None, None]
    weights = np.sinc(cutoff * distances) * np.cos(np.pi * distances / _TAPS) ** 2
    return (weights / weights.sum(-1, keepdims=True)).reshape(-1, _TAPS).astype(np.float32)


class _SharedSamples:
    """Room for `count` float32 samples, which other processes can write through `file`."""

    def __init__(self, count: int) -> None:
        self.file = open(os.memfd_create("nerv-torch-audio"), "r+b", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.file.truncate(count * np.float32().itemsize)
        self.samples = np.frombuffer(mmap.mmap(self.file.fileno(), 0), np.float32)


@dataclass
class _DecodingPlan(Plan):
    memory: _SharedSamples = field(kw_only=True)  # the pieces' recordings, with zeros between them
    origins: Array = field(kw_only=True)  # where each starts
    jobs: list[tuple[Array, Wait]] = field(kw_only=True)  # each with its utterances
    arrays: dict[ArrayName, Array] = field(default_factory=dict)


class AudioBuffer(SeqBuffer):
    """A `SeqBuffer` of whole utterances for an `AudioReader`. The slot "audio" is float32 or wider.

    Args:
        reader: an `AudioReader`, or a subset or mixture of them.
        transforms, whole, options: `SeqBuffer`'s. Audio takes no transforms, and its utterances are always whole.
        speeds: for speed perturbation. In each epoch, an utterance is played at one of these, drawn from the seed. Each
            is rounded so that a row takes whole samples, so to 1/160 at 16 kHz.
        fits: as in `survey_audio`. An utterance keeps the speed 1 if at another this finds fault with it, or if it
            would not fit the chunk.
    """

    def __init__(
        self,
        reader: Reader,
        transforms: Mapping[str, Pipeline] | None = None,
        *,
        speeds: Sequence[float] = (),
        fits: Callable[[Slots], str | None] | None = None,
        whole: bool = True,
        **options: Any,
    ) -> None:
        self._readers, self._owners, self._indices = recordings_of(reader)
        if not whole or any(map(len, (transforms or {}).values())) or options.get("target_delay"):
            raise DataError("an AudioBuffer holds whole utterances, with no transforms and no target delay")
        super().__init__(reader, whole=True, **options)
        if not all(0.5 <= speed <= 2 for speed in speeds):
            raise ValueError(f"speeds must be from 0.5 to 2, not {list(speeds)}")
        if (most := reader.token_lengths.max()) > self.max_tokens:
            key = reader.keys[int(reader.token_lengths.argmax())]
            raise UtteranceError(key, f"expected up to {self.max_tokens} tokens, not {most}")
        self._hop, self._workers = self._readers[0].hop, max(1, *(origin.workers for origin in self._readers))
        if self.device.type == "cpu":
            self.buffer_size = min(self.buffer_size, _CPU_POOL)
        # From here on, number `v * len(reader) + i` is utterance i at speed v. Speed 0 is the recording's own.
        self._taken = np.rint(np.array([1, *speeds]) * self._hop).astype(np.int64)
        lengths = -(-reader.lengths * self._hop // self._taken[:, None])
        if options.get("chunk_size") is None:
            self.chunk_size = int(lengths.max())
        self._lengths = lengths.ravel()
        self._usable = self._lengths <= self.chunk_size
        if fits:
            for number in np.flatnonzero(lengths < reader.lengths).tolist():
                slots = {AUDIO: np.empty((self._lengths[number], 0)), TOKENS: self._transcript(number % len(reader))}
                self._usable[number] = not fits(slots)
        filters = torch.from_numpy(_filters(self._taken, self._hop)).to(self.device)
        self._filters = filters.t().contiguous().t() if filters.is_cuda else filters

    def _order(self, epoch: int) -> Array:
        order = super()._order(epoch)
        if len(self._taken) == 1:
            return order
        speeds = np.random.default_rng([self.seed, epoch, 2]).integers(1, len(self._taken), size=len(order))
        changed = speeds * len(self.reader) + order
        return np.where(self._usable[changed], changed, order)

    def _transcript(self, utterance: int) -> Array:
        return self._readers[self._owners[utterance]].transcript(self._indices[utterance])

    def _begin(self, plan: Plan, recent: deque[_SharedSamples]) -> _DecodingPlan:
        """Starts the decoding of a pool. Fresh pages are slow, so it reuses those of a pool that is done with."""
        utterances = plan.utterances[:-1] % len(self.reader)  # the last piece is padding
        rooms = self.reader.lengths[utterances] * self._hop + self._taken.max() + 2 * _TAPS
        origins = np.append(0, rooms).cumsum() + _TAPS
        memory = recent[0] if len(recent) == recent.maxlen else None
        if memory is None or len(memory.samples) < origins[-1]:
            memory = _SharedSamples(origins[-1] * 5 // 4)
        recent.append(memory)
        # Each worker gets a run of pieces with an equal share of the samples.
        shares = (origins[:-1] + rooms // 2) * self._workers // origins[-1]
        groups = self._owners[utterances] * self._workers + shares
        places, jobs = np.stack([self._indices[utterances], origins[:-1], rooms], 1), []
        for group in np.unique(groups).tolist():
            wait = self._readers[group // self._workers].submit(places[groups == group].tolist(), memory.file)
            jobs.append((utterances[groups == group], wait))
        return _DecodingPlan(**vars(plan), memory=memory, origins=origins, jobs=jobs)

    def _finish(self, plan: _DecodingPlan) -> _DecodingPlan:
        """Lays the batches out, and waits for the samples."""
        speeds, utterances = np.divmod(plan.utterances, len(self.reader))
        tokens = np.full((len(utterances), self.max_tokens), -1)
        for row, ids in zip(tokens, map(self._transcript, utterances[:-1].tolist()), strict=False):
            row[: len(ids)] = ids
        taken = np.append(self._taken[speeds[:-1]], 0)[plan.pieces]
        index = np.stack([plan.origins[plan.pieces] + plan.frames * taken, taken, speeds[plan.pieces]], -1)
        plan.arrays |= {("batch", name): values for name, values in plan.fields.items()}
        plan.arrays |= {("ids", TOKENS): plan.by_sequence(tokens), ("index", AUDIO): index}
        plan.arrays["frames", AUDIO] = plan.memory.samples[: plan.origins[-1]]
        for members, wait in plan.jobs:
            for member, before, decoded in zip(members, self.reader.lengths[members].tolist(), wait(), strict=True):
                if (now := -(-decoded.samples // self._hop)) != before:
                    change = f"it had {before} frames when it was first read, and now has {now}"
                    raise UtteranceError(self.reader.keys[member], decoded.error or change)
        return plan

    def _plans(self, epoch: int, start: int) -> Generator[Plan, None, None]:
        """Finished pools. They are made in a thread of their own, since that of `feed` is busy copying them."""
        recent = deque[_SharedSamples](maxlen=_AHEAD + 3)  # `feed` holds two, and one is being finished
        begun = (self._begin(plan, recent) for plan in super()._plans(epoch, start))
        finished = map(self._finish, ahead_of(begun, _AHEAD))
        with ThreadPoolExecutor(1, "nerv-torch-decoder") as thread:
            coming = thread.submit(next, finished, None)
            while (plan := coming.result()) is not None:
                coming = thread.submit(next, finished, None)
                yield plan

    def _load(self, plan: Plan, unfinished: dict[int, Slots]) -> tuple[list[int], dict[ArrayName, Array]]:
        assert isinstance(plan, _DecodingPlan)
        return plan.counts, plan.arrays

    def _taker(
        self, pool: Mapping[ArrayName, torch.Tensor], slot: str, out: torch.Tensor | None
    ) -> Callable[[int], torch.Tensor]:
        if slot != AUDIO:
            return super()._taker(pool, slot, out)
        samples, indices = pool["frames", AUDIO], pool["index", AUDIO].flatten(1, 2).unbind()
        shape, dtype = (self.chunk_size, self.batch_size, self._hop), torch.promote_types(self.dtype, torch.float32)
        if out is not None and (out.shape[-1], out.numel()) != (self._hop, np.prod(shape)):
            raise ValueError(f"out[{slot!r}] has the shape {tuple(out.shape)}, not {shape}")

        def take(number: int) -> torch.Tensor:
            result = samples.new_empty(shape, dtype=dtype) if out is None else out
            bare.resample_rows(samples, indices[number], self._filters, result.view(-1, self._hop))
            return result

        return take
