"""The ctc and crf layers on packed streams, against torch's CTC and a sum over paths on each utterance alone."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L

WIDTH, CLASSES, STEPS, STREAMS, MOST, TOKENS = 5, 4, 16, 3, 3, 4


def graph(loss, stride=1, weight=None):
    layers = [L.TDNNLayer("top", WIDTH, CLASSES, kernel=1, stride=stride), loss]
    layers += [L.CombinerLayer("weighted", 1, [weight])] if weight else []
    wires = [*L.chain(layers), ("<input>[2]", f"{loss.id}[2]")]
    return L.GraphLayer("net", layers, wires, axes=["time", "tokens" if loss.token_ports else "time"])


def network(root, device="cpu", precision="fp64", **options):
    return nt.Network(root, None, STREAMS, STEPS, device, precision, max_sequences=MOST, max_tokens=TOKENS, **options)


def pack(seed, longest=STEPS):
    """Each utterance's number in its stream, the stream, and its steps; then the lengths and resets."""
    draw, utterances = random.Random(seed), []
    lengths, reset = torch.zeros(STREAMS).long(), torch.zeros(STEPS, STREAMS).bool()
    for b in range(STREAMS):
        for s in range(draw.randint(0 if b else 1, MOST)):
            if (start := int(lengths[b])) < STEPS:
                lengths[b] += draw.randint(1, min(longest, STEPS - start))
                reset[start, b] = True
                utterances.append((s, b, slice(start, int(lengths[b]))))
    return utterances, lengths, reset


