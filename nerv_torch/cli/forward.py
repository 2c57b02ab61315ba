"""The `forward` command: from a table or a data folder, through a model, to a Kaldi archive."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from ..data import DataError, TableReader
from ..data.tagged import WordIds
from ..devices import memory_note
from ..infer.predictor import Predictor
from ..io import KaldiWriter, read_features
from ..io.conll import read_conll
from ..io.data_folder import find_tables
from ..io.kaldi import Commands
from ..io.source import Array
from ..io.streams import create_file, protect_inputs
from ..layers import SparseAffineLayer
from ..layers.trellis import SequenceLossLayer
from ..model import load_model, storage
from ..model.graph import consumers
from ..model.heads import OUTPUTS, Output, main_head
from ..model.kaldi_folder import PREPARED_FEATURES
from ..train.display import Display
from . import options


@click.command()
@click.argument("model", type=click.Path(exists=True))
@click.argument("input")
@click.argument("wspecifier")
@click.option("--output", type=click.Choice(OUTPUTS), help="[default: loglikes, or the path of a ctc or crf model]")
@options.transform
@options.counts
@options.recipe
@click.option("--prepared", is_flag=True, help="INPUT has been through the CMVN and deltas of a Kaldi model.")
@click.option("--utt2spk", type=options.FILE, help="The speakers, for a model with speaker CMVN.")
@click.option("--cmvn", metavar="RSPECIFIER", help="Their statistics.  [default: computed from INPUT]")
@click.option("--other-input", "others", metavar="RSPECIFIER", multiple=True, help="The next input, such as i-vectors.")
@options.commands
@options.precision
@options.device
@protect_inputs()
def forward(
    model: str,
    input: str,
    wspecifier: str,
    output: Output | None,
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
    rspecifier or htk:SCRIPT. A tagger takes conll:FILE, and writes a file, or -, with its tags as one more column.
    """
    if recipe and (Path(model).is_dir() or storage.is_container(model)):
        raise ValueError(f"{model} holds its own wiring and transforms, so it takes no --recipe")
    loaded = load_model(model, recipe, feature_transform, class_frame_counts, prepared=prepared)
    has_paths = loaded.tags or isinstance(main_head(loaded.build()).loss, SequenceLossLayer)
    output = output or ("path" if has_paths else "loglikes")
    predictor = _Predictor(loaded, output, device=device or "auto", precision=precision)
    if input.startswith("conll:"):
        if not loaded.tags or output != "path":
            raise ValueError("a CoNLL file needs a model that was trained on one, and --output path")
        utterances, rows = _write_tags(predictor, input.removeprefix("conll:"), wspecifier)
    else:
        commands: Any = "all" if allow_scp_commands else "specifier"
        utterances, rows = _write_outputs(predictor, input, wspecifier, commands=commands, **tables)
    click.echo(
        f"wrote {output} for {utterances:,} utterances, {rows:,} {'ids' if output == 'path' else 'frames'}", err=True
    )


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
        is_sparse = any(isinstance(layer, SparseAffineLayer) for layer, _ in consumers(predictor.model.build(), 1))
        utterances, total = read_features(source, commands=commands, kind="posterior" if is_sparse else "auto"), None

    count = frames = 0
    with writer, Display().bar("forward", total) as advance:
        for key, output in predictor.map(utterances):
            writer.write(key, output)
            count, frames = count + 1, frames + len(output)
            advance(1)
        if not count:
            raise DataError(f"{source} holds no utterances")
    return count, frames


def _write_tags(predictor: Predictor, source: str, destination: str) -> tuple[int, int]:
    """Writes each word's line with its tag after it, as conlleval reads them. Returns how many sentences and words."""
    model, count, words = predictor.model, 0, 0
    ids, names = WordIds(model.vocabulary or ()), model.tags or ()
    read, written = itertools.tee(read_conll(source, model.word_column, tagged=False))
    paths = predictor.map((f"{source}:{sentence.line}", ids(sentence.words)) for sentence in read)
    with contextlib.nullcontext(sys.stdout.buffer) if destination == "-" else create_file(destination) as file:
        for (_, path), sentence in zip(paths, written, strict=True):
            for line, tag in zip(sentence.lines, path, strict=True):
                separator = "\t" if "\t" in line else " "
                file.write(f"{line}{separator}{names[tag]}\n".encode())
            file.write(b"\n")
            count, words = count + 1, words + len(path)
        if not count:
            raise DataError(f"{source} holds no sentences")
    return count, words


def _joined(reader: TableReader, needs_speaker: bool) -> Iterator[Sequence[Any]]:
    for index, key in enumerate(reader.keys):
        slots = reader[index]
        features, *others = (slots[port] for port in sorted(slots, key=int))
        yield key, features, reader.cmvn(index, "1") if needs_speaker and len(features) else None, others
