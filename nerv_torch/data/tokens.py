"""Transcripts as the classes of a recogniser: characters, a lexicon's phones, or sentencepiece's subwords."""

from __future__ import annotations

import abc
import base64
import functools
import io
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import sentencepiece

from ..io.lexicon import SEPARATOR, Lexicon
from .reader import DataError

BLANK = "<blank>"
WORD_START = "\u2581"  # sentencepiece's mark

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u00ad"))  # a byte order mark and a soft hyphen
_SAMPLED_TEXTS = 1_000_000  # at most this many transcripts choose the subwords


def normalize_text(text: str) -> str:
    """In Unicode's form NFC, with one space between words. Case and punctuation stay."""
    return " ".join(unicodedata.normalize("NFC", text if text.isascii() else text.translate(_INVISIBLE)).split())


class UnknownError(DataError):
    """A transcript cannot be written in the tokens. `unknown` holds the words or characters that they lack."""

    def __init__(self, what: str, unknown: Sequence[str]) -> None:
        super().__init__(what, unknown)
        self.what, self.unknown = what, list(dict.fromkeys(unknown))

    def __str__(self) -> str:
        return f"unknown {self.what}{'s' * (len(self.unknown) > 1)} {', '.join(map(repr, self.unknown))}"


class Word(NamedTuple):
    """A word, and the positions of its first and last token."""

    text: str
    first: int
    last: int


