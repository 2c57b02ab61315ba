"""The image layers in a network against the ops under autograd. test_layers.py has their finite differences."""

import pytest
import torch
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from tests.layers.training import assert_trains_alike, with_loss
from tests.ops import paddle_reference as reference

LENGTHS = [3, 0, 1]


def conv(x, w):
    return nt.ops.conv(x, w["x_ltp"].t().reshape(4, 1, 2, 3), w["x_bp"][0], (1, 2), (1, 0, 0, 2), 1, 2)


def batch_norm(x, w):
    return torch.nn.functional.batch_norm(x, None, None, w["x_scale"][0], w["x_bp"][0], training=True)


LAYERS = {
    "conv": (lambda: L.ConvLayer("x", 40, [2, 4, 5], 4, [2, 3], stride=[1, 2], padding=[1, 0, 0, 2], groups=2), conv),
    "pool": (lambda: L.PoolLayer("x", 40, [2, -1, 5], [2, 3]), lambda x, w: nt.ops.max_pool(x, (2, 3))),
    "avg": (
        lambda: L.PoolLayer("x", 40, [2, 4, 5], 3, mode="avg", padding=1),
        lambda x, w: nt.ops.avg_pool(x, 3, 3, 1),
    ),
    "maxout": (lambda: L.MaxoutLayer("x", 40, 2, channels=2), lambda x, w: reference.maxout(x, 2)),
    "norm": (lambda: L.CrossMapNormLayer("x", 40, channels=2), lambda x, w: reference.cross_map_norm(x, 5, 1e-4, 0.75)),
    "batch_norm": (lambda: L.BatchNormLayer("x", 40, channels=2), batch_norm),
}


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients_with_nan_in_the_padding(name, device):
    make, function = LAYERS[name]
    net = nt.Network(make(), None, 3, 3, device, "fp64")
    weights = {id: w.trans.normal_().clone().requires_grad_() for id, w in net.weights.items() if not w.frozen}
    lengths = torch.tensor(LENGTHS, device=device)
    valid = torch.arange(3, device=device)[:, None] < lengths
    x = torch.randn(3, 3, 40, dtype=torch.float64, device=device).masked_fill(~valid[..., None], torch.nan)
    (y,) = net.propagate([x], lengths)
    err = torch.randn_like(y)
    (dx,) = net.back_propagate([err])

    rows = x[valid].requires_grad_()
    want = function(rows.view(-1, 2, 4, 5), weights).flatten(1)
    grads = torch.autograd.grad(want, [rows, *weights.values()], err[valid])
    assert_close([y[valid], dx[valid], *(net.weights[id].grad for id in weights)], [want, *grads])


def test_batch_norm_keeps_running_statistics_of_the_valid_rows_and_evaluates_with_them(device):
    net = nt.Network(with_loss(L.BatchNormLayer("x", 3, momentum=0.5)), None, 8, 1, device)
    x, lengths = torch.randn(8, 3, device=device) + 2, (torch.arange(8, device=device) < 5).long()
    for _ in range(4):  # On a GPU, the later steps are replays of a graph.
        net.train_step([x, x], nt.SGD(0.0), lengths)
    mean, variance = x[:5].mean(0) * 15 / 16, x[:5].var(0, correction=0) * 15 / 16 + 1 / 16
    assert not net.eval().propagate([x, (x - mean) / (variance + 1e-5).sqrt()])[0].gt(1e-10).any()
    assert_close(net.get_params()["x_mean"].trans[0], mean.cpu())


def test_a_convolution_is_strict_float32_whatever_the_flags_and_leaves_them(device):
    layers = (L.ConvLayer("x", 64 * 64, [64, 8, 8], 64, 3) for _ in range(2))
    nets = [nt.Network(layer, None, 8, 1, device, p) for layer, p in zip(layers, ("fp32", "fp64"), strict=True)]
    x, before = torch.randn(8, 64 * 64), (torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic)
    got, want = (net.propagate([x])[0] for net in nets)
    assert (got - want).norm() < 1e-5 * want.norm()
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic) == before


@pytest.mark.parametrize("name", LAYERS)
def test_train_step_equals_the_separate_steps(name, device):
    assert_trains_alike(LAYERS[name][0], device)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.ConvLayer("c", 40, [3, -1, 5], 4, 3), r"'c': the shape \[3, -1, 5\] does not hold 40"),
        (lambda: L.ConvLayer("c", 40, [8, 5], 4, 3), r"'c': shape must be \[channels, height, width\]"),
        (lambda: L.ConvLayer("c", 40, [2, 4, 5], 4, 5), "'c': the kernel .* does not fit"),
        (lambda: L.ConvLayer("c", 40, [2, 4, 5], 3, 1, groups=2), "'c': groups 2 must divide"),
        (lambda: L.PoolLayer("p", 40, [2, 4, 5], 2, padding=2), "'p': padding 2 must be at most half"),
        (lambda: L.MaxoutLayer("m", 40, 3), "'m': groups 3 does not divide 40"),
        (lambda: L.BatchNormLayer("b", 40, channels=3), "'b': the shape .* does not hold 40"),
    ],
)
def test_bad_options_name_the_layer(make, message):
    with pytest.raises(ValueError, match=message):
        make()
