"""Beam search for the words of a lexicon in CTC scores, with an n-gram language model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from ..io.source import Array
from ..ops._library import kernel
from .language_model import LanguageModel
from .prefix_tree import prefix_tree
from .words import Word, as_log_probs

_search = kernel(
    "ctc_search",
    "Tensor log_probs, Tensor nodes, Tensor spellings, Tensor ngrams, Tensor histories, int vocabulary, int[] ids, "
    "float lm_weight, float threshold, bool is_last, Tensor(a!) paths, Tensor(b!) traceback, Tensor(c!) progress",
)

BEAM, THRESHOLD, LM_WEIGHT = 100, 25.0, 0.5
WORD_SCORE, WORD_SCORE_WITHOUT_LM = 2.0, 0.5
MAX_BEAM = 1_000_000
_PATH_FIELDS, _WORD_FIELDS = 10, 5  # of the kernel's structs
_TRACEBACK_ROWS = 1 << 17  # about the most that one call of the kernel may add


class Hypothesis(NamedTuple):
    """The words that a search has found, with their frames, and the score of their best path."""

    words: list[Word]
    score: float


class CtcSearch:
    """Finds the words whose best CTC path has the highest score. It runs on the CPU, and threads may share it.

    The score is the path's log-probability, plus `lm_weight` times the sentence's natural log-probability, plus
    `word_score` for each word. Only a frame's 50 best tokens may extend a path.

    Args:
        lexicon: each word's spellings, as token ids with no separator at their ends.
        num_tokens: the number of classes, with the blank.
        blank: the blank's id.
        separator: the token that must come between words, if the model has one. It may also come at either end.
        lm: a word that it lacks is looked up in any case of letters. Those still lacking share the probability of
            `<unk>`, or are never found if there is none.
        beam: the most paths that go on from a frame.
        threshold: a path that is further behind the best one is dropped.
        lm_weight: see above.
        word_score: by default 2 with a language model, and 0.5 without.
    """

    def __init__(
        self,
        lexicon: Mapping[str, Iterable[Sequence[int]]],
        num_tokens: int,
        *,
        blank: int = 0,
        separator: int | None = None,
        lm: LanguageModel | None = None,
        beam: int = BEAM,
        threshold: float = THRESHOLD,
        lm_weight: float = LM_WEIGHT,
        word_score: float | None = None,
    ) -> None:
        word_score = (WORD_SCORE if lm else WORD_SCORE_WITHOUT_LM) if word_score is None else word_score
        if not 1 <= beam <= MAX_BEAM or not threshold > 0:
            raise ValueError(f"beam must be from 1 to {MAX_BEAM:,}, and threshold above 0; got {beam} and {threshold}")
        if not (0 <= lm_weight <= 1e4 and abs(word_score) <= 1e4):
            raise ValueError(f"lm_weight must be in [0, 1e4] and word_score in ±1e4; got {lm_weight} and {word_score}")
        if not 0 <= blank < num_tokens or separator == blank or not 0 <= (separator or 0) < num_tokens:
            raise ValueError(f"blank {blank} and separator {separator} must be two of the {num_tokens} tokens")
        self.num_tokens, self.beam = num_tokens, beam

        lm_words, shares = _match(lexicon, lm) if lm else (dict.fromkeys(lexicon, 0), 1)
        lm = lm or LanguageModel.free()
        spellings = [(word, spelling) for word in lm_words for spelling in lexicon[word]]
        if not spellings:
            raise ValueError("the lexicon has no word with a spelling")
        tokens, lengths = _flatten(spellings, num_tokens, blank, separator)
        ids = np.array([lm_words[word] for word, _ in spellings], np.int32)
        bonus = (word_score - (ids == lm.unknown) * lm_weight * math.log(shares)).astype(np.float32)
        nodes, order = prefix_tree(tokens, lengths, bonus + np.float32(lm_weight) * lm.unigrams[ids])
        self._spellings = [spellings[index] for index in order.tolist()]
        self._arguments = (
            torch.from_numpy(nodes),
            torch.from_numpy(np.stack([ids[order], bonus[order].view(np.int32)], 1)),
            *lm.tables,
            [-1 if id is None else id for id in (blank, separator, lm.start, lm.end)],
            float(lm_weight),
            float(threshold),
        )

    def __call__(self, log_probs: Any) -> Hypothesis:
        """The best words for one utterance's `[frames, num_tokens]` log-probabilities, a tensor or an array."""
        stream = self.stream()
        return Hypothesis(stream.finish(log_probs), stream.score)

    def map(self, utterances: Iterable[Any]) -> list[Hypothesis]:
        """The same for each of several utterances, on as many threads as torch uses."""
        if (threads := torch.get_num_threads()) == 1:
            return list(map(self, utterances))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(self, utterances))

    def stream(self) -> SearchStream:
        """For an utterance that comes a few frames at a time."""
        return SearchStream(self)


