"""Under each of torch's modes and each mix of devices, a call gives the result of plain eager use, or raises."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nerv_torch as nt
from tests.ops.rules import all_cases
from tests.ops.subjects import SUBJECTS

pytestmark = pytest.mark.filterwarnings("ignore")  # Torch's, about slow fallbacks, tracing and deprecation.
every_subject = pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.name)


class Call:
    """A subject as a function of one of its tensors, `x`. `other` is a second value for it, and `v` a direction."""

    def __init__(self, subject, args, at):
        self.subject, self.args, self.at, self.x = subject, args, at, args[at]
        self.other, self.v = self.x * 1.25, torch.randn_like(self.x)

    def __call__(self, x):
        return tree_leaves(self.subject.function(*self.args[: self.at], x, *self.args[self.at + 1 :]))

    def first(self, x):
        return self(x)[0]

    def loss(self, x):
        y = self.first(x)
        return (y * torch.linspace(1, 2, y.numel(), device=y.device).view(y.shape)).sum()

    def slope(self, function):
        """The derivative along `v`, by central differences."""
        return (function(self.x + 1e-6 * self.v) - function(self.x - 1e-6 * self.v)) / 2e-6

    def tracked(self):
        return self.x.clone().requires_grad_()


class Subclass(torch.Tensor):
    pass


class DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class FunctionMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


# Each mode returns what it got, and what is right.


def within(context):
    def mode(f):
        with context():
            got = f(f.x)
        return got, f(f.x)

    mode.__name__ = context.__name__
    return mode


def vmap(f):
    want = [torch.stack(pair) for pair in zip(f(f.x), f(f.other), strict=True)]
    return torch.func.vmap(f)(torch.stack([f.x, f.other])), want


def functionalize(f):
    return torch.func.functionalize(f)(f.x), f(f.x)


def subclass(f):
    return [y.as_subclass(torch.Tensor) for y in f(f.x.as_subclass(Subclass))], f(f.x)


def wrapper_subclass(f):
    if f.subject.writes and f.at:
        return (), ()  # One plain tensor cannot take two results.
    y = f.first(TwoTensor(f.x, f.other))
    return (y.a, y.b) if isinstance(y, TwoTensor) else (y, y), (f.first(f.x), f.first(f.other))


def negative_bit(f):
    return f(torch._neg_view(-f.x)), f(f.x)


def zero_tensor(f):
    zeros = torch._efficientzerotensor(f.x.shape, dtype=f.x.dtype, device=f.x.device)
    return [y.clone() for y in f(zeros)], f(torch.zeros_like(f.x))


def sparse(f):
    return [y.to_dense() for y in f(f.x.to_sparse())], f(f.x)


def jit_trace(f):
    return torch.jit.trace(f.first, f.x, check_trace=False)(f.other), f.first(f.other)


def fx_graph(f):
    return make_fx(lambda x: f.first(x))(f.x)(f.other), f.first(f.other)


def fake(f):
    with FakeTensorMode() as mode:
        got = tree_leaves(f.subject.function(*[mode.from_tensor(a) if torch.is_tensor(a) else a for a in f.args]))
    return [[torch.zeros(y.shape, dtype=y.dtype, device=y.device) for y in results] for results in (got, f(f.x))]


def fake_among_real(f):
    """A result that is real must be right."""
    pairs = zip(f(FakeTensorMode(allow_non_fake_inputs=True).from_tensor(f.x)), f(f.x), strict=True)
    real = [pair for pair in pairs if type(pair[0]) is torch.Tensor and not f.subject.writes]
    return [got for got, _ in real], [want for _, want in real]


def jvp(f):
    return torch.func.jvp(f.first, (f.x,), (f.v,))[1], f.slope(f.first)


def jacfwd(f):
    return (torch.func.jacfwd(f.loss)(f.x) * f.v).sum(), f.slope(f.loss)


def grad(f):
    return (torch.func.grad(f.loss)(f.x) * f.v).sum(), f.slope(f.loss)


def grad_at_an_outer_level(f):
    def by_inner(x):
        return torch.func.grad(lambda scale: scale * f.loss(x * 1))(x.new_ones(()))

    return (torch.func.grad(by_inner)(f.x) * f.v).sum(), f.slope(f.loss)


def dual(f, x=None):
    with forward_ad.dual_level():
        y, tangent = forward_ad.unpack_dual(f.first(forward_ad.make_dual(f.x if x is None else x, f.v)))
    return torch.zeros_like(y) if tangent is None else tangent, f.slope(f.first)


def dual_that_requires_grad(f):
    return dual(f, f.tracked())


def backward_through_vmap(f):
    x = f.tracked()
    loss = torch.func.vmap(f.loss)(x[None]).sum() + 0 * x.sum()
    return (torch.autograd.grad(loss, x)[0] * f.v).sum(), f.slope(f.loss)


def batched_gradients(f):
    x, scales = f.tracked(), f.x.new_tensor([1, -2])
    (grads,) = torch.autograd.grad(f.loss(x), x, scales, is_grads_batched=True)
    return (grads * f.v).flatten(1).sum(1), scales * f.slope(f.loss)


def dual_gradient(f):
    x, one = f.tracked(), f.x.new_ones(())
    loss = f.loss(x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(torch.autograd.grad(loss, x, forward_ad.make_dual(one, one))[0]).tangent
    return (f.v * (0 if tangent is None else tangent)).sum(), f.slope(f.loss)


def double_backward(f):
    def gradient(x, create_graph=False):
        return torch.autograd.grad(f.loss(x.requires_grad_()) ** 2, x, create_graph=create_graph)[0]

    x = f.tracked()
    return torch.autograd.grad(gradient(x, True), x, f.v)[0], f.slope(gradient)


CONTEXTS = [within(context) for context in (torch.inference_mode, forward_ad.dual_level, DispatchMode, FunctionMode)]
VALUES = [*CONTEXTS, subclass, negative_bit, zero_tensor, jit_trace, fx_graph, wrapper_subclass, functionalize]
VALUES += [vmap, fake, fake_among_real, sparse]
FORWARD = [jvp, jacfwd, grad, grad_at_an_outer_level, dual, dual_that_requires_grad]
BACKWARD = [backward_through_vmap, batched_gradients, dual_gradient, double_backward]
RECURRENT = ("lstm", "gru", "rnn")


def must_work(subject, mode):
    if subject.writes or subject.name == "SelectedRows":  # Its shapes depend on its data.
        return mode in CONTEXTS
    if subject.name.lower().startswith(RECURRENT):
        return mode not in (sparse, jit_trace, fake_among_real)
    return (mode in VALUES and mode is not sparse) or (mode is backward_through_vmap and subject.name != "act_grad")


def modes_of(subject):
    """A call that writes into a tensor is outside backward-mode autograd."""
    return VALUES + (FORWARD + ([] if subject.writes else BACKWARD) if subject.differentiable else [])


def moved(subject, device):
    args = [arg.to(device) if torch.is_tensor(arg) else arg for arg in subject.arguments()]
    return [arg.double() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args]


@pytest.fixture(autouse=True)
def _without_cudnn():
    """Modules hand some calls to torch, and cuDNN has neither a double backward nor one in eval mode."""
    with torch.backends.cudnn.flags(enabled=False):
        yield


@every_subject
def test_the_right_value_or_an_error(subject, device):
    args, wrong = moved(subject, device), []
    floats = [at for at, arg in enumerate(args) if torch.is_tensor(arg) and arg.is_floating_point()]
    for at in floats[:2] + floats[2:][-1:]:
        for mode in modes_of(subject):
            try:
                got, want = mode(Call(subject, args, at))
            except (RuntimeError, ValueError, TypeError, AssertionError) as error:
                if must_work(subject, mode) or isinstance(error, RecursionError):
                    wrong.append(f"{mode.__name__} of argument {at} raised {error!r:.200}")
                continue
            try:
                assert_close(got, want, rtol=1e-5, atol=1e-6, equal_nan=True)
            except AssertionError as error:
                wrong.append(f"{mode.__name__} of argument {at}: {error!r:.200}")
    assert not wrong, "\n".join(wrong)


@every_subject
@pytest.mark.parametrize("second", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mixed_devices(subject, second):
    """As with torch's ops, a result on the meta device promises no values."""
    args = moved(subject, "cpu")
    want = tree_leaves(subject.function(*args))
    for at in [at for at, arg in enumerate(args) if torch.is_tensor(arg)]:
        for one, rest in (("cpu", second), (second, "cpu")):
            mixed = [a.to(one if n == at else rest) if torch.is_tensor(a) else a for n, a in enumerate(args)]
            try:
                got = tree_leaves(subject.function(*mixed))
            except (RuntimeError, ValueError):
                continue
            for result, wanted in zip(got, want, strict=True):
                assert result.shape == wanted.shape
                if not result.is_meta:
                    assert_close(result.cpu(), wanted, equal_nan=True)


