"""What the shared rules do not cover of the ragged ops."""

import itertools
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.testing import assert_close

from nerv_torch import ops
from tests import paddle_results
from tests.ops import paddle_reference as reference
from tests.ops.rules import normal

MODES = ["sum", "mean", "sqrt", "max", "first", "last"]
LINEAR = {
    **{mode: partial(ops.sequence_pool, mode=mode) for mode in MODES if mode != "max"},
    "context": partial(ops.context_project, start=-2, length=4),
    "pad": ops.sequence_pad,
    "pad by times": partial(ops.sequence_pad, batch_first=True, norm_by_times=True),
    "to batch": partial(ops.sequence2batch, reverse=True),
    "to batch with order": lambda x, offsets: ops.sequence2batch_with_order(x, offsets, reverse=True)[0],
    "from batch": ops.batch2sequence,
}
EVERY = LINEAR | {
    "max": partial(ops.sequence_pool, mode="max"),
    "softmax": ops.sequence_softmax,
    "scale": lambda x, offsets: ops.sequence_scale(x, offsets, x.new_ones(len(offsets) - 1)),
    "unpad": lambda x, offsets: ops.sequence_unpad(x[:, None].expand(-1, len(offsets) - 1, -1), offsets, len(x)),
}


def batch(lengths, width, device="cpu"):
    return normal(sum(lengths), width).to(device).requires_grad_(), ops.offsets_of(torch.tensor(lengths, device=device))


def assert_same_function(function, expected, *inputs):
    got, want = function(*inputs), expected(*inputs)
    leaves, err = [x for x in inputs if x.requires_grad], torch.randn_like(want)
    assert_close((got, torch.autograd.grad(got, leaves, err)), (want, torch.autograd.grad(want, leaves, err)))


def test_paddles_pooling_cases(data, device):
    for case in paddle_results.cases(data, "sequence_pool", device):
        x, mode = case.inputs["X"], case.attrs["pooltype"].lower().replace("average", "mean")
        case.check(ops.sequence_pool(x, case.offsets, mode), "Out")
        if "MaxIndex" in case.outputs:
            assert_close(ops.sequence_max(x, case.offsets)[1], case.outputs["MaxIndex"].int())


def test_paddles_context_cases(data, device):
    for case in paddle_results.cases(data, "sequence_conv", device):
        context = case.attrs["contextStart"], case.attrs["contextLength"], case.inputs.get("PaddingData")
        case.check(ops.context_project(case.inputs["X"], case.offsets, *context), "Out")


@given(
    lengths=st.lists(st.integers(0, 9) | st.just(40), min_size=1, max_size=7),
    width=st.integers(1, 19),
    start=st.integers(-12, 12),
    length=st.integers(1, 6),
)
def test_any_lengths_and_context(lengths, width, start, length):
    x, offsets = batch(lengths, width)
    for mode in MODES:
        assert_same_function(partial(ops.sequence_pool, mode=mode), partial(reference.pool, mode=mode), x, offsets)
    table = normal(ops.context_padding_rows(start, length), width).requires_grad_()
    functions = [
        lambda x, o, t, f=f: f(x, o, start, length, t) for f in (ops.context_project, reference.context_project)
    ]
    assert_same_function(*functions, x, offsets, table)
    for reverse in (False, True):
        ordered = ops.sequence2batch(x, offsets, reverse)
        assert ordered.equal(x[reference.batch_order(offsets, reverse)])
        assert ops.batch2sequence(ordered, offsets, reverse).equal(x)


@pytest.mark.parametrize("name", LINEAR)
def test_each_gather_and_its_adjoint_keep_the_dot_product(name, device):
    x, offsets = batch([0, 4, 0, 0, 1, 37, 2, 0], 12, device)
    y = LINEAR[name](x, offsets)
    err = torch.randn_like(y).requires_grad_()
    (adjoint,) = torch.autograd.grad(y, x, err, create_graph=True)
    assert_close((y * err).sum(), (x * adjoint).sum())
    assert_close(torch.autograd.grad(adjoint, err, x)[0], y)  # The adjoint's own adjoint is the gather.


