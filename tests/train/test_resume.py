import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nerv_torch.data import TableReader
from nerv_torch.data.reader import cmvn_statistics
from nerv_torch.io import FormatError, read_kaldi, write_kaldi
from nerv_torch.model import storage
from nerv_torch.train import RunError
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


@pytest.mark.parametrize("change", ["scaled", "one value", "labels swapped", "speakers", "statistics"])
def test_data_is_known_by_its_content(train, corpus, tmp_path, change):
    data = shutil.copytree(corpus, tmp_path / "data")
    feats, labels = (dict(read_kaldi(f"ark:{data}/{name}.ark")) for name in ("feats", "labels"))
    write_kaldi(f"ark:{data}/cmvn.ark", [(key, cmvn_statistics(x)) for key, x in feats.items()])
    settings = ["data.train.feats=ark:feats.ark", *["data.train.cmvn=ark:cmvn.ark"] * (change == "statistics")]
    train(*settings, data=data)
    before = contents(tmp_path / "run")
    train(*settings, data=shutil.copytree(data, tmp_path / "moved"))
    last = list(feats)[-1]
    if change == "scaled":
        feats = {key: 2 * x for key, x in feats.items()}
    elif change == "one value":
        feats[last] = feats[last].copy()
        feats[last][-1, -1] += 0.001
    elif change == "labels swapped":
        labels[last] = labels[last][::-1]
    elif change == "speakers":
        speakers = dict(line.split() for line in (data / "utt2spk").read_text().splitlines())
        speakers["speaker0000-0000"], speakers["speaker0001-0000"] = "speaker0001", "speaker0000"
        (data / "utt2spk").write_text("".join(f"{key} {name}\n" for key, name in speakers.items()))
    else:
        write_kaldi(f"ark:{data}/cmvn.ark", [(key, cmvn_statistics(x + 1)) for key, x in feats.items()])
    write_kaldi(f"ark:{data}/feats.ark", feats.items())
    write_kaldi(f"ark:{data}/labels.ark", labels.items())
    with pytest.raises(RunError, match=f"other data.*'{'labels' if change == 'labels swapped' else 'feats'}'"):
        train(*settings, data=data)
    assert contents(tmp_path / "run") == before


def test_a_text_is_known_by_its_words(train, tmp_path):
    layers = "{type='embedding', vocab_size=5, dim_out=5}, {type='softmax_ce'}"
    settings = "data={train={text='text'}}", f"model={{layers=[{layers}]}}"
    (tmp_path / "text").write_text("the cat sat\n" * 20)
    train(*settings, data=tmp_path)
    (tmp_path / "text").write_text("the dog sat\n" * 20)
    with pytest.raises(RunError, match="a change in the vocabulary"):
        train(*settings, data=tmp_path)


def test_augmented_data_resumes_with_the_normalisation_of_the_checkpoint(train, corpus):
    class Noisy(list):
        def __getitem__(self, index):
            x, labels = super().__getitem__(index)
            return torch.tensor(x) + torch.randn(x.shape), labels

    pairs = Noisy(tuple(slots.values()) for slots in TableReader.from_folder(corpus, f"ark:{corpus}/labels.ark"))
    settings = "data.transforms=[{type='normalize'}]"
    first, _ = train(settings, train=pairs)
    second, history = train(settings, "schedule.max_iter=3", train=pairs)
    assert len(history) == 3
    torch.testing.assert_close(second.transforms.state()[1], first.transforms.state()[1], rtol=0, atol=0)


@pytest.mark.parametrize("rules", [[], ["schedule.min_halving=1", "schedule.start_halving_inc=99"]], ids=str)
def test_raising_max_iter_gives_the_run_that_always_had_that_limit(train, tmp_path, rules):
    rules = [*rules, "schedule.end_halving_inc=99"]  # once halving, the run ends by itself after epoch 2
    for limit in 1, 2, 4:
        _, history = train(*rules, f"schedule.max_iter={limit}")
    assert len(history) == (4 if len(rules) == 1 else 2)
    train(*rules, "schedule.max_iter=4", out="unbroken")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    with pytest.raises(RunError, match=r"schedule\.max_iter cannot be 1"):
        train(*rules, "schedule.max_iter=1")
