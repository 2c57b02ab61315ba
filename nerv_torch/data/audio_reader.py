"""Recordings and their transcripts, for training."""

from __future__ import annotations

import array
import os
from collections.abc import Sequence
from typing import IO

import numpy as np

from ..io.audio import Command, read_audio
from ..io.audio_workers import AudioWorkers, Decoded, Request, Wait, decode
from ..io.corpus import Utterance
from ..io.source import Array, FormatError, reason
from .piped_audio import PipedAudio
from .reader import Reader, Slots, UtteranceError
from .tokens import Tokens, UnknownError

AUDIO, TOKENS = "audio", "tokens"

_MOST_WORKERS = 16
_UTTERANCES_A_WORKER = 50  # fewer do not repay its start


def _default_workers(utterances: int) -> int:
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    workers = min(cores - 1, utterances // _UTTERANCES_A_WORKER, _MOST_WORKERS)
    return workers if workers > 1 else 0


class AudioReader(Reader):
    """Reads `utterances`, as `io.corpus.read_corpus` lists them. A file is decoded anew whenever it is read.

    The slot "audio" is float32 `[frames, sample_rate / 100]`: a row for each 10 ms, the last one filled with zeros. The
    slot "tokens" has the transcript's classes. An utterance with no speaker has its recording as one. The commands of a
    wav.scp, if they are allowed, run now, and their audio is kept in temporary files.

    Args:
        workers: how many processes decode for `survey_audio` and an `AudioBuffer`; with 0, this one does. By default,
            one for each core but one, up to 16. The ranks of a distributed run share the cores.
    """

    token_slots = (TOKENS,)

    def __init__(
        self, utterances: Sequence[Utterance], tokens: Tokens, sample_rate: int = 16000, *, workers: int | None = None
    ) -> None:
        if not isinstance(sample_rate, int) or sample_rate < 1000 or sample_rate % 100:
            raise ValueError(f"a model's sample rate must be a multiple of 100 from 1,000, not {sample_rate!r}")
        self.utterances, self.tokens, self.sample_rate, self.hop = utterances, tokens, sample_rate, sample_rate // 100
        self.workers = _default_workers(len(utterances)) if workers is None else workers
        self._processes = AudioWorkers.shared()
        commands = [one.audio for one in utterances if isinstance(one.audio, Command)]
        self._piped = PipedAudio(commands, sample_rate, max(1, self.workers)) if commands else None
        self.keys = [utterance.key for utterance in utterances]
        self.speakers = {one.key: one.speaker or one.recording or one.key for one in utterances}
        ids, edges, self._faults = array.array("i"), array.array("q", [0]), dict[int, str]()
        for index, utterance in enumerate(utterances):
            try:
                if utterance.text is None:
                    self._faults[index] = f"there is no transcript for {utterance.audio}"
                else:
                    ids.extend(tokens.encode(utterance.text))
            except UnknownError as error:
                self._faults[index] = f"its transcript has the {error}"
            edges.append(len(ids))
        self._ids, self._edges = np.array(ids), np.array(edges)
        self._ids.flags.writeable = False
        self.token_lengths = np.diff(self._edges)
        self.notes = list(getattr(utterances, "notes", ()))
        if silent := [one.key for one in utterances if one.text is not None and not one.text.strip()]:
            self.notes.append(f"{len(silent)} transcripts are empty, such as {silent[0]}'s, and are taken as silence")

    def samples(self, index: int) -> Array:
        """The audio of utterance `index`, as float32 `[n]`.

        A subclass may override this to augment, but must keep n. No workers are used then.
        """
        one = self.utterances[index]
        if self._piped and isinstance(one.audio, Command):
            return self._piped.read(one.audio, one.start, one.end)
        return read_audio(one.audio, self.sample_rate, one.start, one.end)

    def transcript(self, index: int) -> Array:
        """The classes of utterance `index`. No audio is read."""
        return self._ids[self._edges[:-1][index] : self._edges[1:][index]]

    def fault(self, index: int, decoded: Decoded) -> str | None:
        """Why utterance `index`, whose audio gave the result `decoded`, is unusable; or None."""
        is_mute = not decoded.samples and self.token_lengths[index]
        audio = decoded.error or (f"{self.utterances[index].audio} has no samples for it" if is_mute else None)
        return "; ".join(filter(None, [audio, self._faults.get(index % len(self))])) or None

    def load(self, index: int) -> Slots:
        try:
            decoded = Decoded(len(samples := self.samples(index)))
        except (FormatError, OSError) as error:
            decoded = Decoded(0, 0, reason(error))
        if fault := self.fault(index, decoded):
            raise UtteranceError(self.keys[index], fault)
        return {
            AUDIO: np.pad(samples, (0, -len(samples) % self.hop)).reshape(-1, self.hop),
            TOKENS: self.transcript(index),
        }

    def submit(self, places: Sequence[Sequence[int]], file: IO[bytes] | None = None) -> Wait:
        """Starts `io.audio_workers.decode` of each (index, offset, room) in `places`, into `file`.

        Returns a function that waits for the results. Keep `file` open until then.
        """
        descriptor = None if file is None else file.fileno()
        if not self.workers or self._piped or type(self).samples is not AudioReader.samples:
            return lambda: decode([Request((index,), *place) for index, *place in places], descriptor, self.samples)
        requests = []
        for index, *place in places:
            one = self.utterances[index]
            path = os.path.abspath(str(one.audio))
            requests.append(Request((path, self.sample_rate, one.start, one.end), *place))
        self._processes = AudioWorkers.shared()  # a fork needs its own
        return self._processes.submit(requests, descriptor, self.workers)


def recordings_of(reader: Reader) -> tuple[list[AudioReader], Array, Array]:
    """The AudioReaders behind a subset or a mixture of them; then each utterance's, by number, and its index there."""
    numbers: dict[Reader, int] = {}
    origins = map(reader.origin, range(len(reader)))
    places = [(numbers.setdefault(origin, len(numbers)), index) for origin, index in origins]
    readers = [origin for origin in numbers if isinstance(origin, AudioReader)]
    if len(readers) < len(numbers) or len({origin.sample_rate for origin in readers}) != 1:
        kinds = ", ".join(type(origin).__name__ for origin in numbers) or "no utterances"
        raise TypeError(f"expected the utterances of AudioReaders with one sample rate, not {kinds}")
    owners, indices = np.array(places).T
    return readers, owners, indices
