"""What Scan traces, what it refuses to, and that a trace is never stale."""

import copy
import dataclasses
import pickle
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import nerv_torch as nt
from nerv_torch import extension
from nerv_torch.extension import cells
from tests.nn.scan_cells import CELLS
from tests.nn.test_scan import LAYOUTS, compare


class Plain(nn.Module):
    """`extra(self, x, h)` is added to the activation of an RNN whose output is then scaled."""

    def __init__(self, extra=lambda self, x, h: 0):
        super().__init__()
        self.widths, self.extra, self.scale, self.calls, self.seen = [6], extra, 0.7, 0, []
        self.w, self.u, self.norm = nn.Linear(5, 6), nn.Linear(6, 6), nn.BatchNorm1d(5)
        self.register_buffer("count", torch.zeros(()))
        self.double()

    def forward(self, x, state):
        return (self.scale * torch.tanh(self.w(x) + self.u(state[0]) + self.extra(self, x, state[0])),)


def inputs(steps=4, batch=3):
    return torch.randn(steps, batch, 5).double(), (torch.randn(batch, 6).double(),)


def own_loop(cell, x, state, *static):
    return torch.stack([(state := cell(frame, state, *static))[0] for frame in x])


class HalfGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def counts_late(self, x, h):
    self.calls += 1
    return h * (self.calls > 2)


def hooks(self, x, h):
    doubled = 2 * self.u(h)
    doubled.register_hook(lambda grad: -grad)
    return doubled


def without_gradient(self, x, h):
    with torch.no_grad():
        return h * h


def clips_gradient(self, x, h):
    if h.requires_grad:  # It does not at the first step.
        h.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return 0


def bounds_weight(self, x, h):
    self.u.weight.data = self.u.weight.data * 0.9
    return 0


def binarizes(self, x, h):
    weight = self.u.weight.clone()
    weight.data.sign_()
    return h @ weight


def imports(self, x, h):
    from random import random

    return random()


def long_chain(self, x, h):
    for _ in range(300):
        h = h.sin()
    return h


SPARSE = torch.eye(6).double().to_sparse()
REFUSED = {
    "reads a tensor's `requires_grad`": [clips_gradient],
    "sets a tensor's `data`": [bounds_weight],
    "through `data` or `detach`": [binarizes],
    "fill_diagonal_": [lambda self, x, h: h @ self.u.weight.clone().fill_diagonal_(0)],
    "sparse": [lambda self, x, h: h @ SPARSE],
    "operator cond|requires_grad": [
        lambda self, x, h: torch.cond(h.sum() > 0, lambda h: h.sin(), lambda h: h.cos(), (h,))
    ],
    "is_grad_enabled": [lambda self, x, h: h * torch.is_grad_enabled()],
    "values in Python, with tensor": [lambda self, x, h: torch.tensor([[self.count]])],
    "import random": [imports],
    "float8": [lambda self, x, h: h.detach().to(torch.float8_e4m3fn).double()],
    "tracing it failed with RecursionError": [long_chain],
    "changes an attribute": [counts_late, lambda self, x, h: self.seen.append(1) or len(self.seen)],
    "writes into": [lambda self, x, h: self.count.add_(1).clone(), lambda self, x, h: self.u.bias.data.neg_() * 1],
    "depend on a tensor's values": [lambda self, x, h: h if x.sum() > 0 else -h],
    "tolist": [lambda self, x, h: x.tolist()[0][0]],
    "random numbers": [lambda self, x, h: F.dropout(h)],
    "can reach `(random|rand|print)`": [
        lambda self, x, h: random.random(),
        lambda self, x, h: np.random.rand(),
        lambda self, x, h: print(end="") or 0,
    ],
    "batch_norm": [lambda self, x, h: self.w(self.norm(x))],
    "no_grad or in an autograd.Function": [lambda self, x, h: HalfGradient.apply(h), without_gradient],
    "register_hook": [hooks],
    "rounds a value": [lambda self, x, h: h.float().double()],
    "mean.dim is not an operation on each stream's row": [lambda self, x, h: h.mean(0)],
    "cumsum|different units": [lambda self, x, h: h.cumsum(1), lambda self, x, h: h.flip(1)],
    "three GEMMs": [lambda self, x, h: self.u(self.u(self.u(h).tanh()).tanh())],
    "also depends on the input": [lambda self, x, h: self.u(h * self.w(x))],
}


