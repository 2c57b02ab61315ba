"""What runs with torch's recurrent modules runs after the swap, with the same results."""

import copy
import dataclasses
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.ao.quantization import QConfigMapping, default_dynamic_qconfig, quantize_fx
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from nerv_torch import extension, nn, ops
from nerv_torch.nn import _handover
from nerv_torch.ops import _torch_private, recurrent_cudnn

pytestmark = pytest.mark.filterwarnings("ignore")  # Torch's, about deprecation, tracing and oneDNN.


class Model(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.lstm = torch.nn.LSTM(3, 4, 2, dropout=dropout, bidirectional=True, batch_first=True)
        self.gru, self.rnn = torch.nn.GRU(8, 4, batch_first=True), torch.nn.RNN(4, 2, batch_first=True)

    def forward(self, x):
        y, (_, c) = self.lstm(x)
        y, _ = self.gru(y, c[:1])
        return self.rnn(y)[0]


class Packing(Model):
    def forward(self, x):
        y, (_, c) = self.lstm(pack_padded_sequence(x, torch.tensor([3, 5]), batch_first=True, enforce_sorted=False))
        return self.gru(y, c[:1])[0].data


def pair(device="cpu", dtype=torch.float64, kind=Model, **options):
    """A swapped model, the same unswapped, and an input."""
    theirs = kind(**options).to(device, dtype)
    return nn.swap_recurrent(copy.deepcopy(theirs)), theirs, torch.randn(2, 5, 3, device=device, dtype=dtype)


def without_cudnn():
    return torch.backends.cudnn.flags(enabled=False)


def gradient_penalty(model, x):
    x, parameters = x.clone().requires_grad_(), [p for p in model.parameters() if p.requires_grad]
    (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return grad, torch.autograd.grad(grad.square().sum(), [x, *parameters], materialize_grads=True)


def batched_gradients(model, x):
    return torch.autograd.functional.jacobian(model, x, vectorize=True)


def vmap_of_backward(model, x):
    y = model(x := x.clone().requires_grad_())
    return torch.func.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True))(torch.stack([y, y * y]).detach())


def func_grad(model, x):
    return torch.func.grad(lambda p: torch.func.functional_call(model, p, x).sum())(dict(model.named_parameters()))


def frozen_jvp(model, x):
    return torch.func.jvp(model.requires_grad_(False), (x,), (x.cos(),))


def hessian(model, x):
    return torch.func.hessian(lambda x: model(x).square().sum())(x)


@pytest.mark.usefixtures("own_kernels")
@pytest.mark.parametrize("kind", [Model, Packing])
@pytest.mark.parametrize("use", [gradient_penalty, batched_gradients, vmap_of_backward, func_grad, frozen_jvp, hessian])
def test_derivatives(use, kind, device):
    ours, theirs, x = pair(device, kind=kind)
    try:
        with without_cudnn():
            want = use(theirs, x)
    except RuntimeError:
        assert kind is Packing or device == "cuda"  # Torch has no such rule for packing, or for its fused cells.
        if kind is Packing:
            return
        want = use(theirs.cpu(), x.cpu())
    with torch.backends.cudnn.flags(enabled=kind is Model):
        assert_close(use(ours, x), want, check_device=False)


@pytest.mark.usefixtures("own_kernels")
@pytest.mark.parametrize("frozen", ["nothing", "_l0"])
def test_a_differentiable_gradient_has_the_dropout_masks_and_tied_weights_of_the_forward_pass(frozen, device):
    lstm = nn.LSTM(4, 4, 3, dropout=0.5, device=device, dtype=torch.float64)
    lstm.weight_hh_l2 = lstm.weight_ih_l1
    parameters = [p for name, p in lstm.named_parameters() if p.requires_grad_(frozen not in name).requires_grad]
    y, state = lstm(torch.randn(5, 2, 4, device=device, dtype=torch.float64))
    for loss in (y.square().sum(), lstm(y, state)[1][1].sum()):
        plain = torch.autograd.grad(loss, parameters, retain_graph=True)
        assert_close(torch.autograd.grad(loss, parameters, create_graph=True), plain)


