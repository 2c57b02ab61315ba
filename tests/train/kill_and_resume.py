"""Trains a recipe once unbroken, then in `runs` more folders where two attempts get SIGKILL at random moments.

Each attempt is a fork, so that torch is imported only once. Prints how many attempts were killed in each run.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import torch

from nerv_torch.train import Recipe, Trainer


def attempt(recipe, data, out, seconds):
    """Whether the run finished within `seconds`."""
    if not (child := os.fork()):
        Trainer(recipe, out, data=data, quiet=True).run()
        os._exit(0)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status == 0


if __name__ == "__main__":
    path, out, runs = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    sys.modules["tensorboard"] = None
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    Trainer(Recipe.load(path), out / "unbroken", data=path.parent, quiet=True).run()
    recipe, moments = Recipe.load(path, ["train.checkpoint_seconds=0.004"]), random.Random(0)
    began = time.perf_counter()
    attempt(recipe, path.parent, out / "timed", None)
    whole = time.perf_counter() - began
    for run in range(runs):
        killed = [not attempt(recipe, path.parent, out / str(run), moments.uniform(0.1, 0.8) * whole) for _ in range(2)]
        attempt(recipe, path.parent, out / str(run), None)
        print(sum(killed))
