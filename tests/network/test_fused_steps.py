"""The fused kernels of small networks and the deferred gradients, against the unfused network in float64."""

import random

import pytest
import torch
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from nerv_torch.check.measure import relative_error
from nerv_torch.layers import affine
from nerv_torch.ops import bare
from tests.network.reference import stack, weights_of

STEPS, STREAMS, CLASSES = 23, 3, 5
POOLS = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "sqrt": lambda x: x.sum(0) / len(x) ** 0.5,
    "max": lambda x: x.max(0).values,
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
}


def random_layers(draw, width):
    """Blocks with and without each step that a layer norm can take over, and with some that it cannot."""

    def block(n, stride=1):
        window = {"kernel": draw.randint(1, 5), "dilation": draw.randint(1, 4), "causal": draw.random() < 0.3}
        layers = [draw.choice([L.AffineLayer(f"a{n}", width, width), L.TDNNLayer(f"a{n}", width, width, **window)])]
        if stride > 1:
            layers = [L.TDNNLayer(f"a{n}", width, width, stride=stride)]
        optional = [
            L.ActivationLayer(f"before{n}", width, draw.choice(["relu", "relu", "tanh"])),
            L.LayerNormLayer(f"norm{n}", width, epsilon=0.1, frozen=draw.choice([False, False, True, "bp"])),
            L.ActivationLayer(f"after{n}", width, draw.choice(["relu", "relu", "gelu"])),
            L.DropoutLayer(f"drop{n}", width, 0.25),
        ]
        layers += [layer for layer, odds in zip(optional, (0.7, 0.9, 0.3, 0.6), strict=True) if draw.random() < odds]
        for depth in range(draw.choice([0, 1, 1, 3]) if stride == 1 else 0):
            layers = [L.ResidualLayer(f"residual{n}_{depth}", layers)]
        return layers

    layers = [L.LayerNormLayer("first", width)] * draw.randint(0, 1)
    layers += [layer for n in range(4) for layer in block(n, draw.choice([1, 1, 1, 1, 2]))]
    return [*layers, L.AffineLayer("top", width, CLASSES), L.SoftmaxCELayer("ce", CLASSES, True)]


def random_batch(width):
    """Sequences go on from the last chunk, several share a stream, and the padding holds NaN."""
    lengths, x = torch.randint(STEPS // 2, STEPS + 1, (STREAMS,)), torch.randn(STEPS, STREAMS, width)
    x[torch.arange(STEPS)[:, None] >= lengths] = torch.nan
    return [x, torch.randint(CLASSES, (STEPS, STREAMS))], lengths, torch.rand(STEPS, STREAMS) < 0.1


def twins(graph, device, precision):
    fused = nt.Network(graph, None, STREAMS, STEPS, device, precision, max_sequences=STEPS)
    params = fused.get_params()
    for param in params.values():
        param.trans += 0.2 * torch.randn_like(param.trans) / len(param.trans) ** 0.5
    fused.set_params(params)
    return fused, nt.Network(graph, params, STREAMS, STEPS, "cpu", "fp64", max_sequences=STEPS, fuse=False)


RULES = [nt.Optimizer(torch.optim.AdamW, 0.01, clip_norm=0.5, eps=1e-3), nt.SGD(0.001, 0.5)]


@pytest.mark.parametrize("seed", range(24))
def test_random_chains_train_as_the_unfused_network(seed, device, monkeypatch):
    monkeypatch.setattr(affine, "groups_gradient", lambda context, weight: seed % 4 < 2)
    draw, rule = random.Random(seed), RULES[seed % 2]
    graph = stack(*random_layers(draw, width := draw.choice([3, 8, 21])))
    fused, plain = twins(graph, device, "fp64")
    for _ in range(3):
        inputs, lengths, reset = random_batch(width)
        for net in fused, plain:
            net.train_step(inputs, rule, lengths, reset)
    assert_close(weights_of(fused), weights_of(plain))
    for mode in True, False:
        results = []
        for net in fused, plain:
            outputs = net.train(mode).propagate(inputs, lengths, reset, differentiable=True)
            results.append([outputs, net.back_propagate()[0], [weight.grad for weight in net.weights.values()]])
        assert_close(*results, check_device=False)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("tf32", 1e-2), ("bf16", 6e-2)])