@given(runs=st.lists(st.tuples(st.sampled_from([0, 1, 3, 400]), st.integers(1, 60)), min_size=1, max_size=5))
def test_every_row_finds_its_sequence_however_uneven_the_lengths(runs):
    lengths = torch.tensor([length for length, count in runs for _ in range(count if length < 400 else 1)])
    numbers = torch.arange(float(len(lengths)))
    found = ops.sequence_scale(torch.ones(int(lengths.sum()), 1), ops.offsets_of(lengths), numbers)
    assert found[:, 0].equal(numbers.repeat_interleave(lengths))


def test_second_derivatives(device):
    x, offsets = batch([2, 0, 3], 2, device)
    table, scale = (normal(*shape).to(device).requires_grad_() for shape in ((2, 2), (3,)))

    def function(x, table, scale):
        projected = ops.sequence_scale(ops.context_project(x, offsets, -1, 3, table), offsets, scale)
        return ops.sequence_pool(projected, offsets, "max")

    assert torch.autograd.gradgradcheck(function, (x, table, scale), fast_mode=True)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("bounds", [[0, 4, 2, 6], [0, 2, 4, 5], [0, 2, 4, 7], [1, 2, 4, 6], [0, -(2**62), 2**62, 6]])
def test_bad_offsets_are_errors(name, bounds, device):
    def call():
        y = EVERY[name](normal(6, 8).to(device), torch.tensor(bounds, device=device))
        assert y.cpu().isnan().any()  # Only a GPU comes this far.
        ops.raise_faults()

    with pytest.raises(RuntimeError, match=r"(offset|length) -?\d+ is outside"):
        call()


@pytest.mark.parametrize("name", EVERY)
def test_a_batch_of_no_sequences(name, device):
    x, offsets = normal(0, 3).to(device).requires_grad_(), torch.zeros(1, dtype=torch.int64, device=device)
    y = EVERY[name](x, offsets)
    assert y.numel() == 0
    assert torch.autograd.grad(y.sum(), x)[0].shape == x.shape
    with pytest.raises(RuntimeError, match="offset 2 is outside"):  # noqa: PT012
        EVERY[name](x, torch.tensor([0, 2, 0], device=device))
        offsets.cpu()
        ops.raise_faults()


def test_max_takes_the_first_of_ties_nan_and_minus_infinity(device):
    columns = [[1, 5, 5, 2], [-math.inf] * 4, [9, math.nan, math.inf, math.nan], [-3, -2, -2, -2]]
    x = torch.tensor(columns, device=device).t().repeat_interleave(700, 0).requires_grad_()
    y, rows = ops.sequence_max(x, torch.tensor([0, 0, 2800], device=device))
    assert_close(y.tolist(), [[0.0] * 4, [5.0, -math.inf, math.nan, -2.0]], equal_nan=True)
    assert rows.tolist() == [[-1] * 4, [700, 0, 700, 700]]
    assert torch.autograd.grad(y.sum(), x)[0].t().nonzero()[:, 1].tolist() == [700, 0, 700, 700]


def test_softmax_of_extreme_scores(device):
    x = torch.tensor([-math.inf, 1e4, 1e4, -1e4, -math.inf, -3e38], device=device)
    assert ops.sequence_softmax(x, torch.tensor([0, 3, 4, 6], device=device)).tolist() == [0, 0.5, 0.5, 1, 0, 1]


def test_paddles_time_step_order(device):
    x, offsets = torch.arange(12.0, device=device)[:, None], torch.tensor([0, 4, 9, 12], device=device)
    assert ops.sequence2batch(x, offsets).flatten().tolist() == [4, 0, 9, 5, 1, 10, 6, 2, 11, 7, 3, 8]


