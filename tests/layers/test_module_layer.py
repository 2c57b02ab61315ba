import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from tests.network.reference import stack, weights_of


class Odd(nn.Module):
    """Parameters of no and of three dimensions, a frozen one, a tied one, and a buffer that it assigns anew."""

    def __init__(self, dim):
        super().__init__()
        self.gain, self.cube = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.randn(2, dim, dim) / dim)
        self.fixed = nn.Parameter(torch.randn(dim), requires_grad=False)
        self.first, self.second = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.second.weight = self.first.weight
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.calls = self.calls + 1
        return self.second(self.first(x).relu_()) * self.gain + (x @ self.cube).sum(0) + self.fixed / (1 + self.calls)


def modules():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.GELU(), Odd(8), nn.LayerNorm(8), nn.Linear(8, 3))


def wrapped(model, device, precision="fp64", steps=1, **options):
    widths = [5, 8, 8, 8, 8, 8]
    layers = [L.ModuleLayer(f"m{i}", part, width) for i, (part, width) in enumerate(zip(model, widths, strict=True))]
    graph = stack(*layers, L.SoftmaxCELayer("ce", 3, compressed=True, label_smoothing=0.1))
    return nt.Network(graph, None, 12, steps, device, precision, **options)


def test_wrapped_modules_under_adamw_with_clipping_follow_pytorch_step_for_step(device):
    model = modules().double()
    start = copy.deepcopy(model.state_dict())
    net, rule = wrapped(model, device), nt.Optimizer(torch.optim.AdamW, lr=0.02, weight_decay=0.1, clip_norm=0.7)
    twin = copy.deepcopy(model)
    optimizer, norms = torch.optim.AdamW(twin.parameters(), weight_decay=0.1, eps=1e-6), []
    rule.options["eps"] = 1e-6  # the bias before a batch norm has a gradient of pure rounding
    for step in range(12):
        x, labels, valid = torch.randn(12, 5).double(), torch.randint(3, (12,)), torch.rand(12) < 0.8
        rule.lr = optimizer.param_groups[0]["lr"] = 0.02 / (1 + step)
        optimizer.zero_grad()
        F.cross_entropy(twin(x[valid]), labels[valid], label_smoothing=0.1).backward()
        norms.append(nn.utils.clip_grad_norm_(twin.parameters(), 0.7))
        optimizer.step()
        net.train_step([x.masked_fill(~valid[:, None], torch.nan), labels], rule, valid.long())
        for index, part in enumerate(twin):
            ours = net.layers[f"m{index}"].module.state_dict()
            assert_close(ours, part.state_dict(), rtol=1e-9, atol=1e-9, check_device=False)
    assert max(norms) > 0.7
    assert ("one CUDA graph" in net.describe()) == (device == "cuda")
    assert "cannot be captured" not in net.describe()
    assert_close(model.state_dict(), start)  # the caller's own are left alone
    (losses,) = net.eval().propagate([x, labels])
    assert_close(losses[:, 0].cpu(), F.cross_entropy(twin.eval()(x), labels, reduction="none", label_smoothing=0.1))


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4)

    def forward(self, x, lengths):
        return self.norm(self.conv(x.transpose(1, 2))).transpose(1, 2) + x.sum(1, keepdim=True) / lengths[:, None, None]


def alone(module, x):
    if isinstance(module, Smoother):
        return module(x[None], torch.tensor([len(x)]))[0]
    if isinstance(module, nn.MultiheadAttention):
        return module(x, x, x)[0]
    return (
        module(x.T).T
        if isinstance(module, nn.Conv1d)
        else module(x)[0]
        if isinstance(module, nn.RNNBase)
        else module(x)
    )


SEQUENCE_MODULES = {
    "conv": lambda: nn.Conv1d(4, 6, 5, padding="same", groups=2),
    "gru": lambda: nn.GRU(4, 3, 2, bidirectional=True),
    "lstm": lambda: nn.LSTM(4, 3, batch_first=True),
    "attention": lambda: nn.MultiheadAttention(4, 2),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
    "own": Smoother,
}
SEQUENCES = [(0, 0, 2), (0, 2, 3), (0, 3, 7), (2, 0, 1), (2, 1, 5)]  # stream, first step, end; stream 1 is empty


