import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import nerv_torch as nt
from nerv_torch.data import Pipeline
from nerv_torch.infer import Predictor
from nerv_torch.infer.packing import pack
from nerv_torch.model import Model
from nerv_torch.model import graph as graphs

TOP = [{"type": "affine", "id": "top", "dim_out": 4}, {"type": "softmax_ce", "id": "ce"}]
LSTMP = {"type": "lstmp", "id": "rnn", "cell_dim": 6, "dim_out": 5}
AHEAD = [["<input>[1]", "rnn[1]", -1], ["rnn[1]", "top[1]", -2], ["top[1]", "ce[1]"], ["<input>[2]", "ce[2]"]]
GRAPHS = {
    "feed-forward": {"layers": [{"type": "affine", "dim_out": 5}, {"type": "dropout"}, {"type": "tanh"}, *TOP]},
    "recurrent": {"layers": [LSTMP, *TOP]},
    "look-ahead": {"layers": [LSTMP, *TOP], "connections": [*AHEAD, ["ce[1]", "<output>[1]"]]},
    "softmax": {"layers": [TOP[0], {"type": "softmax"}]},
    "nested softmax": {"layers": [{"type": "graph", "layers": [TOP[0], {"type": "softmax"}]}]},
    "reverse": {"layers": [LSTMP | {"reverse": True}, *TOP]},
}
TRANSFORMS = [{"type": "deltas", "order": 1}, {"type": "splice", "offsets": [-2, 0, 1]}]


def make(kind, delay=0, transforms=TRANSFORMS):
    pipeline = Pipeline.from_recipe(transforms)
    graph = graphs.complete(GRAPHS[kind], [pipeline.output_dim(3)])
    params = nt.Network(graphs.build(graph), None, 1, 4).get_params()
    return Model(graph, params, pipeline, np.array([1.0, 0.0, 3.0, 4.0]), delay)


def one_pass(model, features):
    """The logits from a float64 network that holds the whole utterance in one chunk."""
    x = torch.tensor(np.pad(model.transforms(features), [(0, model.target_delay), (0, 0)], "edge"))
    net = nt.Network(model.build(), model.params, 1, len(x) + 4, precision="fp64", predict=True).eval()
    (y,) = net.propagate([torch.cat([x, x.new_zeros(4, x.shape[1])])], [len(x)])
    return y[model.target_delay : len(x), 0].numpy()


def features(frames):
    return np.random.default_rng(frames).standard_normal((frames, 3), np.float32)


@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.parametrize("kind", ["feed-forward", "recurrent", "look-ahead", "reverse"])
def test_batched_utterances_equal_single_passes(kind, delay, device):
    model = make(kind, delay)
    lengths = [5, 150, 0, 1, 64, 67, 1100, *range(20, 48)]
    results = list(Predictor(model, "network", device=device).map((str(n), features(n)) for n in lengths))
    assert [(key, output.shape) for key, output in results] == [(str(n), (n, 4)) for n in lengths]
    for key, output in results[:2] + results[3:9]:
        np.testing.assert_allclose(output, one_pass(model, features(int(key))), atol=2e-5)


@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.parametrize("kind", ["feed-forward", "recurrent", "look-ahead"])
def test_streaming_in_uneven_pieces_equals_one_pass(kind, delay, device):
    predictor = Predictor(make(kind, delay), "posteriors", device=device)
    stream, random = predictor.stream(), np.random.default_rng(0)
    for frames in 90, 0, 2, 11:
        x, rows, sent = features(frames), [], 0
        for piece in np.split(x, np.sort(random.integers(0, frames + 1, 8))):
            rows.append(stream.push(piece))
            sent += len(piece)
            assert sum(map(len, rows)) == max(0, sent - stream.latency)
        np.testing.assert_allclose(np.concatenate([*rows, stream.finish()]), predictor(x), atol=1e-5)


