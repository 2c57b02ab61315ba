"""The recurrent ops against a float64 loop and Paddle's results, and the properties that chunked training relies on."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from nerv_torch import extension
from nerv_torch.ops import recurrent
from tests import paddle_results
from tests.ops import recurrent_reference as reference

# name: (op, options). True stands for a tensor that `problem` draws, and None leaves one out.
CELLS = {
    "lstm": ("lstm", {}),
    "lstm-bare": ("lstm", {"bias": None, "h0": None, "c0": None}),
    "lstm-ready-made": ("lstm", {"w_ih": None}),
    "lstm-peepholes": ("lstm", {"peepholes": True}),
    "lstm-projection": ("lstm", {"w_proj": True}),
    "lstm-clip": ("lstm", {"cell_clip": 0.4}),
    "lstm-activations": ("lstm", {"peepholes": True, "activations": ("tanh", "sigmoid", "relu")}),
    "lstm-identity": ("lstm", {"activations": ("sigmoid", "identity", "identity")}),
    "lstmp": ("lstm", {"peepholes": True, "w_proj": True, "cell_clip": 0.8}),
    "gru": ("gru", {}),
    "gru-bare": ("gru", {"b_ih": None, "b_hh": None, "h0": None}),
    "gru-origin": ("gru", {"origin_mode": True}),
    "gru-before": ("gru", {"reset_after": False}),
    "gru-before-origin": ("gru", {"reset_after": False, "origin_mode": True, "w_ih": None}),
    "gru-before-relu": ("gru", {"reset_after": False, "activations": ("sigmoid", "relu")}),
    "rnn": ("rnn", {}),
    "rnn-relu": ("rnn", {"activation": "relu"}),
    "rnn-sigmoid": ("rnn", {"activation": "sigmoid", "bias": None}),
}
MAIN = ["lstm", "lstmp", "gru", "gru-before", "rnn"]
STATES = ("h0", "c0")

every_cell = pytest.mark.parametrize("cell", CELLS)
main_cells = pytest.mark.parametrize("cell", MAIN)
both_directions = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])


def problem(cell, device, steps=6, batch=4, width=5, inputs=3, dtype=torch.float64, masks=False, **more):
    """The keyword arguments of one call. With `masks` the lengths include 0 and T, and resets fall anywhere."""
    op, options = CELLS[cell]
    gates = {"lstm": 4, "gru": 3, "rnn": 1}[op] * width
    out = max(1, width // 2) if options.get("w_proj") else width
    shapes = {"x": (steps, batch, gates if "w_ih" in options else inputs), "w_ih": (gates, inputs)}
    shapes |= {"w_hh": (gates, out), "h0": (batch, out)}
    shapes |= {"b_ih": (gates,), "b_hh": (gates,)} if op == "gru" else {"bias": (gates,)}
    if op == "lstm":
        shapes["c0"] = (batch, width)
        shapes |= {k: s for k, s in {"peepholes": (3, width), "w_proj": (out, width)}.items() if k in options}
    args = dict(options)
    for name, shape in shapes.items():
        if options.get(name, True):
            scale = 0.8 * shape[1] ** -0.5 if name.startswith("w_") else 0.5
            args[name] = (torch.randn(shape, dtype=torch.float64) * scale).to(device, dtype)
    if masks:
        lengths = torch.randint(steps + 1, (batch,))
        lengths[-1], lengths[0] = 0, steps
        args |= {"lengths": lengths.to(device), "reset": (torch.rand(steps, batch) < 0.25).to(device)}
    return args | more


def ours(cell):
    return getattr(recurrent, CELLS[cell][0])


def floats(args):
    return {k: v for k, v in args.items() if torch.is_tensor(v) and v.is_floating_point()}


def run(function, args):
    """The outputs, and every input's gradient for fixed errors that all dtypes hold exactly."""
    leaves = {k: v.detach().requires_grad_() for k, v in floats(args).items()}
    outputs = function(**args | leaves)
    errors = [(torch.arange(y.numel(), device=y.device) * 7 % 11 - 5).view(y.shape).to(y.dtype) / 4 for y in outputs]
    grads = torch.autograd.grad(outputs, list(leaves.values()), errors)
    results = dict(zip(("y", "h_n", "c_n"), (y.detach() for y in outputs), strict=False))
    return results | {f"d_{k}": grad for k, grad in zip(leaves, grads, strict=True)}


def expected(cell, args):
    exact = {k: v.cpu() if torch.is_tensor(v) else v for k, v in args.items() if k != "precision"}
    return run(getattr(reference, CELLS[cell][0]), exact | {k: v.double() for k, v in floats(exact).items()})


