"""Tagged text, from CoNLL's column files."""

from __future__ import annotations

import array
import collections
import sys
from collections.abc import Iterable, Sequence

import numpy as np

from ..io.conll import Sentence, read_conll
from ..io.source import Array
from ..io.streams import PathLike
from .reader import DataError, Reader, Slots
from .text import UNKNOWN


def read_sentences(path: PathLike, word_column: int | None, tag_column: int | None) -> list[Sentence]:
    """All those of `read_conll`, in little memory: without their lines, and with one copy of each word and tag."""
    return [
        Sentence(one.line, [], [*map(sys.intern, one.words)], [*map(sys.intern, one.tags)])
        for one in read_conll(path, word_column, tag_column)
    ]


def tagger_vocabulary(sentences: Iterable[Sentence], size: int | None = None) -> list[str]:
    """`<unk>`, then the words from the commonest down: `size` in all, or else those that occur twice or more.

    The rest teach the model what to do with a word that it has never seen.
    """
    counts = collections.Counter(word for sentence in sentences for word in sentence.words)
    del counts[UNKNOWN]
    return [UNKNOWN, *(word for word, count in counts.most_common() if size or count > 1)][:size]


class WordIds:
    """Gives a sentence's words their ids. One outside the vocabulary is tried in lower case, and then is `<unk>`."""

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self._ids = {word: index for index, word in enumerate(vocabulary)}
        if UNKNOWN not in self._ids:
            raise ValueError(f"a tagger's vocabulary needs {UNKNOWN}")

    def __call__(self, words: Iterable[str]) -> Array:
        ids, unknown = self._ids, self._ids[UNKNOWN]
        return np.array([ids[word] if word in ids else ids.get(word.lower(), unknown) for word in words], np.intc)


class ConllReader(Reader):
    """Reads the CoNLL file at `path`. Each sentence is an utterance, with the slots "words" and "tags".

    `vocabulary` and `tags` list the names by id, and default to those of this file. `word_column` and `tag_column` are
    as in `io.conll.read_conll`. Give its `sentences` if they are already read.
    """

    repeatable = True

    def __init__(
        self,
        path: PathLike,
        vocabulary: Sequence[str] | None = None,
        tags: Sequence[str] | None = None,
        *,
        word_column: int | None = None,
        tag_column: int | None = None,
        sentences: Sequence[Sentence] | None = None,
    ) -> None:
        sentences = read_sentences(path, word_column, tag_column) if sentences is None else sentences
        self.vocabulary = list(vocabulary or tagger_vocabulary(sentences))
        self.tags = list(tags or sorted({tag for sentence in sentences for tag in sentence.tags}))
        word_ids, tag_ids = WordIds(self.vocabulary), {tag: index for index, tag in enumerate(self.tags)}
        words, labels, edges = array.array("i"), array.array("i"), [0]
        self.keys = []
        for sentence in sentences:
            if new := [tag for tag in sentence.tags if tag not in tag_ids]:
                raise DataError(f"{path}, line {sentence.line}: the tag {new[0]!r} of this sentence is not known")
            words.extend(word_ids(sentence.words).tolist())
            labels.extend(tag_ids[tag] for tag in sentence.tags)
            edges.append(len(words))
            self.keys.append(f"{path}:{sentence.line}")
        if not self.keys:
            raise DataError(f"{path} holds no sentences")
        self._slots = {"words": np.frombuffer(words, np.intc), "tags": np.frombuffer(labels, np.intc)}
        self._edges = np.array(edges)
        self.lengths = np.diff(self._edges)

    def load(self, index: int) -> Slots:
        start, end = self._edges[:-1][index], self._edges[1:][index]
        return {slot: ids[start:end].copy() for slot, ids in self._slots.items()}
