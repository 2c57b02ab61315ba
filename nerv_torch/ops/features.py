"""Kaldi's log mel filter banks and MFCCs, from samples."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._library import kernel
from ._op import Needs, Op
from .trellis._arguments import Lengths, device_lengths

EPSILON = 2.0**-23  # Kaldi's floor on an energy
MIN_RATE, MAX_RATE, MAX_BINS = 1_000, 163_840, 4096

_FULL_SCALE = 32768
_PREEMPHASIS = 0.97

_SETTINGS = "float sample_rate, int window, int hop, float low_freq, float high_freq, float floor"
_write = kernel("fbank", f"Tensor audio, Tensor? lengths, {_SETTINGS}, Tensor(a!) out, Tensor(b!)? counts")
kernel(
    "normalize_sequences",
    "Tensor x, Tensor begin, Tensor end, Tensor ends, bool variance, Tensor(a!)? sums, Tensor(b!) out",
)
kernel(
    "spec_augment",
    "Tensor x, Tensor begin, Tensor end, Tensor state, int salt, int bands, int band_width, int spans, "
    "int span_width, float span_share, Tensor(a!) out",
)
kernel("resample_rows", "Tensor samples, Tensor index, Tensor filters, Tensor(a!) out")


class FbankSettings(NamedTuple):
    """The kernel's arguments. `window` and `hop` count samples, and an energy below `floor` counts as that."""

    sample_rate: float
    window: int
    hop: int
    low_freq: float
    high_freq: float
    floor: float


def fbank_settings(
    name: str, sample_rate: float, num_bins: int, low_freq: float = 20.0, high_freq: float = 0.0, floor: float = EPSILON
) -> FbankSettings:
    """Checks the options of the op or layer `name`, and finds Kaldi's frames: 25 ms in every 10."""
    if not MIN_RATE <= sample_rate <= MAX_RATE:
        raise ValueError(f"{name}: the sample rate must be from {MIN_RATE:,} to {MAX_RATE:,} Hz, not {sample_rate}")
    if not isinstance(num_bins, int) or not 1 <= num_bins <= MAX_BINS:
        raise ValueError(f"{name}: the number of bins must be a whole number from 1 to {MAX_BINS:,}, not {num_bins!r}")
    high_freq = high_freq if high_freq > 0 else sample_rate / 2 + high_freq
    if not 0 <= low_freq < high_freq <= sample_rate / 2:
        raise ValueError(f"{name}: the filters cannot span {low_freq} to {high_freq} Hz at a rate of {sample_rate}")
    window, hop = int(sample_rate * 0.001 * 25), int(sample_rate * 0.001 * 10)
    return FbankSettings(float(sample_rate), window, hop, float(low_freq), float(high_freq), floor)


