"""The rules that every op keeps. rules.py tells how to add an op."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import nerv_torch as nt
from tests.ops.rules import all_cases

CASES = all_cases()
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
TOLERANCE = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

# One for each way in which the kernels cut their work, and widths of every remainder by 8.
SMALL = [
    (1, 1),
    (3, 2),
    (300, 1),
    (67, 13),
    (70, 39),
    (9, 64),
    (5, 429),
    (9, 1279),
    (3, 3001),
    *((6, 16 + n) for n in range(8)),
]
LARGE = [(1100, 259), (2, 9001), (2, 140_001), (66_000, 3)]
LARGE_ON_GPU = [(2100, 3001), (2100, 2048), (300, 20_001), (200, 32_000), (3, 200_000), (1_100_000, 13), (1, 5_000_001)]

LAYOUTS = {
    "padded": lambda rows, cols: ((cols + 15) // 8 * 8, 1, 0),
    "unaligned": lambda rows, cols: (cols, 1, 1),
    "sliced": lambda rows, cols: (cols + 3, 1, 2),
    "transposed": lambda rows, cols: (1, rows, 0),
    "stepped": lambda rows, cols: (4 * cols + 1, 2, 1),
}
UNTOUCHED = 77


def cases(condition=lambda case: True):
    return pytest.mark.parametrize("case", [pytest.param(case, id=case.id) for case in CASES if condition(case)])


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def converted(args, device, dtype=None):
    return [
        arg.detach().to(device, dtype if is_float(arg) else None, copy=True) if isinstance(arg, torch.Tensor) else arg
        for arg in args
    ]


def make(case, device, dtype=torch.float32, shape=None):
    return converted(case.arguments(*(shape or (case.shapes or [(7, 21)])[0])), device, dtype)


def laid_out(tensor, layout):
    """The same values with other strides, in a storage that is otherwise UNTOUCHED."""
    if not isinstance(tensor, torch.Tensor) or tensor.dim() == 0:
        return tensor
    *outer, cols = tensor.shape
    rows = tensor.numel() // cols
    row_stride, col_stride, offset = LAYOUTS[layout](rows, cols)
    storage = tensor.new_full((offset + rows * row_stride + cols * col_stride + 16,), UNTOUCHED)
    return storage.as_strided((rows, cols), (row_stride, col_stride), offset).view(*outer, cols).copy_(tensor)


def assert_near(actual, expected, dtype):
    """Each element is within the dtype's precision of the expected one, or of a typical one where terms cancel."""
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert got.is_floating_point() == wanted.is_floating_point()
        tolerance = TOLERANCE[min(dtype, got.dtype, key=lambda d: d.itemsize)] if got.is_floating_point() else 0
        typical = wanted.double().nan_to_num(0, 0, 0).square().mean().sqrt().item() if wanted.numel() else 0
        got, wanted = got.detach().to(wanted.device).double(), wanted.detach().double()
        if dtype == torch.float16:
            got, wanted = got.clamp(-65504, 65504), wanted.clamp(-65504, 65504)
        floor = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=4 * tolerance * typical + floor, equal_nan=True)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def tracked(args):
    return [arg.requires_grad_() for arg in args if is_float(arg)]


def check(case, args, dtype, prepare_error=lambda err: err):
    """The results and the gradients are those of the reference, computed in float64 from the same inputs."""
    exact = converted(args, torch.get_default_device(), torch.float64)
    inputs, exact_inputs = (tracked(args), tracked(exact)) if case.differentiable else ([], [])
    actual, expected = case(*args), case.reference(*exact)
    assert_near(actual, expected, dtype)
    if inputs:
        result, exact_result = tree_leaves(actual)[0], tree_leaves(expected)[0]
        err = prepare_error(torch.randn_like(result))
        grads = torch.autograd.grad(result, inputs, err)
        assert_near(grads, torch.autograd.grad(exact_result, exact_inputs, err.to(exact_result)), dtype)


