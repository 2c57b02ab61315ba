"""Plain text for word language models."""

from __future__ import annotations

import array
import collections
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from ..io.streams import PathLike, open_file, text_lines
from .reader import DataError, Reader, Slots

END = "<eos>"
UNKNOWN = "<unk>"


def _sentences(path: PathLike) -> Iterator[tuple[int, list[str]]]:
    with open_file(path) as source:
        for number, line in text_lines(source, errors="strict"):
            yield number, [*unicodedata.normalize("NFC", line).split(), END]


def build_vocabulary(path: PathLike, size: int | None = None) -> list[str]:
    """`<eos>`, `<unk>`, then the words of the text at `path` from the commonest down, to `size` in all."""
    if size is not None and size < 2:
        raise ValueError(f"a vocabulary needs room for {END} and {UNKNOWN}, not a size of {size}")
    counts = collections.Counter(word for _, words in _sentences(path) for word in words)
    return [END, UNKNOWN, *(word for word, _ in counts.most_common() if word not in (END, UNKNOWN))][:size]


class TextReader(Reader):
    """Reads the text at `path` for a language model, with `<eos>` after each line that is not blank.

    The slot "next" holds the word to predict, and "words" the one before it. Every word is predicted once.

    Args:
        vocabulary: the words by id. By default, `build_vocabulary` of this text.
        streams: cuts the text into that many equal utterances, so that the state runs on from line to line. By default
            each line is an utterance.
    """

    repeatable = True

    def __init__(self, path: PathLike, vocabulary: Sequence[str] | None = None, *, streams: int | None = None) -> None:
        self.vocabulary = build_vocabulary(path) if vocabulary is None else list(vocabulary)
        ids = {word: index for index, word in enumerate(self.vocabulary)}
        if END not in ids or len(ids) != len(self.vocabulary):
            raise ValueError(f"a vocabulary needs {END}, and each word once")
        ids = {unicodedata.normalize("NFC", word): index for word, index in ids.items()} | ids
        tokens, edges, unknown = array.array("i", [ids[END]]), [0], 0
        self.keys = []
        for number, words in _sentences(path):
            if new := [word for word in words if word not in ids]:
                if UNKNOWN not in ids:
                    raise DataError(f"{path}, line {number}: the vocabulary has neither {new[0]!r} nor {UNKNOWN}")
                unknown += len(new)
            tokens.extend(ids[word if word in ids else UNKNOWN] for word in words)
            edges.append(len(tokens) - 1)
            self.keys.append(f"{path}:{number}")
        if streams is not None:
            if not 0 < streams <= edges[-1]:
                raise DataError(f"{path}: {edges[-1]} words cannot be cut into {streams} streams")
            edges = [edges[-1] * part // streams for part in range(streams + 1)]
            self.keys = [f"{path}#{part}" for part in range(streams)]
        self._tokens, self._edges = np.frombuffer(tokens, np.intc), np.array(edges)
        self._tokens.flags.writeable = False
        self.lengths = np.diff(self._edges)
        self.notes = [f"{unknown} words of {path} are outside the vocabulary, and become {UNKNOWN}"] if unknown else []

    def load(self, index: int) -> Slots:
        start, end = self._edges[:-1][index], self._edges[1:][index]
        return {"words": self._tokens[start:end], "next": self._tokens[start + 1 : end + 1]}
