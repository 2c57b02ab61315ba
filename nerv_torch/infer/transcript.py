"""What a recogniser gives, and how a search's frames become its seconds."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..decode import Word
from ..io.source import Array

# In seconds. On AN4, the spikes start 0.07 after Kaldi's words do, and end 0.09 before them, in the median.
_LEAD, _TAIL = 0.05, 0.1


@dataclass
class Transcript:
    """The `words` of the utterance `key`, which lies from `start` to `end` of its `recording`.

    Times are seconds from the start of the recording. An alignment also gives `tokens`. `str` gives the text.
    """

    key: str
    recording: str
    start: float
    end: float
    words: list[Word] = field(default_factory=list)
    tokens: list[Word] = field(default_factory=list)  # from an alignment; without the separators

    @property
    def text(self) -> str:
        """The words, with spaces between them."""
        return " ".join(word.text for word in self.words)

    def __str__(self) -> str:
        return self.text


class Frames(NamedTuple):
    """The `[frames, tokens]` log-probabilities of the audio from `start` to `end`, one row every `step` seconds."""

    log_probs: Array
    start: float
    end: float
    step: float

    @classmethod
    def of(cls, logits: Array, start: float, end: float, step: float) -> Frames:
        return cls(torch.from_numpy(logits).log_softmax(1).float().numpy(), start, end, step)

    def seconds(self, frame: float) -> float:
        """When that frame starts, to the millisecond."""
        return round(float(min(self.start + frame * self.step, self.end)), 3)

    def timed(self, words: Iterable[Word]) -> list[Word]:
        """The same words with seconds in place of frames."""
        return [word._replace(start=self.seconds(word.start), end=self.seconds(word.end)) for word in words]


def widened(words: Sequence[Word], start: float, end: float) -> list[Word]:
    """CTC marks a token with a spike, so a word starts before its first and ends after its last.

    The words stay between `start` and `end`, and neighbours share a gap that is too short for both.
    """
    edges = [max(words[0].start - _LEAD, start)] if words else []
    for word, after in itertools.pairwise(words):
        share = min((after.start - word.end) / (_LEAD + _TAIL), 1)
        edges += [round(word.end + share * _TAIL, 6), round(after.start - share * _LEAD, 6)]
    edges += [min(word.end + _TAIL, end) for word in words[-1:]]
    times = zip(words, edges[::2], edges[1::2], strict=True)
    return [word._replace(start=round(first, 3), end=round(last, 3)) for word, first, last in times]
