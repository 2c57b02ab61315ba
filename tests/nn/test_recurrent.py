"""The recurrent modules against torch's own, and inside the rest of PyTorch."""

import copy
import io
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from nerv_torch import nn
from tests.ops import recurrent_reference as reference

KINDS = {
    "lstm": ("LSTM", {}),
    "lstmp": ("LSTM", {"proj_size": 4}),
    "gru": ("GRU", {}),
    "rnn": ("RNN", {}),
    "rnn-relu": ("RNN", {"nonlinearity": "relu"}),
}
DEEP = {"num_layers": 2, "bidirectional": True}

pytestmark = [
    pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN"),
    pytest.mark.usefixtures("own_kernels"),
]
every_kind = pytest.mark.parametrize("kind", KINDS)
main_kinds = pytest.mark.parametrize("kind", ["lstmp", "gru"])


def pair(kind, device, dtype=torch.float64, sizes=(3, 6), **options):
    """Our module and torch's, with the same weights."""
    name, own = KINDS[kind]
    ours, theirs = (getattr(lib, name)(*sizes, **own | options, device=device, dtype=dtype) for lib in (nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def randn(module, *shape):
    return module.weight_ih_l0.new_empty(shape).normal_().requires_grad_()


def state(module, *batch):
    count = module.num_layers * (1 + module.bidirectional)
    h = randn(module, count, *batch, module.proj_size or module.hidden_size)
    return (h, randn(module, count, *batch, module.hidden_size)) if module.mode == "LSTM" else h


def run(module, *args, leaves=None, call=None, **kwargs):
    """The outputs, then the gradients of the inputs and the parameters."""
    results = (module if call is None else call)(*args, **kwargs)
    outputs = [y for y in tree_leaves(results) if y is not None and y.is_floating_point()]
    errors = [(torch.arange(y.numel(), device=y.device) * 7 % 11 - 5).view(y.shape).to(y.dtype) / 4 for y in outputs]
    leaves = [x for x in tree_leaves(leaves or args) if x is not None] + list(module.parameters())
    return [y.detach() for y in outputs] + list(torch.autograd.grad(outputs, leaves, errors))


def errors(got, want):
    return [float((a.double() - b).norm() / b.norm()) for a, b in zip(got, want, strict=True)]


@every_kind
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"batch_first": True}, {"num_layers": 3}, DEEP], ids=str)
@pytest.mark.parametrize("batch", [(4,), ()], ids=["batched", "unbatched"])
def test_outputs_and_gradients_equal_torchs(kind, options, batch, device):
    ours, theirs = pair(kind, device, **options)
    x = randn(ours, *((*batch, 5) if ours.batch_first else (5, *batch)), 3)
    for hx in (None, state(ours, *batch)):
        assert_close(run(ours, x, hx), run(theirs, x, hx))


@every_kind
@pytest.mark.parametrize("lengths", [(5, 3, 3, 1), (2, 5, 1, 4), (3, 3, 3, 3)], ids=str)
def test_packed_sequences_equal_torchs(kind, lengths, device):
    ours, theirs = pair(kind, device, **DEEP, batch_first=True)
    sequences, hx = [randn(ours, n, 3) for n in lengths], state(ours, 4)
    packed = [pack_sequence(sequences, enforce_sorted=lengths[0] == max(lengths)) for _ in range(2)]
    assert_close(ours(packed[0])[0][1:], theirs(packed[1])[0][1:])
    assert_close(run(ours, packed[0], hx, leaves=(sequences, hx)), run(theirs, packed[1], hx, leaves=(sequences, hx)))


@every_kind
def test_lengths_equal_packing(kind, device):
    ours, theirs = pair(kind, device, **DEEP)
    x, hx, lengths = randn(ours, 5, 3, 3), state(ours, 3), [2, 5, 4]

    def packed(x, hx):
        y, last = theirs(pack_padded_sequence(x, lengths, enforce_sorted=False), hx)
        return pad_packed_sequence(y)[0], last

    assert_close(run(ours, x, hx, lengths=lengths), run(theirs, x, hx, call=packed))


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_reset_separates_the_sequences_in_every_layer_and_direction(batch_first, device):
    ours, theirs = pair("lstmp", device, **DEEP, batch_first=batch_first)
    time = int(batch_first)
    x = randn(ours, 5, 2, 3).transpose(0, time)
    reset = (torch.arange(5, device=device) == 3)[:, None].expand(5, 2)
    want = torch.cat([theirs(part)[0] for part in x.split(3, time)], time)
    assert_close(ours(x, reset=reset)[0], want)
    assert_close(ours(x.select(1 - time, 0), reset=reset[:, 0])[0], want.select(1 - time, 0))


