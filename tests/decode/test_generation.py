import collections
import dataclasses
import itertools
import math
import random

import pytest
import torch
from torch import nn

from nerv_torch.decode import beam_search, replay

BOS, EOS = 0, 1


class Model(nn.Module):
    """Each token's probability depends on the whole path and on its source."""

    def __init__(self, tokens, device="cpu"):
        super().__init__()
        self.table, self.cell, self.top = nn.Embedding(tokens, 6), nn.GRUCell(6, 6), nn.Linear(6, tokens)
        self.to(device, torch.float64).requires_grad_(False)

    def forward(self, ids, h):
        h = self.cell(self.table(ids), h)
        return (4 * self.top(h)).log_softmax(1), h

    def states(self, count):
        return torch.randn(count, 6, dtype=torch.float64, device=self.top.weight.device)


def by_definition(step, h, beam, max_length, results=1, length_penalty=0, eos=EOS, allows=lambda path: True):
    """One source, one path at a time, and to the very end. With no `beam` it tries every path."""
    live, finished = [([], 0.0, h[None])], []
    for length in range(1, max_length + 1):
        extended = []
        for path, score, state in live:
            log_probs, state = step(torch.tensor([BOS, *path][-1:], device=h.device), state)
            for token, log_prob in enumerate(log_probs[0].tolist()):
                if log_prob == -math.inf or not allows([*path, token]):
                    continue
                if token == eos or length == max_length:
                    finished.append(([*path, token], (score + log_prob) / length**length_penalty))
                else:
                    extended.append(([*path, token], score + log_prob, state))
        live = sorted(extended, key=lambda path: -path[1])[:beam]
    return sorted(finished, key=lambda path: -path[1])[:results]


def assert_same(found, expected):
    assert [[ids for ids, _ in source] for source in found] == [[ids for ids, _ in source] for source in expected]
    scores = [[score for source in side for _, score in source] for side in (found, expected)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-9)


@pytest.fixture
def replays(monkeypatch):
    """Counts the steps that ran as a CUDA graph. Capture begins as early as it can."""
    count, original = collections.Counter(), replay._Graph.replay
    monkeypatch.setattr(replay, "STEPS_BEFORE_CAPTURE", 0)
    monkeypatch.setattr(replay, "_records", {})
    monkeypatch.setattr(replay._Graph, "replay", lambda graph: count.update(["steps"]) or original(graph))
    return count


@pytest.mark.parametrize("length_penalty", [0, 1, -0.5])
def test_a_wide_beam_finds_what_brute_force_does(length_penalty, device):
    model, options = Model(4, device), {"max_length": 5, "results": 7, "length_penalty": length_penalty}
    h = model.states(3)
    found = beam_search(model, h, bos=BOS, eos=EOS, beam=3**4, **options)
    assert_same(found, [by_definition(model, row, None, **options) for row in h])


@pytest.mark.parametrize("seed", range(24))
def test_any_beam_follows_the_definition(seed, device, replays):
    rng = random.Random(seed)
    model = Model(rng.choice([2, 3, 9, 300, 1000]), device)
    model.top.bias[EOS] += rng.choice([-1, 0, 1])
    options = {"beam": rng.choice([1, 2, 5]), "max_length": rng.choice([1, 2, 9]), "results": rng.choice([1, 3, 8])}
    options |= {"length_penalty": rng.choice([0, 0, 0.7, 2]), "eos": rng.choice([EOS, EOS, BOS, None])}
    for _ in range(2):
        h = model.states(1 + seed % 3)
        assert_same(beam_search(model, h, bos=BOS, **options), [by_definition(model, row, **options) for row in h])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_ties_go_to_the_first_path_and_token(dtype, device):
    def step(ids, state):
        return torch.full((700, len(ids)), -1.0, dtype=dtype, device=device).T, state

    (found,) = beam_search(step, torch.zeros(1, device=device), bos=0, eos=None, beam=3, max_length=3, results=4)
    assert found == [([0, 0, token], -3.0) for token in range(4)]


def test_it_stops_when_no_live_path_can_win(device):
    calls = []

    def step(ids, count):
        calls.append(len(ids))
        probabilities = torch.where(
            count[:, None] > 0, *torch.tensor([[0.9, 0.01, 0.09], [0.1, 0.9, 0]], device=device)
        )
        return probabilities.log(), count - 1

    found = beam_search(step, torch.tensor([0, 12], device=device), bos=BOS, eos=EOS, beam=2, max_length=1000)
    assert [ids for ((ids, _),) in found] == [[EOS], [0] * 12 + [EOS]]
    assert calls == [4] * (13 + (device == "cuda"))


