"""Recipes with strides, vectors, torch's modules and optimisers, from training through to `forward`."""

import copy
import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from nerv_torch.cli import main
from nerv_torch.data import DatasetReader, TableReader
from nerv_torch.io import read_kaldi
from nerv_torch.model import load_model, storage
from nerv_torch.recipe import RecipeError
from nerv_torch.train import Model, Predictor, Recipe, RunError, Trainer
from nerv_torch.train.worker import Worker


def command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_a_strided_ivector_model_trains_converts_and_streams(train, corpus, tmp_path, monkeypatch, device):
    model, history = train(f"device={device}", "schedule.max_iter=6", "train.evaluators=['frame_error']", recipe="tdnn")
    assert history[-1]["valid_loss"] < 0.8 * history[0]["valid_loss"]
    assert history[-1]["valid_frame_error"] == pytest.approx(1 - history[-1]["valid_accuracy"] / 100)
    assert [record["lrate"] for record in history] == sorted((record["lrate"] for record in history), reverse=True)

    monkeypatch.chdir(corpus)
    command("convert", tmp_path / "run", tmp_path / "model.nerv")
    for name in "run", "model.nerv":
        command("forward", tmp_path / name, ".", f"ark:{tmp_path}/{name}.ark", "--other-input", "ark:ivectors.ark")
    written, converted = (dict(read_kaldi(f"ark:{tmp_path}/{name}.ark")) for name in ("run", "model.nerv"))
    reader = TableReader({"feats": "scp:feats.scp"}, per_utterance={"ivector": "ark:ivectors.ark"}, utt2spk="utt2spk")
    predictor = Predictor(model, device=device)
    for index in range(0, len(reader), 9):
        key, cmvn, (features, vector) = reader.keys[index], reader.cmvn(index, "feats"), reader[index].values()
        stream = predictor.stream(cmvn, [vector])
        first = stream.push(features[:11])
        stream = copy.deepcopy(stream)
        rows = np.concatenate([first, *map(stream.push, np.array_split(features[11:], 7)), stream.finish()])
        assert len(rows) == -(-len(features) // 2)
        for other in written[key], converted[key], predictor(features, cmvn, [vector[0]]):
            np.testing.assert_allclose(rows, other, atol=1e-4)


def test_the_model_that_is_saved_is_the_average(train, tmp_path):
    model, _ = train(recipe="tdnn")
    state = storage.under("rank0/best/network", storage.read(tmp_path / "run/checkpoint.safetensors", "checkpoint")[1])
    assert model.params["affine0_ltp"].trans.equal(state["optimizer/<average>/affine0_ltp"])
    assert not model.params["affine0_ltp"].trans.equal(state["weight/affine0_ltp"])


def utterances(lengths):
    """Each has a class, which shifts its features."""
    random = np.random.default_rng(len(lengths))
    items = [(random.standard_normal((n, 3), np.float32) + (at % 2), at % 2) for at, n in enumerate(lengths)]
    return DatasetReader(items, per_utterance=["labels"])


def classifier(device="cpu", **train):
    layers = [{"type": "gru", "dim_out": 4, "bidirectional": True}, {"type": "global_pool"}]
    layers += [{"type": "affine", "dim_out": 2}, {"type": "softmax_ce"}]
    options = {"optimizer": "Adam", "lrate": 0.05, "chunk_size": "whole", "batch_frames": 100, **train}
    table = {"model": {"layers": layers}, "train": options, "schedule": {"max_iter": 3, "halving": False}}
    return Recipe.from_dict({**table, "device": device})


def test_an_outlier_gets_batches_of_its_own_and_the_run_resumes_exactly(tmp_path, monkeypatch, device):
    data = {"train": utterances([*range(8, 26)] * 2 + [400, 70]), "valid": utterances([12, 20, 9, 300]), "quiet": True}
    trainer = Trainer(classifier(device), tmp_path / "unbroken", **data)
    model = trainer.run()
    assert [(net.chunk_size, net.batch_size) for net in trainer._worker._networks.values()] == [
        (25, 4),
        (70, 1),
        (400, 1),
    ]
    assert trainer.history[-1]["valid_accuracy"] == 100
    posteriors = Predictor(model, "posteriors", device=device)(data["valid"][3]["feats"])
    assert (posteriors.shape, posteriors.argmax()) == ((1, 2), 1)

    def interrupted(self, epoch, start, unbroken=Worker.train):
        for step, _ in enumerate(unbroken(self, epoch, start), start):
            if (epoch, step) == (2, 5):
                raise KeyboardInterrupt
            yield

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Worker, "train", interrupted)
        Trainer(classifier(device, checkpoint_seconds=0), tmp_path / "resumed", **data).run()
    Trainer(classifier(device), tmp_path / "resumed", **data).run()
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("unbroken", "resumed")}) == 1


