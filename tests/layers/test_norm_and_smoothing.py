"""The layer norm and label smoothing kernels against torch, at widths that take each of the row loop's forms."""

import pytest
import torch
import torch.nn.functional as F

import nerv_torch as nt
from nerv_torch import layers as L

SHAPES = [(5, 1), (70, 3), (33, 39), (3000, 256), (9, 1000), (3, 5001), (3, 5120), (2, 70_001)]
TOLERANCES = {"fp64": 1e-10, "fp32": 1e-4, "bf16": 1e-2}


def assert_near(actual, expected, precision):
    for ours, exact in zip(actual, expected, strict=True):
        assert (ours.cpu().double() - exact).norm() <= TOLERANCES[precision] * (exact.norm() + 1)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(("rows", "width"), SHAPES[1:])
def test_layer_norm(device, rows, width, precision):
    net = nt.Network(L.LayerNormLayer("norm", width), None, rows, 1, device, precision)
    x, err = (torch.randn(rows, width).add(shift).bfloat16().double() for shift in (3, 0))
    leaves = [x, *(weight.trans.normal_().cpu().double()[0] for weight in net.weights.values())]
    ours = [*net.propagate([x]), *net.back_propagate([err]), *(weight.grad[0] for weight in net.weights.values())]
    y = F.layer_norm(x.requires_grad_(), [width], *(leaf.requires_grad_() for leaf in leaves[1:]))
    assert_near(ours, [y, *torch.autograd.grad(y, leaves, err)], precision)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(("rows", "width"), SHAPES)
def test_label_smoothing(device, rows, width, precision):
    net = nt.Network(L.SoftmaxCELayer("ce", width, True, label_smoothing=0.3), None, rows, 1, device, precision)
    x, scored = torch.randn(rows, width).bfloat16().double().requires_grad_(), torch.arange(rows) != 1
    labels = torch.where(scored, torch.randint(width, (rows,)), -100)
    ours = net.propagate([x, labels], mask=scored)[0][:, 0], net.back_propagate()[0]
    losses = F.cross_entropy(x, labels, reduction="none", label_smoothing=0.3)
    assert_near(ours, [losses, *torch.autograd.grad(losses.sum(), x)], precision)
