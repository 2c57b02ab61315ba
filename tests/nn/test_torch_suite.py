"""Our classes on the samples and errors of torch's own module tests, under the checks that torch applies to them."""

import copy
import io
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from nerv_torch import nn

pytest.importorskip("expecttest")
with torch.backends.__allow_nonbracketed_mutation():  # The import would freeze torch's flags for the other tests.
    from torch.testing._internal.common_modules import ModuleErrorEnum, module_db

pytestmark = pytest.mark.usefixtures("own_kernels")


@pytest.fixture(params=["RNN", "GRU", "LSTM"])
def info(request):
    return next(info for info in module_db if info.module_cls is getattr(torch.nn, request.param))


def build(info, given, **options):
    return getattr(nn, info.module_cls.__name__)(*given.args, **given.kwargs, **options)


def samples(info, device, dtype, training, requires_grad=False):
    """Each module, its arguments, and torch's function that computes the result another way."""
    for sample in info.module_inputs_func(info, device, dtype, requires_grad, training, with_packed_sequence=True):
        module = build(info, sample.constructor_input, device=device, dtype=dtype).train(training)
        yield module, sample.forward_input.args, sample.reference_fn


def floats(tree):
    return [leaf for leaf in tree_leaves(tree) if leaf is not None and leaf.is_floating_point()]


def on_floats(function, tree):
    return tree_map_only(torch.Tensor, lambda leaf: function(leaf) if leaf.is_floating_point() else leaf, tree)


def results(module, args):
    args = on_floats(lambda leaf: leaf.detach().requires_grad_(), args)
    outputs = floats(module(*args))
    return *outputs, *torch.autograd.grad(sum(y.sin().sum() for y in outputs), [*floats(args), *module.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_values_layouts_copies_and_devices(info, dtype, training, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    for module, args, reference in samples(info, device, dtype, training):
        assert {(p.device.type, p.dtype) for p in module.parameters()} == {(device, dtype)}
        before, want = copy.deepcopy(args), results(module, args)
        assert_close(args, before)
        if torch.is_tensor(args[0]):
            assert_close(module(*args), reference(module, *args))
        assert_close(results(module, on_floats(lambda leaf: torch.stack([leaf, leaf], -1)[..., 1], args)), want)

        torch.save(module, file := io.BytesIO())
        emptied = copy.deepcopy(module).to("meta").to_empty(device=device)
        emptied.load_state_dict(module.state_dict())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for twin in (pickle.loads(pickle.dumps(module)), loaded, emptied):
            assert repr(twin) == repr(module)
            assert_close(results(twin, args), want)

        on_host, exact = on_floats(lambda leaf: leaf.cpu().double(), args), nn.swap_recurrent(module.cpu(), "torch")
        if torch.is_tensor(args[0]) or args[0].sorted_indices is None:
            assert_close(
                want, results(exact.double(), on_host), rtol=1e-4, atol=1e-4, check_device=False, check_dtype=False
            )


@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_first_and_second_derivatives(info, check, device):
    for number, (module, args, _) in enumerate(samples(info, device, torch.float64, True, requires_grad=True)):
        count, thorough = len(floats(args)), number % 7 == 0
        module.train(number % 3 > 0)

        def call(*leaves, module=module, args=args, count=count):
            inputs = iter(leaves[:count])  # The check changes the parameters in place.
            return tuple(floats(module(*on_floats(lambda _: next(inputs), args))))

        leaves = (*floats(args), *module.parameters())
        assert check(call, leaves, fast_mode=True, check_batched_grad=thorough, check_undefined_grad=thorough)


def test_construction_under_a_device_context(info):
    for sample in info.module_inputs_func(info, "meta", torch.float32, False, True):
        with torch.device("meta"):
            module = build(info, sample.constructor_input)
        assert all(tensor.is_meta for tensor in (*module.parameters(), *floats(module(*sample.forward_input.args))))


def test_errors(info, device):
    for sample in info.module_error_inputs_func(info, device, torch.float32, False, True):
        given = sample.module_error_input
        if sample.error_on == ModuleErrorEnum.CONSTRUCTION_ERROR:
            with pytest.raises(sample.error_type, match=sample.error_regex):
                build(info, given.constructor_input)
        else:
            module = build(info, given.constructor_input)
            with pytest.raises(sample.error_type, match=sample.error_regex):
                module(*given.forward_input.args)
