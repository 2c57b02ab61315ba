"""Whole models of torchaudio's, in eager use, before and after `swap_recurrent`.

DeepSpeech also takes our CTC loss. The RNN-T predictor has a Python loop and no `nn.LSTM`, so it takes `nn.Scan`.
"""

from __future__ import annotations

import copy
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nerv_torch as nt
from nerv_torch.check.measure import Work, relative_error

from ._steps import TOLERANCES, products_in
from .harness import Bench, installed


@dataclass
class Case:
    model: nn.Module
    inputs: Sequence[Tensor]
    loss: Callable[[Any], Tensor]  # of the model's output
    our_loss: Callable[[Any], Tensor] | None = None
    swap: Callable[[nn.Module], nn.Module] = nt.nn.swap_recurrent


def _distance(output: Tensor) -> Tensor:
    """A regression loss, against a target that is the same in every dtype."""
    return (output - torch.arange(output.shape[-1], device=output.device).cos()).square().mean()


def deepspeech(models: Any, batch: int, frames: int) -> Case:
    """A bidirectional ReLU RNN of 2,048 units."""
    targets, lengths = torch.randint(1, 29, (batch, frames // 5)), ([frames] * batch, [frames // 5] * batch)
    theirs, ours = (
        lambda output, ctc=ctc: ctc(output.transpose(0, 1), targets, *lengths) for ctc in (F.ctc_loss, nt.ops.ctc_loss)
    )
    model = models.DeepSpeech(80, n_class=29)
    # The check cannot share the masks inside the RNN, and one unit rounded across zero would fail it. So each unit is
    # set firmly on or off.
    for name, weight in model.bi_rnn.named_parameters():
        if name.startswith("weight_hh"):
            weight.data /= 4
        elif name.startswith("bias_hh"):
            weight.data += torch.arange(len(weight)) % 2 * 2 - 1
    return Case(model, [torch.randn(batch, 1, frames, 80)], theirs, ours)


def wavernn(models: Any, batch: int, frames: int) -> Case:
    """Two GRUs of 512 units, with 275 steps for each frame."""
    labels = torch.randint(256, (batch * frames * 275,))
    inputs = torch.randn(batch, 1, frames * 275), torch.randn(batch, 1, 80, frames + 4)
    model = models.WaveRNN([5, 5, 11], 256, 275, n_freq=80)
    return Case(model, inputs, lambda output: F.cross_entropy(output.flatten(0, 2), labels))


def squim(models: Any, batch: int, samples: int) -> Case:
    """A dual-path network of four bidirectional LSTMs of 256 units, and three Transformer layers."""
    return Case(models.squim_objective_base(), [torch.randn(batch, samples)], lambda all: _distance(torch.stack(all)))


def tacotron2(models: Any, batch: int, frames: int) -> Case:
    """Only its encoder has an LSTM. Its decoder is a Python loop with attention, which no swap can reach."""
    lengths = torch.linspace(frames, frames // 2, batch).long()
    inputs = torch.randint(148, (batch, frames)), lengths, torch.randn(batch, 80, frames), lengths
    return Case(models.Tacotron2(), inputs, lambda outputs: _distance(outputs[1]) + _distance(outputs[2]))


class PredictorCell(nn.Module):
    """One step of the predictor's LSTM, which has layer norm on its gates and its cell."""

    def __init__(self, lstm: Any) -> None:
        super().__init__()
        self.x2g, self.p2g, self.c_norm, self.g_norm = lstm.children()

    def forward(self, x: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        i, f, g, o = self.g_norm(self.x2g(x) + self.p2g(state[0])).chunk(4, 1)
        c = self.c_norm(f.sigmoid() * state[1] + i.sigmoid() * g.tanh())
        return o.sigmoid() * c.tanh(), c


class ScannedLSTM(nt.nn.Scan):
    def forward(self, x: Tensor, state: Any) -> Any:  # type: ignore[override]
        return super().forward(x, state or (torch.zeros_like(x[0]), torch.zeros_like(x[0])))


def rnnt_predictor(models: Any, batch: int, labels: int) -> Case:
    """That of `emformer_rnnt_base`: three layer-norm LSTMs of 512 units."""

    def swap(model: Any) -> nn.Module:
        model.lstm_layers = nn.ModuleList(ScannedLSTM(PredictorCell(lstm)) for lstm in model.lstm_layers)
        return model

    inputs = torch.randint(1024, (batch, labels)), torch.full((batch,), labels)
    return Case(models.emformer_rnnt_base(1024).predictor, inputs, lambda outputs: _distance(outputs[0]), swap=swap)


# The batch and the length: on a GPU, and on the CPU.
SIZES = {
    deepspeech: ((32, 300), (4, 50)),
    wavernn: ((32, 5), (2, 3)),
    squim: ((8, 48_000), (1, 8000)),
    rnnt_predictor: ((32, 60), (8, 30)),
    tacotron2: ((32, 60), (4, 20)),
}


def _with_the_first_ones_masks(steps: Sequence[Callable[[], Any]]) -> list[Any]:
    """The steps' results with no dropout. All take the first's ReLU masks, a few of which rounding would change."""
    masks: list[Tensor] = []

    def relu(calls: Iterator[int], x: Tensor, inplace: bool = False) -> Tensor:
        if (call := next(calls)) == len(masks):
            masks.append(x > 0)
        return x * masks[call]

    results = []
    for step in steps:
        with mock.patch.multiple(F, dropout=lambda x, *_, **__: x, relu=functools.partial(relu, itertools.count())):
            results.append(step())
    return results


def compare(bench: Bench, name: str, case: Case, precision: str) -> None:
    autocast = functools.partial(torch.autocast, bench.device, torch.bfloat16, precision == "bf16")

    def training(model: nn.Module, loss: Callable[[Any], Tensor], inputs: Sequence[Tensor]) -> Callable[[], Any]:
        parameters = list(model.parameters())

        def step() -> Sequence[Tensor]:
            with autocast():
                value = loss(model(*inputs))
            return value, *torch.autograd.grad(value, parameters, materialize_grads=True)

        return step

    def inference(model: nn.Module) -> Work:
        return torch.no_grad()(autocast()(functools.partial(model.eval(), *case.inputs)))

    swapped = case.swap(copy.deepcopy(case.model)).to(bench.device)  # `to` puts weights back in one block
    ours, peer = (
        training(swapped, case.our_loss or case.loss, case.inputs),
        training(case.model, case.loss, case.inputs),
    )
    doubles = [x.double() if x.is_floating_point() else x for x in case.inputs]
    reference = training(copy.deepcopy(case.model).double(), case.loss, doubles)
    results = _with_the_first_ones_masks([ours, peer, reference])
    bench.check(f"{name}: the loss", results[0][0], results[2][0], TOLERANCES[precision])
    for scan in (module for module in swapped.modules() if isinstance(module, nt.nn.Scan)):
        assert scan.explain().startswith("Compiled"), scan.explain()
    more, labels = {}, [label for label, _ in case.model.named_parameters()]
    for which, pattern in ("all weights", ""), ("recurrent weights", "lstm|rnn"):
        chosen = [at for at, label in enumerate(labels, 1) if re.search(pattern, label)]
        got, theirs, exact = (torch.cat([result[at].flatten() for at in chosen]) for result in results)
        # These models' other layers round as much as the swapped ones do, so the bound follows PyTorch's own error.
        allowed = max(TOLERANCES[precision], 2 * (their_error := relative_error(theirs, exact)))
        error = bench.check(f"{name}: the gradient of {which}", got, exact, allowed)
        more[f"error for {which}, ours / PyTorch's"] = f"{error:.1e} / {their_error:.1e}"
    del results, got, theirs, exact, reference

    after, before = bench.race(ours, peer)
    bench.row(f"{name}, forward and backward", after, {"before the swap": before}, more=more)
    after, before = bench.race(inference(swapped), inference(case.model))
    bench.row(f"{name}, forward", after, {"before the swap": before})


def run(bench: Bench) -> None:
    if not (torchaudio := installed("torchaudio")):
        return print("models: left out, because torchaudio is not installed")
    bench.table("Whole models of torchaudio's, eager")
    for make, sizes in SIZES.items():
        batch, length = sizes[not bench.cuda]
        for precision in ("tf32", "bf16") if bench.cuda else ("fp32",):
            if bench.wants(name := f"{make.__name__}, batch {batch}, length {length:,}, {precision}"):
                with torch.device(bench.device):
                    case = make(torchaudio.models, batch, length)
                with products_in(precision):
                    compare(bench, name, case, precision)
