"""Recipes with the ctc and crf layers, and tagging from CoNLL files."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from nerv_torch import data, io
from nerv_torch.cli import main
from nerv_torch.io.conll import read_conll
from nerv_torch.train import Model, Predictor, Recipe, Trainer
from nerv_torch.train.evaluators import ChunkF1
from nerv_torch.train.evaluators.base import Frames

TAGGER = Path(__file__).parents[2] / "examples/conll/tagger.toml"


def ctc_recipe(*, labels="ark:tokens.ark", device="cpu", **changes):
    layers = [{"type": "tdnn", "dim_out": 32, "kernel": 5, "stride": 2}, {"type": "relu"}]
    table = {
        "device": device,
        "data": {"train": {"feats": "ark:feats.ark", "labels": labels}},
        "model": {"layers": [*layers, {"type": "affine", "dim_out": 5}, {"type": "ctc"}]},
        "train": {"optimizer": {"type": "Adam", "lr": 0.03}, "chunk_size": "whole", "batch_frames": 256},
        "schedule": {"rate": "one_cycle", "max_iter": 8},
    }
    return Recipe.from_dict(table | {name: table[name] | change for name, change in changes.items()})


@pytest.fixture
def spoken(tmp_path):
    """Each token sounds for four to six frames, with a pause after it. The last utterance is an outlier."""
    draw, feats = np.random.default_rng(0), {}
    tokens = {f"utt{i:02}": draw.integers(1, 5, 25 if i == 59 else i % 7).astype(np.int32) for i in range(60)}
    for key, ids in tokens.items():
        classes = np.concatenate([[0, 0], *([id] * draw.integers(4, 7) + [0, 0] for id in ids)]).astype(int)
        feats[key] = np.eye(5, dtype=np.float32)[classes] + 0.1 * draw.standard_normal((len(classes), 5), np.float32)
    io.write_kaldi(f"ark:{tmp_path}/feats.ark", feats)
    io.write_kaldi(f"ark:{tmp_path}/tokens.ark", tokens)
    return tokens


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result


def test_ctc_learns_transcripts_and_forward_writes_them(spoken, tmp_path, device):
    recipe = ctc_recipe(device=device, train={"evaluators": ["edit_distance"]})
    (trainer := Trainer(recipe, tmp_path / "run", data=tmp_path)).run()
    assert trainer.history[0]["valid_error_rate"] > trainer.history[-1]["valid_error_rate"] == 0
    assert all(100 * line["valid_edit_distance"] == pytest.approx(line["valid_error_rate"]) for line in trainer.history)
    run("forward", tmp_path / "run", f"ark:{tmp_path}/feats.ark", f"ark:{tmp_path}/paths.ark")
    paths = {key: path.tolist() for key, path in io.read_kaldi(f"ark:{tmp_path}/paths.ark")}
    assert paths == {key: ids.tolist() for key, ids in spoken.items()}


def test_the_error_rate_is_that_of_the_models_paths(spoken, tmp_path):
    from rapidfuzz.distance import Levenshtein

    valid = {"valid": {"feats": "ark:feats.ark", "labels": "ark:tokens.ark"}}
    recipe = ctc_recipe(data=valid, schedule={"max_iter": 1}, train={"optimizer": {"type": "Adam", "lr": 1e-3}})
    model = (trainer := Trainer(recipe, tmp_path / "run", data=tmp_path)).run()
    paths = Predictor(model, "path", device="cpu").map(io.read_kaldi(f"ark:{tmp_path}/feats.ark"))
    edits = sum(Levenshtein.distance(path.tolist(), spoken[key].tolist()) for key, path in paths)
    assert 0 < trainer.history[0]["valid_error_rate"] == pytest.approx(100 * edits / sum(map(len, spoken.values())))


def test_transcripts_that_cannot_be_spelt_are_named_before_training(spoken, tmp_path):
    bad = {"utt00": [1, 1], "utt02": [3, 0], "utt03": [5]}
    io.write_kaldi(f"ark:{tmp_path}/bad.ark", spoken | {key: np.array(ids, np.int32) for key, ids in bad.items()})
    recipe = ctc_recipe(labels="ark:bad.ark", data={"valid": {"feats": "ark:feats.ark", "labels": "ark:tokens.ark"}})
    with pytest.raises(data.CorpusError) as caught:
        Trainer(recipe, tmp_path / "run", data=tmp_path).run()
    assert [str(problem) for problem in caught.value.problems] == [
        "utterance utt00: its transcript is too long: 2 tokens need 3 steps, but it has 2 frames, which give 1 at a "
        "stride of 2",
        "utterance utt02: token 1 of 'labels' is 0, which is the blank",
        "utterance utt03: label 5 at token 0 of 'labels' is outside 0 to 4",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"train": {"chunk_size": 20}}, "scores whole utterances"), ({"model": {"target_delay": 2}}, "takes no delay")],
)
def test_ctc_refuses_chunks_and_delays(spoken, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        Trainer(ctc_recipe(**changes), tmp_path / "run", data=tmp_path).run()


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_buffer_gives_each_transcript_with_its_frames(world_size):
    utterances = [(np.full((1 + i % 5, 1), i, np.float32), np.arange(i % 4) + i) for i in range(23)]
    reader, seen = data.DatasetReader(utterances, token_slots=["labels"]), []
    for rank in range(world_size):
        options = {"rank": rank, "world_size": world_size, "buffer_size": 40}
        for batch in data.SeqBuffer(reader, batch_size=3, chunk_size=9, whole=True, fill=True, **options):
            tokens = batch.slots["labels"].view(3, -1, 3).clone()
            for b in range(3):
                for s, i in enumerate(batch.slots["feats"][batch.reset[:, b], b, 0].long().tolist()):
                    assert tokens[:, s, b].tolist() == [*utterances[i][1], -1, -1, -1][:3]
                    tokens[:, s, b] = -1
                    seen.append(i)
            assert (tokens == -1).all()
    assert sorted(seen) == list(range(23))
    with pytest.raises(data.DataError, match="whole utterances"):
        data.FrmBuffer(reader, batch_size=3)


def sentences(count, seed):
    """Whether "park" is a person or a place depends on the word before it."""
    draw = random.Random(seed)
    phrases = ["the/O", "saw/O", "#/O", "ann/B-PER park/I-PER", "hyde/B-LOC park/I-LOC", "rome/B-LOC", "bo/B-PER"]
    lines = [" ".join(draw.choices(phrases, k=draw.randint(1, 6))).split() for _ in range(count)]
    return "".join("".join(word.replace("/", " X ") + "\n" for word in line) + "\n" for line in lines)


@pytest.mark.parametrize("loss", ["crf", "softmax_ce"])
def test_the_example_tags_a_conll_file(tmp_path, loss, device):
    (tmp_path / "train.txt").write_text("-DOCSTART- -X- O\n\n" + sentences(150, 0))
    (tmp_path / "test.txt").write_text(test := sentences(20, 1))
    changes = [f"model.layers.5.type={loss}", "schedule.max_iter=5", "train.batch_frames=128", f"device={device}"]
    (trainer := Trainer(Recipe.load(TAGGER, changes), tmp_path / "run", data=tmp_path)).run()
    assert (trainer.history[-1]["valid_chunk_f1"], trainer.history[-1]["valid_accuracy"]) == (1, 100)
    assert "valid_perplexity" not in trainer.history[-1]
    assert Model.load(tmp_path / "run").tags == ["B-LOC", "B-PER", "I-LOC", "I-PER", "O"]
    tagged = run("forward", tmp_path / "run", f"conll:{tmp_path}/test.txt", "-").stdout
    assert tagged.splitlines() == [line and f"{line} {line.split()[-1]}" for line in test.splitlines()]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "# SYM\ncafé N\n\n#tag X\n"),
        ("a.txt", "\ufeff-DOCSTART- O\r\n\r\n# sent_id = 1\r\n#\tSYM \r\ncafe\u0301   N\r\n \r\n\r\n#tag X"),
        ("a.conllu", "# text = #\n1-2\tx\t_\t_\n1\t#\t_\tSYM\n2\tcafé\t_\tN\n2.1\tx\t_\t_\n\n1\t#tag\t_\tX\n"),
    ],
)
def test_conll_files_as_they_are_saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert [sentence[2:] for sentence in read_conll(tmp_path / name)] == [
        (["#", "café"], ["SYM", "N"]),
        (["#tag"], ["X"]),
    ]


@pytest.mark.parametrize(("text", "message"), [("a O\nb\n", "line 2.*2 column"), ("a\n", "line 1.*a tag in column -1")])
def test_a_bad_conll_line_is_named(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(io.FormatError, match=message):
        data.ConllReader(tmp_path / "a.txt")


def test_chunks_by_name():
    names = ["O", "B-A", "I-A", "L-A", "U-A", "I-B"]
    true, found = "U-A U-A B-A L-A I-B I-B O I-A", "U-A U-A B-A I-A I-B O O B-A"
    true, found = (np.array([names.index(name) for name in tags.split()]) for tags in (true, found))
    first = np.array([True, *itertools.repeat(False, 7)])
    assert ChunkF1(names=names).score(Frames(found, true, first, 6))["chunk_f1"] == pytest.approx(4 / 5)
