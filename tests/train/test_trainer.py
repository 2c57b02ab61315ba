import math
import xml.etree.ElementTree

import numpy as np
import pytest
import torch

import nerv_torch as nt
from nerv_torch.data import CorpusError, DatasetReader, TableReader
from nerv_torch.train import Model, Predictor, RunError
from nerv_torch.train.convert import load_model, save_model
from nerv_torch.train.worker import Worker


def same_weights(a, b):
    return a.params.keys() == b.params.keys() and all(
        torch.equal(a.params[i].trans, b.params[i].trans) for i in a.params
    )


def split(corpus):
    return TableReader.from_folder(corpus, f"ark:{corpus}/labels.ark").hold_out(0.1)


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("dnn", []),
        ("lstmp", []),
        ("lstmp", ["train.chunk_size=whole", "model.layers.0.reverse=true", "train.lrate=0.03"]),
    ],
    ids=["dnn", "lstmp", "reverse"],
)
def test_the_reported_scores_are_those_of_the_saved_model(train, corpus, tmp_path, device, recipe, overrides):
    settings = [f"device={device}", "schedule.max_iter=3", "train.evaluators=['frame_error']", *overrides]
    _, history = train(*settings, recipe=recipe)
    model, (training, validation) = Model.load(tmp_path / "run"), split(corpus)
    predictor = Predictor(model, "posteriors", device=device)
    posteriors = np.concatenate([predictor(u["feats"], validation.cmvn(i, "feats")) for i, u in enumerate(validation)])
    labels = np.concatenate([utterance["labels"] for utterance in validation])

    best = [record for record in history if record["accepted"]][-1]
    assert best["valid_loss"] == pytest.approx(-np.log(posteriors[np.arange(len(labels)), labels]).mean(), rel=1e-4)
    assert best["valid_accuracy"] == pytest.approx(100 * (posteriors.argmax(1) == labels).mean())
    assert best["valid_frame_error"] == pytest.approx(1 - best["valid_accuracy"] / 100)
    assert best["valid_accuracy"] > 40  # chance is 17
    assert model.class_counts.tolist() == np.bincount(np.concatenate([u["labels"] for u in training])).tolist()
    assert [record["epoch"] for record in history] == [1, 2, 3]
    assert all(record["frames_per_second"] > 0 for record in history)
    picture = xml.etree.ElementTree.parse(tmp_path / "run/curves.svg")
    for curve in "train_loss", "valid_loss", "train_accuracy", "valid_accuracy", "lrate":
        assert len(picture.findall(f".//*[@id='{curve}']//{{*}}use")) == 3


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp64"])
@pytest.mark.parametrize("recipe", ["dnn", "lstmp"])
def test_other_precisions_follow_fp32(train, device, recipe, precision):
    settings = f"device={device}", "schedule.max_iter=1"
    (_, (exact,)), (_, (other,)) = (
        train(*settings, f"precision={p}", recipe=recipe, out=p) for p in ("fp32", precision)
    )
    assert other["train_loss"] == pytest.approx(exact["train_loss"], rel=0.02)


def test_the_seed_decides_the_result_and_the_profile_does_not(train, capsys, device):
    first, _ = train(f"device={device}", out="a")
    assert same_weights(first, train(f"device={device}", out="b", profile=True)[0])
    assert "backward us" in capsys.readouterr().out
    assert not same_weights(first, train(f"device={device}", "seed=1", out="c")[0])


def spoil(monkeypatch, epochs, value):
    """Overwrites a weight in the middle of some epochs."""
    real = Worker.train

    def train(self, epoch, start):
        for step, _ in enumerate(real(self, epoch, start)):
            if epoch in epochs and step >= 20:
                self.network.weights["affine1_bp"].trans[0, 0] = value
            yield

    monkeypatch.setattr(Worker, "train", train)


@pytest.mark.parametrize("value", [1000.0, math.nan], ids=["worse", "not finite"])
def test_a_bad_epoch_is_rolled_back(train, tmp_path, monkeypatch, device, value):
    good, _ = train(f"device={device}", "schedule.max_iter=1", out="good")
    spoil(monkeypatch, {2}, value)
    model, history = train(f"device={device}")
    assert [record["accepted"] for record in history] == [True, False]
    assert (history[1]["train_loss"] is None) == math.isnan(value)
    assert same_weights(model, good)
    assert same_weights(Model.load(tmp_path / "run"), good)


