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

from .kaldi_objects import Kind, Value, format_object, read_object
from .posterior import Posterior
from .source import ALL_ROWS, MAX_WORD_BYTES, Source, show
from .streams import (
    CommandError,
    FilePool,
    PathLike,
    create_file,
    is_command,
    line_error,
    open_file,
    open_input,
    open_output,
    resolve,
    text_lines,
)

Commands = Literal["none", "specifier", "all"]
"""Which pipes may run: none, those in the specifier itself, or those in script files as well."""

# Kaldi's hints on order, buffering and form. They change no result here.
_HINTS = frozenset(["b", "t", "o", "no", "s", "ns", "cs", "ncs", "p", "np", "bg", "f", "nf"])
_LOCATION = re.compile(r"(.*?)(?::([0-9]{1,18}))?(?:\[([-0-9:, ]*)\])?")
_SPAN = re.compile(r"([0-9]{1,10}):([0-9]{1,10})|:")
_KEY = re.compile(r"[^\x00-\x20\x7f]+")
_SCRIPT_LINE = re.compile(rb"\s*\S+[ \t]+[^\s\0]+:[0-9]+[\s\[]")
_BINARY_ENTRY = re.compile(rb"\S+ \0B")
_ROW_SLACK = 3  # Kaldi lets a range end this far past the last row, since segment times are rounded


def parse_specifier(specifier: PathLike, forms: Iterable[str] = ("ark", "scp")) -> tuple[str, str]:
    """An rspecifier's form and its file name. A bare path is a script if it ends in `.scp`, or else an archive."""
    text = os.fspath(specifier)
    head, colon, name = text.partition(":")
    if not (colon and isinstance(specifier, str) and re.fullmatch(r"[a-z, ]+", head)):
        return "scp" if text.endswith(".scp") else "ark", text
    options = [option for option in head.replace(" ", "").split(",") if option not in _HINTS]
    if len(options) != 1 or options[0] not in forms or not name.strip():
        raise ValueError(f"{text!r} is not a specifier: expected {' or '.join(f'{form}:FILE' for form in forms)}")
    return options[0], name.strip()


def may_run(commands: Commands) -> bool:
    """Whether a pipe in the specifier itself may run."""
    if commands not in ("none", "specifier", "all"):
        raise ValueError(f"commands must be 'none', 'specifier' or 'all', not {commands!r}")
    return commands != "none"


def _read_key(source: Source) -> str | None:
    source.subject = ""
    if not (word := source.word()):
        return None
    key = word.decode(errors="surrogateescape")
    if not _KEY.fullmatch(key):
        hint = "; a file of one object with no key is not an archive" if word.startswith(b"\0B") else ""
        raise source.error(f"expected a key, not {show(word)}{hint}", source.offset - len(word))
    source.subject = f"key {key!r}"
    if source.peek() not in b"\r\n":
        source.read(1)
    return key


def scan_archive(
    source: Source, kind: Kind = "auto", dtype: npt.DTypeLike = np.float32, rows: slice = ALL_ROWS
) -> Iterator[tuple[str, int, Value]]:
    """Each key, its object's offset, and those `rows` of the object."""
    source.skip_mark()
    if _SCRIPT_LINE.match(source.head()):
        raise source.error("this is a script, not an archive; read it as scp:FILE")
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
        span = _SPAN.fullmatch(part)
        if span is None or len(spans) == 2 or (span[1] and int(span[1]) > int(span[2])):
            raise ValueError(f"[{ranges}] is not a range, such as [0:9] or [0:9,2:4]")
        spans.append(slice(int(span[1]), int(span[2]) + 1) if span[1] else ALL_ROWS)
    return Location(path, None if offset is None else int(offset), *spans)


def read_pairs(source: Source) -> Iterator[tuple[int, str, str]]:
    """The number, the key and the rest of each line, as in a script file or `utt2spk`."""
    for number, line in text_lines(source):
        fields = line.split(maxsplit=1)
        if len(fields) < 2:
            raise line_error(source, number, f"expected a key and a value, not {line[:80]!r}")
        yield number, fields[0], fields[1]


