"""A made-up corpus in Kaldi's format, for the manual, the tests and the benchmarks."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..io import KaldiWriter
from ..io.streams import PathLike


def write_corpus(
    folder: PathLike, *, speakers: int = 20, utterances: int = 15, frames: int = 200, dim: int = 13, classes: int = 30
) -> None:
    """Writes `feats.ark`, `feats.scp`, `labels.ark` and `utt2spk`, with `utterances` of about `frames` a speaker.

    A class is a point that holds for a few frames. Each speaker adds an offset, and each frame enough noise that a
    network does well only if it uses the neighbouring frames.
    """
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    centres = random.standard_normal((classes, dim), np.float32)
    with (
        KaldiWriter(f"ark,scp:{folder / 'feats.ark'},{folder / 'feats.scp'}") as feats,
        KaldiWriter(f"ark:{folder / 'labels.ark'}") as labels,
        open(folder / "utt2spk", "w", encoding="utf-8") as utt2spk,
    ):
        for speaker in (f"speaker{number:04}" for number in range(speakers)):
            offset = random.standard_normal(dim, np.float32)
            for key in (f"{speaker}-{number:04}" for number in range(utterances)):
                length = random.integers(frames // 2, frames * 3 // 2, endpoint=True)
                ids = random.integers(classes, size=length, dtype=np.int32).repeat(random.integers(4, 13, length))[
                    :length
                ]
                feats.write(key, centres[ids] + offset + 1.5 * random.standard_normal((length, dim), np.float32))
                labels.write(key, ids)
                print(key, speaker, file=utt2spk)
