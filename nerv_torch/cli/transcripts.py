"""What `transcribe` and `align` share: finding the utterances, and writing the results."""

from __future__ import annotations

import itertools
import operator
import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from ..infer import Recognizer, Transcript
from ..infer.formats import FORMATS
from ..io.corpus import Utterance, read_corpus
from ..io.source import reason
from ..io.streams import create_file
from ..train.display import Display

# The formats in which a file holds only one recording or utterance: what names the file, and its suffix.
_ONE_EACH = {"srt": ("recording", ".srt"), "textgrid": ("key", ".TextGrid")}


def open_recognizer(model: str, device: str | None, **options: Any) -> Recognizer:
    """With the options that were given. Its warnings are shown as a command's."""
    with warnings.catch_warnings(record=True) as caught:
        given = {name: value for name, value in options.items() if value is not None}
        recognizer = Recognizer(model, device=device or "auto", **given)
    for warning in caught:
        Display().warn(str(warning.message))
    return recognizer


def find_utterances(inputs: Sequence[str], commands: bool) -> list[Utterance]:
    """Those of all the inputs. Where two inputs use the same name, each gets its input's folder before it."""
    corpora = {path: read_corpus(path, commands=commands) for path in inputs}
    for field in "key", "recording":
        counts = Counter(name for corpus in corpora.values() for name in {getattr(u, field) for u in corpus})
        for path, corpus in corpora.items():
            place = "_".join(os.path.normpath(path).split())
            for at, utterance in enumerate(corpus):
                if counts[name := getattr(utterance, field)] > 1:
                    longer = place if Path(place).stem == name and not os.path.isdir(path) else f"{place}/{name}"
                    corpus[at] = (
                        utterance._replace(key=longer) if field == "key" else utterance._replace(recording=longer)
                    )
    return [utterance for corpus in corpora.values() for utterance in corpus]


def in_order(utterances: list[Utterance], format: str, out: str | None) -> list[Utterance]:
    """The order in which this format needs them. Refuses an `out` that does not suit it, before any work is done."""
    if format not in _ONE_EACH:
        if out:
            raise click.UsageError(f"--out is a folder for {' or '.join(_ONE_EACH)} files; {format} is printed")
        return utterances
    name_of = operator.attrgetter(_ONE_EACH[format][0])
    names = {name_of(utterance) for utterance in utterances}
    if len(names) > 1 and not out:
        raise click.UsageError(f"these are {len(names):,} {format} files, so give a folder for them with --out")
    return sorted(utterances, key=lambda utterance: (name_of(utterance), utterance.start))


def write(transcripts: Iterable[Transcript], format: str, out: str | None) -> None:
    """Prints each part at once, or else writes a file for each recording or utterance in the folder `out`."""
    if out is None:
        for part in FORMATS[format](transcripts):
            click.echo(part.encode(errors="surrogateescape"), nl=False)
        return
    field, suffix = _ONE_EACH[format]
    for name, group in itertools.groupby(transcripts, operator.attrgetter(field)):
        # A name comes from the corpus, and must not lead out of the folder.
        path = Path(out, *(part.replace("..", "__") for part in f"{name}{suffix}".split("/")))
        path.parent.mkdir(parents=True, exist_ok=True)
        with create_file(path) as file:
            file.writelines(part.encode(errors="surrogateescape") for part in FORMATS[format](group))


def run_all(
    verb: str, work: Callable[..., Iterator[Transcript]], utterances: list[Utterance], format: str, out: str | None
) -> None:
    """Writes what `work(utterances, on_error)` gives. An utterance that fails is named, and the others go on."""
    failed, seconds, began = 0, 0.0, time.perf_counter()

    def report(error: Exception) -> None:
        nonlocal failed
        failed += 1
        click.echo(f"error: {reason(error)}", err=True)

    def counted() -> Iterator[Transcript]:
        nonlocal seconds
        with Display(quiet=out is None and sys.stdout.isatty()).bar(verb, len(utterances)) as advance:
            for transcript in work(utterances, report):
                seconds += transcript.end - transcript.start
                yield transcript
                advance(1)

    write(counted(), format, out)
    if failed:
        raise click.ClickException(f"could not {verb} {failed:,} of {len(utterances):,} utterance(s)")
    speed = seconds / (time.perf_counter() - began)
    click.echo(f"{len(utterances):,} utterance(s), {seconds:,.1f} s of audio, {speed:,.0f} times real time", err=True)
