"""The times of words that are known."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from .. import ops
from ..data.tokens import Tokens, normalize_text
from ..decode import Word
from ..decode.greedy import token_spans
from ..io.lexicon import Lexicon
from .searches import spell, spellings
from .transcript import Frames, widened


class Aligner:
    """Finds a transcript's best CTC path, with each word's first spelling. `lexicon` adds to the model's words."""

    def __init__(self, tokens: Tokens, lexicon: Lexicon | None) -> None:
        self._tokens, self._spellings = tokens, spellings(tokens, lexicon or {})

    def __call__(
        self, pieces: Sequence[Frames], text: str | None, start: float, end: float
    ) -> tuple[list[Word], list[Word]]:
        """The words and the tokens, from the scores of the pieces of the audio from `start` to `end`.

        A token lasts until the next of its word begins. Raises ValueError for a transcript that cannot be aligned.
        """
        if text is None:
            raise ValueError("it has no transcript")
        tokens = self._tokens
        ids, words = tokens.encode_words(normalize_text(text).split(), self._spell)
        if not ids:
            return [], []
        # A piece ends with no separator, so a frame that allows one comes after each.
        gap = np.full((1, len(tokens)), -math.inf, np.float32)
        gap[0, [tokens.blank, tokens.separator or tokens.blank]] = 0
        scores = np.concatenate([gap[:0], *(rows for piece in pieces for rows in (piece.log_probs, gap))][:-1] or [gap])
        path, score = ops.ctc_align(torch.from_numpy(scores)[:, None], torch.tensor([ids]), [len(scores)], [len(ids)])
        if not score.isfinite():
            raise ValueError(f"its {len(ids):,} tokens do not fit its {len(scores):,} frames")
        classes = path[:, 0].numpy()
        spans = token_spans(classes, scores[np.arange(len(scores)), classes], tokens.blank)

        offsets = np.cumsum([0, *(len(piece.log_probs) + 1 for piece in pieces)])

        def timed(word: Word) -> Word:
            first, last = np.searchsorted(offsets, [word.start, word.end - 1], "right") - 1
            start, end = (
                pieces[first].seconds(word.start - offsets[first]),
                pieces[last].seconds(word.end - offsets[last]),
            )
            return word._replace(start=start, end=end)

        found, parts = widened([timed(spans.word(*word)) for word in words], start, end), []
        for word, (_, first, last) in zip(found, words, strict=True):
            own = [timed(spans.word(tokens.symbols[ids[at]], at, at)) for at in range(first, last + 1)]
            edges = [word.start, *(token.start for token in own[1:]), word.end]
            parts += [token._replace(start=a, end=b) for token, a, b in zip(own, edges, edges[1:], strict=False)]
        return found, parts

    def _spell(self, word: str) -> list[tuple[int, ...]]:
        return self._spellings.get(word) or spell(self._tokens, word)
