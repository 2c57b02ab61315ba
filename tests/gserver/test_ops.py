"""hsigmoid, selective_fc and row_conv as ops, against Paddle's results and plain torch in float64."""

import math
from itertools import pairwise

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.functional import linear, softplus
from torch.testing import assert_close

from nerv_torch import ops
from tests.paddle_results import cases

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def leaves(device, dtype, *shapes):
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def assert_alike(ours, exact, inputs, dtype):
    """The results and the gradients, by their distance from float64's."""
    doubles = [x.detach().double().requires_grad_() for x in inputs]
    found, wanted = ours(*inputs), exact(*doubles)
    err = torch.randn_like(found)
    grads = torch.autograd.grad(found, inputs, err), torch.autograd.grad(wanted, doubles, err.double())
    for a, b in zip([found, *grads[0]], [wanted, *grads[1]], strict=True):
        assert a.shape == b.shape
        assert (a.to_dense() - b).norm() <= TOLERANCES[dtype] * b.norm()


def raises_by_the_next_op(match, call):
    with pytest.raises(RuntimeError, match=match):  # noqa: PT012
        call().cpu()
        ops.raise_faults()


def test_hsigmoid_matches_paddle_but_for_its_constant(data, device):
    for case in cases(data, "hierarchical_sigmoid", device, "gserver"):
        x, weight, labels, bias = case.inputs.values()
        classes = case.attrs["num_classes"]
        short = labels.detach() + classes < 2 ** (classes - 1).bit_length()
        case.check(ops.hsigmoid_loss(x, labels, weight, bias)[:, None] + math.log(2) * short.double(), "Out")


def test_row_conv_matches_paddle(data, device):
    for case in cases(data, "row_conv", device, "gserver"):
        case.check(ops.row_conv(case.inputs["X"], case.inputs["Filter"], case.offsets), "Out")


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("rows", "width", "classes"), [(1, 1, 2), (70, 5, 3), (300, 130, 37), (1000, 64, 4096)])
def test_hsigmoid_walks_the_tree(rows, width, classes, dtype, device):
    labels = torch.randint(classes, (rows,), device=device)

    def exact(x, weight, bias):
        code, steps = labels[:, None] + classes, torch.arange(20, device=device)
        z = linear(x, weight, bias).gather(1, ((code >> (steps + 1)) - 1).clamp(min=0))
        return ((softplus(z, threshold=700) - (code >> steps & 1) * z) * (code >> steps > 1)).sum(1)

    inputs = leaves(device, dtype, (rows, width), (classes - 1, width), (classes - 1,))
    for sparse in (False, True) if dtype.itemsize > 2 else (False,):
        assert_alike(lambda x, *w, sparse=sparse: ops.hsigmoid_loss(x, labels, *w, sparse=sparse), exact, inputs, dtype)


@pytest.mark.parametrize("classes", [2, 3, 8, 11, 33])
def test_hsigmoid_is_a_distribution(classes, device):
    x, weight, bias = leaves(device, torch.float64, (1, 4), (classes - 1, 4), (classes - 1, 1))
    losses = ops.hsigmoid_loss(x.expand(classes, 4), torch.arange(classes, device=device), weight, bias)
    assert_close(ops.hsigmoid_log_probs(x, weight, bias)[0], -losses)
    assert (-losses).exp().sum().item() == pytest.approx(1)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("rows", "width", "classes", "picks"), [(0, 3, 4, 2), (9, 7, 5, 0), (257, 33, 3, 7), (5, 260, 900, 300)]
)
def test_selective_fc_is_a_gather_of_the_affine_layer(rows, width, classes, picks, dtype, device):
    ids = torch.randint(-1, classes, (picks, rows), device=device).t()
    inputs = leaves(device, dtype, (rows, width), (classes, width), (classes,))
    assert_alike(
        lambda x, *weights: ops.selective_fc(x, ids, *weights),
        lambda *args: linear(*args).gather(1, ids.clamp(min=0)) * (ids >= 0),
        inputs,
        dtype,
    )


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("lengths", "width", "taps"),
    [([0], 3, 2), ([3, 0, 1, 9], 5, 4), ([700, 2, 900], 39, 3), ([1500], 64, 9), ([2], 8, 20), ([130, 17], 531, 20)],
)
def test_row_conv_looks_ahead_within_each_sequence(lengths, width, taps, dtype, device):
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0)

    def exact(x, weight):
        parts = (torch.nn.functional.pad(x[a:b], (0, 0, 0, taps)) for a, b in pairwise(offsets.tolist()))
        return torch.cat([(part.unfold(0, taps, 1)[:-1] * weight.t()).sum(2) for part in parts])

    inputs = leaves(device, dtype, (sum(lengths), width), (taps, width))
    assert_alike(lambda x, weight: ops.row_conv(x, weight, offsets), exact, inputs, dtype)


def test_first_and_second_derivatives(device):
    labels, offsets = torch.tensor([0, 4, 2, 4], device=device), torch.tensor([0, 1, 4], device=device)
    x, weight, bias = leaves(device, torch.float64, (4, 3), (4, 3), (4,))
    for function, inputs in [
        (lambda x, *weights: ops.hsigmoid_loss(x, labels, *weights), (x, weight, bias)),
        (lambda x, weight: ops.row_conv(x, weight, offsets), (x, weight)),
    ]:
        assert gradcheck(function, inputs)
        assert gradgradcheck(function, inputs)


def test_they_compile_and_repeat_to_the_bit(device):
    x, weight = leaves(device, torch.float32, (500, 6), (9, 6))
    labels, offsets = torch.randint(10, (500,), device=device), torch.tensor([0, 100, 500], device=device)

    def loss(x, weight):
        return ops.hsigmoid_loss(ops.row_conv(x, weight, offsets), labels, weight).sum()

    functions = loss, loss, torch.compile(loss, fullgraph=True, backend="aot_eager")
    first, again, compiled = (torch.autograd.grad(each(x, weight), (x, weight)) for each in functions)
    assert_close(again, first, rtol=0, atol=0)
    assert_close(compiled, first)


def test_bad_arguments_are_named(device):
    x, weight = torch.ones(2, 3, device=device), torch.ones(4, 3, device=device)
    ids = torch.tensor([[0], [5]], device=device)
    raises_by_the_next_op(r"label 5 is outside \[0, 5\)", lambda: ops.hsigmoid_loss(x, ids, weight))
    raises_by_the_next_op(r"id 5 is outside \[0, 4\)", lambda: ops.selective_fc(x, ids, weight))
    raises_by_the_next_op("offset 5 is outside", lambda: ops.row_conv(x, weight, ids[:, 0]))
    with pytest.raises(RuntimeError, match=r"hsigmoid_loss: .* got \[2, 3\], \[2, 1\], \[4, 2\]"):
        ops.hsigmoid_loss(x, ids * 0, weight[:, :2])
    with pytest.raises(RuntimeError, match="ids must"):
        ops.selective_fc(x[:1], ids * 0, weight)
