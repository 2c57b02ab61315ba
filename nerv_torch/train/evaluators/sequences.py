"""Evaluators of whole sequences, which may span batches."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Literal

import numpy as np

from .base import Evaluator, Frames, ratio
from .frames import FrameError

_EXAMPLES = 3


class SequenceError(FrameError):
    """The share of sequences with a frame whose label is not among the `top_k` best classes."""

    needs_sequences = True

    def score(self, frames: Frames) -> dict[str, float]:
        name = "sequence_error" if self.top_k == 1 else f"top{self.top_k}_sequence_error"
        return {name: np.logical_or.reduceat(frames.values, np.flatnonzero(frames.first)).mean()}


def marks_chunks(names: Sequence[str]) -> bool:
    """Whether tags are those of chunks, and not of single words as parts of speech are."""
    return len(names) > 1 and all(re.fullmatch(r"O|[BIMELSU]([-_].+)?", name) for name in names)


class ChunkF1(Evaluator):
    """Precision, recall and F1 of tagged chunks: a chunk is right if its type and both its ends are.

    As in Paddle, a class is `type * len(tags) + tag`, and class `num_chunk_types * len(tags)` is outside every chunk.
    The tags of each scheme are, in order: IOB B I; IOE I E; IOBES B I E S; plain I.

    `names` gives each class a name such as "B-PER" or "O" instead. It may mark ends with E or L, and single words with
    S or U. An I that follows no chunk of its type begins one, as in conlleval.

    Chunks of the `excluded_chunk_types` are not counted.
    """

    needs_sequences = True

    def __init__(
        self,
        num_chunk_types: int | None = None,
        scheme: Literal["IOB", "IOE", "IOBES", "plain"] = "IOB",
        excluded_chunk_types: Sequence[int] = (),
        names: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        tags = {"IOB": "BI", "IOE": "IE", "IOBES": "BIES", "plain": "I"}
        if scheme not in tags:
            raise ValueError(f"ChunkF1: scheme must be one of {', '.join(tags)}; got {scheme!r}")
        if (names is None) == (num_chunk_types is None):
            raise ValueError("ChunkF1: give either num_chunk_types, or the classes' names")
        if names is None:
            classes = [(kind, tag) for kind in range(num_chunk_types or 0) for tag in tags[scheme]] + [(-1, "I")]
        elif marks_chunks(names):
            kinds = sorted({name[2:] for name in names if name != "O"})
            classes = [(-1, "I") if name == "O" else (kinds.index(name[2:]), name[0]) for name in names]
        else:
            raise ValueError(f"ChunkF1: expected names such as B-PER, I-PER and O, not {', '.join(names)}")
        self._kinds, self._tags = map(np.array, zip(*classes, strict=True))  # by class; the kind -1 is outside
        self.excluded_chunk_types = tuple(excluded_chunk_types)

    def score(self, frames: Frames) -> dict[str, float]:
        classes = len(self._kinds)
        if max(frames.classes, 2) != classes:
            raise ValueError(f"ChunkF1: its types and tags make {classes} classes, but the output has {frames.classes}")
        found, true = self._chunks(frames.values, frames.first), self._chunks(frames.labels, frames.first)
        right = len(found & true)
        return {
            "chunk_precision": ratio(right, len(found)),
            "chunk_recall": ratio(right, len(true)),
            "chunk_f1": ratio(2 * right, len(found) + len(true)),
        }

    def _chunks(self, classes: np.ndarray, first: np.ndarray) -> set[tuple[int, int, int]]:
        kind, tag = self._kinds[classes], self._tags[classes]
        edge = first | np.isin(tag, list("BSU"))
        edge[1:] |= (kind[1:] != kind[:-1]) | np.isin(tag[:-1], list("ELSU"))
        begin = np.flatnonzero(edge)
        runs = np.stack([begin, np.append(begin[1:], len(classes)), kind[begin]], 1)
        counted = ~np.isin(kind[begin], [-1, *self.excluded_chunk_types])
        return set(map(tuple, runs[counted].tolist()))


class EditDistance(Evaluator):
    """The edits from the references to the greedy CTC paths, over the total length of the references.

    A path is each frame's best class, with repeats merged and then `blank` dropped. `blank` may count from the end, and
    is the last class by default, as in Paddle; None drops nothing. With `aligned` the labels are a path too, one class
    a frame. Otherwise they are the reference's tokens, repeats included, filled up with blanks.
    """

    needs_sequences = True

    def __init__(self, blank: int | None = -1, aligned: bool = True) -> None:
        super().__init__()
        self.blank, self.aligned = blank, aligned

    def score(self, frames: Frames) -> dict[str, float]:
        from rapidfuzz.distance import Levenshtein

        if self.blank is not None and not -frames.classes <= self.blank < frames.classes:
            raise ValueError(f"EditDistance: blank {self.blank} is not one of {frames.classes} classes")
        references = self._tokens(frames.labels, frames, merge=self.aligned)
        paths = self._tokens(frames.values, frames, merge=True)
        edits = Counter(edit.tag for pair in zip(references, paths, strict=True) for edit in Levenshtein.editops(*pair))
        length = max(sum(map(len, references)), 1)
        return {
            "edit_distance": edits.total() / length,
            "substitutions": edits["replace"] / length,
            "deletions": edits["delete"] / length,
            "insertions": edits["insert"] / length,
        }

    def _tokens(self, classes: np.ndarray, frames: Frames, merge: bool) -> list[list[int]]:
        keep = frames.first | (np.diff(classes, prepend=-1) != 0) | (not merge)
        if self.blank is not None:
            keep &= classes != self.blank % frames.classes
        starts = (np.cumsum(keep) - keep)[frames.first]
        return [tokens.tolist() for tokens in np.split(classes[keep], starts[1:])]


class ErrorRate(EditDistance):
    """The error rate of the greedy CTC paths in per cent: of tokens and, if `spell` turns them into text, of words.

    `examples` then holds the reference and the hypothesis of a few utterances, spread over the data.
    """

    def __init__(self, blank: int, spell: Callable[[Sequence[int]], str] | None = None) -> None:
        super().__init__(blank, aligned=False)
        self._spell = spell
        self.examples: list[tuple[str, str]] = []

    def score(self, frames: Frames) -> dict[str, float]:
        references, paths = self._tokens(frames.labels, frames, False), self._tokens(frames.values, frames, True)
        rates = {"error_rate": _error_rate(references, paths)}
        if self._spell:
            texts = [[self._spell(ids) for ids in side] for side in (references, paths)]
            rates["word_error_rate"] = _error_rate(*([text.split() for text in side] for side in texts))
            self.examples = list(zip(*texts, strict=True))[:: -(-len(paths) // _EXAMPLES)]
        return rates


def _error_rate(references: Sequence[Sequence[Hashable]], hypotheses: Sequence[Sequence[Hashable]]) -> float:
    from rapidfuzz.distance import Levenshtein

    return 100 * sum(map(Levenshtein.distance, references, hypotheses)) / max(sum(map(len, references)), 1)