def test_per_sample_gradients(device):
    ours, theirs, x = pair(device)

    def loss(parameters, sample):
        return torch.func.functional_call(ours, parameters, sample[None]).sum()

    got = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(ours.named_parameters()), x)
    want = [torch.autograd.grad(theirs(sample[None]).sum(), list(theirs.parameters())) for sample in x]
    assert_close(list(got.values()), [torch.stack(grads) for grads in zip(*want, strict=True)])


def test_a_bad_length_is_reported_under_torch_func(device):
    gru, x = nn.GRU(3, 4, device=device), torch.randn(5, 2, 3, device=device)
    with pytest.raises(RuntimeError, match=r"6 is outside \[0, 6\)"):  # noqa: PT012
        torch.func.jvp(lambda x: gru(x, lengths=[6, 1]), (x,), (x,))[0][0].cpu()
        ops.raise_faults()


def test_fx_keeps_the_modules_whole_and_runs_their_hooks_once(device):
    ours, theirs, x = pair(device)
    for model in (ours, theirs):
        model.gru.register_forward_pre_hook(lambda _, args: (2 * args[0], args[1]))
    traced = torch.fx.symbolic_trace(ours)
    assert traced.code == torch.fx.symbolic_trace(theirs).code
    assert type(traced.gru) is nn.GRU
    assert_close(traced(x), theirs(x))


@pytest.mark.parametrize(
    "convert", [lambda model, x: torch.jit.script(model), torch.jit.trace], ids=["script", "trace"]
)
def test_torchscript_needs_no_op_of_ours_and_leaves_the_model_swapped(convert, device):
    ours, theirs, x = pair(device)
    converted = convert(ours, x)
    assert "nerv::" not in str(converted.inlined_graph)
    assert type(ours.lstm) is nn.LSTM
    assert converted.lstm.weight_ih_l0.data_ptr() == ours.lstm.weight_ih_l0.data_ptr()
    torch.jit.save(converted, file := io.BytesIO())
    longer = torch.cat([x, x], 1)
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(longer), theirs(longer))


def test_torchscript_gets_the_weights_of_now_and_not_those_of_a_functional_call():
    ours, theirs, x = pair()
    with FlopCounterMode(display=False):  # Torch's forward runs, and caches the weights that it is given.
        torch.func.functional_call(ours, {name: 2 * p for name, p in ours.named_parameters()}, x)
    assert_close(torch.jit.script(ours)(x), theirs(x))


@pytest.mark.parametrize("use", [gradient_penalty, batched_gradients])
def test_derivatives_of_an_exported_program(use, device):
    ours, theirs, x = pair(device)
    want = use(theirs.cpu(), x.cpu())
    assert_close(use(torch.export.export(ours, (x,)).module(), x), want, check_device=False)


def test_a_program_that_was_exported_for_inference_can_be_trained(device):
    ours, theirs, x = pair(device)
    with torch.no_grad():
        program = torch.export.export(ours, (x,)).module()
    x.requires_grad_()
    assert_close(*[torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()]) for model in (program, theirs)])


@pytest.mark.usefixtures("own_kernels")
def test_compiled_autograd(device):
    ours, theirs, x = pair(device)
    loss = ours.rnn(x.new_ones(2, 5, 4))[0].sin().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    theirs.rnn(x.new_ones(2, 5, 4))[0].sin().sum().backward()
    assert_close(ours.rnn.weight_hh_l0.grad, theirs.rnn.weight_hh_l0.grad)


def test_a_packed_batch_under_compile(device):
    ours, theirs, x = pair(device, kind=Packing)
    torch.compiler.reset()
    assert_close(torch.compile(ours, backend="eager")(x), theirs(x))


