"""Word and character error rates."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple


class Errors(NamedTuple):
    """The fewest `substitutions`, `deletions` and `insertions` that turn references into their hypotheses.

    `length` is that of all the references together.
    """

    length: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0

    @property
    def total(self) -> int:
        """The number of edits."""
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        """In per cent. It is infinite if something was inserted into nothing."""
        return 100 * self.total / self.length if self.length else math.inf if self.total else 0.0


class ErrorRates(NamedTuple):
    """The errors in all the `words` and `characters`, and the word errors of each of the `utterances`, by key."""

    words: Errors
    characters: Errors
    utterances: dict[str, Errors]

    def worst(self, count: int) -> list[str]:
        """The keys of up to `count` utterances with the most word errors. Of equals, the shorter comes first."""
        wrong = {key: errors for key, errors in self.utterances.items() if errors.total}
        return sorted(wrong, key=lambda key: (-wrong[key].total, wrong[key].length))[:count]


def error_rates(references: Mapping[str, str], hypotheses: Mapping[str, str]) -> ErrorRates:
    """Compares `hypotheses` with `references`. Both are transcripts by key.

    A reference with no hypothesis counts as deleted, and a hypothesis with no reference is ignored. White space
    separates words. For the characters, one space between words counts as a character.
    """
    pairs = {key: (text.split(), hypotheses.get(key, "").split()) for key, text in references.items()}
    utterances = {key: _count(*pair) for key, pair in pairs.items()}
    characters = (_count(" ".join(reference), " ".join(hypothesis)) for reference, hypothesis in pairs.values())
    return ErrorRates(_sum(utterances.values()), _sum(characters), utterances)


def aligned_words(reference: str, hypothesis: str) -> list[tuple[str, str]]:
    """The two transcripts word by word, with "" opposite a word that is deleted or inserted."""
    from rapidfuzz.distance import Levenshtein

    ours, theirs = reference.split(), hypothesis.split()
    pairs: list[tuple[str, str]] = []
    for edit in Levenshtein.opcodes(ours, theirs):
        left, right = ours[edit.src_start : edit.src_end], theirs[edit.dest_start : edit.dest_end]
        pairs += zip(left or [""] * len(right), right or [""] * len(left), strict=True)
    return pairs


def _count(reference: Sequence[str], hypothesis: Sequence[str]) -> Errors:
    from rapidfuzz.distance import Levenshtein

    edits = Counter(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
    return Errors(len(reference), edits["replace"], edits["delete"], edits["insert"])


def _sum(parts: Iterable[Errors]) -> Errors:
    return Errors(*map(sum, zip(*parts, strict=True)))
