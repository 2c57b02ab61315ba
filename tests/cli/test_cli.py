import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import nerv_torch as nt
from nerv_torch.cli import main
from nerv_torch.train.synthetic import write_corpus

DEMO_RECIPE = Path(__file__).with_name("dnn.toml")


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def read(path):
    return dict(nt.io.read_kaldi(f"ark:{path}"))


def assert_same_table(got, wanted, tolerance=1e-5):
    assert list(got) == list(wanted)
    for key in wanted:
        np.testing.assert_allclose(got[key], wanted[key], atol=tolerance)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """What training a small frame classifier printed, its corpus and its run."""
    corpus, model = (tmp_path_factory.mktemp("demo") / name for name in ("corpus", "model"))
    write_corpus(corpus)
    return run("train", DEMO_RECIPE, "--data", corpus, "--out", model), corpus, model


def test_train_learns(demo):
    assert float(demo[0].splitlines()[-1].partition("valid accuracy ")[2].partition("%")[0]) > 65


def test_forward_reads_a_folder_or_tables(demo, tmp_path, device):
    _, corpus, model = demo
    run("forward", model, corpus, f"ark:{tmp_path}/a.ark", "--output=posteriors", "--device", device)
    posteriors, labels = read(tmp_path / "a.ark"), read(corpus / "labels.ark")
    assert np.mean(np.concatenate([posteriors[key].argmax(1) == ids for key, ids in labels.items()])) > 0.65
    tables = f"ark:cat {corpus}/feats.ark |", f"ark:{tmp_path}/b.ark", "--utt2spk", corpus / "utt2spk"
    run("forward", model / "model.safetensors", *tables, "--output=posteriors", "--device", device)
    assert_same_table(read(tmp_path / "b.ark"), posteriors)


def test_forward_does_not_go_without_the_speakers(demo, tmp_path):
    _, corpus, model = demo
    assert "--utt2spk" in run("forward", model, f"scp:{corpus}/feats.scp", f"ark:{tmp_path}/a.ark", status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "feats", "options"),
    [("dnn", "feats.ark", ["--feature-transform", "feature_transform.nnet"]), ("lstmp", "feats.cmvn.ark", [])],
)
def test_forward_gives_kaldis_outputs(data, tmp_path, monkeypatch, device, model, feats, options):
    monkeypatch.chdir(data / "formats/kaldi")
    arguments = "forward", f"{model}.nnet", f"ark:{feats}", f"ark:{tmp_path}/out.ark", "--device", device, *options
    assert "--class-frame-counts" in run(*arguments, status=1)
    run(*arguments, "--output", "network")
    assert_same_table(read(tmp_path / "out.ark"), read(f"{model}.out.ark"))


def test_a_converted_model_gives_the_same_loglikes(demo, tmp_path):
    _, corpus, model = demo
    assert "demo.toml" in run("convert", model, tmp_path / "demo.nerv")
    for source, name in (model, "a"), (tmp_path / "demo.nerv", "b"):
        run("forward", source, corpus, f"ark:{tmp_path}/{name}.ark")
    assert_same_table(read(tmp_path / "a.ark"), read(tmp_path / "b.ark"))


def test_convert_does_not_replace_a_checkpoint(demo):
    assert "is a run's checkpoint" in run("convert", demo[2], demo[2] / "checkpoint.safetensors", status=1)


def test_a_wrong_folder_is_named_for_what_it_lacks(demo, tmp_path):
    assert "has no feats.scp" in run("forward", demo[2], tmp_path, "ark:-", status=1)
    assert "not the folder of a trained model" in run("info", tmp_path, status=1)


def test_forward_refuses_an_option_that_it_would_ignore(demo, data):
    kaldi = data / "formats/kaldi"
    arguments = f"ark:{kaldi}/feats.ark", "ark:-", "--output=network"
    assert "apply-cmvn" in run("forward", kaldi / "lstmp.nnet", *arguments, "--cmvn=ark:stats", status=1)
    assert "takes no --recipe" in run("forward", demo[2], *arguments, "--recipe", DEMO_RECIPE, status=1)


def test_info(demo):
    _, corpus, model = demo
    assert "torch" in run("info")
    assert "AffineLayer 'affine0': [117] -> [128]" in run("info", model)
    assert "checkpoint" in run("info", model / "checkpoint.safetensors")
    assert "300 entries" in run("info", corpus / "feats.ark")


