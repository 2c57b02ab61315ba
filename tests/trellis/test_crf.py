"""The CRF's loss, marginals and Viterbi, and its module."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch.check.measure import relative_error
from nerv_torch.ops import crf_decode, crf_loss, crf_loss_with_grad, crf_marginals, offsets_of
from tests import paddle_results
from tests.trellis import reference

TOLERANCE = {torch.float64: 1e-11, torch.float32: 5e-6, torch.float16: 6e-4, torch.bfloat16: 5e-3}


def batch(lengths, count, device, dtype=torch.float64):
    emissions = torch.randn(sum(lengths), count, dtype=torch.float64).to(device, dtype)
    transitions = torch.randn(count + 2, count, dtype=torch.promote_types(dtype, torch.float32), device=device)
    tags, offsets = (
        torch.randint(count, (sum(lengths),), device=device),
        offsets_of(torch.tensor(lengths, device=device)),
    )
    return emissions.requires_grad_(), tags, transitions.requires_grad_(), offsets


def check(emissions, tags, transitions, offsets, tolerance=None):
    inputs = (emissions, transitions)
    x, w = (each.detach().cpu().double().clamp(min=-1e5).requires_grad_() for each in inputs)
    loss, exact = crf_loss(emissions, tags, transitions, offsets), reference.crf_loss(x, tags, w, offsets)
    errs = torch.rand_like(exact) + 0.5
    got, wanted = torch.autograd.grad(loss, inputs, errs.to(loss)), torch.autograd.grad(exact, (x, w), errs)
    for result, want in zip((loss, *got), (exact, *wanted), strict=True):
        assert relative_error(result.cpu(), want) < (tolerance or TOLERANCE[result.dtype])
    assert_close(crf_loss(emissions.detach(), tags, transitions.detach(), offsets), loss, rtol=0, atol=0)

    sizes = offsets.diff().tolist()
    for own, path in zip(x.split(sizes), crf_decode(emissions, transitions, offsets).cpu().split(sizes), strict=True):
        if len(own):
            assert_close(
                reference.crf_score(own, path, w), reference.crf_total(own, w, torch.amax), rtol=1e-6, atol=1e-6
            )


@pytest.mark.parametrize("count", [2, 9, 16, 23, 33, 65, 128, 129, 166, 200, 300, 1024])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_against_float64_loops(count, dtype, device):
    check(*batch([1, 0, 37, 2, 0, 14, 0] if count < 200 else [4, 1], count, device, dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bits(dtype, device):
    check(*batch([20, 3], 21, device, dtype))


def test_a_long_sequence_keeps_its_precision(device):
    check(*batch([3000], 5, device, torch.float32))


def test_every_path(device):
    emissions, tags, transitions, offsets = batch([4], 3, device)
    paths = torch.tensor(list(itertools.product(range(3), repeat=4)), device=device)
    scores = reference.crf_score(emissions, paths, transitions)
    loss = scores.logsumexp(0) - reference.crf_score(emissions, tags, transitions)
    assert_close(crf_loss(emissions, tags, transitions, offsets), loss[None])
    assert_close(crf_decode(emissions, transitions, offsets), paths[scores.argmax()])
    assert_close(crf_marginals(emissions, transitions, offsets), torch.autograd.grad(scores.logsumexp(0), emissions)[0])


def test_paddles_results(data, device):
    for case in paddle_results.cases(data, "linear_chain_crf", device, "gserver"):
        emissions, transitions, tags = (case.inputs[name] for name in ("Emission", "Transition", "Label"))
        case.check(crf_loss(emissions, tags.detach().long(), transitions, case.offsets)[:, None], "LogLikelihood")
    for case in paddle_results.cases(data, "crf_decoding", device, "gserver"):
        path = crf_decode(case.inputs["Emission"], case.inputs["Transition"], case.offsets)
        case.check(path[:, None].double(), "ViterbiPath")


def test_gradcheck(device):
    emissions, tags, transitions, offsets = batch([3, 0, 1, 2], 3, device)
    assert torch.autograd.gradcheck(lambda x, w: crf_loss(x, tags, w, offsets), (emissions, transitions))


@pytest.mark.parametrize(("scale", "tolerance"), [(1, None), (300, 1e-4)])
def test_forbidden_transitions(scale, tolerance, device):
    """With large emissions, the states that they favour are often dead ends."""
    emissions, tags, transitions, offsets = batch([30, 9], 7, device, torch.float32)
    forbidden = torch.rand(9, 7, device=device) < 0.6
    forbidden[:, 0], forbidden[:, 6] = False, True
    transitions, tags = transitions.masked_fill(forbidden, -torch.inf), torch.zeros_like(tags)
    check(emissions * scale, tags, transitions, offsets, tolerance)
    losses, *grads = crf_loss_with_grad(emissions, tags + 6, transitions, offsets)
    assert losses.isposinf().all()
    assert all(grad.isfinite().all() for grad in grads)


def test_a_sequence_with_no_path_makes_no_nan(device):
    emissions, tags, transitions, offsets = batch([3, 1], 2, device)
    transitions.data[2:] = -torch.inf
    losses, *grads = crf_loss_with_grad(emissions, tags, transitions, offsets)
    assert losses.isposinf().tolist() == [True, False]
    assert all(grad.isfinite().all() for grad in grads)


def test_nan_stays_in_its_sequence(device):
    emissions, tags, transitions, offsets = batch([3, 4], 20, device, torch.float32)
    emissions.data[1, 7] = torch.nan
    losses, grad, _ = crf_loss_with_grad(emissions, tags, transitions, offsets)
    assert losses.isnan().tolist() == [True, False]
    assert grad.isnan().any(1).tolist() == [True] * 3 + [False] * 4


@pytest.mark.parametrize("count", [3, 70])
def test_ties_go_to_the_lowest_tag(count, device):
    emissions = torch.zeros(4, count, device=device)
    emissions[1, 0] = emissions[3, :2] = -1
    assert crf_decode(emissions, emissions.new_zeros(count + 2, count)).tolist() == [0, 1, 0, 2]


@pytest.mark.parametrize(
    ("rows", "layout"),
    [
        ([0, 2, 4, 1, 3], {"lengths": [3, 2]}),
        ([7, 9, 11, 1, 3], {"lengths": [3, 2], "starts": [7, 1]}),
        ([2, 4, 10, 1, 7], {}),
    ],
    ids=["padded", "packed", "masked"],
)
def test_streams(rows, layout, device):
    emissions, tags, transitions, offsets = batch([3, 2], 4, device)

    def placed(values, padding):
        result = values.new_full((12, *values.shape[1:]), padding)
        result[rows] = values.detach()
        return result.unflatten(0, (6, 2))

    streams, layout = placed(emissions, torch.nan), layout or {"mask": placed(tags >= 0, False)}
    losses = reference.crf_loss(emissions, tags, transitions, offsets).to(device)
    grads = torch.autograd.grad(losses.sum(), (emissions, transitions))
    out = tuple(torch.empty_like(each) for each in (losses, streams, transitions))
    crf_loss_with_grad(streams, placed(tags, -100), transitions, **layout, out=out)
    assert_close(out, (losses, placed(grads[0], 0), grads[1]))
    for op, padding in [(crf_decode, -1), (crf_marginals, 0)]:
        assert_close(op(streams, transitions, **layout), placed(op(emissions, transitions, offsets), padding))


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_empty_batches(lengths, device):
    emissions, transitions = torch.zeros(0, 3, device=device), torch.ones(5, 3, device=device)
    offsets = torch.tensor([0, *lengths], device=device)
    losses, _, grad = crf_loss_with_grad(emissions, offsets[:0], transitions, offsets)
    assert losses.tolist() == lengths
    assert (grad == 0).all()


@pytest.mark.parametrize(
    ("tags", "offsets", "rows", "message"),
    [
        ([0, 3, 1], [0, 1, 3], 5, r"tag 3 is outside \[0, 3\)"),
        ([0, 1, -1], [0, 1, 3], 5, "tag -1 is outside"),
        ([0, 1, 1], [0, 4, 3], 5, "offset . is outside"),
        ([0, 1, 1], [0, 1, 2], 5, "offset 2 is outside"),
        ([0, 1, 1], [0, 1, 3], 3, r"transitions must have the shape \[5, 3\]"),
        ([0, 1], [0, 1, 3], 5, "tags must have the shape"),
    ],
)
def test_bad_input_is_named(tags, offsets, rows, message, device, raises_fault):
    emissions, transitions = torch.randn(3, 3, device=device), torch.randn(rows, 3, device=device)
    with raises_fault(f"crf_loss: {message}"):
        crf_loss(emissions, torch.tensor(tags, device=device), transitions, torch.tensor(offsets, device=device))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_the_module_equals_pytorch_crfs(batch_first, masked, device):
    theirs = pytest.importorskip("torchcrf").CRF(6, batch_first).to(device, torch.float64)
    ours = nt.nn.CRF(6, batch_first).to(device, torch.float64)
    ours.load_state_dict(theirs.state_dict())
    mask = torch.arange(9, device=device)[:, None] < torch.tensor([9, 1, 4], device=device)
    mask = mask.t().contiguous() if batch_first else mask
    emissions = torch.randn(*mask.shape, 6, dtype=torch.float64, device=device, requires_grad=True)
    tags, mask = torch.randint(6, mask.shape, device=device), mask if masked else None
    for reduction in ("none", "sum", "mean", "token_mean"):
        got, wanted = (module(emissions, tags, mask, reduction) for module in (ours, theirs))
        assert_close(got, wanted)
        assert_close(
            torch.autograd.grad(got.sum(), [emissions, *ours.parameters()]),
            torch.autograd.grad(wanted.sum(), [emissions, *theirs.parameters()]),
        )
    assert ours.decode(emissions, mask.byte() if masked else None) == theirs.decode(emissions, mask)


def test_the_module_skips_masked_frames(device):
    module, emissions = nt.nn.CRF(4, batch_first=True).to(device), torch.randn(2, 5, 4, device=device)
    mask, tags = torch.tensor([[0, 1, 0, 1, 1], [0] * 5], device=device), torch.randint(4, (2, 5), device=device)
    kept = emissions[:1, [1, 3, 4]]
    assert module(emissions, tags, mask) == module(kept, tags[:1, [1, 3, 4]])
    assert module.decode(emissions, mask) == [*module.decode(kept), []]
    assert torch.equal(module.best_path(emissions, mask) >= 0, mask > 0)
    assert_close(module.marginals(emissions, mask).sum(2), mask.float())
    with pytest.raises(ValueError, match=r"mask must be \[2, 5\]"):
        module.decode(emissions, mask.t())
