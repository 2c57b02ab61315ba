"""The `score` command."""

from __future__ import annotations

import os
import unicodedata

import click
from rich.cells import cell_len

from ..data.tokens import normalize_text
from ..decode.scoring import Errors, aligned_words, error_rates
from ..io import manifest
from ..io.corpus import read_corpus, read_table

_LINE_WIDTH, _MOST_PAIRS = 100, 5


@click.command()
@click.argument("reference", type=click.Path(exists=True))
@click.argument("hypothesis", type=click.Path(exists=True, allow_dash=True))
@click.option("--worst", type=click.IntRange(0), default=5, show_default=True, help="How many utterances to show.")
@click.option("--ignore-case", is_flag=True, help="Count no difference in the case of letters.")
@click.option("--ignore-punctuation", is_flag=True, help="Take the punctuation off both ends of each word.")
def score(reference: str, hypothesis: str, worst: int, ignore_case: bool, ignore_punctuation: bool) -> None:
    """Print word and character error rates, and the utterances with the most errors.

    Each argument is a corpus, or a file of `key words` lines, as `transcribe` prints. HYPOTHESIS may be -, for
    standard input.
    """
    references, hypotheses = (
        {key: _comparable(text, ignore_case, ignore_punctuation) for key, text in _transcripts(path).items()}
        for path in (reference, hypothesis)
    )
    if not any(references.values()):
        raise ValueError(f"{reference} holds no words; each line of a file is a key and then its words")
    if references.keys().isdisjoint(hypotheses):
        theirs = f"has the key {next(iter(hypotheses))!r}" if hypotheses else "is empty"
        raise ValueError(
            f"no utterance is in both: {reference} has the key {next(iter(references))!r}, and {hypothesis} {theirs}. "
            "Each line of a file is a key, white space, and then its words."
        )
    for ours, others, fate in (
        (references, hypotheses, "no hypothesis, and count as deleted"),
        (hypotheses, references, "no reference, and are left out"),
    ):
        if lacking := [key for key in ours if key not in others]:
            click.echo(f"warning: {len(lacking):,} utterance(s) have {fate}, such as {lacking[0]}", err=True)

    rates = error_rates(references, hypotheses)
    wrong = sum(errors.total > 0 for errors in rates.utterances.values())
    click.echo(f"%WER {_summary(rates.words)}\n%CER {_summary(rates.characters)}")
    click.echo(f"%SER {100 * wrong / len(references):.2f} [ {wrong} / {len(references)} ]")
    for key in rates.worst(worst):
        errors = rates.utterances[key]
        click.echo(f"\n{key}: {errors.total} error(s) in {errors.length} word(s)")
        click.echo(_side_by_side(references[key], hypotheses.get(key, "")))


def _transcripts(path: str) -> dict[str, str]:
    if path == "-":
        return read_table("/dev/stdin")
    if not os.path.isdir(path) and not path.lower().removesuffix(".gz").endswith(manifest.SUFFIXES):
        return read_table(path)
    if os.path.isfile(text := os.path.join(path, "text")):  # a Kaldi folder, which need not list any audio
        return read_table(text)
    return {utterance.key: utterance.text for utterance in read_corpus(path) if utterance.text is not None}


def _comparable(text: str, ignore_case: bool, ignore_punctuation: bool) -> str:
    text = normalize_text(text.casefold() if ignore_case else text)
    if not ignore_punctuation:
        return text
    marks = "".join(letter for letter in set(text) if unicodedata.category(letter).startswith("P"))
    return " ".join(filter(None, (word.strip(marks) for word in text.split())))


def _summary(errors: Errors) -> str:
    """As Kaldi's compute-wer prints it."""
    edits = f"{errors.insertions} ins, {errors.deletions} del, {errors.substitutions} sub"
    return f"{errors.rate:.2f} [ {errors.total} / {errors.length}, {edits} ]"


def _side_by_side(reference: str, hypothesis: str) -> str:
    """Pairs of lines with the words in columns, and stars for a missing word: the first few that have errors."""
    pairs = [["", ""]]
    for words in aligned_words(reference, hypothesis):
        width = max(map(cell_len, words))
        if cell_len(pairs[-1][0]) + width > _LINE_WIDTH:
            pairs.append(["", ""])
        for side, word in enumerate(words):
            pairs[-1][side] += " " + (word + " " * (width - cell_len(word)) if word else "*" * width)
    shown = [f"  ref:{above.rstrip()}\n  hyp:{below.rstrip()}" for above, below in pairs if above != below]
    return "\n".join(shown[:_MOST_PAIRS] + ["  ..."] * (len(shown) > _MOST_PAIRS))
