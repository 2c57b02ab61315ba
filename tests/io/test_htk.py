import numpy as np
import pytest

from nerv_torch.io import (
    FormatError,
    describe,
    frame_labels,
    htk,
    read_features,
    read_htk,
    read_kaldi,
    read_mlf,
    read_state_list,
    write_htk,
)


def test_kaldis_htk_output(data):
    for key, expected in read_kaldi(data / "formats/kaldi/feats.ark"):
        np.testing.assert_array_equal(read_htk(data / f"formats/kaldi/{key}.htk"), expected)


@pytest.mark.parametrize("name", ["fbank_htk.1", "fea_htk.1", "fea_htk.2", "plp_htk.1"])
def test_plain_hcopy_output(data, name):
    path = data / f"formats/htk/test.wav.{name}"
    np.testing.assert_array_equal(read_htk(path), np.fromfile(path, ">f4", offset=12).reshape(142, -1))


@pytest.mark.parametrize("name", ["s1.mfc", "test10.mfc"])
def test_compressed_with_checksum(data, tmp_path, name):
    path = data / "formats/htk" / name
    x, raw = read_htk(path), bytearray(path.read_bytes())
    # HTK computed the deltas before compressing, so they check the decoding independently.
    deltas = (x[3:-1, :13] - x[1:-3, :13] + 2 * (x[4:, :13] - x[:-4, :13])) / 10
    np.testing.assert_allclose(x[2:-2, 13:26], deltas, atol=1e-3)
    np.testing.assert_array_equal(read_htk(path, (3, 9)), x[3:10])

    fields = [(">i4", 0, 8), (">u2", 8, 12), (">f4", 12, 324), (">i2", 324, None)]
    swapped = b"".join(np.frombuffer(raw[start:end], dtype).byteswap().tobytes() for dtype, start, end in fields)
    words, check = np.frombuffer(swapped[12:-2], "<u2").tolist(), 0
    for word in words:
        check = (check * 65536 + word) % 36897
    for tail in swapped[-2:], check.to_bytes(2, "little"):  # swapped afterwards, or written so
        (tmp_path / "little").write_bytes(swapped[:-2] + tail)
        np.testing.assert_array_equal(read_htk(tmp_path / "little"), x)

    raw[500] ^= 1
    (tmp_path / name).write_bytes(raw)
    with pytest.raises(FormatError, match=f"{name}, byte .*checksum"):
        read_htk(tmp_path / name)


@pytest.mark.parametrize("order", ["big", "little"])
@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (256, 64), (7, 39)])
def test_round_trip_finds_the_byte_order(tmp_path, order, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    write_htk(tmp_path / "a", x, byte_order=order)
    np.testing.assert_array_equal(read_htk(tmp_path / "a"), x)
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-1])
    with pytest.raises(FormatError, match="cut short"):
        read_htk(tmp_path / "a")


def test_scripts(tmp_path):
    x = np.arange(20, dtype=np.float32).reshape(10, 2)
    (tmp_path / "d").mkdir()
    write_htk(tmp_path / "d/all.mfc", x)
    (tmp_path / "list").write_bytes(b"\xef\xbb\xbfd/all.mfc\r\n\r\nx/part.mfc=d/all.mfc[2,4]\r\n")
    read = dict(read_features("htk:list", base=tmp_path))
    assert {key: value.tolist() for key, value in read.items()} == {"all": x.tolist(), "x/part": x[2:5].tolist()}
    for line, message in ("a=d/all.mfc[2,10]", "outside"), ("a=d/all.mfc[2]", "line 1"), ("a.mfc\na.plp", "twice"):
        (tmp_path / "list").write_text(line)
        with pytest.raises(FormatError, match=message):
            list(read_features("htk:list", base=tmp_path))


def test_cntk_style_sample(data):
    folder = data / "formats/htk"
    ((name, labels),) = read_mlf(folder / "excerpt.mlf")
    with htk.open_file(folder / "excerpt.scp") as source:
        first, last = htk.read_script(source)[name].frames
    states = read_state_list(folder / "state.list")
    ids = frame_labels(labels, states)
    assert len(ids) == last + 1 - first
    assert ids[[0, 1, 26, 27]].tolist() == [states[f"sil[{n}]"] for n in (2, 4, 4, 2)]


