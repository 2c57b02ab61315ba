"""A language whose letters are tones, and a recogniser for it that is set by hand, so that every time is known."""

import numpy as np
import soundfile
import torch

import nerv_torch as nt
from nerv_torch.data.tokens import Characters, Phones
from nerv_torch.model import Model
from nerv_torch.model import graph as graphs

RATE, BINS = 8000, 12
PITCHES = {" ": 400, "a": 900, "b": 1600, "é": 2800}
TONE, GAP = 0.12, 0.06
LEXICON = {"one": [("A", "B")], "two": [("B", "A"), ("B", "B")], "too": [("B", "A")], "three": [("E",)]}


def speak(text, rate=RATE):
    """Letter `i` sounds from `GAP + i * (TONE + GAP)`. A full stop is silence."""
    times, gap = np.arange(round(TONE * rate)) / rate, np.zeros(round(GAP * rate))
    tones = (0.3 * np.sin(2 * np.pi * PITCHES.get(letter, 0) * times) for letter in text)
    return np.concatenate([gap, *(part for tone in tones for part in (tone, gap))], dtype=np.float32)


def span(first, last):
    """The seconds of the letters `first` to `last`."""
    return GAP + first * (TONE + GAP), (last + 1) * (TONE + GAP)


def record(path, text, rate=RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, speak(text, rate), rate)
    return path


def recogniser(phones=False, bidirectional=False):
    """A token's logit is the log energy at its pitch. An LSTM with no weights can keep it from streaming."""
    unused = {"type": "residual", "layers": [{"type": "lstm", "dim_out": BINS // 2, "bidirectional": True}]}
    layers = [
        {"type": "fbank", "dim_out": BINS},
        *[unused] * bidirectional,
        {"type": "stack", "length": 1, "stride": 2},
    ]
    graph = {"layers": [*layers, {"type": "affine", "id": "top", "dim_out": 5}, {"type": "ctc"}]}
    graph = graphs.complete(graph | {"axes": ["time", "tokens"]}, [RATE // 100, 1])
    params = nt.Network(graphs.build(graph), None, 1, 4, max_tokens=1).get_params()
    for param in params.values():
        param.trans.zero_()
    for token, letter in enumerate(PITCHES, 1):
        features, _ = nt.ops.fbank(torch.from_numpy(speak(letter))[None], sample_rate=RATE, num_bins=BINS)
        params["top_ltp"].trans[features[0, 10].argmax(), token] = 1
        params["top_bp"].trans[0, token] = 4 - features[0, 10].max()
    return Model(graph, params, tokens=Phones(LEXICON) if phones else Characters("abé"), sample_rate=RATE)
