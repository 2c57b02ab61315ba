"""CTC beam search with a lexicon and a trigram model, beside flashlight-text with KenLM, each on one thread.

The language, its text and the scores are generated. Both searches get the same ones, and the same beam and weights.
"""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nerv_torch import ops
from nerv_torch.decode import CtcSearch, LanguageModel, error_rates
from nerv_torch.decode.ctc_search import LM_WEIGHT, THRESHOLD, WORD_SCORE

from .harness import Bench

try:
    from flashlight.lib.text import decoder as flashlight
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary
except ImportError:
    flashlight = None

BLANK, SEPARATOR = 0, 1
UTTERANCES, SENTENCE = 20, 20
# The words, the length of the text that the model counts, and the classes. With many, they are subwords.
CASES = {
    "100 words, 30 letters": (100, 20_000, 30),
    "100,000 words, 30 letters": (100_000, 3_000_000, 30),
    "20,000 words, 1,000 subwords": (20_000, 500_000, 1000),
}


def _zipf(random: np.random.Generator, count: int, size: int) -> np.ndarray:
    return (count ** random.random(size) * (count + 1) / count).astype(int) - 1


def _lexicon(random: np.random.Generator, words: int, classes: int) -> list[tuple[int, ...]]:
    """Distinct spellings, the shortest for the commonest words."""
    spellings: dict[tuple[int, ...], None] = {}
    while len(spellings) < words:
        tokens = (2 + _zipf(random, classes - 2, 12 * words)).reshape(words, 12).tolist()
        lengths = 1 + random.binomial(11, 0.55 if classes < 100 else 0.12, words)
        spellings |= {tuple(row[:length]): None for row, length in zip(tokens, lengths, strict=True)}
    return sorted(list(spellings)[:words], key=len)


def _text(random: np.random.Generator, words: int, length: int) -> np.ndarray:
    """Word ids. Half are drawn from a few that suit the word before."""
    text, followers = _zipf(random, words, length), _zipf(random, words, 8 * words).reshape(words, 8)
    for phase in range(1, 4):
        at = np.arange(phase, length, 4)
        at = at[random.random(len(at)) < 2 / 3]
        text[at] = followers[text[at - 1], _zipf(random, 8, len(at))]
    return text


