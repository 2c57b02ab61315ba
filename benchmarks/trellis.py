"""CTC, forced alignment, the CRF and the transducer, against torch, and torchaudio and pytorch-crf if installed.

No peer can be captured in a CUDA graph. Beside our graph, a peer's time is therefore that for which the GPU was busy.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import nerv_torch as nt
from nerv_torch.check.measure import Work, relative_error

from .harness import Bench, installed


def _busy(bench: Bench, work: Work) -> float:
    with bench.alone(), profile(activities=[ProfilerActivity.CUDA]) as trace:  # `alone` launches kernels of its own
        work()
        torch.cuda.synchronize()
    events = trace.profiler.kineto_results.events()
    return sum(event.duration_ns() for event in events if event.device_type().name == "CUDA") / 1e3


def _compare(bench: Bench, name: str, ours: Work, peers: dict[str, Work], target: float | None, **columns: Any) -> None:
    """On a GPU there are two rows: eager calls, and a graph."""
    for work in peers.values():
        work()
    eager = {peer: bench.once(work, 2) for peer, work in peers.items()}
    eager = {peer: bench.time(peers[peer]) if once < 5000 else once for peer, once in eager.items()}
    if not bench.cuda:
        return bench.row(name, bench.time(ours), eager, target=target and 2, **columns)
    bench.row(f"{name}, eager", bench.time(ours), eager)
    busy = {peer: _busy(bench, work) for peer, work in peers.items()}
    bench.row(name, bench.time_graph(ours), busy, target=target, **columns)


def _lengths(bench: Bench, longest: int, batch: int, uneven: bool) -> Tensor:
    """Uneven ones fall evenly to half the longest."""
    return torch.linspace(longest, longest / 2 if uneven else longest, batch, device=bench.device).ceil().long()


def _name(what: str, uneven: bool, **sizes: int) -> str:
    return ", ".join([what, *(f"{key} {size:,}" for key, size in sizes.items()), *["uneven"] * uneven])


def ctc(bench: Bench, steps: int, batch: int, classes: int, labels: int, target: float | None, uneven: bool) -> None:
    if not bench.wants(name := _name("CTC", uneven, T=steps, B=batch, V=classes, L=labels)):
        return
    logits = torch.randn(steps, batch, classes, device=bench.device, requires_grad=True)
    targets = torch.randint(1, classes, (batch, labels), device=bench.device)
    lengths = _lengths(bench, steps, batch, uneven), _lengths(bench, labels, batch, uneven)
    listed = [each.tolist() for each in lengths]

    def ours() -> Tensor:
        return torch.autograd.grad(nt.ops.ctc_loss(logits, targets, *lengths), logits)[0]

    def torchs(x: Tensor = logits, y: Tensor = targets) -> Tensor:
        return torch.autograd.grad(F.ctc_loss(x.log_softmax(-1), y, *listed), x)[0]

    exact = torchs(logits.detach().double().requires_grad_())
    bench.check(name, ours(), exact, 1e-5)
    peers: dict[str, Work] = {"torch": torchs}
    if bench.cuda and not uneven and labels < 256:
        on_host = targets.flatten().int().cpu()
        peers["cuDNN"] = lambda: torchs(y=on_host)
    errors = {"our error": f"{relative_error(ours(), exact):.0e}", "torch's": f"{relative_error(torchs(), exact):.0e}"}
    _compare(bench, name, ours, peers, target, floor=bench.floor(3 * logits.nbytes), more=errors)


def align(bench: Bench, steps: int, batch: int, classes: int, labels: int, target: float | None, uneven: bool) -> None:
    if not bench.wants(name := _name("alignment", uneven, T=steps, B=batch, L=labels)):
        return
    scores = torch.randn(batch, steps, classes, device=bench.device).log_softmax(-1)
    targets = torch.randint(1, classes, (batch, labels), device=bench.device)
    frames, counts = _lengths(bench, steps, batch, uneven), _lengths(bench, labels, batch, uneven)
    pairs = [(x[None, :t], y[None, :n]) for x, y, t, n in zip(scores, targets, frames, counts, strict=True)]

    def ours() -> tuple[Tensor, Tensor]:
        return nt.ops.ctc_align(scores.transpose(0, 1), targets, frames, counts)

    exact = nt.ops.ctc_align(scores.transpose(0, 1).double(), targets, frames, counts)[1]
    bench.check(name, ours()[1], exact, 1e-6)
    peers = {}
    if torchaudio := installed("torchaudio"):
        one = torchaudio.functional.forced_align
        for device in {bench.device, "cpu"} if steps < 5000 else {bench.device}:
            moved = [(x.to(device), y.to(device)) for x, y in pairs]
            one(moved[0][0][:, :20], moved[0][1][:, :5])
            peers[f"torchaudio, {device}"] = bench.once(lambda moved=moved: [one(*pair) for pair in moved])
    bench.row(f"{name}, eager", bench.time(ours), peers, target=target if bench.cuda else None)


def crf(bench: Bench, steps: int, batch: int, count: int, target: float | None, uneven: bool) -> None:
    if not bench.wants(name := _name("CRF", uneven, T=steps, B=batch, K=count)):
        return
    module = nt.nn.CRF(count).to(bench.device)
    emissions = torch.randn(steps, batch, count, device=bench.device, requires_grad=True)
    tags = torch.randint(count, (steps, batch), device=bench.device)
    mask = torch.arange(steps, device=bench.device)[:, None] < _lengths(bench, steps, batch, uneven)

    def training(model: torch.nn.Module) -> Callable[[], tuple[Tensor, ...]]:
        return lambda: torch.autograd.grad(model(emissions, tags, mask), [emissions, *model.parameters()])

    (exact,) = torch.autograd.grad(copy.deepcopy(module).double()(emissions.double(), tags, mask), emissions)
    bench.check(name, training(module)()[0], exact.double(), 1e-5)
    peer = (torchcrf := installed("torchcrf")) and torchcrf.CRF(count).to(bench.device)
    _compare(bench, name, training(module), {"pytorch-crf": training(peer)} if peer else {}, target)
    peers = {"pytorch-crf": bench.once(lambda: peer.decode(emissions, mask), 2)} if peer else {}
    ours = bench.time(lambda: module.decode(emissions, mask))
    bench.row(f"{name}, Viterbi to lists", ours, peers, target=target and (100 if bench.cuda else 2))


def _transcripts(bench: Bench, batch: int, steps: int, labels: int, classes: int, uneven: bool) -> list[Tensor]:
    targets = torch.randint(1, classes, (batch, labels), device=bench.device)
    return [x.int() for x in (targets, _lengths(bench, steps, batch, uneven), _lengths(bench, labels, batch, uneven))]


def transducer(
    bench: Bench, batch: int, steps: int, labels: int, classes: int, target: float | None, uneven: bool
) -> None:
    if not bench.wants(name := _name("transducer", uneven, B=batch, T=steps, U=labels, V=classes)):
        return
    logits = torch.randn(batch, steps, labels + 1, classes, device=bench.device, requires_grad=True)
    rest = _transcripts(bench, batch, steps, labels, classes, uneven)

    def training(loss: Callable[..., Tensor]) -> Callable[[], Tensor]:
        return lambda: torch.autograd.grad(loss(logits, *rest, blank=0, reduction="sum"), logits)[0]

    exact = nt.ops.transducer_loss_with_grad(logits[-2:].double(), *(x[-2:] for x in rest), 0)[1]
    bench.check(name, training(nt.ops.transducer_loss)()[-2:], exact, 1e-5)
    peers = {"torchaudio": training(torchaudio.functional.rnnt_loss)} if (torchaudio := installed("torchaudio")) else {}
    floor = bench.floor(3 * logits.nbytes)
    _compare(bench, name, training(nt.ops.transducer_loss), peers, target if bench.cuda else None, floor=floor)


def joiner(
    bench: Bench, batch: int, steps: int, labels: int, classes: int, width: int, target: float | None, uneven: bool
) -> None:
    """In bfloat16 under autocast on a GPU, where torchaudio's loss takes the logits in float32."""
    if not bench.wants(name := _name("joiner", uneven, B=batch, T=steps, U=labels, V=classes, H=width)):
        return
    inputs = [torch.randn(batch, size, width, device=bench.device, requires_grad=True) for size in (steps, labels + 1)]
    inputs += torch.nn.Linear(width, classes, device=bench.device).parameters()
    rest = _transcripts(bench, batch, steps, labels, classes, uneven)
    autocast = torch.autocast(bench.device, torch.bfloat16, enabled=bench.cuda, cache_enabled=False)

    def logits(f: Tensor, g: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        dtype = torch.bfloat16 if bench.cuda and f.dtype != torch.float64 else f.dtype
        hidden = torch.tanh(f.to(dtype)[:, :, None] + g.to(dtype)[:, None])
        return F.linear(hidden, weight.to(dtype), bias.to(dtype)).to(f.dtype)

    def ours() -> tuple[Tensor, ...]:
        with autocast:
            loss = nt.ops.joiner_loss(*inputs, *rest, 0, "sum")
        return torch.autograd.grad(loss, inputs)

    def theirs(join: Callable[..., Tensor]) -> Work:
        loss = torchaudio.functional.rnnt_loss
        return lambda: torch.autograd.grad(loss(join(*inputs), *rest, blank=0, reduction="sum"), inputs)

    last = logits(*(x[-1:].double() for x in inputs[:2]), *(x.double() for x in inputs[2:]))
    exact = torch.autograd.grad(nt.ops.transducer_loss(last, *(x[-1:] for x in rest), 0), inputs[:2])
    del last  # An autograd graph that was made on this stream would stop the capture.
    for got, want in zip(ours(), exact, strict=False):
        bench.check(name, got[-1], want[-1].double(), 2e-2 if bench.cuda else 1e-4)
    peers = {"torchaudio": theirs(logits)} if (torchaudio := installed("torchaudio")) else {}
    if peers and bench.compile and target:
        peers["compiled"] = theirs(torch.compile(logits, dynamic=False))
    works = {"our MB": ours, "peer's MB": peers.get("torchaudio")} if bench.cuda else {}
    memory = {key: bench.peak_megabytes(work) for key, work in works.items() if work}
    _compare(bench, name, ours, peers, target if bench.cuda else None, more=memory)


# The sizes, and then the target on a GPU. The last case of each is small, and shows the time on the host.
CASES: dict[Callable[..., None], list[tuple[Any, ...]]] = {
    ctc: [
        (500, 32, 29, 150, 5),
        (400, 64, 500, 80, 5),
        (250, 32, 5000, 40, 4),
        (3000, 8, 32, 600, 5),
        (50, 4, 29, 10, None),
    ],
    align: [(500, 32, 29, 150, 100), (30000, 1, 29, 9000, 10), (50, 1, 29, 10, None)],
    crf: [(128, 32, 23, 50), (128, 32, 128, 20), (10, 2, 5, None)],
    transducer: [(32, 250, 60, 500, 6), (2, 20, 5, 29, None)],
    joiner: [(32, 250, 60, 500, 512, 5), (16, 400, 100, 1024, 640, 5), (2, 20, 5, 29, 64, None)],
}


def run(bench: Bench) -> None:
    draw = bench.random()
    bench.table("Trellis losses, forward and backward, and best paths")
    for part, cases in CASES.items():
        for *sizes, target in cases:
            if not bench.cuda and part in (transducer, joiner):
                sizes[0] = 2
            part(bench, *sizes, target, False)
            drawn = [round(size * draw.uniform(0.7, 1.3)) for size in sizes]
            if target and sizes[0] < 5000:
                part(bench, *drawn, target, True)