@pytest.mark.parametrize(("reason", "extra"), [(reason, each) for reason in REFUSED for each in REFUSED[reason]])
def test_a_cell_that_cannot_be_compiled_does_just_what_its_own_loop_does(reason, extra):
    cell, (x, state), results = Plain(extra), inputs(), []
    scan = nt.nn.Scan(copy.deepcopy(cell))
    for own, run in (cell, lambda: own_loop(cell, x, state)), (scan.cell, lambda: scan(x, state)[0]):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        y = torch.stack([run(), run()])
        results.append([y, torch.autograd.grad(y.sum(), own.u.weight), own.calls, own.seen, own.state_dict()])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    with pytest.raises(AssertionError, match=f"^Stepped.*({reason})"):
        raise AssertionError(scan.explain())


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.widths, self.w, self.memory = [6, 6], nn.Linear(11, 6), nn.Parameter(torch.randn(9, 6))

    def forward(self, x, state):
        context = torch.einsum("bsd,bd->bs", self.memory.expand(len(x), 9, 6), state[0]).softmax(1) @ self.memory
        return torch.tanh(self.w(torch.cat([x, context], 1)) + state[1]), context


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_stepped_loop_in_every_layout(layout, device):
    compare(Attention(), device, "fp64", layout, compiled=False)


SCALE = 1.0


def test_changed_python_values_and_tensors_are_seen_and_need_no_new_build(monkeypatch):
    settings = {"shift": 0.3}
    cell, (x, state) = Plain(lambda self, x, h: settings["shift"] * SCALE + self.count), inputs()
    scan, builds = nt.nn.Scan(cell), set()
    for change in (
        lambda: None,
        lambda: setattr(cell, "scale", 0.9),
        lambda: settings.update(shift=-0.6),
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda: setattr(cell.u, "weight", nn.Parameter(torch.randn(6, 6).double())),
        lambda: cell.count.add_(0.25),
    ):
        change()
        for x, state in inputs(), inputs(9, 1):
            torch.testing.assert_close(scan(x, state)[0], own_loop(cell, x, state))
            assert scan.explain().startswith("Compiled")
            builds.add(cells._load.cache_info().misses)
    assert len(builds) == 1


def test_a_function_with_a_closure_an_embedding_and_batch_norm_in_evaluation():
    table, u, norm = nn.Embedding(7, 6).double(), nn.Linear(6, 6).double(), nn.BatchNorm1d(6).double().eval()
    norm.running_mean.normal_()

    def step(ids, state, scale):
        return (scale * torch.tanh(norm(table(ids)) + u(state[0])),)

    scan, ids, (_, state) = nt.nn.Scan(step), torch.randint(7, (4, 3)), inputs()
    results = [scan(ids, state, static=[0.7])[0], own_loop(step, ids, state, 0.7)]
    torch.testing.assert_close(
        *[(y, torch.autograd.grad(y.sum(), [table.weight, norm.weight, u.bias])) for y in results]
    )
    assert "embedding" in scan.explain()


def test_detach_cuts_the_gradient_and_a_static_input_gets_its_own():
    cell, (x, state) = Plain(), inputs()
    speaker = torch.randn(3, 5).double().requires_grad_()

    def step(x, state, speaker):
        return (cell(x, state)[0] * cell.w(speaker) + state[0].detach() / 2,)

    scan = nt.nn.Scan(step)
    results = [scan(x, state, static=speaker)[0], own_loop(step, x, state, speaker)]
    torch.testing.assert_close(*[torch.autograd.grad(y.sum(), [speaker, cell.u.weight]) for y in results])
    assert scan.explain().startswith("Compiled")


def test_only_some_gates_of_the_input_leave_the_loop():
    def gated(self, x, h):
        a, b = self.both(x).chunk(2, 1)
        return (a + h).tanh() * b.sigmoid()

    cell = Plain(gated)
    cell.both, cell.norm = nn.Linear(5, 12), None
    compare(cell, "cpu", "fp64", "lengths reset")


