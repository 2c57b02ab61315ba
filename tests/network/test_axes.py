"""Graphs of mixed axes on packed streams, against plain PyTorch on each utterance alone."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from tests.network.reference import stack, weights_of

WIDTH, STEPS, STREAMS, MOST = 4, 14, 3, 4


def window(x, start, length, dilation=1, stride=1):
    """Frames side by side, by a loop."""
    rows = []
    for t in range(0, len(x), stride):
        taps = [t + start + j * dilation for j in range(length)]
        rows.append(torch.cat([x[q] if 0 <= q < len(x) else torch.zeros_like(x[0]) for q in taps]))
    return torch.stack(rows)


def lstm(x, w, id, ending):
    h = c = x.new_zeros(w[f"{id}_ltp_rec{ending}"].shape[0])
    rows = []
    for frame in x:
        gates = frame @ w[f"{id}_ltp{ending}"] + h @ w[f"{id}_ltp_rec{ending}"] + w[f"{id}_bp{ending}"][0]
        i, f, g, o = gates.chunk(4)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        rows.append(h := o.sigmoid() * c.tanh())
    return torch.stack(rows)


class Recipe:
    """A random graph, and a function for each of its layers that computes the same for one utterance."""

    def __init__(self, seed, streaming=False):
        self.random, self.layers, self.wires, self.steps = random.Random(seed), [], [], []
        self.frames, self.vectors, self.strides = ["<input>[1]"], ["<input>[2]"], {"<input>[1]": ()}
        kinds = [self.tdnn, self.tdnn, self.stacked, self.join, self.norm, self.shifted, self.context, self.recurrent]
        kinds += [self.residual, self.vector, self.convolution, self.causal]
        kinds += [] if streaming else [self.pool, self.pool, self.both_ways, self.attention]
        for _ in range(7):
            self.random.choice(kinds)(f"n{len(self.layers)}", self.random.choice(self.frames[-2:]))
        self.join("last", self.frames[-1])
        top, stride = self.frames[-1], 1
        for step in self.strides[top]:
            stride *= step
        self.outputs = [top]
        if not streaming:
            self.pool("pooled", top)
            ce = lambda w, x, y: F.cross_entropy(x, y[::stride], reduction="none", label_smoothing=0.1)  # noqa: E731
            self.add(L.SoftmaxCELayer("ce", WIDTH, True, label_smoothing=0.1), ce, top, "<input>[3]")
            self.add(L.MSELayer("mse", WIDTH), lambda w, x, y: (x - y).square().mean(1), self.vectors[-1], "<input>[2]")
            self.outputs += [self.vectors[-1], "ce[1]", "mse[1]"]
        self.wires += [(port, f"<output>[{number}]") for number, port in enumerate(self.outputs, 1)]
        axes = ["time", "sequence", "time"][: 2 if streaming else 3]
        self.graph = L.GraphLayer("net", self.layers, self.wires, axes=axes)

    def add(self, layer, function, *sources, stride=1, into=None, shift=0):
        port = f"{layer.id}[1]"
        self.layers.append(layer)
        self.wires += [(source, f"{layer.id}[{number}]", shift) for number, source in enumerate(sources, 1)]
        self.steps.append((port, function, sources))
        self.strides[port] = self.strides.get(sources[0], ()) + (stride,) * (stride > 1)
        if not isinstance(layer, L.LossLayer):
            (self.frames if into is None else into).append(port)
        return port

    def run(self, weights, *inputs):
        values = {f"<input>[{number}]": x for number, x in enumerate(inputs, 1)}
        for port, function, sources in self.steps:
            values[port] = function(weights, *(values[source] for source in sources))
        return [values[port] for port in self.outputs]

    def tdnn(self, id, x):
        kernel, dilation, stride, causal = (self.random.randint(*r) for r in ((1, 4), (1, 3), (1, 2), (0, 1)))
        span = (kernel - 1) * dilation
        before = span if causal else span // 2

        def function(w, x):
            filters = w[f"{id}_ltp"].view(kernel, WIDTH, WIDTH).permute(2, 1, 0)
            return F.conv1d(F.pad(x.T, (before, span - before)), filters, w[f"{id}_bp"][0], stride, 0, dilation).T

        layer = L.TDNNLayer(id, WIDTH, WIDTH, kernel, dilation=dilation, stride=stride, causal=bool(causal))
        y = self.add(layer, function, x, stride=stride)
        self.add(L.TanhLayer(f"{id}t", WIDTH), lambda w, x: x.tanh(), y)

    def narrowed(self, id, wide, width):
        self.frames.remove(wide)
        self.add(L.ProjectionLayer(f"{id}p", width, WIDTH), lambda w, x: x @ w[f"{id}p_ltp"], wide)

    def stacked(self, id, x):
        wide = self.add(L.StackLayer(id, WIDTH, 3), lambda w, x: window(x, 0, 3, stride=3), x, stride=3)
        self.narrowed(id, wide, 3 * WIDTH)

    def context(self, id, x):
        def function(w, x):
            padded = torch.cat([w[f"{id}_padding"][:2], x, w[f"{id}_padding"][2:]])
            return window(padded, 0, 4)[: len(x)]

        layer = L.ContextProjectionLayer(id, WIDTH, -2, 4, trainable_padding=True)
        self.narrowed(id, self.add(layer, function, x), 4 * WIDTH)

    def join(self, id, x):
        layer = L.ConcatLayer(id, [WIDTH, WIDTH])
        wide = self.add(layer, lambda w, x, v: torch.cat([x, v.expand_as(x)], 1), x, self.vectors[-1])
        self.narrowed(id, wide, 2 * WIDTH)

    def norm(self, id, x):
        function = lambda w, x: F.layer_norm(x, [WIDTH], w[f"{id}_scale"][0], w[f"{id}_bp"][0], 0.01)  # noqa: E731
        self.add(L.LayerNormLayer(id, WIDTH, epsilon=0.01), function, x)

    def shifted(self, id, x):
        shift = self.random.choice([-2, 1])
        self.add(L.SiluLayer(id, WIDTH), lambda w, x: F.silu(window(x, -shift, 1)), x, shift=shift)

    def residual(self, id, x):
        layer = L.ResidualLayer(id, [L.ProjectionLayer(f"{id}r", WIDTH, WIDTH), L.GeluLayer("gelu", WIDTH)])
        self.add(layer, lambda w, x: x + F.gelu(x @ w[f"{id}r_ltp"]), x)

    def recurrent(self, id, x):
        layer = L.LSTMLayer(id, WIDTH, WIDTH, peepholes=False, num_layers=2)
        self.add(layer, lambda w, x: lstm(lstm(x, w, id, ""), w, id, "_l1"), x)

    def both_ways(self, id, x):
        def function(w, x):
            for level in "", "_l1":
                x = torch.cat([lstm(x, w, id, level), lstm(x.flip(0), w, id, f"{level}_reverse").flip(0)], 1)
            return x

        self.add(L.LSTMLayer(id, WIDTH, WIDTH // 2, peepholes=False, bidirectional=True, num_layers=2), function, x)

    def convolution(self, id, x):
        layer = L.ModuleLayer(id, torch.nn.Conv1d(WIDTH, WIDTH, 3, padding=1), WIDTH)
        filters = lambda w: w[f"{id}_weight"].view(WIDTH, WIDTH, 3)  # noqa: E731
        self.add(layer, lambda w, x: F.conv1d(x.T, filters(w), w[f"{id}_bias"][0], padding=1).T, x)

    def causal(self, id, x):
        def lagged(x, lengths):
            return x + F.pad(x.cos(), (0, 0, 3, 0), value=5.0)[:, :-3]

        layer = L.ModuleLayer(id, lagged, WIDTH, window=(3, 0))
        self.add(layer, lambda w, x: lagged(x[None], None)[0], x)

    def attention(self, id, x):
        def pooled(x, mask):
            return (x * x[..., :1].masked_fill(~mask[..., None], -torch.inf).softmax(1)).sum(1)

        layer = L.ModuleLayer(id, pooled, WIDTH, reads="pool")
        self.add(layer, lambda w, x: (x * x[:, :1].softmax(0)).sum(0, keepdim=True), x, into=self.vectors)

    def pool(self, id, x):
        mode = self.random.choice(["mean", "max", "last"])
        function = {"mean": lambda x: x.mean(0), "max": lambda x: x.max(0)[0], "last": lambda x: x[-1]}[mode]
        self.add(L.GlobalPoolLayer(id, WIDTH, mode), lambda w, x: function(x)[None], x, into=self.vectors)

    def vector(self, id, _):
        function = lambda w, v: v @ w[f"{id}_ltp"] + w[f"{id}_bp"]  # noqa: E731
        self.add(L.AffineLayer(id, WIDTH, WIDTH), function, self.vectors[-1], into=self.vectors)


def randomised(net):
    net.set_params({id: L.MatrixParam(id, 0.6 * torch.randn(weight.shape)) for id, weight in net.weights.items()})
    return net


def packed_batch(draw):
    """Inputs with NaN and bad labels in the padding, and each utterance as its stream, number, first step and end."""
    frames, vectors = (torch.full((rows, STREAMS, WIDTH), torch.nan, dtype=torch.float64) for rows in (STEPS, MOST))
    labels, reset = torch.full((STEPS, STREAMS), -7), torch.zeros(STEPS, STREAMS, dtype=torch.bool)
    lengths, utterances = torch.zeros(STREAMS, dtype=torch.int64), []
    for stream in range(STREAMS):
        for number in range(draw.randint(stream == 0, MOST)):
            first = int(lengths[stream])
            if (end := min(first + draw.randint(1, 9), STEPS)) > first:
                frames[first:end, stream].normal_(), vectors[number, stream].normal_()
                labels[first:end, stream].random_(WIDTH)
                reset[first, stream], lengths[stream] = True, end
                utterances.append((stream, number, first, end))
    return [frames, vectors, labels], lengths, reset, utterances


@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_on_packed_streams_equals_each_utterance_alone(seed, device):
    recipe = Recipe(seed)
    net, fused = (nt.Network(recipe.graph, None, STREAMS, STEPS, device, "fp64", max_sequences=MOST) for _ in range(2))
    fused.set_params(randomised(net).get_params())
    for _ in range(3):  # on a GPU, the last step is a replay
        inputs, lengths, reset, utterances = packed_batch(recipe.random)
        weights = {id: weight.clone().requires_grad_() for id, weight in weights_of(net).items()}
        frames, vectors = (x.clone().requires_grad_() for x in inputs[:2])
        outputs = [y.cpu() for y in net.propagate(inputs, lengths, reset)]
        errors = net.back_propagate()

        expected, filled = [torch.zeros_like(y) for y in outputs], [[0] * STREAMS for _ in outputs]
        for stream, number, first, end in utterances:
            own = frames[first:end, stream], vectors[number, stream][None], inputs[2][first:end, stream]
            for whole, at, rows in zip(expected, filled, recipe.run(weights, *own), strict=True):
                whole[at[stream] : at[stream] + len(rows), stream] = rows.view(len(rows), -1)
                at[stream] += len(rows)
        assert_close(outputs, expected)
        assert [axis.lengths.tolist() for axis in net.output_axes] == filled
        leaves = [frames, vectors, *weights.values()]
        grads = torch.autograd.grad(expected[2].sum() + expected[3].sum(), leaves, materialize_grads=True)
        assert_close([*errors[:2], *(weight.grad for weight in net.weights.values())], grads, check_device=False)

        net.update(nt.SGD(0.01, 0.5))
        fused.train_step(inputs, nt.SGD(0.01, 0.5), lengths, reset)
        assert_close(weights_of(fused), weights_of(net))


@pytest.mark.parametrize("seed", range(100, 120))
def test_whatever_looks_a_bounded_way_ahead_streams(seed, device):
    recipe = Recipe(seed, streaming=True)
    probe = randomised(nt.Network(recipe.graph, precision="fp64"))
    steps = probe.look_ahead + recipe.random.randint(1, 7)
    stream = nt.network.Stream(nt.Network(recipe.graph, probe.get_params(), 1, steps, device, "fp64", predict=True))
    for length in 47, 1, 20:
        x, vector = torch.randn(length, WIDTH).double(), torch.randn(WIDTH).double()
        cuts = sorted(recipe.random.choices(range(length + 1), k=6))
        pieces = [stream.push([piece, vector])[0] for piece in x.tensor_split(cuts)]
        assert_close(torch.cat([*pieces, *stream.finish()]).cpu(), recipe.run(weights_of(probe), x, vector[None])[0])


def test_a_causal_strided_tdnn_in_chunks_equals_one_pass(device):
    layers = [L.TDNNLayer(id, 3, 3, 3, dilation=2, stride=2, causal=True) for id in "ab"]
    graph, x = stack(*layers, extra_inputs=0), torch.randn(21, 2, 3)
    whole, chunked = (nt.Network(graph, None, 2, steps, device, "fp64").eval() for steps in (21, 7))
    pieces = [chunked.propagate([chunk])[0][: int(chunked.output_axes[0].lengths[0])] for chunk in x.split(7)]
    assert_close(torch.cat(pieces), whole.propagate([x])[0])


def test_an_explicit_repeat_undoes_pooling(device):
    graph = stack(L.GlobalPoolLayer("pool", 3), L.RepeatLayer("repeat", 3), extra_inputs=0)
    net, x = nt.Network(graph, None, 2, 5, device), torch.randn(5, 2, 3)
    assert_close(net.propagate([x])[0].cpu(), x.mean(0).expand_as(x))


def test_joining_two_axes_is_an_error_that_names_the_ports():
    layers = [L.TDNNLayer("fast", 3, 3, stride=2), L.ConcatLayer("join", [3, 3])]
    wires = [("<input>[1]", "fast[1]"), ("fast[1]", "join[1]"), ("<input>[1]", "join[2]"), ("join[1]", "<output>[1]")]
    with pytest.raises(ValueError, match=r"join\[1\] reads .* time/2, but join\[2\] reads <input>\[1\], on .* time;"):
        nt.Network(L.GraphLayer("net", layers, wires), None, 2, 6)


@pytest.mark.parametrize("fault", ["sequences", pytest.param("length", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rule", [nt.SGD(0.1, 0.5, 0.1), nt.Optimizer(torch.optim.AdamW)], ids=["SGD", "AdamW"])
def test_a_bad_batch_is_reported_and_changes_no_weight(device, fault, rule):
    layers = stack(L.AffineLayer("a", 3, 3), L.GlobalPoolLayer("pool", 3), L.MSELayer("mse", 3))
    graph = L.GraphLayer("net", layers.layers, layers.connections, axes=["time", "sequence"])
    net = nt.Network(graph, None, 2, 5, device, max_sequences=2)
    inputs = [torch.randn(5, 2, 3), torch.randn(2, 2, 3)]
    lengths = torch.tensor([5, 9 if fault == "length" else 4], device=device)
    reset = torch.full((5, 2), fault == "sequences", device=device)
    for _ in range(2):
        for _ in range(3):
            before = weights_of(net)
            net.train_step(inputs, rule)
            assert not weights_of(net)["a_ltp"].equal(before["a_ltp"])
        before = weights_of(net)
        with pytest.raises((RuntimeError, ValueError), match=r"max_sequences|length"):  # noqa: PT012
            net.train_step(inputs, rule, lengths, reset)
            net.totals()
        if device == "cuda":
            torch.cuda.synchronize()
            with contextlib.suppress(RuntimeError):  # a later kernel of the same step may have reported it again
                nt.ops.raise_faults()
        assert_close(weights_of(net), before, rtol=0, atol=0)


def test_long_streams_find_their_sequences(device):
    """Longer than the kernel's 256 segments, with sequences that span many of them and many within one."""
    net = nt.Network(L.SequencePoolLayer("pool", 1, "sum"), None, 3, 700, device, "fp64")
    reset, lengths = torch.rand(700, 3) < torch.tensor([0.003, 0.5, 0.05]), torch.tensor([700, 333, 641])
    (sizes,) = net.propagate([torch.ones(700, 3)], lengths, reset)
    for stream, length in enumerate(lengths):
        _, number, counts = reset[:length, stream].cumsum(0).unique(return_inverse=True, return_counts=True)
        assert sizes[:length, stream, 0].tolist() == counts[number].tolist()


