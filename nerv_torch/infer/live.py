"""Transcribing audio as it arrives."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..decode import Word
from ..decode.ctc_search import SearchStream
from ..io.source import Array
from .inputs import checked_samples
from .searches import GreedyStream
from .streaming import Streamer
from .transcript import Frames, widened

_PAUSE_SECONDS = 0.8  # so long without a token ends a phrase
_BLOCK_SECONDS = 2  # the most that the model gets at once; what follows the end of a phrase is computed again


class LiveTranscriber:
    """Transcribes audio as it arrives, in bounded memory. `Recognizer.stream` makes one.

    It gives each word once it is certain: a word or two later, or at the next pause. At a pause the model and the
    search start afresh, as they did for each utterance in training. The words do not depend on how the audio is divided
    among the calls.

    Args:
        network, search: the model and the search, both in streaming form.
        blank: the class of CTC's blank.
        sample_rate: the model's, which the audio must have.
        stride: how many samples make one frame of the model's output.
    """

    def __init__(
        self, network: Streamer, search: SearchStream | GreedyStream, blank: int, sample_rate: int, stride: int
    ) -> None:
        self._network, self._search, self._blank, self._rate = network, search, blank, sample_rate
        self._stride, self._pause = stride, math.ceil(_PAUSE_SECONDS * sample_rate / stride)
        self._restart()

    def _restart(self) -> None:
        self._held = np.empty(0, np.float32)  # the samples from the start of the last frame that has come out
        self._start = self._done = 0  # the samples before this phrase, and before those held
        self._sent = 0  # how many of those held the model has had
        self._count, self._blanks = 0, -math.inf  # this phrase's frames, and those since its last token
        self._last_end = 0.0  # of the last word given

    def push(self, samples: Any) -> list[Word]:
        """Takes the next samples, at the model's rate, and returns the words that are now certain."""
        self._held, words = np.concatenate([self._held, checked_samples(samples)]), []
        while self._sent < len(self._held):
            block = self._held[self._sent :][: _BLOCK_SECONDS * self._rate]
            self._sent += len(block)
            frames = self._frames(self._network.push(block))
            count = self._phrase_end(frames.log_probs)
            scores = frames.log_probs[:count]
            words += self._timed(frames, self._search.push(scores))
            self._count += len(scores)
            used = self._start + max(self._count - 1, 0) * self._stride - self._done
            self._held, self._sent, self._done = self._held[used:], self._sent - used, self._done + used
            if count is not None:
                words += self._timed(frames, self._search.finish())
                self._network.finish()
                self._start, self._sent, self._count, self._blanks = self._done, 0, 0, -math.inf
        return words

    def finish(self) -> list[Word]:
        """Ends the recording, and returns its remaining words. The next push starts a new one, at time 0."""
        frames = self._frames(self._network.finish())
        words = self._timed(frames, self._search.push(frames.log_probs) + self._search.finish())
        self._restart()
        return words

    def _frames(self, logits: Array) -> Frames:
        end = self._done + len(self._held)
        return Frames.of(logits, self._start / self._rate, end / self._rate, self._stride / self._rate)

    def _phrase_end(self, log_probs: Array) -> int | None:
        """How many of these frames belong to the phrase, if it ends among them."""
        for count, best in enumerate(log_probs.argmax(1).tolist(), 1):
            self._blanks = self._blanks + 1 if best == self._blank else 0
            if self._blanks >= self._pause:
                return count
        return None

    def _timed(self, frames: Frames, words: list[Word]) -> list[Word]:
        """The next word is not known yet, so each is widened by itself."""
        timed = []
        for word in frames.timed(words):
            timed += widened([word], self._last_end, frames.end)
            self._last_end = timed[-1].end
        return timed