def test_the_hook_restricts_candidates(device, replays):
    def never_twice_and_not_short(log_probs, paths, lengths):
        tokens = torch.arange(log_probs.shape[1], device=device)
        return (paths[:, :, None] != tokens).all(1) & ((tokens != EOS) | (lengths[:, None] >= 4))

    def allows(path):
        return len(set(path)) == len(path) and (path[-1] != EOS or len(path) > 4)

    model, options = Model(7, device), {"beam": 3, "max_length": 9, "results": 3}
    h = model.states(2)
    found = beam_search(model, h, bos=BOS, eos=EOS, restrict=never_twice_and_not_short, **options)
    assert_same(found, [by_definition(model, row, allows=allows, **options) for row in h])
    assert bool(replays) == (device == "cuda")
    assert beam_search(model, h, bos=BOS, eos=EOS, restrict=lambda scores, *_: scores > 0, **options) == [[], []]


def test_samples_follow_the_model(device):
    model, draws = Model(3, device), 20000
    h = model.states(2)
    for temperature in 1, 3:

        def tempered(ids, h, temperature=temperature):
            log_probs, h = model(ids, h)
            return (log_probs / temperature).log_softmax(1), h

        options = {"beam": draws, "results": draws, "max_length": 3, "sample": True, "temperature": temperature}
        for row, found in zip(h, beam_search(model, h, bos=BOS, eos=EOS, **options), strict=True):
            counts = collections.Counter(tuple(ids) for ids, _ in found)
            for ids, log_prob in by_definition(tempered, row, None, 3, 99):
                assert (
                    abs(counts[tuple(ids)] - draws * math.exp(log_prob)) < 4.5 * (draws * math.exp(log_prob)) ** 0.5 + 2
                )
            exact = {tuple(ids): score for ids, score in by_definition(model, row, None, 3, 99)}
            assert {tuple(ids): score for ids, score in found} == pytest.approx({ids: exact[ids] for ids in counts})
            assert all(a[1] >= b[1] for a, b in itertools.pairwise(found))


def test_samples_follow_the_seed_and_are_greedy_at_temperature_0(device, replays):
    model, options = Model(9, device), {"bos": BOS, "eos": None, "beam": 2, "max_length": 12, "sample": True}
    h, runs = model.states(1), []
    for seed in 0, 1, 0:
        torch.manual_seed(seed)
        runs.append(beam_search(model, h, results=2, **options))
    assert runs[0] == runs[2] != runs[1]
    assert bool(replays) == (device == "cuda")
    assert_same(beam_search(model, h, temperature=0, **options), [by_definition(model, h[0], 1, 12, eos=None)])


@dataclasses.dataclass
class Cache:
    tokens: torch.Tensor
    steps: int


def test_a_state_may_nest_and_grow_and_each_source_has_its_own_start(device, replays):
    model = Model(5, device)
    h = model.states(2)

    def from_scratch(ids, state, static):
        tokens, h = torch.cat([state["cache"].tokens, ids[:, None]], 1), static[0]
        assert tokens.shape[1] == state["cache"].steps + 1
        for column in tokens.T:
            log_probs, h = model(column, h)
        return log_probs, {"cache": Cache(tokens, tokens.shape[1]), "more": [None, state["more"][1] + 1]}

    state = {"cache": Cache(h.new_zeros(2, 0).long(), 0), "more": ["text", h.new_zeros(())]}
    options = {"eos": None, "beam": 3, "max_length": 7, "results": 2}
    found = beam_search(from_scratch, state, static=([h],), bos=[3, 4], **options)
    assert_same(found, [beam_search(model, h[i : i + 1], bos=3 + i, cuda_graph=False, **options)[0] for i in range(2)])
    assert not replays


def test_nan_reaches_its_own_source_alone(device):
    model, options = Model(5, device), {"bos": BOS, "eos": EOS, "beam": 2, "max_length": 4}
    h = model.states(2)
    clean = beam_search(model, h, **options)
    h[0] = math.nan
    spoilt = beam_search(model, h, **options)
    assert math.isnan(spoilt[0][0][1])
    assert spoilt[1] == clean[1]


