"""Trains a recipe once unbroken, then in more folders where two attempts each get SIGKILL at a random moment.

Each attempt is a fork, so that torch is imported only once. Prints how many attempts were killed in each folder.
"""

import os
import random
import signal
import sys
import threading
from pathlib import Path

import torch

from nerv_torch import Network
from nerv_torch.train import Recipe, Trainer

STEPS = 80  # a little fewer than either recipe takes


def killed(trainer, step=None, seconds=0.0):
    """Runs `trainer` until `seconds` after the start of its step number `step`, or else to its end."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    real, numbers = Network.train_step, iter(range(10**9))

    def train_step(*arguments):
        if next(numbers) == step:
            threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()
        real(*arguments)

    Network.train_step = train_step
    trainer.run()
    os._exit(0)


if __name__ == "__main__":
    path, out, runs = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    sys.modules["tensorboard"] = None
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    Trainer(Recipe.load(path), out / "unbroken", data=path.parent, quiet=True).run()
    recipe, moments = Recipe.load(path, ["train.checkpoint_seconds=0.003"]), random.Random(0)
    for run in range(runs):
        trainer = Trainer(recipe, out / str(run), data=path.parent, quiet=True)
        print(sum(killed(trainer, moments.randrange(last), moments.uniform(0, 0.01)) for last in (STEPS, STEPS // 4)))
        assert not killed(trainer)
