import numpy as np
import pytest
import torch

from nerv_torch.data import (
    Cmvn,
    CorpusError,
    DataError,
    DatasetReader,
    MixedReader,
    Pipeline,
    TableReader,
    TextReader,
    survey,
)
from nerv_torch.io import FormatError, Posterior, write_htk, write_kaldi
from nerv_torch.io.streams import FilePool

RANDOM = np.random.default_rng(0)
FEATS = {f"s{i // 2}-{i}": RANDOM.standard_normal((3 + i, 2), np.float32) for i in range(6)}
LABELS = {key: np.arange(len(x), dtype=np.int32) % 3 for key, x in FEATS.items()}


def plain(reader):
    return [[values.tolist() for values in slots.values()] for slots in reader]


EXPECTED = plain({"feats": FEATS[key], "labels": LABELS[key]} for key in FEATS)


@pytest.fixture(autouse=True)
def _corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_kaldi("ark,scp:feats.ark,feats.scp", FEATS)
    write_kaldi("ark:ali.gz", reversed(LABELS.items()))
    write_kaldi("ark,t:ali.txt", reversed(LABELS.items()))
    (tmp_path / "utt2spk").write_text("".join(f"{key} {key[:2]}\n" for key in FEATS))


@pytest.mark.parametrize("feats", ["scp:feats.scp", "ark:feats.ark", "ark:cat feats.ark |", "scp:cat feats.scp |"])
@pytest.mark.parametrize("labels", ["ark:ali.gz", "ark:ali.txt", "ark:gunzip -c ali.gz |"])
def test_tables_join_by_key(tmp_path, monkeypatch, feats, labels):
    monkeypatch.chdir("/")
    reader = TableReader({"feats": feats, "labels": labels}, base=tmp_path)
    assert (reader.keys, plain(reader), reader.lengths.tolist()) == (list(FEATS), EXPECTED, [3, 4, 5, 6, 7, 8])


def test_more_archives_than_stay_open(tmp_path, monkeypatch):
    monkeypatch.setattr(FilePool, "CAPACITY", 2)
    for key, x in FEATS.items():
        write_kaldi(f"ark,scp:{key}.ark,{key}.list", {key: x})
    assert plain(TableReader({"feats": "scp:cat s*.list |", "labels": "ark:ali.gz"})) == EXPECTED


def test_htk_and_mlf(tmp_path):
    (tmp_path / "mfc").mkdir()
    entries = ["#!MLF!#"]
    for key, x in FEATS.items():
        write_htk(f"mfc/{key}.mfc", x)
        entries += [f'"*/{key}.lab"', *(f"{t}00000 {t + 1}00000 {'abc'[y]}" for t, y in enumerate(LABELS[key])), "."]
    (tmp_path / "a.mlf").write_text("\n".join(entries))
    (tmp_path / "states").write_text("a\nb\nc\n")
    (tmp_path / "list").write_text("".join(f"mfc/{key}.mfc\n" for key in FEATS))
    reader = TableReader({"feats": "htk:list", "labels": "mlf:a.mlf"}, states="states", utt2spk="utt2spk")
    assert (reader.keys, plain(reader), reader.speaker(3), reader.notes) == (list(FEATS), EXPECTED, "s1", [])


@pytest.mark.parametrize("path", ["post.ark", "post.gz"])
def test_posteriors_become_ids_or_soft_labels(path):
    slots = {"feats": "scp:feats.scp", "labels": f"ark:{path}"}
    write_kaldi(slots["labels"], {k: Posterior.from_frames([(y, 1)] for y in ys) for k, ys in LABELS.items()})
    assert plain(TableReader(slots)) == EXPECTED
    write_kaldi(
        slots["labels"], {k: Posterior.from_frames([(0, 0.5), (y, 0.5)] for y in ys) for k, ys in LABELS.items()}
    )
    assert TableReader(slots, classes={"labels": 3})[0]["labels"].tolist() == [[1, 0, 0], [0.5, 0.5, 0], [0.5, 0, 0.5]]
    for classes, message in (None, "number of classes"), ({"labels": 2}, "label 2 is outside"):
        with pytest.raises(DataError, match=f"s0-0.*{message}"):
            TableReader(slots, classes=classes)[0]


def test_a_repeated_key_is_refused():
    with pytest.raises(FormatError, match="'s0-0' comes twice"):
        TableReader({"feats": "scp:cat feats.scp feats.scp |"})