def fbank_matrices(settings: FbankSettings, num_bins: int, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """The two linear steps, in float64.

    Returns:
        `[window, N]`, for pre-emphasis, the window and the FFT: N / 2 real parts, then as many imaginary ones; and
        the mel filters `[N / 2, num_bins]`.
    """
    size, points = settings.window, 1 << (settings.window - 1).bit_length()
    n, k, peaks = (torch.arange(count, dtype=torch.float64, device=device) for count in (size, points // 2, num_bins))
    povey = (0.5 - 0.5 * torch.cos(2 * math.pi / (size - 1) * n)) ** 0.85
    angles = 2 * math.pi / points * n[:, None] * k
    windowed = _FULL_SCALE * povey[:, None] * torch.cat([angles.cos(), angles.sin()], 1)
    low, high = (math.log1p(hertz / 700) for hertz in (settings.low_freq, settings.high_freq))
    position = (torch.log1p(k * settings.sample_rate / points / 700) - low) / (high - low) * (num_bins + 1)
    filters = (1 - (position[:, None] - 1 - peaks).abs()).clamp(min=0)
    return windowed - _PREEMPHASIS * windowed.roll(-1, 0), filters  # the window's first row is 0


def plain_fbank(frames: Tensor, transform: Tensor, filters: Tensor, floor: float) -> Tensor:
    """The kernel in torch's own ops, for gradients and export: from `[..., window]` and the `fbank_matrices`."""
    real, imaginary = ((frames - frames.mean(-1, keepdim=True)) @ transform).square().chunk(2, -1)
    return ((real + imaginary) @ filters).clamp(min=floor).log()


def _allocate(audio: Tensor, lengths: Tensor | None, num_bins: int, *settings: Any) -> tuple[Tensor, Tensor]:
    _, window, hop, *_ = settings
    rows, samples = audio.shape
    frames = torch.sym_max(0, (samples - window) // hop + 1)
    return audio.new_empty(rows, frames, num_bins), audio.new_empty(rows, dtype=torch.int64)


def _fill(audio: Tensor, lengths: Tensor | None, num_bins: int, *rest: Any) -> None:
    *settings, out, counts = rest
    _write(audio.float() if audio.dtype.itemsize == 2 else audio, lengths, *settings, out.flatten(0, 1), counts)


_fbank = Op(
    "fbank",
    f"Tensor audio, Tensor? lengths, int num_bins, {_SETTINGS}",
    _allocate,
    outputs=("out", "counts"),
    write=_fill,
)


def _valid(counts: Tensor, frames: int) -> Tensor:
    return (torch.arange(frames, device=counts.device) < counts[:, None])[..., None]


def _frames(audio: Tensor, counts: Tensor, settings: FbankSettings) -> Tensor:
    """`[B, T, window]`, in float32 or wider, with zeros in the padding."""
    audio = audio.to(torch.promote_types(audio.dtype, torch.float32))
    if audio.shape[1] < settings.window:
        return audio.sum(1)[:, None, None].expand(-1, 1, settings.window)[:, :0]
    frames = audio.unfold(1, settings.window, settings.hop)
    return torch.where(_valid(counts, frames.shape[1]), frames, 0)


@_fbank.gradient(lambda audio, lengths, *rest: (audio, rest[-1], *rest[:-2]))
def _(needs: Needs, err: Tensor, audio: Tensor, counts: Tensor, num_bins: int, *arguments: Any) -> tuple[Tensor]:
    settings = FbankSettings(*arguments)

    def forward(audio: Tensor) -> Tensor:
        frames = _frames(audio, counts, settings)
        transform, filters = (matrix.to(frames) for matrix in fbank_matrices(settings, num_bins, audio.device))
        features = plain_fbank(frames, transform, filters, settings.floor)
        return torch.where(_valid(counts, features.shape[1]), features, 0).to(audio.dtype)

    with torch.autocast(audio.device.type, enabled=False):
        return torch.func.vjp(forward, audio)[1](err)


def _run(
    name: str, audio: Tensor, lengths: Lengths | None, bins: int, settings: FbankSettings
) -> tuple[Tensor, Tensor]:
    if not isinstance(audio, Tensor) or audio.dim() != 2 or not audio.is_floating_point():
        given = f"{audio.dtype} {list(audio.shape)}" if isinstance(audio, Tensor) else f"a {type(audio).__name__}"
        raise RuntimeError(f"{name}: expected a tensor [batch, samples] of floats from -1 to 1, got {given}")
    return _fbank(audio, None if lengths is None else device_lengths(name, lengths, audio), bins, *settings)


def fbank(
    audio: Tensor,
    lengths: Lengths | None = None,
    *,
    sample_rate: float = 16000,
    num_bins: int = 80,
    low_freq: float = 20.0,
    high_freq: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Log mel filter banks: those of Kaldi's `compute-fbank-feats` for the 16-bit values, with no dither.

    Args:
        audio: `[B, samples]`, from -1 to 1, at `sample_rate` samples a second.
        lengths: each row's samples, by default all. What lies beyond them is not read.
        low_freq, high_freq: the span of the filters in Hz. A `high_freq` of 0 or less counts from half the rate.

    Returns:
        The features `[B, T, num_bins]`, with zeros after each row's frames, and the int64 counts `[B]` of those
        frames. A frame is 25 ms long, and one starts every 10 ms for as long as it fits.
    """
    return _run("fbank", audio, lengths, num_bins, fbank_settings("fbank", sample_rate, num_bins, low_freq, high_freq))


def mfcc(
    audio: Tensor,
    lengths: Lengths | None = None,
    *,
    sample_rate: float = 16000,
    num_ceps: int = 13,
    num_bins: int = 23,
    low_freq: float = 20.0,
    high_freq: float = 0.0,
    lifter: float = 22.0,
    use_energy: bool = True,
) -> tuple[Tensor, Tensor]:
    """MFCCs `[B, T, num_ceps]` and their counts `[B]`: those of Kaldi's `compute-mfcc-feats`, with its defaults.

    Args:
        audio, lengths, sample_rate, num_bins, low_freq, high_freq: as in `fbank`.
        lifter: Kaldi's `--cepstral-lifter`.
        use_energy: the first coefficient is the log of the frame's energy.
    """
    settings = fbank_settings("mfcc", sample_rate, num_bins, low_freq, high_freq)
    if not isinstance(num_ceps, int) or not 1 <= num_ceps <= num_bins:
        raise ValueError(f"mfcc: num_ceps must be a whole number from 1 to num_bins, {num_bins}, not {num_ceps!r}")
    is_narrow = isinstance(audio, Tensor) and audio.dtype in (torch.float16, torch.bfloat16)
    features, counts = _run("mfcc", audio.float() if is_narrow else audio, lengths, num_bins, settings)
    # Float64 keeps the product clear of autocast and of torch's TF32 flag.
    bins, ceps = (torch.arange(count, dtype=torch.float64, device=audio.device) for count in (num_bins, num_ceps))
    dct = torch.cos(math.pi / num_bins * (bins[:, None] + 0.5) * ceps) * ((1 + ceps.sign()) / num_bins).sqrt()
    cepstra = features.double() @ (dct * (1 + lifter / 2 * torch.sin(math.pi / lifter * ceps)) if lifter else dct)
    if use_energy:
        frames = _frames(audio, counts, settings)
        energy = (frames - frames.mean(-1, keepdim=True)).square().sum(-1, keepdim=True) * _FULL_SCALE**2
        first = torch.where(_valid(counts, frames.shape[1]), energy.clamp(min=EPSILON).log(), cepstra[..., :1])
        cepstra = torch.cat([first, cepstra[..., 1:]], -1)
    return cepstra.to(audio.dtype), counts
