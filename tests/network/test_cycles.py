"""Compiled cycles against stepped ones, which test_random_graphs.py holds to autograd. Each cell here costs a build."""

import copy
import itertools

import pytest
import torch
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import extension
from nerv_torch import layers as L
from nerv_torch.network.fusions import FUSIONS
from tests.network.reference import stack, weights_of
from tests.network.test_graphs import lstm_by_hand

STEPS, STREAMS, D, H = 6, 4, 5, 7
COMPILED = (*FUSIONS, "every_cycle")


def wired(*entries, outputs, axes=None):
    """Each entry is a layer and its inputs: the ids of layers, or of the inputs x and v, with "@shift" if need be."""

    def source(text):
        id, _, shift = text.partition("@")
        return {"x": "<input>[1]", "v": "<input>[2]"}.get(id, f"{id}[1]"), int(shift or 0)

    readers = [*((layer.id, inputs) for layer, inputs in entries), ("<output>", outputs)]
    connections = [
        (port, f"{id}[{number}]", shift)
        for id, inputs in readers
        for number, (port, shift) in enumerate(map(source, inputs.split()), 1)
    ]
    return L.GraphLayer("cell", [layer for layer, _ in entries], connections, axes=axes)


def gru_with_initial_state(given=True, shift=1):
    return wired(
        (L.InitialStateLayer("old", H, given=given, reverse=shift < 0), f"h@{shift}" + " v" * given),
        (L.LSTMGateLayer("r", [D, H], H), "x old"),
        (L.LSTMGateLayer("u", [H, D], H, frozen=["ltp2"]), "old x"),
        (L.ElemMulLayer("kept", H), "r old"),
        (L.AffineLayer("a", [D, H], H), "x kept"),
        (L.TanhLayer("k", H), "a"),
        (L.CombinerLayer("change", H, [1, -1]), "k old"),
        (L.ElemMulLayer("step", H), "u change"),
        (L.CombinerLayer("h", H), "old step"),
        outputs="h",
        axes=["time", "sequence"][: 1 + given],
    )


def assorted():
    """Two delays, several outputs, a tied weight, and the rarer layers."""
    names = ["stanh", "softrelu", "softsign", "gelu", "silu", "brelu", "square", "abs", "exponential", "sqrt", "log"]
    chain = [(L.ActivationLayer(name, H, name), before) for before, name in itertools.pairwise(["left", *names])]
    return wired(
        (L.ConcatLayer("both", [D, H]), "x h@1"),
        (L.AffineLayer("wide", D + H, 2 * H), "both"),
        (L.SelectLayer("left", 2 * H, range(H)), "wide"),
        (L.SelectLayer("right", 2 * H, range(H, 2 * H)), "wide"),
        *chain,
        (L.ProjectionLayer("far", [H, H], H, params={"ltp1": "tied", "ltp2": "tied"}), "h@2 v"),
        (L.ParametricReluLayer("prelu", H), "far"),
        (L.BiasLayer("bias", H, frozen=False), "right"),
        (L.CombinerLayer("sum", H, [0.5, 1, -1, 2]), "log prelu bias v"),
        (L.LayerNormLayer("norm", H), "sum"),
        (L.WindowLayer("h", H), "norm"),
        outputs="sum h@1 h",
    )


def leaky():
    """Of gserver's layers."""
    make = L.LAYER_TYPES
    return wired(
        (L.AffineLayer("a", [D, H], 2 * H), "x h@1"),
        (make["slice"]("half", 2 * H, slices=[(H, 2 * H)]), "a"),
        (make["slope_intercept"]("line", H, slope=0.3, intercept=-2), "half"),
        (L.LSTMGateLayer("share", D, 1), "x"),
        (make["scaling"]("scaled", [H, 1]), "line share"),
        (make["interpolation"]("h", [H, H, 1]), "scaled h@1 share"),
        outputs="h",
    )


def elman(width=H, activation=L.TanhLayer):
    return wired((L.AffineLayer("a", [D, width], width), "x h@1"), (activation("h", width), "a"), outputs="h")


CELLS = {
    "lstm": lambda: lstm_by_hand(D, H),
    "given_state": gru_with_initial_state,
    "trained_state": lambda: gru_with_initial_state(given=False),
    "backwards": lambda: gru_with_initial_state(shift=-1),
    "assorted": assorted,
    "leaky": leaky,
}


