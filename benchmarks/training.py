"""Whole epochs of the example recipes, from ark files of generated frames, against bare steps."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

import nerv_torch as nt
from nerv_torch.train import Model, Recipe, Trainer
from nerv_torch.train.synthetic import write_corpus

from ._steps import time_peers
from .dnn import stack
from .harness import Bench

AN4, SWITCHBOARD = (Path(__file__).parents[1] / f"examples/{corpus}/dnn.toml" for corpus in ("an4", "swb"))
SPEAKERS, FRAMES, CLASSES = 20, 300, 3001  # one speaker is held out


class Run(NamedTuple):
    step: float  # microseconds
    seconds: float  # of the whole command: with the start, the check of the data, validation and the checkpoint
    megabytes: float  # its peak host memory


def generate(folder: Path, frames: int) -> None:
    utterances = -(-frames // ((SPEAKERS - 1) * FRAMES))
    write_corpus(folder, speakers=SPEAKERS, utterances=utterances, frames=FRAMES, dim=39, classes=CLASSES)


def train(folder: Path, settings: list[str]) -> Run:
    command = [sys.executable, "-m", "nerv_torch", "train", SWITCHBOARD, "--data", folder, "--out", folder / "run"]
    began = time.perf_counter()
    process = subprocess.Popen([*command, *(f"--set={setting}" for setting in settings)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    record = json.loads((folder / "run/metrics.jsonl").read_text())
    return Run(
        1e6 * Recipe.load(SWITCHBOARD).train.batch_size / record["frames_per_second"], seconds, usage.ru_maxrss / 1e3
    )


def bare_step(bench: Bench, model: Model, recipe: Recipe) -> float:
    """With a batch that is already in the network's inputs."""
    options = recipe.train
    net = nt.Network(model.build(), model.params, options.batch_size, 1, bench.device, recipe.precision)
    net.inputs[0].normal_()
    net.inputs[1].random_(len(model.class_counts))
    rule = nt.SGD(0.01, options.momentum, options.wcost)
    for _ in range(3):
        net.train_step(net.inputs, rule)
    return bench.time(lambda: net.train_step(net.inputs, rule), seconds=0.3)


def an4(bench: Bench) -> None:
    """The AN4 recipe's bare step against PyTorch's, and its second epoch, where reading so small a corpus shows."""
    if not bench.wants(name := "AN4 DNN, fp32"):
        return
    corpus = "{feats='scp:feats.scp', labels='ark:labels.ark', utt2spk='utt2spk'}"
    recipe = Recipe.load(AN4, [f"data.train={corpus}", "schedule.max_iter=2", f"device={bench.device}"])
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(scratch, speakers=74 if bench.cuda else 7, utterances=13, frames=267, classes=336)
        trainer = Trainer(recipe, Path(scratch, "run"), data=scratch, quiet=True)
        with bench.alone():
            model = trainer.run()
    rate, batch = trainer.history[-1]["frames_per_second"], recipe.train.batch_size
    peers, _ = time_peers(bench, stack(bench.device, (429, 512, 512, 512, 336), batch, "relu", 0.2), "fp32")
    ours = bare_step(bench, model, recipe)
    rates = {"our step, frames/s": 1e6 * batch / ours, "eager step, frames/s": 1e6 * batch / peers["eager"]}
    bench.table("The AN4 recipe")
    bench.row(name, ours, peers, more={**rates, "our epoch with reading, frames/s": rate})


def switchboard(bench: Bench) -> None:
    frames, precision = (10_000_000, "bf16") if bench.cuda else (11_000, "fp32")
    name = f"Switchboard DNN, {precision}, {frames:,} frames"
    if not bench.wants(name):
        return
    settings = ["schedule.max_iter=1", f"device={bench.device}", f"precision={precision}", f"seed={bench.seed}"]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        written = pool.submit(generate, large, frames)
        generate(small, frames // 10)
        tenth = train(small, settings)
        written.result()
        with bench.alone():
            whole = train(large, settings)
        bare = bare_step(bench, Model.load(large / "run"), Recipe.load(SWITCHBOARD, settings))
    torch.cuda.empty_cache()
    bench.table("A step within a whole epoch of nerv-torch train")
    more: dict[str, float | str] = {
        "whole command, s": whole.seconds,
        "host MB": whole.megabytes,
        "host MB, a tenth of the data": tenth.megabytes,
    }
    bench.row(name, whole.step, {"bare step": bare}, target=0.85 if bench.cuda else None, more=more)


def run(bench: Bench) -> None:
    an4(bench)
    switchboard(bench)