def skip_unless_the_loop_takes(cell, path):
    if path not in ("fastest", "stepped") and not extension.gpu().has_mma:
        pytest.skip("needs a GPU since Ampere")
    if path == "narrow" and cell in ("lstmp", "gru-before"):
        pytest.skip("the narrow loop takes cells of one stage")
    if path == "persistent32" and cell == "lstmp" and extension.gpu().shared_bytes_per_block <= 99 << 10:
        pytest.skip("two stages of 32 units need more shared memory")


def assert_near(got, want, tolerance):
    """Each tensor's error, relative to its norm. NaN fails."""
    errors = {k: float((got[k].cpu().double() - v).norm() / v.norm().clamp(min=1e-3)) for k, v in want.items()}
    assert all(error <= tolerance for error in errors.values()), errors


@every_cell
@both_directions
@pytest.mark.parametrize("masks", [False, True], ids=["dense", "masks"])
def test_outputs_and_gradients_equal_the_float64_loop(cell, reverse, masks, device):
    args = problem(cell, device, masks=masks, reverse=reverse)
    assert_close(run(ours(cell), args), expected(cell, args), check_device=False, rtol=1e-9, atol=1e-10)


@every_cell
@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [
        (torch.float32, "fp32", 1e-5),
        (torch.float32, "tf32", 3e-3),
        (torch.float16, None, 3e-3),
        (torch.bfloat16, None, 2e-2),
    ],
    ids=["fp32", "tf32", "fp16", "bf16"],
)
def test_each_precision_is_near_the_float64_loop(cell, dtype, precision, tolerance, device):
    args = problem(cell, device, 7, 9, 44, 13, dtype, masks=True, reverse=len(cell) % 2 == 1, precision=precision)
    got, want = run(ours(cell), args), expected(cell, args)
    assert got["y"].dtype == dtype
    if precision != "fp32" and ("cell_clip" in args or "relu" in str(CELLS[cell])):
        # Rounding moves a few values across the kink, and each changes its gradient by all of its size.
        assert_near(got, {k: v for k, v in want.items() if k.startswith("d_")}, tolerance**0.5)
        want = {k: v for k, v in want.items() if not k.startswith("d_")}
    assert_near(got, want, tolerance)


@given(cell=st.sampled_from(list(CELLS)), steps=st.integers(1, 9), batch=st.integers(1, 19), width=st.integers(1, 70),
       reverse=st.booleans(), masks=st.booleans())  # fmt: skip
def test_any_shape_on_the_cpu(cell, steps, batch, width, reverse, masks):
    torch.manual_seed(steps * batch + width)
    args = problem(cell, "cpu", steps, batch, width, dtype=torch.float32, masks=masks, reverse=reverse)
    assert_near(run(ours(cell), args), expected(cell, args), 1e-4)


@every_cell
@both_directions
def test_gradcheck(cell, reverse, device):
    args = problem(cell, device, 4, 3, 4, masks=True, reverse=reverse)
    leaves = {k: v.requires_grad_() for k, v in floats(args).items()}

    def call(*values):
        return ours(cell)(**args | dict(zip(leaves, values, strict=True)))

    assert torch.autograd.gradcheck(call, tuple(leaves.values()), fast_mode=True)


def _paddle_batch(case):
    lengths = case.offsets.diff()
    x = pad_sequence(list(case.inputs["Input"].split(lengths.tolist())))
    return x, lengths, lambda y: torch.cat([y[:n, b] for b, n in enumerate(lengths.tolist())])


def _reorder(x, order):
    blocks = x.chunk(len(order), -1)
    return torch.cat([blocks[i] for i in order], -1)


def test_paddles_lstm_cases(data, device):
    order = (1, 2, 0, 3)  # g i f o to i f g o
    for case in paddle_results.cases(data, "lstm", device):
        x, lengths, unpad = _paddle_batch(case)
        weight, bias, width = case.inputs["Weight"], case.inputs["Bias"][0], len(case.inputs["Weight"])
        y, _, c_n = recurrent.lstm(
            _reorder(x, order),
            None,
            _reorder(weight, order).t(),
            _reorder(bias[: 4 * width], order),
            case.inputs["H0"],
            case.inputs["C0"],
            peepholes=bias[4 * width :].view(3, width) if case.attrs["use_peepholes"] else None,
            lengths=lengths,
            reverse=case.attrs["is_reverse"],
            activations=("sigmoid", case.attrs["candidate_activation"], case.attrs["cell_activation"]),
        )
        case.check(unpad(y), "Hidden")
        assert_close(c_n, case.outputs["Cell"][case.offsets[:-1] if case.attrs["is_reverse"] else case.offsets[1:] - 1])


