"""The `forward` command: from a table or a data folder, through a model, to a Kaldi archive."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from ..data import DataError, TableReader
from ..devices import memory_note
from ..infer.predictor import OUTPUTS, Output, Predictor
from ..io import KaldiWriter, read_features
from ..io.data_folder import find_tables
from ..io.kaldi import Commands
from ..io.source import Array
from ..io.streams import protect_inputs
from ..layers import PRECISIONS
from ..model import load_model, storage
from ..model.kaldi_folder import PREPARED_FEATURES
from ..train.display import Display
from . import options


@click.command()
@click.argument("model", type=click.Path(exists=True))
@click.argument("input")
@click.argument("wspecifier")
@click.option("--output", type=click.Choice(OUTPUTS), default="loglikes", show_default=True)
@options.transform
@options.counts
@options.recipe
@click.option("--prepared", is_flag=True, help="INPUT has been through the CMVN and deltas of a Kaldi model.")
@click.option("--utt2spk", type=options.FILE, help="The speakers, for a model with speaker CMVN.")
@click.option("--cmvn", metavar="RSPECIFIER", help="Their statistics.  [default: computed from INPUT]")
@click.option("--other-input", "others", metavar="RSPECIFIER", multiple=True, help="The next input, such as i-vectors.")
@click.option("--allow-scp-commands", is_flag=True, help="Run the commands that an scp file holds.")
@click.option("--precision", type=click.Choice(list(PRECISIONS)), default="fp32", show_default=True)
@options.device
@protect_inputs()
def forward(
    model: str,
    input: str,
    wspecifier: str,
    output: Output,
    feature_transform: str | None,
    class_frame_counts: str | None,
    recipe: str | None,
    prepared: bool,
    allow_scp_commands: bool,
    precision: str,
    device: str | None,
    **tables: Any,
) -> None:
    """Write a model's output for each utterance.

    MODEL is a run's folder, a model file, a .nerv file or a Kaldi nnet1 model. INPUT is a Kaldi data folder, an
    rspecifier or htk:SCRIPT.
    """
    if recipe and (Path(model).is_dir() or storage.is_container(model)):
        raise ValueError(f"{model} holds its own wiring and transforms, so it takes no --recipe")
    loaded = load_model(model, recipe, feature_transform, class_frame_counts, prepared=prepared)
    predictor = _Predictor(loaded, output, device=device or "auto", precision=precision)
    commands: Any = "all" if allow_scp_commands else "specifier"
    utterances, frames = _write_outputs(predictor, input, wspecifier, commands=commands, **tables)
    click.echo(f"wrote {output} for {utterances:,} utterances, {frames:,} frames", err=True)


class _Predictor(Predictor):
    """Names the utterance for which memory ran out."""

    def map(self, utterances: Iterable[Sequence[Any]]) -> Iterator[tuple[str, Array]]:
        pending: deque[tuple[int, str]] = deque()  # the frames and key of each that has been read, but not written
        reading: str | None = None

        def read() -> Iterator[Sequence[Any]]:
            nonlocal reading
            reading = "the first utterance"
            for utterance in utterances:
                pending.append((len(utterance[1]), utterance[0]))
                reading = None
                yield utterance
                reading = f"the utterance after {utterance[0]}"
            reading = None

        def note() -> str:
            if reading or not pending:
                return f"It was reading {reading or 'the input'}."
            frames, key = max(pending)
            return (
                f"The longest utterance at hand was {key}, with {frames:,} frames. Split it, or try another --device."
            )

        with memory_note(note):
            for result in super().map(read()):
                pending.popleft()
                yield result


def _write_outputs(
    predictor: Predictor,
    source: str,
    wspecifier: str,
    *,
    utt2spk: str | None = None,
    cmvn: str | None = None,
    others: Sequence[str] = (),
    commands: Commands = "specifier",
) -> tuple[int, int]:
    """Returns how many utterances and frames it wrote. `others` are the tables of the graph's further inputs."""
    writer, needs_speaker = KaldiWriter(wspecifier), predictor.model.transforms.needs_speaker
    if cmvn and not needs_speaker:
        raise ValueError("the model has no speaker CMVN to use --cmvn; to apply it first, read 'ark:apply-cmvn ... |'")
    if os.path.isdir(source):
        folder = find_tables(source)
        source, utt2spk, cmvn = folder.feats, utt2spk or folder.utt2spk, cmvn or folder.cmvn
    elif ":" not in source:
        raise ValueError(f"{source} is neither a data folder nor an rspecifier such as scp:feats.scp or ark:feats.ark")
    if needs_speaker and not (utt2spk or cmvn):
        raise DataError(
            "the model removes each speaker's mean, so it needs a data folder with utt2spk, or --utt2spk or --cmvn. "
            f"A Kaldi model does so if the cmvn_opts beside it say so. {PREPARED_FEATURES}"
        )

    utterances: Iterator[Sequence[Any]]
    if needs_speaker or others:
        if len(others) != len(predictor.per_sequence) - 1:
            raise ValueError(
                f"the model takes {len(predictor.per_sequence)} input(s), not {1 + len(others)}; "
                "give each after the first as --other-input"
            )
        slots = {str(port): table for port, table in enumerate([source, *others], 1)}
        vectors = {slot: slots.pop(slot) for slot, one in zip([*slots], predictor.per_sequence, strict=True) if one}
        speakers: dict[str, Any] = {"utt2spk": utt2spk, "cmvn": cmvn} if needs_speaker or vectors else {}
        reader = TableReader(slots, per_utterance=vectors, commands=commands, **speakers)
        utterances, total = _joined(reader, needs_speaker), len(reader)
    else:
        utterances, total = read_features(source, commands=commands), None

    count = frames = 0
    with writer, Display().bar("forward", total) as advance:
        for key, output in predictor.map(utterances):
            writer.write(key, output)
            count, frames = count + 1, frames + len(output)
            advance(1)
        if not count:
            raise DataError(f"{source} holds no utterances")
    return count, frames


def _joined(reader: TableReader, needs_speaker: bool) -> Iterator[Sequence[Any]]:
    for index, key in enumerate(reader.keys):
        slots = reader[index]
        features, *others = (slots[port] for port in sorted(slots, key=int))
        yield key, features, reader.cmvn(index, "1") if needs_speaker and len(features) else None, others
