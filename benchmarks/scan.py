"""`nn.Scan` on cells that cuDNN lacks, forward and backward, beside the same cells in a Python loop.

The peer's loop is written for speed: its input's GEMM and the recurrent weight's gradient are each one large GEMM. The
compiled peer has `torch.compile` of the step's elementwise part, and on a GPU both run in a CUDA graph.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

import nerv_torch as nt
from nerv_torch.check.measure import Work, relative_error
from nerv_torch.check.recurrent import PRECISIONS, gpu_has

from .harness import Bench

Formula = Callable[..., Sequence[Tensor]]


def light_gru(gates: Tensor, h: Tensor) -> Sequence[Tensor]:
    z, k = gates.chunk(2, -1)
    return (z.sigmoid() * h + (1 - z.sigmoid()) * k.relu(),)


def exponential_lstm(gates: Tensor, h: Tensor, c: Tensor, n: Tensor, m: Tensor) -> Sequence[Tensor]:
    i, f, g, o = gates.chunk(4, -1)
    f = F.logsigmoid(f) + m
    m = torch.maximum(i, f)
    i, f = (i - m).exp(), (f - m).exp()
    c, n = f * c + i * g.tanh(), f * n + i
    return o.sigmoid() * c / n, c, n, m


def layer_norm_lstm(gates: Tensor, h: Tensor, c: Tensor) -> Sequence[Tensor]:
    i, f, g, o = F.layer_norm(gates, gates.shape[-1:]).chunk(4, -1)
    c = F.layer_norm(f.sigmoid() * c + i.sigmoid() * g.tanh(), c.shape[-1:])
    return o.sigmoid() * c.tanh(), c


def oscillator(gates: Tensor, position: Tensor, speed: Tensor) -> Sequence[Tensor]:
    speed = speed + 0.1 * (gates.tanh() - position - 0.5 * speed)
    return position + 0.1 * speed, speed


def rms_norm_gru(gates: Tensor, h: Tensor) -> Sequence[Tensor]:
    z, r, k = F.rms_norm(gates, gates.shape[-1:], eps=1e-5).chunk(3, -1)
    return (torch.lerp(h, (r.sigmoid() * k).tanh(), (z - 1).sigmoid()),)


# Each cell's gates, states and target on a GPU. The last two get drawn shapes.
CELLS = {light_gru: (2, 1, 5), exponential_lstm: (4, 4, 4), layer_norm_lstm: (4, 2, 2.5)}
DRAWN_CELLS = {oscillator: (1, 2, 2), rms_norm_gru: (3, 1, 2)}
CPU_TARGET = 2


class Cell(torch.nn.Module):
    def __init__(self, formula: Formula, gates: int, width: int) -> None:
        super().__init__()
        self.formula = formula
        self.w, self.u = (torch.nn.Parameter(torch.randn(width, gates * width) / (2 * width**0.5)) for _ in range(2))

    def forward(self, x: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.formula(x @ self.w + state[0] @ self.u, *state)


def python_loop(cell: Cell, formula: Formula, x: Tensor, start: Sequence[Tensor], dy: Tensor) -> Sequence[Tensor]:
    """y, and the gradients of x, w and u."""
    inputs, u, state, outputs = x @ cell.w, cell.u.detach(), start, [start[0]]
    for frame in inputs.unbind():
        state = formula(frame, state[0] @ u, *state)
        outputs.append(state[0])
    history = torch.stack(outputs)
    d_inputs, dx, dw = torch.autograd.grad(history[1:], [inputs, x, cell.w], dy)
    return history[1:], dx, dw, history[:-1].detach().flatten(0, 1).T @ d_inputs.flatten(0, 1)


def measure(bench: Bench, formula: Formula, shape: tuple[int, int, int], precision: str) -> None:
    (gates, states, target), (width, steps, batch) = (CELLS | DRAWN_CELLS)[formula], shape
    name = f"{formula.__name__} {width}, T {steps}, B {batch}, {precision}"
    if not bench.wants(name) or (bench.cuda and not gpu_has(precision)):
        return
    like = {"device": bench.device, "dtype": PRECISIONS[precision].dtype}
    cell = Cell(formula, gates, width).to(**like)
    x, dy = torch.randn(steps, batch, width, **like).requires_grad_(), torch.randn(steps, batch, width, **like)
    start, scan = tuple(torch.rand(batch, width, **like) + 0.5 for _ in range(states)), nt.nn.Scan(cell)

    def ours() -> Sequence[Tensor]:
        y = scan(x, start)[0]
        return y, *torch.autograd.grad(y, [x, cell.w, cell.u], dy)

    def step(frame: Tensor, recurrent: Tensor, *state: Tensor) -> Sequence[Tensor]:
        return formula(frame + recurrent, *state)

    def peer(step: Formula) -> Work:
        leaves = [state.clone().requires_grad_() for state in start]  # so that the first step compiles as the others do
        return lambda: python_loop(cell, step, x, leaves, dy)

    with _matmul_precision(precision):
        doubles = x.detach().double().requires_grad_(), [state.double() for state in start], dy.double()
        exact = python_loop(copy.deepcopy(cell).double(), step, *doubles)
        # Rounding moves a ReLU across its kink, and some cells amplify it. So the bound follows the peer's own error.
        for got, theirs, wanted in zip(ours(), peer(step)(), exact, strict=True):
            bench.check(name, got, wanted, max(PRECISIONS[precision].tolerance, 2 * relative_error(theirs, wanted)))
        assert scan.explain().startswith("Compiled"), scan.explain()
        peers = {"graph" if bench.cuda else "eager": bench.time_graph(peer(step))}
        if bench.compile:
            torch.compiler.reset()
            peers["compiled graph" if bench.cuda else "compiled"] = bench.time_graph(peer(torch.compile(step)))
        more = {"ours, eager": bench.time(ours), "eager": bench.once(peer(step), 2)} if bench.cuda else {}
        bench.row(name, bench.time_graph(ours), peers, target=target if bench.cuda else CPU_TARGET, more=more)


@contextlib.contextmanager
def _matmul_precision(precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def against_our_lstm(bench: Bench, shape: tuple[int, int, int], precision: str) -> None:
    width, steps, batch = shape
    name = f"LSTMCell {width}, T {steps}, B {batch}, {precision}"
    if not bench.wants(name) or (bench.cuda and not gpu_has(precision)):
        return
    like = {"device": bench.device, "dtype": PRECISIONS[precision].dtype}
    lstm, scan = nt.nn.LSTM(width, width, **like), nt.nn.Scan(torch.nn.LSTMCell(width, width, **like))
    scan.cell.load_state_dict({key.removesuffix("_l0"): value for key, value in lstm.state_dict().items()})
    x, dy = torch.randn(steps, batch, width, **like).requires_grad_(), torch.randn(steps, batch, width, **like)
    ours, stock = (lambda own=own: torch.autograd.grad(own(x)[0], [x, *own.parameters()], dy) for own in (scan, lstm))
    for got, wanted in zip(ours(), stock(), strict=True):
        bench.check(name, got, wanted.double(), PRECISIONS[precision].tolerance)
    more = dict(zip(("ours, eager", "nn.LSTM, eager"), bench.race(ours, stock), strict=True)) if bench.cuda else {}
    bench.row(name, bench.time_graph(ours), {"nn.LSTM": bench.time_graph(stock)}, target=0.9, more=more)


def run(bench: Bench) -> None:
    precisions, shape = (("tf32", "bf16"), (512, 200, 32)) if bench.cuda else (("fp32",), (256, 100, 16))
    draw = bench.random()
    bench.table("Cells that cuDNN lacks, forward and backward")
    for precision in precisions:
        for formula in CELLS:
            measure(bench, formula, shape, precision)
        for formula in DRAWN_CELLS:
            drawn = draw.randint(shape[0] // 4, 2 * shape[0]), draw.randint(20, shape[1]), draw.randint(1, 2 * shape[2])
            measure(bench, formula, drawn, precision)
    bench.table("Scan of torch's LSTMCell beside our LSTM, forward and backward")
    for precision in precisions:
        against_our_lstm(bench, shape, precision)
