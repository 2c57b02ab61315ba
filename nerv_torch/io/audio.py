"""Audio files and pipes as mono float32 samples in [-1, 1], at the rate that the caller asks for.

libsndfile decodes, and soxr converts the rate. libsndfile can neither read every format from a pipe nor take every
placeholder for a length, so a piped WAV is read here as raw samples, and any other piped format is first saved.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import soundfile
import soxr

from .source import Array, FormatError
from .streams import CommandError, PathLike, claim, running

_OVERSHOOT = 0.5  # the seconds by which a segment may pass the end of its recording, as in Kaldi
_WHOLE = 300.0  # the seconds of one read, where the caller wants all
_RATES = range(1_000, 768_001)
_PLACEHOLDER = 10**9  # a data size of 0, or of this many bytes or more, was written before the length was known
_MAX_HEADER = _MAX_BLOCK = 1 << 24  # bytes; samples of all the channels
_MAX_OGG_PAGE, _OGG_END_OF_STREAM = 27 + 255 + 255 * 255, 4
_SAMPLE_BYTES = {"PCM_U8": 1, "ULAW": 1, "ALAW": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
_CUT_SHORT = re.compile(r"^ *(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)  # libsndfile's log
_IN_ARCHIVE = re.compile(r"(.+):([0-9]{1,18})")


class Command(NamedTuple):
    """A shell command that writes audio, as a wav.scp may hold. It runs in the folder `base`, and only if `allowed`."""

    line: str
    base: str | None = None
    allowed: bool = False

    def __str__(self) -> str:
        return f"`{self.line}`"


AudioSource = PathLike | Command


class _File(soundfile.SoundFile):
    @property
    def knows_length(self) -> bool:
        return self.frames < sys.maxsize and not isinstance(self.name, _Overstated)

    def seekable(self) -> bool:
        """Or else soundfile seeks after every read, which is slow in FLAC and audible in MP3."""
        return False

    def take(self, count: int) -> Array:
        """The next `count` samples of each channel, or those that are left."""
        return self.read(min(count, self.frames), "float32")

    def skip(self, count: int) -> int:
        """Steps over the first `count` samples, and says how many there were."""
        if count >= self.frames:
            return self.frames
        lead = min(count, self.samplerate) if self.format == "MP3" else 0  # a frame uses bits of those before it
        return self.seek(count - lead) + len(self.take(lead))


class _RawSamples:
    """`size` bytes of a stream that has no header left. It has the methods of `_File`."""

    frames, knows_length = sys.maxsize, False

    def __init__(self, stream: IO[bytes], samplerate: int, channels: int, subtype: str, size: int) -> None:
        self.samplerate, self.channels, self.subtype = samplerate, channels, subtype
        self._stream, self._size, self._width = stream, size, channels * _SAMPLE_BYTES[subtype]

    def take(self, count: int) -> Array:
        data = self._stream.read(min(count * self._width, self._size))
        self._size -= len(data)
        layout = {"samplerate": self.samplerate, "channels": self.channels, "subtype": self.subtype}
        return soundfile.read(io.BytesIO(data), dtype="float32", format="RAW", endian="LITTLE", **layout)[0]

    def skip(self, count: int) -> int:
        done = 0
        while done < count and (taken := len(self.take(min(count - done, 1 << 20)))):
            done += taken
        return done


class _Overstated(io.FileIO):
    """A file that claims to be far longer than it is.

    If an MP3 states no length, libsndfile stops at one that it estimates from the file's size and the first frame's bit
    rate. Where the rate varies, that would drop audio.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._size = os.path.getsize(path)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        extra = 40 * self._size if whence == os.SEEK_END else 0  # the highest bit rate over the lowest
        return super().seek(offset + extra, whence)

    def readinto(self, buffer: Any) -> int | None:
        if self.tell() < 40 * self._size:
            return super().readinto(buffer)
        buffer[:] = bytes(len(buffer))  # where the decoder looks for a final tag
        return len(buffer)


def _states_no_length(mp3: str) -> bool:
    with open(mp3, "rb") as file:
        tag = file.read(10)
        file.seek(10 + sum(byte << 7 * (3 - at) for at, byte in enumerate(tag[6:])) if tag[:3] == b"ID3" else 0)
        return not re.search(b"Xing|Info", file.read(64))


