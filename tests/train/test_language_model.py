import random
import runpy
from pathlib import Path

import pytest
import torch

from nerv_torch.train import Recipe, Trainer

EXAMPLE = Path(__file__).parents[2] / "examples/lm"


def test_an_epoch_equals_plain_pytorchs_from_the_same_weights(tmp_path):
    words = random.Random(0)
    for name in "valid.txt", "test.txt":  # 2,560 tokens: both cut them into equal streams, of more than two chunks
        lines = (" ".join(words.choices("abcdefg", range(7, 0, -1), k=9)) for _ in range(256))
        (tmp_path / name).write_text("\n".join(lines))

    def train(out, *settings):
        settings = "device=cpu", "schedule.max_iter=1", "model.layers.1.rate=0", "model.layers.3.rate=0", *settings
        trainer = Trainer(Recipe.load(EXAMPLE / "lstm.toml", settings), tmp_path / out, data=tmp_path, quiet=True)
        return trainer.run(), trainer.history[0]

    (start, _), (_, ours) = train("start", "train.lrate=0"), train("trained")

    script = runpy.run_path(EXAMPLE / "plain_pytorch.py")
    model = script["LanguageModel"](len(start.vocabulary))
    model.dropout.p = 0
    weights = {id: param.trans for id, param in start.params.items()}
    state = {
        "embedding.weight": weights["embedding0_ltp"],
        "lstm.weight_ih_l0": weights["lstm0_ltp"].T,
        "lstm.weight_hh_l0": weights["lstm0_ltp_rec"].T,
        "output.weight": weights["affine0_ltp"].T,
    }
    model.load_state_dict(model.state_dict() | state)  # the biases start equal
    ids = {word: id for id, word in enumerate(start.vocabulary)}
    texts = [
        script["to_streams"](script["read_words"](tmp_path / name), ids, "cpu") for name in ("valid.txt", "test.txt")
    ]
    optimizer = torch.optim.SGD(model.parameters(), script["LRATE"] / script["STREAMS"])
    assert ours["train_loss"] == pytest.approx(script["run_epoch"](model, texts[0], optimizer), rel=1e-4)
    assert ours["valid_loss"] == pytest.approx(script["run_epoch"](model, texts[1], None), rel=1e-4)
