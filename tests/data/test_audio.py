import collections
import pickle
import threading

import numpy as np
import pytest
import soundfile
import torch

from nerv_torch import data
from nerv_torch.data.bucket_buffer import Shape
from nerv_torch.data.tokens import Characters, Phones
from nerv_torch.io.audio_workers import AudioWorkers, Request
from nerv_torch.io.corpus import read_corpus

LETTERS = "abcdefghijklmnopqrst"
SPEEDS = (0.9, 1.0, 1.1)


def tone(letter, speed=1.0):
    """Each letter has its own pitch and length."""
    number = LETTERS.index(letter)
    time = np.arange(round((2000 + 333 * number) / speed)) * speed / 16000
    return 0.5 * np.sin(2 * np.pi * (200 + 300 * number) * time)


@pytest.fixture(scope="module", params=[0, 2])
def workers(request):
    processes = AudioWorkers.shared()  # kept from test to test
    yield request.param
    del processes


@pytest.fixture
def folder(tmp_path):
    for letter in LETTERS:
        soundfile.write(tmp_path / f"{letter}.flac", tone(letter), 16000)
        (tmp_path / f"{letter}.txt").write_text(letter)
    return tmp_path


@pytest.fixture
def reader(folder, workers):
    return data.survey_audio(data.AudioReader(read_corpus(folder), Characters(LETTERS), workers=workers)).reader


def utterances(batches):
    """Each one's letter and samples."""
    for batch in batches:
        audio, tokens = batch.slots["audio"].cpu(), batch.slots["tokens"].cpu()
        for b, length in enumerate(batch.lengths.tolist()):
            starts = batch.reset[:, b].nonzero().flatten().tolist()
            assert not audio[length:, b].any()
            for s, (start, end) in enumerate(zip(starts, [*starts[1:], length], strict=False)):
                yield LETTERS[tokens[0, s * audio.shape[1] + b] - 2], audio[start:end, b].flatten().numpy()


def speed_of(letter, samples):
    return min(SPEEDS, key=lambda speed: abs(len(samples) * speed - len(tone(letter)) - 160))


def test_the_slots(reader):
    slots = pickle.loads(pickle.dumps(reader))[1]
    assert (slots["audio"].shape, slots["audio"].dtype, slots["tokens"].tolist()) == ((15, 160), np.float32, [3])
    np.testing.assert_allclose(slots["audio"].ravel(), np.pad(tone("b"), (0, 67)), atol=4e-5)


