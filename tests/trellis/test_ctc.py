"""The CTC loss and forced alignment."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch.check.measure import relative_error
from nerv_torch.ops import ctc_align, ctc_loss, ctc_loss_with_grad
from tests import paddle_results
from tests.trellis import reference

TOLERANCE = {torch.float64: 1e-11, torch.float32: 3e-6, torch.float16: 6e-4, torch.bfloat16: 5e-3}


def batch(steps, size, classes, labels, device, dtype=torch.float64, blank=0):
    """Uneven lengths, of which the first are full. Every target fits."""
    logits = torch.randn(steps, size, classes, dtype=torch.float64).to(device, dtype).requires_grad_()
    targets = (torch.randint(1, classes, (size, labels)) + blank) % classes
    counts = torch.randint(labels + 1, (size,))
    frames = torch.randint(steps + 1, (size,)).maximum(2 * counts).clamp(1, steps)
    frames[0], counts[0] = steps, labels
    return logits, targets.to(device), frames.to(device), counts.to(device)


def concatenated(targets, counts):
    return torch.cat([target[:count] for target, count in zip(targets, counts.tolist(), strict=True)])


def check(logits, *args, tolerance=None, **options):
    options = {"reduction": "none", "zero_infinity": True, **options}
    exact_logits = logits.detach().cpu().double().requires_grad_()
    loss, exact = ctc_loss(logits, *args, **options), reference.ctc_loss(exact_logits, *args, **options)
    errs = torch.rand_like(exact) + 0.5
    (grad,), (exact_grad,) = (
        torch.autograd.grad(loss, logits, errs.to(loss)),
        torch.autograd.grad(exact, exact_logits, errs),
    )
    assert_close(loss.cpu().double(), exact, rtol=TOLERANCE[loss.dtype], atol=TOLERANCE[loss.dtype])
    assert grad.dtype == logits.dtype
    assert relative_error(grad.cpu(), exact_grad) < (tolerance or TOLERANCE[logits.dtype])
    assert_close(ctc_loss(logits.detach(), *args, **options), loss, rtol=0, atol=0)


def check_alignment(logits, targets, frames, counts, blank=0):
    path, scores = (result.cpu() for result in ctc_align(logits, targets, frames, counts, blank))
    for b, (steps, count) in enumerate(zip(frames.tolist(), counts.tolist(), strict=True)):
        own, target = logits[:steps, b].detach().cpu().double(), targets[b, :count].cpu()
        assert reference.collapsed(path[:steps, b].tolist(), blank) == target.tolist()
        assert (path[steps:, b] == -1).all()
        along = own.log_softmax(1).gather(1, path[:steps, b, None]).sum()
        assert_close(scores[b].double(), along, rtol=1e-6, atol=1e-6)
        assert_close(along, reference.ctc_best_score(own, target, blank), rtol=1e-6, atol=1e-6)


# Around a chunk of steps, a warp, a tile's steps and columns, and a run of classes.
SHAPES = [(1, 1, 2, 1), (7, 3, 5, 3), (8, 2, 3, 0), (70, 4, 29, 31), (90, 3, 513, 32), (40, 2, 2100, 9)]
SHAPES += [(511, 2, 7, 150), (512, 2, 31, 255), (700, 3, 11, 256), (1300, 3, 32, 600)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_loss_equals_torchs(shape, dtype, device):
    check(*batch(*shape, device, dtype))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_alignment_is_the_best_path(shape, dtype, device):
    check_alignment(*batch(*shape, device, dtype))


@pytest.mark.parametrize("seed", range(16))
def test_drawn_batches(seed, device):
    draw = random.Random(seed)
    classes, labels, dtype = draw.choice([2, 9, 40, 131, 1025]), draw.randrange(70), list(TOLERANCE)[seed % 4]
    blank = draw.randrange(classes)
    logits, targets, frames, counts = batch(2 * labels + draw.randint(1, 40), 4, classes, labels, device, dtype, blank)
    if draw.random() < 0.5:
        logits = logits.transpose(0, 1).contiguous().transpose(0, 1)
    check_alignment(logits, targets, frames, counts, blank)
    targets = concatenated(targets, counts) if draw.random() < 0.5 else targets.int()
    form = draw.choice([torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.int])
    check(
        logits,
        targets,
        form(frames),
        form(counts),
        blank=blank,
        reduction="none" if seed % 4 > 1 else draw.choice(["mean", "sum"]),
    )


@pytest.mark.parametrize("target", [[], [1], [1, 1], [2, 1], [1, 2, 2], [1, 1, 1], [2, 2, 2, 1], [1, 2] * 3], ids=str)
def test_every_path(target, device):
    logits = torch.randn(5, 3, dtype=torch.float64)
    scores = F.pad(reference.ctc_path_scores(logits, target), (1, 0), value=-torch.inf)
    arguments = (logits.to(device), torch.tensor(target).long(), [5], [len(target)])
    assert_close(ctc_loss(*arguments, reduction="none").cpu(), -scores.logsumexp(0))
    assert_close(ctc_align(*arguments)[1].cpu(), scores.max())


def test_paddles_results(data, device):
    for case in paddle_results.cases(data, "warpctc", device, "gserver"):
        lengths = case.offsets.diff(), case.label_offsets.diff()
        loss = ctc_loss(
            case.inputs["Logits"], case.inputs["Label"].detach().long()[:, 0], *lengths, reduction="none", **case.attrs
        )
        case.check(loss[:, None], "Loss")


def test_gradcheck(device):
    logits, *rest = batch(6, 3, 4, 2, device)
    assert torch.autograd.gradcheck(lambda x: ctc_loss(x, *rest, reduction="none"), logits)


def test_log_probabilities_and_the_module(device):
    logits, *rest = batch(20, 3, 6, 5, device, blank=5)
    ours, theirs = (kind(5, "sum")(logits.log_softmax(2), *rest) for kind in (nt.nn.CTCLoss, torch.nn.CTCLoss))
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(theirs, logits))


def test_one_utterance_without_a_batch_axis(device):
    logits, target = torch.randn(9, 4, device=device).log_softmax(1), torch.tensor([1, 3, 3], device=device)
    for lengths in [((8,), (3,)), (torch.tensor(8), torch.tensor(3))]:
        assert_close(
            ctc_loss(logits, target, *lengths, reduction="none"), F.ctc_loss(logits, target, *lengths, reduction="none")
        )


def test_classes_that_are_not_adjacent(device):
    _, *rest = batch(12, 3, 5, 4, device)
    check(torch.randn(3, 5, 12, device=device).permute(2, 0, 1).requires_grad_(), *rest)


@pytest.mark.parametrize("layout", ["ragged", "streams"])
@pytest.mark.parametrize("padded_targets", [True, False])
def test_ragged_and_packed_batches(layout, padded_targets, device):
    logits, targets, _, _ = batch(12, 5, 6, 3, device)
    frames, counts = [12, 7, 0, 6, 9], torch.tensor([3, 2, 0, 3, 1], device=device)
    targets = targets if padded_targets else concatenated(targets, counts)
    live = torch.arange(12) < torch.tensor(frames)[:, None]
    if layout == "ragged":
        shape, starts, rows = (34, 6), None, torch.arange(34)
    else:
        shape, starts = (20, 2, 6), [0, 26, 40, 21, 3]
        rows = (torch.tensor(starts)[:, None] + 2 * torch.arange(12))[live]

    def placed(padded, padding):
        result = padded.new_full((shape[0] * (len(shape) - 1), *padded.shape[2:]), padding)
        result[rows] = padded.detach().transpose(0, 1)[live]
        return result.view(*shape[:-1], *padded.shape[2:])

    exact = reference.ctc_loss(logits, targets, frames, counts, reduction="none").to(device)
    packed = placed(logits, torch.nan)
    path, scores = ctc_align(logits, targets, frames, counts)
    assert_close(ctc_align(packed, targets, frames, counts, starts=starts), (placed(path, -1), scores))
    assert_close(ctc_loss(packed, targets, frames, counts, reduction="none", starts=starts), exact)
    in_place = ctc_loss_with_grad(packed, targets, frames, counts, starts=starts, out=(torch.empty_like(exact), packed))
    assert_close(in_place, (exact, placed(torch.autograd.grad(exact.sum(), logits)[0], 0)))


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_targets_that_cannot_fit(zero_infinity, device):
    logits = torch.randn(4, 5, 3, device=device, requires_grad=True)
    arguments = (torch.tensor([[1, 2, 1, 2, 1], [1, 1, 1, 2, 2]] * 3)[:5], [4, 4, 0, 0, 3], [5, 3, 1, 0, 3])
    loss = ctc_loss(logits, *arguments, reduction="none", zero_infinity=zero_infinity)
    assert loss[:4].tolist() == [0 if zero_infinity else torch.inf] * 3 + [0]
    (grad,) = torch.autograd.grad(loss.sum(), logits)
    assert (grad[:, :4] == 0).all()
    assert grad[:3, 4].abs().min() > 0
    path, scores = ctc_align(logits, *arguments)
    assert path.t().tolist() == [[-1] * 4] * 4 + [[1, 2, 1, -1]]
    assert scores[:4].tolist() == [-torch.inf] * 3 + [0]


@pytest.mark.parametrize("shape", [(0, 2, 3), (4, 0, 3)])
def test_empty_batches(shape, device):
    logits = torch.zeros(shape, device=device, requires_grad=True)
    arguments = (torch.ones(shape[1], 2).long(), [0] * shape[1], [0] * shape[1])
    loss = ctc_loss(logits, *arguments)
    assert loss == 0
    assert torch.autograd.grad(loss, logits)[0].shape == shape
    assert ctc_align(logits, *arguments)[0].shape == shape[:2]


def test_over_1024_labels(device):
    check(*batch(2300, 2, 20, 1100, device, torch.float32), tolerance=1e-5)


def test_log_probabilities_that_span_hundreds(device):
    logits, *rest = batch(60, 4, 9, 20, device, torch.float32)
    check(logits * 200 + 1e4, *rest, tolerance=1e-4)  # a score of -500 is itself rounded to 3e-5
    check(logits.double() * 2000, *rest, tolerance=1e-9)


@pytest.mark.parametrize("never", [-torch.inf, torch.finfo().min, -1e9])
def test_impossible_classes(never, device):
    logits, targets, _, _ = batch(30, 3, 6, 4, device, torch.float32)
    ruled_out = torch.zeros_like(logits, dtype=torch.bool)
    ruled_out[0, :, 0] = ruled_out[5:9, :, 1:3] = ruled_out[:, :, 5] = True
    arguments = (targets.clamp(max=4), [30] * 3, [4, 3, 1])
    loss, grad = ctc_loss_with_grad(logits.masked_fill(ruled_out, never), *arguments)
    exact = reference.ctc_loss(logits.masked_fill(ruled_out, -1e3), *arguments, reduction="none").to(loss)
    assert_close((loss, grad), (exact, torch.autograd.grad(exact.sum(), logits)[0]))
    path, _ = ctc_align(logits.masked_fill(ruled_out, never), *arguments)
    assert not ruled_out.gather(2, path[..., None]).any()


def test_nan_stays_in_its_utterance_and_padding_is_not_read(device):
    logits, targets = torch.randn(9, 2, 5, device=device), torch.tensor([[1, 2, -7], [3, 99, 0]])
    logits[3, 0, 4] = logits[6:] = torch.nan
    loss, grad = ctc_loss_with_grad(logits, targets, [6, 5], [2, 1], zero_infinity=True)
    assert loss.isnan().tolist() == ctc_align(logits, targets, [6, 5], [2, 1])[1].isnan().tolist() == [True, False]
    assert grad[:6, 0].isnan().all()
    assert grad[:, 1].isfinite().all()
    assert (grad[6:] == 0).all()


def test_float32_is_more_precise_than_torchs(device):
    logits, *rest = batch(3000, 1, 32, 600, device, torch.float32)
    losses = (ctc_loss(logits, *rest), F.ctc_loss(logits.log_softmax(2), *rest), reference.ctc_loss(logits, *rest))
    ours, theirs, exact = (torch.autograd.grad(loss, logits)[0] for loss in losses)
    assert relative_error(ours, exact) < min(1e-5, relative_error(theirs, exact) / 50)


@pytest.mark.parametrize("op", [ctc_loss, ctc_align])
@pytest.mark.parametrize(
    ("targets", "frames", "counts", "options", "message"),
    [
        ([[1, 5], [1, 2]], [4, 4], [2, 2], {}, r"label 5 is outside \[0, 5\)"),
        ([[1, 2], [-1, 2]], [4, 4], [2, 2], {}, "label -1 is outside"),
        ([[1, 0], [1, 2]], [4, 4], [2, 2], {}, "a target holds the blank"),
        ([[1, 2], [1, 2]], [4, 5], [2, 2], {}, r"input length 5 is outside \[0, 5\)"),
        ([[1, 2], [1, 2]], [-1, 4], [2, 2], {}, "input length -1 is outside"),
        ([[1, 2], [1, 2]], [4, 4], [3, 2], {}, r"target length 3 is outside \[0, 3\)"),
        ([[1, 2], [1, 2]], [4, 4], [2, -2], {}, "target length -2 is outside"),
        ([1, 2, 3], [4, 4], [2, 2], {}, "the sum of the target lengths, 4"),
        ([1, 2, 3], [4, 4], [1, 1], {}, "the sum of the target lengths, 2"),
        ([1, 2], [4], [1, 1], {}, "input lengths must be a vector of 2"),
        ([1, 2], [4.0, 4.0], [1, 1], {}, "lengths must be integers"),
        ([1, 2], [4, 4], [1, 1], {"blank": 5}, "the blank 5 is outside"),
        ([1, 2], [2, 2], [1, 1], {"starts": [0, 8]}, "start 8 is outside"),
        ([1, 2], [2, 2], [1, 1], {"starts": [0, 7]}, "input length 2 is outside"),
        ([1, 2], [2, 2], [1, 1], {"starts": [0, 2]}, "sequences that hold a frame"),
    ],
)
def test_bad_input_is_named(op, targets, frames, counts, options, message, device, raises_fault):
    with raises_fault(f"{op.__name__}: .*{message}"):
        op(torch.randn(4, 2, 5, device=device, requires_grad=True), torch.tensor(targets), frames, counts, **options)


def planted(steps, labels, device):
    """Logits that favour a known path."""
    target = torch.randint(1, 29, (labels,), device=device)
    path = torch.zeros(steps, dtype=torch.int64, device=device)
    path[2 * torch.randperm(steps // 2, device=device)[:labels].sort().values] = target
    return torch.rand(steps, 29, device=device) + 4 * F.one_hot(path, 29), target, path


def test_a_long_alignment(device):
    steps, labels = (70_000, 15_500) if device == "cuda" else (7000, 1550)
    logits, target, path = planted(steps, labels, device)
    assert torch.equal(ctc_align(logits, target, [steps], [labels])[0], path)


@pytest.mark.gpu
def test_an_hour_aligns_in_little_memory():
    logits, target, path = planted(360_000, 60_000, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert torch.equal(ctc_align(logits, target, [len(path)], [len(target)])[0], path)
    assert torch.cuda.max_memory_allocated() - before < 1e9
