import pytest

from nerv_torch.ops import recurrent


@pytest.fixture
def own_kernels(monkeypatch):
    """Keeps a call with our kernels where cuDNN, which has no double backward, would be faster."""
    monkeypatch.setattr(recurrent, "cudnn_is_faster", lambda *_: False)