def scan_script(source: Source, commands: Commands) -> Iterator[tuple[str, Location]]:
    if _BINARY_ENTRY.match(source.head()):
        raise source.error("this is an archive, not a script; read it as ark:FILE")
    for number, key, text in read_pairs(source):
        try:
            location = _parse_location(text)
        except ValueError as error:
            raise line_error(source, number, str(error)) from None
        if is_command(location.path) and commands != "all":
            raise CommandError(
                f"{source.name}, line {number}: the command `{location.path}` was not run; "
                "commands inside a script file run only when you allow them"
            )
        yield key, location


class Fetcher:
    """Reads the objects that locations point to, in any order."""

    def __init__(self, base: PathLike | None, kind: Kind = "auto", dtype: npt.DTypeLike = np.float32) -> None:
        self._base, self._kind, self._dtype = base, kind, dtype
        self._files = FilePool()

    def __call__(self, key: str, location: Location) -> Value:
        def parse(source: Source) -> Value:
            source.subject, start = f"key {key!r}", source.offset
            value = read_object(source, self._kind, self._dtype, location.rows)
            rows, columns = location.rows, location.columns
            if rows.stop is not None and len(value) < max(1, rows.stop - rows.start - _ROW_SLACK):
                raise source.error(f"the rows {rows.start}:{rows.stop - 1} are outside the object", start)
            if columns.stop is None:
                return value
            if isinstance(value, Posterior) or value.ndim < 2 or columns.stop > value.shape[1]:
                raise source.error(f"the columns {columns.start}:{columns.stop - 1} are outside the object", start)
            return value[:, columns].copy()

        try:
            if location.offset is not None:
                return self._files.read(resolve(location.path, self._base), location.offset, parse)
            with open_input(location.path, self._base, pipes=True) as source:  # scan_script has vetted it
                source.skip_mark()
                return parse(source)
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
    """Yields each key with its array, or its `Posterior`.

    Relative paths start, and commands run, at `base`. Text is read as `dtype`; binary keeps its own type.
    """
    form, name = parse_specifier(rspecifier)
    with open_input(name, base, pipes=may_run(commands) and isinstance(rspecifier, str)) as source:
        if form == "ark":
            for key, _, value in scan_archive(source, kind, dtype):
                yield key, value
        else:
            fetch = Fetcher(base, kind, dtype)
            for key, location in scan_script(source, commands):
                yield key, fetch(key, location)


def read_kaldi_object(path: PathLike, dtype: npt.DTypeLike = np.float64) -> Any:
    """A file that holds one object with no key, such as global CMVN statistics or class counts."""
    with open_file(path) as source:
        source.skip_mark()
        source.skip_space()
        value = read_object(source, "array" if source.peek() == b"[" else "auto", dtype)
        if source.skip_space():
            raise source.error("expected the file to end after one object")
        return value


def write_kaldi_object(path: PathLike, value: npt.ArrayLike | Posterior, *, binary: bool = True) -> None:
    with create_file(path) as file:
        file.write(format_object(value, binary))


class KaldiWriter:
    """Writes to `ark:FILE`, `ark,t:FILE` or `ark,scp:FILE,FILE`, in a `with` block.

    A FILE may be `-` or `| command`. Plain files appear only when the block ends well.
    """

    def __init__(self, wspecifier: str) -> None:
        head, _, names = wspecifier.partition(":")
        options = head.replace(" ", "").split(",")
        forms = [option for option in options if option not in _HINTS]
        self._names = [name.strip() for name in names.split(",", max(len(forms) - 1, 0))]
        if forms not in (["ark"], ["ark", "scp"]) or len(self._names) != len(forms) or not all(self._names):
            raise ValueError(f"{wspecifier!r} is not a wspecifier: expected ark:FILE, ark,t:FILE or ark,scp:ARK,SCP")
        if len(forms) == 2 and (re.fullmatch(r"-|\|.*|.*\.gz", self._names[0]) or len(set(self._names)) == 1):
            raise ValueError(f"{wspecifier!r}: a script can point only into a plain archive, in a file of its own")
        self._binary, self._flush = "t" not in options, "f" in options
        self._offset = 0
        self._files: list[IO[bytes]] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            # The archive is entered last, so that it is in place before the script that points into it.
            self._files = [stack.enter_context(open_output(name)) for name in reversed(self._names)][::-1]
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def write(self, key: str, value: npt.ArrayLike | Posterior) -> None:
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
    with KaldiWriter(wspecifier) as writer:
        for key, value in items.items() if isinstance(items, Mapping) else items:
            writer.write(key, value)
