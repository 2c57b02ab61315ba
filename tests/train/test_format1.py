"""Models and checkpoints that an earlier release wrote: see format1/make.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from torch.testing import assert_close

from nerv_torch.io import read_kaldi
from nerv_torch.train import Model, Predictor, Recipe, Trainer
from nerv_torch.train.convert import load_model

STORED = Path(__file__).with_name("format1")
RUNS = ["dnn", "tied", "recurrent", "weighted", "words"]


def resume(name, folder, *overrides, data=STORED):
    trainer = Trainer(Recipe.load(STORED / f"{name}.toml", overrides), folder, data=data)
    trainer.run()
    return trainer.history


def assert_same_model(got, wanted):
    assert_close(*({id: param.trans for id, param in model.params.items()} for model in (got, wanted)))
    assert_close(got.transforms.state()[1], wanted.transforms.state()[1])


@pytest.mark.parametrize("path", [*(f"{name}/finished.safetensors" for name in RUNS), "tied/finished.nerv"])
def test_a_stored_model_gives_the_same_outputs(path, device):
    model = load_model(STORED / path)
    features = np.arange(6) if model.vocabulary else next(read_kaldi(f"ark:{STORED}/feats.ark"))[1]
    ((_, wanted),) = read_kaldi(f"ark:{(STORED / path).parent}/outputs.ark")
    assert_close(Predictor(model, device=device)(features), wanted)


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_ends_as_the_unbroken_one_did(name, tmp_path, capsys):
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    history = resume(name, folder)
    assert "resuming epoch 2 at batch 3" in capsys.readouterr().out
    assert_same_model(Model.load(folder), Model.load(folder / "finished.safetensors"))
    for got, line in zip(history, (folder / "finished.jsonl").read_text().splitlines(), strict=True):
        for key in "lrate", "train_accuracy", "valid_accuracy", "accepted":
            assert got[key] == json.loads(line)[key]