def test_a_reshaped_network_shares_the_weights_the_optimiser_and_the_totals(device):
    graph = stack(L.TDNNLayer("tdnn", 3, 4), L.ReluLayer("relu", 4), L.MSELayer("mse", 4))
    short, plain = (nt.Network(graph, None, 2, steps, device, "fp64") for steps in (4, 9))
    long, rule = short.reshaped(2, 9), nt.Optimizer(torch.optim.Adam, 0.01)
    for step in range(8):
        net, inputs = (long, short)[step % 2], [torch.randn(9, 2, 3), torch.randn(9, 2, 4)]
        reset, steps = torch.arange(9)[:, None].expand(9, 2) == 0, (9, 4)[step % 2]
        net.train_step([x[:steps] for x in inputs], rule, reset=reset[:steps])
        plain.train_step(inputs, rule, [steps] * 2, reset)
    assert_close(weights_of(short), weights_of(plain))
    assert short.totals()["mse"] == pytest.approx(plain.totals()["mse"])


def test_a_subclass_keeps_its_promises_until_it_overrides_a_pass(device):
    class Empty(L.AffineLayer):
        pass

    class Passes:
        def propagate(self, input, output):
            L.AffineLayer.propagate(self, input, output)

    class Mixed(Passes, L.AffineLayer):
        pass

    def plan(kind):
        net = nt.Network(stack(kind("a", 3, 3), L.ReluLayer("r", 3), L.MSELayer("mse", 3)), None, 2, 1, device)
        assert net.layers["a"].activation == "linear"  # the fusion is the plan's, and is not written into the layer
        return net.describe().replace(kind.__name__, "").split()

    assert plan(Empty) == plan(L.AffineLayer)
    assert "applies" in plan(Empty)
    assert "applies" not in plan(Mixed)
    assert (Empty.capturable, Mixed.capturable) == (True, False)