def test_mistakes_are_one_line(demo, tmp_path):
    command = "train", DEMO_RECIPE, "--out", tmp_path / "run"
    assert run(*command, "--data", tmp_path, status=1) == f"Error: {tmp_path}/feats.scp: No such file or directory\n"
    assert run(*command, "--set", "train.lrat=1", status=1).count("\n") == 1


def test_ctrl_c_then_the_same_command_resumes(demo, tmp_path):
    arguments = ["train", DEMO_RECIPE, "--data", demo[1], "--out", tmp_path, "--plan"]
    command = [sys.executable, "-m", "nerv_torch", *arguments]

    def as_in_a_terminal():  # a job in the background inherits an ignored SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, preexec_fn=as_in_a_terminal, **pipes) as process:
        next(line for line in process.stdout if line.startswith("epoch 1"))
        process.send_signal(signal.SIGINT)
        assert "run the same command again" in process.communicate()[1]
    assert process.returncode == 130
    output = run(*arguments)
    assert "resuming epoch" in output
    assert "applies relu0" in output


@pytest.mark.parametrize("output", ["ark:feats.ark", "ark:./link.ark", "ark,scp:new.ark,feats.scp", "ark:utt2spk"])
def test_forward_never_replaces_its_input(demo, tmp_path, monkeypatch, output):
    _, corpus, model = demo
    monkeypatch.chdir(tmp_path)
    nt.io.write_kaldi("ark,scp:feats.ark,feats.scp", read(corpus / "feats.ark"))
    (tmp_path / "utt2spk").write_bytes((corpus / "utt2spk").read_bytes())
    (tmp_path / "link.ark").symlink_to("feats.ark")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "is an input" in run("forward", model, ".", output, status=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_training_out_of_memory_names_the_settings(demo, tmp_path, device):
    sizes = "--set", f"train.batch_size={2**20}", "--set", f"train.chunk_size={2**30}"  # beyond any address space
    arguments = "train", DEMO_RECIPE, "--data", demo[1], "--out", tmp_path, "--device", device
    output = run(*arguments, *sizes, status=1)
    assert "Error: out of memory" in output
    assert "train.batch_size (1,048,576)" in output
    assert "The longest utterance is speaker" in output


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
@pytest.mark.parametrize("command", ["train", "forward"])
def test_an_utterance_too_long_for_memory_is_named(demo, tmp_path, monkeypatch, command, allocate):
    _, corpus, model = demo
    feats = read(corpus / "feats.ark") | {"speaker0003-0002": np.ones((5000, 13), np.float32)}
    labels = read(corpus / "labels.ark") | {"speaker0003-0002": np.ones(5000, np.int32)}
    nt.io.write_kaldi(f"ark,scp:{tmp_path}/feats.ark,{tmp_path}/feats.scp", feats)
    nt.io.write_kaldi(f"ark:{tmp_path}/labels.ark", labels)
    (tmp_path / "utt2spk").write_bytes((corpus / "utt2spk").read_bytes())
    real = nt.data.Cmvn.__call__
    monkeypatch.setattr(nt.data.Cmvn, "__call__", lambda t, x, s: allocate(2**59) if len(x) > 4000 else real(t, x, s))
    arguments = {
        "train": (DEMO_RECIPE, "--data", tmp_path, "--out", tmp_path / "run"),
        "forward": (model, tmp_path, f"ark:{tmp_path}/out.ark"),
    }
    output = run(command, *arguments[command], status=1)
    assert "Error: out of memory" in output
    assert "speaker0003-0002" in output


@pytest.mark.parametrize("command", ["forward", "info", "train"])
def test_a_closed_pipe_ends_quietly(demo, tmp_path, command):
    _, corpus, model = demo
    arguments = {
        "forward": [model, corpus, "ark,t:-"],
        "info": [model],
        "train": [DEMO_RECIPE, "--data", corpus, "--out", tmp_path],
    }
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        line = [sys.executable, "-m", "nerv_torch", command, *arguments[command]]
        result = subprocess.run(line, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert result.stderr == b""
    assert result.returncode != 0


def test_the_version():
    assert nt.__version__ in run("--version")


def test_no_command_replaces_the_model_that_it_reads(demo):
    _, corpus, folder = demo
    model = folder / "model.safetensors"
    before = model.read_bytes()
    assert "is an input" in run("forward", folder, corpus, f"ark:{model}", status=1)
    assert "is an input" in run("convert", folder, model, "--format", "nerv", status=1)
    assert model.read_bytes() == before
