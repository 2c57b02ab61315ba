"""These layers through the trainer and the predictor, and the evaluators of rankings."""

import itertools
import math
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import nerv_torch as nt
from nerv_torch.cli import main
from nerv_torch.data import CorpusError, DatasetReader
from nerv_torch.io.posterior import Posterior
from nerv_torch.recipe.builder import RecipeError
from nerv_torch.train import Model, Predictor, Recipe, Trainer
from nerv_torch.train.evaluators import NDCG, PnPair, RankAUC

EXAMPLES = Path(__file__).parents[2] / "examples"


def trained(tmp_path, device, layers, train, epochs, data=None, reader=None):
    schedule = {"max_iter": epochs, "halving": False}
    table = {"device": device, "data": data or {}, "model": {"layers": layers}, "train": train, "schedule": schedule}
    trainer = Trainer(Recipe.from_dict(table), tmp_path / "out", data=tmp_path, train=reader, valid=reader, quiet=True)
    trainer.run()
    return trainer.history[-1], Model.load(tmp_path / "out")


@pytest.fixture
def text(tmp_path):
    words = random.Random(0)
    for name in "valid.txt", "test.txt":
        lines = (" ".join(words.choices(["A", "b", "c", "DD", "."], range(5, 0, -1), k=9)) for _ in range(60))
        (tmp_path / name).write_text("".join(f" = Title = \n{line}\n" for line in lines))
    return tmp_path


@pytest.mark.parametrize("loss", ["hsigmoid", "nce"])
def test_the_language_model_reports_its_true_perplexity(loss, text, device):
    settings = [f"device={device}", "schedule.max_iter=1", "data.valid.streams=1", "model.layers.4.repeat=0"]
    settings.append(f'model.layers.5={{ type = "{loss}", num_classes = "vocabulary" }}')
    trainer = Trainer(Recipe.load(EXAMPLES / "lm/lstm.toml", settings), text / "out", data=text, quiet=True)
    model = trainer.run()
    words, following = nt.data.TextReader(text / "test.txt", model.vocabulary, streams=1)[0].values()
    chances = Predictor(model, "posteriors", device=device)(words)
    assert chances.sum(1) == pytest.approx(1, rel=1e-5)
    perplexity = math.exp(-np.log(chances[np.arange(len(words)), following]).mean())
    assert trainer.history[-1]["valid_perplexity"] == pytest.approx(perplexity, rel=1e-4)


@pytest.mark.parametrize("name", ["tagger", "classifier", "word_vectors"])
def test_the_classic_recipes_and_their_peers_train(name, text):
    runpy.run_path(EXAMPLES / "paddle/prepare.py")["prepare"](text, text)
    path, script = EXAMPLES / f"paddle/{name}.toml", runpy.run_path(EXAMPLES / "paddle/plain_pytorch.py")
    trainer = Trainer(Recipe.load(path, ["device=cpu", "schedule.max_iter=2"]), text / "out", data=text, quiet=True)
    model = trainer.run()
    assert trainer.history[1]["train_loss"] < trainer.history[0]["train_loss"]
    peer, (batches, _) = script["load"](name, text)
    spare_biases = 2 * 4 * 128 * (name == "tagger")  # torch's LSTM has two where ours has one
    assert sum(map(torch.numel, peer.parameters())) - spare_biases == sum(
        p.trans.numel() for p in model.params.values()
    )
    assert peer(*batches[0]).isfinite()
    assert len(path.read_text().splitlines()) < 40


