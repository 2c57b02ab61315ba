import io
import os
import struct
import sys
import threading
import wave

import numpy as np
import pytest
import soundfile

from nerv_torch.io import CommandError, FormatError
from nerv_torch.io.audio import Command, audio_blocks, audio_rate, read_audio


def tone(rate, seconds=1.0):
    time = np.arange(round(rate * seconds)) / rate
    return 0.3 * np.sin(2 * np.pi * 440 * time) + 0.2 * np.sin(2 * np.pi * 1234 * time)


def encoded(samples, rate=16000, format="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


def with_sizes(wav, riff, data):
    return wav[:4] + struct.pack("<I", riff) + wav[8:40] + struct.pack("<I", data) + wav[44:]


@pytest.fixture(params=["file", "stdin"])
def source(request, tmp_path, monkeypatch):
    """Gives bytes a name that `read_audio` takes."""

    def make(data):
        if request.param == "stdin":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
            return "-"
        (tmp_path / "a b.audio").write_bytes(data)
        return tmp_path / "a b.audio"

    return make


@pytest.mark.parametrize(
    ("format", "subtype", "rate", "error"),
    [
        ("WAV", "PCM_U8", 8000, 2e-2),
        ("WAV", "ULAW", 8000, 3e-2),
        ("WAV", "PCM_16", 16000, 4e-5),
        ("WAV", "IMA_ADPCM", 16000, 3e-2),
        ("WAVEX", "PCM_24", 44100, 1e-4),
        ("WAV", "PCM_32", 48000, 1e-4),
        ("WAV", "FLOAT", 22050, 1e-4),
        ("WAV", "DOUBLE", 11025, 1e-4),
        ("FLAC", "PCM_24", 96000, 1e-4),
        ("NIST", "PCM_16", 16000, 4e-5),
        ("AIFF", "PCM_16", 32000, 1e-4),
        ("MP3", None, 44100, 3e-2),
        ("OGG", "VORBIS", 44100, 3e-2),
        ("OGG", "OPUS", 48000, 5e-2),
    ],
)
def test_every_format_gives_the_mean_of_its_channels_at_the_rate_asked_for(source, format, subtype, rate, error):
    samples = read_audio(source(encoded(tone(rate)[:, None] * [1.5, 0.5], rate, format, subtype)), 16000)
    assert samples.dtype == np.float32
    assert len(samples) == 16000 or subtype == "IMA_ADPCM"  # which fills its last block
    assert abs(samples[800:15200] - tone(16000)[800:15200]).max() < error


def test_sixteen_bit_values_are_exact(tmp_path):
    values = np.array([-32768, -1, 0, 1, 32767], "<i2")
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(values.tobytes())
    assert audio_rate(tmp_path / "a.wav") == 8000
    assert np.array_equal(read_audio(tmp_path / "a.wav", 8000) * 32768, values)
    (tmp_path / "a.raw").write_bytes(values.tobytes())
    assert np.array_equal(next(audio_blocks(tmp_path / "a.raw", 8000, raw_rate=8000)) * 32768, values)
    with pytest.raises(FormatError, match=r"a\.raw cannot be read"):
        read_audio(tmp_path / "a.raw", 8000)


@pytest.mark.parametrize("sizes", [(0, 0), (36, 0), (2**32 - 1, 2**32 - 1), (2**32 - 1, 0), (0x7FFFF024, 0x7FFFF000)])
def test_a_length_may_be_a_placeholder(source, sizes):
    samples = read_audio(source(with_sizes(encoded(tone(16000)), *sizes)), 16000)
    np.testing.assert_allclose(samples, tone(16000), atol=4e-5)


def test_extra_chunks_are_not_audio(source):
    wav, odd = encoded(tone(16000)), b"LIST\x05\0\0\0INFOx\0"
    data = wav[:4] + struct.pack("<I", len(wav) + 2 * len(odd) - 8) + wav[8:36] + odd + wav[36:] + odd
    np.testing.assert_allclose(read_audio(source(data), 16000), tone(16000), atol=4e-5)


@pytest.mark.parametrize(("format", "rate"), [("WAV", 16000), ("FLAC", 44100), ("MP3", 16000), ("OGG", 8000)])
def test_blocks_and_segments_are_parts_of_the_whole(source, format, rate):
    data = encoded(tone(rate, 3), rate, format)
    whole = read_audio(source(data), 16000)
    blocks = list(audio_blocks(source(data), 16000, seconds=0.13))
    assert max(map(len, blocks)) < 5000
    np.testing.assert_allclose(np.concatenate(blocks), whole, atol=1e-6)
    part = read_audio(source(data), 16000, 1.5, 2.25)
    assert len(part) == 12000
    np.testing.assert_allclose(part[400:-400], whole[24400:35600], atol=1e-4)
    assert len(read_audio(source(data), 16000, 2.0, 3.4)) == 16000
    for start, end in (2.0, 3.6), (3.2, None), (3.2, 3.3):
        with pytest.raises(FormatError, match=r"ends at 3\.00 s"):
            read_audio(source(data), 16000, start, end)


def test_a_pipe_gives_its_blocks_as_they_arrive(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    wav, heard = with_sizes(encoded(tone(16000)), 0, 0), threading.Event()

    def speak():
        with open(tmp_path / "pipe", "wb", buffering=0) as pipe:
            pipe.write(wav[:4000])
            if heard.wait(20):
                pipe.write(wav[4000:])

    threading.Thread(target=speak).start()
    blocks = audio_blocks(tmp_path / "pipe", 16000, seconds=0.1)
    first = next(blocks)
    heard.set()
    np.testing.assert_allclose(np.concatenate([first, *blocks]), tone(16000), atol=4e-5)


def test_a_command_runs_only_if_allowed(tmp_path):
    (tmp_path / "a.flac").write_bytes(encoded(tone(16000), format="FLAC"))
    with pytest.raises(CommandError, match="was not run"):
        read_audio(Command("touch ran; cat a.flac", str(tmp_path)), 16000)
    assert not (tmp_path / "ran").exists()
    assert len(read_audio(Command("cat a.flac", str(tmp_path), True), 16000, 0.5)) == 8000
    with pytest.raises(CommandError, match="failed with status 1"):
        read_audio(Command("cat b.flac", str(tmp_path), True), 16000)


def test_a_wav_in_a_kaldi_archive(tmp_path):
    first = b"a " + encoded(tone(16000)) + b"b "
    (tmp_path / "wav.ark").write_bytes(first + encoded(tone(16000, 0.5)))
    assert [len(read_audio(f"{tmp_path}/wav.ark:{at}", 16000)) for at in (2, len(first))] == [16000, 8000]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "cannot be read as audio"),
        (b"\0\0\0 ftypM4A " + bytes(100), "not WAV, FLAC, MP3"),
        (encoded(tone(16000))[:20000], "cut short"),
        (encoded(tone(16000, 3), format="MP3")[:4000], "cut short"),
        (encoded(tone(16000, 9), format="OGG")[:-100], "cut short"),
        (encoded(tone(16000, 9), format="OGG", subtype="OPUS")[:-100], "cut short"),
        (encoded(tone(16000, 9), format="OGG").rpartition(b"OggS")[0], "cut short.*end-of-stream"),
        (encoded(tone(16000))[:30], "cannot be read as audio"),
        (encoded(tone(16000), format="FLAC")[:5000], "cannot be read as audio"),
        (encoded(np.array([0, np.nan]), subtype="FLOAT"), "not finite"),
        (encoded(tone(16000), rate=1), "1 Hz"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named(tmp_path, data, message):
    (tmp_path / "bad.wav").write_bytes(data)
    with pytest.raises(FormatError, match=rf"bad\.wav.*{message}"):
        read_audio(tmp_path / "bad.wav", 16000)


def test_opus_needs_no_end_of_stream_flag(tmp_path):
    (tmp_path / "a.ogg").write_bytes(encoded(tone(16000, 9), format="OGG", subtype="OPUS").rpartition(b"OggS")[0])
    assert 7 * 16000 < len(read_audio(tmp_path / "a.ogg", 16000)) <= 9 * 16000


def test_a_missing_file_and_an_empty_one(tmp_path, source):
    with pytest.raises(FileNotFoundError, match=r"none\.wav"):
        read_audio(tmp_path / "none.wav", 16000)
    assert read_audio(source(encoded(np.empty(0), 8000)), 16000).shape == (0,)


@pytest.mark.parametrize("tag", [b"", b"ID3\x03\0\0\0\0\x10\0" + bytes(2048)], ids=["bare", "tagged"])
def test_an_mp3_that_states_no_length_is_read_to_its_end(source, tag):
    file, loud = io.BytesIO(), np.random.default_rng(0).normal(0, 0.3, 16000)
    soundfile.write(
        file,
        np.r_[loud, np.zeros(80000), tone(16000)],
        16000,
        format="MP3",
        bitrate_mode="VARIABLE",
        compression_level=0.3,
    )
    data = file.getvalue()
    data = tag + data[data.index(data[:2], 100) :] + (tag and b"TAG" + bytes(125))  # the first frame held the length
    whole = read_audio(source(data), 16000)
    assert 7 <= len(whole) / 16000 < 7.2
    np.testing.assert_allclose(read_audio(source(data), 16000, 6.25, 6.5), whole[100000:104000], atol=1e-4)
    with pytest.raises(FormatError, match="has no segment from 9 s"):
        read_audio(source(data), 16000, 9.0)
