"""Makes the data of tagger.toml and classifier.toml from WikiText-2, with labels that the text itself gives.

python examples/paddle/prepare.py WIKITEXT2 OUT
"""

import argparse
import collections
import re
from collections.abc import Iterator
from pathlib import Path

LONGEST, VOCABULARY, ARTICLES, HELD_OUT = 50, 10_000, 60, 5


def sentences(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each sentence with the number of its article. Headings are left out, and a long sentence is cut."""
    article = -1
    for line in path.read_text(encoding="utf-8").split("\n"):
        article += bool(re.fullmatch(r"= [^=]* =", line.strip()))
        if not line.strip().startswith("="):
            for words in map(str.split, re.split(r"(?<= [.?!]) ", line)):
                yield from ((article, words[start : start + LONGEST]) for start in range(0, len(words), LONGEST))


def case_of(word: str) -> str:
    return "upper" if word.isupper() and len(word) > 1 else "title" if word[0].isupper() else "lower"


def prepare(text: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for name, source in ("train", "valid.txt"), ("valid", "test.txt"):
        tagged = (
            "".join(f"{word.lower()} {case_of(word)}\n" for word in words) for _, words in sentences(text / source)
        )
        (out / f"{name}.conll").write_text("\n".join(tagged), encoding="utf-8")

    found = [(article, words) for article, words in sentences(text / "valid.txt") if 0 <= article < ARTICLES]
    parts = {"train": [each for at, each in enumerate(found) if at % HELD_OUT], "valid": found[::HELD_OUT]}
    counts = collections.Counter(word.lower() for _, words in parts["train"] for word in words)
    ids = {word: id for id, (word, _) in enumerate(counts.most_common(VOCABULARY - 1), 1)}  # 0 is any other word
    for name, part in parts.items():
        lines = (" ".join(str(ids.get(word.lower(), 0)) for word in words) for _, words in part)
        (out / f"{name}.words").write_text("".join(f"{name}{at} {line}\n" for at, line in enumerate(lines)))
        (out / f"{name}.articles").write_text("".join(f"{name}{at} {each[0]}\n" for at, each in enumerate(part)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    prepare(**vars(parser.parse_args()))
