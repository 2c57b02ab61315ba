import struct

import numpy as np
import pytest

from nerv_torch.io import FormatError, read_nnet1, write_nnet1


@pytest.mark.parametrize("name", ["dnn", "lstmp", "feature_transform"])
def test_text_equals_binary_and_we_write_kaldis_bytes(data, tmp_path, name):
    path = data / f"formats/kaldi/{name}.nnet"
    binary, text = read_nnet1(path), read_nnet1(path.with_suffix(".txt.nnet"))
    for a, b in zip(binary, text, strict=True):
        assert (a.type, a.dim_in, a.dim_out, a.options) == (b.type, b.dim_in, b.dim_out, b.options)
        for key, values in a.arrays.items():
            np.testing.assert_allclose(b.arrays[key], values, rtol=1e-6)
    write_nnet1(tmp_path / "text", binary, binary=False)
    write_nnet1(tmp_path / "binary", read_nnet1(tmp_path / "text"))
    assert (tmp_path / "binary").read_bytes() == path.read_bytes()


def test_the_old_form_has_no_options_or_end_marks(tmp_path):
    (tmp_path / "a").write_text("<AffineTransform> 1 2\r\n [\r\n 1 2 ]\r\n [ 3 ]\r\n<Sigmoid> 1 1\r\n")
    affine, sigmoid = read_nnet1(tmp_path / "a")
    assert (affine.arrays["weight"].tolist(), affine.arrays["bias"].tolist(), sigmoid.type) == (
        [[1, 2]],
        [3],
        "Sigmoid",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<Nnet> <KlHmm> 2 2 </Nnet>", "<KlHmm> is not supported"),
        ("<Nnet> <AddShift> 1 1 <Odd> 1 [ 1 ] </Nnet>", "a known option, not <Odd>"),
        ("<Nnet> <AddShift> 1 1 [ nan ] </Nnet>", "not finite"),
        ("<Nnet> <AddShift> 2 2 [ 1 2", "cut short"),
        ("<Nnet> <BlockSoftmax> 4 4 [ 1 2 ] </Nnet>", "add up to its width 4"),
        ("<Nnet> <Copy> 2 4 [ 0 1 ] </Nnet>", "between 1 and 4"),
        ("<Nnet> <MaxPoolingComponent> 2 4 <PoolSize> 2 </Nnet>", "positive <PoolStep>"),
        ("<MaxPoolingComponent> 2 5 <PoolSize> 2 <PoolStep> 2 <PoolStride> 1", "do not cover a length of 5"),
        ("<ParallelComponent> 1 1 <NestedNnetCount> 0 </ParallelComponent>", "from width 1 to 1"),
        ("<ParallelComponent> 1 1 <NestedNnetCount> 1 <NestedNnet> 1 " * 20, "nested more than 16"),
        ("<Nnet> <Sigmoid> 2 2 <!EndOfComponent>", "cut short"),
        ("<Nnet> <Sigmoid> 2 2 <Tanh> 3 3 </Nnet>", "takes width 3, but is given 2"),
        ("<Nnet> <AddShift> 2 2 [ 1 ]\n</Nnet>", r"shape \(1,\), not \(2,\)"),
        ("<Nnet> <Splice> 5 2 [ 0 1 ]\n</Nnet>", "offsets"),
        ("", "cut short"),
    ],
)
def test_refusals(tmp_path, text, message):
    (tmp_path / "bad.nnet").write_text(text)
    with pytest.raises(FormatError, match=f"bad.nnet, byte .*{message}"):
        read_nnet1(tmp_path / "bad.nnet")


PLAIN = (
    "<Nnet>\n<AffineTransform> 2 2\n<LearnRateCoef> 0.5 [\n 1 2\n 3 4 ]\n [ 5 6 ]\n<Dropout> 2 2\n<Tanh> 2 2\n</Nnet>\n"
)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN.lower(),
        PLAIN.upper(),
        "\ufeff" + PLAIN.replace("\n", " \r\n\r\n").replace(" ", "\t"),
        PLAIN.replace("2\n 3", "2; 3").replace("\n", " "),
        PLAIN.replace("[ 5 6 ]", "[5 +6e0]"),
        PLAIN + "<Nnet>\n<Sigmoid> 2 2\n</Nnet>\n",  # Kaldi stops at the first </Nnet>
    ],
)
def test_case_and_layout_do_not_matter(tmp_path, text):
    (tmp_path / "a").write_bytes(text.encode())
    affine, *rest = read_nnet1(tmp_path / "a")
    assert [component.type for component in (affine, *rest)] == ["AffineTransform", "Dropout", "Tanh"]
    assert affine.options == {"LearnRateCoef": 0.5}
    np.testing.assert_equal(affine.arrays, {"weight": np.array([[1, 2], [3, 4]]), "bias": np.array([5, 6])})


def test_a_binary_file_in_double_precision(tmp_path):
    content = struct.pack("<bibi", 4, 1, 4, 1) + b"<LearnRateCoef> " + struct.pack("<bd", 8, 0.25)
    (tmp_path / "a").write_bytes(b"\0B<addshift> " + content + b"DV " + struct.pack("<bid", 4, 1, 3))
    (shift,) = read_nnet1(tmp_path / "a")
    assert (shift.type, shift.options, shift.arrays["shift"].tolist()) == ("AddShift", {"LearnRateCoef": 0.25}, [3])
