"""The loops that are one kernel against the stepped loop: over shapes, and against races between their blocks."""

import random

import pytest
import torch

from nerv_torch import extension
from nerv_torch.check.measure import relative_error
from nerv_torch.ops import recurrent_pass
from nerv_torch.ops.recurrent import lstm
from tests.ops.test_recurrent import MAIN, assert_near, floats, ours, problem, run, skip_unless_the_loop_takes

pytestmark = pytest.mark.gpu

TOLERANCES = {torch.float32: 3e-3, torch.float16: 3e-3, torch.bfloat16: 2e-2}
LOOPS = ["persistent16", "persistent32"]


@pytest.fixture(autouse=True)
def _needs_tensor_cores():
    if not extension.gpu().has_mma:
        pytest.skip("needs a GPU since Ampere")


def smooth_problem(cell, *sizes, **options):
    """Without the clip, whose kink lets one rounding change a whole gradient."""
    args = problem(cell, "cuda", *sizes, precision="tf32", **options)
    args.pop("cell_clip", None)
    return args


def stepped_in_float64(cell, args):
    exact = run(ours(cell), args | {k: v.double() for k, v in floats(args).items()})
    return {k: v.cpu() for k, v in exact.items()}


def fitting_problem(cell, path, steps, batch, width, *more, **options):
    """The sizes in this file fit Hopper. A smaller card gets the widest layer that it holds, in steps of 32 units."""
    skip_unless_the_loop_takes(cell, path)
    for narrower in range(width, 0, -32):
        args = smooth_problem(cell, steps, batch, narrower, *more, **options)
        try:
            run(ours(cell), args | {"path": path})
        except RuntimeError as error:
            if extension.gpu().has_wgmma or "cannot run" not in str(error):
                raise
        else:
            return args
    pytest.fail(f"{path} holds no layer of {batch} streams")


@pytest.mark.parametrize("cell", MAIN)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("path", LOOPS)
def test_drawn_shapes(cell, dtype, path):
    draw = random.Random(f"{cell}{dtype}{path}")
    widest = (1024 if dtype != torch.float32 else 512) * (2 if path == "persistent16" else 1)
    shapes = [(widest, 9), (draw.randint(1, 64), 700), (draw.randint(65, 300), 1)]
    shapes += [(draw.randint(300, widest), draw.randint(2, 70))]
    for width, batch in shapes:
        steps, masks, reverse = draw.randint(1, 9), draw.random() < 0.7, draw.random() < 0.5
        args = fitting_problem(cell, path, steps, batch, width, 11, dtype, masks=masks, reverse=reverse)
        assert_near(run(ours(cell), args | {"path": path}), stepped_in_float64(cell, args), TOLERANCES[dtype])


@pytest.mark.parametrize("cell", MAIN)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("path", "width"), [("persistent16", 672), ("persistent32", 160)])
def test_weights_by_columns_give_the_same_outputs_as_by_rows(cell, dtype, path, width):
    """Each pass reads either layout where it lies. These widths leave a last run that is short, and a spare block."""
    args = fitting_problem(cell, path, 4, 19, width, 16, dtype)
    turned = {k: args[k].t().contiguous().t() for k in ("w_hh", "w_proj") if k in args}
    got = run(ours(cell), args | turned | {"path": path})
    assert torch.equal(got["y"], run(ours(cell), args | {"path": path})["y"])
    assert_near(got, stepped_in_float64(cell, args), TOLERANCES[dtype])


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("by_columns", [False, True])
def test_the_narrow_loop_on_drawn_shapes(cell, dtype, by_columns):
    draw = random.Random(f"{cell}{dtype}{by_columns}")
    for width, batch in [(128, 21), (draw.randint(1, 32), 1100), (draw.randint(33, 64), 1), (draw.randint(65, 96), 8)]:
        steps, masks, reverse = draw.randint(1, 9), draw.random() < 0.7, draw.random() < 0.5
        args = fitting_problem(cell, "narrow", steps, batch, width, 11, dtype, masks=masks, reverse=reverse)
        turned = {"w_hh": args["w_hh"].t().contiguous().t()} if by_columns else {}
        got = run(ours(cell), args | turned | {"path": "narrow"})
        assert_near(got, stepped_in_float64(cell, args), TOLERANCES[dtype])


