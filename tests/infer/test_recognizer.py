import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from nerv_torch.data import UtteranceError
from nerv_torch.data.tokens import Characters, Phones, Subwords
from nerv_torch.decode import Word
from nerv_torch.infer import Predictor, Recognizer
from nerv_torch.infer.pieces import pieces
from nerv_torch.infer.searches import choose_search, spellings
from nerv_torch.infer.transcript import widened
from nerv_torch.io.corpus import Utterance
from tests.decode.reference import arpa_text
from tests.decode.test_ctc_search import spoken, texts
from tests.infer.tones import LEXICON, RATE, recogniser, record, span, speak


def assert_times(words, letters):
    """This model marks all of a tone and not a spike, so a word is wider than its tones, up to the audio's end."""
    late = np.array([word[1:3] for word in words]) - [span(*pair) for pair in letters]
    np.testing.assert_allclose(late[:, 0], -0.05, atol=0.035)
    np.testing.assert_allclose(late[:-1, 1], 0.1, atol=0.035)
    assert 0.02 < late[-1, 1] < 0.135


def unigrams(path, **log10):
    path.write_text(arpa_text({(word,): (value, 0) for word, value in log10.items()}, 1))
    return path


@pytest.mark.parametrize(("phones", "text"), [(False, "ab bb é"), (True, "one two three")])
def test_words_with_their_times(tmp_path, device, phones, text):
    recognizer = Recognizer(recogniser(phones), device=device)
    transcript = recognizer.transcribe(record(tmp_path / "my talk.flac", "ab bb é", 22050))
    assert (transcript.key, str(transcript), transcript.end) == ("my_talk", text, 1.32)
    assert_times(transcript.words, [(0, 1), (3, 4), (6, 6)])
    assert all(0.9 < word.confidence <= 1 for word in transcript.words)

    samples = speak("ab bb é")
    for form in samples, torch.tensor(samples, device=device)[None], np.int16(samples * 32767), iter([samples]):
        assert recognizer.transcribe(form).text == text
    assert recognizer.transcribe(speak("ab bb é", 44100), 44100).text == text
    assert pickle.loads(pickle.dumps(recognizer)).transcribe(samples).text == text
    assert [recognizer.transcribe(samples[:count]).text for count in (0, 1, 100)] == ["", "", ""]


def test_samples_that_are_not_audio():
    recognizer = Recognizer(recogniser())
    for bad, message in (np.zeros((9, 2)), "one channel"), (np.arange(9), "int16"), ([0.0, np.nan], "sample 1"):
        with pytest.raises(ValueError, match=message):
            recognizer.transcribe(bad)


def test_a_language_model_picks_among_homophones_and_alone_gives_the_words(tmp_path):
    lm = unigrams(tmp_path / "lm", ONE=-1, TWO=-2, TOO=-0.5)
    assert Recognizer(recogniser(phones=True), lm=lm).transcribe(speak("ba ab bb")).text == "too one two"
    with pytest.warns(UserWarning, match=r"1 word\(s\) of the language model, such as CAB, cannot be written"):
        recognizer = Recognizer(recogniser(), lm=unigrams(tmp_path / "lm", ABBA=-1, BÉBÉ=-1, CAB=-1))
    assert recognizer.transcribe(speak("abéa bébé")).text == "ABBA BÉBÉ"
    with pytest.raises(ValueError, match="the words of the language model, such as X, cannot be written"):
        Recognizer(recogniser(), lm=unigrams(tmp_path / "lm", X=-1))


def test_a_lexicon_in_the_models_tokens_or_in_others():
    letters, own = Characters("ABen"), {"Mr": [("e", "n")]}
    assert spellings(letters, own) == {"Mr": [(4, 5)]}
    assert spellings(letters, {"B": [("B", "IY")], "EN": [("A",)], "x": [("A",)]}) == {
        "B": [(3,)],
        "EN": [(4, 5)],
        "x": [],
    }
    assert spellings(Phones(LEXICON), {"new": [("E", "A"), ("Z",)]}) == {"new": [(4, 2)]}

    pieces = Subwords.fit(["the cat sat on the mat", "that hat"] * 5, 14)
    search = choose_search(pieces, {word: [tuple(word)] for word in ("cat", "the", "mat")}, None, False, {})
    path = [token for id in pieces.encode("the cat the mat") for token in (id, 0)]
    assert texts(search(spoken(path, len(pieces))).words) == ["the", "cat", "the", "mat"]


