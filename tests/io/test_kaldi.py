import gzip
import io
import struct
import sys

import numpy as np
import pytest

from nerv_torch.io import (
    CommandError,
    FormatError,
    KaldiWriter,
    Posterior,
    read_kaldi,
    read_kaldi_object,
    write_kaldi,
    write_kaldi_object,
)

RANDOM = np.random.default_rng(0)
MATRICES = {"a": RANDOM.standard_normal((5, 3), np.float32), "b": RANDOM.standard_normal((1, 3), np.float32)}
FRAMES = [[(3, 0.25), (7, 0.75)], [], [(0, 1.0)]]
TABLES = {  # by the Kaldi program that copies them
    "copy-feats": MATRICES,
    "copy-vector": {"a": np.float32([1.5, -2]), "b": np.float32([1e-30])},
    "copy-int-vector": {"a": np.int32([4, 4, 70000]), "b": np.int32([]), "c": np.int32([-1])},
    "copy-post": {"a": Posterior.from_frames(FRAMES[:1]), "b": Posterior.from_frames(FRAMES)},
}


def plain(table):
    return [(k, list(v) if isinstance(v, Posterior) else (v.dtype, v.tolist())) for k, v in dict(table).items()]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sample(data):
    return lambda specifier: dict(read_kaldi(specifier, base=data / "formats/kaldi"))


@pytest.mark.parametrize(
    ("specifier", "expected"),
    [(f"{form}:feats.{cm}.{form}", f"feats.{cm}.decoded") for cm in ("CM", "CM2", "CM3") for form in ("ark", "scp")]
    + [("scp:feats.range.scp", "feats.range.decoded"), ("scp,s,cs:feats.scp", "feats"), ("ark,t:post.txt.ark", "post")]
    + [
        (specifier, "pdf") for specifier in ("ark:pdf.ark.gz", "ark:pdf.txt.ark", "pdf.scp", "ark:gunzip -c pdf.*.gz |")
    ],
)
def test_samples_give_kaldis_own_values(sample, specifier, expected):
    assert plain(sample(specifier)) == plain(sample(f"ark:{expected}.ark"))


def test_text_and_keyless_samples(sample, data):
    feats = np.concatenate(list(sample("ark:feats.ark").values()))
    for specifier in "ark:feats.txt.ark", "scp:feats.txt.scp":
        np.testing.assert_allclose(np.concatenate(list(sample(specifier).values())), feats, rtol=1e-6)
    for name in "cmvn.global.mat", "cmvn.global.txt":
        np.testing.assert_allclose(read_kaldi_object(data / "formats/kaldi" / name)[0], [*feats.sum(0), 254], rtol=1e-5)
    assert [post.ids.tolist() for post in sample("ark:post.ark").values()] == [
        ids.tolist() for ids in sample("ark:pdf.ark").values()
    ]


@pytest.mark.parametrize("shape", [(9, 1), (300, 40), (10, 1500)])
def test_compressed_matrices_equal_an_independent_reader(shape):
    peer = pytest.importorskip("kaldi_native_io")
    with peer.CompressedMatrixWriter("ark:a.ark") as writer:
        for method in "kSpeechFeature", "kTwoByteAuto", "kOneByteAuto":
            writer.write(method, RANDOM.standard_normal(shape, np.float32), getattr(peer.CompressionMethod, method))
    with peer.SequentialFloatMatrixReader("ark:a.ark") as reader:
        expected = {key: value.copy() for key, value in reader}
    for key, value in read_kaldi("ark:a.ark"):
        np.testing.assert_allclose(value, expected.pop(key), rtol=0, atol=1e-6)
    assert not expected


@pytest.mark.parametrize("options", ["ark,scp", "ark,t,scp"])
@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_round_trip(options, table):
    write_kaldi(f"{options}:a.ark,a.scp", table)
    assert plain(read_kaldi("ark:a.ark")) == plain(read_kaldi("scp:a.scp")) == plain(table)


