import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import nerv_torch as nt
from nerv_torch import layers as L
from nerv_torch.data import Pipeline
from nerv_torch.data.reader import cmvn_statistics
from nerv_torch.data.tokens import Characters
from nerv_torch.infer import Predictor
from nerv_torch.model import Model
from nerv_torch.model import graph as graphs
from nerv_torch.model.onnx import to_onnx
from nerv_torch.ops import ACTIVATIONS
from tests.cli.test_cli import run

WIDTH = 12
TOP = [{"type": "affine", "id": "top", "dim_out": 4}, {"type": "softmax_ce", "id": "ce"}]
ENDS = [["top[1]", "ce[1]"], ["<input>[2]", "ce[2]"], ["ce[1]", "<output>[1]"]]


def layer(type, **options):
    return {"type": type, **options}


def wired(layers, *connections):
    return {"layers": [*layers, *TOP], "connections": [*connections, *ENDS]}


IMAGE = {"shape": [2, 2, 3]}
BY_ROW = {
    **{name: [layer("sigmoid"), layer("activation", activation=name)] for name in ACTIVATIONS},
    **{name: [layer(name)] for name in ["gelu", "silu", "softmax", "identity", "dropout", "layer_norm", "length_norm"]},
    **{name: [layer(name)] for name in ["bias", "window", "parametric_relu", "torch.nn.Mish"]},
    "trans_fc": [layer("clip_gradient", threshold=1.0), layer("trans_fc", dim_out=5)],
    "formulas": [layer("prelu"), layer("maxid"), layer("embedding", vocab_size=WIDTH, dim_out=3)],
    "projection": [layer("projection", dim_out=5), layer("lstm_gate", dim_out=3)],
    "select": [layer("select", columns=[3, 3, 0]), layer("block_softmax", blocks=[1, 2])],
    "batch_norm": [layer("batch_norm", channels=3), layer("maxout", groups=2, channels=4)],
    "cross_map_norm": [layer("cross_map_norm", channels=6, size=4, alpha=0.3)],
    "conv": [layer("conv", **IMAGE, channels=4, kernel=2, padding=[1, 0, 0, 2], stride=[1, 2], groups=2)],
    "pool": [layer("pool", **IMAGE, kernel=2, stride=1, padding=1)],
    "avg pool": [layer("pool", **IMAGE, kernel=2, padding=1, mode="avg")],
    "torch.nn.Linear": [layer("torch.nn.Linear", out_features=5), layer("torch.nn.BatchNorm1d")],
}
STREAMING = {
    "tdnn": [layer("tdnn", dim_out=5, kernel=4, stride=3), layer("tdnn", dim_out=5, dilation=2, stride=2)],
    "causal": [
        layer("tdnn", dim_out=5, causal=True, stride=2),
        layer("stack", length=3),
        layer("stack", length=1, start=2),
    ],
    "residual": [layer("stack", length=2), {"repeat": 2, **layer("residual", layers=[layer("tdnn", dim_out=24)])}],
    "row_conv": [layer("gru", dim_out=3), layer("row_conv", length=3)],
    "padding table": [layer("context_projection", start=-2, length=5, trainable_padding=True)],
    "padding ahead": [layer("context_projection", start=1, length=2, trainable_padding=True)],
    "lstm": [layer("tdnn", dim_out=5, stride=2), layer("lstm", dim_out=6, num_layers=2, dropout=0.1)],
    "plain lstm": [layer("lstm", dim_out=6, peepholes=False)],
    "clipped lstm": [layer("lstm", dim_out=6, cell_clip=0.3, peepholes=False)],
    "lstmp": [layer("stack", length=3), layer("lstmp", dim_out=3, cell_dim=6)],
    "gru": [layer("gru", dim_out=5), layer("gru", dim_out=6, reset_after=True)],
    "rnn": [layer("rnn", dim_out=5, activation=name) for name in ("sigmoid", "relu", "tanh")],
    "two inputs": wired(
        [layer("elem_mul", id="m", dim=WIDTH), layer("cos_sim", id="c", dim=WIDTH, scale=2.0)],
        *(["<input>[1]", "m[1]", -2], ["<input>[1]", "m[2]", 3], ["m[1]", "c[1]"], ["<input>[1]", "c[2]"]),
        ["c[1]", "top[1]", -1],
    ),
    "cycle": wired(
        [layer("lstm_gate", id="mix", dim_in=[WIDTH, 5, 5], dim_out=5, diagonal=[3]), layer("tanh", id="state")],
        *(["<input>[1]", "mix[1]", -1], ["state[1]", "mix[2]", 1], ["mix[1]", "mix[3]", 3], ["mix[1]", "state[1]"]),
        ["state[1]", "top[1]", 1],
    ),
}
WHOLE = {
    "bidirectional": [
        layer("lstm", dim_out=3, bidirectional=True, num_layers=2),
        layer("gru", dim_out=3, reverse=True),
    ],
    "bidirectional lstmp": [
        layer("tdnn", dim_out=5, stride=3),
        layer("lstmp", dim_out=3, cell_dim=4, bidirectional=True),
    ],
    "sequence layers": [layer("sequence_softmax"), layer("residual", layers=[layer("sequence_pool", mode="max")])],
    "repeat": [layer("residual", layers=[layer("global_pool"), layer("tanh"), layer("repeat")])],
    **{mode: [layer("global_pool", mode=mode)] for mode in ("mean", "sum", "sqrt", "max", "first", "last")},
    "torch.nn.Conv1d": [layer("torch.nn.Conv1d", out_channels=5, kernel_size=3, padding="same")],
    "attention": [layer("torch.nn.TransformerEncoderLayer", nhead=2, dim_feedforward=8, batch_first=True)],
}


