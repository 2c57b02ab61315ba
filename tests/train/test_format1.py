"""Models and checkpoints that an earlier release wrote: see format1/make.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from torch.testing import assert_close

from nerv_torch.io import read_kaldi, write_kaldi
from nerv_torch.layers import LAYER_TYPES, AffineLayer
from nerv_torch.train import Model, Predictor, Recipe, RunError, Trainer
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


def test_a_resumed_run_is_judged_by_its_weighted_loss(tmp_path):
    history = resume("weighted", shutil.copytree(STORED / "weighted", tmp_path / "run"))
    assert history[2]["valid_loss"] == pytest.approx(resume("weighted", tmp_path / "new")[2]["valid_loss"])


def test_a_finished_run_goes_on_with_more_epochs_but_not_on_scaled_features(tmp_path):
    folder = shutil.copytree(STORED / "dnn", tmp_path / "run")
    (folder / "finished-checkpoint.safetensors").replace(folder / "checkpoint.safetensors")
    other = shutil.copytree(STORED, tmp_path / "other")
    write_kaldi(f"ark:{other}/feats.ark", [(key, 2 * x) for key, x in read_kaldi(f"ark:{STORED}/feats.ark")])
    with pytest.raises(RunError, match="a change in the features"):
        resume("dnn", folder, data=other)
    assert len(resume("dnn", folder)) == 3
    assert len(resume("dnn", folder, "schedule.max_iter=4")) == 4
    resume("dnn", tmp_path / "new", "schedule.max_iter=4")
    assert_same_model(Model.load(folder), Model.load(tmp_path / "new"))


def test_a_run_interrupted_before_its_first_model_was_written_resumes(tmp_path):
    folder = shutil.copytree(STORED / "dnn", tmp_path / "run")
    (folder / "model.safetensors").unlink()
    resume("dnn", folder)
    assert_same_model(Model.load(folder), Model.load(folder / "finished.safetensors"))


def test_tied_blocks_as_init_start_each_block_from_a_copy(tmp_path, capsys):
    resume("tied", tmp_path, f"model.init={STORED}/tied/finished.safetensors", "train.lrate=0")
    model, features = Model.load(tmp_path), next(read_kaldi(f"ark:{STORED}/feats.ark"))[1]
    assert len(model.params) == 10
    assert_close(Predictor(model)(features), next(read_kaldi(f"ark:{STORED}/tied/outputs.ark"))[1])
    assert "warning" not in capsys.readouterr().err


def test_tied_blocks_resume_when_their_class_takes_no_params(tmp_path, monkeypatch):
    class Own(AffineLayer):
        def __init__(self, id, dim_in, dim_out):
            super().__init__(id, dim_in, dim_out)

    monkeypatch.setitem(LAYER_TYPES, "affine", Own)
    folder = shutil.copytree(STORED / "tied", tmp_path / "run")
    resume("tied", folder)
    assert_same_model(Model.load(folder), Model.load(folder / "finished.safetensors"))