def test_paddles_gru_cases(data, device):
    order = (1, 0, 2)  # u r k to r u k
    for case in paddle_results.cases(data, "gru", device):
        x, lengths, unpad = _paddle_batch(case)
        width = len(case.inputs["Weight"])
        blocks = case.inputs["Weight"].flatten().split([2 * width * width, width * width])
        y, _ = recurrent.gru(
            _reorder(x, order),
            None,
            _reorder(torch.cat([block.view(width, -1) for block in blocks], 1), order).t(),
            _reorder(case.inputs["Bias"][0], order),
            h0=case.inputs["H0"],
            reset_after=False,
            origin_mode=case.attrs["origin_mode"],
            lengths=lengths,
            reverse=case.attrs["is_reverse"],
        )
        case.check(unpad(y), "Hidden")


def _in_two(function, cut, carry):
    """`function` on the steps before `cut` and from it on, in the order that the direction asks for."""

    def call(x, reverse, **args):
        first, second = (x[cut:], x[:cut]) if reverse else (x[:cut], x[cut:])
        y1, *states = function(first, reverse=reverse, **args)
        handed_on = {name: state if carry else None for name, state in zip(STATES, states, strict=False)}
        y2, *states = function(second, reverse=reverse, **args | handed_on)
        return torch.cat([y2, y1] if reverse else [y1, y2]), *states

    return call


@main_cells
@both_directions
def test_a_reset_equals_two_separate_runs(cell, reverse, device):
    args = problem(cell, device, reverse=reverse)
    reset = torch.zeros(6, 4, dtype=torch.bool, device=device)
    reset[2] = True
    assert_close(run(ours(cell), args | {"reset": reset}), run(_in_two(ours(cell), 2, carry=False), args))


@main_cells
@both_directions
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nothing_crosses_a_reset_not_even_nan(cell, reverse, dtype, device):
    args = problem(cell, device, width=16, dtype=dtype, reverse=reverse)
    args["reset"] = (torch.arange(6, device=device) == 2)[:, None].repeat(1, 4)
    earlier, later = (slice(2, 6), slice(0, 2)) if reverse else (slice(0, 2), slice(2, 6))
    x = args["x"].requires_grad_()
    y = ours(cell)(**args)[0]
    (grad,) = torch.autograd.grad(y[later].sum(), x)
    assert not grad[earlier].any()
    assert grad[later].any()
    spoiled = x.detach().clone()
    spoiled[earlier] = torch.nan
    assert_close(ours(cell)(**args | {"x": spoiled})[0][later], y[later])


@main_cells
@both_directions
def test_two_chunks_with_carried_state_equal_one_run(cell, reverse, device):
    args = problem(cell, device, reverse=reverse)
    assert_close(run(_in_two(ours(cell), 4, carry=True), args), run(ours(cell), args))


@pytest.mark.parametrize("cell", [*MAIN, "lstm-ready-made"])
@both_directions
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_nan_in_the_padding_changes_nothing(cell, reverse, dtype, device):
    args = problem(cell, device, width=16, dtype=dtype, masks=True, reverse=reverse)
    padding = torch.arange(6, device=device)[:, None] >= args["lengths"]
    spoiled = {"x": args["x"].masked_fill(padding[..., None], torch.nan), "reset": args["reset"] ^ padding}

    def with_nan_errors(**kwargs):
        y, *states = ours(cell)(**kwargs)
        y.register_hook(lambda grad: grad.masked_fill(padding[..., None], torch.nan))
        return y, *states

    clean = run(ours(cell), args)
    assert_close(run(with_nan_errors, args | spoiled), clean, rtol=0, atol=0)
    assert not clean["y"][padding].any()
    assert not clean["d_x"][padding].any()


@main_cells
@both_directions
def test_a_stream_of_length_zero_keeps_its_state(cell, reverse, device):
    args = problem(cell, device, dtype=torch.float32, masks=True, reverse=reverse)
    args["reset"][:, -1] = True
    _, *states = ours(cell)(**args)
    for name, state in zip(STATES, states, strict=False):
        assert_close(state[-1], args[name][-1], rtol=0, atol=0)


@main_cells
def test_nan_in_one_stream_stays_there(cell, device):
    args = problem(cell, device, width=16, dtype=torch.float32)
    args["x"][2, 1, 0] = torch.nan
    assert ours(cell)(**args)[0].isnan().any(2).nonzero().tolist() == [[t, 1] for t in range(2, 6)]


