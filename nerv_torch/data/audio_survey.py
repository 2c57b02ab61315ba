"""The pass before training over a corpus of recordings. Their samples stay in the processes that decode them."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ..io.audio_workers import Decoded
from ..io.source import Array
from .audio_reader import AUDIO, TOKENS, AudioReader, recordings_of
from .feed import ahead_of
from .reader import Reader, Slots, UtteranceError
from .survey import Survey, usable_part

_JOB = 32  # utterances


def _decoded(readers: list[AudioReader], owners: Array, indices: Array) -> Iterator[Decoded]:
    """Each utterance's result in turn, with the workers a few jobs ahead."""
    count = max(1, *(reader.workers for reader in readers))
    edges = np.union1d(np.arange(0, len(owners), _JOB), np.flatnonzero(np.diff(owners, append=-1)) + 1).tolist()
    jobs = (readers[owners[a]].submit(indices[a:b, None].tolist()) for a, b in itertools.pairwise(edges))
    for wait in ahead_of(jobs, 4 * count):
        yield from wait()


def survey_audio(
    reader: Reader,
    *,
    skip: bool = False,
    progress: Callable[[int], object] | None = None,
    fits: Callable[[Slots], str | None] | None = None,
) -> Survey:
    """`survey` for a `reader` that is an `AudioReader`, or a subset or mixture of them.

    It names each unreadable file, missing transcript, and unknown word or character. The result also has the `digests`
    of both slots. `skip`, `progress` and `fits` are as in `survey`, but `fits` gets audio with rows and no columns.
    """
    readers, owners, indices = recordings_of(reader)
    hop, problems, notes, lengths = readers[0].hop, [], list(reader.notes), {}
    digests = {AUDIO: hashlib.sha1(), TOKENS: hashlib.sha1()}
    for number, decoded in enumerate(_decoded(readers, owners, indices)):
        origin, index = readers[owners[number]], int(indices[number])
        frames, tokens = -(-decoded.samples // hop), origin.transcript(index)
        if fault := origin.fault(index, decoded) or (fits and fits({AUDIO: np.empty((frames, 0)), TOKENS: tokens})):
            problems.append(UtteranceError(reader.keys[number], fault))
        elif not frames:
            notes.append(f"utterance {reader.keys[number]} has no frames")
        else:
            lengths[number] = frames, len(tokens)
            digests[AUDIO].update(decoded.checksum.to_bytes(4))
            digests[TOKENS].update(len(tokens).to_bytes(4) + tokens.tobytes())
        if progress:
            progress(1)
    usable = usable_part(reader, lengths, problems, skip)
    found = {slot: digest.hexdigest() for slot, digest in digests.items()}
    return Survey(usable, int(usable.lengths.sum()), {AUDIO: hop, TOKENS: 0}, {}, problems, notes, found)
