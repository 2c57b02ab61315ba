import math

import pytest
import torch
from torch.testing import assert_close

from nerv_torch import ops


@pytest.mark.parametrize("shared", [False, True])
def test_a_zero_row_has_cosine_zero_and_no_gradient(shared, device):
    x = torch.tensor([[0.0, 0], [3, 4]], device=device, requires_grad=True)
    y = torch.tensor([[1.0, 0]] * (1 if shared else 2), device=device, requires_grad=True)
    cosine = ops.cos_sim(x, y)
    dx, dy = torch.autograd.grad(cosine.sum(), (x, y))
    assert_close([cosine.tolist(), dx[0].tolist(), dy.sum(0).tolist()], [[0.0, 0.6], [0.0, 0.0], [0.0, 0.8]])
    assert ops.cos_sim(x, y * 0).tolist() == [0, 0]
    assert_close(torch.autograd.grad(ops.cos_sim(x.detach(), y).sum(), y)[0], dy)


def test_cross_entropy_of_zero_probabilities(device):
    p = torch.tensor([[0.0, 1], [0, 1]], device=device, requires_grad=True)
    hard = torch.tensor([1, 0], device=device)
    for labels in (hard, hard[:, None].float(), torch.nn.functional.one_hot(hard).float()):
        loss = ops.cross_entropy(p, labels)
        assert loss.tolist() == [0, math.inf]
        assert torch.autograd.grad(loss.sum(), p)[0].tolist() == [[0, -1], [-math.inf, 0]]


def test_autocast_may_mix_dtypes(device):
    x, y = torch.rand(3, 5, device=device).bfloat16(), torch.rand(3, 5, device=device)
    for function in (ops.cos_sim, ops.cross_entropy):
        with torch.autocast(device, torch.bfloat16):
            mixed = function(x, y)
        assert_close(mixed, function(x.float(), y))


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 2.0**90), (torch.float64, 2.0**700)])
def test_cos_sim_of_rows_whose_squares_overflow_or_underflow(dtype, size, device):
    x, y = torch.randn(2, 4, 300, dtype=dtype, device=device)
    scales = torch.tensor([[size, 1], [1 / size, size], [1, 1 / size], [1, 1]], dtype=dtype, device=device)
    scaled = (x * scales[:, :1]).requires_grad_()
    cosine, wanted = ops.cos_sim(scaled, y * scales[:, 1:]), torch.cosine_similarity(x.requires_grad_(), y)
    assert_close(cosine, wanted)
    assert_close(torch.autograd.grad(cosine.sum(), scaled)[0] * scales[:, :1], *torch.autograd.grad(wanted.sum(), x))
