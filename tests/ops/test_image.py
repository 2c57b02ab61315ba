"""What the shared rules do not cover of the image ops."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from nerv_torch import ops
from tests import paddle_results
from tests.ops import paddle_reference as reference
from tests.ops.rules import normal


def test_paddles_cases(data, device):
    for case in paddle_results.cases(data, "unfold", device):
        window = (case.attrs[key] for key in ("kernel_sizes", "strides", "paddings", "dilations"))
        case.check(ops.im2col(case.inputs["X"], *window), "Y")
    for case in paddle_results.cases(data, "im2sequence", device):
        window = (case.attrs[key] for key in ("kernels", "strides", "paddings"))
        case.check(ops.im2col(case.inputs["X"], *window, layout="ocf").flatten(0, 1), "Out")
    for case in paddle_results.cases(data, "maxout", device):
        case.check(ops.maxout(case.inputs["X"], case.attrs["groups"]), "Out")
    for case in paddle_results.cases(data, "lrn", device):
        case.check(ops.cross_map_norm(case.inputs["X"], *(case.attrs[key] for key in ("n", "alpha", "beta"))), "Out")


def test_no_kind_of_paddles_cases_goes_untested(data):
    here = {"unfold", "im2sequence", "maxout", "lrn"}
    in_test_aten = {"pool2d", "pool3d", "max_pool2d_with_index", "max_pool3d_with_index"}
    assert paddle_results.op_names(data) == here | in_test_aten | {"sequence_pool", "sequence_conv", "lstm", "gru"}


AXIS = st.tuples(*(st.integers(*ends) for ends in [(0, 9), (1, 3), (1, 3), (0, 3), (0, 3), (1, 2)]))


@given(axes=st.lists(AXIS, min_size=2, max_size=3), layout=st.sampled_from(["cfo", "ocf"]))
def test_any_window_and_the_dot_product_with_its_adjoint(axes, layout):
    room, kernel, stride, before, after, dilation = zip(*axes, strict=True)
    size = [extra + (taps - 1) * step + 1 for extra, taps, step in zip(room, kernel, dilation, strict=True)]
    x, window = normal(2, 3, *size), (kernel, stride, before + after, dilation, layout)
    columns = (ops.im2col if len(axes) == 2 else ops.vol2col)(x, *window)
    assert columns.equal(reference.im2col(x, *window))
    err = torch.randn_like(columns)
    assert_close((columns * err).sum(), (x * ops.col2im(err, size, *window)).sum())


@pytest.mark.parametrize("layout", ["cfo", "ocf"])
def test_torchs_unfold_and_fold_on_a_channels_last_batch(layout, device):
    x = normal(4, 70, 12, 40).to(device, memory_format=torch.channels_last).requires_grad_()
    got, want = ops.im2col(x, 3, padding=1, layout=layout), F.unfold(x, 3, padding=1)
    got, err = got.mT if layout == "ocf" else got, torch.randn_like(want)
    assert_close((got, torch.autograd.grad(got, x, err)), (want, torch.autograd.grad(want, x, err)))


@pytest.mark.parametrize("layout", ["cfo", "ocf"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 37, 41, 40), (3, 1, 1, 1)),
        ((3, 16, 37, 27), (3, 1, 1, 1)),
        ((2, 35, 13, 11), (3, 1, 1, 1)),
        ((2, 8, 30, 33), (5, 2, 1, 1)),
        ((1, 3, 99, 131), ((2, 7), 1, (0, 3), (3, 1))),
        ((1, 5, 3, 9001), (3, 1, 1, 1)),
        ((2, 8, 9, 4), (1, 1, 2, 1)),
        ((1, 2, 45, 47), (40, 1, 0, 1)),
        ((1, 2, 200, 208), (2, 1, 0, 192)),
        ((3, 131, 9, 11), (3, 1, 1, 1)),
        ((37, 3, 5, 7), (3, 1, 1, 1)),
        ((1, 9, 3, 701), (3, 1, 1, 1)),
    ],
    ids=str,
)
def test_images_of_many_tiles(shape, window, dtype, layout, device):
    settings = dict(zip(("kernel_size", "stride", "padding", "dilation"), window, strict=True))
    x = torch.randint(-9, 10, shape, device=device).double()  # Sums of small integers are exact.
    want = F.unfold(x, **settings)
    columns = (want.mT if layout == "ocf" else want).to(dtype).contiguous()
    assert ops.im2col(x.to(dtype), *window, layout).equal(columns)
    assert ops.col2im(columns, shape[2:], *window, layout).equal(F.fold(want, shape[2:], **settings).to(dtype))


@pytest.mark.parametrize("layout", ["cfo", "ocf"])
def test_volumes_with_gaps_between_the_samples(layout, device):
    x, window = normal(19, 6, 5, 6, 7)[:, 1:], ((2, 3, 3), (1, 2, 1), (1, 0, 1, 0, 1, 1), (2, 1, 1), layout)
    want = reference.im2col(x, *window)
    whole = torch.zeros(len(x), want[0].numel() + 3, dtype=x.dtype, device=device)
    ops.vol2col(x.to(device), *window, out=whole[:, 1:-2].view(want.shape))
    assert whole.cpu().equal(F.pad(want.flatten(1), (1, 2)))


@pytest.mark.parametrize("layout", ["cfo", "ocf"])
def test_an_image_that_is_all_padding(layout, device):
    columns = ops.im2col(torch.ones(2, 20, 0, 3, device=device), 2, padding=1, layout=layout)
    assert columns.flatten().tolist() == [0] * (2 * 80 * 4)


@pytest.mark.parametrize("groups", [2, 3, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(300, 96), (7, 36), (5, 24, 7, 24), (5, 24, 9, 11)], ids=str)
def test_maxout_of_a_few_groups(shape, dtype, groups, device):
    x = torch.randint(4, shape, device=device).to(dtype).requires_grad_()
    got, want = ops.maxout(x, groups), x.unflatten(1, (-1, groups)).max(2)[0]
    err = torch.randn_like(want)
    assert_close((got, torch.autograd.grad(got, x, err)), (want, torch.autograd.grad(want, x, err)), rtol=0, atol=0)


def test_maxout_gives_its_gradient_to_the_first_maximum(device):
    x = torch.tensor([[1, 4, 4, -math.inf, -math.inf, -math.inf, 2, math.nan, math.nan]], device=device)
    for pixels in (1, 8):
        image = x[:, :, None].repeat(1, 1, pixels).requires_grad_()
        (grad,) = torch.autograd.grad(ops.maxout(image, 3).sum(), image)
        assert grad[0, :, -1].tolist() == [0, 1, 0, 1, 0, 0, 0, 1, 0]


def test_a_huge_value_spoils_no_channel_outside_its_window(device):
    x = torch.randn(1, 12, 8, device=device)
    x[0, 2] = 1e15
    want = reference.cross_map_norm(x.double(), 3, 0.3, 0.75)
    assert_close(ops.cross_map_norm(x, 3, 0.3, 0.75)[:, 4:], want[:, 4:].float())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.im2col(x, 6), "im2col: a window of 6 does not fit axis 2"),
        (lambda x: ops.im2col(x, 2, stride=0), "im2col: .* must be positive"),
        (lambda x: ops.im2col(x, 2, padding=(1, 1, 1)), "im2col: padding must be 1, 2 or 4"),
        (lambda x: ops.im2col(x, 2, layout="foc"), "im2col: layout .* 'foc'"),
        (lambda x: ops.col2im(x[0], (9, 9), 2), r"col2im: the columns of .* have the shape \[6, 4, 64\]"),
        (lambda x: ops.maxout(x, 4), "maxout: groups 4 does not divide"),
        (lambda x: ops.maxout(x, 0), "maxout"),
        (lambda x: ops.cross_map_norm(x, 201, 1, 1), "cross_map_norm: size must be from 1 to 200"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(torch.zeros(2, 6, 5, 5))
