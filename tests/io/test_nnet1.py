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
        ("<Nnet> <BlockSoftmax> 2 2 </Nnet>", "<BlockSoftmax> is not supported"),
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