@pytest.mark.parametrize("name", SEQUENCE_MODULES)
def test_a_module_that_reads_sequences_sees_each_alone(name, device):
    module = SEQUENCE_MODULES[name]().double().eval()
    net = nt.Network(L.ModuleLayer("m", module, 4), None, 3, 7, device, "fp64", max_sequences=3).eval()
    x, reset = torch.full((7, 3, 4), torch.nan).double(), torch.zeros(7, 3, dtype=torch.bool)
    for stream, first, end in SEQUENCES:
        x[first:end, stream], reset[first, stream] = torch.randn(end - first, 4), True
    arguments = [x], [7, 0, 5], reset
    replayed = [net.propagate(*arguments)[0] for _ in range(3)][-1]
    (y,) = net.propagate(*arguments, differentiable=True)
    (dx,) = net.back_propagate([err := torch.randn(y.shape).double()])

    want, leaf = torch.zeros_like(err), x.clone().requires_grad_()
    for stream, first, end in SEQUENCES:
        want[first:end, stream] = alone(module, leaf[first:end, stream])
    grads = torch.autograd.grad(want, [leaf, *module.parameters()], err)
    ours = [net.weights[f"m_{name}"].grad.view(p.shape) for name, p in module.named_parameters()]
    assert_close([y, replayed, dx, *ours], [want, want, *grads], check_device=False)
    assert net.layers["m"].capturable


def test_batch_norm_over_sequences_counts_only_their_frames(device):
    module, x = Smoother().double(), torch.randn(7, 2, 4).double()
    net = nt.Network(L.ModuleLayer("m", module, 4), None, 2, 7, device, "fp64")
    net.propagate([x], [7, 3])
    module.norm(torch.cat([module.conv(x[:, 0].T), module.conv(x[:3, 1].T)], 1)[None])
    assert_close(net.layers["m"].module.state_dict(), module.state_dict(), check_device=False)


def noisy_network(device, precision, **options):
    layers = [
        L.ModuleLayer("front", nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.3), nn.BatchNorm1d(8)), 5),
        L.ModuleLayer(
            "middle", nn.TransformerEncoderLayer, 8, options={"d_model": 8, "nhead": 2, "dim_feedforward": 8}
        ),
        L.AffineLayer("top", 8, 3),
        L.SoftmaxCELayer("ce", 3, compressed=True),
    ]
    return nt.Network(stack(*layers), None, 4, 6, device, precision, **options)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_dropout_in_a_module_resumes_exactly_and_leaves_torchs_generator_alone(device, precision):
    """On a GPU, the resumed network launches plainly the very steps that the first replays."""
    first, rule = noisy_network(device, precision), nt.Optimizer(torch.optim.Adam, 0.01)
    second = noisy_network(device, precision, seed=5)
    inputs, lengths = [torch.randn(6, 4, 5), torch.randint(3, (6, 4))], [6, 2, 0, 5]
    generators = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
    for _ in range(3):
        first.train_step(inputs, rule, lengths)
    second.load_state_dict({name: tensor.cpu() for name, tensor in first.state_dict().items()})
    dropped = []
    for _ in range(3):
        first.train_step(inputs, rule, lengths)
        second.train_step(inputs, rule, lengths)
        dropped.append(first.layer_inputs("middle")[0].clone())
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert_close([torch.get_rng_state(), *torch.cuda.get_rng_state_all()], generators)
    assert (dropped[1] - dropped[2]).abs().max() > 0.5  # far more than one update could do
    assert all(weight.isfinite().all() for weight in weights_of(first).values())