def test_an_unsorted_packed_batch_takes_the_first_states_of_a_larger_batch(device):
    ours, theirs, x = pair(device)
    packed = pack_padded_sequence(x, torch.tensor([3, 5]), batch_first=True, enforce_sorted=False)
    hx = torch.randn(2, 4, 3, 4).to(x).unbind()
    assert_close(ours.lstm(packed, hx), theirs.lstm(packed, hx))


@pytest.mark.parametrize(("name", "value"), [("nonlinearity", "relu"), ("mode", "RNN_RELU")])
def test_an_rnn_whose_attributes_were_changed_computes_as_torchs(name, value):
    ours, theirs, x = pair()
    for model in (ours, theirs):
        setattr(model.rnn, name, value)
    assert_close(ours(x), theirs(x))


def test_the_import_leaves_dynamo_unloaded():
    subprocess.run(
        [sys.executable, "-c", "import sys, nerv_torch; assert 'torch._dynamo' not in sys.modules"], check=True
    )


def test_torchscript_refuses_only_the_extra_options():
    x, plain = torch.randn(5, 2, 3), nn.GRU(3, 4)
    assert_close(torch.jit.trace(plain, x)(x), plain(x))
    assert torch.jit.script(plain).original_name == "GRU"
    for call in (
        lambda: torch.jit.script(torch.nn.Sequential(nn.GRU(3, 4, reset_after=False))),
        lambda: torch.jit.trace(nn.LSTM(3, 4, peepholes=True), x),
        lambda: torch.jit.trace(lambda x: plain(x, lengths=[5, 2]), x),
    ):
        with pytest.raises(RuntimeError, match="extra options"):
            call()


@pytest.mark.parametrize("route", ["trace", "dynamo", "program"])
def test_onnx(route, tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    ours, theirs, x = pair(dtype=torch.float32)
    model = torch.export.export(ours.eval(), (x,)) if route == "program" else ours.eval()
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=route != "trace")
    (y,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), theirs(x))


@pytest.mark.parametrize("chosen", [None, {torch.nn.LSTM}, {"gru"}], ids=["all", "by-class", "by-name"])
def test_quantize_dynamic(chosen):
    ours, theirs, x = pair(dtype=torch.float32)
    got, want = (torch.ao.quantization.quantize_dynamic(model, chosen) for model in (ours, theirs))
    assert repr(got).replace("nerv_torch.", "") == repr(want)
    assert (type(ours.lstm), type(got.rnn)) == (nn.LSTM, nn.RNN)
    assert_close(got(x), want(x))


def test_quantize_dynamic_takes_our_class_for_torchs():
    ours, theirs, x = pair(dtype=torch.float32)
    got, want = (torch.ao.quantization.quantize_dynamic(model, {type(model.lstm)}) for model in (ours, theirs))
    assert type(got.lstm) is torch.ao.nn.quantized.dynamic.LSTM
    assert_close(got(x), want(x))


def test_quantization_through_fx():
    *models, x = pair(dtype=torch.float32)
    mapping = QConfigMapping().set_object_type(torch.nn.GRU, default_dynamic_qconfig)
    got, want = (quantize_fx.convert_fx(quantize_fx.prepare_fx(model.eval(), mapping, (x,))) for model in models)
    assert (type(got.gru), type(got.lstm)) == (torch.ao.nn.quantized.dynamic.GRU, nn.LSTM)
    assert_close(got(x), want(x))


def test_quantization_leaves_a_module_with_extra_options_in_float():
    model = torch.nn.Sequential(nn.LSTM(3, 4, peepholes=True))
    assert type(torch.ao.quantization.quantize_dynamic(model)[0]) is nn.LSTM


def test_flop_counter(device):
    *models, x = pair(device)
    counts = []
    for model in models:
        with FlopCounterMode(display=False) as counter, without_cudnn():
            model(x).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_complex_numbers():
    ours, theirs, x = pair(dtype=torch.complex128)
    assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("weight_norm", [parametrizations.weight_norm, torch.nn.utils.weight_norm], ids=["new", "old"])