@pytest.mark.parametrize("subject", [s for s in SUBJECTS if s.name in ("softmax", "GRU")], ids=lambda s: s.name)
@pytest.mark.parametrize("transform", [jvp, dual, grad])
def test_a_compiled_transform_is_right_or_an_error(subject, transform):
    f = Call(subject, moved(subject, "cpu"), 0)
    torch.compiler.reset()
    try:
        got, want = torch.compile(transform, backend="aot_eager")(f)
    except RuntimeError:
        assert subject.name == "softmax"
    else:
        assert_close(got, want, rtol=1e-5, atol=1e-6)


def test_every_op_and_module_is_a_subject():
    of_torchs_ops = "avg_pool batch_norm batched_gemm conv gemv max_pool max_pool_with_index max_unpool"
    of_subjects = "col2vol from_jagged from_packed to_jagged to_packed"
    no_ops = "ACTIVATIONS bare context_padding_rows product raise_faults recurrent swap_recurrent"
    covered = {subject.name.split("-")[0] for subject in SUBJECTS} | {
        *f"{of_torchs_ops} {of_subjects} {no_ops}".split()
    }
    assert {*nt.ops.__all__, *nt.nn.__all__} - covered == set()


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.id)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_come_out_as_from_torch(case, value, device):
    """Where torch's formula has 0 times infinity, an op may give the limit."""
    clean = case.arguments(*(case.shapes or [(7, 21)])[0])
    floats = spoilt = [at for at, arg in enumerate(clean) if torch.is_tensor(arg) and arg.is_floating_point()]
    if value == value and (case.variant == "soft" or case.name == "thres_mask"):
        spoilt = floats[:1] if value > 0 and case.name != "thres_mask" else []
    for at in spoilt:
        args = [arg.float() if n in floats else arg for n, arg in enumerate(clean)]
        args[at].view(-1)[[1, -1]] = value
        got = tree_leaves(case(*[arg.to(device) if torch.is_tensor(arg) else arg for arg in args]))
        for result, want in zip(got, tree_leaves(case.reference(*args)), strict=True):
            assert_close(result.cpu().double(), want.double(), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1, 21, 64, 40_001])
def test_the_cosine_of_nan_and_a_row_of_zeros_is_nan(dtype, width, device):
    x, zeros = torch.ones(2, width, dtype=dtype, device=device), torch.zeros(2, width, dtype=dtype, device=device)
    x[0, width // 2] = torch.nan
    for pair in ((x, zeros), (zeros, x), (x, zeros[:1]), (x.t().contiguous().t(), zeros + 1)):
        assert nt.ops.cos_sim(*pair).isnan().tolist() == [True, False]
