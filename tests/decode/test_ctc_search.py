import math
import pickle

import numpy as np
import pytest
import torch

from nerv_torch.decode import CtcSearch, LanguageModel, Word, greedy_search
from tests.decode.reference import arpa_text, brute_force, random_ngrams, sentence_log_prob


@pytest.fixture
def model_of(tmp_path):
    def load(ngrams, order):
        (tmp_path / "lm.arpa").write_text(arpa_text(ngrams, order))
        return LanguageModel.load(tmp_path / "lm.arpa")

    return load


def random_scores(random, frames, classes, spread=2.0):
    return torch.tensor(spread * random.standard_normal((frames, classes))).log_softmax(1).float().numpy()


def random_lexicon(random, letters, words, longest=3):
    def spelling():
        return random.choice(letters, random.integers(1, longest + 1)).tolist()

    return {f"w{i}": [spelling() for _ in range(random.integers(1, 3))] for i in range(words)}


def spoken(path, classes=5, probabilities=None):
    """Log-probabilities in which each frame's class in `path` stands out."""
    high = np.array(probabilities or [0.99] * len(path))
    scores = np.repeat((1 - high[:, None]) / (classes - 1), classes, 1)
    scores[np.arange(len(path)), path] = high
    return np.log(scores)


def texts(words):
    return [word.text for word in words]


@pytest.mark.parametrize("seed", range(48))
def test_an_unpruned_search_equals_brute_force(model_of, seed):
    random, order = np.random.default_rng(seed), seed // 2 % 5
    blank, other, *letters = random.permutation(4).tolist()
    separator, letters = (other, letters) if seed % 2 else (None, [other, *letters])
    lexicon = random_lexicon(random, letters, 4)
    ngrams = random_ngrams(random, lexicon, order)
    weight, bonus = random.uniform(0, 1.5), random.uniform(-1, 3)
    options = {"lm": model_of(ngrams, order) if order else None, "lm_weight": weight, "word_score": bonus}
    search = CtcSearch(lexicon, 4, blank=blank, separator=separator, beam=50_000, threshold=math.inf, **options)
    scores = random_scores(random, 6 if seed > 5 else seed, 4)
    exact = brute_force(
        scores, lexicon, blank, separator, lambda s: bonus * len(s) + (order and weight * sentence_log_prob(ngrams, s))
    )
    words, score = search(scores)
    assert score == pytest.approx(max(exact.values()), abs=1e-4)
    assert exact[tuple(texts(words))] == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize("separator", [None, 1])
@pytest.mark.parametrize("beam", [1, 8, 3000])
def test_pieces_and_threads_give_the_same_result(model_of, separator, beam):
    random = np.random.default_rng(beam)
    lexicon = random_lexicon(random, range(2, 8), 20, longest=4)
    search = CtcSearch(lexicon, 8, separator=separator, lm=model_of(random_ngrams(random, lexicon, 3), 3), beam=beam)
    utterances = [random_scores(random, frames, 8, 4.0) for frames in (400, 0, 1, 90)]
    whole = [search(scores) for scores in utterances]
    assert search.map(utterances) == whole
    stream = search.stream()
    for scores, (expected, score) in zip(utterances, whole, strict=True):
        words = []
        for piece in np.split(scores, np.sort(random.integers(len(scores) + 1, size=12))):
            words += stream.push(piece)
            stream = pickle.loads(pickle.dumps(stream))
        rest = stream.finish()
        assert (words + rest, stream.score) == (expected, score)
        assert len(scores) < 400 or len(rest) <= len(words) / 4  # most were certain earlier
    assert len(whole[0].words) > 20 or beam == 1


def test_times_and_confidences_are_those_of_the_greedy_path():
    scores = spoken([0, 2, 2, 0, 3, 3, 1, 1, 0, 4, 0, 4, 0], 5, [0.9, 0.6, 0.8, 0.9, 0.7, 0.5, *[0.9] * 7])
    spans = greedy_search(scores)
    assert spans.ids.tolist() == [2, 3, 1, 4, 4]
    expected = [Word("ab", 1, 6, pytest.approx(math.sqrt(0.8 * 0.7))), Word("cc", 9, 12, pytest.approx(0.9))]
    assert [spans.word("ab", 0, 1), spans.word("cc", 3, 4)] == expected
    lexicon = {"ab": [[2, 3]], "cc": [[4, 4]], "c": [[4]]}
    assert CtcSearch(lexicon, 5, separator=1)(scores).words == expected
    scores[6:8] = scores[0]
    assert CtcSearch({"ab": [[2, 3]], "cc": [[4, 4]]}, 5)(scores).words == expected
    assert greedy_search(scores[:0]).ids.tolist() == []


def test_a_word_that_is_cut_off_is_dropped_and_the_rest_stays():
    search = CtcSearch({"a": [[2]], "bcbc": [[3, 4, 3, 4]]}, 5, separator=1, threshold=3)
    assert texts(search(spoken([2, 1, 3, 4, 3])).words) == ["a"]


def test_words_that_the_language_model_lacks(model_of):
    lexicon, scores = {"One": [[2]], "two": [[3]], "six": [[4]]}, spoken([3, 1, 2])
    closed = {("ONE",): (-1, 0)}
    assert set(texts(CtcSearch(lexicon, 5, separator=1, lm=model_of(closed, 1))(scores).words)) == {"One"}
    search = CtcSearch(lexicon, 5, separator=1, lm=model_of(closed | {("<UNK>",): (-0.5, 0)}, 1), lm_weight=1)
    words, score = search(scores)
    assert texts(words) == ["two", "One"]
    assert score == pytest.approx(3 * math.log(0.99) - 1.5 * math.log(10) - math.log(2) + 2 * 2, abs=1e-5)
    with pytest.raises(ValueError, match=r"no word of the lexicon \(x...\) is in the language model \(ONE"):
        CtcSearch({"x": [[2]]}, 5, lm=model_of(closed, 1))


def test_any_tensor_or_array_of_scores(device):
    search, scores = CtcSearch({"a": [[2]], "b": [[3]]}, 5), torch.tensor(spoken([2, 0, 3]), device=device)
    certain = torch.eye(5)[[2, 4, 3]].log()  # no path is possible, and yet the best words are found
    for form in scores, scores.T.contiguous().T, scores.bfloat16().requires_grad_(), scores.tolist(), certain:
        assert texts(search(form).words) == ["a", "b"]


def test_bad_input():
    lexicon = {"a": [[2]]}
    for spelling in [], [0], [1], [5], [2, -1]:
        with pytest.raises(ValueError, match="the word 'b' is spelled"):
            CtcSearch({"a": [[2]], "b": [spelling], "c": [[3]]}, 5, separator=1)
    for options in {"beam": 0}, {"threshold": math.nan}, {"lm_weight": -1}, {"word_score": math.inf}, {"blank": 5}:
        with pytest.raises(ValueError, match=next(iter(options))):
            CtcSearch(lexicon, 5, **options)
    with pytest.raises(ValueError, match="no word"):
        CtcSearch({"a": []}, 5)
    search = CtcSearch(lexicon, 5)
    with pytest.raises(ValueError, match=r"5 tokens, not the shape \(3, 4\)"):
        search(np.zeros((3, 4)))
    with pytest.raises(ValueError, match=r"not the shape \(3, 1, 5\)"):
        search(np.zeros((3, 1, 5)))
    with pytest.raises(RuntimeError, match="frame 1 has a score that is NaN"):
        search(np.array([[0] * 5, [0, 0, 0, math.nan, 0]]))
