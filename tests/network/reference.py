"""An independent model of a network: float64 autograd, one frame of one stream at a time, and random graphs for it."""

import random
import re
from itertools import pairwise

import torch

from nerv_torch import layers as L

ACTIVATIONS = {"sigmoid": torch.sigmoid, "tanh": torch.tanh, "relu": torch.relu}


class Reference:
    """Takes a graph with no nesting. Each stream is a list of its valid frames, which remember their values."""

    def __init__(self, graph, params, batch_size):
        self.graph, self.batch_size = graph, batch_size
        self.feeds = {str(destination): (str(source), shift) for source, destination, shift in graph.connections}
        self.weights = {id: param.trans.double().clone().requires_grad_() for id, param in params.items()}
        self.biases = {id for id, param in params.items() if isinstance(param, L.BiasParam)}
        self.velocity = {id: torch.zeros_like(weight) for id, weight in self.weights.items()}
        self.streams = [[] for _ in range(batch_size)]
        self.frozen, self.tables, self.rows_used = set(), set(), {}

    def propagate(self, inputs, lengths, reset, mask):
        self.inputs = [x.double().requires_grad_() if x.is_floating_point() else x for x in inputs]
        outputs = [torch.zeros(len(reset), self.batch_size, width).double() for width in self.graph.dim_out]
        for b, stream in enumerate(self.streams):
            for frame in stream:
                frame["values"] = {key: value.detach() for key, value in frame["values"].items()}
            first = len(stream)
            for t in range(lengths[b]):
                sequence = (stream[-1]["sequence"] if stream else 0) + int(reset[t, b])
                values = {f"<input>[{i}]": x[t, b] for i, x in enumerate(self.inputs, 1)}
                stream.append({"sequence": sequence, "values": values, "scored": bool(mask[t, b])})
            for t in range(lengths[b]):
                for id in self.graph.layers:
                    self.value(f"{id}[1]", stream, first + t)
                for i, output in enumerate(outputs):
                    output[t, b] = self.read(f"<output>[{i + 1}]", output.shape[2], stream, first + t)
        return outputs

    def update(self, rule):
        with torch.no_grad():
            for id, weight in self.weights.items():
                grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                grad = grad if rule.clip is None else grad.clamp(-rule.clip, rule.clip)
                decay = 1 if id in self.biases else 1 - rule.lrate * rule.wcost
                if id in self.tables:
                    rows = sorted(self.rows_used.pop(id, ()))
                    weight[rows] = (weight[rows] - rule.lrate / self.batch_size * grad[rows]) * decay
                elif id not in self.frozen:
                    self.velocity[id] = rule.momentum * self.velocity[id] + grad
                    weight.sub_(rule.lrate * (1 - rule.momentum) / self.batch_size * self.velocity[id]).mul_(decay)
                weight.grad = None

    def shifted(self, port, width, stream, k, shift):
        if 0 <= k - shift < len(stream) and stream[k - shift]["sequence"] == stream[k]["sequence"]:
            return self.value(port, stream, k - shift)
        return torch.zeros(width).double()

    def read(self, port, width, stream, k):
        source, shift = self.feeds[port]
        return self.shifted(source, width, stream, k, shift)

    def value(self, port, stream, k):
        values = stream[k]["values"]
        if port not in values:
            layer = self.graph.layers[re.sub(r"\[.*", "", port)]
            x = [self.read(f"{layer.id}[{i}]", width, stream, k) for i, width in enumerate(layer.dim_in, 1)]
            values.update({f"{layer.id}[{i}]": y for i, y in enumerate(self.apply(layer, x, stream, k), 1)})
        return values[port]

    def apply(self, layer, x, stream, k):
        w = {slot: self.weights[layer.param_ids.get(slot, f"{layer.id}_{slot}")] for slot in layer.slots()}
        match layer:
            case L.AffineLayer():
                factors = [w[slot] for slot in w if slot != "bp"]
                terms = [
                    v * f[0] if i in layer.diagonal else v @ f
                    for i, (v, f) in enumerate(zip(x, factors, strict=True), 1)
                ]
                y = sum(terms) + (w["bp"][0] if "bp" in w else 0)
                return [y.sigmoid() if isinstance(layer, L.LSTMGateLayer) else y]
            case L.ActivationLayer():
                return [ACTIVATIONS[layer.activation](x[0])]
            case L.SoftmaxLayer():
                return [x[0].softmax(0)]
            case L.CombinerLayer():
                return [sum(factor * v for factor, v in zip(layer.lambdas, x, strict=True))] * len(layer.dim_out)
            case L.ElemMulLayer():
                return [x[0] * x[1]]
            case L.BiasLayer():
                return [x[0] + w["bias"][0]]
            case L.WindowLayer():
                return [x[0] * w["window"][0]]
            case L.EmbeddingLayer():
                self.rows_used.setdefault(layer.param_ids.get("ltp", f"{layer.id}_ltp"), set()).add(int(x[0]))
                return [w["ltp"][int(x[0])].clone()]
            case L.LossLayer() if not stream[k]["scored"]:
                return [torch.zeros(1).double()]
            case L.SoftmaxCELayer():
                logs = x[0].log_softmax(0)
                return [-(logs[int(x[1])] if layer.compressed else logs @ x[1]).reshape(1)]
            case L.MSELayer():
                return [(x[0] - x[1]).square().mean().reshape(1)]
        shift = -1 if layer.reverse else 1
        h = self.shifted(f"{layer.id}[1]", layer.dim_out[0], stream, k, shift)
        a = x[0] @ w["ltp"] + w["bp"][0]
        match layer:
            case L.RNNLayer():
                return [ACTIVATIONS[layer.activation](a + h @ w["ltp_rec"])]
            case L.GRULayer() if layer.reset_after:
                (ar, az, an), (hr, hz, hn) = a.chunk(3), (h @ w["ltp_rec"] + w["bp_rec"][0]).chunk(3)
                z = (az + hz).sigmoid()
                return [(1 - z) * (an + (ar + hr).sigmoid() * hn).tanh() + z * h]
            case L.GRULayer():
                (ar, au, ak), (ur, uu, uk) = a.chunk(3), w["ltp_rec"].chunk(3, 1)
                r, u = (ar + h @ ur).sigmoid(), (au + h @ uu).sigmoid()
                return [(1 - u) * h + u * (ak + (r * h) @ uk).tanh()]
        c = self.shifted(f"{layer.id}[2]", layer.cell_dim, stream, k, shift)
        ai, af, ag, ao = (a + h @ w["ltp_rec"]).chunk(4)
        pi, pf, po = w.get("peepholes", (0, 0, 0))
        c = (af + pf * c).sigmoid() * c + (ai + pi * c).sigmoid() * ag.tanh()
        h = (ao + po * c).sigmoid() * c.tanh()
        return [h @ w["ltp_proj"] if "ltp_proj" in w else h, c]