class Tokens(abc.ABC):
    """The classes of a recogniser. Class 0 is CTC's blank.

    Attributes:
        symbols: each class's name.
        separator: the class that comes between words, or None if a word's first token marks it instead.
        lexicon: the pronunciations that phones come from.
    """

    kind: ClassVar[str]
    blank: ClassVar[int] = 0
    separator: ClassVar[int | None] = 1
    symbols: list[str]
    lexicon: Lexicon | None = None

    def __len__(self) -> int:
        return len(self.symbols)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokens) and self.state() == other.state()

    @abc.abstractmethod
    def spell(self, word: str) -> list[tuple[int, ...]]:
        """Every way to write one normalised word, with no separator; none if it cannot be written."""

    @abc.abstractmethod
    def state(self) -> dict[str, Any]:
        """Plain data, fit for JSON, from which `from_state` makes these tokens again."""

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> Tokens:
        try:
            if state["kind"] == Characters.kind:
                return Characters(state["characters"])
            if state["kind"] == Phones.kind:
                return Phones({word: [tuple(way.split()) for way in ways] for word, ways in state["lexicon"].items()})
            if state["kind"] == Subwords.kind:
                return Subwords(base64.b64decode(state["model"]))
        except (KeyError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise DataError(f"the stored tokens are corrupt ({error!r})") from None
        raise DataError(f"the stored tokens are of the unknown kind {state['kind']!r}")

    def encode(self, text: str) -> list[int]:
        """The classes of a transcript, with each word's first spelling. Raises `UnknownError`."""
        try:
            return self.encode_words(normalize_text(text).split(), self.spell)[0]
        except UnknownError as error:
            raise self._unknown(error.unknown) from None

    def encode_words(
        self, words: Sequence[str], spell: Callable[[str], Sequence[Sequence[int]]]
    ) -> tuple[list[int], list[Word]]:
        """The classes of `words`, each in the first spelling that `spell` gives, and where each word lies in them."""
        spellings, ids, places = [spell(word) for word in words], list[int](), []
        if not all(spellings):
            raise UnknownError("word", [word for word, ways in zip(words, spellings, strict=True) if not ways])
        for word, ways in zip(words, spellings, strict=True):
            if ids and self.separator is not None:
                ids.append(self.separator)
            places.append(Word(word, len(ids), len(ids) + len(ways[0]) - 1))
            ids += ways[0]
        return ids, places

    def words(self, ids: Sequence[int]) -> list[Word]:
        """The words of classes in which blanks and repeats are already collapsed."""
        ids = [int(id) for id in ids]
        runs = (
            list(run)
            for gap, run in itertools.groupby(range(len(ids)), lambda at: ids[at] == self.separator)
            if not gap
        )
        return [Word(self._join(ids[run[0] : run[-1] + 1]), run[0], run[-1]) for run in runs]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `words`."""
        return " ".join(word.text for word in self.words(ids))

    def _join(self, ids: Sequence[int]) -> str:
        return unicodedata.normalize("NFC", "".join(self.symbols[id] for id in ids))

    def _unknown(self, words: Sequence[str]) -> UnknownError:
        return UnknownError("character", [letter for word in words for letter in word if not self.spell(letter)])


class Characters(Tokens):
    """A class for each of `characters`, which are code points, after the blank and the space."""

    kind = "characters"

    def __init__(self, characters: Iterable[str]) -> None:
        self.symbols = [BLANK, " ", *characters]
        self._ids = {symbol: id for id, symbol in enumerate(self.symbols)}
        if len(self._ids) != len(self.symbols) or any(len(symbol) != 1 for symbol in self.symbols[2:]):
            raise ValueError("expected single characters other than the space, each once")

    @classmethod
    def fit(cls, texts: Iterable[str]) -> Characters:
        """The characters that `texts` use, in Unicode's order."""
        return cls(sorted(_characters(texts)))

    def spell(self, word: str) -> list[tuple[int, ...]]:
        try:
            return [tuple(map(self._ids.__getitem__, word))]
        except KeyError:
            return []

    def state(self) -> dict[str, Any]:
        return {"kind": self.kind, "characters": "".join(self.symbols[2:])}


class Phones(Tokens):
    """A class for each token of a lexicon, after the blank and the word separator."""

    kind = "phones"
    lexicon: Lexicon

    def __init__(self, lexicon: Lexicon) -> None:
        if empty := [word for word, ways in lexicon.items() if not ways or not all(ways)]:
            raise ValueError(f"the lexicon has no pronunciation of {empty[0]!r}")
        self.lexicon = lexicon
        phones = {phone for ways in lexicon.values() for way in ways for phone in way}
        self.symbols = [BLANK, SEPARATOR, *sorted(phones - {SEPARATOR})]
        self._ids = {symbol: id for id, symbol in enumerate(self.symbols)}

    def spell(self, word: str) -> list[tuple[int, ...]]:
        return [tuple(map(self._ids.__getitem__, way)) for way in self.lexicon.get(word, ())]

    def state(self) -> dict[str, Any]:
        return {"kind": self.kind, "lexicon": {word: list(map(" ".join, ways)) for word, ways in self.lexicon.items()}}

    @functools.cached_property
    def _words(self) -> dict[tuple[str, ...], str]:
        """Of homophones, one whose first pronunciation this is, since training uses that; then the earliest."""
        ranked = [(rank, way, word) for word, ways in self.lexicon.items() for rank, way in enumerate(ways)]
        return {way: word for _, way, word in sorted(ranked, key=lambda entry: entry[0])[::-1]}

    def _join(self, ids: Sequence[int]) -> str:
        phones = tuple(self.symbols[id] for id in ids)
        return self._words.get(phones) or "_".join(phones)

    def _unknown(self, words: Sequence[str]) -> UnknownError:
        return UnknownError("word", words)


class Subwords(Tokens):
    """The pieces of a sentencepiece `model`, as `fit` makes it. Its unknown piece serves as the blank."""

    kind = "subwords"
    separator = None

    def __init__(self, model: bytes) -> None:
        self._model, self._pieces = model, sentencepiece.SentencePieceProcessor(model_proto=model)
        if self._pieces.unk_id() != self.blank:
            raise ValueError("a sentencepiece model must have its unknown piece at 0")
        self.symbols = [BLANK, *map(self._pieces.id_to_piece, range(1, len(self._pieces)))]

    @classmethod
    def fit(cls, texts: Iterable[str], size: int) -> Subwords:
        """A unigram model of `size` classes, or of as many as `texts` can fill. Each of their characters is one."""
        texts = [text for text in map(normalize_text, texts) if text]
        characters = _characters(texts)
        if size < (least := len(characters | {WORD_START}) + 1):
            raise DataError(f"the transcripts' characters need {least} subwords or more, not {size}")
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*texts[:: -(-len(texts) // _SAMPLED_TEXTS)], " ".join(sorted(characters))]),
            model_writer=model,
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            required_chars="".join(sorted(characters)),
            normalization_rule_name="identity",
            max_sentence_length=1 << 30,
            bos_id=-1,
            eos_id=-1,
            unk_piece="<\u2047>",  # a transcript's own <unk> is then text like any other
            num_threads=1,  # the pieces depend on the order of its sums
            minloglevel=2,
        )
        return cls(model.getvalue())

    def spell(self, word: str) -> list[tuple[int, ...]]:
        ids = tuple(self._pieces.encode(word))
        return [] if not ids or self.blank in ids else [ids]

    def state(self) -> dict[str, Any]:
        return {"kind": self.kind, "model": base64.b64encode(self._model).decode()}

    def words(self, ids: Sequence[int]) -> list[Word]:
        starts = [at for at, id in enumerate(ids) if not at or self.symbols[id].startswith(WORD_START)]
        spans = itertools.pairwise([*starts, len(ids)])
        words = (Word(self._join(ids[first:end]).removeprefix(WORD_START), first, end - 1) for first, end in spans)
        return [word for word in words if word.text]


def _characters(texts: Iterable[str]) -> set[str]:
    characters: set[str] = set()
    for text in texts:
        characters.update(normalize_text(text))
    if not characters:
        raise DataError("the transcripts are all missing or empty")
    return characters - {" "}
