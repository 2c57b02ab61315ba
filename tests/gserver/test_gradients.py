"""Every one of these layers in a network with resets and padding: finite differences, fused steps and bf16."""

import random

import pytest
import torch
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from nerv_torch.layers.gserver import GSERVER_TYPES
from tests.layers.training import assert_matches_finite_difference
from tests.network.reference import weights_of

STEPS, STREAMS = 7, 3
IMAGE = {"dim_in": 24, "shape": [2, 3, 4]}
LAYERS = {
    "bilinear_interp": {**IMAGE, "size": [5, 3]},
    "block_expand": {**IMAGE, "kernel": 2, "stride": [2, 3]},
    "clip_gradient": {"dim": 4, "threshold": 1e3},
    "conv_operator": {**IMAGE, "dim_in": [24, 16], "kernel": 2},
    "conv_shift": {"dim_in": [4, 3]},
    "conv_trans": {**IMAGE, "channels": 2, "kernel": 2, "stride": 2, "padding": 1},
    "convex_comb": {"dim_in": [6, 2]},
    "cos_vm": {"dim_in": [3, 6], "scale": 2},
    "cross_entropy": {"dim_in": [4, 1, 1]},
    "data_norm": {"dim_in": 4},
    "featmap_expand": {"dim_in": 3, "num_filters": 2, "as_row_vector": False},
    "hsigmoid": {"dim": 4, "num_classes": 11, "weighted": True},
    "huber_classification": {"dim_in": [1, 1]},
    "huber_regression": {"dim_in": [4, 4, 1], "delta": 0.1},
    "interpolation": {"dim_in": [4, 4, 1]},
    "lambda": {"dim_in": [1, 1], "k": 2},
    "mdlstm": {"dim_in": 10, "shape": [2], "directions": [False, True]},
    "multi_binary_label": {"dim_in": [4, 3]},
    "multiplex": {"dim_in": [1, 4, 4]},
    "nce": {"dim": 4, "num_classes": 11, "samples": 3, "noise": "zipf"},
    "out_prod": {"dim_in": [2, 3]},
    "power": {"dim_in": [4, 1]},
    "prelu": {"dim_in": 4, "partial_sum": 2},
    "rank": {"dim_in": [1, 1, 1, 1]},
    "row_conv": {"dim": 5, "length": 3},
    "scale_shift": {"dim_in": 4},
    "scaling": {"dim_in": [4, 1]},
    "selective_fc": {"dim": 4, "num_classes": 5, "selected": 3},
    "selfnorm": {"dim_in": [4, 1]},
    "seqconcat": {"dim": 4},
    "seqreshape": {"dim_in": 4, "dim_out": 6},
    "slice": {"dim_in": 5, "slices": [[3, 5], [0, 4]]},
    "slope_intercept": {"dim_in": 4, "slope": 2, "intercept": -1},
    "smooth_l1": {"dim_in": [4, 4]},
    "soft_binary": {"dim_in": [4, 4]},
    "sparse_affine": {"dim_in": [3, 3], "dim_out": 4, "size": 5},
    "spp": {**IMAGE, "pyramid_height": 2},
    "square_error": {"dim_in": [4, 4]},
    "subseq": {"dim": 4},
    "sum_cost": {"dim_in": [4, 1]},
    "sum_to_one_norm": {"dim_in": 4},
    "tensor": {"dim_in": [2, 3], "dim_out": 4},
    "trans": {"dim_in": 6, "height": 2},
    "trans_fc": {"dim_in": 3, "dim_out": 4},
}
ON_THE_SAME_AXIS = [name for name in LAYERS if name not in ("block_expand", "seqconcat", "seqreshape", "subseq")]


def test_the_table_is_covered():
    assert GSERVER_TYPES.keys() - LAYERS.keys() == {"maxid", "sampling_id", "eos_id"}  # which have no gradient