def test_padding_options(device):
    x, offsets = batch([2, 0, 4], 3, device)
    padded, lengths = ops.sequence_pad(x, offsets), torch.tensor([2, 1, 4], device=device)[:, None]
    assert_close(padded, reference.pad(x, offsets, 4))
    assert_close(ops.sequence_pad(x, offsets, batch_first=True), padded.transpose(0, 1))
    assert_close(ops.sequence_unpad(padded.transpose(0, 1), offsets, batch_first=True), x)
    assert_close(ops.sequence_pad(x, offsets, norm_by_times=True), padded / lengths)
    assert_close(ops.sequence_unpad(padded, offsets, norm_by_times=True), reference.unpad(padded / lengths, offsets))
    for too_short in (lambda: ops.sequence_pad(x, offsets, 3), lambda: ops.sequence_unpad(padded[:3], offsets)):
        with pytest.raises(RuntimeError, match=r"length 4 is outside \[0, 4\)"):  # noqa: PT012
            too_short().cpu()
            ops.raise_faults()


def test_sizes_that_the_caller_did_not_give_compile():
    x, offsets = batch([2, 0, 4], 3)

    def there_and_back(x, offsets):
        return ops.sequence_unpad(2 * ops.sequence_pad(x, offsets), offsets)

    assert_close(torch.compile(there_and_back, fullgraph=True, backend="aot_eager")(x, offsets), 2 * x)


@pytest.mark.parametrize("lengths", [[3, 1, 4, 1], [5, 2, 2], [2] * 20 + [3] * 20], ids=["any", "sorted", "ties"])
def test_packed_sequences(lengths, device):
    x, offsets = batch(lengths, 3, device)
    assert_close(torch.cat(unpack_sequence(ops.to_packed(x, offsets))), x)
    packed = pack_sequence(x.split(lengths), enforce_sorted=lengths == sorted(lengths, reverse=True))
    assert_close(ops.from_packed(packed), (x, offsets))
    with pytest.raises(ValueError, match="none empty"):
        ops.to_packed(*batch([2, 0], 3, device))


def test_jagged_tensors(device):
    x, offsets = batch([2, 0, 3], 4, device)
    nested = ops.to_jagged(x, offsets)
    assert_close(list(nested.unbind()), list(x.split([2, 0, 3])))
    assert_close(torch.autograd.grad(ops.from_jagged(nested * 2)[0].sum(), x)[0], torch.full_like(x, 2))
    holes = torch.nested.nested_tensor_from_jagged(x, offsets, lengths=torch.tensor([1, 0, 2], device=device))
    assert_close(ops.from_jagged(holes), (x[[0, 2, 3]], torch.tensor([0, 1, 1, 3], device=device)))


@pytest.mark.parametrize(("cell", "gates"), [("lstm", 4), ("gru", 3)])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_ragged_batch_goes_into_the_recurrent_ops(cell, gates, reverse, device):
    x, offsets = batch([0, 3, 0, 5, 1, 0], 2, device)
    layer = partial(getattr(ops.recurrent, cell), reverse=reverse)
    weights = [normal(gates * 4, width).to(device).requires_grad_() for width in (2, 4)]

    def together(x, *weights):
        return torch.cat(layer(x, *weights, offsets=offsets)[:2])

    def one_by_one(x, *weights):
        results = [layer(s[:, None], *weights) for s in reference.sequences(x, offsets)]
        return torch.cat([*(result[0][:, 0] for result in results), *(result[1] for result in results)])

    assert_same_function(together, one_by_one, x, *weights)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(3, 20_000), (20_000, 4)], ids=["long", "short"])