def _ogg_fault(ogg: str, subtype: str) -> str | None:
    """An Ogg file states no length. But each page states its own size, and the last has the end-of-stream flag.

    A page's 27-byte header has its flags at byte 5, and ends with the count of the segment sizes that follow it.
    Android's recorders never set the flag in their Opus files, so only a Vorbis file must have it.
    """
    with open(ogg, "rb") as file:
        file.seek(max(os.path.getsize(ogg) - _MAX_OGG_PAGE, 0))
        tail = file.read()
    page = tail[max(tail.rfind(b"OggS\0"), 0) :]
    if not page.startswith(b"OggS"):
        return None
    if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        return "its last Ogg page is not whole"
    if subtype == "VORBIS" and not page[5] & _OGG_END_OF_STREAM:
        return "its last Ogg page lacks the end-of-stream flag"
    return None


def _open_seekable(path: str, stack: contextlib.ExitStack) -> _File:
    file = stack.enter_context(_File(os.fsencode(path)))
    if file.format == "MP3" and _states_no_length(path):
        return stack.enter_context(_File(stack.enter_context(_Overstated(path))))
    return file


def _wav_header(stream: IO[bytes]) -> tuple[bytes, int | None]:
    """The bytes before a WAV's samples, and the size that they state. For other formats, some bytes and None."""
    header = bytearray(stream.read(12))
    while header[:4] == b"RIFF" and header[8:12] == b"WAVE" and len(chunk := stream.read(8)) == 8:
        header += chunk
        size = int.from_bytes(chunk[4:], "little")
        if chunk[:4] == b"data":
            return bytes(header), size if 0 < size < _PLACEHOLDER else sys.maxsize
        if len(header) + size > _MAX_HEADER:
            break
        header += stream.read(size + size % 2)
    return bytes(header), None


def _open_stream(stream: IO[bytes], raw_rate: int | None, stack: contextlib.ExitStack) -> _File | _RawSamples:
    if raw_rate is not None:
        return _RawSamples(stream, raw_rate, 1, "PCM_16", sys.maxsize)
    header, size = _wav_header(stream)
    if size is not None:
        with _File(io.BytesIO(header)) as described:
            if described.subtype in _SAMPLE_BYTES:
                return _RawSamples(stream, described.samplerate, described.channels, described.subtype, size)
    saved = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    saved.write(header)
    shutil.copyfileobj(stream, saved)
    saved.flush()
    return _open_seekable(saved.name, stack)


def _open_file(path: str, raw_rate: int | None, stack: contextlib.ExitStack) -> _File | _RawSamples:
    claim(path, writing=False)
    offset = 0
    if os.path.isfile(path):
        if raw_rate is None and not path.lower().endswith(".raw"):  # for which soundfile would want the layout
            file = _open_seekable(path, stack)
            if file.format != "FLAC" and (sizes := _CUT_SHORT.search(file.extra_info)):
                stated, found = map(int, sizes.groups())
                if 1.01 * found < stated < _PLACEHOLDER:  # a converter that writes to a pipe estimates the size
                    raise FormatError(f"{path} is cut short: it has {found} of its {stated} bytes of audio")
            if file.format == "OGG" and (fault := _ogg_fault(path, file.subtype)):
                raise FormatError(f"{path} is cut short: {fault}")
            if file.frames:  # or else its length may be a placeholder
                return file
    elif (inside := _IN_ARCHIVE.fullmatch(path)) and os.path.isfile(inside[1]):
        path, offset = inside[1], int(inside[2])
    stream = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    if offset:
        stream.seek(offset)
    return _open_stream(stream, raw_rate, stack)


def _name(source: AudioSource) -> str:
    return "standard input" if source == "-" else str(source)


