import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from nerv_torch import io, ops
from nerv_torch.io.audio import read_audio
from nerv_torch.ops.features import fbank_matrices, fbank_settings, plain_fbank

RATES = [2000, 8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 96000]


def reference(samples, rate=16000, bins=80, low=20, high=None):
    """Kaldi's steps, one frame at a time in float64."""
    size, hop = rate * 25 // 1000, rate // 100
    points = 2 ** int(np.ceil(np.log2(size)))
    mels = 1127 * np.log(1 + np.array([low, high or rate / 2, *np.arange(points // 2) * rate / points]) / 700)
    corners = np.linspace(*mels[:2], bins + 2)
    filters = np.stack([np.interp(mels[2:], corners[j : j + 3], [0, 1, 0]) for j in range(bins)])
    rows = []
    for start in range(0, len(samples) - size + 1, hop):
        frame = 32768 * samples[start : start + size].double().cpu().numpy()
        frame -= frame.mean()
        frame = (frame - 0.97 * np.append(frame[0], frame[:-1])) * np.hanning(size) ** 0.85
        rows.append(np.log(np.maximum(filters @ abs(np.fft.rfft(frame, points)[:-1]) ** 2, 2.0**-23)))
    return torch.tensor(np.array(rows)).reshape(-1, bins)


def noise(*shape, device="cpu", dtype=torch.float32):
    return (torch.randn(shape, dtype=torch.float64) / 10 + 0.05).to(device, dtype)


def check(audio, lengths, rate=16000, bins=80, error=1e-3):
    features, counts = ops.fbank(audio, lengths, sample_rate=rate, num_bins=bins)
    assert (features.dtype, counts.dtype) == (audio.dtype, torch.int64)
    assert features.shape == (len(audio), max(0, (audio.shape[1] - rate // 40) // (rate // 100) + 1), bins)
    for b, count in enumerate(counts.tolist()):
        expected = reference(audio[b, : None if lengths is None else lengths[b]], rate, bins)
        assert_close(features[b, :count].double().cpu(), expected, rtol=0, atol=error)
        assert not features[b, count:].any()


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-3), (torch.float64, 1e-9)])
def test_any_rate(device, rate, dtype, error):
    check(noise(3, rate * 4 // 5, device=device, dtype=dtype), [rate // 3, 0, rate * 4 // 5], rate, 40, error)


@pytest.mark.parametrize("rate", [8000, 16000, 22050])
@pytest.mark.parametrize("bins", [1, 23, 64, 65, 128, 129, 300])
def test_any_number_of_bins(device, rate, bins):
    check(noise(2, rate // 4, device=device), None, rate, bins, 2e-3)


@given(st.lists(st.integers(0, 3000), max_size=5), st.integers(0, 200))
def test_any_lengths(lengths, extra):
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        audio = noise(len(lengths), max(lengths, default=0) + extra, device=device)
        for row, length in zip(audio, lengths, strict=True):
            row[length:] = torch.nan
        check(audio, torch.tensor(lengths, dtype=torch.int32, device=device), bins=23)


def is_null(features):
    """The values that lie over 80 dB below their frame's peak, where the rounding of a float32 FFT shows."""
    return features < features.max(1, keepdims=True) - np.log(1e8)


def assert_equal_outside_nulls(got, expected):
    errors = abs(got - expected)
    assert errors[~is_null(expected)].max() < 2e-3
    assert (errors > 2e-3).mean() < 1e-4
    assert errors.max() < 2e-2


def test_in_nulls_kaldi_is_further_from_the_exact_values_than_we_are(data, kaldi, tmp_path):
    """So no FFT but a copy of Kaldi's is within 2e-3 of it there. `test_any_rate` shows that float64 is exact."""
    for path in sorted(data.glob("an4/audio/*/*.flac"))[::4]:
        soundfile.write(tmp_path / f"{path.stem}.wav", read_audio(path, 16000), 16000)
    (tmp_path / "wav.scp").write_text("".join(f"{path.stem} {path}\n" for path in tmp_path.glob("*.wav")))
    kaldi("compute-fbank-feats --dither=0 --num-mel-bins=80 scp:wav.scp ark:out", tmp_path)
    results = []
    for key, features in io.read_kaldi(f"ark:{tmp_path}/out"):
        audio = torch.from_numpy(read_audio(tmp_path / f"{key}.wav", 16000))[None]
        results.append([features, ops.fbank(audio)[0][0], ops.fbank(audio.double())[0][0]])
    theirs, ours, exact = map(np.concatenate, zip(*results, strict=True))
    nulls = is_null(exact)
    assert abs(ours - theirs)[~nulls].max() < 2e-3
    our_errors, their_errors = abs(ours - exact)[nulls], abs(theirs - exact)[nulls]
    assert their_errors.max() > 2e-3
    assert our_errors.max() < their_errors.max()
    assert our_errors.mean() < their_errors.mean()


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100])
def test_real_kaldi(data, kaldi, tmp_path, rate):
    for number, path in enumerate(sorted(data.glob("an4/audio/*/*.flac"))[::200]):
        soundfile.write(tmp_path / f"{number}.wav", read_audio(path, 16000), rate)  # played faster, to fill the band
    (tmp_path / "wav.scp").write_text("".join(f"{path.stem} {path}\n" for path in tmp_path.glob("*.wav")))
    hires = {"num_bins": 40, "num_ceps": 40, "low_freq": 40, "high_freq": -200, "use_energy": False}
    for op, flags, options in [
        (ops.fbank, "--num-mel-bins=80", {}),
        (ops.mfcc, "", {}),
        (ops.mfcc, "--num-mel-bins=40 --num-ceps=40 --low-freq=40 --high-freq=-200 --use-energy=false", hires),
    ]:
        kaldi(f"compute-{op.__name__}-feats --dither=0 --sample-frequency={rate} {flags} scp:wav.scp ark:out", tmp_path)
        for key, expected in io.read_kaldi(f"ark:{tmp_path}/out"):
            audio = torch.from_numpy(read_audio(tmp_path / f"{key}.wav", rate))
            got = op(audio[None], sample_rate=rate, **options)[0][0].numpy()
            if op is ops.fbank:
                assert_equal_outside_nulls(got, expected)
            else:
                assert_close(got, expected, rtol=0, atol=2e-3)


def test_real_speech(data, device):
    for path in sorted(data.glob("an4/audio/*/*.flac"))[::100]:
        audio = torch.from_numpy(read_audio(path, 16000))
        assert_equal_outside_nulls(ops.fbank(audio.to(device)[None])[0][0].cpu().numpy(), reference(audio).numpy())


def test_silence_gives_the_floor_whatever_its_offset(device):
    audio = torch.tensor([0, 8 / 32768, -0.75], device=device)[:, None].expand(3, 1000)
    assert_close(ops.fbank(audio)[0].cpu(), torch.full((3, 4, 80), np.log(2.0**-23)))


def test_the_span_of_the_filters(device):
    audio = noise(1, 900, device=device, dtype=torch.float64)
    features, _ = ops.fbank(audio, num_bins=30, low_freq=0, high_freq=-1000)
    assert_close(features[0].cpu(), reference(audio[0], bins=30, low=0, high=7000))
    settings = fbank_settings("test", 16000, 30, 0, 7000)
    plain = plain_fbank(audio.unfold(1, 400, 160), *fbank_matrices(settings, 30, audio.device), settings.floor)
    assert_close(plain, features)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits_are_computed_in_float32(device, dtype):
    audio = noise(2, 2000, device=device, dtype=dtype)
    for op in ops.fbank, ops.mfcc:
        assert torch.equal(op(audio)[0], op(audio.float())[0].to(dtype))


def test_strides_threads_and_autocast_change_no_bit(device):
    audio, threads = noise(6, 30001, device=device), torch.get_num_threads()
    for view in audio[:, 1:], audio[::2, ::3], audio.t().contiguous().t(), audio[:1].expand(4, -1):
        expected = ops.fbank(view.contiguous())[0]
        torch.set_num_threads(3)
        with torch.autocast(device, torch.bfloat16):
            got = ops.fbank(view)[0]
        torch.set_num_threads(threads)
        assert torch.equal(got, expected)


def test_nan_stays_in_its_frames(device):
    audio = noise(2, 4000, device=device)
    audio[0, 1000] = torch.nan
    bad = ops.fbank(audio)[0].isnan()
    assert bad[0, 4:7].all()
    assert bad.sum() == 3 * 80


@pytest.mark.parametrize("length", [-1, 1001])
def test_a_bad_length(device, length):
    def run():
        features, counts = ops.fbank(noise(2, 1000, device=device), torch.tensor([1000, length], device=device))
        assert features.isnan().all(2).tolist() == [[False] * 4, [True] * 4]
        assert counts.tolist() == [4, 0]
        ops.raise_faults()

    with pytest.raises(RuntimeError, match=rf"fbank: length {length} is outside \[0, 1001\)"):
        run()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.fbank(noise(900)), r"fbank: expected a tensor \[batch, samples\].*\[900\]"),
        (lambda: ops.mfcc(noise(1, 900).short()), "mfcc: .*int16"),
        (lambda: ops.fbank(noise(2, 900), [900]), "fbank: .*lengths"),
        (lambda: ops.fbank(noise(1, 900), torch.tensor([0.5])), "lengths must be integers"),
        (lambda: ops.fbank(noise(1, 900), sample_rate=16), "the sample rate"),
        (lambda: ops.fbank(noise(1, 900), num_bins=0), "number of bins"),
        (lambda: ops.fbank(noise(1, 900), high_freq=9000), "cannot span"),
        (lambda: ops.mfcc(noise(1, 900), num_ceps=24), "num_ceps"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call()


@pytest.mark.parametrize("op", [ops.fbank, ops.mfcc])
def test_gradients(device, op):
    def features(audio):
        return op(audio, [49, 30, 10][: len(audio)], sample_rate=1000, num_bins=13)[0]

    audio = noise(3, 50, device=device, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(features, audio, fast_mode=True)
    assert torch.autograd.gradgradcheck(features, audio, fast_mode=True)
    assert not torch.autograd.grad(op(audio)[0].sum(), audio)[0].any()  # no frame fits


@pytest.mark.parametrize("op", [ops.fbank, ops.mfcc])
def test_compile_with_changing_shapes(device, op):
    torch.compiler.reset()
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    for size in 900, 1500:
        audio, lengths = noise(2, size, device=device).requires_grad_(), torch.tensor([size, 600], device=device)
        got, expected = compiled(audio, lengths), op(audio, lengths)
        assert_close(got, expected)
        assert_close(*(torch.autograd.grad(features.sum(), audio) for features, _ in (got, expected)))


def test_opcheck():
    arguments = noise(2, 900).requires_grad_(), torch.tensor([900, 500]), 23, *fbank_settings("test", 16000, 23)
    torch.library.opcheck(torch.ops.nerv.fbank.default, arguments)


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_inputs():
    audio, lengths = noise(3, 9000, device="cuda"), torch.full((3,), 9000, device="cuda")
    ops.fbank(audio[:, :0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = ops.fbank(audio, lengths)
    audio.copy_(noise(3, 9000))
    lengths[1] = 777
    graph.replay()
    assert_close(got, ops.fbank(audio, lengths), rtol=0, atol=0)


@pytest.mark.gpu
def test_more_than_two_to_the_31_samples():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GB of GPU memory")
    audio = torch.zeros(1, 2**31 + 16000, device="cuda")
    start = audio.shape[1] // 160 * 160 - 8000
    audio[0, start:] = noise(audio.shape[1] - start)
    assert torch.equal(ops.fbank(audio)[0][:, start // 160 :], ops.fbank(audio[:, start:])[0])
