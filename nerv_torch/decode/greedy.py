"""Greedy CTC search, and reading the tokens off any CTC path."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..io.source import Array
from .words import Word, as_log_probs


class TokenSpans(NamedTuple):
    """The tokens of a CTC path. Each has its frames, from `starts` up to `ends`, and its highest log-probability."""

    ids: Array
    starts: Array
    ends: Array
    peaks: Array

    def word(self, text: str, first: int, last: int) -> Word:
        """The word that the tokens `first` to `last` make, both included."""
        confidence = np.exp(self.peaks[first : last + 1].mean())
        return Word(text, int(self.starts[first]), int(self.ends[last]), min(float(confidence), 1.0))


def token_spans(path: Array, log_probs: Array, blank: int = 0) -> TokenSpans:
    """Merges the repeats of a path of classes, `[frames]`, and drops its blanks. `log_probs` is `[frames]` too."""
    starts = np.flatnonzero(np.diff(path, prepend=-1))
    ends = np.append(starts[1:], len(path))[: len(starts)]
    kept = path[starts] != blank
    return TokenSpans(path[starts[kept]], starts[kept], ends[kept], np.maximum.reduceat(log_probs, starts)[kept])


def greedy_search(log_probs: Any, blank: int = 0) -> TokenSpans:
    """The tokens of the path that takes the best class at each frame of `log_probs [frames, tokens]`.

    Repeats are merged, and the class `blank` is left out. Each token comes with its frames and its best score.
    """
    scores = as_log_probs(log_probs)
    path = scores.argmax(1)
    return token_spans(path, scores[np.arange(len(path)), path], blank)