@pytest.mark.parametrize("order", ["window lstm", "lstm window", "lstm window lstm", "lstm past"])
def test_streaming_keeps_its_state_as_the_pieces_grow_and_shrink(order, device):
    kinds = {
        "lstm": {"type": "lstm", "dim_out": 5, "num_layers": 2},
        "window": {"type": "tdnn", "dim_out": 5, "kernel": 5, "stride": 2},
        "past": {"type": "tdnn", "dim_out": 5, "causal": True},
    }
    graph = graphs.stack(3, [*map(kinds.get, order.split()), *TOP])
    model = Model(graph, nt.Network(graphs.build(graph), None, 1, 4).get_params())
    stream, pieces = Predictor(model, "network", device=device).stream(), [*map(features, (3, 8, 600, 1, 40, 9, 70, 2))]
    rows = np.concatenate([*map(stream.push, pieces), stream.finish()])
    np.testing.assert_allclose(rows, Predictor(model, "network")(np.concatenate(pieces)), atol=1e-5)


def test_a_model_that_needs_the_whole_utterance_does_not_stream():
    with pytest.raises(ValueError, match="its network needs the whole utterance"):
        Predictor(make("reverse")).stream()
    with pytest.raises(ValueError, match="its CMVN needs the whole utterance"):
        Predictor(make("recurrent", transforms=[{"type": "cmvn", "per": "utterance"}])).stream()


def test_loglikes_are_log_posteriors_minus_log_priors(device):
    model, x = make("feed-forward"), features(9)
    loglikes, posteriors = (Predictor(model, output, device=device)(x) for output in ("loglikes", "posteriors"))
    np.testing.assert_allclose(loglikes[:, [0, 2, 3]], np.log(posteriors[:, [0, 2, 3]] * 8 / [1, 3, 4]), atol=1e-5)
    assert np.isfinite(loglikes).all()
    assert (loglikes[:, 1] < -1e18).all()


@pytest.mark.parametrize(
    ("counts", "message"), [(None, "no class counts"), (np.ones(3), "4 classes"), (-np.ones(4), "not negative")]
)
def test_loglikes_need_good_counts(counts, message):
    model = make("feed-forward")
    model.class_counts = counts
    with pytest.raises(ValueError, match=message):
        Predictor(model)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.ones((4, 2)), "takes a width of 18, but the input gives 12"),
        (np.array([[0, 0, 0], [0, np.inf, 0]]), "frame 1"),
    ],
)
def test_bad_features_are_named(bad, message):
    with pytest.raises(ValueError, match=f"utterance b: .*{message}"):
        list(Predictor(make("recurrent")).map([("a", features(3)), ("b", bad)]))


def test_a_missing_parameter_is_not_made_up():
    model = make("recurrent")
    model.params = nt.ParamRepo(param for id, param in model.params.items() if id != "top_bp")
    with pytest.raises(ValueError, match="no parameter top_bp"):
        Predictor(model)


@pytest.mark.parametrize("kind", ["softmax", "nested softmax"])
def test_a_final_softmax_is_not_applied_twice(kind):
    posteriors, outputs = (Predictor(make(kind), output)(features(5)) for output in ("posteriors", "network"))
    np.testing.assert_allclose(posteriors, outputs, atol=1e-6)


def assert_all_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-5)


def streamed(stream, x):
    return np.concatenate([*map(stream.push, np.array_split(x, 3)), stream.finish()])


@pytest.mark.parametrize("kind", ["feed-forward", "look-ahead", "reverse"])
def test_threads_that_share_a_predictor_get_the_serial_result(kind, device):
    model, inputs = make(kind, 2), [features(n) for n in range(40, 100)]
    shared = Predictor(model, "network", device=device)
    with ThreadPoolExecutor(3) as pool:
        assert_all_close(pool.map(shared, inputs), map(Predictor(model, "network", device=device), inputs))


