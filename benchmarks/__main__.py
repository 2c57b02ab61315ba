"""Checks each result against float64, then times it beside its peers and its floor."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
import sys
from pathlib import Path

import torch

from .harness import Bench

PARTS = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
PARTS = [name for name in PARTS if name != "harness" and not name.startswith("_")]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0, help="draws the data and the untuned shapes")
    parser.add_argument("--only", action="append", default=[], metavar="TEXT", help="cases with TEXT in their name")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, the slowest peer to start")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also write the tables to FILE")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is called {', '.join(sorted(unknown))}")

    bench = Bench(options.device, options.seed, not options.no_compile, options.only)
    heading = f"{bench.machine()}, seed {bench.seed}"
    heading += f", copy rate {bench.bytes_per_microsecond / 1e3:,.0f} GB/s"
    print(heading)
    for part in options.parts or PARTS:
        torch.manual_seed(options.seed)
        bench.table(part)
        try:
            with bench.surviving(part):
                importlib.import_module(f"{__package__}.{part}").run(bench)
        finally:  # an interrupted run keeps its rows
            if options.markdown:
                options.markdown.write_text(f"{heading}\n\n{bench.markdown()}")
    if bench.failed:
        print("failed:", *bench.failed, sep="\n  ", file=sys.stderr)
    return bool(bench.failed)


if __name__ == "__main__":
    sys.exit(main())
