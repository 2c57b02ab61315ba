import gzip
import math

import numpy as np
import pytest

from nerv_torch.decode import LanguageModel
from nerv_torch.io import FormatError, read_arpa
from nerv_torch.io.arpa import Arpa, Ngrams
from tests.decode.reference import arpa_text, random_ngrams, sentence_log_prob

SMALL = """\\data\\
ngram 1=4
ngram 2=2

\\1-grams:
-99 <s> -0.5
-1 </s>
-0.5 café -0.25
-0.75 \\b

\\2-grams:
-0.125 <s> café
-0.375 café \\b

\\end\\
"""


def write(tmp_path, content, name="lm.arpa"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


@pytest.mark.parametrize("order", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("marks", [("<s>", "</s>"), ()])
@pytest.mark.parametrize("density", [0.1, 0.6])
def test_scores_equal_the_back_off_recursion(tmp_path, order, marks, density):
    random, words = np.random.default_rng(order), list("abcde")
    ngrams = random_ngrams(random, words, order, marks, density)
    lm = LanguageModel.load(write(tmp_path, arpa_text(ngrams, order)))
    for length in [*range(12)] * 5:
        sentence = random.choice(words, length).tolist()
        assert lm.log_probability(sentence) == pytest.approx(sentence_log_prob(ngrams, sentence), abs=1e-4)


def test_a_model_that_lists_the_start_of_no_ngram(tmp_path, monkeypatch):
    monkeypatch.setattr("nerv_torch.io.arpa.BLOCK_BYTES", 5000)
    random, words = np.random.default_rng(0), [f"w{i}" for i in range(3000)]
    ngrams = {(word,): (-3, -0.5) for word in words}
    ngrams |= {tuple(chosen): (-0.1, 0) for chosen in random.choice(words, (9000, 5)).tolist()}
    path = write(tmp_path, arpa_text(ngrams, 5))  # of several blocks
    lm = LanguageModel.load(path)
    for ngram in list(ngrams)[-50:]:
        assert lm.log_probability(ngram) == pytest.approx(sentence_log_prob(ngrams, ngram))
    lines = path.read_text().splitlines()
    with pytest.raises(FormatError, match=f"line {len(lines) - 2}: expected a log-probability, 5 word"):
        read_arpa(write(tmp_path, "\n".join([*lines[:-3], "-1 w1", *lines[-2:]])))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: gzip.compress(text.encode()),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "Its mark is \\data\\, as in\nngram 1=nr\n\\1-grams:\n\\end\\\n" + text + "more prose",
        lambda text: text.replace("\n\n", "\n").rstrip(),
        lambda text: text.replace(" ", " \t ").replace("\n", " \n\n "),
        lambda text: text.replace("é", "e\u0301"),
        lambda text: text.replace("2=2", "2=2\nngram 3 = 0").replace("\\end", "\\3-grams:\n\\end"),
        lambda text: text.replace("2=2", "2=2\nngram 3=0"),
        lambda text: text.replace("-99", "-inf").replace("-0.125", "-1.25E-1"),
    ],
)
def test_files_as_tools_and_people_write_them(tmp_path, change):
    lm = LanguageModel.load(write(tmp_path, change(SMALL)))
    assert list(lm.ids) == ["café", "\\b"]
    assert lm.log_probability(["café", "\\b", "café"]) == pytest.approx(-2.25 * math.log(10))
    assert lm.log_probability(["tea"]) == -math.inf


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("A AH\n", "no `.data.` line"),
        (SMALL.encode("utf-16"), "UTF-16"),
        (b"mmap lm http://kheafield.com/code format version 5\n\0", "KenLM binary"),
        (SMALL[:17], "cut short"),
        (SMALL[:-7], "no `.end.` line"),
        (gzip.compress(SMALL.encode())[:-20], "gzip data is cut short"),
        (SMALL.replace("2=2", "2=99999999999999"), "`ngram 2=99999999999999`, but it lists 2"),
        (SMALL.replace("2=2", "3=2"), "line 3: expected `ngram 2=COUNT`"),
        (SMALL.replace("\\2-", "\\3-"), "line 11: expected `.2-grams:`"),
        (SMALL.replace("-0.375", "-0,375"), "line 13: expected a log-probability"),
        (SMALL.replace("-0.25", "nan"), "line 8: expected a log-probability"),
        (SMALL.replace("<s> café", "<s>"), "line 12: expected a log-probability, 2 word"),
        (SMALL.replace("<s> café", "<s> tea"), "line 12: a word is not among the unigrams"),
        (SMALL.replace("-1 </s>", "-1 <s>"), "line 7: the word '<s>' is listed twice"),
        (SMALL.encode("latin-1"), "line 8: .* not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(FormatError, match=f"lm.arpa.*{message}"):
        read_arpa(write(tmp_path, content))


def test_an4s_own_model(data):
    lm = LanguageModel.load(data / "an4/an4.lm")
    assert (len(lm.ids), lm.order) == (104, 2)
    assert lm.log_probability(["YES", "never seen"]) == pytest.approx(3 * -2.0253 * math.log(10))


def test_ids_from_a_caller_are_checked():
    unigrams = Ngrams(np.zeros((1, 1), np.int32), np.zeros((1, 2), np.float32))
    with pytest.raises(ValueError, match=r"2-grams is outside \[0, 1\)"):
        LanguageModel(Arpa(["a"], [unigrams, Ngrams(np.array([[0, 7]], np.int32), unigrams.scores)]))
