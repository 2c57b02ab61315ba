"""An n-gram language model, in the tables that the search reads."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from ..io.arpa import Arpa, Ngrams, read_arpa
from ..io.streams import PathLike
from ..ops._library import kernel

_TABLES = "Tensor ngrams, Tensor histories, int vocabulary"
_build = kernel(
    "ngram_build",
    "Tensor?[] words, Tensor?[] scores, int vocabulary, Tensor(a!) ngrams, Tensor(b!) histories, Tensor(c!) states",
)
_score = kernel("ngram_score", f"{_TABLES}, int[] words, Tensor(a!) out")

_LOG10_OF_ZERO = -99.0  # as ARPA files write it
_MARKS = ("<s>", "</s>", "<unk>")


class LanguageModel:
    """A back-off n-gram model of any order, from `arpa`, which `io.arpa.read_arpa` gives.

    It takes about 27 bytes for each n-gram, and threads may share it.

    Attributes:
        ids: each word's id, without the three marks below.
        start, end, unknown: the ids of `<s>`, `</s>` and `<unk>`, in either case, or None.
        unigrams: each id's natural log-probability with no history.
    """

    def __init__(self, arpa: Arpa) -> None:
        marks = {word.lower(): id for id, word in enumerate(arpa.words) if word.lower() in _MARKS}
        self.start, self.end, self.unknown = map(marks.get, _MARKS)
        self.ids = {word: id for id, word in enumerate(arpa.words) if word.lower() not in _MARKS}
        self.order = len(arpa.ngrams)
        words = [torch.from_numpy(ngrams.words) for ngrams in arpa.ngrams]
        scores = [
            torch.from_numpy(ngrams.scores).clamp_min(_LOG10_OF_ZERO).mul_(math.log(10)) for ngrams in arpa.ngrams
        ]
        _check_ids(arpa)
        self.unigrams = scores[0][:, 0].numpy()

        vocabulary, counts = len(arpa.words), [len(ids) for ids in words]
        states, spare = torch.zeros((), dtype=torch.int64, device="cpu"), 64 * self.order
        while not states:  # a pruned model may lack the start of an n-gram, and that is then added
            slots = 3 * sum(counts[1:]) // 2 + spare
            if vocabulary + slots >= 2**31:
                raise ValueError(f"the language model has {sum(counts):,} n-grams, which is over the limit")
            ngrams = torch.from_numpy(np.full((vocabulary + slots, 4), -1, np.int32))
            histories = torch.from_numpy(np.empty((sum(counts[:-1]) + spare, 2), np.int32))
            _build(words, scores, vocabulary, ngrams, histories, states)
            spare = 2 * spare + sum(counts) // 4
        self.tables = ngrams, histories[: int(states)].clone(), vocabulary  # see csrc/decode/ngram.h

    @classmethod
    def load(cls, path: PathLike) -> LanguageModel:
        """Reads the ARPA file at `path`, plain or gzipped."""
        return cls(read_arpa(path))

    @classmethod
    def free(cls) -> LanguageModel:
        """One that has no words but `<unk>`, which costs nothing."""
        return cls(Arpa(["<unk>"], [Ngrams(np.zeros((1, 1), np.int32), np.zeros((1, 2), np.float32))]))

    def log_probability(self, sentence: Sequence[str]) -> float:
        """The natural log-probability of `sentence` and then `</s>`, after `<s>`. Unknown words count as `<unk>`."""
        ids = [self.ids.get(word, self.unknown) for word in sentence]
        if None in ids:
            return -math.inf
        ids = [id for id in [self.start, *ids, self.end] if id is not None]
        scores = torch.empty(len(ids), dtype=torch.float32, device="cpu")
        _score(*self.tables, ids, scores)
        return float(scores[self.start is not None :].double().sum())


def _check_ids(arpa: Arpa) -> None:
    """The kernels trust them, and an `Arpa` need not come from a file."""
    if not arpa.ngrams or not np.array_equal(arpa.ngrams[0].words, np.arange(len(arpa.words))[:, None]):
        raise ValueError("the unigrams must list the words in their order")
    for order, (words, scores) in enumerate(arpa.ngrams, 1):
        if words.shape != (len(scores), order) or scores.shape[1:] != (2,):
            raise ValueError(f"the {order}-grams have words {words.shape} and scores {scores.shape}")
        if words.size and not 0 <= words.min() <= words.max() < len(arpa.words):
            raise ValueError(f"a word of the {order}-grams is outside [0, {len(arpa.words)})")
