import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nerv_torch.data import (
    DataError,
    DatasetReader,
    Deltas,
    FrmBuffer,
    MixedReader,
    Normalize,
    Pipeline,
    Rearrange,
    SeqBuffer,
    Splice,
    TableReader,
)

LENGTHS = st.lists(st.integers(0, 25), min_size=1, max_size=20).filter(any)


def corpus(lengths, first=0):
    """A frame's label is its number in the corpus, and so is its first feature."""
    ids = np.split(first + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    return DatasetReader([(np.stack([part, np.sin(part)], 1).astype(np.float32), part) for part in ids])


def valid(batch):
    if batch.reset is None:
        return slice(None) if batch.lengths is None else batch.lengths.bool()
    steps = torch.arange(len(batch.reset), device=batch.reset.device)[:, None] < batch.lengths
    return steps if batch.mask is None else batch.mask


def used(batches):
    return [label for batch in batches for label in batch.slots["labels"][valid(batch)].tolist()]


def plain(batches):
    return [[b.slots["feats"].tolist(), used([b]), b.reset is None or b.reset.tolist(), b.frames] for b in batches]


BUFFERS = {
    "frames": FrmBuffer,
    "streams": lambda *args, **options: SeqBuffer(*args, chunk_size=4, **options),
    "delayed": lambda *args, **options: SeqBuffer(*args, chunk_size=4, target_delay=3, **options),
    "whole": lambda *args, **options: SeqBuffer(*args, whole=True, target_delay=1, **options),
}


@pytest.mark.parametrize("kind", BUFFERS)
@given(LENGTHS, st.integers(1, 4), st.integers(1, 80), st.integers(1, 3), st.booleans(), st.integers(0, 9))
def test_ranks_share_one_processes_batches_and_resume(kind, lengths, rows, pool, world, shuffle, start):
    def make(**options):
        transforms = {"feats": Pipeline([Splice(2)])}
        return BUFFERS[kind](corpus(lengths), transforms, buffer_size=pool, shuffle=shuffle, seed=5, **options)

    single = list(make(batch_size=rows * world).epoch(2))
    buffers = [make(batch_size=rows, rank=rank, world_size=world) for rank in range(world)]
    ranks = [list(buffer.epoch(2)) for buffer in buffers]
    assert sorted(used(single)) == sorted(used(sum(ranks, []))) == list(range(sum(lengths)))  # noqa: RUF017
    for buffer, batches in zip(buffers, ranks, strict=True):
        assert buffer.batches(2) == len(batches) == len(single)
        assert [batch.frames for batch in batches] == [len(used([batch])) for batch in batches]
        assert plain(buffer.epoch(2, start)) == plain(batches[start:])
    for whole, *parts in zip(single, *ranks, strict=True) if shuffle else ():
        for slot in "feats", "labels":
            joined = torch.cat([part.slots[slot] for part in parts], dim=int(kind != "frames"))
            assert torch.equal(joined[valid(whole)], whole.slots[slot][valid(whole)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "steps",
    [
        [],
        [Deltas(), Splice(3), Normalize(np.arange(42), np.arange(42) / 9)],
        [Splice(2), Rearrange(5), Normalize(np.arange(10), np.arange(10) / 9)],
        [Splice(offsets=[-4, 1]), Rearrange(2)],
    ],
)
@pytest.mark.parametrize("kind", ["frames", "streams"])
def test_batches_hold_the_transformed_utterances(device, kind, steps, dtype):
    reader, pipeline = corpus([1, 30, 2, 57, 9]), Pipeline(steps)
    expected = torch.tensor(np.concatenate([pipeline(slots["feats"]) for slots in reader]))
    tolerance = {"rtol": 2**-8 if dtype == torch.bfloat16 else 1e-6, "atol": 1e-5}
    for batch in list(
        BUFFERS[kind](reader, {"feats": pipeline}, batch_size=3, buffer_size=24, device=device, dtype=dtype)
    ):
        feats = batch.slots["feats"]
        assert (feats.dtype, feats.device.type) == (dtype, device)
        torch.testing.assert_close(feats[valid(batch)].float().cpu(), expected[used([batch])], **tolerance)


@given(LENGTHS, st.integers(1, 4), st.integers(1, 9), st.integers(0, 6), st.integers(1, 60), st.booleans())
def test_streams_hold_whole_utterances_with_delayed_targets(lengths, rows, chunk, delay, pool, whole):
    reader, chunk = corpus(lengths), chunk + whole * (max(lengths) + delay)
    streams = [[] for _ in range(rows)]
    for batch in SeqBuffer(
        reader, batch_size=rows, chunk_size=chunk, target_delay=delay, buffer_size=pool, whole=whole
    ):
        for row, stream in enumerate(streams):
            assert not (whole and batch.lengths[row]) or batch.reset[0, row]
            for t in range(batch.lengths[row]):
                if batch.reset[t, row]:
                    stream.append([])
                label = int(batch.slots["labels"][t, row]) if valid(batch)[t, row] else None
                stream[-1].append((int(batch.slots["feats"][t, row, 0]), label))
    ids = [slots["labels"].tolist() for slots in reader if len(slots["labels"])]
    expected = [list(zip(part + part[-1:] * delay, [None] * delay + part, strict=True)) for part in ids]
    assert sorted((run for stream in streams for run in stream), key=lambda run: run[0][0]) == expected


@pytest.mark.parametrize("kind", BUFFERS)
def test_every_epoch_has_a_new_order_across_the_corpus(kind):
    def order(epoch, seed):
        return used(BUFFERS[kind](corpus([5] * 200), batch_size=4, buffer_size=40, seed=seed).epoch(epoch))

    assert order(0, 0) == order(0, 0) != order(1, 0) != order(0, 1)
    assert max(order(0, 0)[:100]) > 500


def test_frames_are_shuffled_within_a_pool_or_else_in_order():
    reader = corpus([1000])
    lane = [batch.slots["labels"][0].item() for batch in FrmBuffer(reader, batch_size=4)]
    assert abs(np.corrcoef(lane, range(250))[0, 1]) < 0.2
    assert used(FrmBuffer(reader, batch_size=7, buffer_size=50, shuffle=False)) == list(range(1000))


def test_weights_repeat_or_sample_a_reader():
    buffer = FrmBuffer(MixedReader([corpus([2] * 10), corpus([1] * 400, 20)], [2, 0.5]), batch_size=16)
    first, second = (np.bincount(used(buffer.epoch(epoch)), minlength=420) for epoch in (0, 1))
    assert (first[:20].tolist(), first[20:].max()) == ([2] * 20, 1)
    assert 160 < first[20:].sum() < 240
    assert (first != second).any()


@pytest.mark.parametrize("delay", [0, 5])
def test_an4_is_padded_under_three_percent(data, delay):
    reader = TableReader({"labels": "ark:train/pdf.ark.gz"}, base=data / "an4")
    buffer = SeqBuffer(reader, batch_size=32, chunk_size=20, target_delay=delay, targets=["labels"])
    assert sum(batch.frames for batch in buffer) == 252_734
    assert max(1 - 252_734 / (buffer.batches(epoch) * 32 * 20) for epoch in range(20)) < 0.03


@pytest.mark.parametrize(("kind", "cells"), [("frames", (3,)), ("streams", (4, 3))])
def test_writes_into_given_row_padded_tensors(device, kind, cells):
    buffer = BUFFERS[kind](corpus([20, 7, 11]), batch_size=3, buffer_size=12, device=device)
    out = {"feats": torch.zeros(*cells, 8, device=device)[..., :2], "labels": torch.zeros(*cells, 1, device=device)}
    for given_, fresh in zip(buffer.epoch(out=out), buffer.epoch(), strict=True):
        assert given_.slots["feats"] is out["feats"]
        assert torch.equal(out["feats"], fresh.slots["feats"])
        assert torch.equal(out["labels"][..., 0].long(), fresh.slots["labels"])


def test_reading_stays_a_bounded_way_ahead_and_stops_with_the_epoch():
    reads = []

    class Logged:
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            reads.append(index)
            return np.zeros((10, 1))

    buffer, threads = FrmBuffer(DatasetReader(Logged()), batch_size=10, buffer_size=100), threading.active_count()
    reads.clear()
    batches = buffer.epoch()
    next(batches)
    batches.close()
    assert (len(reads), threading.active_count()) == (20, threads)


def test_a_readers_error_reaches_the_consumer():
    utterances = [np.zeros((5, 1))] * 9
    buffer = FrmBuffer(DatasetReader(utterances), batch_size=5, buffer_size=5)
    utterances[4] = np.zeros((6, 1))
    with pytest.raises(DataError, match="utterance 4: expected 5 frames"):
        list(buffer)
    with pytest.raises(DataError, match=r"utterance 4.*chunk_size of 5"):
        SeqBuffer(DatasetReader(utterances), batch_size=1, chunk_size=5, whole=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["frames", "delayed"])
def test_pools_are_not_overwritten_while_the_gpu_lags(kind):
    """The host runs far ahead of slow steps, on a stream of its own, over many small pools."""
    reader, transforms = corpus([37] * 300), {"feats": Pipeline([Splice(2)])}
    cpu, cuda = (BUFFERS[kind](reader, transforms, batch_size=16, buffer_size=256, device=d) for d in ("cpu", "cuda"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        seen = []
        for batch in cuda:
            torch.cuda._sleep(400_000)
            seen.append([batch.slots["feats"].clone(), batch.slots["labels"].clone()])
    torch.cuda.synchronize()
    for (feats, labels), batch in zip(seen, cpu, strict=True):
        assert torch.equal(feats.cpu(), batch.slots["feats"])
        assert torch.equal(labels.cpu(), batch.slots["labels"])


@pytest.mark.gpu
def test_the_reading_thread_does_not_break_a_graph_capture():
    buffer = FrmBuffer(corpus([50] * 400), batch_size=500, buffer_size=1000, device="cuda")
    out = {"labels": torch.zeros(500, dtype=torch.int64, device="cuda")}
    total = torch.zeros_like(out["labels"])
    for _ in buffer.epoch(out=out):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total += out["labels"]
            threading.Event().wait(0.005)  # the next pool is read during the capture
        graph.replay()
    assert total.sum().item() == sum(range(20_000))


def test_a_dataset_needs_its_reader():
    with pytest.raises(TypeError, match="DatasetReader"):
        FrmBuffer([(np.ones((2, 2)), np.zeros(2, int))], batch_size=1)


def test_a_delay_needs_a_target():
    with pytest.raises(ValueError, match="no slot to delay"):
        SeqBuffer(corpus([3]), batch_size=1, chunk_size=2, target_delay=1, targets=[])


@pytest.mark.parametrize("kind", ["frames", "streams"])
def test_an_utterance_that_spans_many_pools_is_read_once(kind):
    reader, reads = corpus([400, 3, 300, 500]), []
    buffer = BUFFERS[kind](reader, batch_size=2, buffer_size=16)
    load = reader.load
    reader.load = lambda index: reads.append(index) or load(index)
    assert sorted(used(buffer.epoch())) == list(range(1203))
    assert sorted(reads) == [0, 1, 2, 3]


class Jittered(TableReader):
    def load(self, index):
        return {slot: values + np.random.default_rng().integers(1000) for slot, values in super().load(index).items()}


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("case", ["small", "large", "subclass", "commands"])
def test_only_a_small_corpus_that_cannot_change_is_read_once(kind, case, tmp_path, monkeypatch):
    (tmp_path / "ids").write_text("".join(f"u{n} {' '.join(map(str, range(n, 2 * n)))}\n" for n in range(1, 9)))
    (tmp_path / "script").write_text("".join(f"u{n} echo {' 1' * n} |\n" for n in range(1, 9)))
    tables = {"feats": "ark:ids", "labels": "scp:script" if case == "commands" else "ark:ids"}
    reader = (Jittered if case == "subclass" else TableReader)(tables, base=tmp_path, commands="all")
    if case == "large":
        monkeypatch.setattr("nerv_torch.data.buffer.MOST_KEPT_BYTES", 1000)

    def make():
        return BUFFERS[kind](MixedReader([reader]).subset(range(8)), batch_size=2, buffer_size=16)

    buffer, expected, reads, features = make(), plain(make().epoch(2, 1)), [], reader.features
    list(buffer.epoch(1))
    monkeypatch.setattr(reader, "features", lambda *args: reads.append(args) or features(*args))
    assert (plain(buffer.epoch(2, 1)) == expected) == (case != "subclass")
    assert bool(reads) == (case != "small")