def test_sparse_inputs_and_sets_of_labels(tmp_path, device):
    """A frame has label 0 if the value of id 900 is positive, and label 2 if it has id 7."""
    draw, rows = random.Random(0), []
    for _ in range(200):
        value, has_7 = draw.choice([-1.5, 2]), draw.random() < 0.5
        rows.append((f"[ 900 {value} {'7 1 ' * has_7}]", f"[ {'0 1 ' * (value > 0)}{'2 1 ' * has_7}]"))
    for side, name in enumerate(["x", "y"]):
        (tmp_path / name).write_text("".join(f"u{at} {row[side]}\n" for at, row in enumerate(rows)))
    data = {"train": {"feats": "ark:x", "labels": "ark:y", "sparse": {"feats": 3, "labels": 2}}}
    affine = {"type": "sparse_affine", "size": 1000, "dim_out": 3}
    layers, train = (
        [affine | {"with": "feats_values"}, {"type": "multi_binary_label", "logits": True}],
        {"batch_size": 20},
    )
    metrics, model = trained(tmp_path, device, layers, train, 8, data)
    assert metrics["valid_loss"] < 0.3
    logits = Predictor(model, "network", device=device)(Posterior.from_frames([[(900, 2)], [(7, 1), (900, -1.5)]]))
    assert (logits > 0).tolist() == [[True, False, False], [False, False, True]]
    arguments = ["forward", tmp_path / "out", f"ark:{tmp_path}/x", f"ark:{tmp_path}/z", "--output", "network"]
    assert CliRunner().invoke(main, [*map(str, arguments)]).exit_code == 0
    written = np.concatenate([values for _, values in nt.io.read_kaldi(f"ark:{tmp_path}/z")])
    assert (written[:, 2] > 0).tolist() == ["7 1" in row[0] for row in rows]

    with pytest.raises(CorpusError, match="no layer reads feats_values"):
        trained(
            tmp_path / "out",
            device,
            [affine, layers[1]],
            train,
            1,
            {"train": data["train"] | {"feats": "ark:../x", "labels": "ark:../y"}},
        )
    data["train"] |= {"feats": "ark:../x", "labels": "ark:../y", "sparse": {"feats": 1, "labels": 2}}
    with pytest.raises(
        CorpusError, match=r"u\d+: in the sparse slot 'feats', frame 0 has 2 ids, and there is room for 1"
    ):
        trained(tmp_path / "out", device, layers, train, 1, data)


@pytest.mark.parametrize("stated", [{}, {"dim_in": 1000}, {"size": 1000, "with": "feats_values"}])
def test_an_affine_layer_takes_a_sparse_slot(tmp_path, device, stated):
    """It trains as `sparse_affine` does, and by default is as wide as the largest id needs."""
    (tmp_path / "x").write_text("".join(f"u{at} [ {at} 0.5 900 {at % 2 - 0.5} ]\n" for at in range(40)))
    (tmp_path / "y").write_text("".join(f"u{at} {at % 2}\n" for at in range(40)))
    data = {"train": {"feats": f"ark:{tmp_path}/x", "labels": f"ark:{tmp_path}/y", "sparse": {"feats": 2}}}

    def weight(*layers):
        (folder := tmp_path / f"run{len([*tmp_path.iterdir()])}").mkdir()
        _, model = trained(folder, device, [*layers, {"type": "softmax_ce"}], {"batch_size": 8}, 1, data)
        return model.params["affine0_ltp"].trans

    named = {"type": "sparse_affine", "id": "affine0", "with": "feats_values", "size": 1000 if stated else 901}
    assert torch.equal(weight({"type": "affine", "dim_out": 2, **stated}), weight(named | {"dim_out": 2}))
    with pytest.raises(RecipeError, match="'relu0' cannot take the sparse slot 'feats'"):
        weight({"type": "relu"})
    with pytest.raises(RecipeError, match=r"layers\[0\]: with a sparse input it takes no other"):
        weight({"type": "affine", "dim_out": 2, "with": "labels"})


def test_lambda_learns_to_rank_and_reports_ndcg(tmp_path, device):
    queries = [torch.randn(5 + at % 4, 3) for at in range(40)]
    reader = DatasetReader([(x, x[:, 0].clamp(0, 2).round().long()) for x in queries])
    layers = [{"type": "affine", "dim_out": 1}, {"type": "lambda", "k": 3}]
    train = {"chunk_size": "whole", "batch_size": 4, "evaluators": ["rankauc", "pnpair"], "l1": 1e-4}
    metrics, _ = trained(tmp_path, device, layers, train, 4, reader=reader)
    assert min(metrics["valid_ndcg3"], metrics["valid_rankauc"]) > 0.97
    assert "valid_pnpair" in metrics