def test_mlfs_that_are_not_alignments(data):
    name, labels = next(read_mlf(data / "formats/htk/recout.mlf"))
    assert (name, labels[0][:3]) == ("test1", ("NO", 900000, 7800000))
    with pytest.raises(FormatError, match="line 3: expected a label from frame 0"):
        frame_labels(labels, {"NO": 0})
    name, labels = next(read_mlf(data / "formats/htk/aligned.mlf"))
    with pytest.raises(FormatError, match="line 3: 'sil' has no start"):
        frame_labels(labels, {"sil": 0})


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("0 199999 a\n199999 199999 sp\n199999 300000 7 -1.5\n///\n0 300000 a\n.\n", [0, 0, 1]),
        ("0 100000 b\n.\n", "line 3: 'b' is not in the state list"),
        ("0 999999999999999999 a\n.\n", "line 3: .*over the limit"),
        ("0 100000 a\n", "line 2: .*cut short"),
        ('0 100000 a\n"*/v.lab"\n.\n', "line 4: .*no closing"),
    ],
)
def test_mlf_rules(tmp_path, body, outcome):
    (tmp_path / "a.mlf").write_text('#!MLF!#\n"*/u.lab"\n' + body)

    def read():
        return [frame_labels(labels, {"a": 0, "7": 1}).tolist() for _, labels in read_mlf(tmp_path / "a.mlf")]

    if isinstance(outcome, list):
        assert read() == [outcome]
    else:
        with pytest.raises(FormatError, match=outcome):
            read()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("formats/htk/s1.mfc", "HTK MFCC_D_A_C_K_0, 181 x 39"),
        ("formats/htk/aligned.mlf", "label file, 200 entries"),
        ("formats/htk/excerpt.scp", "HTK script"),
        ("formats/kaldi/lstmp.nnet", "LstmProjected: 13 to 8"),
        ("formats/kaldi/post.txt.ark", "posterior of 98 frames"),
        ("formats/kaldi/pdf.ark.gz", "98 int32"),
        ("formats/kaldi/feats.range.scp", "Kaldi script"),
        ("formats/kaldi/cmvn.global.mat", "2 x 14"),
        ("nerv/dnn_init.nerv", "affine0_ltp: nerv.LinearTransParam 13 x 24"),
    ],
)
def test_describe_tells_every_format(data, name, text):
    assert text in describe(data / name)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("x=.../a.mfc[0,1]", {"x": [0, 1]}),
        ("x.mfc=...\\a.mfc[1,1]\n.../b c.mfc", {"x": [1], "b c": [7]}),
        ("d/a.mfc 'd/b c.mfc'", {"a": [0, 1, 2], "b c": [7]}),
        ('"d/b c.mfc"\t"x=d/a.mfc[2,2]"', {"b c": [7], "x": [2]}),
        ("x=d/a.mfc[0,0] y=d/a.mfc[1,2]", {"x": [0], "y": [1, 2]}),
        ("x = d/b c.mfc[0, 0]", {"x": [7]}),
    ],
)
def test_scripts_of_htk_and_cntk(tmp_path, script, expected):
    (tmp_path / "d").mkdir()
    write_htk(tmp_path / "d/a.mfc", [[0], [1], [2]])
    write_htk(tmp_path / "d/b c.mfc", [[7]])
    (tmp_path / "d/list").write_text(script)
    assert {key: x.ravel().tolist() for key, x in read_features("htk:d/list", base=tmp_path)} == expected


def test_padding_is_ignored_but_not_another_frame(tmp_path):
    write_htk(tmp_path / "a", [[1, 2]])
    sound = (tmp_path / "a").read_bytes()
    (tmp_path / "a").write_bytes(sound + bytes(2))
    assert read_htk(tmp_path / "a").tolist() == [[1, 2]]
    (tmp_path / "a").write_bytes(sound + bytes(8))
    with pytest.raises(FormatError, match="corrupt"):
        read_htk(tmp_path / "a")


@pytest.mark.parametrize(
    ("written", "name"),
    [
        (b'"a b"', "a b"),
        (b"'a \"b'", 'a "b'),
        (rb'"a\"b"', 'a"b'),
        (rb"\'em", "'em"),
        (b"don't", "don't"),
        (rb"caf\303\251", "café"),
        (rb"r\\", "r\\"),
        (b'"7"', "7"),
        (b"\xd6\xd0", "\udcd6\udcd0"),
        ("a\u00a0b".encode(), "a\u00a0b"),
    ],
)
def test_labels_and_states_follow_htks_quoting(tmp_path, written, name):
    (tmp_path / "a.mlf").write_bytes(b'#!MLF!#\nmade by HVite\n"*/u.lab" first\n+0 2.0e+05 %s -1.5\n.\n.\n' % written)
    (tmp_path / "states").write_bytes(b"sil\n%s\n" % written)
    ((key, labels),) = read_mlf(tmp_path / "a.mlf")
    assert (key, labels[0].name) == ("u", name)
    assert frame_labels(labels, read_state_list(tmp_path / "states")).tolist() == [1, 1]