def _write_arpa(path: Path, text: np.ndarray, names: list[str]) -> int:
    """A trigram model with absolute discounting. Returns its number of n-grams."""
    words, discount = len(names), 0.7
    keys, counts = [np.arange(words)], [np.bincount(text, minlength=words) + 1]
    probs, backoffs = [counts[0] / counts[0].sum()], []
    for joined in text[:-1] * words + text[1:], (text[:-2] * words + text[1:-1]) * words + text[2:]:
        key, count = np.unique(joined, return_counts=True)
        history, suffix = (np.searchsorted(keys[-1], part) for part in (key // words, key % words ** len(keys)))
        total, kinds = (np.bincount(history, weights, len(keys[-1])) for weights in (count, None))
        backoffs.append(np.where(total > 0, discount * kinds / total.clip(1), 1))
        probs.append((count - discount) / total[history] + backoffs[-1][history] * probs[-1][suffix])
        keys.append(key)
    with path.open("w") as file:
        file.write("\\data\\\n" + "".join(f"ngram {n + 1}={len(key) + 3 * (n == 0)}\n" for n, key in enumerate(keys)))
        for n, (key, prob) in enumerate(zip(keys, probs, strict=True)):
            file.write(f"\n\\{n + 1}-grams:\n" + "-99\t<s>\t0\n-1.3\t</s>\n-7\t<unk>\n" * (n == 0))
            spelled = [np.array(names, object)[key // words**k % words] for k in range(n, -1, -1)]
            columns = [np.log10(prob).tolist(), *spelled, *(np.log10(b).tolist() for b in backoffs[n : n + 1])]
            form = "%.6f\t" + " ".join(["%s"] * (n + 1)) + "\t%.6f" * (n < 2) + "\n"
            file.writelines(map(form.__mod__, zip(*columns, strict=True)))
        file.write("\n\\end\\\n")
    return sum(map(len, keys)) + 3


def _scores(random: np.random.Generator, tokens: list[int], classes: int) -> torch.Tensor:
    """Log-probabilities with a spike for each token, of which about one in ten loses to another class."""
    path = np.concatenate([[token] * random.integers(1, 3) + [BLANK] * random.integers(1, 3) for token in tokens])
    logits = 2 * random.standard_normal((len(path), classes)) - math.log(classes / 30)
    logits[:, BLANK] += 4
    logits[np.arange(len(path)), path] += np.where(path == BLANK, 8, random.normal(10, 3, len(path)))
    return torch.tensor(logits, dtype=torch.float32).log_softmax(1)


def _flashlight(path: Path, lexicon: dict[str, list[int]], classes: int, has_separator: bool) -> Callable[..., Any]:
    """Loads the model and builds the tree. The result makes a search for a beam, which gives words."""
    names = [*lexicon, "<unk>"]
    dictionary = Dictionary()
    for name in names:
        dictionary.add_entry(name)
    lm, silence = KenLM(str(path), dictionary), SEPARATOR if has_separator else BLANK
    trie, start = flashlight.Trie(classes, silence), lm.start(False)
    for id, spelling in enumerate(lexicon.values()):
        trie.insert(spelling + [SEPARATOR] * has_separator, id, lm.score(start, id)[1])
    trie.smear(flashlight.SmearingMode.MAX)

    def with_beam(beam: int) -> Callable[[torch.Tensor], list[str]]:
        weight, ctc = LM_WEIGHT * math.log(10), flashlight.CriterionType.CTC
        # Of the subwords it tries only each frame's best, which makes it faster.
        options = flashlight.LexiconDecoderOptions(beam, 50, THRESHOLD, weight, WORD_SCORE, -math.inf, 0, False, ctc)
        decoder = flashlight.LexiconDecoder(options, trie, lm, silence, BLANK, len(lexicon), [], False)
        return lambda x: [names[id] for id in decoder.decode(x.data_ptr(), *x.shape)[0].words if id >= 0]

    return with_beam


def _timed(work: Callable[[], Any], repeats: int = 1) -> tuple[Any, float]:
    spans = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        spans.append(time.perf_counter() - start)
    return result, min(spans)


def _case(bench: Bench, name: str, folder: Path) -> None:
    (words, length, classes), random = CASES[name], np.random.default_rng(bench.seed)
    has_separator = classes < 100
    spellings = _lexicon(random, words, classes)
    lexicon = {"".join(f"{token:x}." for token in spelling)[:-1]: list(spelling) for spelling in spellings}
    names, text = list(lexicon), _text(random, words, length + UTTERANCES * SENTENCE)
    ngrams = _write_arpa(path := folder / "lm.arpa", text[:length], names)
    sentences = [[names[id] for id in ids] for ids in text[length:].reshape(UTTERANCES, SENTENCE)]

    def spell(sentence: list[str]) -> list[int]:
        return [token for word in sentence for token in lexicon[word] + [SEPARATOR] * has_separator]

    utterances = [_scores(random, spell(sentence), classes) for sentence in sentences]

    def score(sentence: list[str], x: torch.Tensor) -> float:
        """Of the best path for these words, by a forced alignment in float64."""
        tokens = spell(sentence)
        _, acoustic = ops.ctc_align(x[:, None].double(), torch.tensor([tokens]), [len(x)], [len(tokens)])
        return float(acoustic) + LM_WEIGHT * lm.log_probability(sentence) + WORD_SCORE * len(sentence)

    def error_rate(found: list[list[str]]) -> float:
        return error_rates(*({str(i): " ".join(s) for i, s in enumerate(x)} for x in (sentences, found))).words.rate

    def ours(beam: int) -> CtcSearch:
        return CtcSearch(choices, classes, separator=SEPARATOR if has_separator else None, lm=lm, beam=beam)

    bench.table("Loading an ARPA trigram model and a lexicon for CTC search (seconds)")
    choices = {word: [spelling] for word, spelling in lexicon.items()}
    lm, seconds = _timed(lambda: LanguageModel.load(path))
    seconds += _timed(lambda: ours(10))[1]
    peer, peer_seconds = _timed(lambda: flashlight and _flashlight(path, lexicon, classes, has_separator))
    more = {"n-grams": ngrams, "file MB": path.stat().st_size / 1e6}
    bench.row(name, seconds, {"flashlight-text": peer_seconds} if peer else {}, more=more)

    bench.table("CTC beam search on one thread (microseconds a frame)")
    per_frame = 1e6 / sum(map(len, utterances))
    for beam in 20, 100, 500:
        found, seconds = _timed(lambda search=ours(beam): list(map(search, utterances)), 3)  # noqa: B008
        found = [[word.text for word in hypothesis.words] for hypothesis in found]
        peers, more = {}, {"our WER": error_rate(found)}
        if peer:
            theirs, peer_seconds = _timed(lambda search=peer(beam): list(map(search, utterances)), 2)  # noqa: B008
            gains = np.array([score(a, x) - score(b, x) for a, b, x in zip(found, theirs, utterances, strict=True)])
            counts = (gains > 1e-3).sum(), (abs(gains) <= 1e-3).sum(), (gains < -1e-3).sum()
            peers["flashlight-text"] = peer_seconds * per_frame
            more |= {"its WER": error_rate(theirs), "ours better, same, worse": "{}, {}, {}".format(*counts)}
        bench.row(f"{name}, beam {beam}", seconds * per_frame, peers, target=2, more=more)


def run(bench: Bench) -> None:
    for name in filter(bench.wants, CASES):
        with tempfile.TemporaryDirectory() as folder, bench.alone():
            _case(bench, name, Path(folder))
