"""The sequence layers in a network, with lengths and resets, against each sequence alone under autograd."""

import pytest
import torch
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from tests.layers.training import assert_trains_alike
from tests.ops import paddle_reference as reference

SEQUENCES = [(0, 0, 2), (0, 2, 3), (0, 3, 6), (2, 0, 1), (2, 1, 4)]  # stream, first step, end; stream 1 is empty


def whole(x):
    return torch.tensor([0, len(x)])


LAYERS = {
    "context": (
        lambda: L.ContextProjectionLayer("x", 3, -2, 4, trainable_padding=True),
        lambda x, table: reference.context_project(x, whole(x), -2, 4, table),
    ),
    "context of zeros": (
        lambda: L.ContextProjectionLayer("x", 3, 1, 2),
        lambda x: reference.context_project(x, whole(x), 1, 2),
    ),
    "softmax": (lambda: L.SequenceSoftmaxLayer("x", 3), lambda x: x.softmax(0)),
    **{
        mode: (
            lambda m=mode: L.SequencePoolLayer("x", 3, m),
            lambda x, m=mode: reference.pool(x, whole(x), m).expand_as(x),
        )
        for mode in ("mean", "max", "last")
    },
}


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients(name, device):
    make, function = LAYERS[name]
    net = nt.Network(make(), None, 3, 6, device, "fp64")
    weights = [weight.trans.normal_().clone().requires_grad_() for weight in net.weights.values()]
    x, reset = torch.randn(6, 3, 3, dtype=torch.float64, device=device), torch.zeros(6, 3, dtype=torch.bool)
    x[:, 1] = x[4:, 2] = torch.nan
    for stream, first, _ in SEQUENCES:
        reset[first, stream] = True
    (y,) = net.propagate([x], torch.tensor([6, 0, 4]), reset)
    err = torch.randn_like(y)
    (dx,) = net.back_propagate([err])

    want, leaf = torch.zeros_like(y), x.clone().requires_grad_()
    for stream, first, end in SEQUENCES:
        want[first:end, stream] = function(leaf[first:end, stream], *weights)
    grads = torch.autograd.grad(want, [leaf, *weights], err)
    assert_close([y, dx, *(weight.grad for weight in net.weights.values())], [want, *grads])


@pytest.mark.parametrize("name", ["context", "softmax", "max"])
def test_train_step_follows_new_lengths_and_resets(name, device):
    assert_trains_alike(LAYERS[name][0], device)


def test_outside_streaming_a_chunks_edge_ends_the_context_and_an_old_state_loads():
    net, x = nt.Network(LAYERS["context"][0](), None, 2, 4), torch.randn(4, 2, 3)
    assert_close(net.propagate([x]), net.propagate([x]))
    old = {name: tensor.clone() for name, tensor in net.state_dict().items() if not name.startswith("state/")}
    net.load_state_dict(old)
    assert not any(tensor.any() for name, tensor in net.state_dict().items() if name.startswith("state/"))