@pytest.mark.parametrize("cell", MAIN)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("by_columns", [False, True])
def test_the_streamed_loop_on_drawn_shapes(cell, dtype, by_columns):
    draw = random.Random(f"{cell}{dtype}{by_columns}")
    for width, batch in [(1536, 128), (draw.randint(1, 64), 9000), (draw.randint(65, 900), 1), (832, 333)]:
        steps, masks, reverse = draw.randint(1, 5), draw.random() < 0.7, draw.random() < 0.5
        args = smooth_problem(cell, steps, batch, width, 11, dtype, masks=masks, reverse=reverse)
        turned = {k: args[k].t().contiguous().t() for k in ("w_hh", "w_proj") if k in args and by_columns}
        got = run(ours(cell), args | turned | {"path": "streamed"})
        assert_near(got, stepped_in_float64(cell, args), TOLERANCES[dtype])


@pytest.mark.parametrize("cell", MAIN)
@pytest.mark.parametrize("by_columns", [False, True])
def test_compact_weights_on_drawn_shapes(cell, by_columns):
    draw = random.Random(f"{cell}{by_columns}")
    for width, batch in [(1800, 9), (1024, 32), (draw.randint(1, 64), 300), (draw.randint(65, 1000), 3)]:
        args = fitting_problem(cell, "compact", 4, batch, width, 11, torch.float32, masks=True, reverse=by_columns)
        turned = {k: args[k].t().contiguous().t() for k in ("w_hh", "w_proj") if k in args and by_columns}
        got = run(ours(cell), args | turned | {"path": "compact"})
        assert_near(got, stepped_in_float64(cell, args), TOLERANCES[torch.float32])


def test_compact_weights_are_exactly_tf32_whatever_the_size_of_a_row():
    """One step of a linear RNN from one-hot states gives the weights back."""
    weight = torch.randn(256, 256, device="cuda").sign() * torch.rand(256, 256, device="cuda").mul(-24).exp2()
    weight *= torch.linspace(-30, 100, 256, device="cuda").exp2()[:, None]
    args = {"x": torch.zeros(1, 256, 256, device="cuda"), "w_ih": None, "w_hh": weight, "activation": "identity"}
    args |= {"h0": torch.eye(256, device="cuda"), "precision": "tf32"}
    assert torch.equal(ours("rnn")(**args, path="compact")[0], ours("rnn")(**args, path="persistent16")[0])


@pytest.mark.parametrize("reverse", [False, True])
def test_the_narrow_loop_past_its_table_of_steps(reverse):
    args = smooth_problem("lstm", 257, 11, 40, 8, torch.float32, masks=True, reverse=reverse)
    got = run(ours("lstm"), args | {"path": "narrow"})
    assert_near(got, stepped_in_float64("lstm", args), TOLERANCES[torch.float32])


@pytest.mark.parametrize(("cell", "width"), [("lstm", 1150), ("gru", 1280), ("rnn", 1376), ("rnn", 2100)])
def test_a_run_of_several_rounds(cell, width):
    args = fitting_problem(cell, "persistent16", 3, 20, width, 8, torch.float32, masks=True)
    got = run(ours(cell), args | {"path": "persistent16"})
    assert_near(got, stepped_in_float64(cell, args), TOLERANCES[torch.float32])


@pytest.mark.parametrize("reverse", [False, True])
def test_masks_past_the_window_of_flags(reverse):
    args = fitting_problem("lstmp", "persistent16", 150, 70, 512, 8, torch.float32, masks=True, reverse=reverse)
    got = run(ours("lstmp"), args | {"path": "persistent16"})
    assert_near(got, stepped_in_float64("lstmp", args), TOLERANCES[torch.float32])


@pytest.mark.parametrize("kind", recurrent_pass.CELLS)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("path", [*LOOPS, "narrow", "streamed"])
def test_the_loops_alone_against_the_cpu(kind, dtype, path):
    """No library GEMM runs on the GPU, so racecheck can follow all of this. A block has several tiles."""
    skip_unless_the_loop_takes(kind.replace("_", "-"), path)
    steps, batch, hidden, gates = 2, 400, 50 if path == "narrow" else 70, recurrent_pass.CELLS[kind][0]
    outputs = 40 if kind == "lstmp" else hidden
    x, dy = torch.randn(steps, batch, gates * hidden), torch.randn(steps, batch, outputs)
    weights = [torch.randn(gates * hidden, outputs) / 9, *[torch.randn(outputs, hidden) / 9] * (kind == "lstmp")]
    masks = torch.randint(steps + 1, (batch,)), torch.rand(steps, batch) < 0.2

    def both_passes(device, compute, path):
        xs, dys, *matrices = (t.to(dtype).to(device, compute) for t in (x, dy, *weights))
        out = torch.empty_like(dys), torch.empty_like(dys[0]), xs.new_empty(batch, hidden) if gates == 4 else None
        cell, options = recurrent_pass.Cell(kind, path=path), (*(mask.to(device) for mask in masks), False, True, True)
        saved = recurrent_pass.forward(cell, xs, recurrent_pass.Weights(None, *matrices), None, None, *options, out)
        return {"y": out[0], "dx": recurrent_pass.backward(saved, dys, None, None, [True, *[False] * 8]).x}

    assert_near(both_passes("cuda", dtype, path), both_passes("cpu", torch.float64, "fastest"), TOLERANCES[dtype])


