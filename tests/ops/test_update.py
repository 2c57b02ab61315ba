import pytest
import torch
from torch.testing import assert_close

from nerv_torch import ops

STEP, MOMENTUM, KEEP, CLIP = 0.05, 0.9, 0.99, 1.5


def float64(values, device):
    return torch.tensor(values, dtype=torch.float64, device=device)


@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("decay", [False, True])
def test_momentum_update(grad_dtype, decay, device):
    weight, velocity = torch.randn(2, 70, 432, device=device)[..., :429]
    grad, copy = torch.randn(70, 429, device=device).to(grad_dtype), weight.bfloat16()
    rule = float64([STEP, MOMENTUM, KEEP, CLIP], device)
    v = MOMENTUM * velocity.double() + grad.double().clamp(-CLIP, CLIP)
    w = (weight.double() - STEP * v) * (KEEP if decay else 1)
    for guard in ([0, 1], [1, torch.inf], [torch.nan]):  # only the first changes anything
        ops.momentum_update(grad, weight, velocity, rule, decay=decay, copy=copy, guard=float64(guard, device))
        assert_close((weight, velocity), (w.float(), v.float()))
        assert torch.equal(copy, weight.bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_update_rows(dtype, device):
    weight, err = torch.randn(500, 37, device=device), torch.randn(300, 37, device=device).to(dtype)
    ids, mask = (torch.rand(300, device=device) ** 4 * 500).long(), torch.arange(300, device=device) % 5 != 0
    ids[0], err[0] = -5, torch.nan
    rule = float64([STEP, MOMENTUM, KEEP, CLIP], device)
    sums = torch.zeros_like(weight).index_add(0, ids[mask], err[mask].float())
    expected = weight.clone()
    expected[ids[mask]] = ((weight - STEP / (1 - MOMENTUM) * sums.clamp(-CLIP, CLIP)) * KEEP)[ids[mask]]
    for guard in ([1], [torch.nan]):
        ops.update_rows(err, ids, weight, rule, mask=mask, guard=float64(guard, device))
        assert_close(weight, expected)
    with pytest.raises(RuntimeError, match=r"index -5 is outside \[0, 500\)"):  # noqa: PT012
        ops.update_rows(err, ids, weight, rule)
        weight.cpu()
        ops.raise_faults()
    assert_close(weight, expected)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_an_element_that_is_not_finite_counts_as_zero_wherever_it_is(dtype, bad, device):
    rule, shape = [STEP, MOMENTUM, KEEP, CLIP, 0], (301, 133)
    start = torch.randn(2, *shape, device=device, dtype=torch.promote_types(dtype, torch.float32))
    for place in [0, *torch.randint(301 * 133, (12,)).tolist(), -1]:
        grad, results = torch.randn(shape, device=device).to(dtype), []
        for value in bad, 0:
            grad.view(-1)[place] = value
            state, flagged = start.clone(), float64(rule, device)
            ops.momentum_update(grad, *state, flagged)
            assert flagged.tolist() == [*rule[:4], value != 0]
            results.append(state)
        assert_close(*results)


@pytest.mark.parametrize("rows", [False, True])
def test_without_a_flag_such_an_element_is_an_error(rows, device):
    weight, velocity, grad = torch.ones(3, 2, 2, device=device)
    grad[0, 0], rule = torch.nan, float64([1, 0, 1, torch.inf], device)
    with pytest.raises(RuntimeError, match="a gradient was not finite"):  # noqa: PT012
        if rows:
            ops.update_rows(grad, torch.arange(2, device=device), weight, rule)
        else:
            ops.momentum_update(grad, weight, velocity, rule)
        weight.cpu()
        ops.raise_faults()
    assert weight.tolist() == [[1, 0], [0, 0]]
