"""A parser reads a damaged file or raises a FormatError that names it, and takes little memory either way."""

import os
import random
import struct
import tracemalloc

import numpy as np
import pytest

from nerv_torch import io
from nerv_torch.data import Table

ROUNDS = int(os.environ.get("NERV_FUZZ_ROUNDS", "120"))
MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4) / 7
TABLE = {"m": MATRIX, "v": MATRIX[0].astype(np.float64), "i": np.arange(5), "e": MATRIX[:0]}
POSTERIORS = {key: io.Posterior.from_frames([[(1, 0.5), (2, 0.5)], [], [(3, 1.0)]]) for key in "ab"}
COMPONENTS = [
    io.Component("Splice", 2, 4, {"offsets": np.array([-1, 1])}),
    io.Component("AffineTransform", 4, 3, {"weight": MATRIX, "bias": MATRIX[:, 0]}, {"LearnRateCoef": 1}),
    io.Component("Softmax", 3, 3),
]
HEADER = struct.pack("<ffii", -1, 2, 3, 2)
SPLINTERS = [b"\xff\xff\xff\x7f", b"\xff\xff\xff\xff", b"\0\0\0\x10", b"\0\0\0\0", b"999999999999", b"1e999", b"nan"]
SPLINTERS += [bytes([byte]) for byte in b'[]{}<>"\\ \r\n\0\4-.:;=']


def archive(path):
    table = Table(path)
    return list(io.read_kaldi(path)), [table[key] for key in table]


def script(path):
    io.write_kaldi(f"ark:{path}.ark", TABLE)
    try:
        list(io.read_kaldi(f"scp:{path}", base=path.parent))
    except (FileNotFoundError, IsADirectoryError):
        assert path.read_bytes()  # the damage has named another file


def alignments(path):
    return [io.frame_labels(labels, {"a": 0}, name=str(path)) for _, labels in io.read_mlf(path)]


def literal(content):
    return lambda path: path.write_bytes(content)


CASES = {
    "ark": (lambda path: io.write_kaldi(f"ark:{path}", TABLE), archive),
    "text ark": (lambda path: io.write_kaldi(f"ark,t:{path}", TABLE | POSTERIORS), archive),
    "posteriors": (lambda path: io.write_kaldi(f"ark:{path}", POSTERIORS), archive),
    "gzip": (lambda path: io.write_kaldi(f"ark:| gzip -n > '{path}'", TABLE), archive),
    "compressed": (literal(b"a \0BCM " + HEADER + bytes(range(22)) + b"b \0BCM2 " + HEADER + bytes(12)), archive),
    "script": (literal(b"m fuzzed.ark:2[0:1,1:2]\nn fuzzed.ark:2\n"), script),
    "nerv": (
        lambda path: io.write_nerv(path, [io.Chunk("a", "t", [MATRIX], {"info": {"k": [1, "\n"]}})]),
        io.read_nerv,
    ),
    "nnet1": (lambda path: io.write_nnet1(path, COMPONENTS), io.read_nnet1),
    "text nnet1": (lambda path: io.write_nnet1(path, COMPONENTS, binary=False), io.read_nnet1),
    "htk": (lambda path: io.write_htk(path, MATRIX[:1]), io.read_htk),
    "packed htk": (literal(struct.pack(">iihH2f2h", 6, 1, 2, 0o2011, 2, 3, 4, 5)), io.read_htk),
    "mlf": (literal(b'#!MLF!#\n"*/u.lab"\n0 100000 a -1.5\n100000 300000 a\n.\n'), alignments),
}


def damage(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(content))
        splinter = rng.choice([*SPLINTERS, rng.randbytes(1), b""])
        content[at : at + rng.choice([0, len(splinter), len(splinter), 1, len(content)])] = splinter
    return content


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", CASES)
def test_damaged_files(tmp_path, case):
    (write, read), path, rng = CASES[case], tmp_path / "fuzzed", random.Random(case)
    write(path)
    read(path)
    sound, refusals = path.read_bytes(), []
    tracemalloc.start()
    try:
        for _ in range(ROUNDS):
            path.write_bytes(damage(sound, rng))
            for parser in read, io.describe:
                try:
                    parser(path)
                except io.FormatError as error:
                    refusals.append(str(error))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (80 << 20 if case == "mlf" else 16 << 20)  # an MLF's times stand for up to 2^24 frames
    assert len(refusals) > ROUNDS // 4
    assert all(str(tmp_path) in message for message in refusals)


@pytest.mark.parametrize("case", ["ark", "posteriors", "compressed", "gzip", "nerv", "nnet1", "htk", "packed htk"])
def test_a_cut_is_refused_unless_it_falls_between_entries(tmp_path, case):
    (write, read), path = CASES[case], tmp_path / "cut"
    write(path)
    sound, accepted = path.read_bytes(), 0
    for size in range(1, len(sound)):
        path.write_bytes(sound[:size])
        try:
            read(path)
            accepted += 1
        except io.FormatError:
            pass
    # A .nerv file loses only its last space and newline.
    assert accepted == {"ark": 3, "posteriors": 1, "compressed": 1, "nerv": 2}.get(case, 0)


@pytest.mark.parametrize("form", ["ark", "scp"])
@pytest.mark.parametrize("seed", range(10))
def test_a_cut_posterior_is_never_read_as_integers(tmp_path, form, seed):
    rng = random.Random(seed)
    frames = [[(rng.randrange(9000), rng.random()) for _ in range(rng.randint(1, 3))] for _ in range(3 + seed)]
    io.write_kaldi(f"ark,scp:{tmp_path}/a.ark,{tmp_path}/a.scp", {"a": io.Posterior.from_frames(frames)})
    sound = (tmp_path / "a.ark").read_bytes()
    for size in range(4, len(sound), 5):  # after each number
        (tmp_path / "a.ark").write_bytes(sound[:size])
        with pytest.raises(io.FormatError, match="cut short"):
            list(io.read_kaldi(tmp_path / f"a.{form}"))


def test_a_cut_text_matrix_is_refused(tmp_path):
    io.write_kaldi(f"ark,t:{tmp_path}/a", {"key": MATRIX})
    sound = (tmp_path / "a").read_bytes()
    for size in range(1, len(sound) - 1):
        (tmp_path / "a").write_bytes(sound[:size])
        with pytest.raises(io.FormatError, match="cut short"):
            list(io.read_kaldi(tmp_path / "a"))
