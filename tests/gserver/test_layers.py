"""The layers that are a few lines of torch, against Paddle's results and against loops."""

import itertools
import math
import pickle
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from tests.network.reference import stack, weights_of
from tests.paddle_results import cases


def make(kind, *arguments, **options):
    return L.LAYER_TYPES[kind]("x", *arguments, **options)


def run(layer, inputs, device="cpu", **params):
    """The layer's output for one batch of rows, as a module would give it, and its parameters."""
    repo = nt.ParamRepo(L.MatrixParam(f"x_{name}", value) for name, value in params.items())
    net = nt.Network(layer, repo, len(inputs[0]), 1, device, "fp64")
    return net.propagate(inputs)[0].cpu(), net


def check_gradients(case, net, names, **weights):
    found = dict(zip(names, net.back_propagate([case.output_grad.flatten(1)]), strict=False))
    found |= {name: net.weights[f"x_{slot}"].grad for name, slot in weights.items()}
    for name, wanted in case.input_grads.items():
        assert_close(found[name].reshape(wanted.shape).to(wanted), wanted)


@pytest.mark.parametrize(
    ("op", "kind", "names"),
    [
        ("rank_loss", "rank", ["Left", "Right", "Label"]),
        ("modified_huber_loss", "huber_classification", ["X", "Y"]),
        ("huber_loss", "huber_regression", ["X", "Y"]),
        ("spp", "spp", ["X"]),
        ("bilinear_tensor_product", "tensor", ["X", "Y"]),
    ],
)
def test_row_layers_match_paddle(op, kind, names, data, device):
    for case in cases(data, op, device, "gserver"):
        inputs, options, params = [case.inputs[name].detach().flatten(1) for name in names], dict(case.attrs), {}
        if kind == "spp":
            options |= {"mode": options.pop("pooling_type"), "shape": list(case.inputs["X"].shape[1:])}
        if kind == "tensor":
            params = {"weight": case.inputs["Weight"].flatten(1), "bias": case.inputs["Bias"]}
            options = {"dim_out": len(params["weight"])}
        y, net = run(make(kind, [x.shape[1] for x in inputs], **options), inputs, device, **params)
        assert_close(y.to(case.outputs["Out"]), case.outputs["Out"])
        check_gradients(case, net, names, **{name.title(): name for name in params})


def one_stream(graph, case, device, params=None):
    """A network that holds the case's sequences one after another, and their resets."""
    steps = int(case.offsets[-1])
    reset = torch.zeros(steps, 1, dtype=torch.bool).index_fill_(0, case.offsets[:-1].cpu(), True)
    return nt.Network(graph, params, 1, steps, device, "fp64", max_sequences=len(case.offsets) - 1), reset


@pytest.mark.parametrize("op", ["sequence_expand_as", "sequence_slice", "row_conv"])
def test_sequence_layers_match_paddle(op, data, device):
    for case in cases(data, op, device, "gserver"):
        x, wanted, params = case.inputs["X"].detach(), case.outputs["Out"], None
        layer, inputs, axes = make("repeat", x.shape[1]), [x], ["sequence"]
        if op == "sequence_slice":
            layer, axes = make("subseq", x.shape[1]), ["time", "sequence", "sequence"]
            inputs += [case.inputs["Offset"].detach(), case.inputs["Length"].detach()]
        if op == "row_conv":
            layer, axes = make(op, x.shape[1], len(case.inputs["Filter"])), ["time"]
            params = nt.ParamRepo([L.MatrixParam("x_filter", case.inputs["Filter"])])
        wires = [*L.chain([layer]), *((f"<input>[{port}]", f"x[{port}]") for port in range(2, len(inputs) + 1))]
        net, reset = one_stream(L.GraphLayer("net", [layer], wires, axes=axes), case, device, params)
        (y,) = net.propagate(inputs, reset=reset)
        assert_close(y[: len(wanted), 0].to(wanted), wanted)
        case.output_grad = F.pad(case.output_grad, (0, 0, 0, len(y) - len(wanted)))
        check_gradients(case, net, ["X"], **({"Filter": "filter"} if params else {}))


