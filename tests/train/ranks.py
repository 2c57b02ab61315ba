"""One process of a job under torchrun: trains each of the runs in a JSON list, one after another."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

from nerv_torch.train import Recipe, Trainer
from nerv_torch.train.distributed import WorkerLost
from nerv_torch.train.worker import Worker


def stop_at(place, stop):
    """Makes this process call `stop` after some (epoch, step)."""

    def train(self, epoch, start):
        for step, _ in enumerate(REAL_TRAIN(self, epoch, start), start):
            if [epoch, step] == place:
                stop()
            yield

    Worker.train = train


def interrupt():
    raise KeyboardInterrupt


REAL_TRAIN = Worker.train

if __name__ == "__main__":
    sys.modules["tensorboard"] = None
    dist.init_process_group(sys.argv[1])
    for run in json.loads(sys.argv[2]):
        path = Path(run["recipe"])
        if "die" in run:
            stop_at(run["die"] if dist.get_rank() == 1 else None, lambda: os._exit(0))
        else:
            stop_at(run.get("interrupt"), interrupt)
        try:
            Trainer(Recipe.load(path, run["set"]), run["out"], data=path.parent, quiet=True).run()
        except KeyboardInterrupt:
            continue
        except WorkerLost as error:
            Path(run["out"], "error").write_text(str(error))
            os._exit(0)
    dist.destroy_process_group()
