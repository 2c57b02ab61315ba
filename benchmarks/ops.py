"""Single ops: large inputs against the memory floor, other regimes of shape, and the cost of a small call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from nerv_torch import Matrix, ops

from .harness import Bench

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16"}
CONTEXT, STEP = 5, 11


@dataclass
class Case:
    name: str
    ours: Callable[..., Any]
    peer: Callable[..., Any]
    args: tuple[Any, ...]
    passes: float
    """The bytes that must move, in sizes of the matrix that the case is named after."""
    beside: int = 0
    """The bytes that must move as well: labels, indices, a row to scale by, results of one value a row or column."""
    target: float = 0.95
    compiled: Callable[..., Any] | None = None
    """For torch.compile, where that does better with another form than `peer`."""


def _splice(x: Tensor) -> Tensor:
    rows = torch.arange(len(x), device=x.device)[:, None] + torch.arange(-CONTEXT, CONTEXT + 1, device=x.device)
    return x[rows.clamp(0, len(x) - 1)].flatten(1)


def _unsplice(err: Tensor) -> Tensor:
    rows = _splice(torch.arange(len(err), device=err.device)[:, None]).flatten()
    return err.new_zeros(len(err), err.shape[1] // STEP).index_add_(0, rows, err.view(len(rows), -1))


def _gradient(loss: Callable[[Tensor, Tensor], Tensor], x: Tensor, labels: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(loss(x, labels).sum(), x)[0]


def _scores(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return _gradient(partial(F.cross_entropy, reduction="none"), x, labels), x.argmax(1)


def _scores_by_hand(x: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    logs = x.log_softmax(1)
    hot = torch.arange(x.shape[1], device=x.device) == labels[:, None]
    return logs.exp() - hot.to(x.dtype), -logs.gather(1, labels[:, None]), x.argmax(1)


def _one_hot(labels: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(like).scatter_(1, labels[:, None], 1.0)


def _row_cases(x: Tensor) -> Iterator[Case]:
    labels = torch.randint(x.shape[1], x.shape[:1], device=x.device)
    row, column, ids, losses = x[0].nbytes, x[:, 0].nbytes, labels.nbytes, 4 * len(x)
    yield Case("rowsum", ops.rowsum, lambda x: x.sum(1, keepdim=True), (x,), 1, column)
    yield Case("colsum", ops.colsum, lambda x: x.sum(0, keepdim=True), (x,), 1, row)
    yield Case("rowmax_idx", ops.rowmax_idx, lambda x: tuple(x.max(1, keepdim=True)), (x,), 1, column + ids)
    yield Case("softmax", ops.softmax, lambda x: x.softmax(1), (x,), 2)
    yield Case(
        "softmax_ce_with_grad",
        lambda *args: ops.softmax_ce_with_grad(*args)[::-1],
        _scores,
        (x, labels),
        2,
        2 * ids + losses,
        target=2,
        compiled=_scores_by_hand,
    )
    yield Case(
        "decompress", lambda ids, x: ops.decompress(ids, x.shape[1], dtype=x.dtype), _one_hot, (labels, x), 1, ids
    )


def _row_backward_cases(x: Tensor) -> Iterator[Case]:
    labels, y = torch.randint(x.shape[1], x.shape[:1], device=x.device), x.softmax(1)
    peer = torch.ops.aten._softmax_backward_data
    yield Case("softmax backward", torch.ops.nerv.softmax_grad, lambda e, y: peer(e, y, 1, y.dtype), (x, y), 3)
    yield Case(
        "softmax_ce and backward",
        partial(_gradient, ops.softmax_ce),
        partial(_gradient, partial(F.cross_entropy, reduction="none")),
        (x, labels),
        3,
        2 * labels.nbytes + 4 * len(x),
        compiled=lambda x, labels: _scores_by_hand(x, labels)[:2],
    )


def _copy_cases(x: Tensor) -> Iterator[Case]:
    row, order = torch.randn_like(x[0]), torch.randperm(len(x), device=x.device)
    yield Case("scale_rows_by_row", ops.scale_rows_by_row, torch.mul, (x, row), 2, row.nbytes)
    yield Case("copy_rows_by_idx", ops.copy_rows_by_idx, lambda x, idx: x[idx], (x, order), 2, order.nbytes)


def _frame_cases(x: Tensor) -> Iterator[Case]:
    """`x` has the width of spliced frames."""
    frames, order = x[:, : x.shape[1] // STEP].contiguous(), torch.randperm(len(x), device=x.device)
    row, y = torch.randn_like(x[0]), x.sigmoid()
    yield Case("expand_frm", partial(ops.expand_frm, context=CONTEXT), _splice, (frames,), 1 + 1 / STEP)
    yield Case(
        "expand_frm backward", lambda e: torch.ops.nerv.expand_frm_grad(e, CONTEXT), _unsplice, (x,), 1 + 1 / STEP
    )
    yield Case(
        "rearrange_frm",
        partial(ops.rearrange_frm, step=STEP),
        lambda x: x.view(len(x), STEP, -1).mT.flatten(1),
        (x,),
        2,
    )
    yield from _copy_cases(x)
    yield Case(
        "copy_rows_by_idx backward",
        lambda err, idx: ops.sum_rows_by_idx(err, idx, len(err)),
        lambda err, idx: torch.zeros_like(err).index_add_(0, idx, err),
        (x, order),
        2,
        order.nbytes,
    )
    yield Case("scale_rows_by_col", ops.scale_rows_by_col, torch.mul, (x, x[:, :1].contiguous()), 2, x[:, 0].nbytes)
    yield Case(
        "bias_act", partial(ops.bias_act, activation="sigmoid"), lambda x, b: (x + b).sigmoid(), (x, row), 2, row.nbytes
    )
    yield Case("act_grad", partial(ops.act_grad, activation="sigmoid"), torch.ops.aten.sigmoid_backward, (x, y), 3)


def _measure(bench: Bench, x: Tensor, *families: Callable[[Tensor], Iterator[Case]], compile: bool) -> None:
    for case in (case for family in families for case in family(x)):
        name = f"{case.name} {x.shape[0]} x {x.shape[1]} {NAMES[x.dtype]}"
        if not bench.wants(name):
            continue
        exact = case.peer(*(arg.double() if arg.is_floating_point() else arg for arg in case.args))
        bench.check(name, tree_leaves(case.ours(*case.args))[0], tree_leaves(exact)[0], TOLERANCE[x.dtype])
        del exact

        def time(function: Callable[..., Any], args: tuple[Any, ...] = case.args) -> float:
            return bench.time_graph(*[lambda: function(*args)] * 4, seconds=0.02)

        floor = bench.floor(case.passes * x.nbytes + case.beside)
        if not bench.cuda:
            ours, eager = bench.race(partial(case.ours, *case.args), partial(case.peer, *case.args), seconds=0.2)
            bench.row(name, ours, {"eager": eager}, floor, case.target if case.target > 1 else 0.9)
            continue
        peers = {"graph": time(case.peer)}
        if compile and bench.compile:
            torch._dynamo.reset()
            peers["compiled graph"] = time(torch.compile(case.compiled or case.peer, dynamic=False))
        bench.row(name, time(case.ours), peers, floor, case.target)


class SmallCall(NamedTuple):
    args: tuple[Any, ...]
    allocating: Callable[[], Any]  # in PyTorch
    writing: Callable[[Any], Any] | None  # the same into `out`, where PyTorch can
    method: Callable[[], Any] | None  # of the matrix classes
    target: float = 1


def _small_calls(bench: Bench) -> None:
    """Host time included. A call that allocates its result is timed beside one that does, and `out=` beside `out=`."""
    random = partial(torch.randn, device=bench.device)
    x, frames, wide, row = random(256, 3001), random(1024, 39), random(1024, 429), torch.ones(429, device=bench.device)
    labels, order = torch.randint(3001, (256,), device=bench.device), torch.randperm(1024, device=bench.device)
    X, Y, Frames, Wide, Spliced, Row, Labels, Order = map(
        Matrix.wrap, (x, x.clone(), frames, wide, wide.clone(), row, labels.float(), order)
    )
    calls = {
        "rowsum": SmallCall((x,), lambda: x.sum(1, True), lambda out: torch.sum(x, 1, True, out=out), X.rowsum),
        "colsum": SmallCall((x,), lambda: x.sum(0, True), lambda out: torch.sum(x, 0, True, out=out), X.colsum),
        "rowmax_idx": SmallCall((x,), lambda: x.max(1, True), lambda out: torch.max(x, 1, True, out=out), X.rowmax_idx),
        "softmax": SmallCall(
            (x,), lambda: x.softmax(1), lambda out: torch.softmax(x, 1, out=out), lambda: Y.softmax(X)
        ),
        "softmax_ce_with_grad": SmallCall((x, labels), lambda: _scores(x, labels), None, None, 3),
        "decompress": SmallCall(
            (labels, 3001),
            lambda: _one_hot(labels, x),
            lambda out: out.zero_().scatter_(1, labels[:, None], 1.0),
            lambda: Labels.decompress(3001),
            3,
        ),
        "expand_frm": SmallCall(
            (frames, CONTEXT), lambda: _splice(frames), None, lambda: Spliced.expand_frm(Frames, CONTEXT), 3
        ),
        "rearrange_frm": SmallCall(
            (wide, STEP),
            lambda: wide.view(-1, STEP, 39).mT.reshape(-1, 429),
            lambda out: out.view(-1, 39, STEP).copy_(wide.view(-1, STEP, 39).mT),
            lambda: Spliced.rearrange_frm(Wide, STEP),
        ),
        "scale_rows_by_row": SmallCall(
            (wide, row),
            lambda: wide * row,
            lambda out: torch.mul(wide, row, out=out),
            lambda: Wide.scale_rows_by_row(Row),
        ),
        "copy_rows_by_idx": SmallCall(
            (wide, order),
            lambda: wide.index_select(0, order),
            lambda out: torch.index_select(wide, 0, order, out=out),
            lambda: Spliced.copy_rows_by_idx(Wide, Order),
        ),
    }
    for name, call in calls.items():
        if not bench.wants(f"{name} small"):
            continue
        function = partial(getattr(ops, name), *call.args)
        others = {"torch.ops": partial(getattr(torch.ops.nerv, name), *call.args)}
        others |= {"matrix method": call.method} if call.method else {}
        ours, peer, *times = bench.race(function, call.allocating, *others.values())
        more = dict(zip(others, times, strict=True))
        bench.row(f"{name}, allocating", ours, {"eager": peer}, target=call.target, more=more)
        if call.writing:
            ours, peer = bench.race(partial(function, out=function()), partial(call.writing, function()))
            bench.row(f"{name}, out=", ours, {"eager": peer}, target=call.target)


def run(bench: Bench) -> None:
    shrink = 1 if bench.cuda else 32

    def matrices(cols: int, elements: int = 1 << 26, dtypes: Any = NAMES) -> Iterator[Tensor]:
        rows = max(1, elements // shrink // cols)
        return (torch.randn(rows, cols, device=bench.device, dtype=dtype) for dtype in dtypes)

    bench.table("Single ops, large inputs")
    for x in matrices(3001, 65536 * 3001):
        _measure(bench, x, _row_cases, _row_backward_cases, compile=True)
    for x in matrices(429, 262144 * 429):
        _measure(bench, x, _frame_cases, compile=True)

    bench.table("Single ops, other shapes")
    drawn = [int(2 ** bench.random().uniform(low, low + 4)) | 1 for low in (6, 10)]
    for cols in (13, 39, 2048, 32_000, 200_000, (1 << 24) // shrink + 1, *drawn):
        for x in matrices(cols, dtypes=NAMES if bench.cuda else [torch.float32]):
            _measure(bench, x, _row_cases, _copy_cases, compile=False)

    bench.table("Single ops, small inputs, eager")
    _small_calls(bench)
