"""Nested sequences: a recurrence over a document's sentences, each of which is a recurrence over its words.

python examples/nested/documents.py

The documents are made up. Each sentence says "good" or "bad" among filler words, perhaps after "not", and a document's
class is the opinion of its first sentence. So the inner cell must combine words, and the outer one must remember.
"""

import random

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence

import nerv_torch as nt

WORDS = ["not", "bad", "good", "the", "film", "plot", "was", "very", "really"]
Document = list[list[str]]


class Reader(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embedding, self.output = nn.Embedding(len(WORDS), width), nn.Linear(width, 2)
        self.over_words, self.over_sentences = (nt.nn.Scan(nn.GRUCell(width, width)) for _ in range(2))

    def forward(self, documents: list[Document]) -> Tensor:
        """The logits of each document. Both levels are packed, so nothing is padded."""
        sentences = [torch.tensor([WORDS.index(word) for word in words]) for text in documents for words in text]
        words = pack_sequence(sentences, enforce_sorted=False).to(self.output.weight.device)
        # All sentences of all documents run as one batch, and each one's last state stands for it.
        _, of_sentences = self.over_words(words._replace(data=self.embedding(words.data)))
        by_document = of_sentences.split([len(text) for text in documents])
        _, of_documents = self.over_sentences(pack_sequence(list(by_document), enforce_sorted=False))
        return self.output(of_documents)


def make_up(count: int) -> tuple[list[Document], Tensor]:
    def sentence() -> list[str]:
        opinion = [*["not"] * random.randrange(2), random.choice(["bad", "good"])]
        before, after = (random.choices(WORDS[3:], k=random.randrange(4)) for _ in range(2))
        return before + opinion + after

    documents = [[sentence() for _ in range(random.randint(1, 5))] for _ in range(count)]
    return documents, torch.tensor([int(("good" in text[0]) != ("not" in text[0])) for text in documents])


def main(steps: int = 200) -> float:
    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Reader().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        documents, classes = make_up(32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(documents), classes.to(device)).backward()
        optimizer.step()
    documents, classes = make_up(500)
    accuracy = (model(documents).argmax(1).cpu() == classes).float().mean().item()
    print(f"{model.over_words.explain()}\naccuracy on new documents: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
