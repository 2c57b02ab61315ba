"""Scan against a float64 loop over each stream."""

import copy
import functools
import random

import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import nerv_torch as nt
from nerv_torch import extension
from nerv_torch.check.measure import relative_error
from nerv_torch.check.recurrent import PRECISIONS, gpu_has
from tests.nn.scan_cells import CELLS, one_by_one

TOLERANCES = {name: precision.tolerance for name, precision in PRECISIONS.items()} | {"fp64": 1e-12}
LAYOUTS = ["plain", "reverse", "lengths reset", "lengths reset reverse", "packed", "packed reverse"]


def compare(cell, device, precision, layout, steps=7, batch=5, path="fastest", compiled=True):
    """Checks y, the final state and every gradient, and gives the Scan."""
    dtype = torch.float64 if precision == "fp64" else PRECISIONS[precision].dtype
    cell = cell.to(dtype)
    x = torch.randn(steps, batch, 5).to(dtype)
    states = [(torch.rand(batch, width) + 0.1).to(dtype) for width in cell.widths]
    static = [(torch.rand(batch, cell.widths[0]) < 0.8).to(dtype) * 1.25] * hasattr(cell, "u_r")
    lengths = reset = None
    if "lengths" in layout or "packed" in layout:
        lengths = torch.randint(int("packed" in layout), steps + 1, (batch,))
        lengths[batch // 2] = steps
        x[torch.arange(steps)[:, None] >= lengths] = torch.nan
    if "reset" in layout:
        reset = torch.rand(steps, batch) < 0.2
    reverse, single = "reverse" in layout, isinstance(cell, torch.nn.GRUCell)
    cotangents = [torch.randn(steps, batch, cell.widths[0]).to(dtype), *map(torch.randn_like, states)]

    def results(run, cell, convert):
        x_own, *own = leaves = [convert(tensor).requires_grad_() for tensor in (x, *states)]
        y, final = run(cell, x_own, own[0] if single else tuple(own), [convert(tensor) for tensor in static])
        outputs = [y, *([final] if torch.is_tensor(final) else final)]
        loss = sum((output * convert(weight)).sum() for output, weight in zip(outputs, cotangents, strict=True))
        gradients = torch.autograd.grad(loss, [*leaves, *cell.parameters()], materialize_grads=True)
        return [*outputs, *gradients[: len(leaves)], torch.cat([each.flatten() for each in gradients[len(leaves) :]])]

    scan = nt.nn.Scan(copy.deepcopy(cell).to(device), reverse)
    scan._path = path

    def ours(_, x, state, static):
        with torch.autocast(device, torch.bfloat16, precision == "autocast"):
            if "packed" not in layout:
                return scan(x, state, lengths, None if reset is None else reset.to(device), static)
            y, final = scan(pack_padded_sequence(x, lengths, enforce_sorted=False), state, static=static)
            return pad_packed_sequence(y)[0], final

    def exact(cell, x, state, static):
        return one_by_one(cell, x, state, lengths, reset, static, reverse)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=precision == "tf32"):
        found = results(ours, scan.cell, lambda tensor: tensor.to(device, copy=True))
    assert scan.explain().startswith("Compiled" if compiled else "Stepped"), scan.explain()
    wanted = results(exact, copy.deepcopy(cell).double(), lambda tensor: tensor.to(torch.float64, copy=True))
    for index, (value, reference) in enumerate(zip(found, wanted, strict=True)):
        assert relative_error(value.cpu(), reference) <= TOLERANCES[precision], f"result {index}, {layout}"
    return scan


@pytest.mark.parametrize("name", CELLS)
def test_cells_in_every_layout(name, device):
    for layout in LAYOUTS:
        compare(CELLS[name](38), device, "fp64", layout)
    for steps, batch in (1, 1), (2, 70):
        compare(CELLS[name](64), device, "fp64", "lengths reset", steps, batch)


@pytest.mark.parametrize("name", ["exponential_lstm", "layer_norm_lstm"])
def test_float32(name, device):
    compare(CELLS[name](100), device, "fp32", "lengths reset")


def away_from_kinks(name, width):
    """Where rounding moves a gate across a ReLU's or a maximum's kink, any implementation's gradient jumps."""
    cell, either = CELLS[name](width), torch.arange(width) % 2 * 2 - 1
    if name == "light_gru":
        cell.u.weight.data /= 4
        cell.w.bias.data[width:] += 4 * either
    if name == "exponential_lstm":
        cell.w.bias.data[: 2 * width] += torch.cat([4 * either.clamp(max=0), -8 * either])
    return cell


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *zip(CELLS, ["tf32", "fp16", "tf32", "fp16", "tf32", "fp16", "bf16", "autocast", "fp16"], strict=True),
        ("layer_norm_lstm", "fp16"),
    ],
)
def test_tensor_cores(name, precision):
    make = functools.partial(away_from_kinks, name)
    if not gpu_has(precision):
        pytest.skip("this GPU has no bfloat16")
    persistent = extension.gpu().has_mma and name != "leaky"
    for layout in LAYOUTS:
        compare(make(80), "cuda", precision, layout, 9, 11, "persistent16" if persistent else "fastest")
    compare(make(192), "cuda", precision, "lengths reset", 4, 150, "persistent16" if persistent else "fastest")
    compare(make(38), "cuda", precision, "packed reverse", path="stepped")
    if persistent and name in ("lstm", "gru"):
        compare(make(96), "cuda", precision, "lengths reset", 9, 21, "persistent32")
    if persistent and precision == "tf32":
        compare(make(96), "cuda", precision, "lengths reset", 9, 21, "compact")


