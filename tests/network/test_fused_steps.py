"""The layer norm's chains and the deferred gradients, against the unfused network in float64."""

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
@pytest.mark.parametrize(("mode", "power"), [("sum", 0), ("mean", 1), ("sqrt", 0.5)])
def test_pooling_and_its_gradient_on_packed_streams(device, precision, tolerance, mode, power):
    steps, width, spans = 300, 70, [(0, 0, 0, 1), (0, 1, 1, 290), (2, 0, 0, 140), (2, 1, 140, 141), (2, 2, 141, 300)]
    net = nt.Network(L.GlobalPoolLayer("pool", width, mode), None, 3, steps, device, precision, max_sequences=4)
    x, reset = torch.randn(steps, 3, width, dtype=torch.float64, requires_grad=True), torch.zeros(steps, 3, dtype=bool)
    pooled, grad = torch.zeros(4, 3, width, dtype=torch.float64), torch.randn(4, 3, width, dtype=torch.float64)
    for stream, number, first, end in spans:
        pooled[number, stream], reset[first, stream] = x[first:end, stream].sum(0) / (end - first) ** power, True
    assert relative_error(net.propagate([x.detach()], [290, 0, 300], reset)[0].cpu(), pooled) < tolerance
    assert relative_error(net.back_propagate([grad])[0].cpu(), torch.autograd.grad(pooled, x, grad)[0]) < tolerance
