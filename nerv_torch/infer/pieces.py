"""Cutting a recording at its pauses, into pieces like the utterances that a model was trained on.

A model normalises each utterance, so it takes a piece of noise alone for speech, and is misled by digital silence
among noise. Both belong to no piece.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..io.source import Array

# Times count hops of 10 ms, and levels are in dB of full scale.
_AHEAD = 6000  # how much audio is held, beyond two pieces
_PAUSE = 31  # a cut is where this many hops are quietest
_SILENCE, _MARGIN = 101, 30  # background of this length is left out, but for a margin at each end
_STEADY, _BELOW_LOUDEST = 8.0, 15.0  # background varies by less than the first, and lies the second below speech
_QUIET = -50.0  # what is steady below this level is background, even if nothing is louder
_ZEROS, _MUTE = -100.0, -88.0  # the level that zeros get, and the highest of digital silence with dither
_MUTE_HOPS, _NOISE_HOPS = 10, 19  # the shortest digital silence, and the shortest noise


class Piece(NamedTuple):
    """Some samples of a recording, and the number of the first."""

    start: int
    samples: Array


def pieces(blocks: Iterable[Array], sample_rate: int, seconds: float) -> Iterator[Piece]:
    """Pieces of at most `seconds`. A recording that is up to half as long again is cut only at inserted silence.

    `blocks` are the recording's samples, in any sizes. Only a minute or two of them are held at a time.
    """
    hop, longest = sample_rate // 100, round(100 * seconds)
    size, loudest = (_AHEAD + 2 * longest) * hop, _QUIET + _BELOW_LOUDEST
    held, start = np.empty(0, np.float32), 0

    def cut(samples: Array, is_short: bool = False) -> list[tuple[int, int]]:
        nonlocal loudest
        rows = np.pad(samples, (0, -len(samples) % hop), "symmetric").reshape(-1, hop)
        levels = 10 * np.log10(rows.var(1) + 10 ** (_ZEROS / 10))
        loudest = max(loudest, float(_around(levels, 5).mean(1).max()))
        left_out = _inserted_silence(levels, loudest)
        spans = _runs(~left_out) if is_short else _spans(levels, left_out, longest, loudest)
        return [(first * hop, end * hop) for first, end in spans if not _is_background(levels[first:end], loudest)]

    for block in blocks:
        held = np.concatenate([held, block]) if len(held) else block
        while len(held) > size:
            # The last pieces are cut again once more audio has come.
            spans, limit = cut(held[:size]), size - longest * hop
            yield from (Piece(start + first, held[first:end].copy()) for first, end in spans if end <= limit)
            done = min([limit, *(first for first, end in spans if end > limit)])
            held, start = held[done:], start + done
    spans = cut(held, not start and len(held) <= 1.5 * longest * hop) if len(held) else []
    yield from (Piece(start + first, held[first:end].copy()) for first, end in spans)


def _around(values: Array, count: int) -> Array:
    """The `count` values centred on each, as a row."""
    return sliding_window_view(np.pad(values, count // 2, "edge"), count)


def _runs(flags: Array) -> list[list[int]]:
    """The start and end of each run of True."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def _is_background(levels: Array, loudest: float) -> Array:
    """For each row of levels."""
    high = levels.max(-1)
    return (high - levels.min(-1) < _STEADY) & (high < loudest - _BELOW_LOUDEST)


def _inserted_silence(levels: Array, loudest: float) -> Array:
    """The hops of digital silence in audio that has background noise too, as where recordings were joined or padded.

    In audio with no noise, such as synthetic speech, digital silence is the background.
    """
    found, windows = np.zeros(len(levels), bool), _around(_around(levels, 3).mean(1), _NOISE_HOPS)
    if (_is_background(windows, loudest) & (windows.min(1) > _MUTE + 3)).any():
        for first, end in _runs(levels < _MUTE):
            found[max(first - 1, 0) : end + 1] |= end - first >= _MUTE_HOPS  # with the hops that it fills in part
    return found


def _spans(levels: Array, left_out: Array, longest: int, loudest: float) -> list[list[int]]:
    """The first hop of each piece, and the one after its last."""
    centres = _is_background(_around(_around(levels, 5).mean(1), _SILENCE), loudest)
    left_out = left_out | _around(centres, _SILENCE - 2 * _MARGIN).any(1)
    loudness = _around(levels, _PAUSE) @ np.hanning(_PAUSE)  # weighted, so that it is lowest in a pause's middle

    def split(first: int, end: int) -> list[list[int]]:
        if end - first <= longest:
            return [[first, end]]
        least = longest // 4
        middle = first + least + int(loudness[first + least : end - least].argmin())
        return split(first, middle) + split(middle, end)

    return [span for run in _runs(~left_out) for span in split(*run)]
