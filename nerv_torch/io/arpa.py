"""ARPA files: back-off n-gram language models as text."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .fields import Fields, HashIndex
from .source import BLOCK_BYTES, Array, FormatError, Source, show
from .streams import PathLike, line_error, open_file

_COUNT = re.compile(rb"ngram\s+(\d{1,3})\s*=\s*(\d{1,18})", re.IGNORECASE)


class Ngrams(NamedTuple):
    """All the n-grams of one order, as the file lists them."""

    words: Array  # int32 [count, order]: places in the vocabulary
    scores: Array  # float32 [count, 2]: the log10 probability, and the log10 back-off weight or 0


class Arpa(NamedTuple):
    """`ngrams[0]` holds the unigrams, and `words` their words in that order, in Unicode's NFC form."""

    words: list[str]
    ngrams: list[Ngrams]


class _Lines(NamedTuple):
    """Some lines that are not blank."""

    fields: Fields  # those of all the lines
    first: Array  # each line's first field
    widths: Array  # each line's number of fields
    numbers: Array

    def part(self, start: int, end: int | None) -> _Lines:
        return _Lines(self.fields, self.first[start:end], self.widths[start:end], self.numbers[start:end])

    def text(self, line: int) -> bytes:
        return b" ".join(self.fields.take(self.first[line] + np.arange(self.widths[line])).as_bytes())


class _Vocabulary:
    """The words of the unigrams, all of which come before the first call of `find`."""

    def __init__(self) -> None:
        self.words: dict[str, None] = {}
        self._hashes = [np.empty(0, np.uint64)]

    def add(self, words: Fields, source: Source, numbers: Array) -> Array:
        """Returns their ids. `numbers` are their lines."""
        for line, word in enumerate(words.as_bytes()):
            try:
                text = word.decode()
            except UnicodeError:
                raise line_error(source, numbers[line], f"the word {show(word)} is not UTF-8 text") from None
            if text in self.words:
                raise line_error(source, numbers[line], f"the word {text!r} is listed twice")
            self.words[text] = None
        self._hashes.append(words.hashes())
        return np.arange(len(self.words) - len(numbers), len(self.words), dtype=np.int32)

    def find(self, words: Fields) -> Array:
        return self._index.find(words.hashes())

    @functools.cached_property
    def _index(self) -> HashIndex:
        return HashIndex(np.concatenate(self._hashes))


def read_arpa(path: PathLike) -> Arpa:
    """Reads the ARPA language model at `path`: of any order, plain or gzipped. Text before `\\data\\` is passed over.

    Returns:
        `words`, the vocabulary, and `ngrams`, which has for each order its n-grams' word ids `[count, order]` and
        their log10 probabilities and back-off weights `[count, 2]`.

    Raises:
        FormatError: with the line, for a file that is malformed, cut short, or unlike its own header.
    """
    with open_file(path) as source:
        counts, number = _read_header(source)
        vocabulary = _Vocabulary()
        parts = [[Ngrams(np.empty((0, n), np.int32), np.empty((0, 2), np.float32))] for n in range(1, len(counts) + 1)]
        for order, lines in _sections(source, number, len(counts)):
            parts[order - 1].append(_parse(source, lines, order, vocabulary))
        ngrams = [Ngrams(*map(np.concatenate, zip(*parts.pop(0), strict=True))) for _ in counts]
        for order, (count, found) in enumerate(zip(counts, ngrams, strict=True), 1):
            if len(found.words) != count:
                raise FormatError(f"{path}: its header has `ngram {order}={count}`, but it lists {len(found.words)}")
        return Arpa([unicodedata.normalize("NFC", word) for word in vocabulary.words], ngrams)


def _read_header(source: Source) -> tuple[list[int], int]:
    """Reads up to the unigrams. Returns each order's count, and the number of the last line read."""
    counts: list[int] | None = None
    source.skip_mark()
    if source.head().startswith(b"mmap lm "):
        raise FormatError(f"{source.name}: this is a KenLM binary; give the ARPA file that it was built from")
    for number, line in enumerate(map(bytes.strip, iter(source.line, b"")), 1):
        if line.lower() == b"\\data\\":
            counts = []
        elif counts is None or not line:
            continue
        elif (count := _COUNT.fullmatch(line)) and int(count[1]) == len(counts) + 1:
            counts.append(int(count[2]))
        elif counts and line.lower() == b"\\1-grams:":
            return counts, number
        else:
            expected = f"`ngram {len(counts) + 1}=COUNT`" + (" or `\\1-grams:`" if counts else "")
            raise line_error(source, number, f"expected {expected}, not {show(line)}")
    fault = "it has no `\\data\\` line, so it is not an ARPA language model" if counts is None else "it is cut short"
    raise FormatError(f"{source.name}: {fault}")


def _sections(source: Source, number: int, highest: int) -> Iterator[tuple[int, _Lines]]:
    """The lines after line `number`, up to `\\end\\`, some at a time, with their order."""
    order = 1
    while block := source.until(b"\0", BLOCK_BYTES) + source.line():
        lines, headings = _split(block, number)
        start = 0
        for heading in headings:
            yield order, lines.part(start, heading)
            if (text := lines.text(heading).lower()) == b"\\end\\":
                return
            later = {b"\\%d-grams:" % n: n for n in range(order + 1, highest + 1)}
            if text not in later:
                expected = f"`\\{order + 1}-grams:`" if later else "`\\end\\`"
                raise line_error(source, lines.numbers[heading], f"expected {expected}, not {show(text)}")
            order, start = later[text], heading + 1
        yield order, lines.part(start, None)
        number += block.count(b"\n")
    raise FormatError(f"{source.name}: it has no `\\end\\` line, so it is cut short")


def _split(block: bytes, number: int) -> tuple[_Lines, Array]:
    """The lines of `block`, which follows line `number`, and which of them start with a backslash."""
    fields = Fields.split(block)
    line_ends = np.searchsorted(fields.starts, np.flatnonzero(fields.codes == ord("\n")))
    edges = np.concatenate([[0], line_ends, [len(fields.starts)]])
    used = np.flatnonzero(widths := np.diff(edges))
    lines = _Lines(fields, edges[used], widths[used], used + number + 1)
    return lines, np.flatnonzero(fields.codes[fields.starts[lines.first]] == ord("\\"))


def _parse(source: Source, lines: _Lines, order: int, vocabulary: _Vocabulary) -> Ngrams:
    """The n-grams in `lines`. Unigrams are added to `vocabulary`."""

    def refuse(wrong: Array, cause: str) -> None:
        if wrong.any():
            line = np.argwhere(wrong)[0, 0]
            raise line_error(source, lines.numbers[line], f"{cause}: {show(lines.text(line))}")

    has_backoff = lines.widths == order + 2
    form = f"expected a log-probability, {order} word(s) and perhaps a back-off weight"
    refuse(~has_backoff & (lines.widths != order + 1), form)
    scores = np.zeros((len(lines.first), 2), np.float32)
    with np.errstate(over="ignore"):
        scores[:, 0] = lines.fields.take(lines.first).numbers()
        scores[has_backoff, 1] = lines.fields.take(lines.first[has_backoff] + order + 1).numbers()
    refuse(~(scores < np.inf), form)

    words = lines.fields.take((lines.first[:, None] + np.arange(1, order + 1)).ravel())
    ids = (vocabulary.add(words, source, lines.numbers) if order == 1 else vocabulary.find(words)).reshape(-1, order)
    refuse(ids < 0, "a word is not among the unigrams")
    return Ngrams(ids, scores)
