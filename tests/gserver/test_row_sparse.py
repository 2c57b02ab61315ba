"""hsigmoid, nce, selective_fc and sparse_affine as layers."""

import pytest
import torch
from torch.nn.functional import cross_entropy, linear
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from tests.network.reference import weights_of


def randomised(layer, rows, device, **options):
    """A network of the layer alone, whose biases are random too, and its weights as leaves."""
    params = nt.Network(layer, precision="fp64").get_params()
    for param in params.values():
        param.trans.normal_()
    net = nt.Network(layer, params, rows, 1, device, "fp64", **options)
    return net, *(param.trans.clone().requires_grad_() for param in params.values())


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(("frozen", "rates"), [([], {}), (["bp"], {}), (["ltp"], {}), ([], {"top_bp": 0.5})])
def test_a_step_moves_only_the_rows_on_the_paths(frozen, rates, fuse, device):
    net, weight, bias = randomised(L.HSigmoidLayer("top", 6, num_classes=500, frozen=frozen), 100, device, fuse=fuse)
    for _ in range(3):
        x, labels = torch.randn(100, 6).double(), torch.randint(500, (100,))
        net.train_step([x, labels], nt.SGD(0.5, 0.9, 0.1, rates=rates))
        grads = torch.autograd.grad(nt.ops.hsigmoid_loss(x, labels, weight, bias).mean(), (weight, bias))
        used = grads[1] != 0
        assert 0 < used.sum() < 400
        weight.data = weight if "ltp" in frozen else torch.where(used, (weight - 0.5 * grads[0]) * 0.95, weight)
        bias.data = bias if "bp" in frozen else bias - 0.5 * rates.get("top_bp", 1) * grads[1]
    assert_close(weights_of(net), {"top_ltp": weight.data, "top_bp": bias.data})


def test_an_optimizer_steps_on_the_whole_gradient(device):
    net, weight, bias = randomised(L.HSigmoidLayer("top", 6, num_classes=50), 10, device)
    adam = torch.optim.Adam([weight, bias], 0.1)
    for _ in range(4):
        x, labels = torch.randn(10, 6).double(), torch.randint(50, (10,))
        net.train_step([x, labels], nt.Optimizer(torch.optim.Adam, 0.1))
        adam.zero_grad()
        nt.ops.hsigmoid_loss(x, labels, weight, bias).mean().backward()
        adam.step()
    assert_close(weights_of(net), {"top_ltp": weight.data, "top_bp": bias.data})


def test_nce_costs_what_its_formula_says_for_samples_from_the_noise(device):
    noise = torch.tensor([5.0, 1, 3, 0.5, 0.5]).double() / 10
    layer = L.NCELayer("top", 3, num_classes=5, samples=8, noise=(10 * noise).tolist())
    net, weight, bias = randomised(layer, 2000, device)
    x, labels, draws = torch.randn(2000, 3).double(), torch.randint(5, (2000,)), []
    for _ in range(2):
        (losses,) = net.propagate([x, labels])
        ids = net.layers["top"]._ids.cpu().long()
        odds, expected = linear(x, weight, bias[:, 0]).gather(1, ids).exp(), 8 * noise[ids]
        shares = torch.cat([odds[:, :1], expected[:, 1:]], 1) / (odds + expected)
        assert_close(losses.cpu(), -shares.log().sum(1, keepdim=True))
        assert ids[:, 0].equal(labels)
        assert_close(ids[:, 1:].flatten().bincount().double() / 16000, noise, rtol=0, atol=0.015)
        draws.append(ids)
    assert not draws[0].equal(draws[1])


def test_nce_evaluates_with_the_full_softmax(device, monkeypatch):
    monkeypatch.setattr(L.large_output, "_LOGITS_AT_ONCE", 50)
    net, weight, bias = randomised(L.NCELayer("top", 3, num_classes=20), 9, device)
    x, labels = torch.randn(9, 3).double(), torch.randint(20, (9,))
    exact = cross_entropy(linear(x, weight, bias[:, 0]), labels, reduction="none")
    for differentiable in False, False, False, True:
        assert_close(net.eval().propagate([x, labels], differentiable=differentiable)[0].cpu(), exact[:, None])
    net.back_propagate()
    assert_close([each.grad.cpu() for each in net.weights.values()], torch.autograd.grad(exact.sum(), (weight, bias)))


@pytest.mark.parametrize("kind", [L.HSigmoidLayer, L.NCELayer])
def test_they_learn_a_distribution_and_predict_it(kind, device):
    layer, truth = (
        kind("top", 2, num_classes=6),
        torch.tensor([[0.5, 0.2, 0.1, 0.1, 0.05, 0.05], [0.0, 0, 0, 0.3, 0, 0.7]]),
    )
    net, x = nt.Network(layer, None, 500, 1, device), torch.eye(2).repeat(250, 1)
    for _ in range(150):
        net.train_step([x, (x @ truth).multinomial(1)], nt.SGD(1.0))
    (logits,) = nt.Network(layer, net.get_params(), 2, 1, device, predict=True).propagate([x[:2]])
    assert_close(logits.softmax(1).cpu(), truth, rtol=0, atol=0.05)


@pytest.mark.parametrize("kind", ["hsigmoid", "nce", "selfnorm"])
def test_a_loss_works_alone_on_labels_that_are_floats(kind):
    layer = L.LAYER_TYPES[kind]("top", [3, 1]) if kind == "selfnorm" else L.LAYER_TYPES[kind]("top", 3, num_classes=3)
    inputs, losses = [torch.randn(4, 3), torch.ones(4, 1)], torch.zeros(4, 1)
    layer.propagate(inputs, [losses])
    assert_close(losses, nt.Network(layer, None, 4).propagate(inputs)[0])


def test_a_bad_label_is_an_error_and_changes_no_weight(device):
    net = nt.Network(L.HSigmoidLayer("top", 3, num_classes=5), None, 2, 1, device)
    before = weights_of(net)
    with pytest.raises(RuntimeError, match=r"label 5 is outside \[0, 5\)"):  # noqa: PT012
        net.train_step([torch.ones(2, 3), torch.tensor([1, 5])], nt.SGD(0.1))
        net.totals()
    assert_close(weights_of(net), before)


@pytest.mark.parametrize("has_values", [False, True])
def test_a_sparse_input_gives_what_the_dense_one_would(has_values, device):
    net, weight, bias = randomised(L.SparseAffineLayer("fc", [4] * (1 + has_values), 5, size=30), 50, device)
    ids, values = (
        torch.randint(-1, 30, (50, 4)),
        torch.randn(50, 4).double() if has_values else torch.ones(50, 4).double(),
    )
    dense = values.new_zeros(50, 31).scatter_add_(1, ids + 1, values)[:, 1:]
    assert_close(net.propagate([ids, values][: 1 + has_values])[0].cpu(), dense @ weight + bias)


def test_selective_fc_gives_the_chosen_columns(device):
    net, weight, bias = randomised(L.SelectiveFCLayer("fc", 3, num_classes=30, selected=4), 50, device)
    x, ids = torch.randn(50, 3).double(), torch.randint(-1, 30, (50, 4))
    assert_close(
        net.propagate([x, ids])[0].cpu(), linear(x, weight, bias[:, 0]).gather(1, ids.clamp(min=0)) * (ids >= 0)
    )
