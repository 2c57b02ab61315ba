"""A recogniser's training in plain PyTorch, from audio files: the peer of benchmarks/audio.py.

Worker processes decode, batches are bucketed by length, and all the rest runs on the device. The LSTM reads the little
padding that buckets leave, since cuDNN is slower on a PackedSequence.
"""

from __future__ import annotations

import os
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .features import torch_fbank
from .recipes import Peer

HOP, BUCKET = 160, 16  # a batch's frames are a multiple of BUCKET, so that cuDNN meets few shapes


class Recordings(Dataset[tuple[Tensor, ...]]):
    """An item is a whole batch, by the numbers of its utterances."""

    def __init__(self, paths: Sequence[str], transcripts: Sequence[np.ndarray], frames: np.ndarray) -> None:
        self.paths, self.transcripts, self.frames = paths, transcripts, frames

    def __getitem__(self, numbers: Any) -> tuple[Tensor, ...]:
        audio = np.zeros((len(numbers), -(-self.frames[numbers].max() // BUCKET) * BUCKET * HOP), np.int16)
        for row, number in zip(audio, numbers, strict=True):
            soundfile.read(self.paths[number], out=row)
        tokens = [self.transcripts[number] for number in numbers]
        arrays = audio, self.frames[numbers], np.concatenate(tokens), np.array([len(ids) for ids in tokens])
        return tuple(map(torch.from_numpy, arrays))

    def buckets(self, batch_frames: int) -> list[list[int]]:
        """Batches of similar lengths with up to that many frames, padding included, in a random order."""
        padded = -(-self.frames // BUCKET) * BUCKET
        batches: list[list[int]] = [[]]
        for number in np.argsort(padded + np.random.default_rng(0).random(len(padded))).tolist():
            if batches[-1] and (len(batches[-1]) + 1) * padded[number] > batch_frames:
                batches.append([])
            batches[-1].append(number)
        return random.Random(0).sample(batches, len(batches))

    def loader(self, batches: list[list[int]], cuda: bool) -> DataLoader[tuple[Tensor, ...]]:
        workers = min(16, max(1, len(os.sched_getaffinity(0)) - 2))
        return DataLoader(self, None, sampler=batches, num_workers=workers, pin_memory=cuda, persistent_workers=True)


class Recogniser(nn.Module):
    """`layers` are ours: fbank, cmvn, spec_augment, a strided tdnn, any that `Peer` knows, and ctc."""

    def __init__(self, layers: list[Any], device: str) -> None:
        super().__init__()
        (bins,), (width,), window = layers[0].dim_out, layers[3].dim_out, next(iter(layers[3].layers.values()))
        self.fbank, self.stride = torch_fbank(100 * HOP, bins, device), window.stride
        conv = nn.Conv2d(bins, width, (1, window.length), (1, window.stride), (0, -window.start))
        self.conv, self.rest = conv.to(memory_format=torch.channels_last), Peer(layers[4:-1])  # type: ignore[call-overload]
        self.filters = {taken: self._polyphase(taken).to(device) for taken in (9, 11)}
        self.to(device)

    @staticmethod
    def _polyphase(taken: int) -> Tensor:
        """Makes ten samples of every `taken`, as torchaudio's `Resample` does."""
        distances = torch.arange(-7, taken + 7) - torch.arange(10)[:, None] * taken / 10
        cutoff = min(1, 10 / taken)
        return (cutoff * torch.sinc(cutoff * distances) * torch.cos(distances.clamp(-7, 7) * np.pi / 14) ** 2)[:, None]

    @staticmethod
    def _outside_masks(sizes: Tensor, widest: Tensor | int, places: Tensor) -> Tensor:
        widths = torch.rand(len(sizes), 2, 1, device=sizes.device) * widest
        starts = torch.rand_like(widths) * (sizes - widths)
        return ((places < starts) | (places >= starts + widths)).all(1)

    def features(self, audio: Tensor, frames: Tensor, taken: int) -> tuple[Tensor, Tensor]:
        """At the speed `taken / 10`: normalised and masked features `[B, T, bins]`, and which of them are valid."""
        audio = audio / 32768
        if taken != 10:
            audio = F.conv1d(audio[:, None], self.filters[taken], None, taken, 7).transpose(1, 2).flatten(1)
        x, sizes = self.fbank(F.pad(audio, (0, 2 * HOP))), frames[:, None, None]
        times, bins = (torch.arange(size, device=x.device) for size in x.shape[1:])
        valid = times[:, None] < sizes
        x = (x - (x * valid).sum(1, keepdim=True) / sizes) * valid
        x = x * (x.square().sum(1, keepdim=True) / sizes + 1e-3).rsqrt()
        spans = self._outside_masks(sizes, (sizes * 0.1).clamp(max=40), times)
        bands = self._outside_masks(torch.full_like(sizes, len(bins)), len(bins) // 5, bins)
        return x * (spans[:, :, None] & bands[:, None]), valid

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        hidden = self.conv(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[:, 0]
        return self.rest(hidden, valid[:, :: self.stride])


def train(
    model: Recogniser, optimiser: torch.optim.Optimizer, batches: Iterator[Sequence[Tensor]], dtype: torch.dtype | None
) -> float:
    """One pass, under autocast if `dtype` is given. Each batch has one of three speeds. Returns the summed loss."""
    device = next(model.parameters()).device
    total = torch.zeros((), device=device)
    for number, (audio, frames, tokens, counts) in enumerate(batches):
        taken = 9 + number % 3
        steps = (frames * 10 // taken - 1) // model.stride + 1
        audio, frames, tokens = (x.to(device, non_blocking=True) for x in (audio, frames, tokens))
        x, valid = model.features(audio, frames * 10 // taken, taken)
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            logits = model(x, valid)
        log_probs = logits.float().log_softmax(-1).transpose(0, 1)
        loss = F.ctc_loss(log_probs, tokens, steps.clamp(max=len(log_probs)), counts, 0, "sum", True) / int(steps.sum())
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        total += loss.detach()
    return total.item()
