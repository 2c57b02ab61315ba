import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from nerv_torch.network import NetworkModule
from tests.network.reference import stack


def wrapped(*layers, device, chunk_size=1):
    return NetworkModule(nt.Network(stack(*layers, extra_inputs=0), None, 3, chunk_size, device, "fp64"))


def test_two_forward_calls_and_one_backward_equal_torchs_lstm(device):
    module = wrapped(L.LSTMLayer("lstm", 4, 5, peepholes=False), device=device, chunk_size=6)
    before = nn.Linear(4, 4).to(device).double()
    chunks = [torch.randn(6, 3, 4, device=device).double() for _ in range(2)]
    parameters = [module.lstm_ltp, module.lstm_ltp_rec, module.lstm_bp, *before.parameters()]
    grads = torch.autograd.grad((module(before(chunks[0])) * module(before(chunks[1]))).sum(), parameters)

    lstm = nn.LSTM(4, 5).to(device).double()
    values = module.lstm_ltp.T, module.lstm_ltp_rec.T, module.lstm_bp[0], torch.zeros(20)
    lstm.load_state_dict(dict(zip(lstm.state_dict(), values, strict=True)))
    first, state = lstm(before(chunks[0]))
    second, state = lstm(before(chunks[1]), [part.detach() for part in state])
    (first * second).sum().backward()
    expected = (
        lstm.weight_ih_l0.grad.T,
        lstm.weight_hh_l0.grad.T,
        lstm.bias_ih_l0.grad[None],
        before.weight.grad,
        before.bias.grad,
    )
    assert_close(grads, expected)
    assert_close(module(chunks[0]), lstm(chunks[0], state)[0])


def test_a_recomputed_pass_draws_the_same_dropout_mask(device):
    module = wrapped(L.DropoutLayer("drop", 50), device=device)
    x = torch.ones(3, 50, device=device, dtype=torch.float64, requires_grad=True)
    first, second = module(x), module(x)
    module.eval()
    (first + 10 * second).sum().backward()
    assert not first.equal(second)
    assert_close(x.grad, first + 10 * second)
    assert_close(module(x), x)


@pytest.mark.parametrize(("shape", "chunk_size"), [((3,), 1), ((2,), 1), ((3, 2), 4)])
def test_gradcheck_on_full_and_smaller_batches(device, shape, chunk_size):
    module = wrapped(L.AffineLayer("a", 2, 3), L.TanhLayer("t", 3), device=device, chunk_size=chunk_size)
    x = torch.randn(*shape, 2, device=device, dtype=torch.float64, requires_grad=True)
    assert_close(module(x), (x @ module.a_ltp + module.a_bp).tanh())
    assert torch.autograd.gradcheck(lambda x, *_: module(x).mul_(2), (x, *module.parameters()), fast_mode=True)


def test_a_torch_optimiser_trains_it_and_frozen_parameters_are_buffers(device):
    module = wrapped(L.BiasLayer("shift", 2), L.AffineLayer("a", 2, 1), device=device)
    assert [name for name, _ in module.named_buffers()] == ["shift_bias"]
    optimiser, x = torch.optim.SGD(module.parameters(), 0.5, 0.7), torch.eye(3, 2, device=device).double()
    for _ in range(60):
        optimiser.zero_grad()
        loss = (module(x) - x[:, :1] - 2).square().mean()
        loss.backward()
        optimiser.step()
    assert loss < 1e-4


def test_a_compiled_model_runs_it_as_it_is():
    model = nn.Sequential(nn.Tanh(), wrapped(L.AffineLayer("a", 2, 3), device="cpu"))
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    grads = [
        torch.autograd.grad(f(x).square().sum(), [x, *model.parameters()])
        for f in (model, torch.compile(model, backend="eager"))
    ]
    assert_close(*grads)


@pytest.mark.parametrize("ids", [("a.b", "a_b"), ("a_b", "a.b"), ("a.b_c", "a_b.c")])
def test_ids_that_differ_only_in_dots_stay_apart(ids):
    layers = [*(L.ProjectionLayer(id, 2, 2) for id in ids), L.ProjectionLayer("c", 2, 2, params={"ltp": "training"})]
    module, x = wrapped(*layers, device="cpu"), torch.randn(3, 2).double()
    weights = [param.trans for param in module.network.get_params().values()]
    assert_close(list(module.parameters()), weights)
    assert_close(module(x), torch.linalg.multi_dot([x, *weights]))


@pytest.mark.parametrize("trace", [torch.export.export, torch.jit.trace])
def test_exporting_is_refused_and_leaves_the_module_as_it_was(trace):
    module, fresh = (wrapped(L.LSTMLayer("lstm", 4, 5), device="cpu", chunk_size=6) for _ in range(2))
    x = torch.randn(6, 3, 4).double()
    with pytest.raises(RuntimeError, match="cannot be exported or traced"):
        trace(module, (x,))
    assert_close(module(x), fresh(x))


def test_a_length_beyond_a_short_batch_is_reported(device):
    module = wrapped(L.TanhLayer("t", 2), device=device, chunk_size=6)
    with pytest.raises(RuntimeError, match=r"5 is outside \[0, 5\)"):  # noqa: PT012
        module(torch.ones(4, 2, 2, device=device), lengths=torch.tensor([4, 5], device=device)).cpu()
        nt.ops.raise_faults()


def test_a_batch_that_is_too_large_is_refused():
    with pytest.raises(ValueError, match=r"within \[3\], not \[\[4, 2\]\]"):
        wrapped(L.TanhLayer("t", 2), device="cpu")(torch.ones(4, 2))