class SearchStream:
    """Gives the words of one whole search, whatever the pieces. Each comes once all paths in the beam agree on it.

    It keeps only the words that are still in doubt, so an utterance may be of any length.
    """

    def __init__(self, search: CtcSearch) -> None:
        self._search = search
        self._paths = np.empty((search.beam, _PATH_FIELDS), np.int32)
        self._open_words = np.empty((0, _WORD_FIELDS), np.int32)
        self._progress = np.zeros(5)  # the kernel's struct
        self.score = 0.0  # of the last utterance that was finished

    def push(self, log_probs: Any) -> list[Word]:
        """Takes the next `[frames, num_tokens]` log-probabilities, and returns the words that are now certain."""
        return self._run(log_probs, is_last=False)

    def finish(self, log_probs: Any = None) -> list[Word]:
        """Takes any last frames, and returns the remaining words. The next push starts a new utterance, at frame 0."""
        words = self._run(np.empty((0, self._search.num_tokens)) if log_probs is None else log_probs, is_last=True)
        self.score, self._progress = float(self._progress[-1]), np.zeros(5)
        return words

    def _run(self, log_probs: Any, is_last: bool) -> list[Word]:
        search, words = self._search, []
        scores = as_log_probs(log_probs)
        if scores.shape[1] != search.num_tokens:
            raise ValueError(f"expected scores for {search.num_tokens} tokens, not the shape {scores.shape}")
        step = max(1, _TRACEBACK_ROWS // search.beam)
        for start in range(0, max(len(scores), 1), step):
            piece, held = scores[start : start + step], len(self._open_words)
            traceback = np.empty((held + len(piece) * search.beam + 1, _WORD_FIELDS), np.int32)
            traceback[:held], self._progress[2] = self._open_words, held
            state = map(torch.from_numpy, (self._paths, traceback, self._progress))
            _search(torch.from_numpy(piece), *search._arguments, is_last and start + step >= len(scores), *state)
            rows, settled = int(self._progress[2]), int(self._progress[3])
            self._open_words = traceback[settled:rows].copy()
            evidence = traceback[:settled, 4].view(np.float32).tolist()
            for (spelling, first, end), total in zip(traceback[:settled, 1:4].tolist(), evidence, strict=True):
                text, tokens = search._spellings[spelling]
                words.append(Word(text, first, end, math.exp(min(total / len(tokens), 0))))
        return words


def _match(lexicon: Iterable[str], lm: LanguageModel) -> tuple[dict[str, int], int]:
    """The language model's id for each word that it allows, and how many of them share `<unk>`."""
    ids = {word: lm.ids.get(word) for word in lexicon}
    if lacking := [word for word, id in ids.items() if id is None]:
        folded = {word.casefold(): lm.ids[word] for word in sorted(lm.ids, key=lambda w: lm.unigrams[lm.ids[w]])}
        ids |= {word: folded.get(word.casefold()) for word in lacking}
    unknown = sum(id is None for id in ids.values())
    if ids and unknown == len(ids):
        ours, theirs = (", ".join(itertools.islice(words, 3)) for words in (ids, lm.ids))
        raise ValueError(f"no word of the lexicon ({ours}...) is in the language model ({theirs}...)")
    matched = {word: lm.unknown if id is None else id for word, id in ids.items()}
    return {word: id for word, id in matched.items() if id is not None}, max(unknown, 1)


def _flatten(
    spellings: list[tuple[str, Sequence[int]]], num_tokens: int, blank: int, separator: int | None
) -> tuple[Array, Array]:
    """All the spellings' tokens, with the separator after each spelling, and the lengths."""
    lengths = np.array([len(spelling) for _, spelling in spellings])
    tokens = np.fromiter(itertools.chain.from_iterable(spelling for _, spelling in spellings), np.int64)
    ends = np.cumsum(lengths)
    wrong = (tokens < 0) | (tokens >= num_tokens) | (tokens == blank)
    edges = np.concatenate([ends - lengths, ends - 1])[np.tile(lengths > 0, 2)]
    wrong[edges] |= tokens[edges] == separator
    for index in [*np.flatnonzero(lengths == 0)[:1], *np.searchsorted(ends, np.flatnonzero(wrong)[:1], "right")]:
        word, spelling = spellings[index]
        raise ValueError(
            f"the word {word!r} is spelled {list(spelling)}, but a spelling is one or more of the {num_tokens} tokens, "
            "with no blank, and no separator at either end"
        )
    return (tokens, lengths) if separator is None else (np.insert(tokens, ends, separator), lengths + 1)