def test_a_script_without_spaces_needs_none_between_words():
    tokens = Characters("中国人好")
    search = choose_search(tokens, {word: [tuple(word)] for word in ("中国", "人", "好")}, None, False, {})
    for text in "中国人好", "中国 人 好":
        assert texts(search(spoken(tokens.encode(text), len(tokens))).words) == ["中国", "人", "好"]


def test_options_that_would_do_nothing_are_refused(tmp_path):
    with pytest.raises(ValueError, match="beam is for beam search"):
        Recognizer(recogniser(), beam=5)
    with pytest.raises(ValueError, match="no effect without a language model"):
        Recognizer(recogniser(phones=True), lm_weight=1)
    with pytest.raises(ValueError, match="greedy search takes no"):
        Recognizer(recogniser(), greedy=True, lm=unigrams(tmp_path / "lm", a=-1))
    assert Recognizer(recogniser(phones=True), greedy=True).transcribe(speak("ab éé")).text == "one E_E"


def test_many_utterances_keep_their_order_and_a_bad_one_loses_no_other(tmp_path):
    whole = record(tmp_path / "whole.wav", "a.bb.é")
    (tmp_path / "bad.wav").write_text("not audio")
    inputs = [whole, tmp_path / "bad.wav", Utterance("part", whole, start=0.4, end=0.75, recording="r")]
    recognizer, errors = Recognizer(recogniser(bidirectional=True)), []
    first, part = recognizer.transcribe_all(inputs, errors.append)
    assert (first.text, part.text, part.recording, part.start, part.end) == ("abbé", "bb", "r", 0.4, 0.75)
    assert_times(part.words, [(2, 3)])
    assert ["bad.wav cannot be read as audio" in str(error) for error in errors] == [True]
    results = recognizer.transcribe_all(inputs)
    assert next(results) == first
    with pytest.raises(ValueError, match="cannot be read as audio"):
        next(results)


@pytest.mark.parametrize("seconds", [1.0, 4.0, 30.0])
def test_pieces_cover_all_speech_and_end_in_pauses(seconds):
    random = np.random.default_rng(0)
    lengths = np.stack([random.integers(20, 50, 400), random.choice([35, 40, 45, 300], 400)], 1).ravel()
    is_speech = np.repeat(np.arange(len(lengths)) % 2 == 0, lengths * 10)
    samples = np.float32(random.standard_normal(len(is_speech)) * np.where(is_speech, 0.1, 0.002))
    found = list(pieces(np.array_split(samples, 37), 1000, seconds))
    covered = np.zeros(len(samples), int)
    for start, piece in found:
        np.testing.assert_array_equal(piece, samples[start : start + len(piece)])
        assert len(piece) <= 1000 * seconds
        assert seconds == 1 or not (start and is_speech[start])
        covered[start : start + len(piece)] += 1
    assert (covered[is_speech] == 1).all()
    assert covered.max() == 1
    assert covered.mean() < 0.7  # the long pauses are left out
    assert [start for start, _ in pieces([samples], 1000, seconds)] == [start for start, _ in found]


@pytest.mark.parametrize("level", [0.0, 0.1])
def test_audio_with_no_pause_is_cut_all_the_same(level):
    samples = np.float32(level * np.random.default_rng(0).standard_normal(200_000))
    lengths = [len(piece.samples) for piece in pieces([samples], 1000, 5)]
    assert (sum(lengths), max(lengths, default=0) <= 5000) == (200_000 if level else 0, True)


def test_digital_silence_is_left_out_only_where_there_is_noise():
    random, zeros = np.random.default_rng(0), np.zeros(3000)
    speech, noise = 0.1 * random.standard_normal(4000), 0.002 * random.standard_normal(2000)

    def spans(*parts):
        return [(start, start + len(piece)) for start, piece in pieces([np.concatenate(parts)], 8000, 5)]

    assert spans(zeros) == spans(noise) == []
    assert spans(zeros, speech, zeros, speech) == [(0, 14000)]
    np.testing.assert_allclose(spans(speech, noise, zeros, speech), [(0, 6000), (9000, 13000)], atol=160)


