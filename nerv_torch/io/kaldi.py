"""Kaldi's tables: archives, script files and the specifiers that name them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from .atomic import replace_together
from .kaldi_objects import Kind, Value, format_object, read_object
from .posterior import Posterior
from .signatures import identify
from .source import ALL_ROWS, MAX_WORD_BYTES, EntryError, Source, show
from .streams import (
    CommandError,
    FilePool,
    PathLike,
    create_file,
    is_command,
    line_error,
    open_input,
    open_output,
    resolve,
    split_fields,
    text_lines,
)

Commands = Literal["none", "specifier", "all"]
"""Which pipes may run: none, those in the specifier itself, or those in script files as well."""

# Kaldi's hints on order, buffering and form. They change no result here.
_HINTS = frozenset(["b", "t", "o", "no", "s", "ns", "cs", "ncs", "p", "np", "bg", "f", "nf"])
_LOCATION = re.compile(r"(.*?)(?::([0-9]{1,18}))?(?:\[([-0-9:, ]*)\])?")
_SPAN = re.compile(r"([0-9]{1,10}):([0-9]{1,10})|:")
_KEY = re.compile(r"[^\x00-\x20\x7f]+")
_KEYLESS = re.compile(rb"\0B|\s*\[[\s\d-]")
_AUDIO_COMMAND = re.compile(r"\b(sph2pipe|sox|flac|ffmpeg|wav-copy)\b[^|]*\|\s*$")
_FORMATS = {"ark": "kaldi archive", "scp": "kaldi script", "htk": "htk script", "mlf": "mlf"}
_ROW_SLACK = 3  # Kaldi lets a range end this far past the last row, since segment times are rounded


def _options(head: str) -> list[str]:
    """The words before a specifier's colon."""
    return head.replace(",", " ").split()


def parse_specifier(specifier: PathLike, forms: Iterable[str] = ("ark", "scp")) -> tuple[str, str]:
    """An rspecifier's form and its file name. A bare path is a script if it ends in `.scp`, or else an archive."""
    text = os.fspath(specifier)
    head, colon, name = text.partition(":")
    if not (colon and isinstance(specifier, str) and re.fullmatch(r"[a-z, ]+", head)):
        return "scp" if text.endswith(".scp") else "ark", text
    options = [option for option in _options(head) if option not in _HINTS]
    if len(options) != 1 or options[0] not in forms:
        raise ValueError(f"{text!r} is not a specifier: expected {' or '.join(f'{form}:FILE' for form in forms)}")
    return options[0], name.strip() or "-"


def may_run(commands: Commands) -> bool:
    """Whether a pipe in the specifier itself may run."""
    if commands not in ("none", "specifier", "all"):
        raise ValueError(f"commands must be 'none', 'specifier' or 'all', not {commands!r}")
    return commands != "none"


def open_table(
    specifier: PathLike, form: str, name: str, base: PathLike | None, commands: Commands
) -> contextlib.AbstractContextManager[Source]:
    """Opens the file of a specifier that `parse_specifier` has split. A path object is never a command."""
    return open_input(name, base, pipes=may_run(commands) and isinstance(specifier, str), expected=_FORMATS[form])


def _read_key(source: Source) -> str | None:
    source.subject = ""
    if not (word := source.word()):
        return None
    key = word.decode(errors="surrogateescape")
    if not _KEY.fullmatch(key):
        raise source.error(f"expected a key, not {show(word)}", source.offset - len(word))
    source.subject = f"key {key!r}"
    if source.peek() not in b"\r\n":
        source.read(1)
    return key


def scan_archive(
    source: Source, kind: Kind = "auto", dtype: npt.DTypeLike = np.float32, rows: slice = ALL_ROWS
) -> Iterator[tuple[str, int, Value]]:
    """Each key, its object's offset, and those `rows` of the object."""
    source.skip_mark()
    while (key := _read_key(source)) is not None:
        offset = source.offset
        value = read_object(source, kind, dtype, rows)
        if isinstance(value, Posterior):  # settles the later objects that could be either
            kind = "posterior"
        yield key, offset, value


class Location(NamedTuple):
    """Where a script line points."""

    path: str
    offset: int | None = None
    rows: slice = ALL_ROWS
    columns: slice = slice(None)


