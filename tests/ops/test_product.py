"""The library GEMM and the fused kernels of an affine layer, against float64."""

import math

import pytest
import torch
from torch.testing import assert_close

from nerv_torch import extension
from nerv_torch.ops import act_grad, bare, bias_act
from nerv_torch.ops.activation import activation_code


@pytest.fixture
def hopper():
    if not extension.gpu().has_wgmma:
        pytest.skip("needs a Hopper GPU")


def matrix(rows, cols, device, dtype=torch.float32, layout="rows"):
    """Random values in one layout. What lies around them is NaN."""
    if layout == "columns":
        return matrix(cols, rows, device, dtype).t()
    step = 2 if layout == "strided" else 1
    room = torch.full((rows, -(-cols * step // 8) * 8 + 8), math.nan, device=device, dtype=dtype)
    return room[:, : cols * step : step].normal_()


def error(got, want):
    return float((got.double() - want).norm() / want.norm().clamp(min=1e-30))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (5, 0, 3), (0, 4, 3), (33, 47, 35), (401, 530, 97), (64, 32, 700)], ids=str
)
@pytest.mark.parametrize("layouts", ["rows rows rows", "columns rows rows", "rows columns columns", "strided " * 3])
@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_gemm(shape, layouts, beta, device):
    m, k, n = shape
    a, b, out = (matrix(*s, device, layout=x) for s, x in zip([(m, k), (k, n), (m, n)], layouts.split(), strict=True))
    want = 2 * a.double() @ b.double() + beta * out.double()
    if beta == 0:
        out.fill_(math.nan)
    bare.gemm(a, b, out, 2.0, beta, False)
    assert error(out, want) < 1e-6


def test_gemm_widens_16_bit_operands(device):
    a, b = matrix(40, 300, device, torch.bfloat16), matrix(300, 24, device, torch.bfloat16)
    out = matrix(40, 24, device)
    bare.gemm(a, b, out, 1.0, 0.0, False)
    assert error(out, a.double() @ b.double()) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("flag", [False, True])
def test_gemm_has_its_own_precision_whatever_torch_is_set_to(flag, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", flag)
    a, b, out = (matrix(256, 256, "cuda") for _ in range(3))
    want = a.double() @ b.double()
    bare.gemm(a, b, out, 1.0, 0.0, False)
    assert error(out, want) < 1e-6
    bare.gemm(a, b, out, 1.0, 0.0, True)
    assert 1e-5 < error(out, want) < 1e-3
    assert (error(a @ b, want) > 1e-5) == flag


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (16, 13, 7), (77, 429, 131), (256, 2048, 2048), (200, 3001, 770), (1000, 40, 2502)], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "tf32", "tolerance"),
    [(torch.float32, False, 2e-6), (torch.float32, True, 1e-3), (torch.bfloat16, False, 3e-3)],
    ids=["fp32", "tf32", "bf16"],
)
def test_affine_act_and_its_gradient(shape, dtype, tf32, tolerance):
    batch, rows, cols = shape
    x, err, weight = (matrix(*s, "cuda", dtype) for s in [(batch, rows), (batch, cols), (rows, cols)])
    bias = matrix(1, cols, "cuda")
    weight /= math.sqrt(rows)
    product, passed = x.double() @ weight.double(), err.double() @ weight.double().T
    for name in ["linear", "sigmoid", "relu", "tanh"]:
        y, dx = matrix(batch, cols, "cuda", dtype), matrix(batch, rows, "cuda", dtype)
        given_bias, given_x = (None, None) if name == "linear" else (bias, x)
        bare.affine_act(x, weight, given_bias, activation_code(name), y, tf32)
        bare.affine_act_grad(err, weight, given_x, activation_code(name), dx, tf32)
        assert error(y, bias_act(product, None if given_bias is None else bias.double(), name)) < tolerance
        assert error(dx, act_grad(passed, x.double(), name)) < tolerance
        assert all(out._base[:, out.shape[1] :].isnan().all() for out in (y, dx))


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_chained_products_wait_for_each_other(precision):
    """Each starts before the last has ended. The inputs alternate, so a stale row would show."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    weight = matrix(1024, 1024, "cuda", dtype).div_(32)
    inputs, (a, b) = ([matrix(200, 1024, "cuda", dtype) for _ in range(2)] for _ in range(2))

    def chain(x, between):
        for _ in range(3):
            bare.affine_act(x, weight, None, activation_code("tanh"), a, precision == "tf32")
            between()
            bare.affine_act_grad(a, weight, None, activation_code("linear"), x := b, precision == "tf32")
            between()
        return b.clone()

    wanted = [chain(x, torch.cuda.synchronize) for x in inputs]
    torch.cuda._sleep(50_000_000)  # lets the launches queue up
    assert sum((chain(inputs[i % 2], lambda: None) != wanted[i % 2]).sum() for i in range(100)) == 0


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_affine_act_refuses_rows_that_it_cannot_copy():
    x, weight, out = (torch.zeros(5, 5, device="cuda") for _ in range(3))
    with pytest.raises(RuntimeError, match="multiples of 16 bytes"):
        bare.affine_act(x, weight, None, 0, out, False)


@pytest.mark.parametrize("shape", [(1, 1, 1), (16, 13, 7), (77, 429, 131), (200, 300, 770), (600, 40, 50)], ids=str)
@pytest.mark.parametrize("clip", [math.inf, 3.0])
@pytest.mark.parametrize(
    ("dtype", "tf32", "tolerance"),
    [(torch.float32, False, 1e-6), (torch.float32, True, 2e-3), (torch.bfloat16, False, 1e-5)],
    ids=["fp32", "tf32", "bf16"],
)
def test_affine_update(shape, clip, dtype, tf32, tolerance, device):
    batch, rows, cols = shape
    x, err = matrix(batch, rows, device, dtype), matrix(batch, cols, device, dtype)
    state = [matrix(height, cols, device) for height in (rows, rows, 1, 1)]
    copy = matrix(rows, cols, device, torch.bfloat16)
    rule = torch.tensor([0.01, 0.9, 0.95, clip], dtype=torch.float64, device=device)
    before = [tensor.double() for tensor in state]

    def update(loss):
        guard = torch.tensor([1.0, loss], dtype=torch.float64, device=device)
        bare.affine_update(x, err, *state[:2], copy, *state[2:], rule, tf32, guard)

    update(math.nan)
    assert_close([tensor.double() for tensor in state], before, rtol=0, atol=0)
    update(2.0)
    velocity = 0.9 * before[1] + (x.double().T @ err.double()).clamp(-clip, clip)
    bias_velocity = 0.9 * before[3] + err.double().sum(0).clamp(-clip, clip)
    want = [(before[0] - 0.01 * velocity) * 0.95, velocity, before[2] - 0.01 * bias_velocity, bias_velocity]
    assert max(map(error, state, want)) < tolerance
    assert torch.equal(copy, state[0].bfloat16())
    assert all(tensor._base[:, cols:].isnan().all() for tensor in [*state, copy])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tf32", "tolerance"),
    [(torch.float32, False, 1e-6), (torch.float32, True, 1e-3), (torch.bfloat16, False, 1e-5)],
    ids=["fp32", "tf32", "bf16"],
)
def test_affine_update_repeats_its_bits_under_full_load(dtype, tf32, tolerance):
    """Each block has several tiles, so its slices are refilled while its other warps keep the memory queues full."""
    x, err, weight = matrix(256, 2048, "cuda", dtype), matrix(256, 3001, "cuda", dtype), matrix(2048, 3001, "cuda")
    velocity = matrix(2048, 3001, "cuda")
    no_momentum = torch.tensor([1e-6, 0, 1, math.inf], dtype=torch.float64, device="cuda")
    bare.affine_update(x, err, weight, velocity, None, None, None, no_momentum, tf32, None)
    first, wrong = velocity.clone(), torch.zeros((), device="cuda")
    assert error(first, x.double().T @ err.double()) < tolerance
    for _ in range(500):
        bare.affine_update(x, err, weight, velocity, None, None, None, no_momentum, tf32, None)
        wrong += (velocity != first).sum()
    assert wrong == 0