@pytest.mark.parametrize(("ours", "theirs"), [("ark,scp", "ark"), ("ark,t,scp", "ark"), ("ark,scp", "ark,t")])
@pytest.mark.parametrize("program", TABLES)
def test_real_kaldi_reads_ours_and_we_read_its(kaldi, program, ours, theirs):
    table = TABLES[program]
    if theirs == "ark,t" and program == "copy-feats":  # Kaldi writes seven digits
        table = {key: value.round() for key, value in table.items()}
    write_kaldi(f"{ours}:a.ark,a.scp", table)
    kaldi(f"{program} scp:a.scp {theirs}:b.ark")
    assert plain(read_kaldi("ark:b.ark")) == plain(table)


def test_doubles_and_keyless_objects():
    for binary in True, False:
        for value in RANDOM.standard_normal((2, 3)), RANDOM.standard_normal(3):
            write_kaldi_object("one", value, binary=binary)
            assert read_kaldi_object("one").tobytes() == value.tobytes()


def test_standard_streams(capsysbinary, monkeypatch):
    write_kaldi("ark:-", MATRICES)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(capsysbinary.readouterr().out))))
    assert plain(read_kaldi("ark:-")) == plain(MATRICES)


def test_ranges(tmp_path):
    write_kaldi("ark:a.ark", MATRICES)
    (tmp_path / "a.scp").write_text("r a.ark:2[1:2]\nc a.ark:2[:,1:1]\nslack a.ark:2[3:6]\n")
    a = MATRICES["a"]
    assert plain(read_kaldi("a.scp")) == plain({"r": a[1:3], "c": a[:, 1:2], "slack": a[3:]})
    for bad in "2[0:9]", "2[2:1]", "2[0:1,0:3]", "2[-1:1]", "999":
        (tmp_path / "a.scp").write_text(f"r a.ark:{bad}\n")
        with pytest.raises(FormatError, match=r"a\.(ark, byte|scp, line)"):
            list(read_kaldi("a.scp"))


@pytest.mark.parametrize("name", ["feats.CM", "feats.CM2", "feats.txt", "pdf", "post", "post.txt"])
def test_a_range_of_rows_of_every_form(sample, tmp_path, name):
    (tmp_path / "a.scp").write_text(f"u {name}.ark:11[30:40]")
    assert plain(sample(f"scp:{tmp_path}/a.scp")) == plain({"u": sample(f"ark:{name}.ark")["fash-an251"][30:41]})


def test_a_keyless_vector_is_never_a_posterior(tmp_path):
    (tmp_path / "counts").write_text("[ 3 4 ] \n")
    assert read_kaldi_object("counts").tolist() == [3, 4]


def test_text_as_editors_save_it(tmp_path):
    (tmp_path / "a.ark").write_bytes(b"\xef\xbb\xbfm\t[\r\n 1\t2\r\n\r\n 3 4 ]\r\n\r\ni 1 2\r\ne\r\nv  [ 5 ]")
    assert [(k, v.tolist()) for k, v in read_kaldi("a.ark")] == [
        ("m", [[1, 2], [3, 4]]), ("i", [1, 2]), ("e", []), ("v", [5])
    ]  # fmt: skip
    write_kaldi("ark:a b.ark", MATRICES)
    (tmp_path / "a.scp").write_bytes(b"\xef\xbb\xbfa\ta b.ark:2 \r\n\r\n")
    assert plain(read_kaldi("a.scp")) == plain({"a": MATRICES["a"]})


def test_pipes_run_only_where_allowed(tmp_path):
    write_kaldi("ark:| gzip > a.gz", MATRICES)
    assert plain(read_kaldi("ark:gunzip -c a.gz | cat |")) == plain(MATRICES)
    write_kaldi_object("one", MATRICES["a"])
    (tmp_path / "a.scp").write_text("a touch ran; cat one |[0:1]\n")
    with pytest.raises(CommandError, match="not run"):
        list(read_kaldi("ark:touch ran |", commands="none"))
    with pytest.raises(CommandError, match=r"a\.scp, line 1.*not run"):
        list(read_kaldi("scp:a.scp"))
    assert not (tmp_path / "ran").exists()
    assert plain(read_kaldi("scp:a.scp", commands="all")) == plain({"a": MATRICES["a"][:2]})


