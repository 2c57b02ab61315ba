"""Whole epochs of a recogniser from AN4's FLAC files: the trainer's, and the same model's in plain PyTorch.

AN4 is looked for in NERV_TEST_DATA. The large corpus lists its training files many times. Neither side keeps any audio.
"""

from __future__ import annotations

import itertools
import json
import math
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import torch

from nerv_torch.io.corpus import Utterance, read_corpus
from nerv_torch.layers.features import FRAME_RATE
from nerv_torch.train import Model, Recipe, Trainer

from . import _recogniser as peer
from ._steps import products_in
from .harness import Bench

RECIPE = Path(__file__).with_name("audio.toml")
LARGE_LAYERS = """[
    {type = "fbank", dim_out = 80}, {type = "cmvn"}, {type = "spec_augment"},
    {type = "tdnn", dim_out = 512, kernel = 5, stride = 3}, {type = "relu"}, {type = "layer_norm"},
    {type = "lstm", dim_out = 512, bidirectional = true, num_layers = 5, dropout = 0.1, peepholes = false},
    {type = "affine", dim_out = "tokens"}, {type = "ctc"}]"""
LARGE = [f"model.layers={LARGE_LAYERS}", "train.batch_frames=48000"]
PEER_BATCHES = 40  # PyTorch is timed on about this many batches of an epoch, drawn at random
AUTOCASTS = {"bf16": {"bf16": torch.bfloat16, "fp16": torch.float16}, "tf32": {"tf32": None}, "fp32": {"fp32": None}}


def _write_manifest(path: Path, utterances: list[Utterance]) -> str:
    path.write_text("".join(json.dumps({"audio_filepath": one.audio, "text": one.text}) + "\n" for one in utterances))
    return f"{{audio = {json.dumps(str(path))}}}"


def _peer_rates(bench: Bench, recipe: Recipe, model: Model, recordings: peer.Recordings) -> dict[str, float]:
    """Frames a second, after a pass over the same batches has started the workers and filled cuDNN's caches."""
    batches = recordings.buckets(recipe.train.batch_frames or 0)[:PEER_BATCHES]
    loader, frames = recordings.loader(batches, bench.cuda), recordings.frames[np.concatenate(batches)].sum()
    module = peer.Recogniser([*model.build().layers.values()], bench.device)
    optimiser, rates = torch.optim.AdamW(module.parameters(), 1e-4, fused=True), {}
    for name, dtype in AUTOCASTS[recipe.precision].items():
        with products_in("tf32" if bench.cuda else "fp32"):
            peer.train(module, optimiser, iter(loader), dtype)
            with bench.alone():
                prefetched = iter(loader)
                first = next(prefetched)  # the wait for it counts for little in a whole epoch
                began = time.perf_counter()
                loss = peer.train(module, optimiser, itertools.chain([first], prefetched), dtype)
                rates[f"PyTorch, {name}"] = frames / (time.perf_counter() - began)
        if not math.isfinite(loss):
            raise AssertionError(f"PyTorch's model diverged in {name}")
    return rates


def compare(bench: Bench, name: str, an4: Path, hours: float | None, settings: list[str]) -> None:
    """With `hours`, the first epoch of a corpus so long. Without, each pass of a second epoch over AN4."""
    corpus = read_corpus(an4 / "train")[:: 1 if bench.cuda else 10]
    frames = np.array([-(-soundfile.info(one.audio).frames // peer.HOP) for one in corpus])
    copies = 1 if hours is None else math.ceil(hours * 3600 * FRAME_RATE / frames.sum())
    with tempfile.TemporaryDirectory() as scratch:
        settings = [*settings, f"device={bench.device}", f"seed={bench.seed}", f"schedule.max_iter={1 if hours else 2}"]
        if hours or not bench.cuda:
            settings.append(f"data.train={_write_manifest(Path(scratch, 'train.jsonl'), corpus * copies)}")
            settings.append(f"data.valid={_write_manifest(Path(scratch, 'valid.jsonl'), corpus[::10])}")
        trainer = Trainer(recipe := Recipe.load(RECIPE, settings), Path(scratch, "run"), data=an4, quiet=True)
        with bench.alone():
            began = time.perf_counter()
            model = trainer.run()
            whole = time.perf_counter() - began
    last = trainer.history[-1]
    if not last["accepted"] or last["train_loss"] is None:
        raise AssertionError(f"{name} diverged, so its updates were skipped")
    assert model.tokens
    transcripts = [np.array(model.tokens.encode(one.text or "")) for one in corpus]
    paths = [str(one.audio) for one in corpus]
    rates = _peer_rates(
        bench, recipe, model, peer.Recordings(paths * copies, transcripts * copies, np.tile(frames, copies))
    )
    total, ours = int(frames.sum()) * copies, last["frames_per_second"]
    more: dict[str, float | str] = {"ours, times real time": ours / FRAME_RATE}
    more |= {"with the first pass, validation and checkpoint": whole} if hours else {}
    peers = {label: total / rate for label, rate in rates.items()}
    bench.row(name, total / ours, peers, target=2 if bench.cuda else None, more=more)


def run(bench: Bench) -> None:
    an4 = Path(os.environ.get("NERV_TEST_DATA", ""), "an4").resolve()
    if not an4.is_dir():
        return print("the epochs from audio are left out, because NERV_TEST_DATA does not hold an4")
    bench.table("An epoch from audio files, in seconds")
    cases = [(f"AN4, {precision}", None, [f"precision={precision}"]) for precision in ("tf32", "bf16")]
    cases += [("100 hours, 5 x 512 BLSTM, bf16", 100.0, [*LARGE, "precision=bf16"])]
    for name, hours, settings in cases if bench.cuda else [("a tenth of AN4, fp32", None, ["precision=fp32"])]:
        if bench.wants(name):
            compare(bench, name, an4, hours, settings)
