"""The search that suits a model's tokens, and the user's lexicon and language model."""

from __future__ import annotations

import unicodedata
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..data.tokens import WORD_START, Tokens
from ..decode import CtcSearch, Hypothesis, LanguageModel, Word, greedy_search
from ..io.lexicon import Lexicon
from ..io.source import Array

Spellings = dict[str, list[tuple[int, ...]]]

_WITHOUT_SPACES = {"CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"}


class GreedySearch:
    """The words of each frame's best token. It has the methods of `CtcSearch`."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    def __call__(self, log_probs: Array) -> Hypothesis:
        spans = greedy_search(log_probs, self._tokens.blank)
        words = [spans.word(*word) for word in self._tokens.words(spans.ids.tolist())]
        return Hypothesis(words, float(log_probs.max(1).sum()))

    def map(self, utterances: Iterable[Array]) -> list[Hypothesis]:
        return list(map(self, utterances))

    def stream(self) -> GreedyStream:
        return GreedyStream(self, len(self._tokens))


class GreedyStream:
    """Holds the frames of the last word, which may still grow."""

    def __init__(self, search: GreedySearch, classes: int) -> None:
        self._search, self._held, self._start = search, np.empty((0, classes), np.float32), 0

    def push(self, log_probs: Array) -> list[Word]:
        self._held = np.concatenate([self._held, log_probs])
        words = self._words()
        done = int(words[-1].start) - self._start if words else max(len(self._held) - 1, 0)
        self._held, self._start = self._held[done:], self._start + done
        return words[:-1]

    def finish(self) -> list[Word]:
        words, self._held, self._start = self._words(), self._held[:0], 0
        return words

    def _words(self) -> list[Word]:
        words = self._search(self._held).words
        return [word._replace(start=word.start + self._start, end=word.end + self._start) for word in words]


def spell(tokens: Tokens, word: str) -> list[tuple[int, ...]]:
    """The word's spellings as it stands, or else in the case of letters that the model writes."""
    return tokens.spell(word) or tokens.spell(word.lower()) or tokens.spell(word.upper())


def spellings(tokens: Tokens, lexicon: Lexicon) -> Spellings:
    """The lexicon in token ids, with none for a word that the tokens cannot write.

    A model of characters or subwords spells the words itself, unless the whole lexicon is written in its tokens.
    """
    ids = {symbol: id for id, symbol in enumerate(tokens.symbols) if id != tokens.blank}

    def is_known(way: tuple[str, ...]) -> bool:
        return all(map(ids.__contains__, way)) and (tokens.separator is not None or way[0].startswith(WORD_START))

    if tokens.lexicon is None and not all(is_known(way) for ways in lexicon.values() for way in ways):
        return {word: spell(tokens, word) for word in lexicon}
    return {word: [tuple(map(ids.__getitem__, way)) for way in ways if is_known(way)] for word, ways in lexicon.items()}


def choose_search(
    tokens: Tokens, lexicon: Lexicon | None, lm: LanguageModel | None, greedy: bool, options: Mapping[str, Any]
) -> CtcSearch | GreedySearch:
    """Beam search over the words of `lexicon`, or else of the model's own, or else of `lm`. With none, greedy."""
    if greedy and (lexicon or lm or options):
        raise ValueError("greedy search takes no lexicon, language model or option of the beam search")
    if "lm_weight" in options and lm is None:
        raise ValueError("lm_weight has no effect without a language model")
    if (lexicon := lexicon or tokens.lexicon) and not greedy:
        words, source = spellings(tokens, lexicon), "lexicon"
    elif lm:
        words, source = {word: spell(tokens, word) for word in lm.ids}, "language model"
    elif options:
        raise ValueError(f"{next(iter(options))} is for beam search, which needs a lexicon or a language model")
    else:
        return GreedySearch(tokens)

    lacking = [word for word, ways in words.items() if not ways]
    fault = f"cannot be written in the model's {tokens.kind} ({' '.join(tokens.symbols[2:12])}...)"
    if len(lacking) == len(words):
        raise ValueError(f"the words of the {source}, such as {', '.join(lacking[:3]) or 'none'}, {fault}")
    if lacking:
        warnings.warn(f"{len(lacking):,} word(s) of the {source}, such as {lacking[0]}, {fault}", stacklevel=3)
    if (separator := tokens.separator) is not None and _is_written_without_spaces(tokens):
        words = {word: [*ways, *((*way, separator) for way in ways)] for word, ways in words.items()}
        separator = None
    return CtcSearch(words, len(tokens), blank=tokens.blank, separator=separator, lm=lm, **options)


def _is_written_without_spaces(tokens: Tokens) -> bool:
    """Whether most of the tokens are of such a script. Its transcripts may have spaces between words, or none."""
    scripts = (unicodedata.name(symbol[0], "").partition(" ")[0] for symbol in tokens.symbols[2:])
    return sum(script in _WITHOUT_SPACES for script in scripts) > (len(tokens) - 2) / 2
