"""Wrote the files beside it, with nerv_torch at commit 627fc2a. They stand for users' files, so never write them again.

Each recipe has a folder with a run that was interrupted in its second epoch, `finished.safetensors`, which is the model
of an unbroken run, its metrics in `finished.jsonl`, and its output in `outputs.ark`.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from nerv_torch.io import read_kaldi, write_kaldi
from nerv_torch.train import Predictor, Recipe, Trainer
from nerv_torch.train.convert import save_model
from nerv_torch.train.synthetic import write_corpus
from nerv_torch.train.worker import Worker

HERE = Path(__file__).parent
UNBROKEN = Worker.train


def interrupted(self, epoch, start):
    for step, _ in enumerate(UNBROKEN(self, epoch, start)):
        if (epoch, step) == (2, 3):
            raise KeyboardInterrupt
        yield


if __name__ == "__main__":
    sys.modules["tensorboard"] = None
    write_corpus(HERE, speakers=4, utterances=2, frames=24, dim=3, classes=3)
    (HERE / "feats.scp").unlink()
    (HERE / "text").write_text("the cat sat on the mat\nthe dog sat\na cat saw the dog\n" * 8)
    for path in sorted(HERE.glob("*.toml")):
        recipe, folder = Recipe.load(path), path.with_suffix("")
        Worker.train = interrupted
        with contextlib.suppress(KeyboardInterrupt):
            Trainer(recipe, folder, data=HERE, quiet=True).run()
        for name in ".lock", "curves.svg", "metrics.jsonl":
            (folder / name).unlink(missing_ok=True)
        Worker.train = UNBROKEN
        with tempfile.TemporaryDirectory() as scratch:
            model = Trainer(recipe, scratch, data=HERE).run()
            shutil.copy(Path(scratch, "model.safetensors"), folder / "finished.safetensors")
            shutil.copy(Path(scratch, "metrics.jsonl"), folder / "finished.jsonl")
            if folder.name == "dnn":
                shutil.copy(Path(scratch, "checkpoint.safetensors"), folder / "finished-checkpoint.safetensors")
        if folder.name == "tied":
            save_model(model, folder / "finished.nerv")
        features = np.arange(6) if model.vocabulary else next(read_kaldi(f"ark:{HERE}/feats.ark"))[1]
        write_kaldi(f"ark:{folder}/outputs.ark", [("first", Predictor(model, device="cpu")(features))])
