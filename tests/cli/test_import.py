"""The user's own classes and functions, through --import and import_file."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from nerv_torch.cli import main
from nerv_torch.data.transforms import TRANSFORM_TYPES
from nerv_torch.io import read_kaldi
from nerv_torch.model import graph
from nerv_torch.recipe import RecipeError, import_file, user_code
from nerv_torch.train.metrics import EVALUATORS
from nerv_torch.train.synthetic import write_corpus

LAYERS = """
import nerv_torch.layers as L
from nerv_torch.train.evaluators import Evaluator

class Negate(L.Layer):
    def __init__(self, id, dim):
        super().__init__(id, dim, dim)
    def propagate(self, input, output):
        output[0].copy_(-input[0])
    def back_propagate(self, bp_err, next_bp_err, input, output):
        next_bp_err[0].copy_(-bp_err[0])

def block(id, dim) -> L.GraphLayer:
    wires = [("<input>[1]", "a[1]"), ("a[1]", "<output>[1]")]
    return L.GraphLayer(id, [L.AffineLayer("a", dim, dim)], wires)

def helper(id):
    raise AssertionError("a table called a function that makes no layer")

class Count(Evaluator):
    def score(self, frames):
        return {"count": len(frames.labels)}

L.LAYER_TYPES["listed"] = L.TanhLayer
"""
TRANSFORMS = """
from __future__ import annotations
from dataclasses import dataclass
from nerv_torch.data import Transform

@dataclass
class Scale(Transform):
    type = "scale"
    by: float
    def __call__(self, x, cmvn=None):
        return x * self.by
"""
RECIPE = """
device = "cpu"
data.train = { feats = "scp:feats.scp", labels = "ark:labels.ark" }
data.transforms = [{ type = "scale", by = 0.5 }]
model.layers = [{ type = "Negate" }, { repeat = 2, type = "block" }, { type = "listed" }, { type = "softmax_ce" }]
train.evaluators = ["Count"]
schedule.max_iter = 1
"""
SPAWN = """
import multiprocessing, sys
import numpy as np
from nerv_torch.train import Model, Predictor, import_file

def load_and_run(x):
    return Predictor(Model.load("run"), device="cpu")(x)

if __name__ == "__main__":
    import_file("layers.py"), import_file("random/code.py")
    x = np.ones((3, 4), np.float32)
    for call in Predictor(Model.load("run"), device="cpu"), load_and_run:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            np.testing.assert_allclose(pool.apply_async(call, [x]).get(200), call(x), atol=1e-6)
    assert not {"matplotlib", "sklearn"} & sys.modules.keys()
"""
IMPORTS = "--import=layers.py", "--import=random/code.py"


def forget():
    """As in a new process."""
    graph.LAYER_TYPES.pop("listed", None)
    TRANSFORM_TYPES.pop("scale", None)
    user_code.IMPORTED.clear()
    os.environ.pop("NERV_TORCH_IMPORTS", None)
    for name in [name for name in sys.modules if name.startswith("nerv_torch.recipe.imported.")]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    write_corpus(".", speakers=2, utterances=5, frames=20, dim=4, classes=4)
    Path("random").mkdir()  # the names of standard modules do no harm
    for name, text in {"layers.py": LAYERS, "random/code.py": TRANSFORMS, "own.toml": RECIPE}.items():
        Path(name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    yield
    forget()


def run(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    forget()
    assert result.exit_code == status, result.output
    return result.output


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, *arguments], env=environment, timeout=600, check=True)


@pytest.mark.parametrize("command", main.commands)
def test_every_command_takes_it(command):
    assert "--import FILE" in run(command, "--help")


def test_a_model_of_own_classes_trains_converts_and_runs_but_only_with_import():
    assert "--import" in run("train", "own.toml", "--out=run", status=1)
    run("train", "own.toml", "--out=run", *IMPORTS)
    assert json.loads(Path("run/metrics.jsonl").read_text())["valid_count"] > 0
    assert "parameters: 40" in run("info", "run", *IMPORTS)  # each block has its own
    run("convert", "run", "a.nerv", *IMPORTS)
    outputs = []
    for model in "run", "a.nerv":
        for imports in (), IMPORTS[:1], IMPORTS[1:]:
            assert "--import FILE" in run("forward", model, ".", "ark:out.ark", *imports, status=1)
        run("forward", model, ".", "ark:out.ark", *IMPORTS)
        outputs.append(np.concatenate([rows for _, rows in read_kaldi("ark:out.ark")]))
    np.testing.assert_array_equal(*outputs)


def test_it_works_under_torchrun_and_in_spawned_workers():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    python(*torchrun, "-m", "nerv_torch", "train", "own.toml", "--out=run", *IMPORTS)
    Path("spawn.py").write_text(SPAWN)
    python("spawn.py")


@pytest.mark.parametrize("name", ["helper", "Count", "Evaluator"])
def test_a_table_calls_only_what_makes_a_layer(name):
    import_file("layers.py")
    with pytest.raises(RecipeError, match=f"not '{name}'"):
        graph.build({"type": name, "id": "a"})


NAMESAKES = """
import torch
import nerv_torch.layers as L
from nerv_torch.train.evaluators import Evaluator

def power(x) -> torch.Tensor:
    return x * x

def scaling(id, dim) -> L.TanhLayer:
    return L.TanhLayer(id, dim)

def relu(id, dim) -> L.TanhLayer:
    return L.TanhLayer(id, dim)

def rank(scores):
    return scores.argsort()

class ndcg(Evaluator):
    pass
"""


def test_a_users_layer_keeps_its_name_unless_that_is_reserved():
    Path("namesakes.py").write_text(NAMESAKES)
    own = import_file("namesakes.py")
    squares = graph.build({"type": "power", "id": "a", "dim_in": 2})
    assert squares.module(torch.tensor([[2.0, -3.0]])).tolist() == [[4, 9]]
    assert graph.LAYERS.find("scaling", "model") is own.scaling
    assert EVALUATORS.find("ndcg", "train.evaluators") is own.ndcg
    for name in ("relu", "rank"):  # The first is reserved, and the user's second makes no layer.
        assert graph.LAYERS.find(name, "model") is graph.LAYER_TYPES[name]


def test_a_file_runs_once_and_a_name_in_two_files_is_refused():
    assert import_file("layers.py") is import_file("random/../layers.py")
    Path("copy_of_layers.py").write_text(LAYERS)
    import_file("copy_of_layers.py")
    with pytest.raises(RecipeError, match="several imported files define 'Negate'"):
        graph.stack(4, [{"type": "Negate"}])


@pytest.mark.parametrize(("text", "message"), [("\n1 / 0", "bad.py, line 2: ZeroDivision"), ("def", "bad.py, line 1")])
def test_a_fault_in_the_file_is_reported_with_its_line(text, message):
    Path("bad.py").write_text(text)
    assert message in run("info", "--import=bad.py", status=1)
