import subprocess
import sys

import numpy as np
import pytest

from nerv_torch.decode import error_rates
from tests.cli.test_cli import run

REFERENCE = "a the cat sat\nb on the mat\nc café\nd\n"
HYPOTHESIS = "b in mat\na the cat sat down\nc café\nd\n"
REPORT = """\
%WER 42.86 [ 3 / 7, 1 ins, 1 del, 1 sub ]
%CER 40.00 [ 10 / 25, 5 ins, 4 del, 1 sub ]
%SER 50.00 [ 2 / 4 ]
"""


@pytest.fixture
def score(tmp_path):
    def score(reference, hypothesis, *options, status=0):
        (tmp_path / "ref").write_text(reference, newline="")
        (tmp_path / "hyp").write_text(hypothesis, newline="")
        return run("score", tmp_path / "ref", tmp_path / "hyp", *options, status=status)

    return score


def test_rates_and_the_worst_utterances(score):
    assert score(REFERENCE, HYPOTHESIS, "--worst", 0) == REPORT
    worst = score(REFERENCE, HYPOTHESIS).removeprefix(REPORT).splitlines()
    assert worst[1] == "b: 2 error(s) in 3 word(s)"
    assert worst[4:] == ["", "a: 1 error(s) in 3 word(s)", "  ref: the cat sat ****", "  hyp: the cat sat down"]


def test_only_the_lines_with_errors_of_a_long_utterance_are_shown(score):
    lines = score("a" + " word" * 1000, "a" + " word" * 500 + " bird" * 500).splitlines()[5:]
    assert lines == ["  ref:" + " word" * 20, "  hyp:" + " bird" * 20] * 5 + ["  ..."]


def test_files_as_people_save_them(score):
    saved = "\ufeff" + REFERENCE.replace("é", "e\u0301").replace(" ", " \t").replace("\n", " \r\n\r\n")
    assert score(saved, HYPOTHESIS, "--worst", 0) == REPORT


def test_case_and_punctuation_count_unless_ignored(score):
    pair = "a «Don't», she said - twice.\n", "a don't SHE said twice\n"
    assert score(*pair).startswith("%WER 80.00")
    assert score(*pair, "--ignore-case", "--ignore-punctuation").startswith("%WER 0.00")


def test_keys_that_do_not_pair_up(score):
    report = score("a one\nb two three\n", "a one\nz nine\n")
    assert "1 utterance(s) have no hypothesis, and count as deleted, such as b" in report
    assert "no reference, and are left out, such as z" in report
    assert "%WER 66.67 [ 2 / 3, 0 ins, 2 del, 0 sub ]" in report
    assert "no utterance is in both" in score("a one\n", "b one\n", status=1)
    assert "holds no words" in score("a\n", "a one\n", status=1)
    assert "line 2: the key 'a' comes twice" in score("a one\n", "a one\na two\n", status=1)


def test_a_corpus_as_the_reference_and_a_pipe_as_the_hypothesis(tmp_path):
    (tmp_path / "list.csv").write_text("file_name,text\na.wav,the cat sat\nb.wav,on the mat\nc.wav,café\nd.wav,\n")
    command = [sys.executable, "-m", "nerv_torch", "score", tmp_path / "list.csv", "-"]
    assert subprocess.check_output(command, input=HYPOTHESIS.encode()).startswith(b"%WER 42.86")


def test_totals_equal_kaldis(kaldi, tmp_path):
    random = np.random.default_rng(0)
    tables = [{f"u{i}": " ".join(random.choice(list("abc"), random.integers(9))) for i in range(50)} for _ in "rh"]
    for name, table in zip("rh", tables, strict=True):
        (tmp_path / name).write_text("".join(f"{key} {text}\n" for key, text in table.items()))
    words = error_rates(*tables).words
    assert (
        kaldi("compute-wer --text ark:r ark:h", tmp_path)
        .decode()
        .startswith(f"%WER {words.rate:.2f} [ {words.total} / {words.length},")
    )
