"""Paddle's ragged and image ops, forward and backward, against the same results from PyTorch's own ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nerv_torch import ops

from .harness import Bench

Function = Callable[[Tensor], Tensor]
L2_BYTES = 60e6


@dataclass
class Case:
    name: str
    shape: tuple[int, ...]
    ours: Function
    peer: Function
    reads: float = 1  # of the input, in the forward pass
    rereads: int = 0  # of the input or an output of its size, in the backward pass
    kept: int = 0  # bytes that the forward pass must write for the backward pass to read
    target: float | None = None  # of an eager forward call
    headline: bool = False  # also in bf16, and against torch.compile
    reference: Function | None = None  # for the check, where the peer may rightly give another result


def run(bench: Bench) -> None:
    scale = 1 if bench.cuda else 16
    draw = bench.random()
    width, longest = draw.randrange(13, 200, 2), draw.randint(100, 2000)
    batches = [
        ("", torch.randint(50, 500, (1024 // scale,)), 256),
        ("long ", torch.randint(30_000 // scale, 40_000 // scale, (8,)), 256),
        ("short ", torch.randint(1, 9, (65_536 // scale,)), 256),
        ("skewed ", torch.empty(1024 // scale).log_normal_(4.5, 1.5).long(), 256),
        ("drawn ", torch.randint(longest, (2 * 70_000_000 // (scale * width * longest),)), width),
        ("drawn ", torch.randint(longest, (2 * 4_000_000 // (scale * width * longest) + 1,)), width),
    ]
    cases = []
    for kind, lengths, width in batches:
        cases += _ragged(f"{len(lengths):,} {kind}x {width}", lengths.to(bench.device), width, headline=not cases)
    cases += _images((128 // scale, 64, 40, 40), headline=True)
    cases += _images((128 // scale, draw.randint(24, 96), draw.randrange(21, 57, 2), draw.randrange(21, 57, 2)))
    cases += _rows(262_144 // scale, 256, bench.device)

    for case in cases:
        if bench.wants(case.name):
            for dtype in (torch.float32, torch.bfloat16) if case.headline and bench.cuda else (torch.float32,):
                _measure(bench, case, dtype)


def _ragged(label: str, lengths: Tensor, width: int, headline: bool) -> Iterator[Case]:
    """The peers get their index tensors ready made, which is in their favour, except where sorting is the op's job."""
    offsets, count, longest = ops.offsets_of(lengths), len(lengths), int(lengths.max())
    owner = torch.repeat_interleave(lengths)
    rows = len(owner)
    frames = torch.arange(rows, device=lengths.device)
    step = frames - offsets[owner]
    places, factors = step * count + owner, torch.rand(count, device=lengths.device)
    sequences, minus_steps = torch.arange(count, device=lengths.device), -torch.arange(longest, device=lengths.device)
    near = step[:, None] + torch.arange(-2, 3, device=lengths.device)
    context = torch.where((near >= 0) & (near < lengths[owner, None]), near + offsets[owner, None], rows)

    def pool(x: Tensor, mode: str) -> Tensor:
        return torch.segment_reduce(x, mode, offsets=offsets, unsafe=True, initial=0 if mode != "max" else None)

    def first_maximum(x: Tensor) -> Tensor:
        """Among millions of float32 maxima a few are tied. The peer shares their gradient, and ours picks the first."""
        candidates = torch.where(x == pool(x.detach(), "max")[owner], frames[:, None], rows)
        first = torch.segment_reduce(candidates.double(), "min", offsets=offsets, initial=rows)
        return F.pad(x, (0, 0, 0, 1)).gather(0, first.long())

    def softmax(x: Tensor) -> Tensor:
        powers = (x - pool(x.detach(), "max").index_select(0, owner)).exp()
        return powers / pool(powers, "sum").index_select(0, owner)

    def to_batch(x: Tensor) -> Tensor:
        falling, order = offsets.diff().sort(descending=True, stable=True)
        ranks = torch.empty_like(order).index_copy_(0, order, sequences)
        running = torch.searchsorted(-falling, minus_steps)
        targets = (running.cumsum(0) - running)[step] + ranks[owner]
        return x.index_select(0, torch.empty_like(frames).index_copy_(0, targets, frames))

    def case(name: str, ours: Callable[..., Tensor], peer: Function, **facts: Any) -> Case:
        return Case(f"{name}, {label}", (rows, width), partial(ours, offsets=offsets), peer, **facts)

    yield case("sequence mean", partial(ops.sequence_pool, mode="mean"), partial(pool, mode="mean"), headline=headline)
    yield case(
        "sequence max",
        partial(ops.sequence_pool, mode="max"),
        lambda x: pool(x, "max").nan_to_num(0, None, 0),
        kept=4 * count * width,
        reference=first_maximum,
    )
    if longest * count < 10 * rows:  # or else it would time little but zeros
        yield case(
            "sequence_pad",
            partial(ops.sequence_pad, max_length=longest),
            lambda x: x.new_zeros(longest * count, width).index_copy_(0, places, x).view(longest, count, width),
            headline=headline,
        )
    yield case("sequence_softmax", ops.sequence_softmax, softmax, rereads=1)
    yield case("sequence_scale", partial(ops.sequence_scale, scale=factors), lambda x: x * factors[owner, None])
    yield case("sequence2batch", ops.sequence2batch, to_batch)
    yield case(
        "context_project 5",
        partial(ops.context_project, start=-2, length=5),
        lambda x: F.pad(x, (0, 0, 0, 1)).index_select(0, context.flatten()).view(rows, -1),
    )
    if headline:
        sizes = lengths.tolist()
        yield case(
            "sequence_pad against pad_sequence",
            partial(ops.sequence_pad, max_length=longest),
            lambda x: torch.nn.utils.rnn.pad_sequence(list(x.detach().split(sizes))),
            target=3,
        )


