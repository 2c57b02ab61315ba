"""The default recipe: a recogniser of convolutions and LSTMs with CTC, sized to its corpus."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..io.audio import audio_blocks
from ..io.corpus import Utterance, find_splits, read_corpus
from ..io.streams import PathLike
from ..recipe.schema import Recipe, Table, overridden
from .recordings import spread

_SAMPLED_SECONDS = 3600
_EPOCHS = 30  # at most. A small corpus is used several times in each, since an epoch ends with a checkpoint
_FEWEST_STEPS = 1500


class Size(NamedTuple):
    """What the recipe depends on."""

    hours: float
    longest: float  # the seconds that nine utterances in ten do not pass
    is_fast: bool  # whether it has too many characters a second for a stride of 3


def _timed(utterances: Sequence[Utterance]) -> Iterator[tuple[float, int]]:
    """The seconds of each, and the steps that CTC needs for its characters. The first pass names the unreadable."""
    for utterance in utterances:
        with contextlib.suppress(ValueError, OSError):
            blocks, text = audio_blocks(utterance.audio, 8000, utterance.start, utterance.end), utterance.text or ""
            if samples := sum(map(len, blocks)):
                yield samples / 8000, len(text) + sum(a == b for a, b in itertools.pairwise(text))


def measure(utterances: Sequence[Utterance]) -> Size:
    """From about `_SAMPLED_SECONDS` of audio, taken from all over the corpus."""
    first = [seconds for seconds, _ in _timed(spread(utterances, 20))] or [1.0]
    count = max(20, int(_SAMPLED_SECONDS / np.mean(first)))
    seconds, steps = np.array([*_timed(spread(utterances, count))] or [(1.0, 0)]).T
    # A stride of 3 gives 33 steps a second. Nothing must pass that but what no stride can hold, and most need blanks.
    rates = steps / seconds
    is_fast = np.quantile(rates, 0.9) > 21 or ((rates > 32) & (rates <= 50)).any()
    return Size(float(len(utterances) * seconds.mean() / 3600), float(np.quantile(seconds, 0.9)), bool(is_fast))


def _layers(size: Size, streaming: bool) -> list[Table]:
    tier = sum(size.hours >= hours for hours in (4, 30))
    width, cells, depth, dropout = [(256, 128, 2, 0.2), (384, 256, 3, 0.15), (512, 384, 4, 0.1)][tier]
    after: list[Table] = [{"type": "relu"}, {"type": "layer_norm"}, {"type": "dropout", "rate": dropout}]
    lstm = {"type": "lstm", "dim_out": cells * (1 + streaming), "bidirectional": not streaming, "peepholes": False}
    return [
        {"type": "fbank", "dim_out": 40 if tier == 0 else 80},
        {"type": "cmvn", "causal": streaming},
        {"type": "spec_augment"},
        {"type": "tdnn", "dim_out": width, "kernel": 5, "stride": 2 if size.is_fast else 3},
        *after[:2],
        {"repeat": 3, "type": "residual", "layers": [{"type": "tdnn", "dim_out": width, "kernel": 3}, *after]},
        lstm | {"num_layers": depth, "dropout": dropout},
        after[2],
        {"type": "affine", "dim_out": "tokens"},
        {"type": "ctc"},
    ]


def sized_recipe(size: Size, *, streaming: bool = False, tuning: bool = False) -> Table:
    """The default recipe, with no corpus named. With `tuning`, it is for the layers and weights of `model.init`.

    The batch grows with the corpus, and the passes over it shrink: 120 passes with batches of a minute for an hour of
    audio, and 40 with batches of seven minutes for 100 hours.
    """
    frames = size.hours * 360_000
    batch = min(max(6400 * size.hours**0.4, 3000, 400 * size.longest), 48_000)
    passes = max(120 * size.hours**-0.24, _FEWEST_STEPS * batch / frames) / (3 if tuning else 1)
    uses = math.ceil(passes / _EPOCHS) if size.hours < 4 else 1
    return {
        "precision": "tf32",
        "data": {
            "train": {"weight": uses},
            "valid_fraction": float(f"{min(0.05, 2 / size.hours):.2g}"),
            "speeds": [0.9, 1.0, 1.1],
        },
        "model": {} if tuning else {"layers": _layers(size, streaming)},
        "train": {
            "optimizer": {"type": "AdamW", "weight_decay": 0.1},
            "lrate": (0.003 if size.hours < 4 else 0.0015) / (2 if tuning else 1),
            "clip_norm": 1.0,
            "chunk_size": "whole",
            "batch_frames": int(round(batch, -2)),
        },
        "schedule": {"rate": {"type": "one_cycle", "pct_start": 0.15}, "max_iter": math.ceil(passes / uses)},
    }


def corpora_in(data: PathLike) -> Table:
    """The keys `train` and perhaps `valid` of a recipe's data, for the corpus or folder of corpora at `data`."""
    base = data_folder(data)
    parts = zip(("train", "valid"), find_splits(data), strict=True)
    return {name: {"audio": os.path.relpath(path, base)} for name, path in parts if path}


def data_folder(data: PathLike) -> PathLike:
    """Where a recipe's relative paths start: at `data`, or beside it if it is a manifest."""
    return os.path.dirname(data) or "." if os.path.isfile(data) else data


def default_recipe(data: PathLike, overrides: Iterable[str] = (), *, streaming: bool = False) -> Recipe:
    """The recipe of a recogniser for the recordings at `data`.

    Args:
        data: a corpus, or a folder that holds one named `train`, and perhaps `dev` or `valid`.
        overrides: as for `Recipe.load`. With `model.init`, the recipe tunes that model.
        streaming: whether the model must be able to run on audio as it arrives.
    """
    overrides = list(overrides)
    stated = overridden({"model": {}, "data": {}}, [o for o in overrides if o.startswith(("model.init", "data.allow"))])
    tuning = "init" in stated["model"]
    if tuning and streaming:
        raise ValueError("a model that is tuned keeps its layers, so it streams if and only if it did before")
    corpora, commands = corpora_in(data), stated["data"].get("allow_scp_commands") is True
    size = measure(read_corpus(corpora["train"]["audio"], base=data_folder(data), commands=commands))
    table = sized_recipe(size, streaming=streaming, tuning=tuning)
    table["data"] |= corpora | {"train": corpora["train"] | table["data"]["train"]}
    if "valid" in corpora:
        del table["data"]["valid_fraction"]
    return Recipe.from_dict(overridden(table, overrides))
