"""Checks each result against float64, then times it beside its peers and its floor."""

from __future__ import annotations

import argparse
import signal
import sys
from pathlib import Path

from ._pool import PARTS, Job, Pool
from ._report import Report


def _job(text: str) -> Job:
    part, _, card = text.partition("@")
    if part not in PARTS:
        raise argparse.ArgumentTypeError(f"no part is called {part}")
    return Job(part, card)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parts = f"of {', '.join(PARTS)}; all by default. PART@sm_86 runs it under NERV_TORCH_EMULATE=sm_86"
    parser.add_argument("parts", nargs="*", type=_job, metavar="PART", help=parts)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="a GPU by default, if there is one")
    parser.add_argument("--seed", type=int, default=0, help="draws the data and the untuned shapes")
    parser.add_argument("--only", action="append", default=[], metavar="TEXT", help="cases with TEXT in their name")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, the slowest peer to start")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes that compile and check at once")
    parser.add_argument("--memory", type=float, default=70, metavar="GB", help="that they may hold together")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="add the rows to FILE, as they come")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that no paused process is left behind
    settings = {"device": options.device, "seed": options.seed, "compile": not options.no_compile, "only": options.only}
    pool = Pool(settings, Report(options.csv), options.jobs, options.memory)
    if failed := pool.run(options.parts or [Job(part) for part in PARTS]):
        print("failed:", *failed, sep="\n  ", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
