"""Reading files from the page cache, and feeding batches from them."""

from __future__ import annotations

import collections
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

from nerv_torch import data, io

from .harness import Bench

try:
    import kaldi_native_io as peer
except ImportError:
    peer = None

FRAMES, WIDTH = 300, 40
UTTERANCES = 1000


def _drain(items: Iterable[object]) -> None:
    collections.deque(items, maxlen=0)


def _peak_megabytes(work: Callable[[], object]) -> float:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def _peer_read(specifier: str) -> None:
    with peer.SequentialFloatMatrixReader(specifier) as reader:
        _drain(value.copy() for _, value in reader)  # its arrays last only until the next


def _archive_row(bench: Bench, name: str, specifier: str, count: int, exact: np.ndarray, tolerance: float) -> None:
    _, first = next(io.read_kaldi(specifier))
    bench.check(name, torch.tensor(first), torch.tensor(exact).double(), tolerance)
    ours = bench.once(lambda: _drain(io.read_kaldi(specifier)), 3) / count
    peers = {"kaldi_native_io": bench.once(lambda: _peer_read(specifier), 3) / count} if peer else {}
    more = {
        "GB/s decoded": exact.nbytes / ours / 1e3,
        "peak MB": _peak_megabytes(lambda: _drain(io.read_kaldi(specifier))),
    }
    bench.row(name, ours, peers, target=1 if tolerance else None, more=more)


def _archives(bench: Bench, folder: Path, random: np.random.Generator) -> None:
    bench.table(f"Reading Kaldi archives of {FRAMES} x {WIDTH} (microseconds an utterance)")
    matrices = random.standard_normal((50, FRAMES, WIDTH), np.float32)
    for count in UTTERANCES, 10 * UTTERANCES:
        if bench.wants(name := f"plain, {count:,} utterances"):
            io.write_kaldi(
                f"ark,scp:{folder}/a.ark,{folder}/a.scp", ((f"u{i}", matrices[i % 50]) for i in range(count))
            )
            for form in "ark", "scp":
                _archive_row(bench, f"{name}, {form}", f"{form}:{folder}/a.{form}", count, matrices[0], 0)
    for form, method in {"CM": "kSpeechFeature", "CM2": "kTwoByteAuto", "CM3": "kOneByteAuto"}.items():
        if peer and bench.wants(name := f"compressed {form}"):
            with peer.CompressedMatrixWriter(f"ark:{folder}/c.ark") as writer:
                for i in range(UTTERANCES):
                    writer.write(f"u{i}", matrices[i % 50], getattr(peer.CompressionMethod, method))
            _archive_row(bench, name, f"ark:{folder}/c.ark", UTTERANCES, matrices[0], 0.02)


def _chunk_files(bench: Bench, folder: Path, random: np.random.Generator) -> None:
    bench.table("Loading a NERV chunk file (seconds)")
    weight = random.standard_normal((1000, 1000), np.float32) / 20
    io.write_nerv(folder / "one.nerv", [io.Chunk("w000", "nerv.LinearTransParam", [weight])])
    chunk, path = (folder / "one.nerv").read_bytes(), folder / "a.nerv"
    for millions in 3, 30:
        if bench.wants(name := f"{millions} million weights"):
            with path.open("wb") as file:
                file.writelines(chunk.replace(b"w000", b"w%03d" % i, 1) for i in range(millions))
            start = time.perf_counter()
            chunks = io.read_nerv(path)
            seconds = time.perf_counter() - start
            bench.check(name, torch.tensor(chunks["w002"].matrix), torch.tensor(weight).double(), 0)
            bench.row(name, seconds, {})


def _feeding(bench: Bench, folder: Path, random: np.random.Generator) -> None:
    """Nothing consumes the batches, so this is the fastest that the buffers can feed a step."""
    bench.table("Feeding batches from an archive, with speaker CMVN (microseconds for 256 frames)")
    count = 4 * UTTERANCES
    cases = {
        "FrmBuffer, 39 spliced to 429": (39, [data.Splice(5)], data.FrmBuffer, {"batch_size": 256}),
        "FrmBuffer, 13 with deltas to 429": (13, [data.Deltas(), data.Splice(5)], data.FrmBuffer, {"batch_size": 256}),
        "SeqBuffer, 40, T 20, batch 64": (40, [], data.SeqBuffer, {"batch_size": 64, "chunk_size": 20}),
    }
    for name, (width, steps, kind, options) in cases.items():
        if not bench.wants(name):
            continue
        matrix = random.standard_normal((FRAMES, width), np.float32)
        io.write_kaldi(f"ark:{folder}/feats.ark", ((f"u{i}", matrix) for i in range(count)))
        io.write_kaldi(f"ark:{folder}/labels.ark", ((f"u{i}", np.arange(FRAMES)) for i in range(count)))
        (folder / "utt2spk").write_text("".join(f"u{i} s{i // 100}\n" for i in range(count)))
        reader = data.TableReader(
            {"feats": "ark:feats.ark", "labels": "ark:labels.ark"}, base=folder, utt2spk="utt2spk"
        )
        transforms = {"feats": data.Pipeline([data.Cmvn(), *steps, data.Normalize()])}
        per_batch = 256 / (count * FRAMES) * 1e6
        start = time.perf_counter()
        reader = data.survey(reader, transforms, {"labels": FRAMES}).reader
        check = time.perf_counter() - start

        buffer = kind(reader, transforms, device=bench.device, **options)
        out = {slot: tensor.clone() for slot, tensor in next(iter(buffer)).slots.items()}
        exact = transforms["feats"](matrix.astype(np.float64), reader.cmvn(0, "feats"))
        bench.check(name, out["feats"].cpu(), torch.tensor(exact)[out["labels"].cpu()], 1e-5)
        start, own = time.perf_counter(), time.thread_time()
        _drain(buffer.epoch(out=out))
        if bench.cuda:
            torch.cuda.synchronize()
        wall, own = time.perf_counter() - start, time.thread_time() - own
        more = {"on the training thread": own * per_batch, "the check before training": check * per_batch}
        bench.row(name, wall * per_batch, {}, more=more)


def run(bench: Bench) -> None:
    for part in _archives, _chunk_files, _feeding:
        with tempfile.TemporaryDirectory() as folder, bench.alone():
            part(bench, Path(folder), np.random.default_rng(bench.seed))
