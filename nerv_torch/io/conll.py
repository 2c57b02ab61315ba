"""CoNLL's column files: a word on each line, and a blank line after each sentence."""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from .streams import PathLike, line_error, open_file, split_fields, text_lines

_METADATA = re.compile(r"#\s*\w[\w. ]*\s=(\s|$)")  # as in "# sent_id = 1"
_NOT_A_WORD = re.compile(r"\d+[-.]\d+\t")  # in CoNLL-U, a range of words or an empty node


class Sentence(NamedTuple):
    """The `words` are in Unicode's form NFC. `tags` is empty unless a column was asked for."""

    line: int  # the number of its first word's
    lines: list[str]  # one for each word
    words: list[str]
    tags: list[str]


def is_conllu(path: PathLike) -> bool:
    return os.fspath(path).removesuffix(".gz").endswith(".conllu")


def read_conll(
    path: PathLike, word_column: int | None = None, tag_column: int | None = None, *, tagged: bool = True
) -> Iterator[Sentence]:
    """The sentences of a file whose columns are separated by spaces or tabs. Comments and `-DOCSTART-` are skipped.

    Args:
        word_column, tag_column: counted from 0, or from the end if negative. They default to the first and the last, or
            in a `.conllu` file to FORM and UPOS.
        tagged: False reads no tags, so that a file of words alone will do.
    """
    universal = is_conllu(path)
    columns = [int(universal) if word_column is None else word_column]
    columns += [(3 if universal else -1) if tag_column is None else tag_column] * tagged
    width = 0
    with open_file(path) as source:
        numbered = enumerate(text_lines(source, errors="strict"))
        for _, run in itertools.groupby(numbered, lambda item: item[1][0] - item[0]):  # of lines with no blank between
            rows = [(number, line, _fields(line, universal)) for _, (number, line) in run]
            rows = [row for row in rows if row[2][0] != "-DOCSTART-" and not (universal and _NOT_A_WORD.match(row[1]))]
            width = width or next((len(fields) for _, line, fields in rows if line[0] != "#"), 0)
            # "#" and "#topic" are words too, so only a line that looks unlike the others is a comment.
            while rows and rows[0][1][0] == "#" and (len(rows[0][2]) != width or _METADATA.match(rows[0][1])):
                del rows[0]
            for number, line, fields in rows:
                if len(fields) != width:
                    raise line_error(source, number, f"expected {width} column(s), as before, not {line[:80]!r}")
                if len({column % width for column in columns if -width <= column < width}) < len(columns):
                    wanted = " and a tag in column ".join(map(str, columns))
                    raise line_error(source, number, f"expected a word in column {wanted}, not {line[:80]!r}")
            if rows:
                words, *tags = ([unicodedata.normalize("NFC", row[2][column]) for row in rows] for column in columns)
                yield Sentence(rows[0][0], [row[1] for row in rows], words, tags[0] if tags else [])


def _fields(line: str, universal: bool) -> list[str]:
    return line.split("\t") if universal else split_fields(line)
