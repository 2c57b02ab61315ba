import pytest
import torch
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from tests.network.reference import stack, weights_of


def lstm_by_hand(dim_in, dim):
    gates = [L.LSTMGateLayer(id, [dim_in, dim, dim], dim, diagonal=[3]) for id in "ifo"]
    layers = [*gates, L.AffineLayer("g", [dim_in, dim], dim), L.TanhLayer("gt", dim), L.TanhLayer("ct", dim)]
    layers += [
        L.ElemMulLayer("ig", dim),
        L.ElemMulLayer("fc", dim),
        L.CombinerLayer("c", dim),
        L.ElemMulLayer("h", dim),
    ]
    connections = [("<input>[1]", f"{id}[1]", 0) for id in "ifgo"] + [("h[1]", f"{id}[2]", 1) for id in "ifgo"]
    connections += [("c[1]", "i[3]", 1), ("c[1]", "f[3]", 1), ("c[1]", "o[3]", 0), ("c[1]", "fc[2]", 1)]
    connections += [("g[1]", "gt[1]"), ("i[1]", "ig[1]"), ("gt[1]", "ig[2]"), ("f[1]", "fc[1]"), ("ig[1]", "c[1]")]
    connections += [("fc[1]", "c[2]"), ("c[1]", "ct[1]"), ("o[1]", "h[1]"), ("ct[1]", "h[2]"), ("h[1]", "<output>[1]")]
    return L.GraphLayer("cell", layers, connections)


def test_an_lstm_wired_by_hand_equals_the_lstm_layer(device):
    def joined(parts):
        slots = {"ltp": "ltp1", "ltp_rec": "ltp2", "bp": "bp"}
        whole = {f"lstm_{slot}": torch.cat([parts[f"{id}_{part}"] for id in "ifgo"], 1) for slot, part in slots.items()}
        return whole | {"lstm_peepholes": torch.cat([parts[f"{id}_ltp3"] for id in "ifo"])}

    by_hand = nt.Network(stack(lstm_by_hand(4, 6), extra_inputs=0), None, 3, 5, device, "fp64")
    params = nt.ParamRepo(L.MatrixParam(id, trans) for id, trans in joined(weights_of(by_hand)).items())
    layer = nt.Network(L.LSTMLayer("lstm", 4, 6), params, 3, 5, device, "fp64")
    for _ in range(3):
        arguments = [torch.randn(5, 3, 4)], torch.randint(6, (3,)), torch.rand(5, 3) < 0.2
        errors = [torch.randn(5, 3, 6)]
        assert_close(by_hand.propagate(*arguments), layer.propagate(*arguments))
        assert_close(by_hand.back_propagate(errors), layer.back_propagate(errors))
        grads = [{id: weight.grad for id, weight in net.weights.items()} for net in (by_hand, layer)]
        assert_close(joined(grads[0]), grads[1])
    assert "cell/gt" in by_hand.describe()


def test_shifts_add_up_through_deep_nesting():
    graph = L.IdentityLayer("inner", 1)
    for depth in range(1200):
        shift = (2, -2)[depth % 2] + (depth == 7)
        graph = L.GraphLayer("inner", [graph], [("<input>[1]", "inner[1]", shift), ("inner[1]", "<output>[1]", 0)])
    (output,) = nt.Network(graph, chunk_size=4).propagate([torch.tensor([1.0, 2, 3, 4])])
    assert output.flatten().tolist() == [0, 1, 2, 3]


def test_one_layer_used_twice_shares_its_parameters(device):
    block = stack(L.AffineLayer("affine", 3, 3), L.TanhLayer("tanh", 3), extra_inputs=0)
    twice = stack(*(L.GraphLayer(id, block.layers, block.connections) for id in "ab"), extra_inputs=0)
    net, x = nt.Network(twice, None, 2, 1, device, "fp64"), torch.randn(2, 3).double()
    w, b = (tensor.requires_grad_() for tensor in weights_of(net).values())
    expected = ((x @ w + b).tanh() @ w + b).tanh()
    assert_close(net.propagate([x])[0].cpu(), expected.detach())
    net.back_propagate([torch.ones(2, 3)])
    assert_close(net.weights["affine_ltp"].grad.cpu(), torch.autograd.grad(expected.sum(), w)[0])


def blocks(*make_layers):
    """Nested graphs a, b and so on, each a stack of new layers."""
    inner = [stack(*make(), extra_inputs=0) for make in make_layers]
    return [L.GraphLayer(id, graph.layers, graph.connections) for id, graph in zip("abc", inner, strict=False)]


def test_layers_of_equal_ids_in_nested_graphs_have_their_own_parameters(device):
    nested = blocks(lambda: [L.ProjectionLayer("p", 3, 4)], lambda: [L.ProjectionLayer("p", 4, 2)])
    graph = stack(L.ProjectionLayer("p", 3, 3), *nested, L.ProjectionLayer("q", 2, 2), extra_inputs=0)
    net, x = nt.Network(graph, None, 2, 1, device, "fp64"), torch.randn(2, 3).double()
    w = weights_of(net)
    assert list(w) == ["p_ltp", "a/p_ltp", "b/p_ltp", "q_ltp"]
    again = nt.Network(graph, net.get_params(), 2, 1, device, "fp64", seed=1, predict=True)
    assert_close(again.propagate([x])[0].cpu(), torch.linalg.multi_dot([x, *w.values()]))


