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
