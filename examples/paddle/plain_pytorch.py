"""The models of the three recipes beside this file in plain PyTorch, to compare their accuracy and speed.

python examples/paddle/plain_pytorch.py {tagger,classifier,word_vectors} DATA
"""

import argparse
import collections
import math
import random
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import rnn

VOCABULARY, BATCH_WORDS, STREAMS, STEPS, CONTEXT = 10_000, 2000, 32, 32, 4
Batch = tuple[Tensor, Tensor, Tensor | None]  # words [N, T], labels with -1 for padding, and lengths on the host


def embedding(words: int, width: int) -> nn.Embedding:
    table = nn.Embedding(words, width)
    nn.init.uniform_(table.weight, -0.1, 0.1)
    return table


def glorot(*layers: nn.Linear | nn.Conv1d) -> None:
    """The initial values of nerv_torch's affine layers."""
    for layer in layers:
        nn.init.xavier_uniform_(layer.weight.flatten(1))
        nn.init.zeros_(layer.bias)


class Tagger(nn.Module):
    epochs = 3

    def __init__(self, words: int, tags: int = 3) -> None:
        super().__init__()
        self.embedding, self.dropout = embedding(words, 128), nn.Dropout(0.4)
        self.lstm, self.output = nn.LSTM(128, 128, batch_first=True, bidirectional=True), nn.Linear(256, tags)
        self.transitions = nn.Parameter(torch.empty(tags + 2, tags).uniform_(-0.1, 0.1))
        glorot(self.output)

    def emissions(self, words: Tensor, lengths: Tensor | None) -> Tensor:
        x = self.dropout(self.embedding(words))
        if lengths is None:
            return self.output(self.dropout(self.lstm(x)[0]))
        packed = self.lstm(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[0]
        return self.output(self.dropout(rnn.pad_packed_sequence(packed, batch_first=True)[0]))

    def forward(self, words: Tensor, labels: Tensor, lengths: Tensor | None) -> Tensor:
        scores, mask, tags = self.emissions(words, lengths), labels >= 0, labels.clamp(min=0)
        start, end, moves = self.transitions[0], self.transitions[1], self.transitions[2:]
        gold = start[tags[:, 0]].sum() + end[tags.gather(1, mask.sum(1, keepdim=True) - 1)].sum()
        gold += (scores.gather(2, tags[..., None])[..., 0] * mask).sum()
        gold += (moves[tags[:, :-1], tags[:, 1:]] * mask[:, 1:]).sum()
        alpha = start + scores[:, 0]
        for step, valid in zip(scores.unbind(1)[1:], mask.unbind(1)[1:], strict=True):
            alpha = torch.where(valid[:, None], (alpha[..., None] + moves).logsumexp(1) + step, alpha)
        return ((alpha + end).logsumexp(1).sum() - gold) / mask.sum()

    def score(self, words: Tensor, labels: Tensor, lengths: Tensor | None) -> Tensor:
        """How many words the best paths tag right."""
        scores, mask = self.emissions(words, lengths), labels >= 0
        best, pointers = self.transitions[0] + scores[:, 0], []
        for step, valid in zip(scores.unbind(1)[1:], mask[..., None].unbind(1)[1:], strict=True):
            values, sources = (best[..., None] + self.transitions[2:]).max(1)
            best = torch.where(valid, values + step, best)
            pointers.append(torch.where(valid, sources, torch.arange(best.shape[1], device=best.device)))
        path = [(best + self.transitions[1]).argmax(1, keepdim=True)]
        for sources in reversed(pointers):
            path.append(sources.gather(1, path[-1]))
        return (torch.cat(path[::-1], 1) == labels).sum()


class Classifier(nn.Module):
    epochs = 6

    def __init__(self, words: int) -> None:
        super().__init__()
        self.embedding, self.dropout = embedding(words, 128), nn.Dropout(0.4)
        self.conv, self.output = nn.Conv1d(128, 256, 3, padding=1), nn.Linear(256, 60)
        glorot(self.conv, self.output)

    def logits(self, words: Tensor) -> Tensor:
        mask = (words >= 0)[:, None]
        hidden = self.conv(self.dropout(self.embedding(words.clamp(min=0))).mT * mask).tanh()
        return self.output(self.dropout(hidden.masked_fill(~mask, -1).max(2).values))

    def forward(self, words: Tensor, labels: Tensor, lengths: Tensor | None) -> Tensor:
        return F.cross_entropy(self.logits(words), labels[:, 0])

    def score(self, words: Tensor, labels: Tensor, lengths: Tensor | None) -> Tensor:
        return (self.logits(words).argmax(1) == labels[:, 0]).sum()


class WordVectors(nn.Module):
    epochs = 6

    def __init__(self, words: int) -> None:
        super().__init__()
        self.embedding, self.hidden, self.dropout = embedding(words, 64), nn.Linear(CONTEXT * 64, 256), nn.Dropout(0.3)
        self.nodes, self.biases = nn.Embedding(words - 1, 256), nn.Embedding(words - 1, 1)
        glorot(self.hidden)
        nn.init.uniform_(self.nodes.weight, -1 / 16, 1 / 16)
        nn.init.zeros_(self.biases.weight)

    def forward(self, words: Tensor, labels: Tensor, lengths: Tensor | None) -> Tensor:
        """`words` starts with the `CONTEXT - 1` words before the chunk."""
        x = self.dropout(self.hidden(self.embedding(words).unfold(1, CONTEXT, 1).flatten(2)).tanh())
        classes = self.embedding.num_embeddings
        codes = (labels[..., None] + classes) >> torch.arange((classes - 1).bit_length(), device=x.device)
        nodes = ((codes >> 1) - 1).clamp(min=0)
        z = (self.nodes(nodes) * x[:, :, None]).sum(3) + self.biases(nodes)[..., 0]
        return ((F.softplus(z) - (codes & 1) * z) * (codes > 1)).sum(2).mean()

    def score(self, words: Tensor, labels: Tensor, lengths: Tensor | None) -> Tensor:
        return self(words, labels, lengths) * labels.numel()


def optimizer_for(model: nn.Module, **options: bool) -> torch.optim.Optimizer:
    if isinstance(model, WordVectors):  # NERV's rule divides by the streams alone
        return torch.optim.SGD(model.parameters(), 0.1 * STEPS, fused=True)
    return torch.optim.Adam(model.parameters(), 0.003, fused=True, **options)


def sentence_batches(examples: Iterable[tuple[list[int], list[int]]], padding: int) -> list[Batch]:
    """Up to `BATCH_WORDS` words each, of sentences of like length."""
    groups: list[list[tuple[list[int], list[int]]]] = [[]]
    examples = list(examples)
    for example in sorted(random.sample(examples, len(examples)), key=lambda example: len(example[0])):
        if (len(groups[-1]) + 1) * len(example[0]) > BATCH_WORDS:
            groups.append([])
        groups[-1].append(example)

    def padded(rows: Sequence[list[int]], value: int) -> Tensor:
        return rnn.pad_sequence([torch.tensor(row) for row in rows], True, value)

    sides = (zip(*group, strict=True) for group in groups)
    return [(padded(words, padding), padded(labels, -1), torch.tensor([*map(len, words)])) for words, labels in sides]


def load(name: str, data: Path) -> tuple[nn.Module, list[list[Batch]]]:
    """The model, and the training and validation batches."""

    def lines(file: str) -> list[list[str]]:
        return [line.split() for line in (data / file).read_text(encoding="utf-8").split("\n") if line.strip()]

    if name == "classifier":
        tables = [
            [[*map(int, line[1:])] for line in lines(f"{part}.{kind}")]
            for part in ("train", "valid")
            for kind in ("words", "articles")
        ]
        return Classifier(VOCABULARY), [
            sentence_batches(zip(*pair, strict=True), -1) for pair in (tables[:2], tables[2:])
        ]
    if name == "tagger":
        parts = [
            [each.split() for each in (data / f"{part}.conll").read_text("utf-8").split("\n\n")]
            for part in ("train", "valid")
        ]
        counts = collections.Counter(word for each in parts[0] for word in each[::2])
        ids = {word: id for id, word in enumerate(dict.fromkeys(["<unk>", *(w for w, n in counts.items() if n > 1)]))}
        tags = {"lower": 0, "title": 1, "upper": 2}
        numbered = [
            [([ids.get(w, 0) for w in each[::2]], [tags[t] for t in each[1::2]]) for each in part] for part in parts
        ]
        return Tagger(len(ids)), [sentence_batches(part, 0) for part in numbered]
    texts = [[word for line in lines(file) for word in (*line, "<eos>")] for file in ("valid.txt", "test.txt")]
    common = [word for word, _ in collections.Counter(texts[0]).most_common()]
    ids = {word: id for id, word in enumerate([*dict.fromkeys(["<eos>", "<unk>", *common])][:VOCABULARY])}
    batches: list[list[Batch]] = []
    for text in texts:
        streams = torch.tensor([ids.get(word, 1) for word in text[: len(text) // STREAMS * STREAMS]]).view(STREAMS, -1)
        chunks = (
            F.pad(streams, (CONTEXT, 0))[:, at : at + STEPS + CONTEXT] for at in range(0, streams.shape[1], STEPS)
        )
        batches.append([(chunk[:, :-1], chunk[:, CONTEXT:], None) for chunk in chunks])
    return WordVectors(len(ids)), batches


def train(name: str, data: Path, device: str) -> tuple[float, float]:
    """The last epoch's validation accuracy or perplexity, and its words a second. The data is already on `device`."""
    model, parts = load(name, data)
    training, validation = ([(x.to(device), y.to(device), lengths) for x, y, lengths in part] for part in parts)
    optimizer = optimizer_for(model.to(device))
    for _ in range(model.epochs):
        began = time.perf_counter()
        for batch in random.sample(training, len(training)):
            optimizer.zero_grad()
            (loss := model(*batch)).backward()
            optimizer.step()
        loss.item()
        seconds = time.perf_counter() - began
    with torch.no_grad():
        total = sum(model.eval().score(*batch) for batch in validation) / sum((y >= 0).sum() for _, y, _ in validation)
    words = sum(y.numel() if lengths is None else int(lengths.sum()) for _, y, lengths in training)
    return math.exp(total) if name == "word_vectors" else 100 * float(total), words / seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["tagger", "classifier", "word_vectors"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    result, speed = train(**vars(options))
    print(f"valid {'perplexity' if options.name == 'word_vectors' else 'accuracy'} {result:.2f}, {speed:,.0f} words/s")