def test_threads_that_each_stream_get_the_serial_result(device):
    predictor, inputs = Predictor(make("look-ahead", 2), "network", device=device), [features(n) for n in range(40, 52)]
    with ThreadPoolExecutor(3) as pool:
        assert_all_close(pool.map(lambda x: streamed(predictor.stream(), x), inputs), map(predictor, inputs))


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy, copy.copy])
@pytest.mark.parametrize("kind", ["feed-forward", "look-ahead"])
def test_a_copy_of_a_used_predictor_or_stream_goes_its_own_way(kind, duplicate, device):
    model, x = make(kind, 2), features(50)
    predictor = Predictor(duplicate(model), "network", device=device)
    for frames in 7, 8, 9:
        predictor(features(frames))
    assert_all_close([duplicate(predictor)(x), predictor(x)], [one_pass(model, x)] * 2)

    stream = predictor.stream()
    start = stream.push(x[:21])
    twin = duplicate(duplicate(stream))
    for each in stream, twin:
        assert_all_close([np.concatenate([start, each.push(x[21:]), each.finish()])], [one_pass(model, x)])


def test_the_workers_of_a_pool_get_the_serial_result():
    # Wide enough for parallel loops, whose threads a forked worker lacks.
    graph = graphs.stack(3, [{"type": "affine", "dim_out": 300}, {"type": "affine", "dim_out": 300}, LSTMP, *TOP])
    predictor = Predictor(Model(graph, nt.Network(graphs.build(graph)).get_params()), "network", device="cpu")
    inputs = [features(n) for n in range(200, 240)]
    expected = list(map(predictor, inputs))
    with multiprocessing.get_context("fork").Pool(3) as pool:
        assert_all_close(pool.map_async(predictor, inputs).get(120), expected)
    assert_all_close(map(predictor, inputs), expected)


@pytest.mark.gpu
def test_a_spawned_worker_runs_a_predictor_on_the_gpu():
    predictor, inputs = Predictor(make("recurrent"), "network", device="cuda"), [features(n) for n in range(5, 9)]
    expected = list(map(predictor, inputs))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_all_close(pool.map_async(predictor, inputs).get(300), expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_layers_of_kaldis_models_run_in_a_captured_network(device, precision):
    layers = [
        {"type": "select", "columns": [2, 0, 0, 1, 2]},
        {"type": "parametric_relu"},
        {"type": "length_norm"},
        {"type": "block_softmax", "blocks": [3, 2]},
        {"type": "concat"},
    ]
    graph, x = graphs.stack(3, layers), features(2100)
    params = nt.Network(graphs.build(graph)).get_params()
    params["parametric_relu0_beta"].trans.fill_(0.5)
    y = torch.nn.functional.normalize(torch.nn.functional.leaky_relu(torch.tensor(x[:, [2, 0, 0, 1, 2]]), 0.5))
    expected = torch.cat([block.softmax(1) for block in y.split([3, 2], 1)], 1)
    result = Predictor(Model(graph, params), "posteriors", device=device, precision=precision)(x)
    np.testing.assert_allclose(result, expected, atol=1e-5 if precision == "fp32" else 1e-2)


@pytest.mark.parametrize("per_stream", [1, 4])
def test_packing_holds_each_utterance_once_with_little_padding(per_stream):
    lengths = dict(enumerate([5000, 0, *np.random.default_rng(0).integers(50, 900, 400).tolist()]))
    batches = list(pack(lengths, 4096, per_stream, 2))
    assert sorted(number for batch in batches for stream in batch.streams for number in stream) == list(lengths)
    for streams, width, steps, _ in batches:
        assert len(streams) <= width <= max(4096 // steps, 1)
        assert all(len(stream) <= per_stream and sum(map(lengths.get, stream)) <= steps for stream in streams)
    assert sum(batch.batch_size * batch.chunk_size for batch in batches) < 1.3 * sum(lengths.values())
