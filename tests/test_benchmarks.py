"""The benchmarks' own machinery: their check of a step's gradients, and their pool of processes."""

import csv
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import nerv_torch as nt
from benchmarks import _steps, dnn, recipes
from benchmarks.harness import Bench
from nerv_torch.check.recurrent import gpu_has


class Checked(Exception):
    pass


class Untimed(Bench):
    def time(self, *work, seconds=0.0):
        raise Checked


def _dnn(bench, precision):
    _steps.compare(bench, "dnn", dnn.stack(bench.device, (40, 96, 96, 96, 24), 64, "relu", 0.2), precision, 1)


def _recipe(bench, precision):
    recipes.compare(bench, "classifier", "sex", precision, even=False)


@pytest.fixture
def bench(device):
    if device == "cuda" and not gpu_has("bf16"):
        pytest.skip("this GPU has no bf16")
    return Untimed(device)


@pytest.mark.parametrize("compare", [_dnn, _recipe])
def test_right_gradients_pass_in_bf16(compare, bench):
    with pytest.raises(Checked):
        compare(bench, "bf16")


@pytest.mark.parametrize(
    ("compare", "method", "buffer"), [(_dnn, "train_step", "velocity"), (_recipe, "back_propagate", "grad")]
)
def test_a_gradient_that_lacks_one_column_fails_in_bf16(compare, method, buffer, bench, monkeypatch):
    original = getattr(nt.Network, method)

    def faulty(net, *args):
        original(net, *args)
        gradient = getattr(next(iter(net.weights.values())), buffer)
        gradient[:, gradient.norm(dim=0).median(0).indices] = 0  # an error of 6% to 10%

    monkeypatch.setattr(nt.Network, method, faulty)
    with pytest.raises(AssertionError, match=r"the gradient of \S+ is 0\.[01]"):
        compare(bench, "bf16")


def test_a_wrong_mask_is_not_handed_to_the_reference(bench, monkeypatch):
    outputs = _steps.relu_outputs
    monkeypatch.setattr(_steps, "relu_outputs", lambda net: [torch.where(y > 0.3, y, 0) for y in outputs(net)])
    with pytest.raises(AssertionError, match="a ReLU's output"):
        _dnn(bench, "bf16")


def test_processes_share_the_cases_take_turns_and_outlive_failures(tmp_path):
    script = """
        import os, sys, time
        from pathlib import Path
        from benchmarks import __main__, dnn

        def run(bench):
            bench.table("numbers")
            for number in range(8):
                if bench.wants(f"case {number}"):
                    with bench.alone():
                        os.mkdir(turn := Path(sys.argv[-1]).with_name("turn"))
                        time.sleep(0.02)
                        os.rmdir(turn)
                        assert number != 2
                        if number == 5:
                            os.kill(os.getpid(), 9)
                    bench.row(f"case {number}", 2, {"slow": 9, "quick": number}, target=3)

        dnn.run = run
        sys.exit(__main__.main())
    """
    arguments = ["dnn", "--device=cpu", "--no-compile", "--jobs=3", "--csv", tmp_path / "rows.csv"]
    command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert sorted(result.stderr.split("failed:\n")[1].splitlines()) == ["  dnn: case 2", "  dnn: case 5"]
    machine, *rows = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert torch.__version__ in machine["case"]
    expected = [(f"case {number}", "quick", number / 2) for number in (0, 1, 3, 4, 6, 7)]
    assert [(row["case"], row["peer"], float(row["ratio"])) for row in rows] == expected
