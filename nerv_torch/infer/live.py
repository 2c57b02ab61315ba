"""Transcribing audio as it arrives."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..decode import Word
from ..decode.ctc_search import SearchStream
from .inputs import checked_samples
from .searches import GreedyStream
from .streaming import Streamer
from .transcript import Frames

_BLOCK_SECONDS = 0.08  # the model always gets blocks of this length, so the words do not depend on how the audio came
_PAUSE_SECONDS = 0.8  # so long without a token ends a phrase


class LiveTranscriber:
    """Gives each word once it is certain: a word or two later, or at the next pause. Its memory does not grow.

    At a pause the model and the search start afresh, as they did for each utterance in training.
    """

    def __init__(
        self, network: Streamer, search: SearchStream | GreedyStream, blank: int, sample_rate: int, step: float
    ) -> None:
        self._network, self._search, self._blank, self._rate, self._step = network, search, blank, sample_rate, step
        self._held = np.empty(0, np.float32)
        self._start = self._done = 0  # in samples: the start of this phrase, and the end of what the model has had
        self._blanks = -np.inf  # the frames since the last token of this phrase

    def push(self, samples: Any) -> list[Word]:
        """Takes the next samples, at the model's rate, and returns the words that are now certain."""
        self._held, words = np.concatenate([self._held, checked_samples(samples)]), []
        size = round(_BLOCK_SECONDS * self._rate)
        while len(self._held) >= size:
            block, self._held = self._held[:size], self._held[size:]
            words += self._take(block)
            if self._blanks * self._step >= _PAUSE_SECONDS:
                words += self._end_phrase()
        return words

    def finish(self) -> list[Word]:
        """Ends the recording, and returns its remaining words. The next push starts a new one, at time 0."""
        words = self._take(self._held) + self._end_phrase()
        self._held, self._start, self._done = self._held[:0], 0, 0
        return words

    def _frames(self, logits: Any) -> Frames:
        return Frames.of(logits, self._start / self._rate, self._done / self._rate, self._step)

    def _take(self, block: Any) -> list[Word]:
        self._done += len(block)
        frames = self._frames(self._network.push(block))
        for best in frames.log_probs.argmax(1).tolist():
            self._blanks = self._blanks + 1 if best == self._blank else 0
        return frames.timed(self._search.push(frames.log_probs))

    def _end_phrase(self) -> list[Word]:
        frames = self._frames(self._network.finish())
        self._start, self._blanks = self._done, -np.inf
        return frames.timed(self._search.push(frames.log_probs) + self._search.finish())
