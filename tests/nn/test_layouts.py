"""The modules against torch's in float64, for each time loop: packed input, both directions, one step, folding."""

import copy
import functools
import random

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import nerv_torch as nt
from nerv_torch import extension
from nerv_torch.ops import recurrent_folded
from nerv_torch.ops.recurrent_pass import PATHS
from tests.ops.test_recurrent import MAIN, assert_near, expected, ours, problem, run, skip_unless_the_loop_takes

pytestmark = pytest.mark.usefixtures("own_kernels")

TOLERANCES = {torch.float32: 3e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}
KINDS = ["LSTM", "LSTMP", "GRU", "RNN"]
LOOPS = [pytest.param("cpu", "fastest"), *(pytest.param("cuda", path, marks=pytest.mark.gpu) for path in PATHS)]


def pair(kind, inputs, hidden, device, dtype, path="fastest", **options):
    """Our module, and torch's in float64 on the CPU with the same weights."""
    skip_unless_the_loop_takes(kind.lower(), path)
    if path == "compact" and dtype != torch.float32:
        pytest.skip("only tf32 weights are made compact")
    options |= {"proj_size": hidden // 2} if kind == "LSTMP" else {}
    exact = getattr(torch.nn, kind.removesuffix("P"))(inputs, hidden, **options).to(dtype).double()
    module = nt.nn.swap_recurrent(copy.deepcopy(exact)).to(device, dtype)
    cell = module._cell()._replace(path=path)
    module._cell = lambda: cell
    return module, exact


def states_for(module, batch):
    runs = module.num_layers * (1 + module.bidirectional)
    widths = [module.proj_size or module.hidden_size, *[module.hidden_size] * (module.mode == "LSTM")]
    return [torch.randn(runs, batch, width).bfloat16() / 2 for width in widths]


def results(module, x, states, train=True):
    """The outputs and, with `train`, every gradient. `x` and `states` hold values that every dtype has."""
    weight, packed = next(module.parameters()), isinstance(x, PackedSequence)
    data, *states = [t.to(weight).requires_grad_(train) for t in (x.data, *states)]
    given = x.to(weight.device)._replace(data=data) if packed else data
    with torch.set_grad_enabled(train):
        y, final = module(given, (states if module.mode == "LSTM" else states[0]) if states else None)
    outputs = [y.data if packed else y, *(final if module.mode == "LSTM" else [final])]
    if train:
        seeds = [(torch.arange(t.numel()) * 7 % 11 - 5).view(t.shape).to(t) / 4 for t in outputs]
        outputs += torch.autograd.grad(outputs, [data, *states, *module.parameters()], seeds)
    return {str(at): value.detach() for at, value in enumerate(outputs)}


def packed_batch(lengths, width):
    return pack_sequence([torch.randn(n, width).bfloat16() for n in lengths], enforce_sorted=False)


@functools.lru_cache(2)
def drawn_calls(kind, dtype, small):
    """Layers that every card's loops hold, each with calls and their exact results, which all loops share."""
    draw, cases = random.Random(f"{kind}{dtype}"), []
    for lengths in ([70, *draw.choices(range(1, 4), k=90)], draw.choices(range(1, 10), k=37), [5]):
        hidden = draw.randint(2, 64 if small else 128)
        _, exact = pair(kind, 13, hidden, "cpu", dtype, num_layers=2, bidirectional=True)
        inputs = packed_batch(lengths, 13), torch.randn(4, len(lengths), 13).bfloat16()
        calls = [
            (x, states_for(exact, len(lengths)) if train else [], train) for x in inputs for train in (True, False)
        ]
        cases.append((hidden, exact, [(arguments, results(exact, *arguments)) for arguments in calls]))
    return cases


@pytest.mark.parametrize(("device", "path"), LOOPS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_packed_and_padded_input_in_both_directions(device, path, kind, dtype):
    for hidden, exact, calls in drawn_calls(kind, dtype, small=path == "narrow" or device == "cpu"):
        module, _ = pair(kind, 13, hidden, device, dtype, path, num_layers=2, bidirectional=True)
        module.load_state_dict(exact.state_dict())
        for arguments, want in calls:
            assert_near(results(module, *arguments), want, TOLERANCES[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hidden", [256, 500])
def test_a_packed_batch_over_many_blocks(kind, hidden):
    module, exact = pair(kind, 13, hidden, "cuda", torch.float16, bidirectional=True)
    x, states = packed_batch([20, *random.Random(hidden).choices(range(1, 9), k=60)], 13), states_for(module, 61)
    assert_near(results(module, x, states), results(exact, x, states), TOLERANCES[torch.float16])


@pytest.mark.parametrize("kind", KINDS)
def test_large_directions_run_one_after_the_other(kind, device):
    module, exact = pair(kind, 13, 130, device, torch.float64, bidirectional=True)
    x, states = torch.randn(12, 90, 13), states_for(module, 90)
    assert_near(results(module, x, states), results(exact, x, states), 1e-12)


@pytest.mark.parametrize(("device", "path"), LOOPS)
@pytest.mark.parametrize("kind", [*KINDS, "GRU_before"])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_only_the_last_backward_pass_overwrites_the_activations(device, path, kind, bidirectional):
    skip_unless_the_loop_takes(kind.lower().replace("_", "-"), path)
    options = {"num_layers": 2, "bidirectional": bidirectional}
    module, _ = pair(kind.removesuffix("_before"), 13, 45, device, torch.float32, path, **options)
    if kind == "GRU_before":
        cell = module._cell()._replace(kind="gru_before")
        module._cell = lambda: cell
    # The larger batch is past the size at which a pass recycles its gates for the input's GEMMs.
    for batch in 5, 450 if device == "cpu" else 1100:
        for x in torch.randn(30, batch, 13), packed_batch(random.Random(batch).choices(range(4, 60), k=batch), 13):
            x = x.to(device, torch.float32)
            data = x.data.requires_grad_()
            states = [state.to(data).requires_grad_() for state in states_for(module, batch)]
            given = x._replace(data=data) if isinstance(x, PackedSequence) else data
            y, _ = module(given, states if module.mode == "LSTM" else states[0])
            y = y.data if isinstance(y, PackedSequence) else y
            leaves, dy = [data, *states, *module.parameters()], torch.randn_like(y)
            first, second, last = (
                torch.autograd.grad(y, leaves, dy, retain_graph=keep) for keep in (True, True, False)
            )
            assert all(map(torch.equal, first, second))
            torch.testing.assert_close(last, first)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["LSTM", "LSTMP"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("layout", ["masks", "packed", "one long"])
def test_a_backward_pass_in_segments_gives_the_same_bits_in_less_memory(kind, dtype, bidirectional, layout):
    """33 units are padded to 64. A pass that retains its graph runs in one segment."""
    module, _ = pair(kind, 16, 33, "cuda", dtype, "persistent16", bidirectional=bidirectional)
    longest, batch = (30, 1500) if layout == "one long" else (600, 90)
    lengths = [600, *random.Random(layout).choices(range(1, longest), k=batch - 1)]
    if layout == "masks":
        x = given = torch.randn(600, batch, 16, device="cuda", dtype=dtype, requires_grad=True)
        options = {"lengths": lengths, "reset": torch.rand(600, batch, device="cuda") < 0.05}
    else:
        given, options = packed_batch(lengths, 16).to("cuda", dtype), {}
        x = given.data.requires_grad_()
    states = [state.to(x).requires_grad_() for state in states_for(module, batch)]
    y, final = module(given, states, **options)
    outputs, leaves = [y if layout == "masks" else y.data, *final], [x, *states, *module.parameters()]
    errors = [torch.randn_like(output) for output in outputs]

    def backward(retain_graph):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients = torch.autograd.grad(outputs, leaves, errors, retain_graph=retain_graph)
        return gradients, torch.cuda.max_memory_allocated() - before

    _, (whole, more), (in_segments, less) = backward(True), backward(True), backward(False)
    assert all(map(torch.equal, in_segments, whole))
    assert less < 0.6 * more


@pytest.mark.parametrize(("device", "path"), LOOPS)
@pytest.mark.parametrize("cell", MAIN)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("max_length", [None, 11])
def test_a_ragged_batch_equals_the_padded_one(device, path, cell, reverse, max_length):
    skip_unless_the_loop_takes(cell, path)
    args = problem(cell, device, 7, 45, 40, dtype=torch.float32, masks=True, reverse=reverse, precision="tf32")
    args.pop("cell_clip", None)
    del args["reset"]

    def ragged(x, lengths, **rest):
        offsets = nt.ops.offsets_of(lengths)
        rows = nt.ops.sequence_unpad(x, offsets)
        y, *states = ours(cell)(rows, offsets=offsets, max_length=max_length, path=path, **rest)
        return nt.ops.sequence_pad(y, offsets, 7), *states

    assert_near(run(ragged, args), expected(cell, args), 3e-3)


def test_a_packed_batch_saves_only_its_own_rows(device):
    module, _ = pair("LSTM", 32, 32, device, torch.float32)
    x, saved = packed_batch([500] + [1] * 199, 32).to(device, torch.float32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        module(x)
    assert max(saved) < 8 * x.data.numel()


@pytest.mark.parametrize("sizes", [[2, 3], [3, 1], [5, 0], [7, -2]], ids=str)
def test_bad_batch_sizes_are_refused(sizes, device):
    with pytest.raises(RuntimeError, match="batch_sizes"):
        nt.nn.GRU(3, 4, device=device)(PackedSequence(torch.zeros(5, 3, device=device), torch.tensor(sizes)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("inputs", "hidden", "batch"), [(1, 2, 1), (39, 101, 17), (512, 256, 64), (80, 650, 3)])
def test_one_step_of_inference(kind, dtype, inputs, hidden, batch, device):
    module, exact = pair(kind, inputs, hidden, device, dtype, num_layers=2, bidirectional=batch > 3, bias=batch > 1)
    x = torch.randn(1, batch, inputs).bfloat16()
    for states in (states_for(module, batch), []):
        want = results(exact, x, states, False)
        assert_near(results(module, x, states, False), want, TOLERANCES[dtype])
        if dtype != torch.float32:
            with torch.autocast(device, dtype):
                assert_near(results(copy.deepcopy(module).float(), x, states, False), want, TOLERANCES[dtype])


@pytest.mark.parametrize("cell", ["lstmp", "lstm-activations", "gru-origin", "rnn-relu"])
def test_one_step_with_our_extra_options(cell, device):
    args = problem(cell, device, 1, 5, 48, 24, torch.float32, precision="tf32")
    got = dict(zip(("y", "h_n", "c_n"), ours(cell)(**args), strict=False))
    assert_near(got, {k: v for k, v in expected(cell, args).items() if k in got}, 3e-3)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("layers", [1, 2])
def test_a_folded_projection_gives_the_same_results(bidirectional, layers, device, monkeypatch):
    monkeypatch.setattr(recurrent_folded, "pays", lambda *_: True)
    module, exact = pair("LSTMP", 5, 12, device, torch.float64, num_layers=layers, bidirectional=bidirectional)
    for x in (torch.randn(6, 3, 5), packed_batch([4, 6, 1], 5)):
        assert_near(results(module, x, []), results(exact, x, []), 1e-12)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_long_projected_lstm_in_16_bits(dtype):
    module, exact = pair("LSTMP", 24, 160, "cuda", dtype)
    x = torch.randn(100, 16, 24).bfloat16()
    assert recurrent_folded.pays(x.cuda(), module._weights(), (None, None, None), dtype) == extension.gpu().has_mma
    for train in (True, False):
        assert_near(results(module, x, [], train), results(exact, x, [], train), TOLERANCES[dtype])
