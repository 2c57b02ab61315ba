"""Training a recogniser from recordings and transcripts."""

import itertools
import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from click.testing import CliRunner
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch.cli import main
from nerv_torch.data.tokens import Characters
from nerv_torch.io.corpus import read_corpus
from nerv_torch.model import load_model, save_model
from nerv_torch.train import Model, Recipe, RunError, Trainer, default_recipe
from nerv_torch.train.recogniser import Size, sized_recipe
from nerv_torch.train.recordings import hold_out_recordings
from nerv_torch.train.synthetic_audio import WORDS, write_recordings
from nerv_torch.train.worker import Worker

SHORT = ["data.train.weight=1", "schedule.max_iter=2", "train.batch_frames=600"]
SMALL = [*SHORT, "model.layers.8.dim_out=16", "model.layers.11.dim_out=16", "model.layers.12.dim_out=8"]


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    write_recordings(folder / "train", range(3), utterances=6)
    write_recordings(folder / "dev", range(3, 4), utterances=4)
    return folder


def train(data, out, *options, settings=SMALL, status=0):
    changes = itertools.chain.from_iterable(("--set", setting) for setting in settings)
    arguments = ["train", "--data", data, "--out", out, "--device", "cpu", *changes, *options]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def weights(folder):
    return {id: param.trans for id, param in Model.load(folder).params.items()}