@pytest.mark.parametrize("command", ["cat a.ark; exit 3", "cat absent | cat", "head -c 30 a.ark; exit 1", "kill -9 $$"])
def test_a_failed_pipe_is_an_error(command):
    write_kaldi("ark:a.ark", MATRICES)
    with pytest.raises(CommandError, match="failed with status"):
        list(read_kaldi(f"ark:{command} |"))


@pytest.mark.parametrize("rows", [1, 100_000])
def test_a_failed_output_pipe_is_an_error(rows):
    with pytest.raises(CommandError, match="status 4"):
        write_kaldi("ark:| exit 4", {"a": np.zeros((rows, 10))})


def test_a_pipe_may_be_left_early():
    reader = read_kaldi("ark:yes a 1 2 |")
    assert next(reader)[0] == "a"
    reader.close()
    assert len(list(read_kaldi("ark:yes a 1 2 | head -n 3 |"))) == 3


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "content",
    [
        b"u \0BFM " + struct.pack("<bibi", 4, 2**31 - 1, 4, 2**31 - 1),
        b"u \0BFM " + struct.pack("<bibi", 4, 30_000, 4, 30_000) + b"\0" * 99,
        b"u \0BFM " + struct.pack("<bibi", 4, -1, 4, -1) + b"\0" * 4,
        b"u \0BFM " + struct.pack("<bibi", 4, 2**31 - 1, 4, 0),
        b"u \0BCM " + struct.pack("<ffii", 0, 1, 2**30, 1),
        b"u \0B" + struct.pack("<bi", 4, 2**29),
        b"u \0BSM " + b"\0" * 20,
        b"u  [\n 1 2\n 3 ]\n",
        b"u  [\n 1 2\n",
        b"u 1 2.5\n",
        b"u  [\r 1 2\r 3 4 ]\r",
        b"u [ 1 ] [ 2 1 ]\n",
        b"u ",
    ],
)
def test_refuses_corrupt_objects_by_name_and_offset(tmp_path, content, pack):
    (tmp_path / "bad.ark").write_bytes(pack(content))
    with pytest.raises(FormatError, match=r"bad\.ark, byte \d+ \(key 'u'\)"):
        list(read_kaldi("ark:bad.ark"))


@pytest.mark.parametrize("specifier", ["ark", "scp:a", "ark,scp:a", "ark,scp:-,a", "ark,scp:a.gz,b", "ark,x:a"])
def test_refuses_bad_wspecifiers(specifier):
    with pytest.raises(ValueError, match=specifier):
        KaldiWriter(specifier)


def test_a_failed_write_leaves_no_file(tmp_path):
    with pytest.raises(ValueError, match="not a key"):
        write_kaldi("ark,scp:a.ark,a.scp", {**MATRICES, "two words": MATRICES["a"]})
    assert not list(tmp_path.iterdir())


def test_the_wrong_form_is_named(tmp_path):
    write_kaldi(f"ark,scp:{tmp_path}/a.ark,{tmp_path}/a.scp", {"a": np.ones((2, 3), np.float32)})
    with pytest.raises(FormatError, match="this is a script"):
        list(read_kaldi(f"ark:{tmp_path}/a.scp"))
    with pytest.raises(FormatError, match="this is an archive"):
        list(read_kaldi(f"scp:{tmp_path}/a.ark"))


def test_a_missing_archive_says_where_relative_paths_start(tmp_path):
    (tmp_path / "a.scp").write_text("a test/a.ark:2\n")
    with pytest.raises(FileNotFoundError) as caught:
        list(read_kaldi("scp:a.scp", base=tmp_path))
    assert caught.value.__notes__ == [f"The script names it for the key 'a'. Relative paths start at {tmp_path}."]


