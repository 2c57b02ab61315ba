"""Pronunciation lexicons: a word and its tokens on each line."""

from __future__ import annotations

import re
import sys
import unicodedata

from .source import FormatError
from .streams import PathLike, line_error, open_file, text_lines

Lexicon = dict[str, list[tuple[str, ...]]]

SEPARATOR = "|"

_VARIANT = re.compile(r"(?<=.)\(\d+\)$")
_PROBABILITY = re.compile(r"\d*\.\d+(e-?\d+)?")
_COMMENT = re.compile(r"^;;;.*|\s#\s.*")  # both are CMUdict's


def read_lexicon(path: PathLike) -> Lexicon:
    """Each word's pronunciations, in the file's order and in Unicode's form NFC. The file may be gzipped.

    Another pronunciation repeats the word, with or without `(2)`. These are left out: CMUdict's comments, the
    probabilities that Kaldi's `lexiconp.txt` has after the word, and the `|` that ends each of flashlight's spellings.
    """
    lexicon: Lexicon = {}
    with open_file(path) as source:
        for number, line in text_lines(source, errors="strict"):
            if not (fields := _COMMENT.sub("", unicodedata.normalize("NFC", line)).split()):
                continue
            word, *tokens = fields
            while tokens and _PROBABILITY.fullmatch(tokens[0]):
                del tokens[0]
            if tokens[-1:] == [SEPARATOR]:
                del tokens[-1]
            if not tokens:
                raise line_error(source, number, f"expected a word and its tokens between spaces, not only {word!r}")
            known, spelling = lexicon.setdefault(_VARIANT.sub("", word), []), tuple(map(sys.intern, tokens))
            if spelling not in known:
                known.append(spelling)
    if not lexicon:
        raise FormatError(f"{path}: the lexicon has no words")
    return lexicon