def test_the_options_that_torch_lacks(device):
    x = torch.randn(5, 2, 3, dtype=torch.float64, device=device)
    m = nn.LSTM(3, 6, proj_size=4, bidirectional=True, peepholes=True, cell_clip=0.3).to(x)
    w_ih, w_hh, b_ih, b_hh, w_hr = m.all_weights[1]
    options = {"peepholes": m.weight_peephole_l0_reverse, "w_proj": w_hr, "cell_clip": 0.3, "reverse": True}
    assert_close(m(x)[0][..., 4:], reference.lstm(x, w_ih, w_hh, b_ih + b_hh, **options)[0])
    assert "peepholes=True, cell_clip=0.3" in repr(m)
    m = nn.GRU(3, 6, reset_after=False).to(x)
    assert_close(m(x)[0], reference.gru(x, *m.all_weights[0], reset_after=False)[0])
    m = nn.RNN(3, 6, 1, "sigmoid", False).to(x)
    assert_close(m(x)[0], reference.rnn(x, *m.all_weights[0], activation="sigmoid")[0])


@pytest.mark.parametrize("frozen", ["l0", "l0_reverse", "l1", "weight"])
def test_frozen_parameters_leave_the_other_gradients_as_torchs(frozen, device):
    results = []
    for module in pair("lstmp", device, num_layers=3, bidirectional=True):
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(frozen not in name)
        y, (_, c) = module(torch.arange(30.0, device=device).double().view(5, 2, 3).sin())
        (y.square().sum() + c.sum()).backward()
        results.append([parameter.grad for parameter in module.parameters()])
    assert_close(*results)


def test_a_retained_graph_and_a_checkpoint_give_the_same_gradients(device):
    module, _ = pair("lstmp", device, dropout=0.5, **DEEP)
    x, gradients = randn(module, 5, 4, 3), []
    for call in (module, partial(checkpoint, module, use_reentrant=False)):
        torch.manual_seed(1)
        loss = call(x)[0].square().sum()
        gradients += [torch.autograd.grad(loss, [x, *module.parameters()], retain_graph=keep) for keep in (True, False)]
    assert_close(gradients[1:], gradients[:1] * 3)


@pytest.mark.parametrize("dropout", [0.3, 1])
def test_dropout_acts_between_layers_and_only_in_training(dropout):
    ours, theirs = pair("gru", "cpu", num_layers=3, dropout=dropout)
    x = randn(ours, 5, 4, 3)
    results = []
    for module in (ours, theirs):
        torch.manual_seed(1)
        results.append([run(module, x), run(module.eval(), x)])
    assert_close(*results)
    assert not torch.allclose(results[0][0][0], results[0][1][0])


@every_kind
def test_it_is_torchs_module_in_all_but_forward(kind):
    name, options = KINDS[kind]
    made = []
    for lib in (nn, torch.nn):
        torch.manual_seed(3)
        made.append(getattr(lib, name)(3, 6, **options, **DEEP))
    ours, theirs = made
    assert isinstance(ours, type(theirs))
    assert repr(ours) == f"nerv_torch.{theirs!r}"
    ours.flatten_parameters()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(ours.all_weights, theirs.all_weights, rtol=0, atol=0)
    theirs.load_state_dict(ours.state_dict())


def test_peepholes_leave_the_other_seeded_weights_as_torchs():
    torch.manual_seed(3)
    ours = nn.LSTM(3, 6, 2, peepholes=True)
    torch.manual_seed(3)
    assert_close(ours.all_weights, torch.nn.LSTM(3, 6, 2).all_weights, rtol=0, atol=0)
    before = copy.deepcopy(ours.state_dict())
    torch.manual_seed(3)
    ours.reset_parameters()
    assert_close(ours.state_dict(), before, rtol=0, atol=0)


