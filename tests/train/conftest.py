import json
import sys

import pytest

from nerv_torch.train import Recipe, Trainer
from nerv_torch.train.synthetic import write_corpus

DNN = """
device = "cpu"
[data]
train = { feats = "scp:feats.scp", labels = "ark:labels.ark", utt2spk = "utt2spk" }
transforms = [{ type = "cmvn" }, { type = "splice", context = 2 }, { type = "normalize" }]
[model]
layers = [
    { type = "affine", dim_out = 24 }, { type = "relu" }, { type = "dropout", rate = 0.1 },
    { type = "affine", dim_out = 6 }, { type = "softmax_ce" },
]
[train]
lrate = 0.3
batch_size = 32
buffer_size = 500
[schedule]
max_iter = 2
"""
LSTMP = (
    DNN.replace('"affine", dim_out = 24', '"lstmp", cell_dim = 16, dim_out = 12')
    .replace('{ type = "relu" },', "")
    .replace("[model]", "[model]\ntarget_delay = 2")
    .replace("batch_size = 32", "batch_size = 4\nchunk_size = 10")
    .replace("lrate = 0.3", "lrate = 0.1")
)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A small Kaldi data folder, with the recipes dnn.toml and lstmp.toml for it."""
    folder = tmp_path_factory.mktemp("corpus")
    write_corpus(folder, speakers=8, utterances=6, frames=40, dim=8, classes=6)
    (folder / "dnn.toml").write_text(DNN)
    (folder / "lstmp.toml").write_text(LSTMP)
    return folder


@pytest.fixture
def train(corpus, tmp_path):
    """Runs one of the corpus's recipes with some changes, and returns the model and the lines of metrics.jsonl."""

    def run(*overrides, recipe="dnn", out="run", **options):
        loaded = Recipe.load(corpus / f"{recipe}.toml", overrides)
        model = Trainer(loaded, tmp_path / out, **{"data": corpus, **options}).run()
        return model, [json.loads(line) for line in (tmp_path / out / "metrics.jsonl").read_text().splitlines()]

    return run


@pytest.fixture(autouse=True)
def _no_tensorboard(request, monkeypatch):
    """Importing it takes longer than most of these tests."""
    if "tensorboard" not in request.node.name:
        monkeypatch.setitem(sys.modules, "tensorboard", None)