def test_offsets_past_32_bits_are_stepped():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB")
    args = smooth_problem("rnn", 3, 2, 64, 8, torch.bfloat16)
    y = ours("rnn")(**args | {"x": args["x"].requires_grad_()})[0]
    far = y.new_empty(5 * 2**30 + 64).as_strided(y.shape, (2**31, 2**30, 1)).normal_()
    got, want = (torch.autograd.grad(y, args["x"], dy, retain_graph=True)[0] for dy in (far, far.contiguous()))
    assert_near({"dx": got}, {"dx": want.cpu().double()}, TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_an_input_with_the_bits_of_an_unwritten_word_gives_nan_and_no_hang(dtype):
    args = smooth_problem("gru", 3, 4, 64, 8, dtype, path="persistent16")
    args["h0"][1].view(torch.uint8).fill_(255)
    y = run(ours("gru"), args)["y"]
    assert y[:, 1].isnan().all()
    assert y[:, [0, 2, 3]].isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "hidden", "projection", "path"),
    [
        (torch.float16, 1024, 512, "persistent16"),
        (torch.float32, 1024, 512, "compact"),
        (torch.float16, 1024, 0, "persistent16"),
        (torch.float32, 512, 0, "persistent16"),
    ],
)
def test_the_usual_sizes_fit_every_card(dtype, hidden, projection, path):
    """Asking for a loop that does not fit is an error."""
    if not extension.gpu().has_mma:
        pytest.skip("this GPU has no persistent kernel")
    like, width = {"device": "cuda", "dtype": dtype}, projection or hidden
    x, w_hh = torch.randn(3, 32, 4 * hidden, **like).requires_grad_(), torch.randn(4 * hidden, width, **like) / 64
    options = {"w_proj": torch.randn(width, hidden, **like) / 64 if projection else None, "precision": "tf32"}
    found, wanted = (
        torch.autograd.grad(lstm(x, None, w_hh, path=each, **options)[0].sum(), x)[0] for each in (path, "stepped")
    )
    assert relative_error(found, wanted.double()) < 3e-3


def test_a_layer_too_wide_for_the_chip_takes_another_loop():
    args = smooth_problem("lstm", 2, 3, 2600, 8, torch.bfloat16)
    assert_near(run(ours("lstm"), args), stepped_in_float64("lstm", args), TOLERANCES[torch.bfloat16])
    with pytest.raises(RuntimeError, match="cannot run"):
        ours("lstm")(**args, path="persistent16")


@pytest.mark.parametrize("steps", [1, 2, 200])
@pytest.mark.parametrize(
    ("cell", "dtype", "path"),
    [
        ("lstm", torch.bfloat16, "persistent32"),
        ("lstmp", torch.float32, "persistent16"),
        ("lstmp", torch.float32, "streamed"),
        ("lstm", torch.float32, "compact"),
        ("gru", torch.float16, "narrow"),
    ],
    ids=["lstm", "lstmp", "streamed", "compact", "narrow"],
)
def test_a_thousand_replays_on_changing_inputs_beside_a_busy_stream(cell, dtype, path, steps):
    """A word left by the last launch would be right if the input repeated, so the inputs take turns."""
    problems = [
        fitting_problem(cell, path, steps, 32, 128 if path == "narrow" else 512, 64, dtype, masks=True)
        for _ in range(3)
    ]
    static = {k: v.clone() if torch.is_tensor(v) else v for k, v in problems[0].items()} | {"path": path}
    expected = [run(ours(cell), args | {"path": path}) for args in problems]
    for got, args in zip(expected, problems, strict=True):
        assert_near(got, stepped_in_float64(cell, args), TOLERANCES[dtype])

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(ours(cell), static)
    busy, load = torch.cuda.Stream(), torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    busy.wait_stream(torch.cuda.current_stream())
    names, wrong = [k for k, v in static.items() if torch.is_tensor(v)], torch.zeros((), device="cuda")
    flat = [torch.cat([v.flatten() for v in want.values()]) for want in expected]
    for launch in range(1000):
        with torch.cuda.stream(busy):
            for _ in range(1 + launch % 4):
                load @ load
        for name in names:
            static[name].copy_(problems[launch % 3][name])
        graph.replay()
        wrong += (torch.cat([v.flatten() for v in results.values()]) != flat[launch % 3]).sum()
    torch.cuda.synchronize()
    assert wrong == 0