@pytest.mark.parametrize("width", [12, 39, 128, 260])
def test_the_gradients_of_a_residual_tdnn_are_those_of_float64(device, precision, tolerance, width):
    """With tanh: rounding would turn some of a relu's units on or off."""

    def block(n):
        layers = L.TDNNLayer(f"tdnn{n}", width, width, dilation=2), L.TanhLayer("tanh", width)
        return [*layers[: 1 + n % 2], L.LayerNormLayer(f"norm{n}", width), L.DropoutLayer(f"drop{n}", width, 0.3)]

    layers = [*block(0), *(L.ResidualLayer(f"residual{n}", block(n)) for n in (1, 2))]
    graph = stack(*layers, L.AffineLayer("top", width, CLASSES), L.SoftmaxCELayer("ce", CLASSES, True))
    fused, plain = twins(graph, device, precision)
    assert "applies residual1/drop1; applies residual1/residual_sum" in fused.describe()
    assert "filled by residual1/norm1" in fused.describe()
    for _ in range(3):  # on a GPU, the last step is a replay
        inputs, lengths, reset = random_batch(width)
        for net in fused, plain:
            net.train_step(inputs, nt.Optimizer(torch.optim.Adam, 0.0), lengths, reset)
    for id, weight in fused.weights.items():
        assert relative_error(weight.accumulator.cpu(), plain.weights[id].accumulator) < tolerance, id


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parameter_gradients_of_many_shapes(device, dtype):
    """More than one launch can take, with one split and many, and with rows that are not aligned."""
    draw, context = random.Random(0), L.Context(device)
    shapes = [(draw.choice([1, 70, 1500]), draw.randint(1, 300), draw.randint(1, 300)) for _ in range(11)]
    xs, terms = ([context.zeros(shape[0], shape[i], dtype).normal_() for shape in shapes] for i in (1, 2))
    xs[0] = torch.randn(shapes[0][0], 7, device=device, dtype=dtype)
    for _ in range(60):
        xs.append(None)
        terms.append(torch.randn(draw.choice([1, 3, 40, 132]), draw.randint(1, 1100), device=device))
    exact = [
        g.double().sum(0, True) if x is None else x.double().T @ g.double() for x, g in zip(xs, terms, strict=True)
    ]
    outs = [context.zeros(*each.shape).fill_(torch.nan) for each in exact]
    bare.parameter_gradients(xs, terms, outs, True)
    for x, out, expected in zip(xs, outs, exact, strict=True):
        assert relative_error(out, expected) < (2e-3 if x is not None and dtype == torch.float32 else 1e-5)
        assert out._base.count_nonzero() == out.count_nonzero()  # the padding stays zero


@pytest.mark.parametrize(("precision", "tolerance"), [("fp64", 1e-12), ("fp32", 1e-5), ("bf16", 1e-2)])
@pytest.mark.parametrize("mode", POOLS)
def test_pooling_and_its_gradient_on_packed_streams(device, precision, tolerance, mode):
    """The inputs are multiples of a half, so that maxima tie. The first of them gets the gradient."""
    steps, width, spans = 300, 70, [(0, 0, 0, 1), (0, 1, 1, 290), (2, 0, 0, 140), (2, 1, 140, 141), (2, 2, 141, 300)]
    net = nt.Network(L.GlobalPoolLayer("pool", width, mode), None, 3, steps, device, precision, max_sequences=4)
    x = (2 * torch.randn(steps, 3, width, dtype=torch.float64)).round().div(2).requires_grad_()
    pooled, grad = torch.zeros(4, 3, width, dtype=torch.float64), torch.randn(4, 3, width, dtype=torch.float64)
    reset = torch.zeros(steps, 3, dtype=bool)
    for stream, number, first, end in spans:
        pooled[number, stream], reset[first, stream] = POOLS[mode](x[first:end, stream]), True
    assert relative_error(net.propagate([x.detach()], [290, 0, 300], reset)[0].cpu(), pooled) < tolerance
    assert relative_error(net.back_propagate([grad])[0].cpu(), torch.autograd.grad(pooled, x, grad)[0]) < tolerance


def test_a_maximum_keeps_nan_and_minus_infinity(device):
    x = torch.tensor([[1, -torch.inf], [torch.nan, -torch.inf], [2, -torch.inf]]).repeat(9, 1)[:, None]
    net = nt.Network(L.GlobalPoolLayer("pool", 2, "max"), None, 1, len(x), device)
    assert_close(net.propagate([x])[0].cpu(), torch.tensor([[torch.nan, -torch.inf]]), equal_nan=True)
    assert net.back_propagate([torch.ones(1, 2)])[0].nonzero().tolist() == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize("rule", RULES, ids=["AdamW", "SGD"])
