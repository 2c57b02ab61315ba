import pickle
from pathlib import Path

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
from nerv_torch.io import FormatError, Posterior, write_htk, write_kaldi, write_kaldi_object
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


def htk_reader(entries, script=None):
    """Two frames for each name of `script`, with the MLF `entries` over the states a, b and c."""
    write_htk("all.mfc", np.zeros((2, 1)))
    Path("list").write_text("".join(f"{name}=all.mfc[0,{last}]\n" for name, last in script or [("u", 1)]))
    Path("states").write_text("a\nb\nc\n")
    Path("a.mlf").write_text("#!MLF!#\n" + "".join(f'"{name}.lab"\n{labels}\n.\n' for name, labels in entries))
    return TableReader({"feats": "htk:list", "labels": "mlf:a.mlf"}, states="states")


def test_the_earliest_mlf_pattern_that_matches_is_used():
    entries = [("*/x/*/u?", "0 200000 a"), ("*/u1", "0 200000 b"), ("*[2]", "0 200000 b"), ("*", "0 200000 c")]
    names = ["d/x/s/u1", "d/y/s/u1", "x/s/u22", "u[2]"]
    reader = htk_reader(entries, [(name, 1) for name in names])
    assert [slots["labels"][0] for slots in reader] == [0, 1, 2, 1]


def test_bad_entries_can_be_skipped():
    bad = {
        "not in the state list": "0 200000 z",
        "from frame 0 on": "100000 200000 a",
        "no start and end": "a",
        "units of 100 ns": "0.00 2.00 a",
    }
    entries = [(f"u{i}", labels) for i, labels in enumerate(bad.values())]
    entries += [(name, "0 200000 a") for name in ("twice", "long", "good", "good")]
    entries += [("twice", "0 200000 b"), ("unused", "z")]
    reader = htk_reader(entries, [*((f"u{i}", 1) for i in range(4)), ("twice", 1), ("long", 2), ("good", 1)])
    with pytest.raises(CorpusError) as caught:
        survey(reader)
    result = survey(reader, skip=True)
    assert (result.reader.keys, caught.value.usable) == (["good"], 1)
    for reason, problem in zip([*bad, "comes twice", "outside the file"], result.problems, strict=True):
        assert reason in problem.reason
    Path("a.scp").write_text("a feats.ark:5[0:99]\nb feats.ark:5\n")
    assert survey(TableReader({"feats": "a.scp"}), skip=True).reader.keys == ["b"]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("cmvn", ["global.cmvn", "ark:global.cmvn", "cat global.cmvn |"])
def test_global_statistics_with_no_key(binary, cmvn):
    write_kaldi_object("global.cmvn", np.array([[10.0, -20, 10], [50, 50, 0]]), binary=binary)
    for utt2spk in None, "utt2spk":
        reader = TableReader({"feats": "scp:feats.scp"}, cmvn=cmvn, utt2spk=utt2spk)
        result = Pipeline([Cmvn(variance=True)]).read(reader, 5, "feats")
        np.testing.assert_allclose(result, (FEATS["s2-5"] - [1, -2]) / [2, 1], rtol=1e-6)


def test_statistics_of_one_row_give_the_mean():
    Path("mean").write_text("[ 10 -20 10 ]\n")
    reader = TableReader({"feats": "scp:feats.scp"}, cmvn="mean")
    np.testing.assert_allclose(Pipeline([Cmvn()]).read(reader, 0, "feats"), FEATS["s0-0"] - [1, -2], rtol=1e-6)
    with pytest.raises(DataError, match="do not suit"):
        Pipeline([Cmvn(variance=True)]).read(reader, 0, "feats")


@pytest.mark.parametrize("table", ["ark:p.ark", "scp:p.scp", "ark:cat p.ark |"])
def test_a_posterior_with_no_pairs_is_not_class_zero(table):
    frames = {"silent": [[], [], []], "speech": [[(1, 1)]]}
    write_kaldi("ark,scp:p.ark,p.scp", {key: Posterior.from_frames(value) for key, value in frames.items()})
    assert plain(TableReader({"labels": table}, classes={"labels": 2})) == [[[[0, 0]] * 3], [[[0, 1]]]]


def test_a_short_posterior_that_is_cut_is_told_by_its_table():
    write_kaldi("ark,scp:p.ark,p.scp", {key: Posterior.from_frames([[(1, 1)]]) for key in "ab"})
    Path("p.ark").write_bytes(Path("p.ark").read_bytes()[:-10])
    with pytest.raises(FormatError, match="'b' is cut short"):
        TableReader({"labels": "scp:p.scp"})[1]


def test_readers_reach_spawned_workers_and_survive_pickling():
    Path("a.txt").write_text("a b\n")
    parts = [
        TableReader.from_folder(".", "ark:ali.gz").subset([5, 0]),
        TableReader({"feats": "ark:cat feats.ark |", "labels": "ark:ali.txt"}),
        htk_reader([("*", "0 200000 b")]),
        DatasetReader(iter(FEATS.values())),
        TextReader("a.txt"),
    ]
    reader = MixedReader(parts)
    expected = plain(reader)
    loader = torch.utils.data.DataLoader(
        reader, batch_size=None, num_workers=1, multiprocessing_context="spawn", collate_fn=dict
    )
    assert plain(loader) == plain(pickle.loads(pickle.dumps(reader))) == expected


def test_composed_and_decomposed_accents_are_one_word():
    Path("a.txt").write_text("caf\u00e9 cafe\u0301\n", "utf-8")
    assert TextReader("a.txt").vocabulary == ["<eos>", "<unk>", "caf\u00e9"]
    assert TextReader("a.txt", ["<eos>", "cafe\u0301"])[0]["next"].tolist() == [1, 1, 0]


def test_text_posteriors_of_one_frame_without_kaldis_spacing():
    Path("p.txt").write_text("a [ 1 1 ]\nb [ 0 1 ] [ 2 1 ]\nc [ 2 1 ]\n")
    assert plain(TableReader({"labels": "ark:p.txt"})) == [[[1]], [[0, 2]], [[2]]]
