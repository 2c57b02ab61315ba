"""A reader that is given a file of another kind says which."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pytest

from nerv_torch import io
from nerv_torch.data import Table, TextReader

WAV = (
    b"RIFF" + struct.pack("<I", 236) + b"WAVEfmt " + struct.pack("<IHHIIHH", 16, 1, 1, 8000, 16000, 2, 16) + bytes(208)
)
MATRIX = b"\0BFM " + struct.pack("<bibif", 4, 1, 4, 1, 2)
FILES = {
    "audio .WAV": WAV,
    "audio .WAV.": b"utt1 " + WAV,
    "audio .FLAC": b"fLaC\0\0\0\x22" + bytes(range(99)),
    "SPHERE": b"NIST_1A\n   1024\nend_head\n" + bytes(99),
    "transcripts": "utt1 HELLO WORLD.\nutt2 café\n".encode(),
    "transcripts or": b"utt1 [noise] yes\n",
    "nnet3 examples": b"utt1-0 \0B<Nnet3Eg> <NumIo> \4\2\0\0\0",
    "nnet3 examples.": b"utt1-0 <Nnet3ChainEg> <NumInputs> 1\n",
    "prototype": b"<NnetProto>\n<Sigmoid> <InputDim> 2 <OutputDim> 2\n</NnetProto>\n",
    "lattice": gzip.compress(b"utt1 \xd6\xfd\xb2\x7e\6\0\0\0vector"),
    "lattice or": b"utt1 \n0 1 5 3.5,40.25,1_2_2\n1\n\n",
    "segments": b"utt1 rec1 0.00 1.50\n",
    "NumPy": b"\x93NUMPY\1\0v\0{'descr': '<f4'}\n",
    "UTF-16": "utt1 a.ark:5\n".encode("utf-16"),
    "HTK parameter file": struct.pack(">iihH2f", 2, 100000, 4, 9, 1, 2),
    "master label file": b'#!MLF!#\n"*/a.lab"\n0 100000 a\n.\n',
    "one Kaldi object with no key": MATRIX,
}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("specifier", ["ark:f", "scp:f", "htk:f", "ark:cat f |"])
@pytest.mark.parametrize("kind", FILES)
def test_a_table_names_it(kind, specifier):
    if kind == "HTK parameter file" and "|" in specifier:
        kind = "audio .WAV"  # only its size tells an HTK file, and a pipe has none
    Path("f").write_bytes(FILES[kind])
    for read in Table, lambda specifier: list(io.read_features(specifier)):
        with pytest.raises(io.FormatError, match=f"f.*: this is .*{kind}"):
            read(specifier)


@pytest.mark.parametrize(
    "read",
    [io.read_htk, io.read_nerv, io.read_nnet1, io.read_kaldi_object, io.read_state_list, io.describe, TextReader],
)
def test_every_reader_names_audio(read):
    Path("f").write_bytes(WAV)
    with pytest.raises(io.FormatError, match="this is audio"):
        read("f")


@pytest.mark.parametrize(
    ("content", "offset", "message"),
    [
        (WAV, "", "audio"),
        (FILES["nnet3 examples"], ":7", "nnet3 examples"),
        (FILES["HTK parameter file"], "", "htk:SCRIPT"),
        (b"utt1 " + MATRIX, "", "an archive.*with its offset"),
        (b"utt1  [\n 1 2 ]\n", "", "an archive.*with its offset"),
        (b"17 1 2\n18 3 4\n", "", "an archive.*with its offset"),
    ],
)
def test_what_a_script_points_to(content, offset, message):
    Path("f").write_bytes(content)
    Path("a.scp").write_text(f"utt1 f{offset}\n")
    with pytest.raises(io.FormatError, match=f"f.*utt1.*this is .*{message}"):
        list(io.read_kaldi("a.scp"))


def test_a_text_archive_is_not_a_script():
    io.write_kaldi("ark,t:f", {"a": np.ones((2, 2))})
    with pytest.raises(io.FormatError, match="this is an archive"):
        Table("scp:f")


def test_a_later_fault_is_not_blamed_on_the_kind():
    io.write_kaldi_object("hello", np.ones((1, 1)))
    Path("a.scp").write_text("utt1 hello\nutt2\n")
    with pytest.raises(io.FormatError, match="line 2: expected a key and a value"):
        Table("a.scp")
