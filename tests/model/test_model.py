import json

import numpy as np
import pytest
import safetensors.torch
import torch

from nerv_torch.infer import Predictor
from nerv_torch.io import FormatError
from nerv_torch.model import Model

VERSION_1 = {
    "kind": "model",
    "version": 1,
    "graph": {
        "type": "graph",
        "id": "net",
        "layers": [{"type": "projection", "id": "p", "dim_in": 2, "dim_out": 2}],
        "connections": [["<input>[1]", "p[1]", 0], ["p[1]", "<output>[1]", 0]],
    },
    "params": {"p_ltp": {"type": "nerv.LinearTransParam", "info": None, "frozen": False}},
    "transforms": [{"type": "normalize"}],
    "target_delay": 0,
    "vocabulary": None,
}


def write(path, **changes):
    tensors = {
        "params/p_ltp": torch.tensor([[1.0, 2.0], [3.0, 4.0]]),
        "transforms/0.shift": torch.tensor([1.0, 0.0]),
        "transforms/0.scale": torch.tensor([1.0, 2.0]),
        "class_counts": torch.tensor([1.0, 3.0], dtype=torch.float64),
    }
    safetensors.torch.save_file(tensors, path, {"nerv_torch": json.dumps(VERSION_1 | changes)})
    return path


def test_version_1_opens_and_is_written_back_the_same(tmp_path):
    model = Model.load(write(tmp_path / "a"))
    assert Predictor(model, "network", device="cpu")(np.ones((1, 2))).tolist() == [[8.0, 12.0]]
    model.save(tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == (tmp_path / "a").read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "format version 2 needs a later nerv_torch"),
        ({"kind": "checkpoint"}, "expected a model, found a checkpoint"),
        ({"graph": {"type": "os.system"}}, "not 'os.system'.*--import FILE"),
        ({"params": {"q": {}}}, "not a valid model"),
        ({"target_delay": -1}, "not a valid model"),
    ],
)
def test_a_bad_header_is_refused(tmp_path, changes, message):
    with pytest.raises(FormatError, match=message):
        Model.load(write(tmp_path / "a", **changes))


def test_a_file_cut_anywhere_is_refused_by_name(tmp_path):
    content = write(tmp_path / "a").read_bytes()
    for size in range(0, len(content), 7):
        (tmp_path / "cut").write_bytes(content[:size])
        with pytest.raises(FormatError, match="cut: "):
            Model.load(tmp_path / "cut")
