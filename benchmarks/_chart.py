"""Draws the README's chart from the tables of docs/performance-rows.md: `python -m benchmarks._chart`."""

from __future__ import annotations

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
TABLES = (
    "Recurrent layers, forward and backward",
    "The training step of a DNN",
    "The training step of an LSTMP acoustic model",
)
PRECISIONS = ("tf32", "bf16", "fp16")


def ratios() -> dict[str, dict[str, float]]:
    """For each case, each precision's ratio to the best peer."""
    found: dict[str, dict[str, float]] = {}
    for section in (DOCS / "performance-rows.md").read_text().split("\n## CPU")[0].split("\n### "):
        title, _, table = section.partition("\n\n")
        if title not in TABLES:
            continue
        header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.strip().splitlines())
        for row in rows:
            case, _, precision = row[header.index("case")].rpartition(", ")
            if precision in PRECISIONS and not case.startswith("stack"):
                name = case if title == TABLES[0] else f"whole step: {case}"
                found.setdefault(name, {})[precision] = float(row[header.index("ratio")].removesuffix("x"))
    return found


def main() -> None:
    cases = ratios()
    figure, axes = plt.subplots(figsize=(8.5, 5.5), layout="constrained")
    for place, precision in enumerate(PRECISIONS):
        bars = {i + (place - 1) * 0.28: case[precision] for i, case in enumerate(cases.values()) if precision in case}
        axes.bar_label(axes.barh(list(bars), list(bars.values()), 0.26, label=precision), fmt=" %.1f", fontsize=7)
    axes.set_yticks(range(len(cases)), list(cases))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("times faster than the best of PyTorch and cuDNN, on an H200")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