IMAGE = {"shape": [2, 3, 4]}
STATISTICS = torch.arange(1.0, 16).view(5, 3).double()
# The widths, the options and parameters, and what one row should give.
ROWS = {
    "scaling": ([3, 1], {}, lambda x, w: w * x),
    "power": ([3, 1], {}, lambda x, w: x**w),
    "interpolation": ([3, 3, 1], {}, lambda a, b, w: w * a + (1 - w) * b),
    "slope_intercept": ([3], {"slope": 2, "intercept": 3}, lambda x: 2 * x + 3),
    "sum_to_one_norm": ([3], {}, lambda x: x / x.sum()),
    "out_prod": ([2, 3], {}, torch.outer),
    "convex_comb": ([6, 2], {}, lambda v, w: w[0] * v[:3] + w[1] * v[3:]),
    "cos_vm": ([2, 6], {"scale": 5}, lambda a, m: [5 * a @ v / a.norm() / v.norm() for v in m.split(2)]),
    "conv_shift": ([2, 7], {}, lambda a, b: [sum(a[(i + j - 3) % 2] * b[j] for j in range(7)) for i in range(2)]),
    "conv_shift short": ([5, 3], {}, lambda a, b: [sum(a[(i + j - 1) % 5] * b[j] for j in range(3)) for i in range(5)]),
    "featmap_expand": ([2], {"num_filters": 2}, lambda x: x[[0, 1, 0, 1]]),
    "slice": ([5], {"slices": [[3, 5], [0, 1]]}, lambda x: x[[3, 4, 0]]),
    "trans": ([6], {"height": 2}, lambda x: x[[0, 3, 1, 4, 2, 5]]),
    "maxid": ([6], {"beam_size": 2}, lambda x: x.argsort(descending=True)[:2]),
    "prelu": ([4], {"partial_sum": 2}, lambda x: x),
    "data_norm": ([3], {}, lambda x: (x - STATISTICS[2]) * STATISTICS[3]),
    "data_norm range": ([3], {"strategy": "min-max"}, lambda x: (x - STATISTICS[0]) * STATISTICS[1]),
    "data_norm decimal": ([3], {"strategy": "decimal-scaling"}, lambda x: x * STATISTICS[4]),
    "bilinear_interp": (
        [24],
        {**IMAGE, "size": [5, 3]},
        lambda x: F.interpolate(x.view(1, 2, 3, 4), (5, 3), mode="bilinear", align_corners=True),
    ),
    "conv_operator": (
        [24, 24],
        {**IMAGE, "kernel": 2, "padding": 1},
        lambda x, w: F.conv2d(x.view(2, 3, 4), w.view(3, 2, 2, 2), padding=1),
    ),
    "square_error": ([3, 3, 1], {}, lambda x, y, w: w * (x - y).square().sum()),
    "sum_cost": ([3], {}, torch.sum),
    "smooth_l1": ([3, 3], {}, lambda x, y: F.smooth_l1_loss(x, y, reduction="sum")),
    "soft_binary": ([3, 3], {}, lambda x, y: F.binary_cross_entropy(x, y, reduction="sum")),
    "soft_binary logits": (
        [3, 3],
        {"logits": True},
        lambda x, y: F.binary_cross_entropy(x.sigmoid(), y, reduction="sum"),
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_each_row_gives_its_formula(name, device):
    widths, options, formula = ROWS[name]
    inputs = [torch.rand(4, width).double() for width in widths]
    params = {"statistics": STATISTICS} if "data_norm" in name else {}
    y, _ = run(pickle.loads(pickle.dumps(make(name.split()[0], widths, **options))), inputs, device, **params)
    assert_close(y, torch.stack([torch.as_tensor(formula(*row)).flatten() for row in zip(*inputs, strict=True)]))


def test_prelu_shares_a_slope_among_neighbours():
    y, _ = run(make("prelu", 4, partial_sum=2), [torch.tensor([[-1.0, -2, -3, 4]])], weight=torch.tensor([0.5, 2]))
    assert y.tolist() == [[-0.5, -1, -6, 4]]


def test_layers_of_ids(device):
    x, other, ids = torch.rand(3, 4).double(), torch.rand(3, 4).double(), torch.tensor([1, 0, 1])
    assert_close(run(make("multiplex", [1, 4, 4]), [ids, x, other], device)[0], torch.stack([other[0], x[1], other[2]]))
    assert run(make("eos_id", 1, eos_id=1), [ids], device)[0].tolist() == [[1], [0], [1]]
    assert_close(
        run(make("cross_entropy", [4, 1]), [x, ids], device)[0][:, 0], F.nll_loss(x.log(), ids, reduction="none")
    )
    y, net = run(make("selfnorm", [4, 1], alpha=0.3), [x, ids], device)
    assert_close(y[:, 0], F.cross_entropy(x, ids, reduction="none") + 0.3 * x.exp().sum(1).log() ** 2)
    assert net.totals()["x"] == pytest.approx((y.sum().item(), (x.argmax(1) == ids).sum().item(), 3))
    sets, hot = torch.tensor([[3, 0], [-1, -1], [2, -1]]), torch.tensor([[1.0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 1, 0]])
    y, _ = run(make("multi_binary_label", [4, 2]), [x, sets], device)
    assert_close(y[:, 0], F.binary_cross_entropy(x, hot.double(), reduction="none").sum(1))
    with pytest.raises(RuntimeError, match=r"4 is outside \[0, 4\)"):  # noqa: PT012
        _, net = run(make("multi_binary_label", [4, 2]), [x, sets + 1], device)
        net.totals()


def test_maxid_is_exact_in_bf16_and_feeds_an_embedding(device):
    layers = [make("maxid", 1000), L.EmbeddingLayer("table", 1, 2, vocab_size=1000)]
    graph = L.GraphLayer("net", layers, [*L.chain(layers), ("x[1]", "<output>[2]")])
    net = nt.Network(graph, None, 2, 1, device, "bf16")
    vectors, ids = net.propagate([F.one_hot(torch.tensor([777, 999])).float()])
    assert ids.tolist() == [[777], [999]]
    assert_close(vectors, net.weights["table_ltp"].trans[[777, 999]].bfloat16())


def test_sampling_id_follows_the_probabilities(device):
    shares = torch.tensor([0.7, 0, 0.1, 0.2])
    ids, net = run(make("sampling_id", 4), [shares.repeat(20000, 1)], device)
    assert_close(ids.flatten().bincount() / 20000, shares, rtol=0, atol=0.015)
    assert not net.propagate(net.inputs)[0].cpu().equal(ids)


def test_block_expand_makes_a_sequence_of_each_image(device):
    x = torch.rand(1, 24).double()
    y, _ = run(make("block_expand", 24, [-1, 3, 4], 2, 2), [x], device)
    assert_close(y[:, 0], F.unfold(F.pad(x.view(2, 3, 4), (0, 0, 0, 1)), 2, stride=2).t())


def packed(net, inputs, streams):
    """Runs streams that each list their sequences' lengths, and gives the output's sequences in the same form."""
    reset = torch.zeros(net.chunk_size, len(streams), dtype=torch.bool)
    for b, lengths in enumerate(streams):
        reset[[0, *itertools.accumulate(lengths[:-1])], b] = True
    y = net.propagate(inputs, [sum(lengths) for lengths in streams], reset)[0].cpu()
    counts = net.output_axes[0].spans()[1].view(-1, len(streams)).t().tolist()
    return [y[: sum(own), b].split(own)[: len(streams[b])] for b, own in enumerate(counts)]


STREAMS = [[3, 1, 4], [5], [2, 2]]


def pieces(x):
    return [x[: sum(lengths), b].split(lengths) for b, lengths in enumerate(STREAMS)]


def test_seqconcat_joins_sequences_of_other_lengths(device):
    layers = [L.StackLayer("thin", 2, 1, stride=2), make("seqconcat", 2)]
    graph = L.GraphLayer("net", layers, [*L.chain(layers), ("<input>[2]", "x[2]")])
    a, b = torch.randn(2, 8, 3, 2)
    found = packed(nt.Network(graph, None, 3, 8, device, max_sequences=3), [a, b], STREAMS)
    wanted = [
        [torch.cat([x[::2], y]) for x, y in zip(*own, strict=True)] for own in zip(pieces(a), pieces(b), strict=True)
    ]
    assert_close(found, wanted)


def test_seqconcat_takes_a_sequences_row_and_tokens(device):
    layers = [L.GlobalPoolLayer("pool", 2), make("seqconcat", 2), L.EmbeddingLayer("table", 1, 2, vocab_size=5)]
    wires = [*L.chain(layers[:2]), ("<input>[2]", "table[1]"), ("table[1]", "x[2]")]
    net = nt.Network(
        L.GraphLayer("net", layers, wires, axes=["time", "tokens"]), None, 1, 3, device, max_sequences=2, max_tokens=2
    )
    x, table = torch.randn(3, 1, 2), net.weights["table_ltp"].trans.cpu()
    found = packed(net, [x, torch.tensor([[4, 1], [-1, 3]])], [[2, 1]])
    assert_close(found, [[torch.cat([x[:2].mean(0), table[[4]]]), torch.cat([x[2], table[[1, 3]]])]])


@pytest.mark.parametrize("width", [2, 6, 8])
def test_seqreshape_keeps_the_values_in_order(width, device):
    x = torch.randn(8, 3, 4)
    found = packed(nt.Network(make("seqreshape", 4, width), None, 3, 8, device, max_sequences=3), [x], STREAMS)
    flat = [[each.flatten() for each in stream] for stream in pieces(x)]
    assert_close(found, [[F.pad(v, (0, -len(v) % width)).view(-1, width) for v in stream] for stream in flat])


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_pooling_after_subseq_survives_an_empty_cut(mode, device):
    layers = [make("subseq", 1), L.GlobalPoolLayer("pool", 1, mode)]
    wires = [*L.chain(layers), ("<input>[2]", "x[2]"), ("<input>[3]", "x[3]")]
    net = nt.Network(
        L.GraphLayer("net", layers, wires, axes=["time", "sequence", "sequence"]), None, 1, 7, device, max_sequences=3
    )
    cuts = torch.tensor([1, 5, 1]), torch.tensor([1, 1, 9])
    (y,) = net.propagate([torch.arange(1.0, 8), *cuts], reset=torch.tensor([1, 0, 1, 0, 1, 0, 0]))
    assert y.flatten().tolist() == [2, 0, 13 if mode == "sum" else 7]


@pytest.mark.parametrize(
    ("shape", "directions"), [([], [False]), ([3], [True, True]), ([3], [False, True]), ([2, 3], [True, False, False])]
)
def test_mdlstm_equals_a_loop_over_the_cells(shape, directions, device):
    rank, units, inner = len(directions), 2, math.prod(shape)
    width, lengths = (3 + rank) * units, [3 * inner, 2 * inner - 1]
    params = {"weight": (units, width), "bias": (1, width), "peepholes": (2 + rank, units)}
    weight, bias, peep = values = [torch.randn(size).double() for size in params.values()]
    repo = nt.ParamRepo(L.MatrixParam(f"x_{name}", value) for name, value in zip(params, values, strict=True))
    net = nt.Network(make("mdlstm", width, shape=shape, directions=directions), repo, 2, lengths[0], device, "fp64")
    x = torch.randn(lengths[0], 2, width).double()
    y = net.propagate([x], lengths)[0].cpu()
    for b, length in enumerate(lengths):
        frames = dict(zip(itertools.product(*map(range, [3, *shape])), range(length), strict=False))
        steps, h, c = [1 if forward else -1 for forward in directions], {}, {}
        for at in sorted(frames, key=lambda at: [i * step for i, step in zip(at, steps, strict=True)]):
            before = [(*at[:d], at[d] - steps[d], *at[d + 1 :]) for d in range(rank)]
            cells = [c.get(each, 0) for each in before]
            g, i, *f, o = (x[frames[at], b] + bias[0] + sum(h[each] @ weight for each in before if each in h)).split(
                units
            )
            c[at] = (i + peep[0] * sum(cells)).sigmoid() * g.tanh()
            c[at] += sum((f[d] + peep[1 + d] * cells[d]).sigmoid() * cells[d] for d in range(rank))
            h[at] = (o + peep[-1] * c[at]).sigmoid() * c[at].tanh()
            assert_close(y[frames[at], b], h[at])


def test_lambda_pulls_each_pair_apart_by_its_change_in_dcg(device):
    scores, relevance = torch.randn(6, 2, 1).double(), torch.tensor([[1.0, 0], [3, 0], [0, 0], [2, 0], [1, 0], [9, 0]])
    net = nt.Network(make("lambda", [1, 1], k=2), None, 2, 6, device, "fp64")
    net.propagate([scores, relevance], [5, 6])
    wanted, ideal = torch.zeros_like(scores), 7 / math.log(2) + 3 / math.log(3)
    for (i, a), (j, b) in itertools.combinations(enumerate([1, 3, 0, 4, 2]), 2):
        change = (2 ** relevance[a, 0].item() - 2 ** relevance[b, 0].item()) * (
            1 / math.log(i + 2) - 1 / math.log(j + 2)
        )
        pull = change / ideal * (scores[b, 0] - scores[a, 0]).sigmoid()
        wanted[a, 0] -= pull
        wanted[b, 0] += pull
    assert_close(net.back_propagate()[0].cpu(), wanted)


def test_the_list_of_names_has_every_type_of_the_table():
    page = (Path(__file__).parents[2] / "docs/names.md").read_text().partition("## gserver")[2]
    ours = "".join(line.split("|")[2] for line in page.splitlines() if line.startswith("|"))
    assert [name for name in L.gserver.GSERVER_TYPES if f"`{name}`" not in ours] == []


def test_row_conv_streams(device):
    whole, x = nt.Network(make("row_conv", 3, 4), None, 1, 20, device), torch.randn(20, 3)
    stream = nt.network.Stream(nt.Network(make("row_conv", 3, 4), None, 1, 6, device))
    parts = [stream.push([piece])[0] for piece in x.split([2, 11, 7])]
    assert [len(part) for part in parts] == [0, 10, 7]
    assert_close(torch.cat([*parts, *stream.finish()]), whole.propagate([x])[0][:, 0])


def test_an_output_layer_tied_to_the_embedding_adds_both_gradients(device):
    tied = {"params": {"ltp": "table"}}
    layers = (
        L.EmbeddingLayer("in", 1, 3, vocab_size=7, **tied),
        make("trans_fc", 3, 7, **tied),
        L.SoftmaxCELayer("ce", 7, True),
    )
    net, (words, labels) = nt.Network(stack(*layers), None, 5, 1, device, "fp64"), torch.randint(7, (2, 5))
    table = weights_of(net)["table"].requires_grad_()
    net.train_step([words, labels], nt.SGD(0.5))
    F.cross_entropy(table[words] @ table.t(), labels).backward()
    assert_close(weights_of(net)["table"], table - 0.5 * table.grad)


def test_gradients_are_clipped_and_printed(device, capsys):
    layers = [L.PrintLayer("seen", 2, gradients=True, rows=1), make("clip_gradient", 2, 1.5)]
    net = nt.Network(L.GraphLayer("net", layers, L.chain(layers)), None, 2, 1, device)
    x = torch.tensor([[1.0, 5], [9, 9]])
    assert net.propagate([x], [1, 0])[0].tolist() == [[1, 5], [0, 0]]
    assert net.back_propagate([-x])[0].tolist() == [[-1, -1.5], [0, 0]]
    assert capsys.readouterr().err.splitlines() == [
        *("seen: values of 1 rows, min 1, mean 3, max 5", "  [1. 5.]"),
        *("seen: gradients of 1 rows, min -1.5, mean -1.25, max -1", "  [-1.  -1.5]"),
    ]


@pytest.mark.parametrize(
    "rule", [lambda **more: nt.SGD(0.1, 0.5, **more), lambda **more: nt.Optimizer(torch.optim.Adam, 0.1, **more)]
)
def test_l1_decay_shrinks_weights_to_zero_but_no_bias(rule, device):
    graph = stack(L.AffineLayer("fc", 5, 4), L.MSELayer("mse", 4))
    plain, shrunk = (nt.Network(graph, None, 3, 1, device, "fp64") for _ in range(2))
    for _ in range(3):
        batch = [torch.randn(3, 5), torch.randn(3, 4)]
        plain.train_step(batch, rule())
        plain.weights["fc_ltp"].trans.copy_(F.softshrink(plain.weights["fc_ltp"].trans, 0.15))
        shrunk.train_step(batch, rule(l1=1.5))
    shrunk.train_step([batch[0] * torch.nan, batch[1]], rule(l1=1.5))  # which must change nothing
    assert_close(weights_of(shrunk), weights_of(plain))
    assert 0 < weights_of(shrunk)["fc_ltp"].count_nonzero() < 20


@pytest.mark.parametrize(
    ("kind", "widths", "options", "message"),
    [
        ("scaling", [3, 3], {}, "one number a row"),
        ("scaling", [3], {}, "takes 2 input"),
        ("square_error", [3, 1], {}, "equal widths"),
        ("square_error", [3, 3, 3], {}, "a column of weights"),
        ("conv_shift", [3, 2], {}, "must be odd"),
        ("convex_comb", [5, 2], {}, "cannot take inputs"),
        ("selfnorm", [5, 5], {}, "one id a row"),
        ("slice", [5], {"slices": [[2, 6]]}, "within 5 columns"),
        ("spp", [24], {**IMAGE, "pyramid_height": 30}, "from 1 to 3"),
        ("mdlstm", [8], {"shape": [3]}, "multiple of 5"),
    ],
)
def test_widths_that_do_not_fit_are_refused(kind, widths, options, message):
    with pytest.raises(ValueError, match=f"'x'.*{message}"):
        make(kind, widths, **options)