def make(graph, transforms=(), delay=0, widths=(WIDTH,), **more):
    """With weights that are not those of a new network, whose biases are zero."""
    pipeline = Pipeline.from_recipe(transforms)
    graph = {"layers": [*graph, *TOP]} if isinstance(graph, list) else graph
    graph = graphs.complete(graph, [pipeline.output_dim(widths[0]), *widths[1:]], inputs=["feats", "labels", "ivector"])
    params = nt.Network(graphs.build(graph), None, 1, 4, max_tokens=1).get_params()
    for param in params.values():
        param.trans += (0.2 * torch.rand(param.trans.shape) - 0.1).to(param.trans)
    return Model(graph, params, pipeline, np.array([1.0, 0.0, 3.0, 4.0]), delay, **more)


class Runner:
    def __init__(self, graph):
        onnx.checker.check_model(graph, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
        self.inputs = {port.name: port for port in self.session.get_inputs()}

    def __call__(self, *pieces, **others):
        """The output for a batch of utterances that come in these pieces."""
        feed = {
            name: np.zeros(
                [len(pieces[0]) if isinstance(n, str) else n for n in port.shape], int if "int" in port.type else "f"
            )
            for name, port in self.inputs.items()
        }
        feed = {name: x.astype(np.float32) if x.dtype == float else x for name, x in (feed | others).items()}
        names, rows = [port.name for port in self.session.get_outputs()], []
        for number, piece in enumerate(pieces, 1):
            feed |= {next(iter(feed)): piece} | (
                {"more": np.array([number < len(pieces)], int)} if "more" in feed else {}
            )
            output, *states = self.session.run(None, feed)
            feed |= {name.removeprefix("next_"): state for name, state in zip(names[1:], states, strict=True)}
            rows.append(output)
        return np.concatenate(rows, 1)


def check(model, streams, output="network", draw=lambda random, n: random.standard_normal((2, n, WIDTH), np.float32)):
    runner, predictor, random = Runner(to_onnx(model, output)), Predictor(model, output), np.random.default_rng(0)
    assert ("more" in runner.inputs) == streams
    for length in 1, 2, 7, 40:
        batch = draw(random, length)
        expected = np.stack([predictor(x) for x in batch])
        np.testing.assert_allclose(runner(batch).reshape(expected.shape), expected, atol=2e-5, rtol=1e-5)
        for cuts in (3, 2 * length) if streams else ():
            pieces = np.split(batch, np.sort(random.integers(batch.shape[1] + 1, size=cuts)), 1)
            np.testing.assert_allclose(runner(*pieces), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", [*BY_ROW, *STREAMING, *WHOLE])
def test_each_layer_gives_our_output_whole_and_in_pieces(name):
    check(make((BY_ROW | STREAMING | WHOLE)[name]), name in STREAMING)


@pytest.mark.parametrize("name", ["tdnn", "lstm", "cycle", "sigmoid", "mean"])
@pytest.mark.parametrize("output", ["loglikes", "posteriors"])
def test_transforms_and_a_target_delay(name, output):
    random = np.random.default_rng(0)
    transforms = [
        layer("deltas"),
        layer("splice", offsets=[-3, 0, 1]),
        layer("rearrange", step=3),
        layer("normalize", shift=random.random(108), scale=random.random(108)),
        layer("affine", weight=random.random((108, WIDTH)) - 0.5, bias=random.random(WIDTH)),
        layer("activation", function="tanh"),
    ]
    check(make((BY_ROW | STREAMING | WHOLE)[name], transforms, delay=4), name != "mean", output)


def test_cmvn_and_an_ivector():
    check(make([], [layer("cmvn", per="utterance")]), False)
    layers = [layer("stack", length=2), {**layer("concat"), "with": "ivector"}, layer("gru", dim_out=3), *TOP]
    graph = {"layers": layers, "axes": ["time", "time", "sequence"]}
    model = make(graph, [layer("cmvn", variance=True)], widths=(WIDTH, 1, 3))
    x, ivector = np.random.default_rng(0).random((1, 9, WIDTH), np.float32), np.float32([1, -2, 3])
    cmvn = cmvn_statistics(x[0] * 2)
    found = Runner(to_onnx(model, "network"))(x[:, :4], x[:, 4:], cmvn=cmvn[None], input2=ivector[None])
    np.testing.assert_allclose(found[0], Predictor(model, "network")(x[0], cmvn, [ivector]), atol=2e-5)


@pytest.mark.parametrize(
    "first",
    [layer("embedding", vocab_size=4, dim_out=3), layer("torch.nn.Embedding", num_embeddings=4, embedding_dim=3)],
)
def test_a_language_model(first):
    model = make([first, layer("lstm", dim_out=3)], widths=[1], vocabulary=list("abcé"))
    check(model, True, draw=lambda random, n: random.integers(4, size=(2, n)))
    assert {fact.key: json.loads(fact.value) for fact in to_onnx(model).metadata_props}["vocabulary"] == list("abcé")


@pytest.mark.parametrize(("name", "output"), [("dnn", "posteriors"), ("lstmp", "network")])
def test_the_command_converts_kaldis_models(data, tmp_path, name, output):
    folder = data / "formats/kaldi"
    transform = ["--feature-transform", folder / "feature_transform.nnet"] * (name == "dnn")
    report = run("convert", folder / f"{name}.nnet", tmp_path / "m.onnx", "--output", output, *transform)
    assert "input feats: float32 [batch, frames, 13]" in report
    key, x = next(nt.io.read_kaldi(f"ark:{folder}/feats{'.cmvn' * (name == 'lstmp')}.ark"))
    expected = dict(nt.io.read_kaldi(f"ark:{folder}/{name}.out.ark"))[key]
    np.testing.assert_allclose(Runner(onnx.load(tmp_path / "m.onnx"))(x[None])[0], expected, atol=1e-4)


def test_a_tagger_gives_its_emissions_and_transitions():
    model = make({"layers": [TOP[0], layer("crf", id="crf")]})
    check(model, False)
    facts = {fact.key: json.loads(fact.value) for fact in to_onnx(model, "network").metadata_props}
    assert facts["transitions"] == model.params["crf_transitions"].trans.tolist()


def test_a_layer_with_no_onnx_form_is_named(monkeypatch):
    class Own(L.TanhLayer):
        def propagate(self, input, output):
            output[0].copy_(input[0])

    monkeypatch.setitem(L.LAYER_TYPES, "own", Own)
    with pytest.raises(ValueError, match="Own 'own0' cannot be written as ONNX"):
        to_onnx(make([layer("own")]))
    with pytest.raises(ValueError, match="SeqReshapeLayer 'seqreshape0' cannot be written as ONNX"):
        to_onnx(make([layer("seqreshape", dim_out=6), layer("global_pool")]))
    backwards = wired(
        [layer("affine", id="mix", dim_in=[WIDTH, 5], dim_out=5)],
        *(["<input>[1]", "mix[1]"], ["mix[1]", "mix[2]", -1], ["mix[1]", "top[1]"]),
    )
    with pytest.raises(ValueError, match="the cycle through mix cannot be written as ONNX: a shift on it looks ahead"):
        to_onnx(make(backwards))


@pytest.mark.parametrize("causal", [False, True])
def test_a_recogniser_takes_samples(causal):
    layers = [layer("fbank", dim_out=10), layer("cmvn", causal=causal), layer("spec_augment")]
    layers += [
        layer("tdnn", dim_out=6, stride=3),
        layer("lstm", dim_out=5, bidirectional=not causal),
        TOP[0],
        layer("ctc"),
    ]
    model = make(
        {"layers": layers, "axes": ["time", "tokens"]}, widths=(80, 1), tokens=Characters("ab"), sample_rate=8000
    )
    check(model, causal, draw=lambda random, n: 0.1 * random.standard_normal((2, 67 * n), np.float32))
    facts = {fact.key: json.loads(fact.value) for fact in to_onnx(model, "network").metadata_props}
    assert facts == {
        "stride": 240,
        "tokens": ["<blank>", " ", "a", "b"],
        "blank": 0,
        "separator": 1,
        "sample_rate": 8000,
    }
