"""Manifests: a row for each utterance, as JSON lines or as a CSV or TSV file with a header."""

from __future__ import annotations

import csv
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .source import FormatError, Source
from .streams import line_error, open_file, text_lines

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")

# The names that each field goes by. The first that a row has counts.
_AUDIO = ("audio_filepath", "path", "file_name", "filename", "audio_path", "audio", "wav_filename", "wav", "file")
_TEXT = ("text", "sentence", "transcription", "transcript", "wrd")
_SPEAKER = ("speaker", "speaker_id", "client_id", "spk_id")
_KEY = ("key", "id", "utterance_id", "utt_id")

_TITLE_LINES = 10  # that may come before a table's header
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


class Row(NamedTuple):
    """What the manifest does not give is None. `start` and `end` are in seconds."""

    key: str | None
    audio: str
    text: str | None
    speaker: str | None
    start: float
    end: float | None


def _column(name: str) -> str:
    return name.strip().strip('"').lower().replace(" ", "_")


def _json_rows(source: Source) -> Iterator[tuple[int, Mapping[str, Any]]]:
    for number, line in text_lines(source, errors="strict"):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise line_error(source, number, f"expected one JSON object on each line ({error})") from None
        if not isinstance(row, dict):
            raise line_error(source, number, f"expected one JSON object on each line, not a {type(row).__name__}")
        yield number, {_column(name): value for name, value in row.items()}


def _table_lines(source: Source) -> Iterator[str]:
    """Unlike `text_lines`, this keeps the tabs around empty cells."""
    for number, line in enumerate(iter(source.line, b""), 1):
        try:
            yield line.decode("utf-8-sig")
        except UnicodeError:
            raise line_error(source, number, "expected UTF-8 text") from None


def _table_rows(source: Source) -> Iterator[tuple[int, Mapping[str, Any]]]:
    lines = _table_lines(source)
    headers = (
        (number, delimiter, [_column(name) for name in line.split(delimiter)])
        for number, line in enumerate(itertools.islice(lines, _TITLE_LINES), 1)
        for delimiter in sorted("\t,;|", key=line.count, reverse=True)[:1]
    )
    header = next((header for header in headers if set(header[2]) & set(_AUDIO)), None)
    if header is None:
        raise FormatError(f"{source.name}: expected a header with a column of audio files, one of {', '.join(_AUDIO)}")
    skipped, delimiter, names = header
    # Common Voice's sentences have quotation marks that close nothing, so a TSV's cell ends at any tab or line end.
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    table = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    number = skipped + 1  # where the next row starts
    try:
        for cells in table:
            if delimiter == "\t":
                cells = [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
            cells = [cell.strip() for cell in cells]
            if any(cell and not name for name, cell in itertools.zip_longest(names[1:], cells[1:])):
                raise csv.Error(f"it has more cells than the header; a text with {delimiter!r} in it needs quotes")
            if any(cells):
                yield number, {name: cell or None for name, cell in zip(names, cells, strict=False)}
            number = skipped + table.line_num + 1
    except csv.Error as error:
        raise line_error(source, number, f"cannot read the row: {error}") from None


def _text(row: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    name = next((name for name in names if name in row), names[0])
    if isinstance(value := row.get(name), dict | list):
        raise ValueError(f"{name!r} must be text, not {value!r:.60}")
    if isinstance(value, str) and "\0" in value:
        raise ValueError(f"{name!r} has a NUL character")
    return None if value is None else str(value)


def _seconds(row: Mapping[str, Any], name: str) -> float | None:
    if (value := _text(row, (name,))) is None:
        return None
    try:
        if 0 <= (seconds := float(value)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise ValueError(f"{name!r} must be seconds from 0, as in 1.5, not {value!r}")


def _parse(row: Mapping[str, Any], is_json: bool) -> Row:
    if not (audio := _text(row, _AUDIO)):
        raise ValueError(f"it names no audio file, under any of {', '.join(_AUDIO)}")
    start, end = _seconds(row, "offset" if "offset" in row else "start") or 0.0, _seconds(row, "end")
    # A table's duration may be in any unit, so it counts only beside an offset.
    if end is None and (is_json or "offset" in row or "start" in row) and (duration := _seconds(row, "duration")):
        end = start + duration
    return Row(_text(row, _KEY), audio, _text(row, _TEXT), _text(row, _SPEAKER), start, end)


def looks_like_manifest(path: str, audio_suffixes: tuple[str, ...]) -> bool:
    """For a file that cannot be read as one: whether it starts with a field of audio files, and names such a file.

    Many JSON files describe one recording, so a `.json` file needs the field `audio_filepath`.
    """
    with open_file(path) as source:
        head = source.head().replace(b"\0", b"").decode(errors="replace").lower()  # UTF-16 too
    names = _AUDIO[:1] if path.lower().removesuffix(".gz").endswith(".json") else _AUDIO
    cells = {_column(cell) for cell in re.split(r"[^\w. ]", head)}
    return not cells.isdisjoint(names) and any(cell.endswith(audio_suffixes) for cell in cells)


def read_manifest(path: str) -> Iterator[Row]:
    """The rows of a manifest. JSON lines are told from a table by the file's suffix."""
    is_json = path.lower().removesuffix(".gz").endswith((".json", ".jsonl"))
    with open_file(path) as source:
        for number, row in (_json_rows if is_json else _table_rows)(source):
            try:
                parsed = _parse(row, is_json)
            except ValueError as error:
                raise line_error(source, number, str(error)) from None
            yield parsed