@pytest.mark.parametrize("cell", ["lstm", "lstm-projection", "lstmp", "gru", "gru-before", "rnn"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [5, 100, 170, 672])
@pytest.mark.parametrize("steps", [1, 5])
def test_an_infinite_input_saturates_the_gates(cell, dtype, width, steps, device):
    """Zeros that pad a width, or stand for absent peepholes, must not turn it into NaN."""
    args = problem(cell, device, steps, 3, width, dtype=dtype)
    args["x"][0, 1, 2] = -torch.inf
    if CELLS[cell][0] != "gru":
        args["h0"][0, -1] = torch.inf
    if cell == "lstm":
        args["c0"][2, 0] = torch.inf
    exact = {k: v.cpu().double() if torch.is_tensor(v) else v for k, v in args.items()}
    if cell == "lstm":  # The reference multiplies by zero peepholes too.
        exact["c0"] = exact["c0"].clamp(max=1e300)
    y, want = ours(cell)(**args)[0], getattr(reference, CELLS[cell][0])(**exact)[0]
    assert want.isfinite().all()
    assert_near({"y": y}, {"y": want}, 2e-2 if dtype == torch.bfloat16 else 3e-3)


@main_cells
@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (3, 0)])
def test_empty_inputs(cell, steps, batch, device):
    args = problem(cell, device, steps, batch, dtype=torch.float32)
    got = run(ours(cell), args)
    assert got["y"].shape == (steps, batch, args["h0"].shape[1])
    assert_close(got["h_n"], args["h0"])
    assert not got["d_w_hh"].any()


@main_cells
def test_any_strides(cell, device):
    args = problem(cell, device, width=16, dtype=torch.float32, masks=True, precision="fp32")
    tensors = {k: v for k, v in args.items() if torch.is_tensor(v)}
    transposed = {k: v.transpose(0, -1).contiguous().transpose(0, -1) for k, v in tensors.items()}
    spread = {k: torch.stack([v, v], -1)[..., 1] for k, v in tensors.items()}
    want = expected(cell, args)
    assert_near(run(ours(cell), args | transposed), want, 1e-5)
    assert_near(run(ours(cell), args | spread), want, 1e-5)


@main_cells
@pytest.mark.parametrize("used", [0, -1], ids=["y", "state"])
def test_a_gradient_from_one_output_alone_with_stride_zero(cell, used, device):
    args = problem(cell, device, masks=True)
    weight = args["w_hh"].requires_grad_()
    got, want = (f(**args)[used].sum() for f in (ours(cell), getattr(reference, CELLS[cell][0])))
    assert_close(torch.autograd.grad(got, weight, retain_graph=True), torch.autograd.grad(want, weight))
    assert_close(torch.autograd.grad(got, weight, retain_graph=True), torch.autograd.grad(got, weight), rtol=0, atol=0)


@main_cells
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_inference_equals_training_and_repeats_its_bits(cell, dtype, device):
    args = problem(cell, device, width=24, dtype=dtype, masks=True)
    trained = run(ours(cell), args)
    assert_close(run(ours(cell), args), trained, rtol=0, atol=0)
    with torch.inference_mode():
        y, h_n, *_ = ours(cell)(**args)
    assert_close((y, h_n), (trained["y"], trained["h_n"]))


@pytest.mark.parametrize("cell", ["lstmp", "gru"])
def test_opcheck(cell, device, monkeypatch):
    """Records the registered op that a compiled call makes, and checks it with those arguments."""
    calls = []

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.nerv.recurrent:
                calls.append(args)
            return op(*args, **kwargs or {})

    args = problem(cell, device, 3, 2, 4, dtype=torch.float32, masks=True)
    with Recorder(), monkeypatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        ours(cell)(**args | {k: v.requires_grad_() for k, v in floats(args).items()})
    (call,) = calls
    # The saved activations have gaps that nothing writes. Filling new memory makes them the same in every run.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        torch.library.opcheck(torch.ops.nerv.recurrent.default, call)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("w_ih", lambda w: w[:, 1:]),
        ("w_hh", lambda w: w[1:]),
        ("bias", lambda b: b[1:]),
        ("h0", lambda h: h[1:]),
        ("c0", lambda c: c[:, 1:]),
        ("peepholes", lambda p: p[1:]),
        ("w_proj", lambda w: w[:, 1:]),
        ("lengths", lambda n: n[1:]),
        ("lengths", lambda n: n.double()),
        ("reset", lambda r: r.t()),
        ("w_hh", lambda w: w.half()),
    ],
)
def test_a_wrong_shape_or_dtype_is_named(name, spoil, device):
    args = problem("lstmp", device, masks=True)
    with pytest.raises((RuntimeError, ValueError, TypeError), match=name):
        recurrent.lstm(**args | {name: spoil(args[name])})


@pytest.mark.parametrize("length", [-1, 7])
def test_a_length_outside_the_chunk_is_an_error(length, device):
    args = problem("lstm", device, lengths=torch.tensor([6, length, 1, 2], device=device))

    def call_twice():  # A GPU reports it at the next call.
        for _ in range(2):
            recurrent.lstm(**args)[0].cpu()
            args["lengths"].clamp_(0, 6)

    with pytest.raises((RuntimeError, ValueError, IndexError), match="length"):
        call_twice()


def test_an_unknown_activation_is_named():
    with pytest.raises((RuntimeError, ValueError), match="swish"):
        recurrent.rnn(**problem("rnn", "cpu", activation="swish"))