@pytest.mark.parametrize("swap_first", [False, True])
def test_deepcopy_after_weight_norm(weight_norm, swap_first, device):
    module, x = torch.nn.GRU(3, 4), torch.randn(5, 2, 3, device=device, dtype=torch.float64)
    weight_norm(nn.swap_recurrent(module) if swap_first else module, "weight_hh_l0")
    want = nn.swap_recurrent(module.to(x))(x)
    twin = copy.deepcopy(module)
    for parameter in module.parameters():
        torch.nn.init.ones_(parameter)
    assert isinstance(twin, nn.GRU)
    assert_close(twin(x), want)
    assert_close(nn.swap_recurrent(twin, "torch")(x), want)


def test_exceptions_have_torchs_types(device):
    ours, theirs, x = pair(device)
    h = x.new_zeros(4, 2, 4)
    for args in [(x[..., :2],), (x[None],), (x.float(),), (x.long(),), (x.tolist(),)] + [
        (x, hx) for hx in [(h, h[:1]), (h[:, 0], h[:, 0]), (h.float(), h), (h, h, h), (h,), h[:1]]
    ]:
        with pytest.raises((RuntimeError, ValueError, AttributeError, IndexError)) as want:
            theirs.lstm(*args)
        with pytest.raises(want.type):
            ours.lstm(*args)