def test_a_reset_is_stepped_where_the_first_gemm_would_not_get_zeros():
    cell = Plain(lambda self, x, h: self.u(h.sigmoid()))
    cell.norm = None
    compare(cell, "cpu", "fp64", "packed reverse")
    assert "after a reset" in compare(cell, "cpu", "fp64", "lengths reset", compiled=False).explain()


def test_a_hook_for_all_modules_is_seen_after_the_trace():
    cell, (x, state) = Plain(), inputs()
    scan = nt.nn.Scan(cell)
    scan(x, state)
    with nn.modules.module.register_module_forward_hook(lambda module, _, y: -y if module is cell.u else y):
        torch.testing.assert_close(scan(x, state)[0], own_loop(cell, x, state))


def test_padding_gives_a_stepped_cell_no_nan():
    cell, (x, state) = Plain(lambda self, x, h: self.w(x.log()) + h.cumsum(1)), inputs()
    y = nt.nn.Scan(cell)(x.abs(), state, [2, 4, 0])[0]
    assert torch.autograd.grad(y.sum(), cell.w.weight)[0].isfinite().all()


def test_without_a_compiler_it_steps_and_says_so(monkeypatch):
    def fail(*_):
        raise extension.NoCompiler("Found none.")

    monkeypatch.setattr(extension, "load_cell", fail)
    scan = compare(CELLS["gru"](6), "cpu", "fp64", "plain", compiled=False)
    assert scan.explain().endswith("cannot be built here. Found none.")


def test_torch_func_copies_and_modes():
    scan, (x, _) = nt.nn.Scan(nn.GRUCell(5, 6).double()), inputs()
    y = scan(x)[0]
    with torch.inference_mode():
        torch.testing.assert_close(copy.deepcopy(scan)(x)[0], y)
    torch.testing.assert_close(pickle.loads(pickle.dumps(scan))(x)[0], y)
    leaf = x.clone().requires_grad_()
    torch.testing.assert_close(
        torch.func.grad(lambda x: scan(x)[0].sum())(x), *torch.autograd.grad(scan(leaf)[0].sum(), leaf)
    )
    assert scan(x[:0])[0].shape == (0, 3, 6)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(scan(leaf)[0].sum(), leaf, create_graph=True)


@pytest.mark.parametrize(("name", "backend"), [("lstm", "inductor"), ("reset_before_gru", "aot_eager")])
def test_torch_compile(name, backend, device):
    torch.compiler.reset()
    scan = nt.nn.Scan(CELLS[name](38).to(device, torch.float64))
    compiled, like = torch.compile(scan, backend=backend, fullgraph=True), {"device": device, "dtype": torch.float64}
    static = [torch.rand(3, 38, **like)] * (name != "lstm")
    for steps in (4, 6, 9)[: 1 if backend == "inductor" else 3]:
        x, lengths = torch.randn(steps, 3, 5, **like).requires_grad_(), torch.tensor([steps, 0, 2], device=device)
        state = tuple(torch.randn(3, width, **like) for width in scan.cell.widths)
        results = [compiled(x, state, lengths, static=static)]
        assert scan.explain().startswith("Compiled")
        results.append(scan(x, state, lengths, static=static))
        torch.testing.assert_close(
            *[(y, end, torch.autograd.grad(y.sum(), [x, *scan.parameters()])) for y, end in results]
        )


def test_torch_compile_sees_a_changed_attribute_and_unrolls_what_does_not_fit():
    torch.compiler.reset()
    for cell in Plain(), Plain(lambda self, x, h: h.cumsum(1)):
        compiled, (x, state) = torch.compile(nt.nn.Scan(cell), backend="eager", fullgraph=True), inputs()
        for cell.scale in 0.7, 0.9, 0.8:
            torch.testing.assert_close(compiled(x, state)[0], own_loop(cell, x, state))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lengths": [4, 5, 1]}, RuntimeError, "length 5 is outside"),
        ({"lengths": [4, 1]}, RuntimeError, "lengths must be 3 integers"),
        ({"reset": torch.zeros(3, 4, dtype=torch.bool)}, RuntimeError, r"reset must be bool \[4, 3\]"),
        ({"state": torch.zeros(2, 6).double()}, RuntimeError, "must have 3 rows"),
        ({"state": {"h": 1}}, TypeError, "a state must be a tensor"),
    ],
)
def test_bad_arguments(options, error, message):
    scan, (x, _) = nt.nn.Scan(nn.GRUCell(5, 6).double()), inputs()
    scan(x)
    with pytest.raises(error, match=message):
        scan(x, **options)


