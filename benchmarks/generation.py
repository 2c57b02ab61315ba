"""Beam search over a step function, beside the same search batched in eager PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nerv_torch.decode import beam_search

from .harness import Bench

BOS, EOS, MAX_LENGTH = 0, 1, 64


class Decoder(nn.Module):
    """An LSTM cell with attention. Its weights are random, so each source is told after how many steps to end."""

    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.table, self.cell = nn.Embedding(tokens, width), nn.LSTMCell(width, width)
        self.output = nn.Linear(2 * width, tokens)
        self.register_buffer("push_to_end", 100.0 * (torch.arange(tokens) == EOS))

    def forward(self, ids: Tensor, state: Sequence[Tensor], memory: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        h, c = self.cell(self.table(ids), tuple(state[:2]))
        context = ((h[:, None] @ memory.mT).softmax(2) @ memory)[:, 0]
        logits = torch.addcmul(self.output(torch.cat([h, context], 1)), state[2].sign(), self.push_to_end, value=-10)
        return logits.log_softmax(1), (h, c, state[2] - 1)


@torch.no_grad()
def eager_search(step: Callable[..., Any], state: Sequence[Tensor], memory: Tensor, beam: int) -> list[Any]:
    """All sources at once, with one `topk` and one wait for each step. The memory is repeated once, and never moves."""
    sources, device = len(memory), memory.device
    state, memory = [part.repeat_interleave(beam, 0) for part in state], memory.repeat_interleave(beam, 0)
    ids, first_rows = torch.full((sources * beam,), BOS, device=device), beam * torch.arange(sources, device=device)
    scores, best = memory.new_full((sources, beam), -math.inf), memory.new_full((sources,), -math.inf)
    scores[:, 0] = 0
    paths = ids.new_full((sources * beam, MAX_LENGTH), EOS)
    best_paths = paths[:sources].clone()
    for t in range(MAX_LENGTH):
        log_probs, state = step(ids, state, memory)
        totals = log_probs.view(sources, beam, -1) + scores[..., None]
        ended, which = totals[..., EOS].max(1)
        best_paths = torch.where((ended > best)[:, None], paths.index_select(0, first_rows + which), best_paths)
        best = torch.maximum(best, ended)
        totals[..., EOS] = -math.inf
        scores, chosen = totals.flatten(1).topk(beam)
        if (best >= scores[:, 0]).all():
            break
        parents, ids = (chosen // totals.shape[2] + first_rows[:, None]).flatten(), chosen.flatten() % totals.shape[2]
        state, paths = [part.index_select(0, parents) for part in state], paths.index_select(0, parents)
        paths[:, t] = ids
    rows = best_paths[:, : t + 1].tolist()
    return [[(row[: row.index(EOS) + 1], score)] for row, score in zip(rows, best.tolist(), strict=True)]


def compare(bench: Bench, tokens: int, width: int, length: int, sources: int, beam: int) -> None:
    if not bench.wants(name := f"{tokens:,} tokens, width {width}, {length} steps, {sources} x beam {beam}"):
        return
    model, memory = Decoder(tokens, width).to(bench.device), torch.randn(sources, length, width, device=bench.device)
    ends = torch.linspace(length, length / 2, sources, device=bench.device).floor()[:, None] - 1.5
    state = *torch.randn(2, sources, width, device=bench.device), ends

    def ours(cuda_graph: bool = True) -> list[Any]:
        options = {"bos": BOS, "eos": EOS, "beam": beam, "max_length": MAX_LENGTH, "cuda_graph": cuda_graph}
        return beam_search(model, state, static=(memory,), **options)

    found = [ours(), ours()][1]
    exact = eager_search(model.double(), [part.double() for part in state], memory.double(), beam)
    model.float()
    bench.check(name, *(torch.tensor([score for ((_, score),) in side]).double() for side in (found, exact)), 5e-3)
    ours()
    rivals = ours, lambda: eager_search(model, state, memory, beam), lambda: ours(cuda_graph=False)
    times = bench.race(*rivals[: 2 + bench.cuda])
    more = {"ours, no graph": times[2]} if bench.cuda else {}
    bench.row(name, times[0], {"eager": times[1]}, target=3 if bench.cuda else None, more=more)


def run(bench: Bench) -> None:
    bench.table("Beam search with an attention decoder, to Python lists")
    rng = bench.random()
    cases = [(71, 256, 16, 1, 5), (71, 256, 16, 32, 5), (71, 256, 16, 256, 5), (10000, 512, 40, 1, 10)]
    cases += [
        (10000, 512, 40, 16, 5),
        (rng.randint(30, 3000), 64 * rng.randint(2, 8), rng.randint(10, 50), rng.randint(2, 40), rng.randint(2, 10)),
    ]
    for case in cases if bench.cuda else cases[:2] + cases[3:4]:
        compare(bench, *case)
