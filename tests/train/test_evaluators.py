import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from torch.nn.functional import one_hot

from nerv_torch.train.evaluators import EVALUATOR_TYPES

OPTIONS = {name: {"num_chunk_types": 2} if name == "chunk" else {} for name in EVALUATOR_TYPES}


def make(name, **options):
    return EVALUATOR_TYPES[name](**options)


def evaluate(name, output, labels, **options):
    evaluator = make(name, **options)
    evaluator.update(torch.as_tensor(output), torch.as_tensor(labels))
    return evaluator.result()


def on_sequences(name, classes, pairs, **options):
    """`pairs` holds each sequence's best classes and labels."""
    evaluator = make(name, **options)
    for best, labels in pairs:
        evaluator.update(one_hot(torch.tensor(best), classes).float()[:, None], torch.tensor(labels)[:, None])
    return evaluator.result()


def test_frame_error_with_ties_and_nan():
    output = [[3.0, 2, 1], [3, 2, 1], [3, 2, 1], [1, 1, 1], [math.nan, 0, 0]]
    labels = [0, 1, 2, 1, 0]
    assert evaluate("frame_error", output, labels) == {"frame_error": 4 / 5}
    assert evaluate("frame_error", output, labels, top_k=2) == {"top2_error": 2 / 5}
    assert evaluate("frame_error", output, one_hot(torch.tensor(labels)) * 0.9) == {"frame_error": 4 / 5}
    assert evaluate("frame_error", [[2.0], [-1.0], [1.0]], [[1.0], [0.0], [0.0]]) == {"frame_error": 1 / 3}


def test_weighted_sum():
    output = [[1.0, 2.0], [3.0, 4.0]]
    assert evaluate("sum", output, [0, 0]) == {"sum": 10, "mean": 5}
    assert evaluate("sum", output, [0.5, 2.0], weighted=True, column=1) == {"sum": 9, "mean": 3.6}


def test_precision_recall():
    output, labels = one_hot(torch.tensor([0, 0, 0, 1, 1, 2]), 5).float(), [0, 0, 1, 1, 2, 1]
    want = {"precision": 1 / 2, "recall": 1 / 3, "f1": 2 / 5}
    assert evaluate("precision_recall", output, labels, positive_label=1) == pytest.approx(want)
    assert evaluate("precision_recall", output, labels)["precision"] == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)
    assert evaluate("precision_recall", output, labels, average="micro")["f1"] == pytest.approx(1 / 2)


def test_auc_is_the_share_of_well_ordered_pairs_even_for_large_logits():
    margin, labels = (torch.randn(60) * 4).round() * 30, torch.randint(2, (60,))
    pairs = margin[labels == 1][:, None] - margin[labels == 0]
    want = {"auc": pytest.approx(float((pairs.sign() + 1).mean()) / 2)}
    assert evaluate("auc", torch.stack([-margin / 2, margin / 2], 1), labels) == want
    assert evaluate("auc", margin[:, None], labels) == want
    assert math.isnan(evaluate("auc", margin[:, None], labels * 0)["auc"])


def test_sequence_error():
    pairs = [([0, 1], [0, 1]), ([0, 1, 1], [0, 0, 0]), ([1], [1])]
    assert on_sequences("sequence_error", 2, pairs) == {"sequence_error": 1 / 3}


@pytest.mark.parametrize(
    ("scheme", "classes", "pairs", "right", "found", "true"),
    [
        ("IOB", 5, [([0, 1, 0, 4, 2, 3], [0, 1, 1, 4, 2, 3]), ([3, 1], [2, 4])], 2, 5, 3),
        ("IOE", 5, [([0, 1, 1, 4, 2], [0, 1, 0, 1, 2])], 2, 3, 3),
        ("IOBES", 9, [([3, 3, 0, 2, 8, 7], [3, 0, 1, 2, 8, 7])], 2, 4, 3),
        ("plain", 3, [([0, 0, 2, 1], [0, 0, 1, 1]), ([1], [1])], 2, 3, 3),
    ],
)
def test_chunks(scheme, classes, pairs, right, found, true):
    got = on_sequences("chunk", classes, pairs, num_chunk_types=2, scheme=scheme)
    assert list(got.values()) == pytest.approx([right / found, right / true, 2 * right / (found + true)])


def test_excluded_chunk_types_do_not_count():
    pairs = [([0, 1, 2, 2], [0, 1, 2, 3])]
    assert on_sequences("chunk", 5, pairs, num_chunk_types=2, excluded_chunk_types=[1])["chunk_f1"] == 1