class ProjectedWithScalars(nn.Module):
    """A trained number and a number for each frame, on the side of the projection that has more units."""

    def __init__(self):
        super().__init__()
        self.widths, self.gain = [6, 20], nn.Parameter(torch.tensor(0.7))
        self.w, self.u, self.project = nn.Linear(5, 20), nn.Linear(6, 20), nn.Linear(20, 6)

    def forward(self, x, state):
        c = self.gain * state[1] + x[:, :1] * torch.tanh(self.w(x) + self.u(state[0]))
        return self.project(c).tanh(), c


def test_scalars_reach_every_unit_before_a_projection(device):
    compare(ProjectedWithScalars(), device, "fp64", "lengths reset")


@pytest.mark.parametrize("layout", ["lengths reset", "packed reverse"])
def test_padding_is_harmless_to_a_cell_that_is_undefined_at_zero(layout, device):
    cell = Plain(lambda self, x, h: self.w(x.abs().log()))
    cell.norm = None
    compare(cell, device, "fp64", layout)


class Idioms(nn.Module):
    """Many ways to write what fits the loops, in one cell, because each cell takes a build."""

    def __init__(self):
        super().__init__()
        self.widths, self.input, self.rnn = [6, 6], nn.Linear(5, 6), nn.RNNCell(5, 6)
        self.heads, self.square = nn.Parameter(torch.randn(2, 3, 3)), nn.Parameter(torch.randn(6, 6))
        self.pair = nn.utils.parametrizations.weight_norm(nn.Linear(6, 12))

    def forward(self, x, state):
        h, older = state
        hollow = self.square.clone()
        hollow.diagonal().zero_()
        hollow[1] *= 2
        total = torch.addmm(self.input(x[None]).unbind()[0], older, hollow, alpha=0.3, beta=0.6)
        total = total + torch.einsum("hij,bhj->bhi", self.heads, h.view(-1, 2, 3)).flatten(1)
        pair = self.pair(h)
        pair[:, :6] += h.new_ones(6)
        both = torch.zeros(len(x), 12, dtype=x.dtype, device=x.device)
        both[:, :6], both[:, 6:] = self.rnn(x, h), pair.view(-1, 2, 6).transpose(1, 2)[..., 0]
        spread, centre = torch.std_mean(total, 1, keepdim=True)
        outside = torch.where((h > 0.3) + (h.abs() > 0.5), h, 0.0) * (torch.ones_like(h) - pair[:, 6:]).nan_to_num()
        new = (total - centre) / spread + outside + (both * h.repeat(1, 2)).view(-1, 2, 6).sum(1)
        return torch.max(new.tanh(), h.new_tensor(-0.5)), h


def test_common_idioms_are_compiled():
    compare(Idioms(), "cpu", "fp64", "lengths reset reverse")
    compare(Idioms(), "cpu", "fp64", "plain", batch=1)


@dataclasses.dataclass(slots=True)
class Slots:
    scale: float


class Lookup:
    """As the config objects of many libraries."""

    def __init__(self, **values):
        object.__setattr__(self, "_values", values)

    def __getattr__(self, name):
        return self._values[name]

    def __setattr__(self, name, value):
        self._values[name] = value


@pytest.mark.parametrize("kind", [Slots, Lookup, types.SimpleNamespace])
def test_a_changed_config_is_seen(kind):
    config = kind(scale=0.0)
    cell, (x, state) = Plain(lambda self, x, h: config.scale + self.count), inputs()
    scan = nt.nn.Scan(cell)
    for config.scale in 0.3, 0.4:
        torch.testing.assert_close(scan(x, state)[0], own_loop(cell, x, state))
        assert scan.explain().startswith("Compiled")


