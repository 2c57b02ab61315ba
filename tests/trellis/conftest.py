import contextlib

import pytest
import torch

import nerv_torch as nt


@pytest.fixture
def raises_fault(device):
    """As `pytest.raises`, for an error that a GPU may report only after its kernel has run."""

    @contextlib.contextmanager
    def raises(message):
        with pytest.raises(RuntimeError, match=message):  # noqa: PT012
            yield
            if device == "cuda":
                torch.cuda.synchronize()
                nt.ops.raise_faults()

    return raises