def pair(graph, device, precision="fp64", shape=(STREAMS, STEPS), **options):
    """The compiled network and a stepped one in float64, with the same random parameters."""
    params = nt.Network(graph).get_params()
    for param in params.values():
        param.trans += torch.randn_like(param.trans) * (0.2 if len(param.trans) == 1 else 0)
    options |= {"max_sequences": shape[1]}
    compiled = nt.Network(graph, params, *shape, device, precision, fuse=COMPILED, **options)
    assert "in one time loop" in compiled.describe(), compiled.describe()
    return compiled, nt.Network(graph, params, *shape, "cpu", "fp64", fuse=False, **options)


def random_batch(net):
    steps, streams = net.chunk_size, net.batch_size
    lengths = torch.randint(steps + 3, (streams,)).clamp(max=steps)
    inputs = [torch.randn(buffer.shape).double() for buffer in net.inputs]
    inputs[0][torch.arange(steps)[:, None] >= lengths] = torch.nan
    return inputs, lengths, torch.rand(steps, streams) < 0.2


def close(actual, expected, tolerance=1e-9):
    assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False, check_dtype=False)


def with_loss(graph, width=H):
    return stack(graph, L.AffineLayer("top", width, 3), L.MSELayer("mse", 3))


@pytest.mark.parametrize("name", CELLS)
def test_outputs_gradients_and_state_equal_the_stepped_cycles(name, device):
    nets = pair(CELLS[name](), device)
    for _ in range(4):
        batch, errors = random_batch(nets[0]), [torch.randn(output.shape).double() for output in nets[0].outputs]
        close(*(net.propagate(*batch) for net in nets))
        close(*(net.back_propagate(errors) for net in nets))
        close(*({id: weight.grad for id, weight in net.weights.items()} for net in nets))
        close(*(net.forward_state() for net in nets))


@pytest.mark.parametrize("rule", [nt.SGD(0.05, 0.8, 0.01, clip=1), nt.Optimizer(torch.optim.Adam, lr=0.01)], ids=str)
def test_training_equals_the_stepped_cycles_and_resumes_exactly(rule, device):
    compiled, stepped = pair(with_loss(lstm_by_hand(D, H)), device)
    resumed, _ = pair(with_loss(lstm_by_hand(D, H)), device)
    for step in range(6):
        inputs, *masks = random_batch(compiled)
        if step == 3:
            resumed.load_state_dict(compiled.state_dict())
            stepped.load_state_dict(compiled.state_dict())
            copied = copy.deepcopy(compiled)
        for net in [compiled, stepped] + ([resumed, copied] if step >= 3 else []):
            net.train_step(inputs, rule, *masks)
        close(weights_of(compiled), weights_of(stepped), 1e-7)
    for net in resumed, copied:
        close(net.state_dict(), compiled.state_dict(), 0)
    assert ("one CUDA graph" in compiled.describe()) == (device == "cuda")


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 3e-3), ("bf16", 3e-2)])
def test_low_precisions_track_float64(precision, tolerance, device):
    nets, rule = pair(with_loss(lstm_by_hand(D, 160), 160), device, precision, (9, 12)), nt.SGD(0.001, 0.5)
    for _ in range(3):
        inputs, *masks = random_batch(nets[0])
        for net in nets:
            net.train_step(inputs, rule, *masks)
    for id, weight in nets[1].weights.items():
        assert (nets[0].weights[id].velocity.cpu() - weight.velocity).norm() < tolerance * weight.velocity.norm(), id


@pytest.mark.parametrize("name", ["given_state", "leaky"])
def test_a_cycle_with_several_inputs_runs_in_bf16(name, device):
    nets = pair(CELLS[name](), device, "bf16", (16, STEPS))
    batch, errors = random_batch(nets[0]), [torch.randn(STEPS, 16, H)]
    results = [[*net.propagate(*batch), *net.back_propagate(errors)] for net in nets]
    for found, exact in zip(*results, strict=True):
        assert (found.cpu() - exact).norm() < 3e-2 * exact.norm()


def test_streaming_with_look_ahead_equals_one_pass(device):
    cell = lstm_by_hand(D, H)
    graph = L.GraphLayer("net", [cell], [("<input>[1]", "cell[1]", -1), ("cell[1]", "<output>[1]", -2)])
    compiled, _ = pair(graph, device, shape=(1, 7), predict=True)
    x, stream = torch.randn(20, D).double(), nt.network.Stream(compiled)
    pieces = [*(stream.push([piece])[0] for piece in x.split([1, 9, 10])), stream.finish()[0]]
    whole = nt.Network(graph, compiled.get_params(), 1, 20, precision="fp64", fuse=False)
    close(torch.cat(pieces), whole.propagate([x[:, None]])[0][:, 0])


def test_it_works_inside_a_torch_model(device):
    x, grads = torch.randn(STEPS, STREAMS, D).double(), []
    for net in pair(lstm_by_hand(D, H), device):
        module = nt.network.NetworkModule(net)
        (module(x.to(net.device)) * module(-x.to(net.device))).sum().backward()
        grads.append([parameter.grad for parameter in module.parameters()])
    close(*grads)


