"""The `forward` command: from a table or a data folder, through a model, to a Kaldi archive."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

from ..data import DataError, TableReader
from ..io import KaldiWriter, read_features
from ..io.kaldi import Commands
from .display import Display
from .inference import Predictor
from .kaldi_folder import PREPARED_FEATURES


def forward(
    predictor: Predictor,
    source: str,
    wspecifier: str,
    *,
    utt2spk: str | None = None,
    cmvn: str | None = None,
    others: Sequence[str] = (),
    commands: Commands = "specifier",
) -> tuple[int, int]:
    """Returns how many utterances and frames it wrote. `others` are the tables of the graph's further inputs."""
    writer, needs_speaker = KaldiWriter(wspecifier), predictor.model.transforms.needs_speaker
    if cmvn and not needs_speaker:
        raise ValueError("the model has no speaker CMVN to use --cmvn; to apply it first, read 'ark:apply-cmvn ... |'")
    if os.path.isdir(source):
        if not os.path.exists(os.path.join(source, "feats.scp")):
            raise FileNotFoundError(f"{source} is not a Kaldi data folder: it has no feats.scp")
        speakers, statistics = os.path.join(source, "utt2spk"), os.path.join(source, "cmvn.scp")
        utt2spk = utt2spk or (speakers if os.path.exists(speakers) else None)
        cmvn = cmvn or (f"scp:{statistics}" if os.path.exists(statistics) else None)
        source = f"scp:{os.path.join(source, 'feats.scp')}"
    elif ":" not in source:
        raise ValueError(f"{source} is neither a data folder nor an rspecifier such as scp:feats.scp or ark:feats.ark")
    if needs_speaker and not (utt2spk or cmvn):
        raise DataError(
            "the model removes each speaker's mean, so it needs a data folder with utt2spk, or --utt2spk or --cmvn. "
            f"A Kaldi model does so if the cmvn_opts beside it say so. {PREPARED_FEATURES}"
        )

    utterances: Iterator[Sequence[Any]]
    if needs_speaker or others:
        slots = {str(port): table for port, table in enumerate([source, *others], 1)}
        speaker_files: dict[str, Any] = {"utt2spk": utt2spk, "cmvn": cmvn} if needs_speaker else {}
        reader = TableReader(slots, commands=commands, **speaker_files)
        utterances, total = _joined(reader, needs_speaker), len(reader)
    else:
        utterances, total = read_features(source, commands=commands), None

    count = frames = 0
    with writer, Display().bar("forward", total) as advance:
        for key, output in predictor.map(utterances):
            writer.write(key, output)
            count, frames = count + 1, frames + len(output)
            advance(1)
        if not count:
            raise DataError(f"{source} holds no utterances")
    return count, frames


def _joined(reader: TableReader, needs_speaker: bool) -> Iterator[Sequence[Any]]:
    for index, key in enumerate(reader.keys):
        features, *others = reader[index].values()
        yield key, features, reader.cmvn(index, "1") if needs_speaker and len(features) else None, others