def _parse_location(text: str) -> Location:
    match = _LOCATION.fullmatch(text)
    if match is None or len(text) > 16 * MAX_WORD_BYTES:
        raise ValueError("expected a key and a path")
    path, offset, ranges = match.groups()
    if path in ("", "-"):
        raise ValueError("expected the path of a file")
    spans: list[slice] = []
    for part in ranges.replace(" ", "").split(",") if ranges is not None else ():
        span = _SPAN.fullmatch(part or (":" if "," in ranges else ""))
        if span is None or len(spans) == 2 or (span[1] and int(span[1]) > int(span[2])):
            raise ValueError(f"[{ranges}] is not a range, such as [0:9] or [0:9,2:4]")
        spans.append(slice(int(span[1]), int(span[2]) + 1) if span[1] else ALL_ROWS)
    return Location(path, None if offset is None else int(offset), *spans)


def read_pairs(source: Source) -> Iterator[tuple[int, str, str]]:
    """The number, the key and the rest of each line, as in a script file or `utt2spk`."""
    for number, line in text_lines(source):
        fields = split_fields(line, 1)
        if len(fields) < 2:
            raise line_error(source, number, f"expected a key and a value, not {line[:80]!r}")
        yield number, fields[0], fields[1]


def scan_script(source: Source, commands: Commands, base: PathLike | None = None) -> Iterator[tuple[str, Location]]:
    """Each key, and where its object is. Relative paths start at `base`."""
    for number, key, text in read_pairs(source):
        try:
            location = _parse_location(text)
        except ValueError as error:
            raise line_error(source, number, str(error)) from None
        if is_command(location.path):
            if commands != "all":
                audio = "; it seems to give audio, not features" if _AUDIO_COMMAND.search(location.path) else ""
                raise CommandError(
                    f"{source.name}, line {number}: the command `{location.path}` was not run; "
                    f"commands inside a script file run only when you allow them{audio}"
                )
        elif source.start and identify(source) != "kaldi script" and not os.path.exists(resolve(location.path, base)):
            raise line_error(source, number, f"there is no file {location.path[:80]!r}")
        source.start = b""
        yield key, location


class Fetcher:
    """Reads the objects that locations point to, in any order."""

    def __init__(self, base: PathLike | None, kind: Kind = "auto", dtype: npt.DTypeLike = np.float32) -> None:
        self._base, self.kind, self._dtype = base, kind, dtype
        self._files = FilePool()

    def __call__(self, key: str, location: Location) -> Value:
        def parse(source: Source) -> Value:
            source.subject, start = f"key {key!r}", source.offset
            value = read_object(source, self.kind, self._dtype, location.rows)
            rows, columns = location.rows, location.columns
            if rows.stop is not None and len(value) < max(1, rows.stop - rows.start - _ROW_SLACK):
                outside = f"rows {rows.start}:{rows.stop - 1}"
            elif columns.stop is None:
                return value
            elif isinstance(value, Posterior) or value.ndim < 2 or columns.stop > value.shape[1]:
                outside = f"columns {columns.start}:{columns.stop - 1}"
            else:
                return value[:, columns].copy()
            raise EntryError(source.error(f"the {outside} are outside the object", start))

        try:
            if location.offset is not None:
                return self._files.read(resolve(location.path, self._base), location.offset, parse)
            # If it is a command, scan_script has allowed it.
            with open_input(location.path, self._base, pipes=True, expected="kaldi object") as source:
                source.skip_mark()
                value = parse(source)
                if isinstance(value, np.ndarray) and value.dtype.kind == "i" and source.skip_space():
                    raise source.error("expected the file to end after one object")  # or a key would pass for a label
                return value
        except FileNotFoundError as error:
            start = (
                "" if os.path.isabs(location.path) else f" Relative paths start at {Path(self._base or '').absolute()}."
            )
            error.add_note(f"The script names it for the key {key!r}.{start}")
            raise


def read_kaldi(
    rspecifier: PathLike,
    *,
    base: PathLike | None = None,
    commands: Commands = "specifier",
    kind: Kind = "auto",
    dtype: npt.DTypeLike = np.float32,
) -> Iterator[tuple[str, Any]]:
    """Yields each key of a Kaldi table with its value: a matrix `[frames, width]`, a vector, or a `Posterior`.

    Args:
        rspecifier: `ark:FILE`, `scp:FILE`, `ark:COMMAND |`, or a bare path.
        base: the folder where relative paths start and commands run.
        commands: which pipes may run: "none", those in the "specifier" itself, or "all", so those in a script too.
        kind: "array" or "posterior" settles an entry that could be either. "auto" goes by the entries around it.
        dtype: that of floats read from text. Binary keeps its own type.
    """
    form, name = parse_specifier(rspecifier)
    with open_table(rspecifier, form, name, base, commands) as source:
        if form == "ark":
            for key, _, value in scan_archive(source, kind, dtype):
                yield key, value
        else:
            fetch = Fetcher(base, kind, dtype)
            for key, location in scan_script(source, commands, base):
                if isinstance(value := fetch(key, location), Posterior):  # as in `scan_archive`
                    fetch.kind = "posterior"
                yield key, value


