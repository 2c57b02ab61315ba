import math

import pytest
import torch
from torch.testing import assert_close

from nerv_torch import ops


@pytest.mark.parametrize("cols", [4, 3001, 300_001])
@pytest.mark.parametrize("soft", [False, True])
def test_huge_and_infinite_logits(cols, soft, device):
    logits = torch.full((2, cols), -torch.inf, device=device)
    logits[:, -3:] = torch.tensor([[1e4, 1e4 - 1, -1e4], [-1e4, -1e4, -1e4]])
    ids = torch.tensor([cols - 2, cols - 1], device=device)
    y = ops.decompress(ids, cols)
    expected = logits.double().softmax(1).float()
    loss, _, grad = ops.softmax_ce_with_grad(logits, y if soft else ids)
    assert loss.tolist() == pytest.approx([math.log(1 + math.e), math.log(3)], rel=1e-6)
    assert_close(grad, expected - y)
    assert_close(ops.softmax(logits), expected)
    assert ops.softmax_ce(logits, ops.decompress(ids * 0, cols) if soft else ids * 0).tolist() == [torch.inf] * 2


def test_masked_rows_may_hold_anything(device):
    logits = torch.tensor([[0, 0.0], [torch.nan, torch.inf]], device=device)
    mask = torch.tensor([True, False], device=device)
    for labels in (torch.tensor([1, -7]), torch.tensor([[0, 1.0], [torch.nan, 1]])):
        loss, _, grad = ops.softmax_ce_with_grad(logits, labels.to(device), mask)
        assert loss.tolist() == pytest.approx([math.log(2), 0])
        assert grad.tolist() == [[0.5, -0.5], [0, 0]]
    ops.raise_faults()


def test_a_bad_label_spoils_only_its_row(device):
    logits, labels = torch.zeros(2, 2, device=device), torch.tensor([2, 0], device=device)
    loss, argmax, grad = out = logits.new_empty(2), torch.empty_like(labels), torch.empty_like(logits)
    with pytest.raises(RuntimeError, match=r"label 2 is outside \[0, 2\)"):  # noqa: PT012
        ops.softmax_ce_with_grad(logits, labels, out=out)
        loss.cpu()
        ops.raise_faults()
    assert (loss.isnan().tolist(), argmax.tolist()) == ([True, False], [-1, 0])
    assert_close(grad.cpu(), torch.tensor([[torch.nan, torch.nan], [-0.5, 0.5]]), equal_nan=True)


def test_labels_of_other_dtypes(device):
    logits, ids = torch.randn(3, 5, device=device).bfloat16(), torch.tensor([4, 0, 2], device=device)
    expected = torch.nn.functional.cross_entropy(logits.float(), ids, reduction="none")
    for labels in (ids, ids.int(), ids[:, None] - 0.25, ops.decompress(ids, 5)):
        assert_close(ops.softmax_ce(logits, labels), expected)


def test_second_derivatives(device):
    x = torch.randn(2, 3, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(ops.softmax, [x])
    (grad,) = torch.autograd.grad(ops.softmax_ce(x, x.new_zeros(2).long()).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="softmax_ce_grad has no derivative"):
        grad.sum().backward()
