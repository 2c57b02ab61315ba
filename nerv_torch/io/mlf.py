"""HTK's master label files, and their conversion to one class a frame."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .htk import logical_name
from .source import Array, FormatError, Source
from .streams import PathLike, line_error, open_file, text_lines

MAX_FRAMES = 1 << 24  # of one utterance: 46 hours at 10 ms

_TIME = re.compile(r"[0-9]{1,18}(?:\.0*)?")


class Label(NamedTuple):
    name: str
    start: int | None  # in units of 100 ns
    end: int | None
    line: int


def _parse_label(fields: list[str], line: int) -> Label:
    times: list[int | None] = []
    while len(times) < 2 and len(fields) > 1 and _TIME.fullmatch(fields[0]):
        times.append(int(fields.pop(0).partition(".")[0]))
    name = fields[0]
    quoted = len(name) > 2 and name[0] == name[-1] and name[0] in "\"'"
    start, end = [*times, None, None][:2]
    return Label(name[1:-1] if quoted else name, start, end, line)


def scan_mlf(source: Source) -> Iterator[tuple[str, list[Label]]]:
    """Each entry's name, without a leading `*/` or an extension, and the labels of its first alternative."""
    lines = text_lines(source)
    number, line = next(lines, (1, ""))
    if line != "#!MLF!#":
        raise line_error(source, number, "an MLF starts with #!MLF!#")
    for start, pattern in lines:
        if pattern == "#!MLF!#":  # files joined by `cat`
            continue
        if not re.fullmatch(r'"[^"]+"|[^"\s]+', pattern) or pattern == ".":
            raise line_error(
                source, start, f'expected a name such as "*/a.lab" alone on its line, not {pattern[:80]!r}'
            )
        labels, first = [], True
        for number, line in lines:
            if line == ".":
                break
            if re.fullmatch(r'".*\.(lab|rec)"', line):
                raise line_error(source, number, f"the entry from line {start} has no closing `.`")
            if first := first and line != "///":
                labels.append(_parse_label(line.split(), number))
        else:
            raise line_error(source, start, "this entry has no closing `.`; the file is cut short")
        yield logical_name(pattern.strip('"')).removeprefix("*/"), labels


def read_mlf(path: PathLike) -> Iterator[tuple[str, list[Label]]]:
    """Yields each entry's name and labels."""
    with open_file(path) as source:
        yield from scan_mlf(source)


def read_state_list(path: PathLike) -> dict[str, int]:
    """One name a line; its class is its position."""
    states: dict[str, int] = {}
    with open_file(path) as source:
        for number, name in text_lines(source):
            if name in states or len(name.split()) > 1:
                raise line_error(source, number, f"expected one new state name, not {name[:80]!r}")
            states[name] = len(states)
    return states


def frame_labels(labels: Sequence[Label], states: Mapping[str, int], period: int = 100_000, name: str = "MLF") -> Array:
    """One class a frame. The labels must cover the utterance from time 0, with no gap or overlap."""
    if period <= 0:
        raise ValueError(f"the frame period must be positive, not {period}")
    ids, edges = [], [0]
    for label in labels:
        where = f"{name}, line {label.line}"
        if label.start is None or label.end is None:
            raise FormatError(f"{where}: {label.name!r} has no start and end time; training needs an alignment")
        start, end = ((time + period // 2) // period for time in (label.start, label.end))
        if start != edges[-1] or end < start:
            raise FormatError(f"{where}: expected a label from frame {edges[-1]} on, not from {start} to {end}")
        if end > MAX_FRAMES:
            raise FormatError(f"{where}: frame {end} is over the limit of {MAX_FRAMES}")
        if end > start:  # a skipped model, such as `sp`, has no frames
            if label.name not in states:
                raise FormatError(f"{where}: {label.name!r} is not in the state list")
            ids.append(states[label.name])
            edges.append(end)
    return np.array(ids, np.int32).repeat(np.diff(edges))