def is_keyless(source: Source) -> bool:
    """Whether a file starts with an object, where an archive starts with a key."""
    return bool(_KEYLESS.match(source.start))


def read_keyless(source: Source, dtype: npt.DTypeLike) -> Value:
    """The object of a file that holds no other, or the one that `FILE:OFFSET` names."""
    whole_file = source.offset == 0
    source.skip_mark()
    value = read_object(source, "array" if source.skip_space() == b"[" else "auto", dtype)
    if whole_file and source.skip_space():
        raise source.error("expected the file to end after one object")
    return value


def read_kaldi_object(path: PathLike, dtype: npt.DTypeLike = np.float64) -> Any:
    """The matrix, vector or `Posterior` of a file that holds one with no key, such as global CMVN statistics.

    Args:
        path: the file, or `ARCHIVE:OFFSET`.
        dtype: that of floats read from text. Binary keeps its own type.
    """
    with open_input(os.fspath(path), pipes=False, expected="kaldi object") as source:
        return read_keyless(source, dtype)


def write_kaldi_object(path: PathLike, value: npt.ArrayLike | Posterior, *, binary: bool = True) -> None:
    """Writes `value`, a matrix, vector or `Posterior`, to `path` with no key: in Kaldi's `binary` form, or as text."""
    with create_file(path) as file:
        file.write(format_object(value, binary))


class KaldiWriter:
    """Writes a Kaldi table, one entry at a time, in a `with` block.

    Args:
        wspecifier: `ark:FILE`, `ark,t:FILE` or `ark,scp:FILE,FILE`. A FILE may be `-` or `| command`. Plain files
            appear, both or neither, only when the block ends well.
    """

    def __init__(self, wspecifier: str) -> None:
        head, colon, names = wspecifier.partition(":")
        options = _options(head)
        forms = [option for option in options if option not in _HINTS]
        self._names = [name.strip() or "-" for name in names.split(",", max(len(forms) - 1, 0))]
        if forms not in (["ark"], ["ark", "scp"]) or len(self._names) != len(forms) or not colon:
            raise ValueError(f"{wspecifier!r} is not a wspecifier: expected ark:FILE, ark,t:FILE or ark,scp:ARK,SCP")
        if any(map(is_command, self._names)):
            raise ValueError(f"{wspecifier!r}: a command to write to has its `|` in front, as in 'ark:| gzip > a.gz'")
        one_file = len({os.path.realpath(name) for name in self._names}) == 1
        if len(forms) == 2 and (re.fullmatch(r"-|\|.*|.*\.gz", self._names[0]) or one_file):
            raise ValueError(f"{wspecifier!r}: a script can point only into a plain archive, in a file of its own")
        last = {option: position for position, option in enumerate(options)}  # of two opposite options, the later holds
        self._binary, self._flush = last.get("b", -1) >= last.get("t", -1), last.get("f", -1) > last.get("nf", -1)
        self._offset = 0
        self._files: list[IO[bytes]] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            # The archive is entered last, so that it is in place before the script that points into it.
            self._files = [stack.enter_context(open_output(name)) for name in reversed(self._names)][::-1]
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        with replace_together():
            self._stack.__exit__(*error)

    def write(self, key: str, value: npt.ArrayLike | Posterior) -> None:
        """Adds a matrix `[frames, width]`, vector or `Posterior` as the `value` of `key`, which has no white space."""
        if not self._files:
            raise RuntimeError("a KaldiWriter writes inside a `with` block")
        if not _KEY.fullmatch(key):
            raise ValueError(f"{key!r} is not a key: it is empty or has white space")
        head, body = f"{key} ".encode(errors="surrogateescape"), format_object(value, self._binary)
        archive, *scripts = self._files
        archive.writelines([head, body])
        for script in scripts:
            script.write(head + os.fsencode(f"{self._names[0]}:{self._offset + len(head)}\n"))
        self._offset += len(head) + len(body)
        if self._flush:
            archive.flush()


def write_kaldi(wspecifier: str, items: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
    """Writes a whole table. `wspecifier` is as in `KaldiWriter`, and `items` has the keys and their values."""
    with KaldiWriter(wspecifier) as writer:
        for key, value in items.items() if isinstance(items, Mapping) else items:
            writer.write(key, value)
