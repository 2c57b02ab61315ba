"""What must never pass without a word: gradients that are not finite, bad lengths, and shared CUDA streams."""

import warnings

import pytest
import torch
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from tests.network.reference import stack, weights_of

FIRST_LAYERS = {
    "affine": lambda: L.AffineLayer("first", 136, 136),
    "odd width": lambda: L.AffineLayer("first", 136, 133),
    "embedding": lambda: L.EmbeddingLayer("first", 1, 8, vocab_size=5),
    "lstm": lambda: L.LSTMLayer("first", 136, 8),
}


def rooted(first, device, precision="fp32", **options):
    """The square root of `first`, whose outputs are all 0: the loss is finite, and the gradient is not."""
    width = first.dim_out[0]
    graph = stack(first, L.ActivationLayer("root", width, "sqrt"), L.MSELayer("mse", width))
    net = nt.Network(graph, None, 64, 1, device, precision, **options)
    net.set_params({id: L.MatrixParam(id, torch.zeros(weight.shape)) for id, weight in net.weights.items()})
    x = torch.randint(5, (64,)) if first.id_ports else torch.randn(64, 136)
    return net, [x, torch.randint(2, (64, width)).float()]  # errors of 0 give NaN, and the others infinity


@pytest.mark.filterwarnings("ignore:a gradient was not finite")
@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize("way", ["fp32", "tf32", "bf16", "unfused", "hook", "in turn"])
@pytest.mark.parametrize("first", FIRST_LAYERS)
def test_a_gradient_that_is_not_finite_reaches_no_weight_and_is_reported(device, first, way, clip):
    net, inputs = rooted(FIRST_LAYERS[first](), device, way if way in L.PRECISIONS else "fp32", fuse=way != "unfused")
    rule = nt.SGD(0.1, 0.9, clip=clip)
    if way == "hook":
        net.gradient_hook = lambda gradients, losses: None
    for _ in range(3):  # on a GPU, the last is a replay
        net.reset_totals()
        assert net.gradients_finite()
        if way == "in turn":
            net.propagate(inputs)
            net.back_propagate()
            net.update(rule)
        else:
            net.train_step(inputs, rule)
        assert not net.gradients_finite()
    with pytest.warns(RuntimeWarning, match="a gradient was not finite"):
        assert net.totals()["mse"].loss == pytest.approx(inputs[1].mean(1).sum())
    with pytest.warns(RuntimeWarning, match="a gradient was not finite"):
        net.get_params()
    assert not any(held.any() for name, held in net.state_dict().items() if name.startswith(("weight", "velocity")))


def test_on_the_cpu_the_step_itself_warns_and_a_layer_alone_does_too():
    net, inputs = rooted(FIRST_LAYERS["affine"](), "cpu")
    with pytest.warns(RuntimeWarning, match="a gradient was not finite"):
        net.train_step(inputs, nt.SGD(0.1))
    layer, x, y = L.AffineLayer("a", 3, 2), torch.ones(4, 3), torch.empty(4, 2)
    layer.propagate([x], [y])
    layer.back_propagate([y * torch.nan], [None], [x], [y])
    with pytest.warns(RuntimeWarning, match="a gradient was not finite"):
        layer.update(nt.SGD(0.1))
    assert layer.weights["ltp"].trans.isfinite().all()


def test_a_step_skipped_for_its_loss_keeps_the_running_statistics_and_blames_no_gradient(device):
    graph = stack(L.AffineLayer("a", 3, 4), L.BatchNormLayer("norm", 4), L.MSELayer("mse", 4))
    net = nt.Network(graph, None, 8, 1, device)
    before = weights_of(net)
    with warnings.catch_warnings(action="error"):
        net.train_step([torch.full((8, 3), torch.nan), torch.zeros(8, 4)], nt.SGD(0.1))
        assert_close(weights_of(net), before)


@pytest.mark.parametrize("precision", ["fp64", "bf16"])
def test_the_total_loss_has_the_weights_of_the_losses(device, precision):
    layers = [L.AffineLayer("a", 2, 2), *(L.MSELayer(id, 2) for id in "xyz"), L.CombinerLayer("sum", 1, (2, 0.25))]
    wires = [("<input>[1]", "a[1]"), *(("a[1]", f"{id}[1]") for id in "xyz")]
    wires += [(f"<input>[{port}]", f"{id}[2]") for port, id in enumerate("xyz", 2)]
    wires += [("x[1]", "sum[1]"), ("y[1]", "sum[2]"), ("sum[1]", "<output>[1]")]
    net = nt.Network(L.GraphLayer("net", layers, wires), None, 3, 4, device, precision)
    for _ in range(3):
        net.train_step(list(torch.randn(4, 4, 3, 2)), nt.SGD(0.01), lengths=[4, 2, 0])
    x, y, z = (total.loss for total in net.totals().values())
    assert net.total_loss() == pytest.approx(2 * x + 0.25 * y + z, rel=2**-7 if precision == "bf16" else 1e-12)
    net.reset_totals()
    assert net.total_loss() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("length", [-1, 5])
def test_a_bad_length_on_the_gpu_is_reported_and_spoils_no_later_batch(length):
    net, x = nt.Network(L.TanhLayer("t", 2), None, 2, 4, "cuda"), torch.randn(4, 2, 2, device="cuda")
    with pytest.raises(RuntimeError, match=rf"{length} is outside \[0, 5\)"):  # noqa: PT012
        net.propagate([x], torch.tensor([length, 2], device="cuda"))[0].cpu()
        nt.ops.raise_faults()
    assert_close(net.propagate([x])[0], x.tanh())


@pytest.mark.gpu
def test_live_networks_share_no_stream_with_each_other_or_with_torch():
    graph = stack(L.AffineLayer("a", 8, 8), L.MSELayer("mse", 8))
    nets = [nt.Network(graph, None, 4, 1, "cuda") for _ in range(40)]
    own = [stream.cuda_stream for net in nets for stream in (net._executor._main, *net._executor._sides)]
    pool = {torch.cuda.Stream(priority=priority).cuda_stream for priority in (0, -1) for _ in range(32)}
    assert len(set(own) - pool) == len(own)
    inputs = list(torch.randn(2, 4, 8))
    for count in 40, 40, 40, 8, 8:
        del nets[count:]
        for net in nets:
            net.train_step(inputs, nt.SGD(0.1))
    plain = nt.Network(graph, None, 4, 1, "cuda", cuda_graph=False, overlap=False)
    for _ in range(5):
        plain.train_step(inputs, nt.SGD(0.1))
    for net in nets:
        assert_close(weights_of(net), weights_of(plain))