@contextlib.contextmanager
def _opened(source: AudioSource, raw_rate: int | None = None) -> Iterator[_File | _RawSamples]:
    with contextlib.ExitStack() as stack:
        try:
            if isinstance(source, Command):
                if not source.allowed:
                    raise CommandError(f"the command {source} was not run; if you trust it, use --allow-scp-commands")
                sound = _open_stream(stack.enter_context(running(source.line, source.base, True)), raw_rate, stack)
            elif source == "-":
                sound = _open_stream(sys.stdin.buffer, raw_rate, stack)
            else:
                sound = _open_file(os.fspath(source), raw_rate, stack)
            if sound.samplerate not in _RATES:
                raise FormatError(f"{_name(source)}: {sound.samplerate} Hz is not a sample rate of audio")
            yield sound
        except soundfile.LibsndfileError as error:
            reason = error.error_string.removeprefix("Error : ").rstrip(".")
            if error.code in (1, 7):  # the second is what the MP3 decoder gives, and speaks of a missing file
                reason = "it is not WAV, FLAC, MP3, Ogg or another format that libsndfile reads"
            raise FormatError(f"{_name(source)} cannot be read as audio: {reason}") from None


def check_segment(source: AudioSource, start: float, end: float | None, duration: float = math.inf) -> None:
    """Raises `FormatError` unless a recording of `duration` seconds has this segment."""
    if not 0 <= start <= (start if end is None else end) < math.inf:
        raise FormatError(f"{_name(source)} has no segment from {start} s to {end} s")
    if start > duration or (end or 0) > duration + _OVERSHOOT:
        segment = f"from {start:g} s" + ("" if end is None else f" to {end:g} s")
        raise FormatError(f"{_name(source)} ends at {duration:.2f} s, so it has no segment {segment}")


def audio_rate(source: AudioSource) -> int:
    """The sample rate that a file was recorded at."""
    with _opened(source) as sound:
        return sound.samplerate


def audio_blocks(
    source: AudioSource,
    sample_rate: int,
    start: float = 0.0,
    end: float | None = None,
    *,
    seconds: float = 30.0,
    raw_rate: int | None = None,
) -> Iterator[Array]:
    """The samples of `read_audio`, in blocks of about `seconds`. A piped WAV's blocks come as they arrive.

    With `raw_rate`, the source has no header, and holds little-endian 16-bit mono samples at that rate.
    """
    name = _name(source)
    if sample_rate not in _RATES or not seconds > 0:
        raise ValueError(f"cannot read audio at {sample_rate} Hz in blocks of {seconds} s")
    check_segment(source, start, end)
    with _opened(source, raw_rate) as sound:
        rate, first = sound.samplerate, round(start * sound.samplerate)
        last = sound.frames if end is None else min(round(end * rate), sound.frames)
        at = sound.skip(first) if first else 0
        resampler = None if rate == sample_rate else soxr.ResampleStream(rate, sample_rate, 1, "float32")
        done = False
        while not done:
            count = min(math.ceil(seconds * rate), _MAX_BLOCK // sound.channels, max(last - at, 0))
            block = sound.take(count)
            at += len(block)
            done = len(block) < count or at >= last
            if len(block) < count and sound.knows_length and 1.01 * at < sound.frames:
                raise FormatError(f"{name} is cut short: it has {at / rate:.2f} of its {sound.frames / rate:.2f} s")
            if sound.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(block).all():
                raise FormatError(f"{name} has samples that are not finite")
            if block.ndim == 2:
                block = block @ np.full(sound.channels, 1 / sound.channels, np.float32)
            if resampler:
                block = resampler.resample_chunk(block, last=done)
            if len(block):
                yield block
        check_segment(source, start, end, (at + 0.5) / rate)  # `first` may have been rounded down


def read_audio(source: AudioSource, sample_rate: int, start: float = 0.0, end: float | None = None) -> Array:
    """A recording, or its segment from `start` to `end` in seconds, with the channels averaged.

    Args:
        source: a file that libsndfile reads, `ARCHIVE:OFFSET` for a WAV in a Kaldi archive, "-" or a `Command`.
        sample_rate: of the result, in Hz.

    Returns:
        float32 `[samples]`, with full scale at 1. A file that is not valid audio raises `FormatError`.
    """
    blocks = list(audio_blocks(source, sample_rate, start, end, seconds=_WHOLE))
    return blocks[0] if len(blocks) == 1 else np.concatenate([np.empty(0, np.float32), *blocks])
