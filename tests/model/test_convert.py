from pathlib import Path

import numpy as np
import pytest
import torch

from nerv_torch.data import Cmvn, Deltas, Normalize, Pipeline, Rearrange, Splice
from nerv_torch.infer import Predictor
from nerv_torch.io import Component, FormatError, read_kaldi, read_nerv, read_nnet1, write_kaldi, write_nnet1
from nerv_torch.model import graph
from nerv_torch.model.convert import convert, load_model, save_model
from nerv_torch.model.model import Model
from nerv_torch.network import Network

RANDOM = np.random.default_rng(0)
FEATS = {"a": RANDOM.standard_normal((12, 3), np.float32), "b": RANDOM.standard_normal((2, 3), np.float32)}
LAST = [{"type": "affine", "dim_out": 5}, {"type": "softmax_ce"}]
STACKS = {
    "dnn": [
        {"type": "affine", "dim_out": 7},
        *({"type": name} for name in ("relu", "dropout", "bias", "window")),
        {"type": "projection", "dim_out": 4},
        *({"type": name} for name in ("tanh", "sigmoid")),
    ],
    "lstmp": [{"type": "lstmp", "dim_out": 4, "cell_dim": 6, "cell_clip": 0.3}],
    "blstm": [
        {
            "type": "graph",
            "layers": [
                {"type": "lstm", "id": "back", "dim_out": 3, "reverse": True},
                {"type": "lstm", "id": "forth", "dim_out": 3},
                {"type": "concat", "id": "both"},
            ],
            "connections": [
                ["<input>[1]", "back[1]"],
                ["<input>[1]", "forth[1]"],
                ["forth[1]", "both[1]"],
                ["back[1]", "both[2]"],
                ["both[1]", "<output>[1]"],
            ],
        }
    ],
    "nested lstm": [{"type": "graph", "layers": [{"type": "lstm", "dim_out": 4, "peepholes": False}]}],
}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_kaldi("ark:feats.ark", FEATS)


def random_model(layers, transforms=(), **options):
    pipeline = Pipeline(transforms)
    description = graph.stack(pipeline.output_dim(3), layers)
    params = Network(graph.build(description), None, batch_size=1).get_params()
    for param in params.values():
        param.trans.normal_(0, 0.5)
    return Model(description, params, pipeline, **options)


def posteriors(model, x):
    x = torch.tensor(model.transforms(x))[:, None]
    net = Network(
        graph.build(graph.without_softmax(model.graph)), model.params, batch_size=1, chunk_size=len(x), predict=True
    )
    net.eval()
    return net.propagate([x])[0].reshape(len(x), -1).softmax(1).numpy()


def assert_outputs(model, feats, outputs):
    expected = dict(read_kaldi(outputs))
    for key, x in read_kaldi(feats):
        np.testing.assert_allclose(posteriors(model, x), expected[key], rtol=0, atol=1e-5)


@pytest.mark.parametrize("form", ["nnet", "txt.nnet"])
def test_kaldis_models_give_kaldis_outputs_in_every_format(data, form):
    folder = data / "formats/kaldi"
    for name, transform, feats in ("dnn", folder / f"feature_transform.{form}", "feats"), ("lstmp", None, "feats.cmvn"):
        source = folder / f"{name}.{form}"
        for target in "a.safetensors", "b.nerv", "c.txt.nnet", "d.nnet":
            convert(source, target, feature_transform=transform)
            assert_outputs(load_model(target), folder / f"{feats}.ark", folder / f"{name}.out.ark")
            source, transform = target, None


@pytest.mark.parametrize("target", ["a.nnet", "a.txt.nnet"])
@pytest.mark.parametrize("stack", STACKS)
def test_real_kaldi_gets_our_outputs(kaldi, stack, target):
    normalize = Normalize(RANDOM.standard_normal(18), RANDOM.standard_normal(18))
    transforms = [Cmvn(per="utterance"), Deltas(1), Splice(1), Rearrange(3), normalize]
    model = random_model(STACKS[stack] + LAST, transforms, class_counts=np.arange(1.0, 6))
    outside, counts = save_model(model, target)
    assert "apply-cmvn --norm-vars=false (by utterance) and add-deltas --delta-order=1 --delta-window=2" in outside
    assert f"{target}.counts" in counts
    kaldi(
        "compute-cmvn-stats ark:feats.ark ark:cmvn.ark && apply-cmvn ark:cmvn.ark ark:feats.ark ark:- |"
        f"add-deltas --delta-order=1 ark:- ark:in.ark && nnet-forward {target} ark:in.ark ark:out.ark &&"
        f"nnet-forward --apply-log --class-frame-counts={target}.counts {target} ark:in.ark ark:loglikes.ark"
    )
    assert_outputs(model, "ark:feats.ark", "ark:out.ark")
    assert_outputs(load_model(target), "ark:in.ark", "ark:out.ark")
    expected = np.log(posteriors(model, FEATS["a"]) / (np.arange(1, 6) / 15))
    np.testing.assert_allclose(dict(read_kaldi("loglikes.ark"))["a"], expected, atol=1e-4)