def test_words_that_are_close_share_their_gap():
    words = [Word("a", 0.02, 0.1, 1), Word("b", 0.13, 0.2, 1), Word("c", 0.2, 0.3, 1), Word("d", 1, 1.1, 1)]
    assert [word[1:3] for word in widened(words, 0, 1.15)] == [(0, 0.12), (0.12, 0.2), (0.2, 0.4), (0.95, 1.15)]


def test_a_long_recording_takes_bounded_memory():
    recognizer, phrase = Recognizer(recogniser(phones=True, bidirectional=True), device="cpu"), speak("ab ba é ....")
    recognizer.transcribe(phrase)

    def peak(count):
        tracemalloc.start()
        transcript = recognizer.transcribe(iter([np.tile(phrase, 10)] * (count // 10)))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert transcript.text == " ".join(["one two three"] * count)
        assert transcript.words[-1].start == pytest.approx(
            (count - 1) * len(phrase) / RATE + span(6, 6)[0] - 0.05, abs=0.035
        )
        return most

    assert peak(900) < 1.2 * peak(300)


@pytest.mark.parametrize("phones", [False, True])
def test_a_stream_gives_words_as_they_come_whatever_the_pieces(device, phones):
    recognizer, samples = Recognizer(recogniser(phones), device=device), speak("ab é ab.......bb ab")
    live, results = recognizer.stream(), []
    for count in 1, 7, 300:
        early = [word for piece in np.array_split(samples, count) for word in live.push(piece)]
        results.append(early + live.finish())
        assert len(early) >= 3
    assert texts(results[0]) == texts(results[1]) == texts(results[2])
    np.testing.assert_allclose(*([word[1:] for word in words] for words in results[::2]), atol=1e-4)
    assert texts(results[0]) == ("one three one two one" if phones else "ab é ab bb ab").split()
    assert_times(results[0], [(0, 1), (3, 3), (5, 6), (14, 15), (17, 18)])
    assert recognizer.streams
    assert not Recognizer(recogniser(bidirectional=True), device=device).streams


def test_a_predictor_takes_samples_whole_or_in_pieces():
    predictor, samples = Predictor(recogniser(), "network"), speak("ab")[:-13]
    stream = predictor.stream()
    rows = [*map(stream.push, np.array_split(samples, 61)), stream.finish()]
    np.testing.assert_allclose(np.concatenate(rows), predictor(samples), atol=1e-4)


def test_alignment_gives_the_times_of_words_and_tokens(tmp_path, device):
    (tmp_path / "more.dic").write_text("four E B\n")
    recognizer = Recognizer(recogniser(phones=True), lexicon=tmp_path / "more.dic", device=device)
    transcript = recognizer.align(speak(".ab éb"), " ONE\tfour ")
    assert (texts(transcript.words), texts(transcript.tokens)) == (["ONE", "four"], ["A", "B", "E", "B"])
    assert_times(transcript.words, [(1, 2), (4, 5)])
    one, four = transcript.words
    first, second = (pytest.approx(span(letter, letter)[0], abs=0.035) for letter in (2, 5))
    edges = [(one.start, first), (first, one.end), (four.start, second), (second, four.end)]
    assert [token[1:3] for token in transcript.tokens] == edges
    assert recognizer.align(speak("a"), "").words == []
    for samples, text, message in [
        (speak("a"), "one five", "unknown word 'five'"),
        (speak("a"), "one " * 9, "26 tokens do not fit its 12 frames"),
        (speak("a")[:0], "three", "do not fit"),
    ]:
        with pytest.raises(UtteranceError, match=message):
            recognizer.align(samples, text)


def test_alignment_across_the_pieces_of_a_long_recording():
    phrase = "ab ba" + "." * 10
    words = Recognizer(recogniser()).align(speak(phrase * 20), "ab ba " * 20).words
    assert_times(words, [(15 * i + first, 15 * i + first + 1) for i in range(20) for first in (0, 3)])