def test_a_named_parameter_is_the_nearest_of_that_id():
    def pair():
        return [L.ProjectionLayer("p", 3, 3), L.ProjectionLayer("q", 3, 3, params={"ltp": "p_ltp"})]

    net = nt.Network(stack(*blocks(pair, pair), extra_inputs=0))
    assert [layer.weights["ltp"].id for layer in net.layers.values()] == ["a/p_ltp", "a/p_ltp", "b/p_ltp", "b/p_ltp"]
    with pytest.raises(ValueError, match="'p_ltp' could be any of a/p_ltp, b/p_ltp"):
        nt.Network(stack(*blocks(pair, pair), pair()[1], extra_inputs=0))


def test_blocks_that_were_stored_as_one_stay_so():
    graph = stack(*blocks(*[lambda: [L.ProjectionLayer("p", 3, 3)]] * 2), extra_inputs=0)
    w, x = torch.randn(3, 3), torch.randn(1, 3)
    net = nt.Network(graph, nt.ParamRepo([L.LinearTransParam("p_ltp", w)]))
    assert list(net.weights) == ["p_ltp"]
    assert_close(net.propagate([x])[0], x @ w @ w)


def test_a_reverse_layer_is_a_forward_one_on_reversed_frames(device):
    forward, reverse = (nt.Network(L.GRULayer("gru", 3, 4, reverse=r), None, 2, 6, device) for r in (False, True))
    for _ in range(2):
        x = torch.randn(6, 2, 3)
        forward.reset_state()
        assert_close(reverse.propagate([x])[0], forward.propagate([x.flip(0)])[0].flip(0))
    assert (forward.look_ahead, reverse.look_ahead) == (0, float("inf"))


def loop(layer, *shifts):
    layers = [L.CombinerLayer("sum", 2), layer]
    connections = [("<input>[1]", "sum[1]"), ("sum[1]", "x[1]", shifts[0]), ("x[1]", "sum[2]", shifts[1])]
    return L.GraphLayer("net", layers, [*connections, ("x[1]", "<output>[1]")])


@pytest.mark.parametrize(("shifts", "ahead"), [((0, 1), 0), ((-2, 3), 2), ((0, -1), float("inf"))])
def test_look_ahead(shifts, ahead):
    assert nt.Network(loop(L.TanhLayer("x", 2), *shifts)).look_ahead == ahead


def tanh_graph(*connections):
    return L.GraphLayer(
        "net", [L.TanhLayer("a", 2), L.TanhLayer("b", 3)][: 1 + ("b[" in str(connections))], connections
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: loop(L.TanhLayer("x", 2), 0, 0), r"no delay.*sum\[1\] -> x\[1\]"),
        (lambda: loop(L.IdentityLayer("x", 2), 0, 0), r"no delay.*x\[1\] -> sum\[2\]"),
        (lambda: loop(L.TanhLayer("x", 2), 1, -1), r"no delay.*-> sum\[2\]"),
        (lambda: loop(L.LSTMLayer("x", 2, 2, reverse=True), 0, 1), "LSTMLayer 'x'.*cannot be on a cycle"),
        (lambda: tanh_graph(("a[1]", "<output>[1]")), r"nothing feeds a\[1\]"),
        (lambda: tanh_graph(("<input>[1]", "a[1]"), ("a[1]", "b[1]")), r"a\[1\] has width 2, but b\[1\] has width 3"),
        (lambda: tanh_graph(("<input>[1]", "a[1]"), ("a[1]", "a[1]", 1)), r"both <input>\[1\] and a\[1\] feed a\[1\]"),
        (lambda: tanh_graph(("<input>[1]", "a[2]")), r"no port a\[2\], only 1 input"),
        (lambda: tanh_graph(("<input>[1]", "a[0]")), "counted from 1"),
        (lambda: tanh_graph(("<input>[1]", "c[1]")), r"destination c\[1\] must belong"),
        (lambda: tanh_graph(("<output>[1]", "a[1]")), r"source <output>\[1\] must belong"),
        (lambda: tanh_graph(("<input>[2]", "a[1]")), r"no layer is connected to <input>\[1\]"),
        (lambda: tanh_graph(("<input>[1]", "a[1]", 0.5)), "must be an integer"),
        (lambda: stack(L.TanhLayer("a", 2), L.TanhLayer("a", 2)), "two layers have the id 'a'"),
        (
            lambda: stack(L.TanhLayer("a", 1), L.EmbeddingLayer("e", 1, 2, vocab_size=3), extra_inputs=0),
            r"e\[1\] takes ids, which must come from a network input",
        ),
    ],
)
def test_bad_wiring_names_the_ports(build, message):
    with pytest.raises(ValueError, match=message):
        nt.Network(build(), chunk_size=3)