def test_a_target_delay_stays_undone_in_kaldi(kaldi):
    model = random_model(STACKS["lstmp"] + LAST, target_delay=3)
    save_model(model, "a.nnet")
    kaldi("nnet-forward a.nnet ark:feats.ark ark:out.ark")
    np.testing.assert_allclose(dict(read_kaldi("out.ark"))["a"][:-3], posteriors(model, FEATS["a"])[3:], atol=1e-5)
    assert load_model("a.nnet").target_delay == 3


def test_a_splice_in_mid_network(kaldi):
    def affine(dim_in, dim_out):
        arrays = {"weight": RANDOM.standard_normal((dim_out, dim_in)), "bias": RANDOM.standard_normal(dim_out)}
        return Component("AffineTransform", dim_in, dim_out, arrays)

    splice = Component("Splice", 4, 12, {"offsets": np.array([-5, 0, 2])})
    write_nnet1("a.nnet", [affine(3, 4), Component("Sigmoid", 4, 4), splice, affine(12, 5), Component("Softmax", 5, 5)])
    convert("a.nnet", "b.nerv")
    convert("b.nerv", "c.nnet")
    for name in "a.nnet", "c.nnet":
        kaldi(f"nnet-forward {name} ark:feats.ark ark:out.ark")
        assert_outputs(load_model("b.nerv"), "ark:feats.ark", "ark:out.ark")


def test_a_nerv_file_and_its_recipe_keep_everything():
    transforms = [Cmvn(), Splice(offsets=[-1, 2]), Normalize(RANDOM.standard_normal(6))]
    options = {"class_counts": np.arange(5.0), "target_delay": 2, "vocabulary": ["é", '"', "<eos>"]}
    model = random_model(STACKS["nested lstm"] + LAST, transforms, **options)
    save_model(model, "a.nerv")
    back = load_model("a.nerv")
    assert (back.graph, back.target_delay, back.vocabulary) == (model.graph, 2, model.vocabulary)
    np.testing.assert_equal(
        [back.transforms.state(), back.class_counts], [model.transforms.state(), model.class_counts]
    )
    assert all(torch.equal(back.params[id].trans, param.trans) for id, param in model.params.items())


def test_nervs_own_file_needs_a_recipe_that_fits(data, tmp_path):
    source, recipe = data / "nerv/dnn_init.nerv", tmp_path / "dnn.toml"
    text = """[model]
layers = [{ repeat = 2, layers = [{ type = "affine", dim_out = 24 }, { type = "sigmoid" }] },
          { type = "affine", dim_out = 7 }, { type = "softmax_ce" }]"""
    with pytest.raises(FormatError, match="no wiring"):
        load_model(source)
    recipe.write_text(text.replace("repeat = 2", "repeat = 3"))
    with pytest.raises(FormatError, match=r"dnn_init\.nerv: .*'affine3_ltp', which is not in the file"):
        load_model(source, recipe)
    assert len(load_model(source, recipe, partial=True).params) == 6
    recipe.write_text(text)
    convert(source, "a.nnet", recipe)
    np.testing.assert_array_equal(read_nnet1("a.nnet")[0].arrays["weight"].T, read_nerv(source)["affine0_ltp"].matrix)
    with pytest.raises(FileExistsError, match=r"dnn\.toml"):
        convert(source, "dnn.nerv", recipe)
    assert (recipe.read_text(), (tmp_path / "dnn.nerv").exists()) == (text, False)


