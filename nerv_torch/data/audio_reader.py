"""Recordings and their transcripts, for training."""

from __future__ import annotations

import array
import os
from collections.abc import Sequence

import numpy as np

from ..io.audio import Command, read_audio
from ..io.corpus import Utterance
from ..io.source import Array, FormatError
from .piped_audio import PipedAudio
from .reader import Reader, Slots, UtteranceError
from .tokens import Tokens, UnknownError

AUDIO, TOKENS = "audio", "tokens"
MOST_THREADS = 16


def _own_cores() -> int:
    """This process's share of the machine, among the workers of a distributed run."""
    return max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


class AudioReader(Reader):
    """Utterances as `io.corpus.read_corpus` lists them. A file is decoded anew whenever it is read.

    The slot "audio" is float32 `[frames, sample_rate / 100]`: a row for each 10 ms, the last one filled with zeros. The
    slot "tokens" has the transcript's classes. An utterance with no speaker has its recording as one. The
    commands of a wav.scp, if they are allowed, run now, and their audio is kept in temporary files.

    Args:
        threads: how many decode at once, in `survey` and in an `AudioBuffer`. By default one for each core, up to 16.
    """

    token_slots = (TOKENS,)

    def __init__(
        self, utterances: Sequence[Utterance], tokens: Tokens, sample_rate: int = 16000, *, threads: int | None = None
    ) -> None:
        if not isinstance(sample_rate, int) or sample_rate < 1000 or sample_rate % 100:
            raise ValueError(f"a model's sample rate must be a multiple of 100 from 1,000, not {sample_rate!r}")
        self.utterances, self.tokens, self.sample_rate = utterances, tokens, sample_rate
        self.threads = threads or min(_own_cores(), MOST_THREADS)
        commands = (one.audio for one in utterances if isinstance(one.audio, Command))
        self._piped = PipedAudio(commands, sample_rate, self.threads)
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

    def features(self, index: int, slot: str) -> Array:
        index = range(len(self))[index]
        if slot == TOKENS:
            if index in self._faults:
                raise UtteranceError(self.keys[index], self._faults[index])
            return self._ids[self._edges[index] : self._edges[index + 1]]
        utterance, hop = self.utterances[index], self.sample_rate // 100
        try:
            if isinstance(utterance.audio, Command):
                samples = self._piped.read(utterance.audio, utterance.start, utterance.end)
            else:
                samples = read_audio(utterance.audio, self.sample_rate, utterance.start, utterance.end)
            if not len(samples) and self.token_lengths[index]:
                raise FormatError(f"{utterance.audio} has no samples for it")
        except (FormatError, OSError) as error:
            reason = f"{error.filename}: {error.strerror}" if getattr(error, "filename", None) else str(error)  # type: ignore[union-attr]
            also = f"; {self._faults[index]}" if index in self._faults else ""
            raise UtteranceError(utterance.key, reason + also) from None
        if rest := -len(samples) % hop:
            samples = np.concatenate([samples, np.zeros(rest, np.float32)])
        return samples.reshape(-1, hop)

    def load(self, index: int) -> Slots:
        return {slot: self.features(index, slot) for slot in (AUDIO, TOKENS)}
