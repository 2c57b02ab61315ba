"""Checks of one layer: against finite differences, and in a network, where on a GPU a step is a CUDA graph."""

import pytest
import torch
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L


def assert_matches_finite_difference(objective, value, grad, **tolerances):
    """`grad` is the gradient of `objective()` by `value`, along one random direction."""
    nudge = 1e-6 * torch.randn_like(value)
    value.add_(nudge)
    above = objective()
    value.sub_(2 * nudge)
    below = objective()
    value.add_(nudge)
    assert (above - below) / 2 == pytest.approx((grad * nudge).sum().item(), **tolerances)


def with_loss(layer):
    """A trainable bias, so that the layer's input error matters, then the layer and a squared error."""
    chain = [L.BiasLayer("bias", layer.dim_in[0], frozen=False), layer, L.MSELayer("mse", layer.dim_out[0])]
    ports = ["<input>[1]", *(f"{link.id}[1]" for link in chain), "<output>[1]"]
    connections = [(ports[i], ports[i + 1], 0) for i in range(4)]
    return L.GraphLayer("net", chain, connections=[*connections, ("<input>[2]", "mse[2]", 0)])


def assert_trains_alike(make, device):
    fused, stepped = (nt.Network(with_loss(make()), None, 3, 6, device, "fp64") for _ in range(2))
    for _ in range(5):
        inputs = [torch.randn(6, 3, width, dtype=torch.float64) for width in with_loss(make()).dim_in]
        masks = torch.randint(7, (3,)), torch.rand(6, 3) < 0.3
        fused.train_step(inputs, nt.SGD(0.1), *masks)
        stepped.propagate(inputs, *masks)
        stepped.back_propagate()
        stepped.update(nt.SGD(0.1))
    assert_close(*({id: weight.trans for id, weight in net.weights.items()} for net in (fused, stepped)))