@pytest.mark.parametrize("layer", [{"type": "gru", "dim_out": 2}, {"type": "lstm", "dim_out": 2, "reverse": True}])
def test_what_nnet1_cannot_hold_is_refused_by_name(tmp_path, layer):
    with pytest.raises(ValueError, match=f"no component for .*{layer['type']}0"):
        save_model(random_model([layer, *LAST]), "a.nnet")
    assert not (tmp_path / "a.nnet").exists()


def test_other_mistakes(data):
    folder = data / "formats/kaldi"
    with pytest.raises(FormatError, match="leads to width 143"):
        load_model(folder / "lstmp.nnet", feature_transform=folder / "feature_transform.nnet")
    with pytest.raises(FormatError, match=r"feats\.ark: this is not a"):
        load_model("feats.ark")
    with pytest.raises(ValueError, match="end the name in"):
        convert(folder / "dnn.nnet", "a.bin")


def wired_model(layers, connections, **options):
    description = graph.complete({"layers": layers, "connections": connections}, [3, None, None])
    return Model(description, Network(graph.build(description)).get_params(), **options)


@pytest.mark.parametrize("target", ["a.nnet", "a.nerv", "a.safetensors"])
@pytest.mark.parametrize(
    "outputs", [("main_ce", "aux_ce"), ("aux_ce", "main_ce"), ("hidden", "aux_ce", "main_ce"), ("sum",)]
)
def test_the_first_loss_keeps_its_priors_however_the_outputs_are_wired(outputs, target):
    layers = [{"type": "tanh", "id": "hidden"}, *({"type": "affine", "id": id, "dim_out": 4} for id in ("aux", "main"))]
    layers += [{"type": "softmax_ce", "id": id} for id in ("main_ce", "aux_ce")]
    edges = [["<input>[1]", "hidden[1]"], *([f"{id}[1]", f"<output>[{n}]"] for n, id in enumerate(outputs, 1))]
    for port, id in (2, "aux"), (3, "main"):
        edges += [["hidden[1]", f"{id}[1]"], [f"{id}[1]", f"{id}_ce[1]"], [f"<input>[{port}]", f"{id}_ce[2]"]]
    if "sum" in outputs:
        layers.append({"type": "combiner", "id": "sum", "lambdas": [0.3, 1.0]})
        edges += [["aux_ce[1]", "sum[1]"], ["main_ce[1]", "sum[2]"]]
    model = wired_model(layers, edges, class_counts=np.arange(1.0, 5))
    save_model(model, target)
    logits = torch.tensor(FEATS["a"]).tanh() @ model.params["main_ltp"].trans + model.params["main_bp"].trans
    expected = logits.log_softmax(1).numpy() - np.log(np.arange(1, 5) / 10)
    np.testing.assert_allclose(Predictor(load_model(target))(FEATS["a"]), expected, atol=1e-5)


def test_an_mse_may_take_its_target_first():
    layers = [{"type": "affine", "id": "top", "dim_out": 3}, {"type": "mse", "id": "mse", "dim": 3}]
    edges = [["<input>[1]", "top[1]"], ["<input>[2]", "mse[1]"], ["top[1]", "mse[2]"], ["mse[1]", "<output>[1]"]]
    model = wired_model(layers, edges)
    save_model(model, "a.nnet")
    expected = FEATS["a"] @ model.params["top_ltp"].trans.numpy() + model.params["top_bp"].trans.numpy()
    for each in model, load_model("a.nnet"):
        np.testing.assert_allclose(Predictor(each, "network")(FEATS["a"]), expected, atol=1e-5)


def test_a_model_and_the_files_beside_it_are_replaced_as_one():
    Path("final.nnet").write_text("old")
    Path("final.nnet.counts").mkdir()
    with pytest.raises(IsADirectoryError):
        save_model(random_model(LAST, [Deltas(1)], class_counts=np.ones(5)), "final.nnet")
    assert Path("final.nnet").read_text() == "old"
    assert not Path("delta_opts").exists()


def test_repeated_graphs_in_a_nerv_file_open_with_the_original_recipe():
    model = random_model([{"repeat": 2, "type": "graph", "layers": [{"type": "affine", "dim_out": 3}]}])
    model.params.save("a.nerv")
    Path("own.toml").write_text('model.layers = [{repeat=2, type="graph", layers=[{type="affine", dim_out=3}]}]')
    loaded = load_model("a.nerv", "own.toml")
    assert len(loaded.params) == 4
    np.testing.assert_array_equal(posteriors(loaded, FEATS["a"]), posteriors(model, FEATS["a"]))