def finish(device):
    """Raises what the kernels so far have reported."""
    if device == "cuda":
        torch.cuda.synchronize()
    nt.ops.raise_faults()


@cases()
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_and_gradients(case, dtype, device):
    for shape in case.shapes or SMALL:
        check(case, make(case, device, dtype, shape), dtype)


@cases(lambda case: not case.shapes)
def test_many_rows_and_long_rows(case, device):
    for shape in LARGE:
        check(case, make(case, device, torch.float32, shape), torch.float32)


@pytest.mark.gpu
@cases(lambda case: not case.shapes)
def test_inputs_that_fill_the_gpu(case):
    for number, shape in enumerate(LARGE_ON_GPU + LARGE):
        dtype = torch.bfloat16 if number % 2 == 0 or shape in LARGE else torch.float32
        with torch.device("cuda"):  # the inputs and the reference too
            check(case, make(case, "cuda", dtype, shape), dtype)


@cases()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_strides(case, dtype, device):
    for shape in case.shapes[:2] or [(9, 21), (4, 1100)]:
        for layout in LAYOUTS:
            args = [laid_out(arg, layout) for arg in make(case, device, dtype, shape)]
            check(case, args, dtype, lambda err, layout=layout: laid_out(err, layout))
        args = make(case, device, dtype, shape)
        check(case, args, dtype, lambda err: err.narrow(case.repeated_axis, 0, 1).expand_as(err))


@cases()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_out_is_filled_and_nothing_around_it(case, dtype, device):
    args = make(case, device, dtype)
    expected = tree_leaves(case(*args))
    for layout in LAYOUTS:
        outs = [laid_out(torch.full_like(result, 3), layout) for result in expected]
        versions = [out._version for out in outs]
        case(*args, out=outs[0] if len(outs) == 1 else tuple(outs))
        assert_near(outs, expected, dtype)
        for out, version in zip(outs, versions, strict=True):
            assert out._version > version
            assert (out.fill_(UNTOUCHED)._base == out.new_tensor(UNTOUCHED)).all()


@cases(lambda case: case.in_place)
def test_in_place(case, device):
    for shape in case.shapes or [(70, 39), (3, 3001), (2, 140_001)]:
        args = make(case, device, shape=shape)
        *others, _ = expected = tree_leaves(case(*args))
        case(*args, out=(*map(torch.empty_like, others), args[0]) if others else args[0])
        assert_same_bits(args[0], expected[-1])


@cases(lambda case: is_float(make(case, "cpu")[0]))
def test_overlap_is_an_error(case, device):
    x, *rest = make(case, device)
    *others, result = tree_leaves(case(x, *rest))
    storage = x.new_zeros(2 * (x.numel() + result.numel()) + 2)
    x, out = storage[2 : 2 + x.numel()].view_as(x), storage.view(result.dtype)[: result.numel()].view_as(result)
    with pytest.raises(RuntimeError, match=f"{case.name}: .*overlaps"):
        case(x, *rest, out=(*others, out) if others else out)


@cases()
def test_out_keeps_autograd_safe(case, device):
    args = make(case, device)
    outs = tree_leaves(case(*args))
    outs[0].requires_grad_()
    with pytest.raises(RuntimeError, match=f"{case.name}: .*requires grad"):
        case(*args, out=outs[0] if len(outs) == 1 else tuple(outs))


@cases(lambda case: not case.shapes)
def test_empty_inputs(case, device):
    check(case, make(case, device, shape=(0, 5)), torch.float32)
    if case.needs_columns:
        with pytest.raises(RuntimeError, match=case.name):
            case(*make(case, device, shape=(5, 0)))
    else:
        check(case, make(case, device, shape=(5, 0)), torch.float32)