def test_no_state_is_one_source_and_no_source_has_no_results():
    bigrams = torch.tensor([[0.1, 0.2, 0.7], [1, 0, 0], [0.2, 0.8, 0]]).log()
    options = {"bos": BOS, "eos": EOS, "beam": 2, "max_length": 4}
    assert beam_search(lambda ids, _: (bigrams[ids], None), None, **options) == [
        [([2, 1], pytest.approx(math.log(0.56)))]
    ]
    assert beam_search(Model(3), torch.zeros(0, 6), **options) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beam": 0}, "beam must be at least 1"),
        ({"max_length": 0}, "max_length must be at least 1"),
        ({"eos": 5}, "eos is 5, but there are 5 tokens"),
        ({"eos": -1}, "eos must be an id"),
        ({"bos": torch.zeros(3).long()}, "must be 2 throughout"),
        ({"bos": 0.5}, "bos must be an id"),
        ({"temperature": 2}, "needs sample=True"),
        ({"sample": True, "results": 3}, "cannot give results=3"),
        ({"length_penalty": math.nan}, "must be finite"),
        ({"restrict": lambda log_probs, *_: log_probs}, "must return a bool tensor"),
        ({"step": lambda ids, h: h}, r"must return \(log-probabilities, state\)"),
        ({"step": lambda ids, h: (h[None], h)}, r"must be floats \[4, tokens\]"),
        ({"step": lambda ids, h: (h, h[None])}, r"must be 4 throughout, got shapes \[\[1, 4, 6\]\]"),
        ({"state": object()}, "cannot be reordered"),
    ],
)
def test_bad_arguments_are_named(change, message):
    model = Model(5)
    arguments = {"step": model, "state": model.states(2), "bos": BOS, "eos": EOS, "beam": 2, "max_length": 3} | change
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        beam_search(**arguments)


LONG = {"bos": BOS, "eos": None, "beam": 3, "max_length": 12, "results": 2}


@pytest.mark.gpu
def test_a_graph_serves_later_searches_and_follows_every_change(replays):
    model, scale = Model(9, "cuda"), 1.0

    def step(ids, h):
        log_probs, h = model(ids, h)
        return log_probs * scale, h

    def replayed_steps():
        h = model.states(4)
        replays.clear()
        assert_same(beam_search(step, h, **LONG), beam_search(step, h, cuda_graph=False, **LONG))
        return replays["steps"]

    assert [replayed_steps(), replayed_steps()] == [9, 12]
    model.top.weight.mul_(-1)
    assert replayed_steps() == 12
    scale = 2.0
    assert replayed_steps() == 9
    model.top.weight.data = model.top.weight.data + 1
    assert replayed_steps() == 9


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind", ["counter", "item", "list", "literal", "mask", "scalar", "cpu_state", "table", "in_place"]
)
def test_only_a_step_that_a_graph_repeats_is_replayed(kind, replays):
    model, seen, table = Model(9, "cuda"), [], torch.randn(9, 6, device="cuda")

    def step(ids, state):
        h, count = state
        match kind:
            case "counter":
                seen.append(0)
                h = h + len(seen)
            case "item":
                h = h / h.abs().max().item()
            case "list":
                h = h + sum(ids.tolist())
            case "literal":
                h = h + torch.tensor([0.5], device="cuda")
            case "mask":
                h = h + h[h > 0].sum()
            case "scalar":
                h[torch.arange(2, device="cuda"), ids[:2] % 6] = 1.0
            case "cpu_state":
                h, count = h + count, count + 1
            case "table":
                h = h + table[ids]
            case "in_place":
                h.mul_(count.add_(1))
        log_probs, h = model(ids, h)
        return log_probs, (h, count)

    state = model.states(2), torch.zeros((), device="cpu" if kind == "cpu_state" else "cuda")
    expected = beam_search(step, state, cuda_graph=False, **LONG)
    for _ in range(2):
        seen.clear()
        assert_same(beam_search(step, state, **LONG), expected)
    assert kind == "scalar" or bool(replays) == (kind in ("table", "in_place"))


@pytest.mark.gpu
def test_a_failed_capture_falls_back(replays, monkeypatch):
    model = Model(9, "cuda")
    monkeypatch.setattr(replay, "_needs_host", lambda *_: False)

    def step(ids, h):
        return model(ids, h + torch.ones(6).to(h.device))

    h = model.states(2)
    assert_same(beam_search(step, h, **LONG), beam_search(step, h, cuda_graph=False, **LONG))
    assert not replays
    assert torch.rand(3, device="cuda").isfinite().all()


@pytest.mark.gpu
def test_a_graph_outlives_autocast_and_inference_mode(replays):
    model = Model(9, "cuda").float().requires_grad_()
    h = model.states(2).float()
    for mode in torch.inference_mode, torch.enable_grad, torch.inference_mode:
        model.top.weight.data.neg_()
        with mode(), torch.autocast("cuda", torch.float16):
            assert_same(beam_search(model, h, **LONG), beam_search(model, h, cuda_graph=False, **LONG))
    assert replays["steps"] > 12