def test_a_backward_hook_that_comes_after_the_trace_is_called():
    scan, (x, _), calls = nt.nn.Scan(nn.GRUCell(5, 6).double()), inputs(), []
    scan(x.requires_grad_())
    scan.cell.register_full_backward_hook(lambda *_: calls.append(1))
    scan(x)[0].sum().backward()
    assert len(calls) == len(x)


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.scan = nn.GRUCell(5, 6).double(), nt.nn.Scan(self.step)

    def step(self, x, state):
        return (self.gru(x, state[0]),)

    def forward(self, x, state):
        print(end="")
        return self.scan(x, state)[0]


def test_the_forward_of_a_module_that_scans_its_own_method_is_no_part_of_the_cell():
    parent, (x, state) = copy.deepcopy(Parent()), inputs()
    torch.testing.assert_close(parent(x, state), own_loop(parent.step, x, state))
    assert parent.scan.explain().startswith("Compiled")


def test_a_lazy_cell_is_compiled_from_its_second_call():
    cell, (x, state) = Plain(lambda self, x, h: 0.3 + self.count), inputs()
    cell.w = nn.LazyLinear(6, dtype=torch.float64)
    scan = nt.nn.Scan(cell)
    for path in "Stepped", "Compiled":
        torch.testing.assert_close(scan(x, state)[0], own_loop(cell, x, state))
        assert scan.explain().startswith(path)


@pytest.mark.parametrize(
    ("path", "extra"), [("Compiled", lambda self, x, h: 0.3 + self.count), ("Stepped", lambda self, x, h: F.dropout(h))]
)
def test_the_first_call_in_a_checkpoint(path, extra):
    cell, (x, state), results = Plain(extra), inputs(), []
    scan = nt.nn.Scan(cell)
    for run in lambda x: scan(x, state)[0], lambda x: own_loop(cell, x, state):
        torch.manual_seed(1)
        results.append(torch.autograd.grad(checkpoint(run, x, use_reentrant=False).sum(), cell.u.weight))
    torch.testing.assert_close(*results)
    assert scan.explain().startswith(path)


def test_first_calls_in_several_threads():
    scan, xs = nt.nn.Scan(nn.GRUCell(5, 6).double()), [inputs(4, batch)[0] for batch in (2, 3, 3, 4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(scan, xs))
    for x, result in zip(xs, results, strict=True):
        torch.testing.assert_close(result, scan(x), rtol=0, atol=0)
        assert scan.explain().startswith("Compiled")


def test_float64_inside_a_float32_cell_is_not_rounded():
    cell = nn.GRUCell(5, 6)
    scan = nt.nn.Scan(lambda x, state: (cell(x, state[0]), state[1] + 1e-12))
    _, (_, total) = scan(torch.randn(4, 3, 5), (torch.zeros(3, 6), torch.ones(3, 6).double()))
    torch.testing.assert_close(total - 1, torch.full_like(total, 4e-12), rtol=1e-3, atol=0)


@pytest.mark.parametrize("reverse", [False, True])
def test_every_stream_starts_from_the_cells_own_initial_state(reverse):
    gru, (x, (first,)) = nn.GRUCell(5, 6).double(), inputs(6)
    scan = nt.nn.Scan(lambda x, h: gru(x, first if h is None else h), reverse)
    lengths, reset = [6, 2, 4], torch.zeros(6, 3, dtype=torch.bool)
    reset[[2, 5], 0] = reset[3:5, 2] = reset[2, 1] = True
    torch.testing.assert_close(scan(x, None, lengths, reset), scan(x, first, lengths, reset))


def test_a_deep_network_on_the_input():
    gru, (x, (h,)) = nn.GRUCell(5, 6).double(), inputs()
    deep = nn.Sequential(*[nn.Tanh()] * 400)
    scan = nt.nn.Scan(lambda x, h: gru(deep(x), h))
    torch.testing.assert_close(scan(x, h), nt.nn.Scan(gru)(deep(x), h))
    assert scan.explain().startswith("Compiled")


def test_a_compiled_function_in_a_cell_stays_compiled():
    sine = torch.compile(lambda h: h.sin(), backend="eager", fullgraph=True)
    cell, (x, state) = Plain(lambda self, x, h: sine(h)), inputs()
    scan = nt.nn.Scan(cell)
    torch.testing.assert_close(scan(x, state)[0], own_loop(cell, x, state))
    assert "torch.compile has wrapped" in scan.explain()
