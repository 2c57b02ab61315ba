"""Saying what a file holds."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from . import htk
from .kaldi import read_kaldi, read_kaldi_object, read_pairs
from .mlf import read_mlf
from .nerv import read_nerv
from .nnet1 import read_nnet1
from .posterior import Posterior
from .signatures import FOREIGN, identify, starts_with_token
from .source import FormatError
from .streams import PathLike, open_file

_SHOWN = 5  # entries of a table


def sniff(path: PathLike) -> str:
    """The file's format, as `signatures.identify` names it. Raises FormatError for a kind that no reader takes."""
    with open_file(path) as source:
        if starts_with_token(source):
            return "nnet1"  # its reader names Kaldi's other models
        kind = identify(source) or "htk"  # its files have no signature, so it is the last resort
    if kind in FOREIGN:
        raise FormatError(f"{path}: this is {kind}; it cannot be read here")
    return kind


def _shape(value: Any) -> str:
    if isinstance(value, Posterior):
        return f"posterior of {len(value)} frames"
    return f"{' x '.join(map(str, value.shape))} {value.dtype}"


def _table(title: str, entries: Iterable[tuple[str, str]]) -> list[str]:
    rest = iter(entries)
    shown = [f"  {key}: {text}" for key, text in itertools.islice(rest, _SHOWN)]
    more = sum(1 for _ in rest)
    return [f"{title}, {len(shown) + more} entries", *shown, *([f"  and {more} more"] if more else [])]


def _lines(path: PathLike) -> Iterator[str]:
    match form := sniff(path):
        case "nerv":
            chunks = read_nerv(path).values()
            yield f"NERV chunk file, {len(chunks)} chunks"
            yield from (f"  {chunk.id}: {chunk.type} {', '.join(map(_shape, chunk.matrices))}" for chunk in chunks)
        case "nnet1":
            components = read_nnet1(path)
            yield f"Kaldi nnet1 model, {sum(a.size for c in components for a in c.arrays.values()):,} parameters"
            yield from (f"  {component.type}: {component.dim_in} to {component.dim_out}" for component in components)
        case "mlf":
            yield from _table(
                "HTK master label file", ((key, f"{len(labels)} labels") for key, labels in read_mlf(path))
            )
        case "kaldi object":
            yield f"Kaldi object, {_shape(read_kaldi_object(path))}"
        case "kaldi archive":
            entries = read_kaldi(f"ark:{os.path.abspath(path)}", commands="none")
            yield from _table("Kaldi archive", ((key, _shape(value)) for key, value in entries))
        case "kaldi script" | "words":
            with open_file(path) as source:
                yield from _table("Kaldi script or list", ((key, text) for _, key, text in read_pairs(source)))
        case "htk script":
            with open_file(path) as source:
                yield from _table("HTK script", ((key, entry.path) for key, entry in htk.read_script(source).items()))
        case "htk":
            with open_file(path) as source:
                try:
                    header = htk.read_header(source)
                except FormatError as error:
                    raise FormatError(f"not a NERV or Kaldi file, and as an HTK file: {error}") from None
            order = "big" if header.order == ">" else "little"
            yield f"HTK {header.kind}, {_shape(htk.read_htk(path))}, {header.period / 1e4:g} ms a frame, {order}-endian"
        case _:
            yield f"{form} file"


def describe(path: PathLike) -> str:
    """A few lines of text on what the NERV, Kaldi or HTK file at `path` holds. Reads all of it, and runs nothing."""
    return "\n".join(_lines(path))
