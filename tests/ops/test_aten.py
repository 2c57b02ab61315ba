import pytest
import torch
from torch.testing import assert_close

from nerv_torch import ops
from tests import paddle_results
from tests.ops import paddle_reference as reference
from tests.ops.rules import normal


@pytest.mark.parametrize("rank", [2, 3])
def test_paddles_pooling_cases(rank, data, device):
    for case in paddle_results.cases(data, f"pool{rank}d", device):
        # Paddle's gradient of a mean multiplies by 1 / count in float32, even for float64 data.
        pool, tolerance = (ops.max_pool, None) if case.attrs["pooling_type"] == "max" else (ops.avg_pool, 1e-7)
        y = pool(case.inputs["X"], *(case.attrs[key] for key in ("ksize", "strides", "paddings")))
        case.check(y, "Out", tolerance)
    for case in paddle_results.cases(data, f"max_pool{rank}d_with_index", device):
        window = (case.attrs[key] for key in ("ksize", "strides", "paddings"))
        y, index = ops.max_pool_with_index(case.inputs["X"], *window)
        case.check(y, "Out")
        assert_close(index, case.outputs["Mask"].long())


@pytest.mark.parametrize(("size", "window"), [((6, 8), (2, 2, 0)), ((5, 7, 9), (3, 2, 1))], ids=str)
def test_unpooling_guesses_a_size_only_if_the_indices_agree(size, window, device):
    x = normal(2, 3, *size).to(device)
    pooled = ops.max_pool_with_index(x, *window)
    assert_close(ops.max_unpool(*pooled, *window), ops.max_unpool(*pooled, *window, size))
    wider = ops.max_pool_with_index(torch.cat([x, x[..., :1] - 9], -1), *window)
    with pytest.raises(RuntimeError, match=r"max_unpool needs `size`|index \d+ is outside"):  # noqa: PT012
        assert ops.max_unpool(*wider, *window).isnan().any()
        ops.raise_faults()


@pytest.mark.parametrize("size", [(4, 5), (2, 4, 5)], ids=str)
def test_unpooling_puts_the_maxima_back(size, device):
    x = normal(2, 3, *size).to(device)
    y, index = ops.max_pool_with_index(x, 2)
    want = torch.zeros_like(x).flatten(2).scatter(2, index.flatten(2), y.flatten(2)).view_as(x)
    assert_close(ops.max_unpool(y, index, 2, size=size), want)
    assert torch.autograd.gradcheck(
        lambda y: ops.max_unpool(y, index, 2, size=size), y.requires_grad_(), fast_mode=True
    )
    with pytest.raises(RuntimeError, match="index 40 is outside"):  # noqa: PT012
        ops.max_unpool(y, torch.full_like(index, 40), 2, size=size).cpu()
        ops.raise_faults()


@pytest.mark.parametrize(
    "window", [((2, 3), (2, 1), (1, 2, 0, 3), (2, 1)), ((2, 1, 3), (1, 2, 1), (1, 0, 1, 1, 0, 1), (1, 1, 2))]
)
def test_convolution_is_a_product_with_the_columns(window, device):
    kernel, *settings = window
    x, weight, bias = (normal(*shape).to(device) for shape in ((2, 3, *[6] * len(kernel)), (4, 3, *kernel), (4,)))
    want = weight.flatten(1) @ reference.im2col(x, *window, "cfo") + bias[:, None]
    assert_close(ops.conv(x, weight, bias, *settings).flatten(2), want)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("masked", [True, False])
def test_batch_norm_has_paddles_conventions_and_leaves_padding_out(training, masked, device):
    x, scale, bias = (normal(*shape).to(device).requires_grad_() for shape in ((5, 3, 2), (3,), (3,)))
    running = [normal(3).to(device), normal(3).to(device).exp()]
    before = [tensor.clone() for tensor in running]
    mask = torch.tensor([True, not masked, True, True, not masked], device=device)
    spoiled = x.masked_fill(~mask[:, None, None], torch.nan)
    y = ops.batch_norm(spoiled, *running, scale, bias, training=training, mask=mask if masked else None)

    mean, variance = (x[mask].mean((0, 2)), x[mask].var((0, 2), correction=0)) if training else before
    want = ((x.mT - mean) / (variance + 1e-5).sqrt() * scale + bias).mT * mask[:, None, None]
    err = torch.randn_like(y)
    assert_close(*((z, torch.autograd.grad(z, (x, scale, bias), err)) for z in (y, want)))
    assert_close(running, [0.9 * before[0] + 0.1 * mean, 0.9 * before[1] + 0.1 * variance])


def test_a_batch_of_padding_alone_leaves_the_statistics(device):
    x, mean, variance = (torch.ones(shape, device=device) for shape in ((2, 3), 3, 3))
    assert not ops.batch_norm(x, mean, variance, training=True, mask=x[:, 0] == 0).any()
    assert mean.tolist() == variance.tolist() == [1, 1, 1]


def test_products(device):
    a, b, c = (normal(*shape).to(device) for shape in ((2, 3, 4), (2, 5, 3), (2, 4, 5)))
    assert_close(ops.batched_gemm(a, b, c, 0.5, 2, True, True), 0.5 * torch.einsum("nki,njk->nij", a, b) + 2 * c)
    assert_close(ops.batched_gemm(b, a, c.mT * torch.nan), b @ a)
    assert_close(ops.gemv(a[0], b[0, 0], c[0, :, 0], 0.5, 2, True), 0.5 * b[0, 0] @ a[0] + 2 * c[0, :, 0])
    assert_close(ops.gemv(b[0], b[0, 0]), b[0] @ b[0, 0])
    with pytest.raises(RuntimeError, match=r"batched_gemm: cannot multiply \[2, 3, 4\] by \[2, 5, 3\]"):
        ops.batched_gemm(a, b)