@cases(lambda case: is_float(make(case, "cpu")[0]))
def test_nan_propagates(case, device):
    for shape in case.shapes[:1] or [(7, 21), (3, 9001)]:
        args = make(case, device, shape=shape)
        args[0].view(-1)[torch.randint(args[0].numel(), (3,))] = torch.nan
        assert_near(case(*args), case.reference(*converted(args, "cpu", torch.float64)), torch.float32)


@cases()
def test_same_bits_on_every_run_and_any_threads(case, device):
    args = make(case, device, shape=case.shapes[-1] if case.shapes else (600, 301))
    inputs, threads, runs = tracked(args) if case.differentiable else [], torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results = tree_leaves(case(*args))
            runs.append([results, torch.autograd.grad(results[0], inputs[0], results[0].detach()) if inputs else []])
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*runs)


@cases(lambda case: case.spoil)
def test_bad_index_raises_and_the_device_goes_on(case, device):
    args = make(case, device)
    with pytest.raises(RuntimeError, match=f"{case.name}: .* is outside"):  # noqa: PT012
        case(*case.spoil(*args))
        finish(device)
    check(case, args, torch.float32)
    finish(device)


@cases(lambda case: is_float(make(case, "cpu")[0]))
def test_wrong_arguments_are_named(case, device):
    x, *rest = make(case, device)
    for wrong in (x.to(torch.int16), x.flatten()[0], *([] if case.any_rank else [x[None, None]])):
        with pytest.raises((RuntimeError, ValueError), match=case.name):
            case(wrong, *rest)
    *others, result = tree_leaves(case(x, *rest))
    wrongs = [result.repeat_interleave(2, -1), result.to(torch.int16), *([result.cpu()] if device == "cuda" else [])]
    for wrong in wrongs:
        with pytest.raises((RuntimeError, ValueError), match=case.name):
            case(x, *rest, out=(*others, wrong) if others else wrong)


@cases(lambda case: case.differentiable)
def test_gradcheck(case, device):
    args = make(case, device, torch.float64, case.shapes[0] if case.shapes else (4, 3))
    tracked(args)
    assert torch.autograd.gradcheck(lambda *args: tree_leaves(case(*args))[0], args, check_batched_grad=False)


@cases()
def test_opcheck(case, device):
    args = make(case, device)
    if case.differentiable:
        tracked(args)
    torch.library.opcheck(
        getattr(torch.ops.nerv, case.name), tuple(case.functional(*args) if case.functional else args)
    )


@cases(lambda case: case.in_place)
def test_out_under_compile(case, device):
    args = make(case, device)
    *others, expected = tree_leaves(case(*args))
    torch._dynamo.reset()
    compiled = torch.compile(getattr(nt.ops, case.name), fullgraph=True, backend="aot_eager")
    compiled(*args, out=(*others, args[0]) if others else args[0])
    assert_same_bits(args[0], expected)


@cases()
def test_compile_under_autocast(case, device):
    args = make(case, device)
    inputs = tracked(args) if case.differentiable else []
    torch._dynamo.reset()
    function, runs = getattr(nt.ops, case.name), []
    for call in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        with torch.autocast(device, torch.bfloat16):
            results = tree_leaves(call(*args))
        runs.append([results, torch.autograd.grad(results[0], inputs, results[0].detach()) if inputs else []])
    assert_same_bits(*runs)


@pytest.mark.gpu
@cases()
def test_cuda_graph_replays_on_new_values(case):
    args = make(case, "cuda", shape=case.shapes[-1] if case.shapes else (600, 301))
    case(*args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case(*args)
    for arg in filter(is_float, args):
        arg.copy_(arg.roll(1))
    graph.replay()
    assert_same_bits(results, case(*args))


def test_what_is_not_a_tensor_is_named():
    with pytest.raises(TypeError, match=r"copy_rows_by_idx: .* tensors; got \(Tensor, list\)"):
        nt.ops.copy_rows_by_idx(torch.ones(2, 2), [1, 0])