def graph_of(names):
    """The layers in turn. A sigmoid gate feeds each real input from the latest value, and a loss ends the graph."""
    layers, wires, axes, latest = [], [], ["time"], ("<input>[1]", 3)
    for at, name in enumerate(names):
        layer = L.LAYER_TYPES[name](f"x{at}", **LAYERS[name])
        for port, width in enumerate(layer.dim_in, 1):
            if port in layer.id_ports:
                axes.append("sequence" if name == "subseq" else "time")
                wires.append((f"<input>[{len(axes)}]", f"x{at}[{port}]"))
            else:
                layers.append(gate := L.LSTMGateLayer(f"gate{at}_{port}", latest[1], width))
                wires += [(latest[0], f"{gate.id}[1]"), (f"{gate.id}[1]", f"x{at}[{port}]")]
        layers.append(layer)
        latest = latest if isinstance(layer, L.LossLayer) else (f"x{at}[1]", layer.dim_out[0])
    layers += [L.LSTMLayer("lstm", latest[1], 2), L.LAYER_TYPES["sum_cost"]("end", 2)]
    wires += [(latest[0], "lstm[1]"), ("lstm[1]", "end[1]"), ("end[1]", "<output>[1]")]
    return L.GraphLayer("net", layers, wires, axes=axes)


def network(names, device, precision="fp64", **options):
    return nt.Network(graph_of(names), None, STREAMS, STEPS, device, precision, max_sequences=STEPS, **options)


def random_batch(net):
    lengths = torch.tensor([STEPS, 4, 0])[torch.randperm(STREAMS)]
    x = torch.randn(STEPS, STREAMS, 3).bfloat16().double()
    inputs = [x, *(torch.randint(-(ids.dim() == 3), 2, ids.shape) for ids in net.inputs[1:])]
    for values, axis in zip(inputs, net.input_axes, strict=True):
        if axis.per_sequence:
            values += 1
        else:
            values[torch.arange(STEPS)[:, None] >= lengths] = torch.nan if values is x else -7
    return inputs, lengths, torch.rand(STEPS, STREAMS) < 0.25, torch.rand(STEPS, STREAMS) < 0.9


def check_finite_differences(names, device):
    net = network(names, device)
    inputs, *masks = random_batch(net)
    start = {name: tensor.clone() for name, tensor in net.forward_state().items()}

    def objective():
        for name, tensor in net.forward_state().items():
            tensor.copy_(start[name])
        net.propagate(inputs, *masks)
        return net.total_loss()

    objective()
    pairs = [(inputs[0], net.back_propagate()[0].cpu())]
    pairs += [(weight.trans, weight.grad) for weight in net.weights.values() if not weight.frozen]
    for value, grad in pairs:
        assert_matches_finite_difference(objective, value, grad, rel=1e-5, abs=1e-12)


@pytest.mark.parametrize("name", LAYERS)
def test_finite_differences(name, device):
    check_finite_differences([name], device)


@pytest.mark.parametrize("seed", range(10))
def test_finite_differences_in_random_graphs(seed, device):
    """Together the graphs hold every layer. One that changes the lengths comes last, since ids stay on `time`."""
    names = random.Random(0).sample(ON_THE_SAME_AXIS, len(ON_THE_SAME_AXIS))[seed::10]
    check_finite_differences([*names, [name for name in LAYERS if name not in ON_THE_SAME_AXIS][seed % 4]], device)


@pytest.mark.parametrize("name", LAYERS)
def test_a_fused_step_equals_its_parts(name, device):
    fused, stepped, rule = network([name], device), network([name], device), nt.SGD(0.1, 0.5, 0.01, clip=2)
    for _ in range(4):
        inputs, *masks = random_batch(fused)
        fused.train_step(inputs, rule, *masks)
        stepped.propagate(inputs, *masks)
        stepped.back_propagate()
        stepped.update(rule)
    assert "cannot be captured" not in fused.describe()
    assert_close(weights_of(fused), weights_of(stepped))


@pytest.mark.parametrize("name", LAYERS)
def test_bf16_stays_near_float64(name, device):
    exact, rounded = network([name], device), network([name], device, "bf16")
    inputs, *masks = random_batch(exact)
    gradients = []
    for net in exact, rounded:
        net.propagate(inputs, *masks)
        net.back_propagate()
        gradients.append(torch.cat([weight.grad.double().flatten() for weight in net.weights.values()]))
    assert (gradients[1] - gradients[0]).norm() <= 0.05 * gradients[0].norm()
