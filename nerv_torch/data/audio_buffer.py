"""Batches of audio: threads decode the next pools, and the device lays each batch out and changes its speeds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..io.source import Array
from ..ops import bare
from .audio_reader import AUDIO
from .buffer import ArrayName, Plan
from .pipeline import Pipeline
from .reader import DataError, Reader, Slots, UtteranceError
from .seq_buffer import SeqBuffer

_TAPS = 32  # of a resampling filter, as in csrc/features/resample.cpp
_LIVE_POOLS = 3  # one is in use, the next is ready, and a third is being decoded


def _filters(taken: Array, hop: int) -> Array:
    """Hann-windowed sincs `[len(taken) * hop, taps]`, for each sample of a row that is made of `taken` samples."""
    phases = (np.arange(hop) * taken[:, None] % hop / hop)[..., None]
    distances = np.arange(1 - _TAPS // 2, 1 + _TAPS // 2) - phases
    cutoff = np.minimum(1, hop / taken)[:, None, None]
    weights = np.sinc(cutoff * distances) * np.cos(np.pi * distances / _TAPS) ** 2
    return (weights / weights.sum(-1, keepdims=True)).reshape(-1, _TAPS).astype(np.float32)


@dataclass
class _DecodingPlan(Plan):
    samples: Array = field(kw_only=True)  # the pieces' recordings, with zeros between them
    origins: Array = field(kw_only=True)  # where each starts
    jobs: list[Future[None]] = field(kw_only=True)


class AudioBuffer(SeqBuffer):
    """A `SeqBuffer` of whole utterances for an `AudioReader`. The slot "audio" is float32 in any precision but float64.

    Args:
        speeds: for speed perturbation. In each epoch, an utterance is played at one of these, drawn from the seed. Each
            is rounded so that a row takes whole samples, so to 1/160 at 16 kHz.
        fits: as in `survey`. An utterance keeps the speed 1 if at another this finds fault with it, or if it would not
            fit the chunk.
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
        super().__init__(reader, transforms, whole=whole, **options)
        if len(self._shapes.get(AUDIO, ())) != 1 or len((transforms or {}).get(AUDIO, ())) or self.target_delay:
            raise DataError(f"an AudioBuffer needs the slot {AUDIO!r}, with no transforms and no target delay")
        if not whole or self._shapes.keys() - self._per_utterance - self._token_slots != {AUDIO}:
            raise DataError("an AudioBuffer holds whole utterances, and no labels for their frames")
        if not all(0.5 <= speed <= 2 for speed in speeds):
            raise ValueError(f"speeds must be from 0.5 to 2, not {list(speeds)}")
        (self._hop,) = self._shapes[AUDIO]
        del self._real[AUDIO]
        # From here on, number `v * len(reader) + i` is utterance i at speed v. Speed 0 is the recording's own.
        self._taken = np.rint(np.array([1, *speeds]) * self._hop).astype(np.int64)
        lengths = -(-reader.lengths * self._hop // self._taken[:, None])
        if options.get("chunk_size") is None:
            self.chunk_size = int(lengths.max())
        self._lengths = lengths.ravel()
        self._usable = self._lengths <= self.chunk_size
        if fits:
            for number in np.flatnonzero(lengths < reader.lengths).tolist():
                self._usable[number] = not fits(self._read(number))
        filters = torch.from_numpy(_filters(self._taken, self._hop)).to(self.device)
        self._filters = filters.t().contiguous().t() if filters.is_cuda else filters

    def _order(self, epoch: int) -> Array:
        order = super()._order(epoch)
        if len(self._taken) == 1:
            return order
        speeds = np.random.default_rng([self.seed, epoch, 2]).integers(1, len(self._taken), size=len(order))
        changed = speeds * len(self.reader) + order
        return np.where(self._usable[changed], changed, order)

    def _read(self, index: int) -> Slots:
        """The other slots. The audio has its length, and no samples."""
        others = (slot for slot in self._shapes if slot != AUDIO)
        slots = {slot: self.reader.features(index % len(self.reader), slot) for slot in others}
        return {AUDIO: np.empty((self._lengths[index], 0), np.int64)} | slots

    def _decode(self, pieces: Iterator[list[int]], samples: Array) -> None:
        """Each thread takes from `pieces` until none is left."""
        for index, start, stop in pieces:
            rows = self.reader.features(index, AUDIO)
            if rows.shape != (self.reader.lengths[index], self._hop):
                found = f"it had {self.reader.lengths[index]} frames when it was first read, and now has {len(rows)}"
                raise UtteranceError(self.reader.keys[index], found)
            samples[start : start + rows.size] = rows.reshape(-1)
            samples[start + rows.size : stop] = 0

    def _plans(self, epoch: int, start: int) -> Generator[Plan, None, None]:
        """Each plan is given out once the decoding of the one after it has begun."""
        threads = ThreadPoolExecutor(self.reader.threads, "nerv-torch-decoder")
        memory = [np.empty(0, np.float32)] * _LIVE_POOLS  # used in turn, since fresh pages are slow
        gap, waiting = int(self._taken.max()) + 2 * _TAPS, None
        try:
            for turn, plan in zip(itertools.cycle(range(_LIVE_POOLS)), super()._plans(epoch, start)):
                utterances = plan.utterances[:-1] % len(self.reader)  # the last piece is padding
                origins = np.cumsum([_TAPS, *(self.reader.lengths[utterances] * self._hop + gap)])
                if len(memory[turn]) < origins[-1]:
                    memory[turn] = np.zeros(origins[-1] * 9 // 8, np.float32)
                samples = memory[turn][: origins[-1]]
                pieces = iter(np.stack([utterances, origins[:-1], origins[1:]], 1).tolist())
                jobs = [threads.submit(self._decode, pieces, samples) for _ in range(self.reader.threads)]
                if waiting:
                    yield waiting
                waiting = _DecodingPlan(**vars(plan), samples=samples, origins=origins, jobs=jobs)
            if waiting:
                yield waiting
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _load(self, plan: Plan, unfinished: dict[int, Slots]) -> tuple[list[int], dict[ArrayName, Array]]:
        assert isinstance(plan, _DecodingPlan)
        counts, arrays = super()._load(plan, unfinished)
        speeds = plan.utterances // len(self.reader)
        taken = np.append(self._taken[speeds[:-1]], 0)[plan.pieces]
        del arrays["ids", AUDIO]
        arrays["index", AUDIO] = np.stack(
            [plan.origins[plan.pieces] + plan.frames * taken, taken, speeds[plan.pieces]], -1
        )
        for job in plan.jobs:
            job.result()
        return counts, arrays | {("frames", AUDIO): plan.samples}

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