@pytest.mark.gpu
def test_without_cudnn_the_precision_is_that_of_matmul():
    lstm, x = nn.LSTM(256, 256, device="cuda"), torch.randn(20, 8, 256, device="cuda")
    want = copy.deepcopy(lstm).double()(x.double())[0]
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
        assert_close(lstm(x)[0].double(), want, rtol=0, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:RNN module weights are not part")
@pytest.mark.parametrize("kind", [Model, Packing])
def test_an_old_gpu_gets_cudnn_where_it_can_and_refuses_bfloat16(kind, monkeypatch):
    turing = dataclasses.replace(extension.gpu(), architecture=75, has_mma=False)
    monkeypatch.setattr(extension, "gpu", lambda *_: turing)
    ours, theirs, x = pair("cuda", torch.float32, kind)
    for module in ours.children():
        module.flatten_parameters()
    assert_close(ours(x), theirs(x), rtol=0, atol=0)
    assert "Cudnn" in ours.lstm(x)[1][0].grad_fn.name()
    for call in (lambda: ours.lstm(x, lengths=[5, 2]), lambda: ours.eval().lstm(x)):
        tree_leaves(call())[0].sum().backward()
    with pytest.raises(RuntimeError, match="bfloat16 needs an Ampere GPU"):
        ours.train().bfloat16()(x.bfloat16())


PRIVATE = sorted({*re.findall(r'"(torch[\w.]*:[\w.]+)"', Path(_torch_private.__file__).read_text())})
WITHOUT_A_NAME = """
import os, pkgutil, sys, traceback, torch, torch._dynamo.variables.builder

def use(name):
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    resolve = pkgutil.resolve_name
    owner, value = resolve(f"{module}:{owner}"), resolve(name)
    try:
        delattr(owner, attribute)
    except TypeError:  # a member of a built-in type
        pkgutil.resolve_name = lambda other: resolve(other + "_gone" * (other == name))
    import nerv_torch as nt
    if not module.startswith("torch._C"):  # Those of the patches are looked up when a module is made.
        nt.nn.GRU(1, 1)
    if not hasattr(owner, attribute):
        setattr(owner, attribute, value)  # A release without the name would not use it either.
    lstm, x = nt.nn.LSTM(3, 4).double(), torch.randn(5, 2, 3).double()
    runs = [lstm(x)[0], nt.nn.swap_recurrent(lstm, "torch")(x)[0]]
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), lstm.weight_hh_l0)) for y in runs])
    x, out = x[0].requires_grad_(), torch.zeros(2, 3).double()
    nt.ops.sequence_pad(nt.ops.softmax(x), torch.tensor([0, 2])).sum().backward()
    torch.testing.assert_close(nt.ops.softmax(x.detach(), out=out), x.softmax(1))
    assert out._version == 1 and isinstance(nt.ops.recurrent.cudnn_uses_tf32(), bool)

torch.set_num_threads(1)
for name in sys.argv[1:]:
    if os.fork() == 0:
        try:
            use(name)
            print(name, flush=True)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.wait()
"""


def test_a_private_name_that_disappears_stops_neither_the_import_nor_eager_use():
    names = [*PRIVATE, "torch._dynamo.config:allow_rnn"]
    result = subprocess.run([sys.executable, "-c", WITHOUT_A_NAME, *names], capture_output=True, text=True, check=True)
    assert result.stdout.split() == names, result.stderr


@pytest.mark.parametrize(
    ("mode", "hidden", "layers", "steps", "batch", "dtype", "training", "to_cudnn"),
    [
        ("GRU", 66, 2, 24, 4, torch.float16, False, True),
        ("GRU", 66, 1, 24, 4, torch.float16, False, False),
        ("GRU", 96, 3, 8, 4, torch.float32, False, True),
        ("GRU", 128, 1, 100, 4, torch.float32, False, False),
        ("GRU", 200, 2, 8, 4, torch.float16, False, False),
        ("GRU", 66, 2, 24, 4, torch.bfloat16, False, False),
        ("GRU", 66, 2, 24, 4, torch.float16, True, False),
        ("RNN_TANH", 146, 1, 232, 74, torch.float16, False, True),
        ("LSTM", 512, 1, 1, 64, torch.float32, False, False),
        ("LSTM", 256, 1, 2, 16, torch.float32, False, False),
        ("LSTM", 479, 2, 1, 1152, torch.float32, False, True),
        ("LSTM", 3179, 1, 3, 7, torch.float32, True, True),
        ("LSTM", 2048, 1, 100, 128, torch.float32, True, False),
        ("LSTM", 128, 1, 100, 4096, torch.float16, True, False),
    ],
)
def test_which_calls_go_to_cudnn(mode, hidden, layers, steps, batch, dtype, training, to_cudnn, monkeypatch):
    monkeypatch.setattr(extension, "gpu", lambda _: extension.Gpu(90, True, True, True, 132, 227 << 10))
    monkeypatch.setattr(recurrent_cudnn, "cudnn_uses_tf32", lambda: True)
    x = torch.empty(0, dtype=dtype)
    assert recurrent_cudnn.is_faster(mode, x, hidden, layers, steps, batch, training, False, True) == to_cudnn


@pytest.mark.gpu
def test_a_short_call_goes_to_cudnn_only_while_the_weights_lie_in_one_block():
    if not extension.gpu().has_mma:
        pytest.skip("needs a GPU since Ampere")
    module, x = nn.GRU(100, 100, 2).cuda(), torch.randn(2, 3, 100, device="cuda")
    with torch.no_grad():
        assert _handover.torch_is_better(module, x, (), None)
        assert not _handover.torch_is_better(copy.deepcopy(module), x, (), None)


@pytest.mark.parametrize("name", ["weight_ih_l0", "bias_hh_l0"])
@pytest.mark.parametrize("change", ["assign", "parametrize", "functional_call"])
def test_a_call_that_is_handed_over_sees_a_replaced_weight(change, name, device, monkeypatch):
    monkeypatch.setattr("nerv_torch.nn.recurrent.torch_is_better", lambda *_: True)
    peer, x = torch.nn.GRU(3, 4).to(device), torch.randn(5, 2, 3, device=device)
    ours, new = nn.swap_recurrent(copy.deepcopy(peer)).to(device), torch.randn_like(getattr(peer, name))

    def after_the_change(module):
        module(x)
        if change == "assign":
            setattr(module, name, torch.nn.Parameter(new.clone()))
        if change == "parametrize":
            torch.nn.utils.parametrize.register_parametrization(module, name, torch.nn.Sigmoid())
        return torch.func.functional_call(
            module, {name: new.clone()} if change == "functional_call" else {}, x
        ), module(x)

    assert_close(after_the_change(ours), after_the_change(peer))
