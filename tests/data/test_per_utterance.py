"""Slots with one row for each utterance, and the batching of whole utterances."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nerv_torch import data
from nerv_torch.data.bucket_buffer import Shape, bucket_sizes
from nerv_torch.io import write_kaldi

LENGTHS = st.lists(st.integers(1, 12), min_size=1, max_size=30)


def numbered(lengths):
    """Every frame, and the utterance's vector and id, hold the utterance's number."""
    items = [{"id": at, "feats": np.full((n, 1), at, np.float32), "vector": [at, 0.5]} for at, n in enumerate(lengths)]
    return data.DatasetReader(items, per_utterance=["id", "vector"])


def frames_seen(batches):
    """Checks each valid frame against its sequence's row, and gives the utterances' numbers, one for each frame."""
    seen = []
    for batch in batches:
        valid = torch.arange(len(batch.reset))[:, None] < batch.lengths
        numbers = (batch.reset.cumsum(0) - batch.reset[0].long()).clamp(max=len(batch.slots["id"]) - 1)
        frames = batch.slots["feats"][..., 0][valid]
        assert frames.equal(batch.slots["id"].gather(0, numbers)[valid].float())
        assert frames.equal(batch.slots["vector"][..., 0].gather(0, numbers)[valid])
        seen += frames.long().tolist()
    return seen


@given(LENGTHS, st.integers(1, 4), st.sampled_from(["cut", "whole", "filled", "one each"]), st.integers(1, 2))
def test_each_sequence_of_a_chunk_has_its_row(lengths, streams, way, ranks):
    options = {"chunk_size": 5} if way == "cut" else {"whole": True, "fill": way == "filled"}
    options |= {"max_sequences": 1 if way == "one each" else None, "world_size": ranks, "buffer_size": 30}
    buffers = [data.SeqBuffer(numbered(lengths), batch_size=streams, rank=rank, **options) for rank in range(ranks)]
    assert np.bincount([n for buffer in buffers for n in frames_seen(buffer.epoch(1))]).tolist() == lengths


def test_a_shuffled_frame_has_its_utterances_row():
    for batch in data.FrmBuffer(numbered([3, 9, 4, 1]), batch_size=5):
        assert batch.slots["feats"][:, 0].tolist() == batch.slots["id"].tolist() == batch.slots["vector"][:, 0].tolist()


@given(LENGTHS, st.lists(st.integers(30, 500), max_size=3), st.integers(0, 9))
def test_buckets_give_every_frame_once_and_resume(lengths, outliers, start):
    lengths = lengths + outliers
    shapes = [Shape(max(1, 40 // size), size) for size in bucket_sizes(np.array(lengths))]
    buffer = data.BucketBuffer(numbered(lengths), shapes=shapes, fill=True)
    batches = list(buffer.epoch(3))
    assert len(batches) == buffer.batches(3)
    assert np.bincount(frames_seen(batches)).tolist() == lengths
    assert frames_seen(buffer.epoch(3, start)) == frames_seen(batches[start:])


def test_only_outliers_leave_the_first_bucket():
    assert bucket_sizes(np.array([50, 60, 5000])) == [60, 5000]
    assert bucket_sizes(np.array([*range(100, 300), 500, 700, 900, 9000])) == [500, 900, 9000]


def test_filling_leaves_little_padding():
    reader = numbered(np.random.default_rng(0).gamma(5, 50, 400).clip(60, 640).astype(int))
    buffer = data.SeqBuffer(reader, batch_size=8, whole=True, fill=True)
    assert reader.lengths.sum() > 0.8 * buffer.batches() * 8 * buffer.chunk_size


@pytest.fixture
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_kaldi("ark:feats.ark", {key: np.zeros((4, 2), np.float32) for key in ("a1", "a2", "b1")})
    (tmp_path / "utt2spk").write_text("a1 a\na2 a\nb1 b\n")
    return tmp_path


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_table_is_keyed_by_utterance_or_else_by_speaker(tables, newline):
    (tables / "vectors").write_text("a  [ 1 2 ]\na2  [ 3 4.5 ]\nb  [ 5 6 ]\n", newline=newline)
    (tables / "classes").write_text("a 1\nb\t0\n", newline=newline)
    vectors = {"ivector": "ark:vectors", "labels": "ark:classes"}
    reader = data.TableReader({"feats": "ark:feats.ark"}, per_utterance=vectors, utt2spk="utt2spk")
    assert [each["ivector"].tolist() for each in reader] == [[[1, 2]], [[3, 4.5]], [[5, 6]]]
    assert data.survey(reader, classes={"labels": 2}).class_counts["labels"].tolist() == [1, 2]


def test_kaldis_own_vectors(tables, kaldi):
    kaldi("printf 'a [ 1 2 ]\\nb [ 5 6.5 ]\\n' | copy-vector ark:- ark,scp:v.ark,v.scp")
    reader = data.TableReader({"feats": "ark:feats.ark"}, per_utterance={"ivector": "scp:v.scp"}, utt2spk="utt2spk")
    assert reader[2]["ivector"].tolist() == [[5, 6.5]]


def test_mistakes_are_named(tables):
    (tables / "vectors").write_text("a1  [ 1 2 ]\n")
    with pytest.raises(data.UtteranceError, match=r"a1: unequal lengths: .* belongs in per_utterance"):
        data.TableReader({"feats": "ark:feats.ark", "ivector": "ark:vectors"})[0]
    with pytest.raises(data.UtteranceError, match=r"a2: it is missing from .* utt2spk is needed"):
        data.TableReader({"feats": "ark:feats.ark"}, per_utterance={"ivector": "ark:vectors"})[1]
    with pytest.raises(data.UtteranceError, match="not one vector or one class id"):
        data.TableReader({"feats": "ark:feats.ark"}, per_utterance={"ivector": "ark:feats.ark"})[0]