WIDTHS, WORDS = (3, 5), 6


def random_layer(rng, id):
    a, b, c = (rng.choice(WIDTHS) for _ in range(3))
    shared = {"ltp": f"shared_{a}_{b}"}
    return rng.choice(
        [
            lambda: L.AffineLayer(id, a, b),
            lambda: L.AffineLayer(id, [a, c], b),
            lambda: L.AffineLayer(id, a, b, params=shared),
            lambda: L.ProjectionLayer(id, a, b, params=shared),
            lambda: L.AffineLayer(id, a, b, frozen=rng.choice([True, ["bp"], ["ltp"]])),
            lambda: L.ProjectionLayer(id, a, b),
            lambda: L.LSTMGateLayer(id, [b, a, b], b, diagonal=rng.choice([[], [1], [3]])),
            lambda: L.SigmoidLayer(id, a),
            lambda: L.TanhLayer(id, a),
            lambda: L.SoftmaxLayer(id, a),
            lambda: L.CombinerLayer(id, a, [0.5, -0.3], copies=2),
            lambda: L.CombinerLayer(id, a),
            lambda: L.CombinerLayer(id, a, [1, 1, 1]),
            lambda: rng.choice([L.DuplicateLayer, L.IdentityLayer, L.ElemMulLayer])(id, a),
            lambda: rng.choice([L.BiasLayer, L.WindowLayer])(id, a, frozen=rng.random() < 0.3),
            lambda: rng.choice([L.RNNLayer, L.LSTMLayer, L.GRULayer])(id, a, b),
            lambda: rng.choice([L.LSTMPLayer(id, a, b, cell_dim=4), L.GRULayer(id, a, b, reset_after=True)]),
        ]
    )()