def test_the_first_pass_names_every_problem(folder, workers):
    (folder / "a.flac").write_bytes(b"text")
    (folder / "a.txt").unlink()
    (folder / "b.txt").write_text("b zebra")
    (folder / "c.txt").write_text("c " * 30)
    (folder / "d.flac").write_bytes((folder / "d.flac").read_bytes()[:-500])
    (folder / "e.txt").write_text("")
    soundfile.write(folder / "f.flac", [], 16000, format="WAV")
    corpus = read_corpus(folder)
    (folder / "g.flac").unlink()
    reader = data.AudioReader(corpus, Phones({letter: [(letter,)] for letter in LETTERS}), workers=workers)
    found = data.survey_audio(
        reader, skip=True, fits=lambda slots: "too long" * (len(slots["tokens"]) > len(slots["audio"]))
    )
    expected = {
        "a": f"a.flac cannot be read as audio: .*; there is no transcript for {folder}/a.flac",
        "b": "its transcript has the unknown word 'zebra'",
        "c": "too long",
        "d": "d.flac cannot be read",
        "f": "f.flac has no samples",
        "g": "g.flac: No such file",
    }
    for problem, (key, reason) in zip(found.problems, expected.items(), strict=True):
        with pytest.raises(data.UtteranceError, match=f"utterance {key}: .*{reason}"):
            raise problem
    assert len(found.reader) == 14
    assert found.notes == ["1 transcripts are empty, such as e's, and are taken as silence"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_without_speeds_it_is_a_seq_buffer(reader, device, dtype):
    options = {"batch_size": 2, "chunk_size": 70, "fill": True, "buffer_size": 100, "device": device}
    ours = list(data.AudioBuffer(reader, dtype=dtype, **options).epoch(3))
    plain = list(data.SeqBuffer(reader, whole=True, **options).epoch(3))
    assert len(ours) > 4
    assert ours[0].slots["audio"].dtype == torch.promote_types(dtype, torch.float32)
    for a, b in zip(ours, plain, strict=True):
        valid = (torch.arange(70, device=device)[:, None] < b.lengths)[..., None]
        assert torch.equal(a.slots["audio"].float(), b.slots["audio"] * valid)
        torch.testing.assert_close((a.slots["tokens"], *a[1:]), (b.slots["tokens"], *b[1:]))


def test_each_epoch_plays_each_utterance_once_at_one_of_the_speeds(reader, device):
    buffer = data.AudioBuffer(reader, speeds=SPEEDS, batch_size=3, buffer_size=100, device=device)
    drawn = collections.Counter()
    for epoch in range(4):
        heard = list(utterances(buffer.epoch(epoch)))
        assert "".join(sorted(letter for letter, _ in heard)) == LETTERS
        for letter, samples in heard:
            expected = tone(letter, speed := speed_of(letter, samples))
            drawn[speed] += 1
            np.testing.assert_allclose(samples[20 : len(expected) - 20], expected[20:-20], atol=3e-3)
            assert not samples[len(expected) + 20 :].any()  # nothing of the next recording
    assert min(drawn[speed] for speed in SPEEDS) > 15


def test_a_speed_that_does_not_fit_is_not_used(reader):
    def fits(slots):
        return "too long" if slots["tokens"][0] == 2 + LETTERS.index("s") else None

    shapes = [Shape(2, int(reader.lengths.max()))]
    buffer = data.BucketBuffer(reader, shapes=shapes, kind=data.AudioBuffer, speeds=(0.9, 1.1), fits=fits)
    heard = {(key, speed_of(key, samples)) for epoch in range(8) for key, samples in utterances(buffer.epoch(epoch))}
    assert {pair for pair in heard if pair[0] in "kst"} == {("k", 0.9), ("k", 1.1), ("s", 1), ("t", 1), ("t", 1.1)}


def test_resuming_and_ranks_give_the_same_batches(reader, device):
    options = {"speeds": SPEEDS, "buffer_size": 300, "device": device}
    whole = [batch.slots["audio"] for batch in data.AudioBuffer(reader, batch_size=2, **options).epoch(1)]
    for rank in range(2):
        later = data.AudioBuffer(reader, batch_size=1, rank=rank, world_size=2, **options).epoch(1, start=3)
        for batch, expected in zip(later, whole[3:], strict=True):
            assert torch.equal(batch.slots["audio"][:, 0], expected[:, rank])


def test_a_file_that_changes_is_named_and_the_threads_end(reader, folder):
    soundfile.write(folder / "k.flac", tone("a"), 16000)
    with pytest.raises(data.UtteranceError, match=r"utterance k: it had 34 frames .* now has 13"):
        list(data.AudioBuffer(reader, batch_size=2, buffer_size=100))
    for thread in threading.enumerate():
        if thread.name.startswith("nerv-torch-decoder"):
            thread.join(10)
            assert not thread.is_alive()


def test_a_command_runs_once_and_only_if_allowed(folder):
    (folder / "wav.scp").write_text("t echo >> runs; cat t.flac |\nlost cat lost.flac |\n")
    (folder / "segments").write_text("one t 0 0.2\ntwo t 0.2 0.6\nlate t 0.2 2\nlost lost 0 1\n")
    (folder / "text").write_text("one a\ntwo b\nlate c\nlost d\n")
    with pytest.raises(data.CorpusError, match=r"(?s)4 of 4.*was not run"):
        data.survey_audio(data.AudioReader(read_corpus(folder, base=folder), Characters(LETTERS)))
    assert not (folder / "runs").exists()
    found = data.survey_audio(
        data.AudioReader(read_corpus(folder, base=folder, commands=True), Characters(LETTERS)), skip=True
    )
    late, lost = (problem.reason for problem in found.problems)
    assert "ends at 0.52 s" in late
    assert lost == "the command `cat lost.flac` failed with status 1"
    joined = np.concatenate([slots["audio"] for slots in pickle.loads(pickle.dumps(found.reader))])
    np.testing.assert_allclose(joined.ravel()[: len(tone("t"))], tone("t"), atol=4e-5)
    assert (folder / "runs").read_text() == "\n"


def test_a_mixture_with_a_subclass_that_augments(folder, workers):
    class Quiet(data.AudioReader):
        def samples(self, index):
            return super().samples(index) / 2

    corpus, tokens = read_corpus(folder), Characters(LETTERS)
    parts = [data.AudioReader(corpus[:9], tokens, workers=workers), Quiet(corpus[9:], tokens, workers=workers)]
    found = data.survey_audio(data.MixedReader(parts, [2, 1]))
    heard = list(utterances(data.AudioBuffer(found.reader, batch_size=2)))
    assert sorted(letter for letter, _ in heard) == sorted(LETTERS + LETTERS[:9])
    assert all(samples.max() == pytest.approx(0.5 if key < "j" else 0.25, abs=0.02) for key, samples in heard)
    plain = data.survey_audio(data.AudioReader(corpus, tokens, workers=workers))
    assert [plain.digests[slot] == found.digests[slot] for slot in ("audio", "tokens")] == [False, True]


def test_a_worker_imports_no_torch_and_its_end_is_reported(folder):
    def submit(letter, copies=1):
        return workers.submit([Request((str(folder / f"{letter}.flac"), 16000)) for _ in range(copies)], None, 1)

    workers = AudioWorkers()
    # The first is never waited for, and both its requests and its results are more than a socket holds.
    _, _, first, second = submit("lost", 9000), submit("lost", 9000), submit("a"), submit("b")
    assert (second()[0].samples, first()[0].samples) == (2333, 2000)
    process = workers._workers[0].process
    with open(f"/proc/{process.pid}/maps") as maps:
        assert "libtorch" not in maps.read()
    process.kill()
    with pytest.raises(OSError, match=r"has ended \(status -9\), given .*c\.flac"):
        submit("c")()
    assert submit("a")()[0].samples == 2000
    process = workers._workers[0].process
    workers = None
    assert process.returncode is not None