def test_computed_speaker_statistics_equal_kaldis(data):
    given = TableReader.from_folder("test", base=data / "an4")
    computed = TableReader({"feats": "scp:test/feats.scp"}, base=data / "an4", utt2spk="test/utt2spk")
    for index in 0, 129:
        np.testing.assert_allclose(computed.cmvn(index, "feats"), given.cmvn(index, "feats"), rtol=1e-5)
    with pytest.raises(DataError, match="needs utt2spk"):
        survey(TableReader({"feats": "scp:feats.scp"}), {"feats": Pipeline([Cmvn()])})


def test_whole_speakers_are_held_out():
    training, validation = TableReader.from_folder(".").hold_out(0.3, seed=1)
    assert sorted([*training.keys, *validation.keys]) == list(FEATS)
    assert len(validation) == 2
    assert validation.speaker(0) == validation.speaker(1) == validation.keys[0][:2]


def test_survey_names_every_problem():
    feats, labels, keys = dict(FEATS), dict(LABELS), list(FEATS)
    del labels[keys[0]]
    labels[keys[1]] = labels[keys[1]][1:]
    labels[keys[2]] = labels[keys[2]] + 1
    feats[keys[3]] = np.where(np.arange(12).reshape(6, 2) == 5, np.float32("nan"), feats[keys[3]])
    feats[keys[5]] = feats[keys[5]][:, :1]
    write_kaldi("ark:feats.ark", feats)
    write_kaldi("ark:ali.ark", {**labels, "spare": LABELS[keys[0]]})
    reader = TableReader({"feats": "ark:feats.ark", "labels": "ark:ali.ark"}, utt2spk="utt2spk")
    transforms = {"feats": Pipeline([Cmvn()])}
    with pytest.raises(CorpusError) as caught:
        survey(reader, transforms, {"labels": 3})
    reasons = ["missing from ark:ali.ark", "'labels' has 3 frames", "label 3 at frame 2", "nan at frame 2, column 1"]
    for key, reason, line in zip(
        [*keys[:4], keys[5]], [*reasons, "widths"], str(caught.value).split("\n")[1:], strict=True
    ):
        assert key in line
        assert reason in line
    result = survey(reader, transforms, {"labels": 3}, skip=True)
    assert (result.reader.keys, result.frames, result.dims) == ([keys[4]], 7, {"feats": 2, "labels": 0})
    assert (result.class_counts["labels"].tolist(), len(result.problems)) == ([3, 2, 2], 5)
    assert "spare" in result.notes[0]


def test_one_bad_utterance_does_not_spoil_its_speakers_statistics():
    corpus = [np.full((2, 1), np.inf), np.ones((4, 2)), np.full((4, 2), 3.0)]
    assert DatasetReader(corpus, speakers="aaa").cmvn(1, "feats").tolist() == [[16, 16, 8], [40, 40, 0]]


def test_datasets_and_iterables():
    pairs = [(torch.tensor(FEATS[key], requires_grad=True), torch.tensor(LABELS[key])) for key in FEATS]

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"feats": x, "labels": y} for x, y in pairs)

    for dataset in (
        torch.utils.data.Subset(pairs, range(6)),
        Stream(),
        iter(pairs),
        dict(zip(FEATS, pairs, strict=True)),
    ):
        assert plain(DatasetReader(dataset)) == EXPECTED
    keyed = DatasetReader((key, {"feats": FEATS[key], "labels": LABELS[key], "text": "a b"}) for key in FEATS)
    assert (keyed.keys, plain(keyed)) == (list(FEATS), EXPECTED)


def test_mixed_readers():
    extra = DatasetReader([(np.ones((2, 2)), [2, 2])], speakers=["x"])
    mixed = MixedReader([TableReader.from_folder(".", "ark:ali.gz"), extra], [1, 3])
    assert (plain(mixed)[:6], mixed[-1]["labels"].tolist(), mixed.speaker(6)) == (EXPECTED, [2, 2], "x")
    assert survey(mixed, classes={"labels": 3}).class_counts["labels"].tolist() == [13, 11, 9 + 3 * 2]


def test_text(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffb a\tb\r\n\r\né b".encode())
    reader = TextReader("a.txt")
    assert reader.vocabulary == ["<eos>", "<unk>", "b", "a", "é"]
    assert plain(reader) == [[[0, 2, 3, 2], [2, 3, 2, 0]], [[0, 4, 2], [4, 2, 0]]]
    small = TextReader("a.txt", reader.vocabulary[:4], streams=2)
    assert plain(small) == [[[0, 2, 3], [2, 3, 2]], [[2, 0, 1, 2], [0, 1, 2, 0]]]
    assert "1 words" in small.notes[0]
    with pytest.raises(DataError, match=r"line 3.*'é'"):
        TextReader("a.txt", ["<eos>", "a", "b"])
