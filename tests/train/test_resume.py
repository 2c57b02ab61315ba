import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nerv_torch.io import FormatError
from nerv_torch.train import RunError, storage
from nerv_torch.train.folder import Folder


def outcome(folder):
    """The model's bytes, and the metrics apart from the speed."""
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return (folder / "model.safetensors").read_bytes(), [record | {"frames_per_second": 0} for record in records]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.mark.parametrize("recipe", ["dnn", "lstmp"])
def test_runs_killed_at_random_end_with_the_same_bits(corpus, tmp_path, recipe):
    script, runs = Path(__file__).with_name("kill_and_resume.py"), 10
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, script, corpus / f"{recipe}.toml", tmp_path, str(runs)]
    kills = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=600).stdout.split()
    assert sum(map(int, kills)) >= runs
    for run in range(runs):
        assert outcome(tmp_path / str(run)) == outcome(tmp_path / "unbroken")
        assert len(os.listdir(tmp_path / str(run))) == len(os.listdir(tmp_path / "unbroken"))


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")], ids=["ctrl-c", "full"])
@pytest.mark.parametrize("recipe", ["dnn", "lstmp"])
def test_a_fault_while_writing_leaves_the_last_checkpoint(train, tmp_path, monkeypatch, capsys, device, recipe, fault):
    train(f"device={device}", recipe=recipe, out="unbroken")
    writes = iter(range(70, -1, -1))

    def fsync(_):
        if next(writes) == 0:
            raise fault

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(type(fault)):
            train(f"device={device}", "train.checkpoint_seconds=0", recipe=recipe)
    batch = storage.read_header(tmp_path / "run/checkpoint.safetensors")["batch"]
    assert batch > 0
    train(f"device={device}", recipe=recipe)
    assert f"resuming epoch 2 at batch {batch}" in capsys.readouterr().out
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


def test_a_finished_run_restores_its_files_from_the_checkpoint(train, tmp_path):
    train()
    before = contents(tmp_path / "run")
    (tmp_path / "run/model.safetensors").unlink()
    (tmp_path / "run/metrics.jsonl").write_bytes(before["metrics.jsonl"][:-20])
    train()
    assert contents(tmp_path / "run") == before


def test_another_recipe_or_other_data_is_refused(train, corpus, tmp_path):
    train()
    before = contents(tmp_path / "run")
    with pytest.raises(RunError, match=r"model\.layers\[0\]\.dim_out was 24, is 25"):
        train("model.layers.0.dim_out=25")
    other = shutil.copytree(corpus, tmp_path / "other")
    (other / "feats.scp").write_text("".join((corpus / "feats.scp").read_text().splitlines(True)[1:]))
    with pytest.raises(RunError, match="other data"):
        train(data=other)
    assert contents(tmp_path / "run") == before


def test_a_second_run_in_the_folder_is_refused(train, tmp_path):
    with Folder(tmp_path / "run").claim(), pytest.raises(RunError, match="another run is training"):
        train()


def test_a_model_without_its_checkpoint_is_not_overwritten(train, tmp_path):
    train()
    (tmp_path / "run/checkpoint.safetensors").unlink()
    with pytest.raises(RunError, match="no checkpoint to resume"):
        train()


def test_a_damaged_checkpoint_is_named(train, tmp_path):
    train()
    os.truncate(tmp_path / "run/checkpoint.safetensors", 5000)
    with pytest.raises(FormatError, match=r"checkpoint\.safetensors: cut short or corrupt"):
        train()
