"""One way to stream features, from Kaldi's tables or HTK's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from . import htk
from .kaldi import Commands, open_table, parse_specifier, read_kaldi
from .kaldi_objects import Kind
from .streams import PathLike


def read_features(
    specifier: str, *, base: PathLike | None = None, commands: Commands = "specifier", kind: Kind = "auto"
) -> Iterator[tuple[str, Any]]:
    """Yields each utterance's key and its matrix `[frames, width]`.

    Args:
        specifier: a Kaldi rspecifier, or `htk:SCRIPT`.
        base, commands, kind: as in `read_kaldi`.
    """
    form, name = parse_specifier(specifier, ("ark", "scp", "htk"))
    if form != "htk":
        yield from read_kaldi(specifier, base=base, commands=commands, kind=kind)
        return
    with open_table(specifier, form, name, base, commands) as source:
        entries = htk.read_script(source, base)
    for key, entry in entries.items():
        yield key, htk.read_htk(entry.path, entry.frames)
