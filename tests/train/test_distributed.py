import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nerv_torch.model import storage
from nerv_torch.recipe.schema import Distributed
from nerv_torch.train import Model, RunError
from nerv_torch.train.distributed import BlockFilter, Group

BATCH = {"dnn": 32, "lstmp": 4, "tdnn": 2}
NO_DROPOUT = {"dnn": "model.layers.2.rate=0", "lstmp": "model.layers.1.rate=0", "tdnn": "model.layers.1.p=0"}
BMUF = ["distributed.method=bmuf", "distributed.block_steps=4"]
RESUMED = {
    "average": ["lstmp"],
    "bmuf": ["lstmp", *BMUF],
    "AdamW": ["tdnn", "train.batch_size=1"],
    "RMSprop with bmuf": ["tdnn", "train.batch_size=1", "train.optimizer={type='RMSprop', lr=0.002}", *BMUF],
}


def torchrun(processes, *arguments):
    """Runs a job that talks over the loopback interface only."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = {f"{backend}_SOCKET_IFNAME": "lo" for backend in ("GLOO", "NCCL")}
    environment = os.environ | loopback | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    launcher = [f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *launcher, *map(str, arguments)]
    assert subprocess.run(command, env=environment, timeout=600).returncode == 0


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def job(request, corpus, tmp_path_factory):
    """The device and the folder of several runs, which one job of two processes has trained."""
    folder, device = tmp_path_factory.mktemp("job"), f"device={request.param}"

    def run(out, recipe, *settings, **fault):
        return {"out": str(folder / out), "recipe": str(corpus / f"{recipe}.toml"), "set": [device, *settings], **fault}

    runs = [run(name, name, NO_DROPOUT[name], f"train.batch_size={BATCH[name] // 2}") for name in BATCH]
    for method, (recipe, *settings) in RESUMED.items():
        runs += [
            run(method, recipe, *settings),
            run(f"{method} resumed", recipe, *settings, "train.checkpoint_seconds=0", interrupt=[2, 6]),
            run(f"{method} resumed", recipe, *settings),
        ]
    runs.append(run("more streams than utterances", "lstmp", "train.batch_size=50", "train.evaluators=['frame_error']"))
    runs.append(run("lost", "dnn", "train.checkpoint_seconds=0", die=[1, 5]))
    torchrun(2, Path(__file__).with_name("ranks.py"), "gloo", json.dumps(runs))
    return device, folder


def last_record(folder):
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])


def assert_close(a, b):
    for id, param in a.params.items():
        torch.testing.assert_close(param.trans, b.params[id].trans, atol=2e-5, rtol=0)


@pytest.mark.parametrize("recipe", BATCH)
def test_two_processes_match_one_with_twice_the_batch(job, train, recipe):
    device, folder = job
    single, history = train(device, NO_DROPOUT[recipe], recipe=recipe)
    assert_close(single, Model.load(folder / recipe))
    for name in "train_loss", "valid_loss", "valid_accuracy":
        assert last_record(folder / recipe)[name] == pytest.approx(history[-1][name], rel=1e-5)


@pytest.mark.parametrize("method", RESUMED)
def test_a_job_resumes_to_the_same_bits(job, method):
    unbroken, resumed = (job[1] / name / "model.safetensors" for name in (method, f"{method} resumed"))
    assert unbroken.read_bytes() == resumed.read_bytes()
    assert last_record(job[1] / method)["valid_accuracy"] > 40


def test_a_process_with_no_data_does_not_hang_the_job(job):
    record = last_record(job[1] / "more streams than utterances")
    assert record["epoch"] == 2
    assert record["valid_frame_error"] == pytest.approx(1 - record["valid_accuracy"] / 100)


def test_a_lost_worker_is_an_error_and_leaves_a_checkpoint(job, train):
    assert "run the command again to resume" in (job[1] / "lost/error").read_text()
    assert storage.read_header(job[1] / "lost/checkpoint.safetensors")["batch"] == 5
    with pytest.raises(RunError, match="the number of processes was 2, is 1"):
        train(out=job[1] / "lost")


@pytest.mark.gpu
def test_nccl_with_one_process_matches_no_process_group(train, corpus, tmp_path):
    command = "-m", "nerv_torch", "train", corpus / "lstmp.toml", "--data", corpus, "--device", "cuda"
    torchrun(1, *command, "--out", tmp_path / "nccl")
    assert_close(train("device=cuda", recipe="lstmp")[0], Model.load(tmp_path / "nccl"))


@pytest.mark.parametrize("backend", [None, "cpu:gloo"])
def test_a_process_group_that_the_caller_set_up(train, monkeypatch, device, backend):
    alone, _ = train(f"device={device}", out="alone")
    for name in "GLOO", "NCCL":
        monkeypatch.setenv(f"{name}_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        for limit in 1, 2:
            joined, _ = train(f"device={device}", f"schedule.max_iter={limit}")
    finally:
        dist.destroy_process_group()
    assert_close(joined, alone)


def test_the_block_filter_follows_its_equations():
    weight = torch.randn(3, 8, dtype=torch.float64)[:, :5]
    model, delta, start = weight.clone(), 0, weight.clone()
    block_filter = BlockFilter([weight], Distributed(block_momentum=0.75, block_lrate=0.9), Group(torch.device("cpu")))
    for block in range(4):
        change = torch.randn_like(start)
        weight += change
        block_filter.end_block(last=block == 3)
        delta = 0.75 * delta + 0.9 * change
        model = model + delta
        torch.testing.assert_close(weight, model if block == 3 else model + 0.75 * delta)