@pytest.mark.parametrize(
    ("mode", "activation"), [*zip(POOLS, ["sigmoid", "relu", "softsign", "tanh", "relu", "tanh"], strict=True)]
)
def test_a_text_classifier_trains_as_the_unfused_network(device, rule, mode, activation, monkeypatch):
    """The padding holds ids that are outside the table."""
    monkeypatch.setattr(affine, "groups_gradient", lambda context, weight: True)
    layers = [L.EmbeddingLayer("words", 1, 37, vocab_size=9), L.DropoutLayer("early", 37, 0.3)]
    layers += [L.TDNNLayer("conv", 37, 21), L.ActivationLayer("act", 21, activation)]
    layers += [L.GlobalPoolLayer("pool", 21, mode), L.DropoutLayer("late", 21, 0.3), L.AffineLayer("top", 21, CLASSES)]
    layers.append(L.SoftmaxCELayer("ce", CLASSES, True, label_smoothing=0.2))
    graph = L.GraphLayer("net", layers, [*L.chain(layers), ("<input>[2]", "ce[2]")], axes=["time", "sequence"])
    fused, plain = twins(graph, device, "fp64")
    assert "applies early" in fused.describe()
    assert "applies late" in fused.describe()
    for _ in range(4):
        (x, labels), lengths, reset = random_batch(1)
        words = torch.where(x[..., 0].isnan(), 99, torch.randint(9, (STEPS, STREAMS)))
        for net in fused, plain:
            net.train_step([words, labels], rule, lengths, reset)
    assert_close(weights_of(fused), weights_of(plain))
    assert_close(*(net.eval().propagate([words, labels], lengths, reset) for net in (fused, plain)), check_device=False)


@pytest.mark.parametrize(("rows", "words"), [(1, 3), (32, 1), (33, 1), (64, 2), (255, 40), (2000, 300), (5000, 7)])
@pytest.mark.parametrize("width", [3, 70])
def test_an_embeddings_gradient_with_rare_and_common_ids(device, rows, words, width):
    """An id's terms lie in one slab of the sorted ids, end with one, or span many."""
    net = nt.Network(L.EmbeddingLayer("table", 1, width, vocab_size=words + 1), None, rows, 1, device, "fp64")
    ids, grad = (words * torch.rand(rows) ** 3).long(), torch.randn(rows, width, dtype=torch.float64)
    valid = torch.rand(rows) < (0.9 if rows > 64 else 1)
    net.propagate([ids], valid.long())
    net.back_propagate([grad])
    table = net.weights["table_ltp"]
    assert_close(table.grad.cpu(), grad.new_zeros(words + 1, width).index_add(0, ids[valid], grad[valid]))
    assert table.row_uses[:, 0].nonzero().flatten().tolist() == ids[valid].unique().tolist()


@pytest.mark.parametrize("shape", [(0, 1), (1, 1), (33, 3), (1024, 1), (205, 5), (683, 3), (1300, 15)])
def test_the_sort_of_a_few_ids_is_stable(device, shape):
    ids, valid = torch.randint(-1, 50, shape, device=device), torch.rand(shape[0], device=device) < 0.8
    found = ids.new_empty(ids.numel(), dtype=torch.int32), ids.new_empty(ids.numel())
    bare.sort_few_ids(ids, valid, *found)
    assert_close(found, tuple(torch.where(valid[:, None], ids, -1).flatten().int().sort(stable=True)))


def test_layers_have_nvtx_ranges_and_a_replay_marks_none(device, monkeypatch):
    marks = []
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", marks.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: marks.append(None))
    net = nt.Network(stack(L.AffineLayer("{top}", 3, 2), L.SoftmaxCELayer("ce", 2, True)), None, 4, 1, device)
    assert net._executor.marks_ranges == (device == "cuda")
    net._executor.marks_ranges = True
    for _ in range(2):  # on a GPU, the second step is captured
        marks.clear()
        net.train_step(net.inputs, RULES[1])
        assert [*dict.fromkeys(marks[::2])][1:] == ["{top} forward", "ce forward", "{top} backward", "{top} update"]
        assert marks[1::2] == [None] * (len(marks) // 2)
    marks.clear()
    net.train_step(net.inputs, RULES[1])
    assert bool(marks) == (device == "cpu")
