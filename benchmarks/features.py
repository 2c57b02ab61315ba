"""Filter banks, against the same steps in batched torch ops, and torchaudio and kaldi-native-fbank if installed."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import nerv_torch as nt
from nerv_torch.ops.features import EPSILON, fbank_matrices, fbank_settings

from .harness import Bench, installed


def torch_fbank(rate: int, bins: int, device: str, dtype: torch.dtype = torch.float32) -> Callable[[Tensor], Tensor]:
    """Kaldi's filter banks of `[B, samples]`, as one would write them in PyTorch."""
    settings = fbank_settings("the peer", rate, bins)
    filters = torch.nn.functional.pad(fbank_matrices(settings, bins)[1], (0, 0, 0, 1)).to(device, dtype)
    window = 32768 * torch.hann_window(settings.window, periodic=False, device=device, dtype=dtype) ** 0.85

    def features(audio: Tensor) -> Tensor:
        frames = audio.unfold(1, settings.window, settings.hop)
        frames = frames - frames.mean(-1, keepdim=True)
        frames = frames - 0.97 * torch.cat([frames[..., :1], frames[..., :-1]], -1)
        power = torch.view_as_real(torch.fft.rfft(frames * window, 2 * len(filters) - 2)).square().sum(-1)
        return (power @ filters).clamp_min(EPSILON).log()

    return features


def _native_fbank(samples: list[list[float]], rate: int, bins: int) -> None:
    library = installed("kaldi_native_fbank")
    options = library.FbankOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither, options.mel_opts.num_bins = rate, 0, bins
    for one in samples:
        library.OnlineFbank(options).accept_waveform(rate, one)


def compare(bench: Bench, batch: int, seconds: int, rate: int, bins: int, target: float | None) -> None:
    if not bench.wants(name := f"{bins} filter banks of {batch} x {seconds} s at {rate / 1000:g} kHz"):
        return
    copies = [torch.randn(batch, seconds * rate, device=bench.device) / 10 for _ in range(3 if bench.cuda else 1)]
    ours, peer = functools.partial(nt.ops.fbank, sample_rate=rate, num_bins=bins), torch_fbank(rate, bins, bench.device)
    features, audio = ours(copies[0])[0], copies[0]
    bench.check(name, features[-1:], torch_fbank(rate, bins, bench.device, torch.float64)(audio[-1:].double()), 1e-6)

    def calls(function: Callable[[Tensor], object]) -> list[Callable[[], object]]:
        return [functools.partial(function, copy) for copy in copies]

    eager = {"torch": bench.time(*calls(peer))}
    if torchaudio := installed("torchaudio"):
        one = functools.partial(torchaudio.compliance.kaldi.fbank, num_mel_bins=bins, sample_frequency=rate)
        one(audio[:1])
        eager["torchaudio"] = bench.once(lambda: [one(row[None]) for row in audio])
    if not bench.cuda and installed("kaldi_native_fbank"):
        eager["kaldi-native-fbank"] = bench.once(functools.partial(_native_fbank, audio.tolist(), rate, bins), 2)
    floor = bench.floor(audio.nbytes + features.nbytes)
    bench.row(f"{name}, eager", bench.time(*calls(ours)), eager, floor)
    if bench.cuda:
        peers = {"graph": bench.time_graph(*calls(peer))}
        if bench.compile:
            torch.compiler.reset()
            peers["compiled graph"] = bench.time_graph(*calls(torch.compile(peer, dynamic=False)))
        bench.row(name, bench.time_graph(*calls(ours)), peers, floor, target)


def run(bench: Bench) -> None:
    bench.table("Filter banks")
    draw, scale = bench.random(), 1 if bench.cuda else 8
    drawn = draw.randint(16, 128), draw.randint(2, 30), draw.choice([8000, 16000, 22050, 44100]), draw.randint(23, 128)
    cases = [(64, 15, 16000, 80, 4), (8, 3, 16000, 80, None), (64, 15, 8000, 40, None), (64, 15, 48000, 128, None)]
    for batch, *rest in [*cases, (*drawn, None)]:
        compare(bench, batch // scale, *rest)  # type: ignore[arg-type]