UNARY = [torch.tanh, torch.sigmoid, torch.sin, torch.erf, torch.atan, F.silu, F.gelu, F.elu, F.softplus, F.logsigmoid]
UNARY += [F.softsign, F.mish, lambda a: (-a * a).exp(), lambda a: (1 + a * a).log(), lambda a: (2 + a.abs()) ** -1.5]
UNARY += [lambda a: (1 + a.square()).sqrt(), lambda a: 1 - a, lambda a: a - a.mean(-1, keepdim=True)]
UNARY += [lambda a: a / (1 + a.var(-1, keepdim=True)), lambda a: F.layer_norm(a, a.shape[-1:], eps=0.5)]
KINKED = [F.relu, F.leaky_relu, F.hardtanh, F.relu6, lambda a: a.clamp(-0.4, 0.6), lambda a: F.normalize(a + 1)]
BINARY = [torch.add, torch.mul, lambda a, b: torch.sub(a, b, alpha=0.3), lambda a, b: a / (2 + b.cos())]
BINARY += [lambda a, b: torch.lerp(a, b, 0.2), lambda a, b: torch.stack([a, b], 1).softmax(1)[:, 0]]
SELECTS = [torch.maximum, torch.minimum, lambda a, b: torch.where(a > 0.1, a, b), lambda a, b: a * (b < 0.2)]


class RandomCell(torch.nn.Module):
    """Random elementwise operations on its gates, states and per-unit parameters, with up to two GEMMs."""

    def __init__(self, seed, width, smooth):
        super().__init__()
        draw = random.Random(seed)
        self.widths, gates, self.second = [width] * draw.randint(1, 4), draw.randint(1, 4), draw.random() < 0.4
        self.w, self.u = torch.nn.Linear(5, gates * width), torch.nn.Linear(width, gates * width)
        self.v, self.per_unit = torch.nn.Linear(width, width), torch.nn.Parameter(torch.randn(2, width))
        unary, binary = UNARY + KINKED * (not smooth), BINARY + SELECTS * (not smooth)
        self.steps = [(draw.choice(unary), draw.choice(binary), draw.random(), draw.random()) for _ in range(8)]

    def forward(self, x, state):
        values = [*self.per_unit.unsqueeze(1).expand(-1, len(x), -1), *state]
        values += (self.w(x) + self.u(state[0])).split(self.widths[0], 1)
        for number, (unary, binary, a, b) in enumerate(self.steps):
            value = binary(unary(values[-1 - int(a * 4)]), values[int(b * len(values))])
            values.append(self.v(value) if self.second and number == 3 else value)
        return tuple(torch.tanh(value + values[-5]) for value in values[-len(state) :])


@pytest.mark.parametrize("seed", range(6))
def test_random_cells(seed, device):
    compare(RandomCell(seed, 20 + 9 * seed, smooth=False), device, "fp64", LAYOUTS[seed % 6])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 103))
def test_random_cells_on_tensor_cores(seed):
    compare(RandomCell(seed, 70, smooth=True), "cuda", "fp16", LAYOUTS[2 + seed % 4], 6, 19)


@pytest.mark.gpu
def test_replays_on_changing_inputs_beside_a_busy_stream():
    """A word of an exchange that was left from the last replay would change the result."""
    scan = nt.nn.Scan(CELLS["layer_norm_lstm"](200).to("cuda", torch.float16))
    x, like = torch.randn(3, 30, 21, 5, device="cuda").half(), {"device": "cuda", "dtype": torch.float16}
    fed, state = x[0].clone().requires_grad_(), (torch.zeros(21, 200, **like),) * 2

    def both_passes():
        y = scan(fed, state)[0]
        return [y.detach(), *torch.autograd.grad(y, [fed, scan.cell.u.weight], y.detach() / 64)]

    wanted, side, graph = [], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for each in x:
            fed.data.copy_(each)
            wanted.append(both_passes())
    with torch.cuda.graph(graph, stream=side):
        found = both_passes()
    busy, differs = torch.randn(2048, 2048, **like), torch.zeros((), dtype=torch.bool, device="cuda")
    for replay in range(300):
        with torch.cuda.stream(side):
            busy @ busy
        fed.data.copy_(x[replay % 3])
        graph.replay()
        for value, reference in zip(found, wanted[replay % 3], strict=True):
            differs |= (value != reference).any()
    assert scan.explain().startswith("Compiled")
    assert not differs


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_under_autocast_is_compiled(mode, device):
    cell, x = torch.nn.LSTMCell(8, 16).to(device), torch.randn(5, 3, 8, device=device)
    scan, state = nt.nn.Scan(cell), None
    with mode():
        with torch.autocast(device, torch.float16):
            y = scan(x)[0]
        wanted = torch.stack([(state := cell(frame, state))[0] for frame in x])
    assert scan.explain().startswith("Compiled"), scan.explain()
    assert relative_error(y, wanted.double()) < TOLERANCES["fp16"]
