import pytest
import torch
from torch.testing import assert_close

from nerv_torch import ops
from tests.ops.matrix_cases import FUNCTIONS


@pytest.mark.parametrize("name", ops.ACTIVATIONS)
def test_activation(name, device):
    sizes = torch.logspace(-6, 1.5, 200)
    x = (sizes if name in ("sqrt", "log") else torch.cat([sizes, -sizes]))[None].to(device).requires_grad_()
    exact = x.detach().double().requires_grad_()
    y, expected = ops.bias_act(x, None, name), FUNCTIONS[name](exact)
    assert_close(y.double(), expected, rtol=5e-6, atol=0)
    assert_close(ops.bias_act(exact, None, name), expected)
    grads = [torch.autograd.grad(result.sum(), input)[0].double() for result, input in ((y, x), (expected, exact))]
    assert_close(*grads, rtol=1e-5, atol=5e-7)
    special = x.new_tensor([[torch.nan, torch.inf, -torch.inf, 0, -1, 1e-42, 200, -200]])
    assert_close(ops.bias_act(special, None, name), FUNCTIONS[name](special), equal_nan=True)


def test_unknown_activation():
    with pytest.raises(ValueError, match="choose from linear, sigmoid"):
        ops.bias_act(torch.ones(1, 1), None, "gelu")


def test_float32_vectors_beside_bfloat16(device):
    x = torch.full((3, 9), -256.0, dtype=torch.bfloat16, device=device, requires_grad=True)
    bias = torch.full((9,), 256.5, device=device, requires_grad=True)
    y = ops.bias_act(x, bias, "relu")
    assert (y.dtype, y.unique().tolist()) == (torch.bfloat16, [0.5])
    assert torch.autograd.grad(y.sum(), bias)[0].tolist() == [3] * 9
    with torch.autocast(device, torch.bfloat16):
        assert ops.scale_rows_by_row(bias[None], y[0]).unique().tolist() == [128.25]


def test_log_is_floored(device):
    x = torch.tensor([[0, -1, 1e-40, 1]], device=device, requires_grad=True)
    y = ops.log_elem(x)
    assert y[0].tolist() == pytest.approx([-87.33654] * 3 + [0])
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[0, 0, 0, 1]]


def test_column_ranges_of_one_matrix_are_apart(device):
    x = torch.ones(4, 6, device=device)
    ops.add(x[:, :2], x[:, 4:], 1, 2, out=x[:, 2:4])
    assert x.tolist() == [[1, 1, 3, 3, 1, 1]] * 4
    for out in (x[:, 1:3], x[:1, :2].expand(4, 2)):
        with pytest.raises(RuntimeError, match=r"overlaps|share memory"):
            ops.add(x[:, :2], x[:, 4:], out=out)


def test_dropout(device):
    x = torch.ones(300, 333, device=device, requires_grad=True)
    state = torch.tensor([7, 0], device=device)
    y = ops.dropout(x, 0.2, state)
    assert y.unique().tolist() == [0, 1.25]
    assert torch.equal(y.cpu(), ops.dropout(x.cpu(), 0.2, state.cpu()))
    assert torch.equal(y.bfloat16(), ops.dropout(x.bfloat16().t().contiguous().t(), 0.2, state))
    others = [ops.dropout(x, 0.2, state, 1), ops.dropout(x, 0.2, state + 1), y.roll(1, 0), y.roll(1, 1)]
    state[1] += 1
    for other in [*others, ops.dropout(x, 0.2, state)]:
        assert other.mean().item() == pytest.approx(1, abs=0.007)
        assert (other * y).mean().item() == pytest.approx(1, abs=0.012)  # 1.25 if the masks were the same
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert [ops.dropout(x, rate, state).unique().tolist() for rate in (0, 1)] == [[1], [0]]
    torch.library.opcheck(torch.ops.nerv.dropout, (x, 0.2, state))
