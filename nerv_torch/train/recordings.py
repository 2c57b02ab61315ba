"""What a recogniser takes from its corpora before it is trained: its tokens, sample rate and validation data."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TypeVar

from ..data import Reader
from ..data.tokens import Characters, Phones, Subwords, Tokens, normalize_text
from ..io.audio import audio_rate
from ..io.corpus import Utterance
from ..io.lexicon import read_lexicon
from ..io.streams import PathLike, resolve
from ..recipe.builder import RecipeError
from ..recipe.schema import Data

T = TypeVar("T")

_SUBWORDS = 500
_WIDEBAND, _TELEPHONE = 16_000, 8_000


def spread(items: Sequence[T], count: int) -> Sequence[T]:
    """Up to `count` of them, from all over the list."""
    return [items[at * len(items) // count] for at in range(count)] if len(items) > count else items


def choose_tokens(data: Data, base: PathLike, utterances: Sequence[Utterance], known: Tokens | None) -> Tokens:
    """Those that the recipe asks for. If it asks for none, the `known` ones of the model that training starts from.

    Known characters and subwords are made anew if they cannot spell the transcripts.
    """
    texts = [utterance.text for utterance in utterances if utterance.text]
    kind = data.tokens or ("phones" if data.lexicon else known.kind if known else "characters")
    if known and known.kind == kind and not (data.lexicon or data.vocabulary_size):
        characters = {character for text in texts for character in normalize_text(text)} - {" "}
        if kind == "phones" or all(map(known.spell, characters)):
            return known
    if kind == "phones":
        if data.lexicon is None:
            raise RecipeError("data.lexicon: phones need one")
        return Phones(read_lexicon(resolve(data.lexicon, base)))
    if kind == "subwords":
        return Subwords.fit(texts, data.vocabulary_size or (len(known) if isinstance(known, Subwords) else _SUBWORDS))
    return Characters.fit(texts)


def choose_sample_rate(utterances: Sequence[Utterance]) -> int:
    """16 kHz, unless the corpus is of telephone speech, which would leave half of the filter banks empty."""
    rates = []
    for utterance in spread(utterances, 20):
        with contextlib.suppress(ValueError, OSError):  # the first pass names it
            rates.append(audio_rate(utterance.audio))
    return _TELEPHONE if rates and max(rates) <= _TELEPHONE else _WIDEBAND


def hold_out_recordings(reader: Reader, fraction: float) -> tuple[Reader, Reader]:
    """Whole speakers if they come to about that share, as they do not where a few have said most. Else utterances."""
    if len(set(map(reader.speaker, range(len(reader))))) > 1:
        train, valid = reader.hold_out(fraction)
        if fraction / 3 <= len(valid) / len(reader) <= 2 * fraction:
            return train, valid
    return reader.hold_out(fraction, by_speaker=False)
