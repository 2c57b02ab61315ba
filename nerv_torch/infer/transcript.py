"""What a recogniser gives, and how a search's frames become its seconds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..decode import Word
from ..io.source import Array


@dataclass
class Transcript:
    """The words of one utterance. Times are seconds from the start of its `recording`. `str` gives the text."""

    key: str
    recording: str
    start: float
    end: float
    words: list[Word] = field(default_factory=list)
    tokens: list[Word] = field(default_factory=list)  # from an alignment; without the separators

    @property
    def text(self) -> str:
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