@pytest.fixture(scope="module")
def trained(recordings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, train(recordings, folder)


def test_the_demo_learns_and_says_that_it_is_synthetic(device):
    result = CliRunner().invoke(main, ["demo", "--device", device], catch_exceptions=False)
    last = result.output.splitlines()[-1]
    assert "synthetic" in last
    assert float(last.split()[-1].rstrip("%")) < 10


def test_a_run_shows_its_errors_and_keeps_its_tokens(recordings, trained):
    folder, output = trained
    assert all(text in output for text in ("validation data: 4 utterances", "word error rate", "said:", "heard:"))
    model = Model.load(folder)
    assert model.tokens == Characters.fit(path.read_text() for path in recordings.glob("*/*.txt"))
    assert model.sample_rate == 16000


def test_a_nerv_file_keeps_the_tokens_too(trained, tmp_path):
    model = Model.load(trained[0])
    save_model(model, tmp_path / "copy.nerv")
    copy = load_model(tmp_path / "copy.nerv")
    assert (copy.tokens, copy.sample_rate, copy.utterance_seconds) == (model.tokens, 16000, model.utterance_seconds)


def test_the_recipe_that_it_wrote_trains_the_same_model(recordings, trained, tmp_path):
    train(recordings, tmp_path, trained[0] / "recipe.toml", settings=[])
    assert_close(weights(tmp_path), weights(trained[0]), rtol=0, atol=0)
    assert "already finished" in train(recordings, trained[0])


def test_another_recipe_of_that_name_is_kept(recordings, tmp_path):
    (tmp_path / "recipe.toml").write_text("seed = 7\n")
    train(recordings, tmp_path)
    assert (tmp_path / "recipe.1.toml").read_text() == "seed = 7\n"


def test_a_run_resumes_to_the_bit(recordings, tmp_path, monkeypatch, device):
    recipe = default_recipe(recordings, [*SMALL, "train.checkpoint_seconds=0", f"device={device}"])
    Trainer(recipe, tmp_path / "whole", data=recordings).run()
    steps = Worker.train

    def few_steps(self, epoch, start):
        yield from itertools.islice(steps(self, epoch, start), 3)
        raise KeyboardInterrupt

    monkeypatch.setattr(Worker, "train", few_steps)
    for kills in itertools.count():  # noqa: B007
        try:
            Trainer(recipe, tmp_path / "broken", data=recordings).run()
            break
        except KeyboardInterrupt:
            continue
    assert kills > 1
    assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize("changed", ["audio", "transcript"])
def test_other_recordings_do_not_resume(recordings, trained, tmp_path, changed):
    data, run = shutil.copytree(recordings, tmp_path / "data"), shutil.copytree(trained[0], tmp_path / "run")
    recipe, path = Recipe.load(run / "recipe.toml"), data / "train/speaker00-00.wav"
    Trainer(recipe, run, data=data).run()  # they may move
    if changed == "audio":
        soundfile.write(path, soundfile.read(path)[0][::-1], 16000)
    else:
        path.with_suffix(".txt").write_text(path.with_suffix(".txt").read_text()[::-1])
    with pytest.raises(RunError, match="other data"):
        Trainer(recipe, run, data=data).run()


def test_each_unusable_recording_is_named(recordings, tmp_path):
    data = shutil.copytree(recordings / "train", tmp_path / "data")
    (data / "speaker00-01.wav").write_bytes(b"not audio")
    (data / "speaker01-02.txt").unlink()
    (data / "speaker02-03.txt").write_text("seven " * 40)
    named = ["speaker00-01", "speaker01-02", "speaker02-03: its transcript is too long"]
    settings = [*SMALL, "data.valid_fraction=0.5"]
    refusal = train(data, tmp_path / "run", settings=settings, status=1)
    assert all(text in refusal for text in [*named, "skip_bad"])
    output = train(data, tmp_path / "run", settings=[*settings, "data.skip_bad=true"])
    assert all(f"left out utterance {text}" in output for text in named)


def test_a_lexicon_is_kept_and_its_gaps_are_named(recordings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [f"{word} {' '.join(word.upper())}\n" for word in WORDS]
    (tmp_path / "words.dic").write_text("".join(lines[1:]))
    assert "unknown word 'zero'" in train(recordings, "run", "--lexicon", "words.dic", status=1)
    (tmp_path / "words.dic").write_text("".join(lines))
    train(recordings, "run", "--lexicon", "words.dic")
    assert Model.load("run").tokens.lexicon == {word: [tuple(word.upper())] for word in WORDS}


def test_the_streaming_variant_looks_only_a_little_ahead(recordings, trained, tmp_path):
    train(recordings, tmp_path, "--streaming")
    ahead = [
        nt.Network(Model.load(run).build(), None, 1, 64, predict=True).look_ahead for run in (tmp_path, trained[0])
    ]
    assert ahead[0] < 30 < ahead[1] == np.inf


@pytest.mark.parametrize("tokens", [[], ["data.tokens=subwords", "data.vocabulary_size=30"]])
def test_tuning_keeps_the_weights_of_the_tokens_that_stay(recordings, trained, tmp_path, tokens):
    data = shutil.copytree(recordings, tmp_path / "data")
    for path in data.glob("*/*.txt"):
        path.write_text(path.read_text().replace("e", "э"), encoding="utf-8")
    train(data, tmp_path / "run", "--init", trained[0], settings=[*SHORT, "train.lrate=0", *tokens])
    old, new = Model.load(trained[0]), Model.load(tmp_path / "run")
    assert new.tokens.decode(new.tokens.encode("onэ")) == "onэ"
    before, after = weights(trained[0]), weights(tmp_path / "run")
    for symbol in ["<blank>"] if tokens else ["<blank>", " ", "o", "v"]:
        for id in "affine1_ltp", "affine1_bp":
            assert torch.equal(
                before[id][:, old.tokens.symbols.index(symbol)], after[id][:, new.tokens.symbols.index(symbol)]
            )
    assert all(torch.equal(before[id], after[id]) for id in before if not id.startswith("affine1"))


def test_a_manifest_of_telephone_speech_by_one_speaker(recordings, tmp_path):
    with open(tmp_path / "calls.jsonl", "w") as manifest:
        for path in sorted(recordings.glob("train/*.wav")):
            soundfile.write(tmp_path / path.name, soundfile.read(path)[0][::2], 8000)
            row = {"audio_filepath": path.name, "text": path.with_suffix(".txt").read_text(), "speaker": "me"}
            print(json.dumps(row), file=manifest)
    assert "validation data: 1 utterances" in train(tmp_path / "calls.jsonl", tmp_path / "run")
    assert Model.load(tmp_path / "run").sample_rate == 8000


@pytest.mark.parametrize(
    "size", [Size(*size, False) for size in [(0.01, 1), (1 / 3, 1), (10, 8), (100, 16), (1e4, 30)]]
)
def test_every_corpus_gets_enough_steps_and_passes(size):
    table = sized_recipe(size)
    passes, batch = table["schedule"]["max_iter"] * table["data"]["train"]["weight"], table["train"]["batch_frames"]
    assert passes >= 10
    assert passes * size.hours * 360_000 / batch >= 1400
    assert batch >= 400 * size.longest
    assert table["schedule"]["max_iter"] <= 100


def test_one_hurried_word_lowers_the_stride(recordings, tmp_path):
    data = shutil.copytree(recordings / "train", tmp_path / "data")
    assert default_recipe(data).model.layers[3]["stride"] == 3
    soundfile.write(data / "hurried.wav", np.random.default_rng(0).uniform(-0.1, 0.1, 2400), 16000)
    (data / "hurried.txt").write_text("three")
    train(data, tmp_path / "run")


def test_a_reader_brings_its_tokens(recordings, tmp_path):
    corpus = read_corpus(recordings / "train")
    reader = nt.data.AudioReader(corpus, Characters("abcdefghijklmnopqrstuvwxyz"), 8000)
    model = Trainer(default_recipe(recordings, SMALL), tmp_path, data=recordings, train=reader.subset(range(9))).run()
    assert (model.tokens, model.sample_rate) == (reader.tokens, 8000)


@pytest.mark.parametrize(("counts", "by_speaker"), [([5] * 20, True), ([100], False), ([50, 50], False)])
def test_speakers_are_held_out_only_if_they_can_be_spared(counts, by_speaker):
    speakers = np.arange(len(counts)).repeat(counts).astype(str).tolist()
    reader = nt.data.DatasetReader([np.zeros((1, 1))] * 100, speakers=speakers)
    parts = hold_out_recordings(reader, 0.1)
    assert list(map(len, parts)) == [90, 10]
    assert set.isdisjoint(*(set(map(part.speaker, range(len(part)))) for part in parts)) == by_speaker
