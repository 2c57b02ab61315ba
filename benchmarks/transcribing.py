"""From samples to words on one CPU thread, beside onnxruntime, which runs the same model's ONNX graph.

The weights and the audio are random, so the search is greedy; `search` times the beam search.
"""

from __future__ import annotations

import string
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nerv_torch import Network
from nerv_torch.data.tokens import Characters
from nerv_torch.decode import greedy_search
from nerv_torch.infer import Predictor, Recognizer
from nerv_torch.model import Model
from nerv_torch.model import graph as graphs

from .harness import Bench

try:
    import onnxruntime

    from nerv_torch.model.onnx import to_onnx
except ImportError:
    onnxruntime = None

RATE = 16000
# The width of the convolutions, and the LSTM's width, levels and whether it runs both ways.
MODELS = {
    "2 x 128 BiLSTM": (256, 128, 2, True),
    "5 x 512 BiLSTM": (512, 512, 5, True),
    "2 x 256 streaming": (256, 256, 2, False),
}


def _model(width: int, cells: int, levels: int, bidirectional: bool) -> Model:
    after = [{"type": "relu"}, {"type": "layer_norm"}]
    layers = [
        *({"type": "fbank"}, {"type": "cmvn", "causal": not bidirectional}),
        *({"type": "tdnn", "dim_out": width, "kernel": 5, "stride": 3}, *after),
        {"repeat": 3, "type": "residual", "layers": [{"type": "tdnn", "dim_out": width}, *after]},
        {"type": "lstm", "dim_out": cells, "num_layers": levels, "bidirectional": bidirectional, "peepholes": False},
        *({"type": "affine", "dim_out": 28}, {"type": "ctc"}),
    ]
    graph = graphs.complete({"layers": layers, "axes": ["time", "tokens"]}, [RATE // 100, 1])
    params = Network(graphs.build(graph), None, 1, 4, "cpu", max_tokens=1).get_params()
    return Model(graph, params, tokens=Characters(string.ascii_lowercase), sample_rate=RATE)


def _onnxruntime(model: Model) -> Callable[[list[np.ndarray]], np.ndarray]:
    """From an utterance's pieces to its logits."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString(), options)
    states = session.get_inputs()[2:]

    def run(pieces: list[np.ndarray]) -> np.ndarray:
        feed = {x.name: np.zeros([1, *x.shape[1:]], np.int64 if x.name == "position" else np.float32) for x in states}
        rows = []
        for number, piece in enumerate(pieces, 1):
            more = {"more": np.array([number < len(pieces)], np.int64)} if states else {}
            output, *after = session.run(None, {"audio": piece[None], **more, **feed})
            feed = dict(zip(feed, after, strict=True))
            rows.append(output[0])
        return np.concatenate(rows)

    return run


def _cases(bench: Bench, name: str) -> None:
    model, random = _model(*MODELS[name]), np.random.default_rng(bench.seed)
    recognizer, peer = Recognizer(model, device="cpu"), onnxruntime and _onnxruntime(model)

    def noise(seconds: float) -> np.ndarray:
        return 0.1 * random.standard_normal(round(seconds * RATE), np.float32)

    def row(case: str, utterances: list[list[np.ndarray]], ours: Callable[[], Any]) -> None:
        seconds = sum(len(piece) for pieces in utterances for piece in pieces) / RATE
        spans = {"ours": bench.once(ours, 2)}
        spans |= {"onnxruntime": bench.once(lambda: [greedy_search(peer(x)) for x in utterances], 2)} if peer else {}
        more = {f"{who}, times real time": 1e6 * seconds / span for who, span in spans.items()}
        costs = {who: span / 1e3 / seconds for who, span in spans.items()}
        bench.row(f"{name}, {case}", costs.pop("ours"), costs, more=more)

    one, many, long = noise(4.3), list(map(noise, random.uniform(1, 8, 40))), noise(180)
    exact = torch.tensor(Predictor(model, "network", device="cpu", precision="fp64")(one))
    bench.check(name, torch.tensor(Predictor(model, "network", device="cpu")(one)), exact, 1e-4)
    if peer:
        bench.check(f"{name} in onnxruntime", torch.tensor(peer([one])), exact, 1e-4)
    row("one utterance of 4 s", [[one]], lambda: recognizer.transcribe(one))
    row("40 utterances of 1 to 8 s", [[x] for x in many], lambda: list(recognizer.transcribe_all(many)))
    row("3 minutes", [[long]], lambda: recognizer.transcribe(long))
    if recognizer.streams:
        live = recognizer.stream()
        for seconds in 0.08, 2:
            pieces = np.split(noise(20), round(20 / seconds))
            row(
                f"live, {seconds} s at a time", [pieces], lambda pieces=pieces: [*map(live.push, pieces), live.finish()]
            )


def run(bench: Bench) -> None:
    bench.table("Transcribing on one CPU thread (milliseconds for a second of audio)")
    torch.set_num_threads(1)
    for name in filter(bench.wants, MODELS):
        _cases(bench, name)