def ctc_batch(seed, stride):
    utterances, lengths, reset = pack(seed)
    tokens, targets = torch.randint(-5, 99, (TOKENS, MOST * STREAMS)), []  # spare places may hold anything
    for s, b, steps in utterances:
        count = random.Random(seed + s).randint(0, min(TOKENS, (len(range(STEPS)[steps][::stride]) + 1) // 2))
        targets.append(torch.randint(1, CLASSES, (count,)))
        tokens[:, s * STREAMS + b] = F.pad(targets[-1], (0, TOKENS - count), value=-1)
    return utterances, targets, [torch.randn(STEPS, STREAMS, WIDTH).double(), tokens], lengths, reset


def parameters(net):
    return {id: param.trans.double().requires_grad_() for id, param in net.get_params().items()}


def ctc_reference(w, x, target, stride):
    logits = x[::stride] @ w["top_ltp"] + w["top_bp"]
    return F.ctc_loss(logits.log_softmax(1)[:, None], target[None], [len(logits)], [len(target)], reduction="sum")


def crf_scores(emissions, transitions):
    """Of every path."""
    paths = torch.tensor(list(itertools.product(range(CLASSES), repeat=len(emissions))))
    scores = emissions.gather(1, paths.t()).sum(0) + transitions[0, paths[:, 0]] + transitions[1, paths[:, -1]]
    return paths, scores + transitions[2 + paths[:, :-1], paths[:, 1:]].sum(1)


@pytest.mark.parametrize("seed", range(6))
def test_ctc_equals_torchs_on_each_utterance(seed, device):
    stride, weight = 1 + seed % 3, [None, 0.3][seed % 2]
    net = network(graph(L.CTCLayer("ctc", CLASSES), stride, weight), device)
    utterances, targets, inputs, lengths, reset = ctc_batch(seed, stride)
    w, x = parameters(net), inputs[0].clone().requires_grad_()
    expected = torch.zeros(MOST, STREAMS, dtype=torch.float64)
    for (s, b, steps), target in zip(utterances, targets, strict=True):
        expected[s, b] = ctc_reference(w, x[steps, b], target, stride)
    (expected.sum() * (weight or 1)).backward()

    (losses,) = net.propagate(inputs, lengths, reset)
    assert_close(losses[..., 0].cpu(), expected.detach() * (weight or 1))
    assert_close(net.back_propagate()[0].cpu(), x.grad)
    for id, param in w.items():
        assert_close(net.weights[id].grad.cpu(), param.grad)
    totals = net.totals()["ctc"]
    assert totals.loss == pytest.approx(expected.sum().item())
    assert totals.frames == sum(len(range(STEPS)[steps][::stride]) for *_, steps in utterances)


@pytest.mark.parametrize("seed", range(4))
def test_crf_equals_a_sum_over_every_path(seed, device):
    stride, weight = 1 + seed // 2, [None, 0.3][seed % 2]
    net = network(graph(L.CRFLayer("crf", CLASSES), stride, weight), device)
    utterances, lengths, reset = pack(seed, longest=5)
    x, tags = torch.randn(STEPS, STREAMS, WIDTH).double(), torch.randint(CLASSES, (STEPS, STREAMS))
    w, expected, correct = parameters(net), torch.zeros(MOST, STREAMS, dtype=torch.float64), 0
    for s, b, steps in utterances:
        paths, scores = crf_scores(x[steps, b][::stride] @ w["top_ltp"] + w["top_bp"], w["crf_transitions"])
        given = tags[steps, b][::stride]
        expected[s, b] = scores.logsumexp(0) - scores[(paths == given).all(1)][0]
        correct += int((paths[scores.argmax()] == given).sum())
    (expected.sum() * (weight or 1)).backward()

    (losses,) = net.propagate([x, tags], lengths, reset)
    net.back_propagate()
    assert_close(losses[..., 0].cpu(), expected.detach() * (weight or 1))
    for id, param in w.items():
        assert_close(net.weights[id].grad.cpu(), param.grad)
    assert net.totals()["crf"][:2] == (pytest.approx(expected.sum().item()), correct)


@pytest.mark.parametrize("kind", [L.CTCLayer, L.CRFLayer])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("rule", [nt.SGD(0.05, 0.5), nt.Optimizer(torch.optim.AdamW, 0.05, clip_norm=1.0)])
def test_replayed_steps_follow_batches_of_other_layouts(kind, precision, rule, device):
    fused, plain = (network(graph(kind("loss", CLASSES), 2), device, precision) for _ in range(2))
    assert device == "cpu" or "one CUDA graph" in fused.describe()
    for seed in range(6):
        _, _, inputs, lengths, reset = ctc_batch(seed, 2)
        inputs[1] = inputs[1] if kind is L.CTCLayer else torch.randint(CLASSES, (STEPS, STREAMS))
        fused.train_step(inputs, rule, lengths, reset)
        plain.propagate(inputs, lengths, reset)
        plain.back_propagate()
        plain.update(rule)
    tolerance = 1e-4 if precision == "fp32" else 2e-2
    assert fused.totals()["loss"].loss == pytest.approx(plain.totals()["loss"].loss, rel=tolerance)
    assert_close(parameters(fused), parameters(plain), atol=tolerance, rtol=tolerance)


def test_inputs_filled_in_place_serve_again(device):
    net = network(graph(L.CTCLayer("ctc", CLASSES)), device).eval()
    _, _, inputs, lengths, reset = ctc_batch(1, 1)
    first = net.propagate(inputs, lengths, reset)
    for _ in range(3):
        assert_close(net.propagate(net.inputs, lengths, reset), first)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_a_target_that_cannot_fit_changes_no_weight(zero_infinity, device):
    net = network(graph(L.CTCLayer("ctc", CLASSES, zero_infinity=zero_infinity)), device)
    before, tokens = parameters(net), torch.full((TOKENS, MOST * STREAMS), -1)
    tokens[:2, 0] = 1
    net.train_step([torch.randn(STEPS, STREAMS, WIDTH), tokens], nt.SGD(0.1), torch.tensor([2, 0, 0]))
    assert net.totals()["ctc"].loss == (0 if zero_infinity else torch.inf)
    assert_close(parameters(net), before)


def test_layers_run_on_the_token_axis(device):
    layers = [L.EmbeddingLayer("embed", 1, 3, vocab_size=CLASSES), L.StackLayer("pair", 3, 2, stride=1, start=-1)]
    wires = [("<input>[1]", "<output>[2]"), ("<input>[2]", "embed[1]"), *L.chain(layers)[1:]]
    net = network(L.GraphLayer("net", layers, wires, dim_in=[WIDTH, 1], axes=["time", "tokens"]), device)
    table = parameters(net)["embed_ltp"].detach()
    for seed in range(2):
        utterances, targets, inputs, lengths, reset = ctc_batch(seed, 1)
        expected = torch.zeros(TOKENS, MOST * STREAMS, 6).double()
        for (s, b, _), target in zip(utterances, targets, strict=True):
            rows = F.pad(table[target], (0, 0, 1, 0))
            expected[: len(target), s * STREAMS + b] = torch.cat([rows[:-1], rows[1:]], 1)
        assert_close(net.propagate(inputs, lengths, reset)[0].cpu(), expected)


def test_mistakes_are_named():
    root = graph(L.CTCLayer("ctc", CLASSES))
    with pytest.raises(ValueError, match=r"ctc\[2\] takes transcripts, but <input>\[2\] is on the axis time"):
        network(L.GraphLayer("net", root.layers, root.connections))
    root = graph(L.SoftmaxCELayer("ce", CLASSES, compressed=True))
    with pytest.raises(ValueError, match=r"ce\[2\] reads <input>\[2\], on the axis tokens"):
        network(L.GraphLayer("net", root.layers, root.connections, axes=["time", "tokens"]))
    with pytest.raises(ValueError, match="blank must be one of its 4 classes"):
        L.CTCLayer("ctc", CLASSES, blank=4)
    net, x = network(graph(L.CTCLayer("ctc", CLASSES))), torch.randn(STEPS, STREAMS, WIDTH)
    with pytest.raises(ValueError, match=r"must be \[4, 9\] for \[max_tokens, max_sequences \* batch_size\]"):
        net.propagate([x, torch.ones(TOKENS, STREAMS).long()])
    with pytest.raises((RuntimeError, IndexError), match="label"):
        net.propagate([x, torch.full((TOKENS, MOST * STREAMS), CLASSES)])
