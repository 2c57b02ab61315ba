"""HTK's master label files, and their conversion to one class a frame."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .htk import logical_name
from .source import Array, EntryError, Source
from .streams import PathLike, line_error, open_file, split_fields, text_lines

MAX_FRAMES = 1 << 24  # of one utterance: 46 hours at 10 ms

_TIME = re.compile(r"[-+]?[0-9]{1,18}(?:\.[0-9]*)?(?:[eE][-+]?[0-9]{1,2})?")
# Each quote has its own branch, since Python 3.11.2 mismatches a lookahead inside a possessive repeat.
_STRING = re.compile(rb"""'((?:\\.|[^'\\])*+)'|"((?:\\.|[^"\\])*+)"|(?:\\.|\S)++""")
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)")
_PATTERN = re.compile(r"""[^"]*"([^"]+)"(.*)|([^"\s#]\S*)""")
_WILDCARD = re.compile(r"[*?]")


class Label(NamedTuple):
    name: str
    start: int | None  # in units of 100 ns
    end: int | None
    line: int


def _strings(line: str) -> list[str]:
    """A line's fields by HTK's rules: either quote encloses one, and a backslash escapes a character or octal byte."""
    if "\\" not in line and '"' not in line and "'" not in line:
        return split_fields(line)
    fields = (match[match.lastindex or 0] for match in _STRING.finditer(line.encode(errors="surrogateescape")))
    return [_ESCAPE.sub(_unescape, field).decode(errors="surrogateescape") for field in fields]


def _unescape(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 8)]) if len(match[1]) == 3 else match[1]


def _parse_label(line: str, number: int) -> Label:
    fields, times = _strings(line), []
    for field in [] if line[0] in "\"'" else fields[:-1][:2]:
        if not _TIME.fullmatch(field):
            break
        times.append(int(field) if field.isdigit() else round(float(field)))
    start, end = [*times, None, None][:2]
    return Label(fields[len(times)], start, end, number)


def scan_mlf(source: Source) -> Iterator[tuple[str, list[Label]]]:
    """Each entry's name, without a leading `*/` or an extension, and the labels of its first alternative."""
    lines = text_lines(source)
    number, line = next(lines, (1, ""))
    if line != "#!MLF!#":
        raise line_error(source, number, "an MLF starts with #!MLF!#")
    for start, heading in lines:
        if heading == "." or not (pattern := _PATTERN.fullmatch(heading)):
            continue  # as HTK does between entries: a comment, or the header of a file joined by `cat`
        if re.search("[-=]>", pattern[2] or ""):
            raise line_error(source, start, "`->` and `=>` are not supported; HLEd -i copies label files into an MLF")
        labels, first = [], True
        for number, line in lines:
            if line == ".":
                break
            if line[0] == '"' and re.fullmatch(r'".*\.(lab|rec)"', line):
                raise line_error(source, number, f"the entry from line {start} has no closing `.`")
            if first := first and line != "///":
                labels.append(_parse_label(line, number))
        else:
            raise line_error(source, start, "this entry has no closing `.`; the file is cut short")
        yield logical_name(pattern[1] or pattern[3]).removeprefix("*/"), labels


class Patterns:
    """Finds the entry of an MLF that an utterance's name selects. `*` stands for any text, and `?` for a character."""

    def __init__(self, names: Iterable[str]) -> None:
        self._positions = {name: position for position, name in enumerate(names)}
        self._by_ending: dict[str, list[str]] = {}  # by the text after the last wildcard, so that few are tried
        for name in filter(_WILDCARD.search, self._positions):
            self._by_ending.setdefault(_WILDCARD.split(name)[-1], []).append(name)

    def find(self, aliases: Sequence[str]) -> str | None:
        """`aliases` are the name with all its folders, then with fewer. As in HTK, the earliest entry wins."""
        found = [alias for alias in aliases if alias in self._positions][:1]
        for start in range(len(aliases[0]) + 1) if self._by_ending else ():
            for name in self._by_ending.get(aliases[0][start:], ()):
                if any(fnmatch.fnmatchcase(alias, name.replace("[", "[[]")) for alias in aliases):
                    found.append(name)
        return min(found, key=self._positions.__getitem__, default=None)


def read_mlf(path: PathLike) -> Iterator[tuple[str, list[Label]]]:
    """Yields each entry of the HTK master label file at `path`: its name, and a list of its labels.

    A label has a `name`, its `line`, and a `start` and an `end`, which are in units of 100 ns or None.
    """
    with open_file(path, "mlf") as source:
        yield from scan_mlf(source)


def read_state_list(path: PathLike) -> dict[str, int]:
    """The class of each state name in the file at `path`. It has one name a line, and the first is class 0."""
    states: dict[str, int] = {}
    with open_file(path) as source:
        for number, line in text_lines(source):
            name, *rest = _strings(line)
            if name in states or rest:
                raise line_error(source, number, f"expected one new state name, not {line[:80]!r}")
            states[name] = len(states)
    return states


def frame_labels(labels: Sequence[Label], states: Mapping[str, int], period: int = 100_000, name: str = "MLF") -> Array:
    """The class of each frame, as int32 `[frames]`.

    Args:
        labels: one entry's, from `read_mlf`. They must cover the utterance from time 0, with no gap or overlap.
        states: from `read_state_list`.
        period: the time between frames, in units of 100 ns.
        name: what an error calls the file.
    """
    if period <= 0:
        raise ValueError(f"the frame period must be positive, not {period}")
    ids, edges = [], [0]
    for label in labels:
        where = f"{name}, line {label.line}"
        if label.start is None or label.end is None:
            raise EntryError(f"{where}: {label.name!r} has no start and end time; training needs an alignment")
        start, end = ((time + period // 2) // period for time in (label.start, label.end))
        if start != edges[-1] or end < start:
            raise EntryError(f"{where}: expected a label from frame {edges[-1]} on, not from {start} to {end}")
        if end > MAX_FRAMES:
            raise EntryError(f"{where}: frame {end} is over the limit of {MAX_FRAMES}")
        if end > start:  # a skipped model, such as `sp`, has no frames
            if label.name not in states:
                raise EntryError(f"{where}: {label.name!r} is not in the state list")
            ids.append(states[label.name])
            edges.append(end)
    if not ids and labels and labels[-1].end:
        raise EntryError(f"{where}: the labels end before the first frame; times are in units of 100 ns")
    return np.array(ids, np.int32).repeat(np.diff(edges))
