"""The example programs, in tiny form."""

import itertools
import runpy
from pathlib import Path

import torch
from torch.testing import assert_close

from nerv_torch.train import Recipe, Trainer

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_pronouncer_learns_a_regular_spelling():
    script = runpy.run_path(EXAMPLES / "g2p/pronounce.py")
    assert len((EXAMPLES / "g2p/pronounce.py").read_text().splitlines()) < 150
    sounds = {"a": ["AA1"], "b": ["B"], "e": [], "k": ["K"], "x": ["K", "S"]}
    words = ("".join(letters) for size in (2, 3, 4) for letters in itertools.product(sounds, repeat=size))
    dictionary = {word: [[phone for letter in word for phone in sounds[letter]]] for word in words}
    model, held_out = script["learn"](dictionary | {"a.b.": [["EY1"]]}, epochs=16, width=64, batch=32)
    assert len(held_out) == len(dictionary) // 10
    assert script["word_error_rate"](model, held_out) < 25

    # The search's step is the trained model's.
    letters = model.cpu().to_ids(["axe", "bk"], script["LETTERS"], 1)
    phones, state = torch.randint(len(model.phones), (3, 2)), (None, None)
    for ids, logits in zip(phones, model(letters, phones), strict=True):
        log_probs, state = model.step(ids, state, *model.encode(letters))
        assert_close(log_probs, logits.log_softmax(1), rtol=1e-4, atol=1e-4)


def test_the_nested_recurrence_learns():
    assert runpy.run_path(EXAMPLES / "nested/documents.py")["main"](steps=150) > 0.95


def test_the_language_model_writes_what_it_has_read(tmp_path):
    lines = ["the cat sat on the mat", "a dog sat on a log"]
    for name in "valid.txt", "test.txt":
        (tmp_path / name).write_text("\n".join(lines * 300))
    settings = "device=cpu", "schedule.max_iter=12", "model.layers.0.dim_out=32", "model.layers.2.dim_out=32"
    recipe = Recipe.load(EXAMPLES / "lm/lstm.toml", [*settings, "train.chunk_size=7", "train.lrate=0.5"])
    model = Trainer(recipe, tmp_path / "out", data=tmp_path, quiet=True).run()
    generate = runpy.run_path(EXAMPLES / "lm/generate.py")["generate"]
    assert generate(model, "a dog", lines=1, max_words=5, beam=3) == [lines[1]]
    assert generate(model, "the cat", lines=3, temperature=0.2) == [lines[0]] * 3
