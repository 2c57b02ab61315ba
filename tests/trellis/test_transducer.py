"""The transducer loss, of given logits and with its joiner."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from nerv_torch.check.measure import relative_error
from nerv_torch.ops import joiner_loss, transducer_loss, transducer_loss_with_grad
from nerv_torch.ops.trellis import joiner
from tests.trellis import reference

TOLERANCE = {torch.float64: 1e-11, torch.float32: 5e-6, torch.float16: 6e-4, torch.bfloat16: 5e-3}


def transcripts(size, steps, labels, classes, device):
    """Uneven lengths, of which the first are full."""
    frames, counts = torch.randint(1, steps + 1, (size,)), torch.randint(labels + 1, (size,))
    frames[0], counts[0] = steps, labels
    return [each.to(device) for each in (torch.randint(classes, (size, labels)), frames, counts)]


def normal(device, dtype, *shapes):
    return [torch.randn(shape, dtype=torch.float64).to(device, dtype).requires_grad_() for shape in shapes]


def compare(ours, exact, inputs, tolerance):
    """Two functions of `inputs`, in their values and gradients."""
    exact_inputs = [x.detach().cpu().double().requires_grad_() for x in inputs]
    got, wanted = ours(*inputs), exact(*exact_inputs)
    errs = torch.rand_like(wanted) + 0.5
    grads = torch.autograd.grad(got, inputs, errs.to(got)), torch.autograd.grad(wanted, exact_inputs, errs)
    for result, want in zip((got, *grads[0]), (wanted, *grads[1]), strict=True):
        assert relative_error(result.cpu(), want) < tolerance
    with torch.no_grad():
        assert_close(ours(*inputs), got, rtol=0, atol=0)


def check(logits, rest, blank=-1, tolerance=None):
    ours, exact = (
        lambda x: transducer_loss(x, *rest, blank, "none"),
        lambda x: reference.transducer_loss(x, *rest, blank),
    )
    compare(ours, exact, [logits], tolerance or TOLERANCE[logits.dtype])


# With no labels, more labels than frames, and several tiles.
SHAPES = [(1, 1, 0, 2), (3, 9, 0, 5), (4, 7, 5, 29), (3, 1, 6, 8), (3, 3, 40, 1025), (2, 40, 33, 500), (2, 300, 270, 3)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_against_float64_loops(shape, dtype, device):
    size, steps, labels, classes = shape
    (logits,) = normal(device, dtype, (size, steps, labels + 1, classes))
    check(logits, transcripts(*shape, device), blank=steps % 2 - 1)


@pytest.mark.parametrize(("steps", "target"), [(1, []), (4, []), (1, [0, 1]), (4, [1, 1, 0]), (2, [0, 1, 0, 0])])
def test_every_path(steps, target, device):
    logits = torch.randn(steps, len(target) + 1, 3, dtype=torch.float64)
    loss = transducer_loss(logits[None].to(device), torch.tensor([target]).long(), [steps], [len(target)])
    assert_close(loss.cpu(), -reference.transducer_path_scores(logits, target).logsumexp(0))


@pytest.mark.parametrize("options", [{}, {"reduction": "sum", "blank": 0}, {"clamp": 0.1}], ids=str)
def test_equals_torchaudios(options, device):
    functional = pytest.importorskip("torchaudio.functional")
    (logits,) = normal(device, torch.float32, (3, 12, 6, 9))
    targets, frames, counts = (each.int() for each in transcripts(3, 12, 5, 7, device))
    ours, theirs = (
        op(logits, targets + 1, frames, counts, **options) for op in (transducer_loss, functional.rnnt_loss)
    )
    assert_close(ours, theirs)
    if "clamp" not in options or device == "cpu":  # Its CUDA kernel clamps from below only.
        assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(theirs, logits), rtol=1e-4, atol=1e-5)


def test_gradcheck(device):
    rest = transcripts(2, 3, 2, 4, device)
    assert torch.autograd.gradcheck(
        lambda x: transducer_loss(x, *rest, reduction="none"), normal(device, torch.float64, (2, 3, 3, 4))
    )
    inputs = normal(device, torch.float64, (2, 3, 2), (2, 3, 2), (4, 2), (4,))
    for reduction in ("none", "mean"):
        assert torch.autograd.gradcheck(lambda *x, kind=reduction: joiner_loss(*x, *rest, reduction=kind), inputs)


def test_strides_padding_clamp_and_the_gradient_in_place(device):
    (logits,), rest = normal(device, torch.float32, (3, 6, 5, 7)), transcripts(3, 6, 4, 7, device)
    losses = reference.transducer_loss(logits, *rest).float()
    (grad,) = torch.autograd.grad(losses.sum(), logits)
    padded = F.pad(logits.detach(), (0, 0, 0, 3, 0, 2), value=torch.nan).transpose(0, 2).contiguous().transpose(0, 2)
    out = transducer_loss_with_grad(padded, *rest, clamp=0.1, out=(torch.empty_like(losses), padded))
    assert_close(out, (losses, F.pad(grad.clamp(-0.1, 0.1), (0, 0, 0, 3, 0, 2))))
    check(logits.transpose(2, 3).contiguous().transpose(2, 3), rest)


def test_scores_that_span_hundreds_or_are_impossible(device):
    (logits,), rest = normal(device, torch.float32, (3, 20, 9, 6)), transcripts(3, 20, 8, 5, device)
    check(logits * 200, rest, tolerance=1e-4)  # a score of -500 is itself rounded to 3e-5
    ruled_out = torch.zeros_like(logits, dtype=torch.bool)
    ruled_out[:, 3, 2, 5] = ruled_out[:, 5, :, :5] = True
    rest[1][:] = 20
    exact = reference.transducer_loss(logits.masked_fill(ruled_out, -1e3), *rest).float()
    got = transducer_loss_with_grad(logits.masked_fill(ruled_out, -torch.inf), *rest)
    assert_close(got, (exact, torch.autograd.grad(exact.sum(), logits)[0]))


def test_no_path_no_frames_and_nan(device):
    logits = torch.randn(5, 3, 2, 4, device=device)
    logits[0, 2, 1, 3], logits[3, 1, 0, 2] = -torch.inf, torch.nan
    losses, grad = transducer_loss_with_grad(logits, torch.ones(5, 1).long(), [3, 0, 0, 3, 3], [1, 1, 0, 1, 1])
    assert losses[:3].tolist() == [torch.inf, torch.inf, 0]
    assert (grad[:3] == 0).all()
    assert losses[3:].isnan().tolist() == grad[3:].flatten(1).isnan().any(1).tolist() == [True, False]


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_empty_batches(shape, device):
    inputs = normal(device, torch.float32, (*shape, 4), (shape[0], 2, 4), (5, 4))
    rest = torch.ones(shape[0], 1).long(), [0] * shape[0], [0] * shape[0]
    assert transducer_loss(torch.zeros(*shape, 2, 5, device=device), *rest, reduction="sum") == 0
    for reduction in ("sum", "none"):
        total = joiner_loss(*inputs, None, *rest, reduction=reduction).sum()
        assert all((each == 0).all() for each in (total, *torch.autograd.grad(total, inputs)))


@pytest.mark.parametrize(
    ("targets", "frames", "counts", "blank", "message"),
    [
        ([[1, 5]], [3], [2], 0, r"label 5 is outside \[0, 5\)"),
        ([[1]], [3], [2], 0, "label -1 is outside"),
        ([[1, 2]], [4], [2], 0, r"logit length 4 is outside \[0, 4\)"),
        ([[1, 2]], [3], [3], 0, r"target length 3 is outside \[0, 3\)"),
        ([[1, 2]], [3], [-1], 0, "target length -1 is outside"),
        ([[1, 2]], [3, 3], [2], 0, "expected 1 lengths"),
        ([1, 2], [3], [2], 0, "do not fit"),
        ([[1, 2]], [3], [2], 5, "the blank 5 is outside"),
    ],
)
def test_bad_input_is_named(targets, frames, counts, blank, message, device, raises_fault):
    logits, *inputs = normal(device, torch.float32, (1, 3, 3, 5), (1, 3, 4), (1, 3, 4), (5, 4), (5,))
    with raises_fault(message):
        transducer_loss(logits, torch.tensor(targets), frames, counts, blank)
    with raises_fault(message):
        joiner_loss(*inputs, torch.tensor(targets), frames, counts, blank)


@pytest.mark.gpu
def test_more_than_2_to_the_31_logits():
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GB")
    logits, rest = (
        torch.randn(33, 256, 64, 4096, dtype=torch.float16, device="cuda"),
        transcripts(33, 256, 63, 4095, "cuda"),
    )
    rest = [each.flip(0) for each in rest]
    last = logits[-1:].clone().requires_grad_()
    exact = reference.transducer_loss(last, *(each[-1:] for each in rest))
    losses, grad = transducer_loss_with_grad(logits, *rest, out=(logits.new_empty(33, dtype=torch.float32), logits))
    assert_close(losses[-1:], exact.float())
    assert relative_error(grad[-1:], torch.autograd.grad(exact, last)[0].double()) < 1e-3


def joined(f, g, weight, bias=None, activation="tanh"):
    return F.linear(getattr(torch, activation)(f[:, :, None] + g[:, None]), weight, bias)


@pytest.mark.parametrize("piece_bytes", [1 << 30, 100_000, 10_000], ids=["whole", "utterances", "frames"])
@pytest.mark.parametrize(
    ("dtype", "tolerance", "width", "classes", "activation", "reduction"),
    [
        (torch.float64, 1e-11, 20, 11, "tanh", "none"),
        (torch.float64, 1e-11, 16, 16, "sigmoid", "sum"),
        (torch.float32, 1e-5, 33, 5, "relu", "mean"),
        (torch.float16, 2e-3, 48, 37, "tanh", "none"),
        (torch.bfloat16, 2e-2, 40, 32, "tanh", "mean"),
    ],
    ids=str,
)
def test_the_joiner(piece_bytes, dtype, tolerance, width, classes, activation, reduction, device, monkeypatch):
    monkeypatch.setattr(joiner, "PIECE_BYTES", piece_bytes)
    f, g, weight, bias = normal(device, dtype, (5, 13, width), (5, 10, width), (classes, width), (classes,))
    inputs, rest = [f, g, weight / width**0.5, bias][: 4 - (width == 16)], transcripts(5, 13, 9, classes, device)
    reduce = {"none": torch.clone, "sum": torch.sum, "mean": torch.mean}[reduction]
    compare(
        lambda *x: joiner_loss(*[*x, None][:4], *rest, reduction=reduction, activation=activation),
        lambda *x: reduce(reference.transducer_loss(joined(*x, activation=activation), *rest)),
        inputs,
        tolerance,
    )


@pytest.mark.parametrize("piece_bytes", [1 << 30, 10_000], ids=["whole", "frames"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)], ids=str)
def test_the_joiners_kernels_alone(piece_bytes, dtype, tolerance, device, monkeypatch):
    """racecheck aborts in cuBLAS's 16-bit kernels. With the GEMMs in float32, it can follow our 16-bit ones."""
    monkeypatch.setattr(torch, "addmm", lambda bias, a, b, out: out.copy_(a.float() @ b.float() + bias))
    monkeypatch.setattr(torch, "mm", lambda a, b, out: out.copy_(a.float() @ b.float()))
    monkeypatch.setattr(joiner, "gemm", lambda a, b, out, *_: out.add_(a.float() @ b.float()))
    test_the_joiner(piece_bytes, dtype, tolerance, 48, 37, "tanh", "mean", device, monkeypatch)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_the_joiner_under_autocast_with_a_loss_scale_and_nan_in_padding(reduction, device):
    inputs = normal(device, torch.float32, (2, 6, 8), (2, 4, 8), (5, 8), (5,))
    rest = torch.randint(4, (2, 3), device=device), torch.tensor([6, 4]), torch.tensor([2, 3])
    exact = torch.autograd.grad(reference.transducer_loss(joined(*inputs), *rest).sum() * 1024, inputs)
    inputs[0].data[1, 4:] = inputs[1].data[0, 3:] = torch.nan
    with torch.autocast(device, torch.float16):
        loss = joiner_loss(*inputs, *rest, reduction=reduction).sum()
    assert loss.dtype == torch.float32
    for got, want in zip(torch.autograd.grad(loss * 1024, inputs), exact, strict=True):
        assert relative_error(got, want.double()) < 5e-3