def test_dropout_on_a_cycle_has_the_gradient_of_its_own_masks():
    entries = (L.CombinerLayer("sum", H), "x h@1"), (L.DropoutLayer("h", H, 0.5), "sum")
    compiled, stepped = pair(wired(*entries, outputs="h"), "cpu")
    x = (torch.rand(STEPS, STREAMS, H).double() + 1).requires_grad_()
    (y,) = compiled.propagate([x.detach()])
    assert 0.3 < (y == 0).double().mean() < 0.7
    expected = torch.stack(
        [*itertools.accumulate(zip(x, y != 0, strict=True), lambda h, t: 2 * (h + t[0]) * t[1], initial=0)][1:]
    )
    close(y, expected.detach())
    close(compiled.back_propagate([torch.ones_like(y)])[0], torch.autograd.grad(expected.sum(), x)[0])
    compiled.reset_state()
    close(*(net.eval().propagate([x.detach()]) for net in (compiled, stepped)))


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("shift", [1, -1])
def test_each_sequence_starts_from_its_initial_state(given, shift, device):
    """A running sum, of sequences of 2 and 3 steps. Forwards, the second one goes on in the next chunk."""
    old = L.InitialStateLayer("old", 1, given=given, reverse=shift < 0)
    entries = (old, f"h@{shift}" + " v" * given), (L.CombinerLayer("h", 1), "x old")
    graph = wired(*entries, outputs="h", axes=["time", "sequence"][: 1 + given])
    net = nt.Network(graph, nt.ParamRepo([L.BiasParam("old_bias", [[10.0]])]), 1, 6, device, max_sequences=2)
    inputs = [torch.ones(6, 1, 1), torch.tensor([10.0, 20]).view(2, 1, 1)][: 1 + given]
    second, reset = 20 if given else 10, torch.arange(6)[:, None] == 2
    expected = [*[11, 12][::shift], *[second + 1, second + 2, second + 3][::shift], 0]
    assert net.propagate(inputs, [5], reset)[0].flatten().tolist() == expected
    grads = net.back_propagate([torch.ones(6, 1, 1)])
    assert (grads[1] if given else net.weights["old_bias"].grad).flatten().tolist() == ([2, 3] if given else [5])
    assert net.propagate(inputs, [1])[0][0].item() == (second + 4 if shift > 0 else 11)


class OwnTanh(L.TanhLayer):
    def propagate(self, input, output):
        output[0].copy_(input[0].sin())


class OwnUpdate(L.TanhLayer):
    def update(self, rule):
        pass


def test_a_cycle_that_does_not_fit_or_repay_a_build_is_stepped(monkeypatch):
    def no_compiler(*_):
        raise extension.NoCompiler("There is no compiler.")

    def plan(graph, steps=64, **options):
        net = nt.Network(graph, None, 16, steps, **options)
        assert net.propagate([torch.randn(steps, 16, D)])[0].any()
        return net.describe()

    monkeypatch.setattr(extension, "load_cell", no_compiler)
    assert "There is no compiler" in plan(elman(64))
    assert "too small to repay" in plan(elman(4))
    assert "too small to repay" in plan(elman(2048), steps=1)
    assert "too small to repay" in plan(elman(64), predict=True)
    assert "not compiled" not in plan(elman(64), fuse=False)
    assert "SoftmaxLayer 'h' is not one of" in plan(elman(64, L.SoftmaxLayer))
    assert "OwnTanh 'h' is not one of" in plan(elman(64, OwnTanh))
    assert "OwnUpdate 'h' is not one of" in plan(elman(64, OwnUpdate))
    entries = (L.SigmoidLayer("s", 64), "h@1"), (L.AffineLayer("h", [D, 64], 64), "x s")
    assert "after a reset" in plan(wired(*entries, outputs="h"))


def test_no_name_reaches_the_compiler(monkeypatch):
    sources = []
    monkeypatch.setattr(extension, "load_cell", lambda source, *_: sources.append(source))
    for name, width, factor in ("a", 3, 0.3), ('"); evil(); #', 40, 1e30):
        layers = [L.CombinerLayer(name, width, [1, factor]), L.BiasLayer("h", width)]
        wires = [
            ("<input>[1]", f"{name}[1]"),
            ("h[1]", f"{name}[2]", 1),
            (f"{name}[1]", "h[1]"),
            ("h[1]", "<output>[1]"),
        ]
        nt.Network(L.GraphLayer("net", layers, wires), fuse=COMPILED)
    assert sources[0] == sources[1]