def test_training_stops_if_the_loss_stays_infinite(train, tmp_path, monkeypatch):
    spoil(monkeypatch, range(2, 99), math.inf)
    with pytest.raises(RunError, match=r"not finite in the last 3 epoch.*holds epoch 1"):
        train("schedule.max_iter=20")
    assert all(param.trans.isfinite().all() for param in Model.load(tmp_path / "run").params.values())


def test_a_run_that_only_diverges_writes_no_model(train, tmp_path):
    with pytest.raises(RunError, match="no model"):
        train("train.lrate=1e20")
    assert not (tmp_path / "run/model.safetensors").exists()


def test_bad_utterances_are_named_and_left_out_only_on_request(train, corpus, tmp_path, capsys):
    labels = dict(nt.io.read_kaldi(f"ark:{corpus}/labels.ark"))
    keys = split(corpus)[0].keys
    del labels[keys[0]]
    labels[keys[1]], labels[keys[2]] = labels[keys[1]][1:], labels[keys[2]] + 6
    nt.io.write_kaldi(f"ark:{tmp_path}/bad.ark", labels.items())
    bad = f"data.train.labels=ark:cat {tmp_path}/bad.ark |"
    with pytest.raises(CorpusError) as error:
        train(bad)
    assert [problem.key for problem in error.value.problems] == keys[:3]
    assert "skip_bad" in error.value.__notes__[0]
    with pytest.raises(CorpusError) as error:
        train("data.train.labels=ark:echo other 1 2 |")
    assert not hasattr(error.value, "__notes__")  # skipping them all would not help
    train(bad, "data.skip_bad=true")
    assert capsys.readouterr().err.count("warning: left out utterance") == 3


def test_soft_labels_that_are_one_hot_train_as_ids_do(train, corpus, tmp_path):
    with open(tmp_path / "post.ark", "w") as file:
        for key, ids in nt.io.read_kaldi(f"ark:{corpus}/labels.ark"):
            print(key, *(f"[ {id} 1 ]" for id in ids), file=file)
    hard, _ = train(out="hard")
    soft, _ = train(f"data.train.labels=ark:{tmp_path}/post.ark", "model.layers.4.compressed=false")
    torch.testing.assert_close(soft.params["affine0_ltp"].trans, hard.params["affine0_ltp"].trans, atol=1e-4, rtol=0)
    assert soft.class_counts.tolist() == hard.class_counts.tolist()


def test_an_autoencoder_is_judged_by_its_loss(train):
    layers = "[{type='affine', dim_out=8}, {type='mse'}]"
    model, history = train(f"model.layers={layers}", "model.inputs=['feats', 'feats']", "data.transforms=[]")
    assert history[-1]["valid_accuracy"] is None
    assert history[-1]["valid_loss"] < 0.01
    with pytest.raises(ValueError, match="MSELayer 'mse0' has no loglikes"):
        Predictor(model)


