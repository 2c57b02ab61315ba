"""The rules that every op keeps, for the trellis ops. tests/ops/test_modes.py has those about torch's modes."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nerv_torch as nt
from nerv_torch import ops


def normal(*shape):
    return torch.randn(shape, requires_grad=True)


def ctc(size):
    counts = torch.tensor([8, 3, 0]) * size
    return normal(20 * size, 3, 7), torch.randint(1, 7, (11 * size,)), torch.tensor([20, 9, 15]) * size, counts


def crf(size):
    return normal(20 * size, 19), torch.randint(19, (20 * size,)), normal(21, 19), torch.tensor([0, 7, 7, 20]) * size


def transcripts(size):
    return torch.randint(6, (2, 3 * size)), torch.tensor([5, 2]) * size, torch.tensor([1, 3]) * size


def joiner(size):
    return normal(2, 5 * size, 8), normal(2, 3 * size + 1, 8), normal(7, 8), normal(7), *transcripts(size)


CALLS = {
    "ctc_loss": (ops.ctc_loss, ctc),
    "ctc_loss-lists": (lambda x, y, *_: ops.ctc_loss(x, y[:11], [20, 9, 15], (8, 3, 0)), ctc),
    "ctc_loss-packed": (lambda x, y, t, n: ops.ctc_loss(x, y, t, n, starts=torch.arange(3, device=x.device)), ctc),
    "ctc_align": (ops.ctc_align, ctc),
    "crf_loss": (ops.crf_loss, crf),
    "crf_decode": (lambda x, _, *rest: ops.crf_decode(x, *rest), crf),
    "crf_marginals": (lambda x, _, w, offsets: ops.crf_marginals(x.detach(), w.detach(), offsets), crf),
    "transducer_loss": (ops.transducer_loss, lambda size: (normal(2, 5 * size, 3 * size + 1, 7), *transcripts(size))),
    "joiner_loss": (ops.joiner_loss, joiner),
    "joiner_loss-none": (lambda *args: ops.joiner_loss(*args, reduction="none"), joiner),
}
every_call = pytest.mark.parametrize("name", CALLS)


def arguments(name, device, size=1):
    return [x.detach().to(device).requires_grad_(x.requires_grad) for x in CALLS[name][1](size)]


def results(function, args):
    """Its outputs, and then its gradients."""
    outputs = tree_leaves(function(*args))
    inputs = [x for x in args if x.requires_grad]
    grads = torch.autograd.grad(outputs[0].sum(), inputs) if outputs[0].requires_grad else ()
    return [x.detach() for x in (*outputs, *grads)]


@every_call
def test_the_same_bits_on_every_run_with_any_threads(name, device):
    args, threads = arguments(name, device, 40), torch.get_num_threads()
    first = results(CALLS[name][0], args)
    try:
        for count in (1, 3):
            torch.set_num_threads(threads if name.startswith("joiner") else count)  # Its GEMMs are torch's.
            assert_close(results(CALLS[name][0], args), first, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


@every_call
def test_compile_with_changing_shapes(name, device):
    torch.compiler.reset()
    compiled = torch.compile(CALLS[name][0], fullgraph=True, backend="aot_eager")
    for size in (1, 2):
        args = arguments(name, device, size)
        assert_close(results(compiled, args), results(CALLS[name][0], args))


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("ctc_loss-lists", "ctc_loss-packed")])
def test_opcheck(name):
    calls = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.extend([(op, args)] * (op.namespace == "nerv"))
            return op(*args, **kwargs or {})

    with Recording():
        CALLS[name][0](*arguments(name, "cpu"))
    ((op, args),) = calls
    torch.library.opcheck(op, [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args])


@every_call
def test_autocast(name, device):
    args = arguments(name, device)
    with torch.autocast(device, torch.bfloat16):
        got = results(CALLS[name][0], args)
    assert_close(got, results(CALLS[name][0], args), rtol=0, atol=0.1 if name.startswith("joiner") else 0)


@pytest.mark.parametrize("name", [name for name in CALLS if "loss" in name])
def test_a_second_derivative_is_an_error(name):
    args = arguments(name, "cpu")
    for x in [x for x in args if x.requires_grad]:
        with pytest.raises(RuntimeError, match=r"has no (second )?derivative"):
            (torch.autograd.grad(CALLS[name][0](*args).sum(), x, create_graph=True)[0] * x).sum().backward()


@pytest.mark.gpu
@every_call
def test_a_cuda_graph_follows_its_inputs(name):
    args, graph, stream = arguments(name, "cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results(CALLS[name][0], args)
    with torch.cuda.graph(graph, stream=stream):
        got = results(CALLS[name][0], args)
    for x, new in zip(args, arguments(name, "cuda"), strict=True):
        x.detach().copy_(new.detach())
    graph.replay()
    torch.cuda.synchronize()
    nt.ops.raise_faults()
    assert_close(got, results(CALLS[name][0], args), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["ctc_loss", "crf_loss", "transducer_loss", "joiner_loss"])
def test_scores_that_repeat_along_an_axis(name, device):
    scores, *rest = arguments(name, device)
    for axis in range(scores.dim()):
        repeated = scores.narrow(axis, 0, 1).expand_as(scores)
        assert_close(*(results(CALLS[name][0], [x, *rest]) for x in (repeated, repeated.contiguous())))
