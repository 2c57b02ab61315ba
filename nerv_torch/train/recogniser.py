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
_EPOCHS = 25  # a small corpus is used several times in each of about this many, since each ends with a checkpoint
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


class _Tier(NamedTuple):
    """The model and its regularisation, for corpora of `hours` or more."""

    hours: float
    bins: int
    width: int  # of the convolutions along time
    cells: int  # of one direction of an LSTM
    depth: int  # the LSTM layers
    dropout: float
    lrate: float
    weight_decay: float


_TIERS = (
    _Tier(0, 40, 192, 128, 1, 0.3, 0.0025, 0.3),
    _Tier(4, 64, 256, 256, 2, 0.2, 0.002, 0.1),
    _Tier(30, 80, 384, 384, 4, 0.1, 0.0015, 0.05),
)


def _layers(size: Size, tier: _Tier, streaming: bool) -> list[Table]:
    block: list[Table] = [{"type": "tdnn", "dim_out": tier.width}, {"type": "relu"}, {"type": "layer_norm"}]
    masks = {"freq_width": tier.bins // 8, "time_masks": min(max(round(size.longest / 2), 2), 10)}
    lstm: Table = {"dim_out": tier.cells * (2 if streaming else 1), "bidirectional": not streaming, "peepholes": False}
    return [
        {"type": "fbank", "dim_out": tier.bins},
        {"type": "cmvn", "causal": streaming},
        {"type": "spec_augment", **masks, "time_width": 10, "time_share": 0.05},
        # Nine frames are the channels of convolutions along frequency, which serve high and low voices alike.
        {"type": "stack", "length": 9, "start": -4, "stride": 2 if size.is_fast else 3},
        {"type": "conv", "shape": [9, 1, -1], "channels": 32, "kernel": [1, 5], "stride": [1, 2], "padding": [0, 2]},
        {"type": "relu"},
        {"type": "conv", "shape": [32, 1, -1], "channels": 32, "kernel": [1, 3], "stride": [1, 2], "padding": [0, 1]},
        {"type": "relu"},
        {"type": "affine", "dim_out": tier.width},
        {"type": "relu"},
        {"type": "layer_norm"},
        {"repeat": 5, "type": "residual", "layers": [*block, {"type": "dropout", "rate": tier.dropout}]},
        {"type": "lstm", **lstm, **({"num_layers": tier.depth, "dropout": tier.dropout} if tier.depth > 1 else {})},
        {"type": "dropout", "rate": tier.dropout},
        {"type": "affine", "dim_out": "tokens"},
        {"type": "ctc"},
    ]


def sized_recipe(size: Size, *, streaming: bool = False, tuning: bool = False) -> Table:
    """The default recipe, with no corpus named. With `tuning`, it is for the layers and weights of `model.init`.

    The batch grows with the corpus, and the passes over it shrink: 105 passes with batches of a minute for an hour of
    audio, and 35 with batches of seven minutes for 100 hours.
    """
    tier = [tier for tier in _TIERS if tier.hours <= size.hours][-1]
    batch = min(max(6800 * size.hours**0.4, 3000, 400 * size.longest), 48_000)
    passes = max(105 * size.hours**-0.24, _FEWEST_STEPS * batch / (size.hours * 360_000)) / (3 if tuning else 1)
    uses = math.ceil(passes / _EPOCHS) if tier is _TIERS[0] else 1
    return {
        "precision": "tf32",
        "data": {
            "train": {"weight": uses},
            "valid_fraction": float(f"{min(0.05, 2 / size.hours):.2g}"),
            "speeds": [0.9, 1.0, 1.1],
        },
        "model": {} if tuning else {"layers": _layers(size, tier, streaming)},
        "train": {
            "optimizer": {"type": "AdamW", "weight_decay": tier.weight_decay},
            "lrate": tier.lrate / (2 if tuning else 1),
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