def random_graph(seed):
    """Inputs: two matrices, words and labels. Outputs: two losses, or their weighted sum, and one value."""
    rng = random.Random(seed)
    direction = rng.choice([1, 1, 1, -1])
    layers, connections = [], []
    ports = [("<input>[1]", 3), ("<input>[2]", 5)]
    for i in range(rng.randint(1, 2)):
        layers.append(L.EmbeddingLayer(f"e{i}", 1, 3, vocab_size=WORDS, params={"ltp": "table"}))
        connections.append(("<input>[3]", f"e{i}[1]", i))
        connections.append((f"e{i}[1]", f"top[{i + 3}]", 0))
        ports.append((f"e{i}[1]", 3))
    top = L.AffineLayer("top", [3, 5, *[3] * len(layers)], 5)
    body = []
    for i in range(rng.randint(3, 7)):
        body.append(random_layer(rng, f"l{i}"))
        if isinstance(body[-1], L.AffineLayer) and rng.random() < 0.5:
            body.append(rng.choice([L.TanhLayer, L.ReluLayer])(f"a{i}", body[-1].dim_out[0]))
    every = [(f"{layer.id}[{i}]", width) for layer in body for i, width in enumerate(layer.dim_out, 1)]

    def pick(options, width):
        return rng.choice([port for port, w in options if w == width][-2:])

    for layer in body:
        for i, width in enumerate(layer.dim_in, 1):
            if layer.id[0] == "a":
                connections.append((ports[-1][0], f"{layer.id}[1]", 0))
            elif (i > 1 or rng.random() < 0.1) and rng.random() < 0.6 and any(w == width for _, w in every):
                connections.append((pick(every, width), f"{layer.id}[{i}]", direction * rng.choice([2, 2, 3, 6])))
            else:
                connections.append((pick(ports, width), f"{layer.id}[{i}]", rng.choice([0, 0, 0, 0, 0, 1, -1])))
        ports += [(f"{layer.id}[{i}]", width) for i, width in enumerate(layer.dim_out, 1)]

    second = rng.choice([L.MSELayer, L.SoftmaxCELayer])("second", 3)
    layers += [*body, top, L.SoftmaxCELayer("ce", 5, compressed=True), second]
    connections += [(pick(ports, 3), "top[1]", 0), (pick(ports, 5), "top[2]", 0), ("top[1]", "ce[1]", 0)]
    connections += [("<input>[4]", "ce[2]", rng.choice([0, 0, 1])), (pick(ports, 3), "second[1]", 0)]
    connections += [("<input>[1]", "second[2]", 0), (rng.choice(every)[0], "<output>[3]", rng.choice([0, 1]))]
    if rng.random() < 0.3:
        layers.append(L.CombinerLayer("mix", 1, [0.7, 0.2] if seed % 200 else [1, 1]))
        connections += [("ce[1]", "mix[1]"), ("second[1]", "mix[2]"), ("mix[1]", "<output>[1]")]
    else:
        connections.append(("ce[1]", "<output>[1]"))
    connections.append(("second[1]", "<output>[2]"))
    return L.GraphLayer("net", layers, connections, dim_in=[3, 5, 1, 1])


def random_batch(steps, streams):
    """Inputs for `random_graph` with rubbish in their padding, and lengths, resets and a loss mask."""
    lengths = torch.randint(0, steps + 3, (streams,)).clamp(max=steps)
    padding = torch.arange(steps)[:, None] >= lengths
    inputs = [torch.randn(steps, streams, width).double() for width in WIDTHS]
    inputs += [torch.randint(classes, (steps, streams)) for classes in (WORDS, 5)]
    for x in inputs:
        x[padding] = torch.nan if x.is_floating_point() else -7
    return inputs, lengths, torch.rand(steps, streams) < 0.2, torch.rand(steps, streams) < 0.85


def stack(*layers, extra_inputs=1):
    """A chain, whose last layer takes `extra_inputs` more of the network's inputs."""
    ports = ["<input>[1]", *(f"{layer.id}[1]" for layer in layers), "<output>[1]"]
    connections = list(pairwise(ports))
    connections += [(f"<input>[{i + 2}]", f"{layers[-1].id}[{i + 2}]") for i in range(extra_inputs)]
    return L.GraphLayer("net", layers, connections)


def dnn(*widths, dropout=0.0):
    layers = []
    for i, (dim_in, dim_out) in enumerate(pairwise(widths)):
        layers.append(L.AffineLayer(f"affine{i}", dim_in, dim_out))
        if i < len(widths) - 2:
            layers += [
                L.SigmoidLayer(f"sigmoid{i}", dim_out),
                *[L.DropoutLayer(f"drop{i}", dim_out, dropout)] * (dropout > 0),
            ]
    return stack(*layers, L.SoftmaxCELayer("ce", widths[-1], compressed=True))


def weights_of(net):
    return {id: param.trans for id, param in net.get_params().items()}