def test_a_writer_needs_its_block(tmp_path):
    with pytest.raises(RuntimeError, match="`with` block"):
        KaldiWriter(f"ark:{tmp_path}/a.ark").write("a", np.ones(3))


@pytest.mark.parametrize(
    ("specifier", "content"),
    [
        ("ark:f", b"a\n[ 1 2\n 3 4 ]\n"),
        ("ark:f", b"a [ -1 2e0 ; ]\nb []\n"),
        ("ark t:f", b"a\t[\n1 2]\n"),
        ("ark:f:12", b"x [\n 9 9 ]\n\na [\n 1 2 ]\n"),
        ("ark: < f", b"a [\n 1 2 ]\n"),
        ("scp:f", b"caf\xe9 m.ark:2\n"),
        ("scp:f", "a\u00a0b\u3000c m.ark:2[1:2,:]\n".encode()),
    ],
)
def test_reads_what_real_kaldi_reads(kaldi, tmp_path, monkeypatch, specifier, content):
    write_kaldi("ark:m.ark", MATRICES)
    (tmp_path / "f").write_bytes(content)
    specifier, _, redirected = specifier.partition(" < ")
    kaldi(f"copy-feats '{specifier}' ark:theirs.ark < f")
    if redirected:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))
    assert plain(read_kaldi(specifier)) == plain(read_kaldi("ark:theirs.ark")) != []


def test_an_empty_compressed_matrix_in_mid_archive(kaldi):
    kaldi(r"printf 'e [ ]\na [ 1 2 ]\n' | copy-feats --compress=true ark:- ark,scp:a.ark,a.scp")
    for name in "a.ark", "a.scp":
        assert [(key, value.tolist()) for key, value in read_kaldi(name)] == [("e", []), ("a", [[1, 2]])]


def test_a_segment_of_a_long_compressed_recording(tmp_path):
    rows = 40_000
    percentiles = np.array([0, 100, 200, 65535] * 2, "<u2").tobytes()
    (tmp_path / "a.ark").write_bytes(
        b"a \0BCM " + struct.pack("<ffii", 0, 1, rows, 2) + percentiles + RANDOM.bytes(2 * rows)
    )
    (tmp_path / "a.scp").write_text("a a.ark:2[30000:30009]\n")
    assert plain(read_kaldi("a.scp")) == plain({"a": dict(read_kaldi("a.ark"))["a"][30000:30010]})


def test_an_object_at_an_offset():
    write_kaldi("ark:a.ark", MATRICES)
    assert read_kaldi_object("a.ark:2").tolist() == MATRICES["a"].tolist()


def test_the_later_of_text_and_binary_holds(tmp_path):
    write_kaldi("ark,t,b:a.ark", MATRICES)
    assert (tmp_path / "a.ark").read_bytes().startswith(b"a \0B")


def test_a_posterior_with_no_pairs_follows_the_entries_before_it():
    table = {"a": Posterior.from_frames(FRAMES), "b": Posterior.from_frames([[], []])}
    write_kaldi("ark,scp:a.ark,a.scp", table)
    assert plain(read_kaldi("a.ark")) == plain(read_kaldi("a.scp")) == plain(table)


def test_large_integers_at_the_end_of_a_file_are_not_a_cut_posterior():
    for values in [1, 5, 2**31 - 1], [1, 5, -1], [2**30, 1, 2**30], RANDOM.integers(2**31, size=50):
        write_kaldi("ark:a.ark", {"a": values})
        assert dict(read_kaldi("a.ark"))["a"].tolist() == list(values)


@pytest.mark.parametrize("end", ["", "   "])
def test_one_frame_of_text_is_told_by_the_next_entry(tmp_path, end):
    (tmp_path / "a.ark").write_text(f"a [ 1 0.5 ]{end}\nb [ 0 1 ] [ 2 1 ]{end}\n")
    assert plain(read_kaldi("a.ark")) == [("a", [[(1, 0.5)]]), ("b", [[(0, 1)], [(2, 1)]])]