def test_a_recipe_goes_on_from_a_model(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, before = train(out="first")
    for out, extra in ("same layers", []), ("no layers", ["model.layers=[]"]):
        model, after = train("model.init=first", "train.lrate=0", "schedule.max_iter=1", *extra, out=out)
        assert same_weights(model, first)
        assert after[0]["valid_loss"] == pytest.approx([r for r in before if r["accepted"]][-1]["valid_loss"])


def test_a_recipe_starts_from_kaldis_model(train, data):
    folder = data / "formats/kaldi"
    corpus = "{feats='ark:feats.ark', labels='ark:pdf.ark'}"
    model = "{init='dnn.nnet', feature_transform='feature_transform.nnet'}"
    _, (record,) = train(
        f"data={{train={corpus}, valid={corpus}}}",
        f"model={model}",
        "train.lrate=0",
        "schedule.max_iter=1",
        data=folder,
    )
    posteriors, labels = (dict(nt.io.read_kaldi(f"ark:{folder / name}")) for name in ("dnn.out.ark", "pdf.ark"))
    losses = np.concatenate([-np.log(posteriors[key][np.arange(len(ids)), ids]) for key, ids in labels.items()])
    assert record["valid_loss"] == pytest.approx(losses.mean(), rel=1e-5)


def test_a_dataset_trains_as_its_files_do(train, corpus):
    def dataset(reader):
        return DatasetReader(list(reader), speakers=[reader.speaker(i) for i in range(len(reader))])

    training, validation = map(dataset, split(corpus))
    assert same_weights(train(out="a", train=training, valid=validation)[0], train(out="b")[0])


def test_a_plain_list_of_pairs_is_a_corpus(train, corpus):
    training, validation = split(corpus)
    pairs = [(utterance["feats"], utterance["labels"]) for utterance in training]
    plain, _ = train("data.transforms=[]", out="a", train=pairs, valid=list(validation))
    assert same_weights(plain, train("data.transforms=[]", out="b")[0])


def test_mixed_corpora_count_by_their_weights(train, corpus, tmp_path):
    one = "{feats='scp:feats.scp', labels='ark:labels.ark', utt2spk='utt2spk', weight=%d}"
    model, _ = train(f"data.train=[{one % 1}, {one % 2}]", f"data.valid={one % 1}", "schedule.max_iter=1")
    labels = np.concatenate([ids for _, ids in nt.io.read_kaldi(f"ark:{corpus}/labels.ark")])
    assert model.class_counts.tolist() == (3 * np.bincount(labels)).tolist()


def test_a_language_model_learns_a_fixed_text(train, tmp_path, device):
    (tmp_path / "text").write_text("the cat sat on the mat\n\n" * 100)
    layers = [
        "{type='embedding', vocab_size='vocabulary', dim_out=8, spread=1.0}",
        "{type='lstm', dim_out=16}",
        "{type='affine', dim_out='vocabulary'}",
        "{type='softmax_ce'}",
    ]
    settings = "data={train={text='text'}}", f"model={{layers=[{', '.join(layers)}]}}", "schedule.max_iter=6"
    model, history = train(*settings, f"device={device}", "train.lrate=0.3", recipe="lstmp", data=tmp_path)
    assert history[-1]["valid_perplexity"] < 1.1
    ids = [model.vocabulary.index(word) for word in ["<eos>", "the", "cat", "sat", "on", "the"]]
    guesses = Predictor(Model.load(tmp_path / "run"), "posteriors", device=device)(np.array(ids)).argmax(1)
    assert " ".join(model.vocabulary[id] for id in guesses) == "the cat sat on the mat"


def test_tensorboard_has_each_epoch_once(train, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train()
    _, history = train()
    scalars = events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("valid_loss")
    assert [(s.step, s.value) for s in scalars] == [(r["epoch"], pytest.approx(r["valid_loss"])) for r in history]


@pytest.mark.parametrize(("names", "matrices"), [("", 3), (", id='a'", 3), (", params={ltp='tied'}", 1)])
def test_repeated_graphs_share_only_what_is_named(train, corpus, tmp_path, names, matrices):
    block = f"{{repeat=3, type='graph', layers=[{{type='affine', dim_out=24{names}}}, {{type='relu'}}]}}"
    model, _ = train(f"model.layers.1={block}", "schedule.max_iter=1")
    square = [param.trans for param in model.params.values() if param.trans.shape == (24, 24)]
    assert len({matrix.sum().item() for matrix in square}) == matrices
    assert {"affine0_ltp", "affine1_ltp"} < model.params.keys()
    features, cmvn = split(corpus)[1][0]["feats"], split(corpus)[1].cmvn(0, "feats")
    for name in "model.safetensors", "model.nerv":
        save_model(model, tmp_path / name)
        np.testing.assert_array_equal(
            Predictor(load_model(tmp_path / name))(features, cmvn), Predictor(model)(features, cmvn)
        )
    train(f"model.layers.1={block}")


def test_the_reported_loss_has_its_weight(train):
    settings = "train.lrate=0", "schedule.max_iter=1"
    layers = "{type='affine', dim_out=6}, {type='softmax_ce'}"
    _, (plain,) = train(*settings, f"model.layers=[{layers}]", out="plain")
    _, (weighted,) = train(*settings, f"model.layers=[{layers}, {{type='combiner', lambdas=[0.25]}}]")
    for key in "train_loss", "valid_loss":
        assert weighted[key] == pytest.approx(plain[key] / 4)


def test_gradients_that_are_not_finite_stop_the_run_and_say_so(train, capsys, device):
    with pytest.raises(RunError, match="a gradient was not finite in the last 2 epoch"):
        train("model.layers.1={type='activation', activation='sqrt'}", "model.layers.0.gain=0", f"device={device}")
    assert "epoch 1 met a gradient that was not finite" in capsys.readouterr().err
