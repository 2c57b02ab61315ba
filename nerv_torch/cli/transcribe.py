"""The `transcribe` and `align` commands."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import select
import sys
from collections.abc import Iterator
from typing import Any

import click
import numpy as np

from ..decode import Word, ctc_search
from ..infer import Recognizer, Transcript
from ..io.audio import audio_blocks
from ..io.corpus import Utterance
from ..io.source import Array
from ..io.streams import protect_inputs
from . import options, transcripts

_STDIN = "stdin"  # its key
_BLOCK_SECONDS, _MOST_BLOCKS = 0.08, 25  # of live audio


@click.command()
@click.argument("model", type=click.Path(exists=True))
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(exists=True, allow_dash=True))
@click.option("--lm", type=options.FILE, help="An n-gram language model, as an ARPA file.")
@click.option("--lexicon", type=options.FILE, help="The words to find.  [default: the model's own, or those of --lm]")
@click.option("--format", type=click.Choice(["text", "json", "ctm", "srt"]), default="text", show_default=True)
@click.option("--out", metavar="DIR", help="For srt: write a file for each recording there.")
@click.option("--greedy", is_flag=True, help="Take each frame's best token, even if the model has a lexicon.")
@click.option("--beam", type=int, help=f"The most paths that the search keeps.  [default: {ctc_search.BEAM}]")
@click.option("--threshold", type=float, help=f"How far a path may fall behind.  [default: {ctc_search.THRESHOLD:g}]")
@click.option("--lm-weight", type=float, help=f"The factor on --lm's natural logs.  [default: {ctc_search.LM_WEIGHT}]")
@click.option(
    "--word-score",
    type=float,
    help=f"A word's bonus.  [default: {ctc_search.WORD_SCORE:g} with --lm, else {ctc_search.WORD_SCORE_WITHOUT_LM}]",
)
@click.option("--raw-rate", type=int, metavar="HZ", help="Standard input is 16-bit mono samples with no header.")
@options.commands
@options.precision
@options.device
@protect_inputs()
def transcribe(
    model: str,
    inputs: tuple[str, ...],
    format: str,
    out: str | None,
    raw_rate: int | None,
    allow_scp_commands: bool,
    **settings: Any,
) -> None:
    """Print the words in recordings, as `key words` lines or with their times.

    MODEL is a run's folder or a model file. An INPUT is an audio file, a folder of them, or a corpus. With -, audio is
    read from standard input, and a streaming model transcribes it as it arrives.
    """
    if "-" not in inputs:
        if raw_rate is not None:
            raise click.UsageError("--raw-rate is for standard input, which is the INPUT -")
        utterances = transcripts.in_order(transcripts.find_utterances(inputs, allow_scp_commands), format, out)
        recognizer = transcripts.open_recognizer(model, **settings)
        return transcripts.run_all("transcribe", recognizer.transcribe_all, utterances, format, out)
    if len(inputs) > 1:
        raise click.UsageError("standard input must be the only INPUT")
    transcripts.in_order([Utterance(_STDIN, "-")], format, out)
    transcripts.write([_from_stdin(transcripts.open_recognizer(model, **settings), raw_rate)], format, out)


def _from_stdin(recognizer: Recognizer, raw_rate: int | None) -> Transcript:
    """With a streaming model, its words are a generator that waits for the audio."""
    seconds = _BLOCK_SECONDS if recognizer.streams else 10
    blocks = audio_blocks("-", recognizer.sample_rate, seconds=seconds, raw_rate=raw_rate)
    if not recognizer.streams:
        click.echo("this model reads whole utterances, so the words come when the input ends", err=True)
        return dataclasses.replace(recognizer.transcribe(blocks), key=_STDIN, recording=_STDIN)
    live, transcript = recognizer.stream(), Transcript(_STDIN, _STDIN, 0.0, 0.0)

    def words() -> Iterator[Word]:
        samples = 0
        for block in _as_they_come(blocks):
            samples += len(block)
            transcript.end = round(samples / recognizer.sample_rate, 3)
            yield from live.push(block)
        yield from live.finish()

    transcript.words = words()  # type: ignore[assignment]
    return transcript


def _as_they_come(blocks: Iterator[Array]) -> Iterator[Array]:
    """Joins the blocks that are already waiting, since the model is faster on long ones. Ctrl-C ends the audio."""

    def is_waiting() -> bool:
        with contextlib.suppress(io.UnsupportedOperation):
            return bool(select.select([sys.stdin], [], [], 0)[0])
        return True  # it is no file, but a buffer

    ready: list[Array] = []
    with contextlib.suppress(KeyboardInterrupt):
        for block in blocks:
            ready.append(block)
            if len(ready) == _MOST_BLOCKS or not is_waiting():
                joined, ready = np.concatenate(ready), []
                yield joined
    yield from ready


@click.command()
@click.argument("model", type=click.Path(exists=True))
@click.argument("corpus", type=click.Path(exists=True))
@click.option("--format", type=click.Choice(["ctm", "json", "textgrid"]), default="ctm", show_default=True)
@click.option("--tokens", is_flag=True, help="For ctm: list the tokens, not the words. The other formats have both.")
@click.option("--out", metavar="DIR", help="For textgrid: write a file for each utterance there.")
@click.option("--lexicon", type=options.FILE, help="Pronunciations, which come before the model's own.")
@options.commands
@options.precision
@options.device
@protect_inputs()
def align(
    model: str, corpus: str, format: str, tokens: bool, out: str | None, allow_scp_commands: bool, **settings: Any
) -> None:
    """Print the times of the words and tokens of known transcripts.

    MODEL is a run's folder or a model file. CORPUS may also be one audio file, with NAME.txt beside it.
    """
    utterances = transcripts.in_order(transcripts.find_utterances([corpus], allow_scp_commands), format, out)
    recognizer = transcripts.open_recognizer(model, **settings)

    def work(*arguments: Any) -> Iterator[Transcript]:
        for transcript in recognizer.align_all(*arguments):
            yield dataclasses.replace(transcript, words=transcript.tokens) if tokens and format == "ctm" else transcript

    transcripts.run_all("align", work, utterances, format, out)