def test_large_batches_agree_with_the_cpu(lengths):
    offsets = ops.offsets_of(torch.randint(lengths[1], (lengths[0],)))
    for (name, function), width in zip(EVERY.items(), itertools.cycle([32, 39]), strict=False):
        x, results = normal(int(offsets[-1]), width), []
        if name == "unpad" and lengths[0] > lengths[1]:
            continue  # Its input here would have as many steps as there are frames.
        for device in ("cpu", "cuda"):
            leaf = x.to(device).requires_grad_()
            y = function(leaf, offsets.to(device))
            results.append((y, torch.autograd.grad(y, leaf, y.detach())))
        assert_close(*results, check_device=False, msg=lambda message, name=name: f"{name}: {message}")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("lengths", "widths"),
    [
        ([0, 1, 1, 2, 0, 3, 90, 1, 7, 300, 5, 0, 1], [1, 2, 3, 6, 40, 47, 131, 600]),
        ([2] * 30 + [700], [1, 24, 47]),
        ([9001, 0, 3, 15_002], [1, 47, 72, 129]),
        ([3] * 900 + [9001, 0, 257, 256, 4096] + [7] * 500 + [1500], [1, 13, 72]),
    ],
    ids=["uneven", "short", "long", "skewed"],
)
def test_softmax_whatever_the_lengths_and_width(lengths, widths, dtype, device):
    offsets = ops.offsets_of(torch.tensor(lengths, device=device))
    close = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 1e-2}[dtype]
    for width in widths:
        x, err = torch.randn(2, sum(lengths), width, dtype=dtype, device=device)
        x, err = x.clone().requires_grad_(), err.clone()
        y = ops.sequence_softmax(x, offsets)
        assert_close(y.double(), torch.cat([part.softmax(0) for part in x.double().split(lengths)]), rtol=close, atol=0)
        parts = zip(y.double().split(lengths), err.double().split(lengths), strict=True)
        centred = torch.cat([e - (p * e).sum(0) for p, e in parts])
        assert_close(torch.autograd.grad(y, x, err)[0].double() / y, centred, rtol=close, atol=close)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("lengths", "widths"),
    [
        ([0, 0, 1, 2, 0, 3, 90, 1, 7, 300, 64, 64, 0, 0, 1, 0], [1, 2, 3, 8, 27, 32, 33, 40, 131, 600]),
        ([5] * 90 + [0] * 70 + [9001] + [17] * 40, [1, 24, 47, 256]),
        ([70_001, 0, 3, 15_002], [1, 13, 129]),
        ([129] + [1] * 700 + [128, 0, 130, 2, 3000] + [0, 2] * 400 + [200], [1, 47, 256]),
    ],
    ids=["uneven", "skewed", "long", "mostly short"],
)
def test_pooling_whatever_the_lengths_width_and_alignment(lengths, widths, dtype, device):
    offsets = ops.offsets_of(torch.tensor(lengths))
    for width, (before, after) in itertools.product(widths, [(0, 0), (1, 2)]):
        whole = torch.randint(-99, 100, (1 + sum(lengths), before + width + after), dtype=dtype)  # Its sums are exact.
        x, exact = (m[1:, before : before + width] for m in (whole.to(device), whole.double()))
        top, rows = reference.sequence_max(exact, offsets)
        want = reference.pool(exact, offsets, "sum").to(dtype), top.to(dtype), top.to(dtype), rows.int()
        pooled = [ops.sequence_pool(x, offsets.to(device), mode) for mode in ("sum", "max")]
        assert_close((*pooled, *ops.sequence_max(x, offsets.to(device))), want, rtol=0, atol=0, check_device=False)


