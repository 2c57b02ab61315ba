"""`nerv-torch check`, on smaller shapes."""

import re

import pytest
import torch
from click.testing import CliRunner

from nerv_torch import nn
from nerv_torch.check.recurrent import Case, Shape
from nerv_torch.cli import check as command
from nerv_torch.cli import main


@pytest.fixture(autouse=True)
def _small_shapes(monkeypatch):
    shapes = Shape("GRU", 24, 5, 3), Shape("LSTM", 32, 4, 2, projection=16)
    monkeypatch.setattr(command, "CPU_SHAPES", shapes)
    monkeypatch.setattr(command, "GPU_SHAPES", shapes)


def test_right_results_are_timed(device):
    result = CliRunner().invoke(main, ["check", "--device", device])
    assert result.exit_code == 0, result.output
    assert f"torch {torch.__version__}" in result.output
    row = re.search(r"^LSTMP 32 to 16, T 4, B 2, .*", result.output, re.MULTILINE)[0]
    assert len(re.findall(r"\d\.\d\dx", row)) == (2 if device == "cuda" else 1)


@pytest.mark.parametrize("factor", [1.01, float("nan")])
@pytest.mark.parametrize("wrong", ["output", "weights' gradient"])
def test_a_wrong_result_is_named_and_the_other_cases_still_run(wrong, factor, monkeypatch):
    swap = nn.swap_recurrent

    def spoil(module):
        if isinstance(module, torch.nn.GRU) and wrong == "output":
            module.register_forward_hook(lambda _, __, result: (result[0] * factor, result[1]))
        elif isinstance(module, torch.nn.GRU):
            module.weight_hh_l0.register_hook(lambda gradient: gradient * factor)
        return swap(module)

    monkeypatch.setattr(nn, "swap_recurrent", spoil)
    result = CliRunner().invoke(main, ["check", "--device", "cpu"])
    assert result.exit_code == 1
    assert re.search(f"GRU 24.*FAILED: the {wrong} is", result.output)
    assert re.search(r"LSTMP 32.*\dx", result.output)


def test_a_device_that_is_not_there_is_named():
    result = CliRunner().invoke(main, ["check", "--device", "cuda:99"])
    assert result.exit_code == 2
    assert "not cuda:99" in result.output


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
@pytest.mark.parametrize("training", [True, False])
def test_packed_input_with_a_state(cell, training, device):
    shape = Shape(cell, 16, 6, 3, layers=2, bidirectional=True, lengths=(2, 6, 3), carries_state=True)
    case = Case(shape, "tf32" if device == "cuda" else "fp32", device)
    assert case.x.shape == (11, 16)
    assert 0 < case.verify(training) < 3e-3


def test_a_call_of_cudnn_is_noticed(device):
    case = Case(Shape("LSTM", 16, 3, 2, layers=2), "fp32", device)
    assert case.handed_to_cudnn(training=False) == (device == "cuda")
