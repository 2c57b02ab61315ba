"""What every search takes and gives."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..io.source import Array


class Word(NamedTuple):
    """The `text` of a word or token, from `start` up to `end`. A search counts in frames, and a recogniser in seconds.

    `confidence` is the geometric mean, over its tokens, of each one's highest probability in any of its frames.
    """

    text: str
    start: float
    end: float
    confidence: float


def as_log_probs(log_probs: Any) -> Array:
    """A tensor or array of `[frames, tokens]` as contiguous, writable float32 on the host."""
    values = log_probs.detach().float().numpy(force=True) if isinstance(log_probs, Tensor) else log_probs
    values = np.require(values, np.float32, ["C", "W"])
    if values.ndim != 2 or not values.shape[1]:
        raise ValueError(f"expected one utterance's log-probabilities, [frames, tokens], not the shape {values.shape}")
    return values