def _images(shape: tuple[int, ...], headline: bool = False) -> Iterator[Case]:
    label, unfold = " x ".join(map(str, shape)), partial(F.unfold, kernel_size=3, padding=1)
    columns = partial(ops.im2col, kernel=3, padding=1)
    yield Case(f"im2col 3 x 3, {label}", shape, columns, unfold, target=3, headline=headline)
    yield Case(f"im2col 3 x 3 ocf, {label}", shape, partial(columns, layout="ocf"), lambda x: unfold(x).mT.contiguous())
    yield Case(
        f"cross_map_norm 5, {label}",
        shape,
        partial(ops.cross_map_norm, size=5, alpha=0.1, beta=0.75),
        partial(F.local_response_norm, size=5, alpha=0.5),
        rereads=1,
        target=3,
        headline=headline,
    )
    yield _maxout((shape[0], 2 * shape[1], *shape[2:]))


def _maxout(shape: tuple[int, ...]) -> Case:
    name = f"maxout 2, {' x '.join(map(str, shape))}"
    return Case(name, shape, partial(ops.maxout, groups=2), lambda x: x.unflatten(1, (-1, 2)).max(2)[0], rereads=1)


def _rows(rows: int, width: int, device: str) -> Iterator[Case]:
    y = torch.randn(rows, width, device=device)
    yield _maxout((rows, width))
    yield Case(
        f"cos_sim, {rows} x {width}",
        (rows, width),
        lambda x: ops.cos_sim(x, y),
        lambda x: F.cosine_similarity(x, y.to(x.dtype)),
        reads=2,
        rereads=2,
    )


def _measure(bench: Bench, case: Case, dtype: torch.dtype) -> None:
    name = case.name + (", bf16" if dtype == torch.bfloat16 else "")
    x = torch.randn(case.shape, device=bench.device, dtype=dtype, requires_grad=True)
    exact_x = x.detach().double().requires_grad_()
    y, exact = case.ours(x), (case.reference or case.peer)(exact_x)
    err, tolerance = torch.randn_like(y), 1e-5 if dtype == torch.float32 else 1e-2
    bench.check(name, y, exact, tolerance)
    has_backward = exact.requires_grad
    if has_backward:
        bench.check(
            name, torch.autograd.grad(y, x, err)[0], torch.autograd.grad(exact, exact_x, err.double())[0], tolerance
        )
    moved = case.reads * x.nbytes + y.nbytes
    del y, exact, exact_x

    copies = 1 + int(3 * L2_BYTES // x.nbytes) if bench.cuda else 1
    inputs = [x.detach().clone().requires_grad_() for _ in range(copies)]

    def forward(function: Function) -> list[Callable[[], object]]:
        return [partial(function, x.detach()) for x in inputs]

    def both(function: Function) -> list[Callable[[], object]]:
        return [lambda x=x: torch.autograd.grad(function(x), x, err) for x in inputs]

    both_moved = (
        moved
        + 2 * case.kept
        + (1 + case.rereads) * x.nbytes
        + min(err.nbytes, x.nbytes if "pad" in name else err.nbytes)
    )
    compiled = None
    if bench.compile and bench.cuda and case.headline and dtype == torch.float32:
        torch.compiler.reset()
        compiled = torch.compile(case.peer, dynamic=False)
    for suffix, calls, floor in [("", forward, moved), (", with backward", both, both_moved)][: 1 + has_backward]:
        if bench.cuda:
            bench.table("Ragged and image ops, in a graph")
            functions = {"ours": case.ours, "graph": case.peer} | ({"compiled graph": compiled} if compiled else {})
            times = {who: bench.time_graph(*calls(function), seconds=0.01) for who, function in functions.items()}
            bench.row(name + suffix, times.pop("ours"), times, bench.floor(floor))
        bench.table("Ragged and image ops, eager")
        rivals = (partial(_each, calls(function)) for function in (case.ours, case.peer))
        ours, peer = (each / copies for each in bench.race(*rivals, seconds=0.015 if bench.cuda else 0.05))
        bench.row(name + suffix, ours, {"eager": peer}, bench.floor(floor), None if suffix else case.target)


def _each(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        call()
