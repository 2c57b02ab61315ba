import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from nerv_torch import extension
from nerv_torch.ops import recurrent_cudnn

settings.register_profile("quick", deadline=None, derandomize=True, database=None, max_examples=25)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def data():
    """The folder of real speech, files and reference results."""
    if "NERV_TEST_DATA" not in os.environ:
        pytest.skip("NERV_TEST_DATA is not set")
    return Path(os.environ["NERV_TEST_DATA"]).resolve()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def kaldi():
    """Runs a shell command with real Kaldi's programs on the path, and gives its output."""
    prefix = Path(os.environ.get("KALDI_PREFIX", Path.home() / ".cache/kaldi"))
    path = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
    if not shutil.which("nnet-forward", path=path):
        pytest.skip("Kaldi is not in KALDI_PREFIX or on PATH")

    def run(command, cwd=None):
        arguments = ["bash", "-o", "pipefail", "-c", command]
        result = subprocess.run(arguments, cwd=cwd, env={**os.environ, "PATH": path}, capture_output=True, check=False)
        assert result.returncode == 0, result.stderr.decode(errors="replace")
        return result.stdout

    return run


@pytest.fixture
def own_kernels(monkeypatch):
    """Keeps a call with our kernels where cuDNN, which has no double backward, would be faster."""
    monkeypatch.setattr(recurrent_cudnn, "is_faster", lambda *_: False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A GPU before Ampere refuses bfloat16, which tests/nn/test_handover.py checks. Other tests have nothing to add."""
    try:
        return (yield)
    except RuntimeError as error:
        if "bfloat16 needs an Ampere GPU" in str(error) and not extension.gpu().has_mma:
            pytest.skip("this GPU has no bfloat16")
        raise
