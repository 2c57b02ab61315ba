import json
import sys

import numpy as np
import pytest

from nerv_torch.io import write_kaldi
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
TDNN = """
device = "cpu"
[data]
transforms = [{ type = "cmvn" }, { type = "normalize" }]
[data.train]
feats = "scp:feats.scp"
labels = "ark:labels.ark"
utt2spk = "utt2spk"
per_utterance = { ivector = "ark:ivectors.ark" }
[model]
layers = [
    { type = "tdnn", dim_out = 12, stride = 2 }, { type = "torch.nn.Dropout", p = 0.1 }, { type = "silu" },
    { type = "concat", with = "ivector" }, { type = "torch.nn.Linear", out_features = 12 },
    { type = "residual", layers = [{ type = "layer_norm" }, { type = "tdnn", dim_out = 12, dilation = 2 }] },
    { type = "affine", dim_out = 6 }, { type = "softmax_ce", label_smoothing = 0.05 },
]
[train]
optimizer = { type = "AdamW", lr = 0.02 }
clip_norm = 1.0
accumulate = 2
average = 0.5
chunk_size = "whole"
batch_size = 2
[schedule]
rate = { type = "cosine", warmup = 3 }
max_iter = 2
"""


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A small Kaldi data folder, with the recipes dnn.toml, lstmp.toml and tdnn.toml for it."""
    folder = tmp_path_factory.mktemp("corpus")
    write_corpus(folder, speakers=8, utterances=6, frames=40, dim=8, classes=6)
    (folder / "dnn.toml").write_text(DNN)
    (folder / "lstmp.toml").write_text(LSTMP)
    (folder / "tdnn.toml").write_text(TDNN)
    speakers, random = (folder / "utt2spk").read_text().split()[1::2], np.random.default_rng(0)
    write_kaldi(
        f"ark:{folder}/ivectors.ark", {name: random.standard_normal(3, np.float32) for name in sorted({*speakers})}
    )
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
