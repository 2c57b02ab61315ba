"""Draws the README's chart from docs/performance.csv: `python -m benchmarks._chart`."""

from __future__ import annotations

import csv
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
TABLES = (
    "Recurrent layers, forward and backward",
    "The training step of a DNN",
    "The training step of an LSTMP acoustic model",
)
PRECISIONS = ("tf32", "bf16", "fp16")


def ratios() -> tuple[str, dict[str, dict[str, float]]]:
    """The card and, for each case, each precision's ratio to the best peer."""
    with (DOCS / "performance.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["table"] in TABLES]
    card = next(row["device"] for row in rows if row["table"] == TABLES[0])
    found: dict[str, dict[str, float]] = {}
    for row in rows:
        case, _, precision = row["case"].rpartition(", ")
        if row["device"] == card and precision in PRECISIONS and not case.startswith("stack"):
            name = case if row["table"] == TABLES[0] else f"whole step: {case}"
            found.setdefault(name, {})[precision] = float(row["ratio"])
    return card, found


def main() -> None:
    card, cases = ratios()
    figure, axes = plt.subplots(figsize=(8.5, 5.5), layout="constrained")
    for place, precision in enumerate(PRECISIONS):
        bars = {i + (place - 1) * 0.28: case[precision] for i, case in enumerate(cases.values()) if precision in case}
        axes.bar_label(axes.barh(list(bars), list(bars.values()), 0.26, label=precision), fmt=" %.1f", fontsize=7)
    axes.set_yticks(range(len(cases)), list(cases))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"times as fast as the best of PyTorch and cuDNN\n{card}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