def test_copies_are_equal_and_independent(device):
    module = nn.LSTM(3, 6, peepholes=True, cell_clip=0.2, device=device)
    file = io.BytesIO()
    torch.save(module, file)
    copies = [copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    x = randn(module, 5, 2, 3)
    want = module(x)
    torch.nn.init.zeros_(module.weight_hh_l0)
    assert_close([other(x) for other in copies], [want, want])


def test_functional_call_uses_the_given_weights():
    (ours, _), (_, other) = pair("lstm", "cpu"), pair("lstm", "cpu")
    x = randn(ours, 5, 2, 3)
    assert_close(torch.func.functional_call(ours, dict(other.named_parameters()), x), other(x))


def test_the_results_may_be_changed_in_place(device):
    ours, _ = pair("gru", device)
    with torch.no_grad():
        y, h = ours(randn(ours, 5, 2, 3))
        want = y[-1:].clone()
        y.zero_()
    assert_close(h, want)
    ours(randn(ours, 5, 2, 3))[1].detach().zero_()


def test_bad_arguments_are_clear_errors(device):
    m, _ = pair("lstmp", device)
    x, (h, c) = randn(m, 5, 2, 3), state(m, 2)
    for args, message in [
        ((x[..., :2],), "Expected 3, got 2"),
        ((x[None],), "2D or 3D, got 4D"),
        ((x, (c, c)), r"h_0 of size \(1, 2, 4\), got \(1, 2, 6\)"),
        ((x, (h, c[:, :1])), r"c_0 of size \(1, 2, 6\), got \(1, 1, 6\)"),
        ((x[:, 0], (h, c)), r"h_0 of size \(1, 4\)"),
        ((x, h), "the pair"),
        ((x, (h, c.to("meta"))), f"c_0 is on meta, but the input is on {device}"),
        ((x.half(),), "(?i)float16|half"),
        ((pack_sequence([x[:, 0]]), None, [5]), "neither lengths nor reset"),
    ]:
        with pytest.raises((RuntimeError, ValueError, IndexError), match=message):
            m(*args)
    with pytest.raises(ValueError, match="cell_clip"):
        nn.LSTM(3, 4, cell_clip=0)


@main_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(kind, dtype, device):
    ours, theirs = pair(kind, device, torch.float32, (16, 32), **DEEP)
    x, hx = randn(ours, 5, 4, 16), state(ours, 4)
    got = run(ours, x, hx, call=torch.autocast(device, dtype)(ours))
    assert got[0].dtype == dtype
    assert got[-1].dtype == torch.float32
    assert max(errors(got, run(theirs.double(), *tree_map(torch.Tensor.double, (x, hx))))) < 3e-2
    with torch.autocast(device, dtype):
        ours(x.to(dtype), ours(x)[1])


@pytest.mark.parametrize(("kind", "backend"), [("lstmp", "aot_eager"), ("rnn", "aot_eager"), ("gru", "inductor")])
def test_compile_with_fullgraph(kind, backend, device):
    if (backend, device) == ("inductor", "cpu"):
        backend = "aot_eager"  # Inductor's CPU build takes longer than the rest of this file.
    torch.compiler.reset()
    ours, _ = pair(kind, device, torch.float32, bidirectional=True, batch_first=True)
    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    for steps in (5, 7) if kind == "rnn" else (5,):  # The second length makes the shapes dynamic.
        x, hx = randn(ours, 2, steps, 3), state(ours, 2)
        masks = {"lengths": torch.tensor([steps, 3], device=device), "reset": torch.rand(steps, 2, device=device) < 0.3}
        assert_close(run(ours, x, hx, call=compiled, **masks), run(ours, x, hx, **masks))
    assert not torch._dynamo.config.allow_rnn


def test_export_keeps_the_steps_dynamic():
    ours, _ = pair("lstmp", "cpu", torch.float32, **DEEP)
    x, longer = torch.randn(5, 2, 3), torch.randn(9, 2, 3)
    program = torch.export.export(ours, (x,), dynamic_shapes=({0: torch.export.Dim("steps")},))
    assert_close(program.module()(longer), ours(longer))


@pytest.mark.gpu
@main_kinds
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_a_cuda_graph_replays_with_new_inputs_lengths_and_resets(kind, dtype):
    ours, _ = pair(kind, "cuda", dtype, (16, 32), **DEEP)
    x = randn(ours, 6, 4, 16)
    masks = {"lengths": torch.full((4,), 6, device="cuda"), "reset": torch.zeros(6, 4, dtype=torch.bool, device="cuda")}
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run(ours, x, **masks)
    with torch.cuda.graph(graph, stream=side):
        captured = run(ours, x, **masks)
    for _ in range(3):
        x.detach().normal_()
        masks["lengths"].random_(7)
        masks["reset"].bernoulli_(0.3)
        graph.replay()
        assert_close(captured, run(ours, x, **masks), rtol=0, atol=0)


def test_distributed_data_parallel(device, tmp_path):
    ours, theirs = pair("lstmp", device, **DEEP)
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(ours, gradient_as_bucket_view=True)
        for _ in range(3):  # It rebuilds its buckets after the first step, and fails if a gradient never came.
            x = randn(ours, 5, 2, 3)
            for module in (wrapped, theirs):
                module(x)[0].square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "options"), [("lstm", {}), ("lstmp", {"proj_size": 64}), ("gru", {})], ids=["lstm", "lstmp", "gru"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=["tf32", "fp16", "bf16"])
@pytest.mark.filterwarnings("ignore:RNN module weights are not part of single contiguous chunk")
def test_the_error_after_1000_steps_is_at_most_twice_cudnns(kind, options, dtype):
    ours, theirs = pair(kind, "cuda", dtype, (128, 128), **options)
    x = randn(ours, 1000, 8, 128)
    want = run(copy.deepcopy(theirs).double(), x.double())
    ratios = [a / b for a, b in zip(errors(run(ours, x), want), errors(run(theirs, x), want), strict=True)]
    assert all(ratio <= 2 for ratio in ratios), ratios


def test_a_cell_clip_that_comes_as_an_array_acts_as_its_number(device):
    module, x = nn.LSTM(3, 4, cell_clip=0.01, device=device), torch.randn(5, 2, 3, device=device)
    expected = module(x)
    module.cell_clip = np.array(0.01)
    assert_close(module(x), expected, rtol=0, atol=0)