def test_a_long_sequence_among_short_ones_is_summed_as_accurately_as_alone(device):
    offsets = ops.offsets_of(torch.tensor([1] * 30_000 + [200_000], device=device))
    means = ops.sequence_pool(torch.full((230_000, 1), 0.1, device=device), offsets, "mean")
    assert_close(means, torch.full_like(means, 0.1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("width", [1, 8])
def test_millions_of_frames_are_summed_accurately(width, device):
    x = torch.full((2_000_000, width), 0.1, device=device)
    mean = ops.sequence_pool(x, torch.tensor([0, len(x)], device=device), "mean")
    assert_close(mean, x[:1], rtol=1e-5, atol=0)


@pytest.mark.parametrize("start", [-(2**63), -(2**30), 2**30])
def test_a_context_that_starts_too_far_away_is_refused(start):
    with pytest.raises(RuntimeError, match=r"start within 2\^30"):
        ops.context_project(*batch([12], 2), start, 3)


@pytest.mark.parametrize("lengths", [[4, 5], torch.ones(2), torch.ones(2, 2).long()], ids=["list", "floats", "matrix"])
def test_lengths_are_a_vector_of_integers(lengths):
    with pytest.raises(TypeError, match="offsets_of: lengths must be"):
        ops.offsets_of(lengths)


@pytest.mark.parametrize("name", ["sum", "max", "softmax", "context"])
@pytest.mark.parametrize("bounds", [[0, 4000, 200, 6000], [0, 20, 4000, 5999], [0, -(2**62), 2**62, 6000]])
def test_bad_offsets_of_long_sequences(name, bounds, device):
    def call():
        assert EVERY[name](normal(6000, 47).to(device), torch.tensor(bounds, device=device)).isnan().any()
        ops.raise_faults()

    with pytest.raises(RuntimeError, match=r"offset -?\d+ is outside"):
        call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("start", "length"), [(-2, 5), (-7, 3), (0, 4), (3, 2)])
@pytest.mark.parametrize("width", [1, 27, 40])
def test_context_of_many_tiles(width, start, length, dtype, device):
    offsets = ops.offsets_of(torch.tensor([0, 2, 700, 0, 1, 9, 333]))
    x, table = (torch.randint(-9, 10, (rows, width)) for rows in (1045, ops.context_padding_rows(start, length)))
    results = []
    for project, where in [(ops.context_project, (device, dtype)), (reference.context_project, (torch.float64,))]:
        leaf = x.to(*where).requires_grad_()
        y = project(leaf, offsets.to(leaf.device), start, length, table.to(*where))
        results.append((y, torch.autograd.grad(y, leaf, y.detach())))
    assert_close(*results, rtol=0, atol=0, check_device=False, check_dtype=False)


@pytest.mark.gpu
def test_softmax_of_more_long_sequences_than_the_gpu_holds():
    x = torch.randn(12, 30_000, 256, device="cuda")
    y = ops.sequence_softmax(x.flatten(0, 1), torch.arange(13, device="cuda") * 30_000)
    assert_close(y.view_as(x), x.softmax(1), rtol=1e-4, atol=0)


@pytest.mark.parametrize("count", [1, 33, 513, 2048, 2049, 70_001])
def test_time_step_order_of_many_sequences(count, device):
    lengths = torch.randint(7, (count,), device=device) + (torch.arange(count, device=device) % 999 == 0) * 300
    offsets, owner = ops.offsets_of(lengths), torch.repeat_interleave(lengths)
    rows = torch.arange(len(owner), device=device)
    ranks = lengths.argsort(descending=True, stable=True).argsort()
    want = ((rows - offsets[owner]) * count + ranks[owner]).argsort()
    got = ops.sequence2batch(rows[:, None].float(), offsets)
    assert got[:, 0].equal(want.float())
    assert ops.batch2sequence(got, offsets)[:, 0].equal(rows.float())
    with_order = ops.sequence2batch_with_order(rows[:, None].float(), offsets)
    assert_close(with_order, (got, ranks.argsort(), ranks), rtol=0, atol=0)


def test_the_order_of_a_batch_without_rows(device):
    _, order, inverse = ops.sequence2batch_with_order(*batch([0, 0, 0], 2, device))
    assert order.tolist() == inverse.tolist() == [0, 1, 2]


@pytest.mark.parametrize("width", [1, 24, 47])
def test_max_of_short_sequences(width, device):
    lengths = [0, 3, 1, 9, 0, 2, 5, 0]
    x, offsets = torch.randint(3, (sum(lengths), width)).double(), ops.offsets_of(torch.tensor(lengths))
    x[4:13, 0], x[1:3, -1] = -math.inf, math.nan
    got = ops.sequence_max(x.to(device), offsets.to(device))
    assert_close(got, reference.sequence_max(x, offsets), equal_nan=True, check_device=False, check_dtype=False)
