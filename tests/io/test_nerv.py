import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nerv_torch.io import Chunk, FormatError, lua, nerv, read_nerv, write_nerv


def chunk(table, body="1 2\n0.5 -1 \n"):
    text = f"{table}\n{body}".encode()
    return b"[%013d]\n" % (len(text) + 16) + text


def test_reads_what_nerv_wrote(data):
    chunks = read_nerv(data / "nerv/dnn_init.nerv")
    assert list(chunks) == [f"affine{i}_{slot}" for i in range(3) for slot in ("ltp", "bp")]
    weight = chunks["affine0_ltp"]
    assert (weight.type, weight.matrix.shape) == ("nerv.LinearTransParam", (13, 24))
    assert weight.matrix[0, :2].tolist() == np.float32([0.4761, -0.4912]).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_round_trip_keeps_the_bits(tmp_path, dtype, monkeypatch):
    monkeypatch.setattr(nerv, "BLOCK_BYTES", 37)  # numbers straddle blocks
    values = np.frombuffer(np.random.default_rng(0).bytes(8 * 300), dtype).reshape(20, -1).copy()
    values[np.isnan(values)] = np.inf
    metadata = {"info": {"message": 'a "b"\né', "list": [1, 2.5, {"end": True}]}}
    write_nerv(tmp_path / "a.nerv", [Chunk("a", "my.Type", [values, values[:0], values[:1]], metadata)])
    back = read_nerv(tmp_path / "a.nerv", dtype)["a"]
    assert (back.type, back.metadata) == ("my.Type", metadata)
    assert [m.tobytes() for m in back.matrices] == [values.tobytes(), b"", values[:1].tobytes()]


@pytest.mark.parametrize(
    "edit",
    [
        lambda b: b.replace(b"\n", b"\r\n"),
        lambda b: b"\xef\xbb\xbf" + b + b"\n\n",
        lambda b: b.replace(b" ", b"\t"),
        lambda b: b[:-1],
        lambda b: b.replace(b"\n", b"  \n"),
        lambda b: b.replace(b" \n", b"\n").strip(),
        lambda b: b.replace(b"\n", b"\n\n"),
    ],
)
def test_reads_files_as_editors_save_them(tmp_path, edit):
    (tmp_path / "a").write_bytes(edit(chunk('{type="t",id="a"}') + chunk('{id="b",type="t"}')))
    assert [c.matrix.tolist() for c in read_nerv(tmp_path / "a").values()] == [[[0.5, -1]]] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (chunk('{id=os.exit(1),type="t"}'), "byte 16.*only literals"),
        (chunk('{id="a"}'), "needs the strings"),
        (chunk('{id="a",type="t",info=' + "{" * 99 + "}" * 100), "nested over the limit"),
        (chunk('{id="a",type="t"}', "2000000000 2000000000\n1\n"), "'a'.*too few values"),
        (chunk('{id="a",type="t"}', "1 2\n1 x\n"), "expected numbers"),
        (chunk('{id="a",type="t"}', "1 2\n1 2 3\n"), "rows and columns"),
        (chunk('{id="a",type="t"}')[:-3], "cut short"),
        (chunk('{id="a",type="t"}') * 2, "same id"),
        (chunk('{id="a",type="t"}', "1 2\n1 234 \n")[:-3], "cut short"),
        (chunk('{id="a",type="t"}', "1 1\n5 \n" * 2)[:-7], "cut short"),
        (b"", "empty"),
        (b"[9999999999999]\n{}\n", "cut short"),
    ],
)
def test_refuses_bad_files(tmp_path, content, message):
    (tmp_path / "bad.nerv").write_bytes(content)
    with pytest.raises(FormatError, match=f"bad.nerv, .*{message}"):
        read_nerv(tmp_path / "bad.nerv")


@pytest.mark.parametrize("name", ["a.nerv", "a.nerv.gz"])
def test_chunks_larger_than_the_read_buffer(tmp_path, name):
    values = np.random.default_rng(0).standard_normal((50, 40), np.float32)
    write_nerv(tmp_path / name, [Chunk(key, "t", [values]) for key in "abc"])
    assert [c.matrix.tolist() for c in read_nerv(tmp_path / name).values()] == [values.tolist()] * 3


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(ValueError, match="two chunks"):
        write_nerv(tmp_path / "a", [Chunk("a", "t", [np.ones((1, 1))])] * 2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_lua_literals():
    text = rb"""{ 'a\n\065\x42', [ "k k" ] = -1.5e2; 0x10, n = nil, t = {true, {}}, }"""
    assert lua.loads(text) == {1: "a\nAB", "k k": -150.0, 2: 16, "n": None, "t": [True, {}]}


@given(
    st.recursive(
        st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text('ab1 \\"\n\0é'),
        lambda inner: st.lists(inner, min_size=1) | st.dictionaries(st.text('ab1 \\"\n\0é'), inner),
        max_leaves=5,
    )
)
def test_lua_round_trip(value):
    assert lua.loads(lua.dumps(value).encode()) == value


def test_a_carriage_return_separates_numbers(tmp_path):
    (tmp_path / "a").write_bytes(b"2 1\r3\r4\r")
    assert nerv.read_text_matrix(tmp_path / "a").tolist() == [[3], [4]]