def test_ctc_reads_the_columns_of_an_image(tmp_path, device):
    """Each utterance is one image, 3 high and 6 wide, with a token in every second column."""
    tokens = torch.randint(1, 3, (30, 3))
    images = torch.eye(3)[torch.stack([tokens, 0 * tokens], 2).flatten(1)].mT.flatten(1)
    reader = DatasetReader(list(zip(images[:, None], tokens, strict=True)), token_slots=["labels"])
    layers = [
        {"type": "block_expand", "shape": [1, 3, 6], "kernel": [3, 1]},
        {"type": "affine", "dim_out": 3},
        {"type": "ctc"},
    ]
    train = {"chunk_size": "whole", "batch_size": 5, "optimizer": {"type": "Adam", "lr": 0.1}}
    metrics, model = trained(tmp_path, device, layers, train, 6, reader=reader)
    assert metrics["valid_error_rate"] == 0
    paths = Predictor(model, "path", device=device).map(enumerate(images[:, None]))
    assert [path.tolist() for _, path in paths] == tokens.tolist()


@pytest.mark.parametrize(
    "ending",
    [
        [{"type": "softmax_ce"}, {"type": "scaling", "with": "weights"}],
        [{"type": "softmax"}, {"type": "cross_entropy", "with": ["labels", "weights"]}],
        [{"type": "hsigmoid", "num_classes": 2, "weighted": True, "with": ["labels", "weights"]}],
    ],
)
def test_a_weight_for_each_row_decides_what_is_learnt(ending, tmp_path):
    rows = {"feats": torch.ones(40, 1), "labels": torch.arange(40) % 2, "weights": torch.tensor([0.5, 1.5] * 20)}
    layers = [{"type": "affine", "dim_out": 2}, *ending]
    metrics, _ = trained(tmp_path, "cpu", layers, {"batch_size": 40, "momentum": 0}, 15, reader=DatasetReader([rows]))
    assert metrics["valid_loss"] == pytest.approx(-0.25 * math.log(0.25) - 0.75 * math.log(0.75), rel=1e-3)


def test_sum_cost_does_not_take_the_labels_as_weights(tmp_path):
    reader = DatasetReader([{"feats": torch.ones(4, 2), "labels": torch.full((4, 1), 9.0)}])
    layers = [{"type": "bias", "frozen": False}, {"type": "sum_cost"}]
    assert trained(tmp_path, "cpu", layers, {"lrate": 0}, 1, reader=reader)[0]["valid_loss"] == 2


def test_a_formulas_options_are_checked_like_any_layers():
    with pytest.raises(RecipeError, match="did you mean slope"):
        nt.model.graph.stack(3, [{"type": "slope_intercept", "slop": 2}])
    with pytest.raises(RecipeError, match=r"num_filters: Expected `int`"):
        nt.model.graph.stack(3, [{"type": "featmap_expand", "num_filters": "two"}])


def test_rankings_agree_with_a_count_of_the_pairs(device):
    scores, labels, lengths = (
        torch.randint(4, (9, 5, 1)).float(),
        torch.randint(3, (9, 5)),
        torch.tensor([9, 7, 1, 8, 0]),
    )
    aucs, ndcgs, signs = [], [], []
    for b, length in enumerate(lengths.tolist()):
        query = list(zip(scores[:length, b, 0].tolist(), labels[:length, b].tolist(), strict=True))
        own = [np.sign(s - t) for (s, a), (t, c) in itertools.permutations(query, 2) if a > c]
        aucs, signs = aucs + [(np.mean(own) + 1) / 2 for _ in own[:1]], signs + own
        found, ideal = (
            sum((2**label - 1) / math.log2(2 + at) for at, (_, label) in enumerate(sorted(query, key=key)[:3]))
            for key in (lambda pair: -pair[0], lambda pair: -pair[1])
        )
        ndcgs += [found / ideal] if ideal else []
    results = {}
    for evaluator in RankAUC(), PnPair(), NDCG(3):
        evaluator.update(scores.to(device), labels.to(device), lengths)
        results |= evaluator.result()
    wanted = {"rankauc": np.mean(aucs), "pnpair": signs.count(1) / signs.count(-1), "ndcg3": np.mean(ndcgs)}
    assert results == pytest.approx(wanted)