def test_edit_distance_divides_by_the_references_length():
    pairs = [([0, 0, 3, 0, 1, 2], [0, 3, 3, 1, 1, 3]), ([2, 2], [2, 1]), ([3], [3])]  # 0012 for 01, and 2 for 21
    want = {"edit_distance": 3 / 4, "substitutions": 0, "deletions": 1 / 4, "insertions": 2 / 4}
    assert on_sequences("edit_distance", 4, pairs) == want
    assert on_sequences("edit_distance", 3, [([1, 0, 1], [1, 1, 0])], blank=0, aligned=False)["edit_distance"] == 0
    assert on_sequences("edit_distance", 3, [([1, 2], [1, 1])], blank=None)["edit_distance"] == 1


@pytest.mark.parametrize("name", EVALUATOR_TYPES)
@given(streams=st.lists(st.lists(st.integers(1, 7), max_size=3), min_size=1, max_size=3), chunk=st.integers(1, 5))
def test_chunked_streams_with_garbage_padding_equal_whole_sequences(name, streams, chunk):
    whole, chunked = make(name, **OPTIONS[name]), make(name, **OPTIONS[name])
    totals = torch.tensor([sum(stream) for stream in streams])
    shape = (int(totals.max()) + 1, len(streams))
    output, labels, reset = torch.full((*shape, 5), math.nan), torch.full(shape, -7), torch.ones(shape, dtype=bool)
    for b, stream in enumerate(streams):
        for begin, end in itertools.pairwise(itertools.accumulate(stream, initial=0)):
            labels[begin:end, b].random_(5)
            output[begin:end, b] = torch.randn(end - begin, 5) + 2 * one_hot(labels[begin:end, b], 5)
            reset[begin + 1 : end, b] = False
            whole.update(output[begin:end, b, None], labels[begin:end, b, None])
    for t in range(0, shape[0], chunk):
        batch = [part[t : t + chunk].clone() for part in (output, labels, reset)]
        chunked.update(batch[0], batch[1], (totals - t).clamp(0, chunk), batch[2])
        for buffer in batch:  # A network reuses its buffers.
            buffer.zero_()
    assert chunked.result() == pytest.approx(whole.result(), nan_ok=True)
    chunked.reset()
    assert chunked.result() == {}


def test_masked_frames_do_not_count_and_still_start_sequences():
    evaluator = make("sequence_error")
    best, reset = torch.tensor([1, 0, 1, 1, 1, 0]), torch.tensor([1, 0, 1, 0, 1, 0]).bool()
    for part in (slice(0, 3), slice(3, 6)):  # The second sequence starts, masked, in the first batch.
        output, starts = one_hot(best[part]).float()[:, None], reset[part, None]
        evaluator.update(output, torch.zeros(3, 1), None, starts, ~starts)
    assert evaluator.result() == {"sequence_error": 1 / 3}


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVALUATOR_TYPES)
def test_update_does_not_wait_for_the_gpu(name):
    batch = [torch.randn(6, 3, 5).bfloat16(), torch.randint(5, (6, 3)), torch.tensor([6, 0, 4]), torch.rand(6, 3) < 0.3]
    on_gpu = [part.cuda() for part in batch]
    evaluators = [EVALUATOR_TYPES[name](**OPTIONS[name]) for _ in range(2)]
    evaluators[0].update(*batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        evaluators[1].update(*on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for evaluator in evaluators:  # Scoring is host code, the same for both devices.
        evaluator.score = lambda frames: dict(enumerate(frames.values))
    assert evaluators[1].result() == pytest.approx(evaluators[0].result(), abs=1e-5)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"FrameError: label 3 is outside \[0, 3\)"):
        evaluate("frame_error", torch.zeros(2, 3), [0, 3])
    with pytest.raises(ValueError, match=r"labels \(3,\) do not fit the output \(2, 3\)"):
        evaluate("frame_error", torch.zeros(2, 3), [0, 1, 2])
    with pytest.raises(ValueError, match="SequenceError needs sequences"):
        evaluate("sequence_error", torch.zeros(2, 3), [0, 1])
    with pytest.raises(ValueError, match="5 classes, but the output has 4"):
        on_sequences("chunk", 4, [([0], [0])], num_chunk_types=2)
    with pytest.raises(ValueError, match="positive_label 3"):
        evaluate("auc", torch.zeros(2, 3), [0, 1], positive_label=3)


@pytest.mark.parametrize("seed", range(20))
def test_precision_recall_and_auc_equal_scikit_learns(seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randint(3, (5 + seed, 6), generator=generator).double()  # with ties, and classes that never occur
    labels = torch.cat([torch.arange(2), torch.randint(4, (3 + seed,), generator=generator)])
    for average, label in itertools.product(["macro", "micro"], [None, 1, 5]):
        wanted = metrics.precision_recall_fscore_support(
            labels, logits.argmax(1), labels=label and [label], average=average, zero_division=0
        )
        got = evaluate("precision_recall", logits, labels, positive_label=label, average=average)
        assert list(got.values()) == pytest.approx(wanted[:3])
    wanted = metrics.roc_auc_score(labels == 1, logits[:, 0])
    assert evaluate("auc", logits[:, :1], (labels == 1).long()) == pytest.approx({"auc": wanted})
