"""Kaldi's data folders."""

from __future__ import annotations

import os
from typing import NamedTuple

from .streams import PathLike, resolve


class DataFolder(NamedTuple):
    """The rspecifier of the features and, where the folder has them, its utt2spk file and CMVN rspecifier."""

    feats: str
    utt2spk: str | None = None
    cmvn: str | None = None


def find_tables(folder: PathLike, base: PathLike | None = None) -> DataFolder:
    """What `folder` holds. If it is relative, it starts at `base`, and so do the results."""
    paths = (os.path.join(folder, name) for name in ("feats.scp", "utt2spk", "cmvn.scp"))
    feats, utt2spk, cmvn = (path if os.path.exists(resolve(path, base)) else None for path in paths)
    if feats is None:
        raise FileNotFoundError(f"{folder} is not a Kaldi data folder: it has no feats.scp")
    return DataFolder(f"scp:{feats}", utt2spk, cmvn and f"scp:{cmvn}")
