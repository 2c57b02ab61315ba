"""One whole epoch of `nerv-torch train` on the Switchboard recipe, from ark files, against the bare step's rate."""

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
from nerv_torch.train import Model, Recipe
from nerv_torch.train.synthetic import write_corpus

from .harness import Bench

RECIPE = Path(__file__).parents[1] / "examples/swb/dnn.toml"
SPEAKERS, FRAMES, CLASSES = 20, 300, 3001  # one speaker is held out


class Run(NamedTuple):
    step: float  # microseconds
    seconds: float  # of the whole command: with the start, the check of the data, validation and the checkpoint
    megabytes: float  # its peak host memory


def generate(folder: Path, frames: int) -> None:
    utterances = -(-frames // ((SPEAKERS - 1) * FRAMES))
    write_corpus(folder, speakers=SPEAKERS, utterances=utterances, frames=FRAMES, dim=39, classes=CLASSES)


def train(folder: Path, settings: list[str]) -> Run:
    command = [sys.executable, "-m", "nerv_torch", "train", RECIPE, "--data", folder, "--out", folder / "run"]
    began = time.perf_counter()
    process = subprocess.Popen([*command, *(f"--set={setting}" for setting in settings)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    record = json.loads((folder / "run/metrics.jsonl").read_text())
    return Run(1e6 * Recipe.load(RECIPE).train.batch_size / record["frames_per_second"], seconds, usage.ru_maxrss / 1e3)


def bare_step(bench: Bench, model: Model, recipe: Recipe) -> float:
    """With a batch that is already in the network's inputs."""
    options = recipe.train
    net = nt.Network(model.build(), model.params, options.batch_size, 1, bench.device, recipe.precision)
    net.inputs[0].normal_()
    net.inputs[1].random_(CLASSES)
    rule = nt.SGD(0.01, options.momentum, options.wcost)
    for _ in range(3):
        net.train_step(net.inputs, rule)
    return bench.time(lambda: net.train_step(net.inputs, rule), seconds=0.3)


def run(bench: Bench) -> None:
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
        whole = train(large, settings)
        bare = bare_step(bench, Model.load(large / "run"), Recipe.load(RECIPE, settings))
    torch.cuda.empty_cache()
    bench.table("A step within a whole epoch of nerv-torch train")
    more: dict[str, float | str] = {
        "whole command, s": whole.seconds,
        "host MB": whole.megabytes,
        "host MB, a tenth of the data": tenth.megabytes,
    }
    bench.row(name, whole.step, {"bare step": bare}, target=0.85 if bench.cuda else None, more=more)
