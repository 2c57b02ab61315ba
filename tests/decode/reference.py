"""Random language models, and a search that tries every sentence."""

import itertools
import math

import numpy as np


def random_ngrams(random, words, order, marks=("<s>", "</s>"), density=0.4):
    """{words: (log10 probability, back-off weight)}. An n-gram's start and end need not be listed themselves."""
    ngrams = {}
    for n in range(1, order + 1):
        for ngram in itertools.product([*marks, *words], repeat=n):
            if n == 1 or (random.random() < density and "<s>" not in ngram[1:] and "</s>" not in ngram[:-1]):
                backoff = round(random.uniform(-1, 0.1), 3) if n < order and random.random() < 0.6 else 0
                ngrams[ngram] = round(random.uniform(-2.5, -0.5), 3), backoff
    return ngrams


def arpa_text(ngrams, order):
    orders = [[ngram for ngram in ngrams if len(ngram) == n] for n in range(1, order + 1)]
    lines = ["\\data\\", *(f"ngram {n}={len(listed)}" for n, listed in enumerate(orders, 1))]
    for n, listed in enumerate(orders, 1):
        lines += ["", f"\\{n}-grams:"]
        lines += [f"{ngrams[g][0]}\t{' '.join(g)}" + (f"\t{ngrams[g][1]}" if ngrams[g][1] else "") for g in listed]
    return "\n".join([*lines, "", "\\end\\", ""])


def sentence_log_prob(ngrams, sentence):
    """By the textbook's recursion."""

    def log10(history, word):
        if (*history, word) in ngrams:
            return ngrams[*history, word][0]
        return ngrams.get(history, (0, 0))[1] + log10(history[1:], word)

    start, end = ([mark] * ((mark,) in ngrams) for mark in ("<s>", "</s>"))
    words = [*start, *sentence, *end]
    return math.log(10) * sum(log10(tuple(words[:i]), words[i]) for i in range(len(start), len(words)))


def sentences(tokens, lexicon, separator):
    """Every way to read collapsed tokens as words."""
    if not tokens:
        yield ()
    elif tokens[0] == separator:
        yield from sentences(tokens[1:], lexicon, separator)
    for word, spellings in lexicon.items():
        for spelling in spellings:
            rest = tokens[len(spelling) :]
            if tokens[: len(spelling)] == tuple(spelling) and (separator is None or rest[:1] in ((), (separator,))):
                yield from ((word, *more) for more in sentences(rest, lexicon, separator))


def brute_force(log_probs, lexicon, blank, separator, sentence_score):
    """The score of every sentence that some path spells."""
    frames, classes = log_probs.shape
    paths = np.array(list(itertools.product(range(classes), repeat=frames)), int).reshape(classes**frames, frames)
    collapsed = {}
    for path, score in zip(paths.tolist(), log_probs[np.arange(frames), paths].sum(1, dtype=float), strict=True):
        tokens = tuple(token for token, _ in itertools.groupby(path) if token != blank)
        collapsed[tokens] = max(score, collapsed.get(tokens, -math.inf))
    scores = {}
    for tokens, score in collapsed.items():
        for sentence in sentences(tokens, lexicon, separator):
            scores[sentence] = max(score + sentence_score(sentence), scores.get(sentence, -math.inf))
    return scores