def test_an_utterances_loss_needs_whole_utterances(tmp_path):
    with pytest.raises(RecipeError, match='scores whole utterances, so it must be "whole"'):
        Trainer(classifier(chunk_size=10), tmp_path, train=utterances([9] * 10), quiet=True).run()


def test_shuffled_frames_take_their_speakers_vectors(train):
    layers = "[{type='concat', with='ivector'}, {type='affine', dim_out=6}, {type='softmax_ce'}]"
    settings = f"model.layers={layers}", "data.train.per_utterance.ivector=ark:ivectors.ark"
    model, history = train(*settings)
    assert model.params["affine0_ltp"].trans.shape == (5 * 8 + 3, 6)
    assert history[-1]["train_loss"] < history[0]["train_loss"]


def test_a_warm_up_goes_with_nervs_halving_and_lets_the_run_grow(train):
    """The warm-up takes an epoch and a half."""
    settings = ["schedule.rate={type='constant', warmup=2500}", "schedule.rate_unit=frames", "schedule.min_halving=2"]
    settings += ["schedule.start_halving_inc=100", "schedule.end_halving_inc=-100"]
    train(*settings)
    _, history = train(*settings, "schedule.max_iter=3")
    assert [record["lrate"] for record in history] == [pytest.approx(0.2, rel=0.1), 0.3, pytest.approx(0.18)]


def test_a_schedule_that_depends_on_the_runs_length_keeps_it(train):
    train(recipe="tdnn")
    with pytest.raises(RunError, match="max_iter was 2, is 3"):
        train("schedule.max_iter=3", recipe="tdnn")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.optimizer=AdamX", "train.optimizer.type: expected one of .* did you mean Adam"),
        ("train.optimizer.wait_decay=1", "train.optimizer: .*wait_decay"),
        ("train.momentum=0.5", "momentum belongs to NERV's rule"),
        ("train.lrate=0.5", "give the rate once"),
        ("train.batch_frames=100", "batch_size or batch_frames, not both"),
        ("train.rates={'lstm*'=0.1}", "train: rates: no trained parameter matches"),
        ("schedule.rate.warmp=3", "schedule.rate.warmp: unknown key; did you mean warmup"),
        ("model.layers.1.type=torch.nn.Dropuot", r"layers\[1\].type: .* did you mean torch.nn.Dropout"),
        ("model.layers.1.type=torch.load", "is not a module of torch.nn"),
        ("model.layers.3.with=ivectors", "the data has no slot 'ivectors'"),
        ("model.target_delay=3", "a multiple of the model's stride, 2"),
        ("model.layers.0={type='lstm', dim_out=4, bidirectonal=true}", "did you mean bidirectional"),
    ],
)
def test_a_mistake_is_explained(train, setting, message):
    with pytest.raises(RecipeError, match=message):
        train(setting, recipe="tdnn")


def test_an_imported_module_and_function_are_layers(corpus, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(
        "import torch\n"
        "class Gated(torch.nn.Module):\n"
        "    def __init__(self, dim, hidden):\n"
        "        super().__init__()\n"
        "        self.both = torch.nn.Linear(dim, 2 * hidden)\n"
        "    def forward(self, x):\n"
        "        return torch.nn.functional.glu(self.both(x))\n"
        "def stretch(x, factor) -> torch.Tensor:\n"
        "    return x * factor\n"
        "def not_a_layer(x):\n"
        "    raise SystemExit\n"
    )
    monkeypatch.setenv("NERV_TORCH_IMPORTS", "[]")
    settings = [
        "--set",
        "model.layers.0={type='Gated', hidden=5}",
        "--set",
        "model.layers.1={type='stretch', factor=2}",
    ]
    command(
        "train",
        corpus / "dnn.toml",
        "--data",
        corpus,
        "--out",
        tmp_path / "run",
        "--import",
        tmp_path / "own.py",
        *settings,
    )
    model, x = load_model(tmp_path / "run"), np.random.default_rng(0).standard_normal((4, 40), np.float32)
    w = {id: param.trans for id, param in model.params.items()}
    hidden = 2 * torch.nn.functional.glu(torch.tensor(x) @ w["Gated0_both.weight"].T + w["Gated0_both.bias"])
    outputs = Predictor(Model(model.graph, model.params), "network")(x)
    np.testing.assert_allclose(outputs, hidden @ w["affine0_ltp"] + w["affine0_bp"], atol=1e-5)
    with pytest.raises(RecipeError, match="expected one of"):
        Predictor(Model(json.loads(json.dumps(model.graph).replace('"stretch"', '"not_a_layer"')), model.params))
