"""Cutting a long recording at its pauses, into pieces like the utterances that a model was trained on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..io.source import Array

# Times count hops of 10 ms, and levels are in dB.
_AHEAD = 6000  # how much audio is held, beyond two pieces
_PAUSE = 31  # a cut is where this many hops are quietest
_SILENCE, _MARGIN = 101, 30  # silence of this length is left out, but for a margin at each end
_STEADY, _BELOW_LOUDEST = 8.0, 15.0  # silence varies by less than the first, and is at least the second below speech
_NO_SOUND = -100.0


class Piece(NamedTuple):
    """Some samples of a recording, and the number of the first."""

    start: int
    samples: Array


def pieces(blocks: Iterable[Array], sample_rate: int, seconds: float) -> Iterator[Piece]:
    """The recording whole, if it is at most half as long again as `seconds`; or else pieces of at most `seconds`.

    Long silences belong to no piece: a model that normalises each utterance would take their noise for speech.
    `blocks` are the recording's samples, in any sizes. Only a minute or two of them are held at a time.
    """
    hop, longest = sample_rate // 100, round(100 * seconds)
    size, loudest = (_AHEAD + 2 * longest) * hop, _NO_SOUND
    held, start = np.empty(0, np.float32), 0

    def cut(samples: Array) -> list[tuple[int, int]]:
        nonlocal loudest
        rows = np.pad(samples, (0, -len(samples) % hop), "edge").reshape(-1, hop)
        levels = 10 * np.log10(rows.var(1) + 10 ** (_NO_SOUND / 10))
        loudest = max(loudest, float(_around(levels, _PAUSE).mean(1).max()))
        return [(first * hop, end * hop) for first, end in _spans(levels, longest, loudest)]

    for block in blocks:
        held = np.concatenate([held, block]) if len(held) else block
        while len(held) > size:
            # The last pieces are cut again once more audio has come.
            spans, limit = cut(held[:size]), size - longest * hop
            yield from (Piece(start + first, held[first:end].copy()) for first, end in spans if end <= limit)
            done = min([limit, *(first for first, end in spans if end > limit)])
            held, start = held[done:], start + done
    if not start and len(held) <= 1.5 * longest * hop:
        yield Piece(0, held)
    else:
        yield from (Piece(start + first, held[first:end].copy()) for first, end in cut(held))


def _around(values: Array, count: int) -> Array:
    """The `count` values centred on each, as a row."""
    return sliding_window_view(np.pad(values, count // 2, "edge"), count)


def _spans(levels: Array, longest: int, loudest: float) -> list[tuple[int, int]]:
    """The first hop of each piece, and the one after its last."""
    windows = _around(_around(levels, 5).mean(1), _SILENCE)
    high, low = windows.max(1), windows.min(1)
    centres = ((high - low < _STEADY) & (high < loudest - _BELOW_LOUDEST)) | (high < _NO_SOUND + 1)
    silent = _around(centres, _SILENCE - 2 * _MARGIN).any(1)
    edges = np.flatnonzero(np.diff(silent, prepend=True, append=True)).tolist()
    loudness = _around(levels, _PAUSE) @ np.hanning(_PAUSE)  # weighted, so that it is lowest in a pause's middle

    def split(first: int, end: int) -> list[tuple[int, int]]:
        if end - first <= longest:
            return [(first, end)]
        least = longest // 4
        middle = first + least + int(loudness[first + least : end - least].argmin())
        return split(first, middle) + split(middle, end)

    return [span for first, end in zip(edges[::2], edges[1::2], strict=True) for span in split(first, end)]
