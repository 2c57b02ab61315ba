import io
import json
import os
import select
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

from nerv_torch.cli import main
from nerv_torch.decode import Word
from nerv_torch.infer import Transcript
from nerv_torch.infer.formats import as_srt, as_textgrid
from tests.infer.test_predictor import make
from tests.infer.tones import RATE, recogniser, record, speak


def run(*arguments, status=0, input=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), input, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    """A model, and a Kaldi folder with two segments of one recording and another recording."""
    monkeypatch.chdir(tmp_path)
    recogniser(phones=True).save("model")
    record(tmp_path / "data/x.wav", "ab é....ba")
    record(tmp_path / "data/y.wav", "é")
    (tmp_path / "data/wav.scp").write_text("x x.wav\ny y.wav\n")
    (tmp_path / "data/segments").write_text("late x 1.4 1.86\nalone y 0 0.24\nearly x 0 1\n")
    (tmp_path / "data/text").write_text("late too\nalone three\nearly one three\n")


def test_a_corpus_in_each_format(tmp_path):
    assert run("transcribe", "model", "data").stdout == "late two\nalone three\nearly one three\n"
    late, *_ = json.loads(run("transcribe", "model", "data", "--format", "json").stdout)
    (word,) = late.pop("words")
    assert late == {"key": "late", "recording": "x", "start": 1.4, "end": 1.86, "text": "two"}
    assert word == pytest.approx({"word": "two", "start": 1.45, "end": 1.86, "confidence": 1}, abs=0.03)
    line = run("transcribe", "model", "data", "--format", "ctm").stdout.splitlines()[0]
    assert line == f"x 1 {word['start']:.2f} {word['end'] - word['start']:.2f} two {word['confidence']:.3f}"

    assert "2 srt files" in run("transcribe", "model", "data", "--format", "srt", status=2).stderr
    run("transcribe", "model", "data", "--format", "srt", "--out", "subs")
    assert (tmp_path / "subs/x.srt").read_text().splitlines()[::2] == ["1", "one three", "2", "two"]
    assert (tmp_path / "subs/y.srt").read_text() == run("transcribe", "model", "data/y.wav", "--format", "srt").stdout


def test_files_and_folders_with_one_name_and_one_that_is_bad(tmp_path):
    record(tmp_path / "more/x.flac", "bb")
    (tmp_path / "more/bad.wav").write_text("text")
    result = run("transcribe", "model", "data/y.wav", "more", "data/x.wav", status=1)
    assert result.stdout == "y three\nmore/x two\ndata/x.wav one three two\n"
    assert "bad.wav cannot be read as audio" in result.stderr
    assert "could not transcribe 1 of 4" in result.stderr


def test_a_key_cannot_lead_out_of_the_folder(tmp_path):
    (tmp_path / "data/segments").unlink()
    (tmp_path / "data/wav.scp").write_text(f"../up y.wav\n{tmp_path}/abs y.wav\n")
    run("transcribe", "model", "data", "--format", "srt", "--out", "subs")
    assert [path.is_relative_to(tmp_path / "subs") for path in tmp_path.rglob("*.srt")] == [True, True]


def test_a_model_of_frames_is_refused():
    make("recurrent").save("frames")
    assert "frames was not trained on recordings" in run("transcribe", "frames", "data", status=1).stderr


def test_standard_input_with_a_model_that_cannot_stream():
    recogniser(bidirectional=True).save("whole")
    soundfile.write(file := io.BytesIO(), speak("ab é", 16000), 16000, format="WAV")
    assert run("transcribe", "whole", "-", input=file.getvalue()).stdout == "stdin ab é\n"


def test_words_come_while_standard_input_is_open():
    command = [
        sys.executable,
        "-m",
        "nerv_torch",
        "transcribe",
        "model",
        "-",
        "--raw-rate",
        str(RATE),
        "--device",
        "cpu",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(np.int16(speak("ab é.......") * 32767).tobytes())
        early = b""
        while not early.endswith(b"three") and select.select([process.stdout], [], [], 120)[0]:
            more = os.read(process.stdout.fileno(), 100)
            assert more
            early += more
        late, _ = process.communicate(np.int16(speak("ba") * 32767).tobytes())
    assert (early, late, process.returncode) == (b"stdin one three", b" two\n", 0)


def test_align(tmp_path):
    def column(*options):
        return [line.split()[4] for line in run("align", "model", "data", *options).stdout.splitlines()]

    assert column() == ["too", "three", "one", "three"]
    assert column("--tokens") == list("BAEABE")
    late = json.loads(run("align", "model", "data", "--format", "json").stdout)[0]
    assert {token["token"]: token["start"] for token in late["tokens"]} == pytest.approx(
        {"B": 1.45, "A": 1.68}, abs=0.03
    )
    run("align", "model", "data", "--format", "textgrid", "--out", "grids")
    assert 'text = "too"' in (tmp_path / "grids/late.TextGrid").read_text()

    (tmp_path / "data/text").write_text("late nine\nearly one three\n")
    result = run("align", "model", "data", status=1)
    assert len(result.stdout.splitlines()) == 2
    assert "late: unknown word 'nine'" in result.stderr
    assert "alone: it has no transcript" in result.stderr


def test_subtitles_are_short_and_do_not_overlap():
    words = [Word("twelve-chars", 3599 + i / 2, 3599.4 + i / 2, 1) for i in range(8)] + [Word("late", 3609, 3609.2, 1)]
    cues = "".join(as_srt([Transcript("k", "r", 0, 3609.3, words)])).split("\n\n")
    three = " ".join(["twelve-chars"] * 3)
    assert cues[0] == f"1\n00:59:59,000 --> 01:00:02,000\n{three}\n{three}"
    assert cues[1].startswith("2\n01:00:02,000 --> 01:00:03,400\n")
    assert cues[2:] == ["3\n01:00:09,000 --> 01:00:09,300\nlate", ""]


def test_a_textgrids_intervals_fill_each_tier():
    words = [Word('"a"', 1.0, 1.5, 1), Word("b", 1.5, 2.0, 1)]
    lines = "".join(as_textgrid([Transcript("k", "r", 0.5, 2.0, words)])).splitlines()
    values = " ".join(line.partition(" = ")[2] for line in lines[3:] if " = " in line)
    words_tier = '"IntervalTier" "words" 0.5 2.0 3 0.5 1.0 "" 1.0 1.5 """a""" 1.5 2.0 "b"'
    assert values == f'0.5 2.0 2 {words_tier} "IntervalTier" "tokens" 0.5 2.0 1 0.5 2.0 ""'