def test_bf16_learns_what_float64_does(device):
    model, x = modules(), torch.randn(12, 5)
    nets, losses = [wrapped(model, device, precision) for precision in ("fp64", "bf16")], []
    for net in nets:
        for _ in range(30):
            net.reset_totals()
            net.train_step([x, x[:, :3].argmax(1)], nt.Optimizer(torch.optim.Adam, 0.01))
        losses.append(net.totals()["ce"].loss / 12)
    assert losses[1] == pytest.approx(losses[0], rel=0.03)
    assert losses[0] < 0.5


def test_a_function_on_a_cycle_equals_the_built_in_layer(device):
    def graph(middle):
        layers = [L.AffineLayer("mix", [3, 4], 4), middle, L.MSELayer("mse", 4)]
        wires = [("<input>[1]", "mix[1]"), ("mix[1]", "f[1]"), ("f[1]", "mix[2]", 1), ("f[1]", "mse[1]")]
        return L.GraphLayer("net", layers, [*wires, ("<input>[2]", "mse[2]"), ("mse[1]", "<output>[1]")])

    middles = L.ModuleLayer("f", torch.tanh, 4, 4), L.TanhLayer("f", 4)
    nets = [nt.Network(graph(middle), None, 2, 5, device, "fp64") for middle in middles]
    for _ in range(4):
        arguments = [torch.randn(5, 2, 3), torch.randn(5, 2, 4)], nt.SGD(0.1, 0.5), torch.randint(6, (2,))
        for net in nets:
            net.train_step(*arguments)
    assert_close(*map(weights_of, nets))


def test_a_module_that_cannot_take_zeros_is_safe_from_the_padding(device):
    class Direction(nn.Linear):
        def forward(self, x):
            return super().forward(x / x.norm(dim=1, keepdim=True))

    net = nt.Network(stack(L.ModuleLayer("m", Direction(3, 2), 3), L.MSELayer("mse", 2)), None, 3, 1, device)
    for lengths in [0, 1, 1], [0, 0, 0], [1, 0, 0]:
        net.train_step([torch.randn(3, 3), torch.randn(3, 2)], nt.SGD(0.1), lengths)
    assert net.gradients_finite()


def test_an_embedding_takes_ids_and_reports_a_bad_one(device):
    table = nn.Embedding(300, 4)
    net = nt.Network(L.ModuleLayer("m", table, 1), None, 2, 1, device, "bf16")
    assert_close(net.propagate([torch.tensor([299, 257])])[0].cpu(), table.weight[[299, 257]].bfloat16())
    with pytest.raises(RuntimeError, match="300 is outside"):  # noqa: PT012
        net.propagate([torch.tensor([300, 0])])[0].cpu()
        nt.ops.raise_faults()


def test_a_module_that_reads_values_on_the_host_runs_without_a_graph(device):
    scale = torch.tensor(2.0, device=device)
    net = nt.Network(L.ModuleLayer("m", lambda x: x * scale.item(), 2, 2), device=device).eval()
    assert "m cannot be captured" in net.describe()
    for factor in 2.0, 3.0, 4.0:
        scale.fill_(factor)
        assert net.propagate([torch.ones(1, 2)])[0].tolist() == [[factor, factor]]


def test_a_class_draws_its_parameters_from_the_networks_seed():
    layer = L.ModuleLayer("m", nn.Linear, 3, options={"in_features": 3, "out_features": 2})
    a, b, c = (weights_of(nt.Network(layer, seed=seed))["m_weight"] for seed in (1, 1, 2))
    assert a.equal(b)
    assert not a.equal(c)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda x: x.cumsum(0), "mixes the rows"),
        (lambda x: x - x.mean(0), "mixes the rows"),
        (lambda x, lengths: x.flip(0), "time is its second axis"),
        (nn.Linear(4, 3), r"cannot take inputs of the shapes \[\[4, 3\]\]"),
        (nn.Linear(3, 5), r"must return \[\[4, 3\]\] .* not \[\[4, 5\]\]"),
        (nn.Conv1d(3, 3, 3), r"must return \[\[4, 13, 3\]\]"),
    ],
)
def test_a_module_that_would_give_wrong_results_is_refused(module, message):
    with pytest.raises(ValueError, match=message):
        nt.Network(L.ModuleLayer("m", module, 3, 3))
