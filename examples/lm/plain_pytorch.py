"""The model and schedule of lstm.toml in plain PyTorch, to compare perplexities.

python examples/lm/plain_pytorch.py WIKITEXT2 [--seed N]
"""

import argparse
import collections
import copy
import math
import time
from pathlib import Path

import torch
from torch import Tensor, nn

VOCABULARY, WIDTH, DROPOUT, STREAMS, STEPS, LRATE, CLIP, EPOCHS = 10_000, 200, 0.4, 32, 35, 0.25, 5.0, 14
PADDING = -100  # the label that cross_entropy ignores


class LanguageModel(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(words, WIDTH), nn.Dropout(DROPOUT)
        self.lstm, self.output = nn.LSTM(WIDTH, WIDTH), nn.Linear(WIDTH, words)
        # The initial values of nerv_torch's layers, whose LSTM has one bias.
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        nn.init.xavier_uniform_(self.output.weight)
        for bias in self.output.bias, self.lstm.bias_ih_l0, self.lstm.bias_hh_l0.requires_grad_(False):
            nn.init.zeros_(bias)
        nn.init.ones_(self.lstm.bias_ih_l0[WIDTH : 2 * WIDTH])

    def forward(self, words: Tensor, state: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
        hidden, last = self.lstm(self.dropout(self.embedding(words)), state)
        return self.output(self.dropout(hidden)), [part.detach() for part in last]


def read_words(path: Path) -> list[str]:
    lines = path.read_text(encoding="utf-8").split("\n")
    return [word for line in lines if line.strip() for word in (*line.split(), "<eos>")]


def to_streams(words: list[str], ids: dict[str, int], device: str) -> list[Tensor]:
    """Inputs and labels, [steps, STREAMS] each."""
    tokens = torch.tensor([ids.get(word, ids["<unk>"]) for word in ("<eos>", *words)], device=device)
    return [
        nn.utils.rnn.pad_sequence(list(side.tensor_split(STREAMS)), padding_value=padding)
        for side, padding in ((tokens[:-1], 0), (tokens[1:], PADDING))
    ]


def run_epoch(model: LanguageModel, text: list[Tensor], optimizer: torch.optim.SGD | None) -> float:
    """The loss for each word."""
    model.train(optimizer is not None)
    total, state = torch.zeros((), device=text[0].device), None
    for words, labels in zip(*(side.split(STEPS) for side in text), strict=True):
        with torch.set_grad_enabled(model.training):
            logits, state = model(words, state)
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        total += loss.detach()
        if optimizer:
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_value_(model.parameters(), CLIP)
            optimizer.step()
    return float(total / (text[1] != PADDING).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    texts = [read_words(options.data / name) for name in ("valid.txt", "test.txt")]
    common = [word for word, _ in collections.Counter(texts[0]).most_common()]
    vocabulary = list(dict.fromkeys(["<eos>", "<unk>", *common]))[:VOCABULARY]
    ids = {word: index for index, word in enumerate(vocabulary)}
    train, valid = (to_streams(words, ids, device) for words in texts)
    model = LanguageModel(len(vocabulary)).to(device)

    best, kept, lrate = run_epoch(model, valid, None), copy.deepcopy(model.state_dict()), LRATE
    for epoch in range(1, EPOCHS + 1):
        began = time.perf_counter()
        run_epoch(model, train, torch.optim.SGD(model.parameters(), lrate / STREAMS))
        rate = len(texts[0]) / (time.perf_counter() - began)
        loss = run_epoch(model, valid, None)
        print(f"epoch {epoch}: lrate {lrate:.4g}, valid perplexity {math.exp(loss):.1f}, {rate:,.0f} words/s")
        if loss <= best:
            best, kept = loss, copy.deepcopy(model.state_dict())
        else:
            model.load_state_dict(kept)
        lrate *= 0.6 if epoch >= 8 else 1
    print(f"best: valid perplexity {math.exp(best):.1f}")


if __name__ == "__main__":
    main()
