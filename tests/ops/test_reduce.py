import pytest
import torch

from nerv_torch import ops

INF, NAN = torch.inf, torch.nan


@pytest.mark.parametrize("cols", [5, 39, 3001, 300_001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_first_maximum_wins(cols, dtype, device):
    x = torch.full((5, cols), -INF, dtype=dtype, device=device)
    x[1, [2, -1]] = -3
    x[2, -1] = -3
    x[3, [0, 3, -1]] = torch.tensor([INF, NAN, NAN]).to(x)
    assert ops.rowmax_idx(x)[1].flatten().tolist() == [0, 2, cols - 1, 3, 0]
    assert ops.softmax_ce_with_grad(x, x.new_zeros(5).long())[1].tolist() == [0, 2, cols - 1, 3, 0]


def test_gradient_goes_to_the_first_maximum(device):
    for rowmax in (ops.rowmax, torch.ops.nerv.rowmax):
        x = torch.tensor([[1.0, 2, 2]], device=device, requires_grad=True)
        assert torch.autograd.grad(rowmax(x), x)[0].tolist() == [[0, 1, 0]]


def test_long_sums_stay_accurate(device):
    x = torch.full((1, 6_000_000), 0.1, device=device)
    for total in (ops.rowsum(x), ops.colsum(x.view(-1, 1)), ops.colsum(x.view(-1, 40)).sum()):
        assert total.item() == pytest.approx(600_000, rel=1e-5)
    halves = torch.ones(5001, 3, dtype=torch.bfloat16, device=device)
    assert ops.colsum(halves, out=torch.empty(1, 3, device=device)).tolist() == [[5001] * 3]
    assert ops.colsame(halves, halves).tolist() == [[5001] * 3]


def test_colsame_tells_large_integers_apart(device):
    a = torch.tensor([[2**60, 1], [5, 1]], device=device)
    assert ops.colsame(a, a + torch.tensor([[1, 0], [0, 0]], device=device)).tolist() == [[1, 2]]


@pytest.mark.parametrize("rows", [4, 40_000])
def test_tally(rows, device):
    loss, argmax = torch.rand(rows, device=device), torch.randint(3, (rows,), device=device)
    labels, mask = torch.ones_like(argmax), torch.arange(rows, device=device) != 1
    loss[1] = NAN
    totals, step = torch.ones(3, dtype=torch.float64, device=device), loss.new_empty(1, dtype=torch.float64)
    expected = [1 + loss[mask].double().sum().item(), 1 + (argmax[mask] == 1).sum().item(), rows]
    ops.bare.tally(loss, argmax, labels, mask, totals, step)
    assert totals.tolist() == pytest.approx(expected, rel=1e-12)
    assert step.item() == pytest.approx(expected[0] - 1, rel=1e-12)
    loss[0], argmax[0] = NAN, -1  # what a bad label leaves
    ops.bare.tally(loss, argmax, labels, mask, totals, step)
    assert totals.tolist() == pytest.approx(expected, rel=1e-12)
    assert step.isnan()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 715_900])
def test_more_than_2_to_the_31_elements(rows):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB of free GPU memory")
    x = torch.zeros(rows, 3001 * 715_900 // rows, dtype=torch.bfloat16, device="cuda")
    last = x.shape[1] - 1
    x[-1, -1] = 64
    assert x.numel() > 2**31
    assert ops.rowsum(x)[-1].item() == ops.colsum(x)[0, -1].item() == 64
    assert ops.rowmax_idx(x)[1][-1].item() == last
    assert ops.copy_rows_by_idx(x, torch.arange(rows, device="cuda"))[-1, -2:].tolist() == [0, 64]
    assert ops.decompress(torch.full((rows,), last, device="cuda"), last + 1, dtype=x.dtype)[-1, -2:].tolist() == [0, 1]
    assert ops.add(x, x, 1, 0.5, out=x)[-1, -2:].tolist() == [0, 96]
    assert ops.softmax(x, out=x)[-1, -2:].tolist() == pytest.approx([0, 1])
