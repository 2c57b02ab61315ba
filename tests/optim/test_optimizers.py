"""The rules in a network, against torch.optim and against NERV's formula written out."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import optim
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from tests.network.reference import stack, weights_of


class Signum(optim.Optimizer):
    """A user's own, which counts its steps in Python."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                count = self.state[param]["count"] = self.state[param].get("count", 0) + 1
                param.data.sub_(param.grad.tanh(), alpha=group["lr"] / count)


KINDS = {
    "Adam": (optim.Adam, {"weight_decay": 0.1, "betas": (0.0, 0.9)}),
    "AdamW": (optim.AdamW, {}),
    "amsgrad": (optim.AdamW, {"amsgrad": True}),
    "SGD": (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    **{name: (getattr(optim, name), {}) for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam")},
    **{name: (getattr(optim, name), {}) for name in ("RAdam", "RMSprop", "Rprop")},
    "own": (Signum, {}),
}


def network(device, precision="fp64", **options):
    layers = [L.EmbeddingLayer("table", 1, 5, vocab_size=9, spread=1.0), L.AffineLayer("a", 5, 7), L.TanhLayer("t", 7)]
    layers += [L.LayerNormLayer("norm", 7), L.AffineLayer("b", 7, 3), L.SoftmaxCELayer("ce", 3, compressed=True)]
    return nt.Network(stack(*layers), None, 4, 3, device, precision, **options)


def batch():
    return [torch.randint(9, (3, 4)), torch.randint(3, (3, 4))], torch.tensor([3, *torch.randint(4, (3,))])


def losses_of(w, inputs, lengths):
    ids, labels = (x[torch.arange(3)[:, None] < lengths] for x in inputs)
    hidden = F.layer_norm(
        (w["table_ltp"][ids] @ w["a_ltp"] + w["a_bp"]).tanh(), [7], w["norm_scale"][0], w["norm_bp"][0]
    )
    return F.cross_entropy(hidden @ w["b_ltp"] + w["b_bp"], labels, reduction="none")


def leaves(net):
    return {id: weight.clone().requires_grad_() for id, weight in weights_of(net).items()}


def snapshot(net):
    return {name: tensor.to("cpu", copy=True) for name, tensor in net.state_dict().items() if "totals" not in name}


@pytest.mark.parametrize("fused", [True, False], ids=["train_step", "in turn"])
@pytest.mark.parametrize("name", KINDS)
def test_any_optimiser_follows_torch_with_clipping_and_changing_rates(device, name, fused):
    (kind, options), net = KINDS[name], network(device)
    w, rule = leaves(net), nt.Optimizer(kind, 0.03, clip_norm=0.9, rates={"a_*": 0.5, "a_bp": 2}, **options)
    factors = [{"a_ltp": 0.5, "a_bp": 2}.get(id, 1) for id in w]
    optimizer = kind([{"params": [weight]} for weight in w.values()], lr=0.03, **options)
    for step in range(7):
        inputs, lengths = batch()
        rule.lr = 0.03 / (1 + step)
        for group, factor in zip(optimizer.param_groups, factors, strict=True):
            group["lr"] = rule.lr * factor
        optimizer.zero_grad()
        losses_of(w, inputs, lengths).mean().backward()
        torch.nn.utils.clip_grad_norm_(w.values(), 0.9)
        optimizer.step()
        if fused:
            net.train_step(inputs, rule, lengths)
        else:
            net.propagate(inputs, lengths)
            net.back_propagate()
            net.update(rule)
    # On a GPU, torch's capturable forms hold their rates and step counts in float32.
    tolerance = 1e-10 if device == "cpu" or name in ("Adam", "AdamW") else 1e-5
    assert_close(weights_of(net), w, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop", "Adagrad"])
def test_a_step_that_is_not_finite_changes_nothing(device, name):
    graph = stack(L.AffineLayer("a", 3, 2), L.MSELayer("mse", 2))
    net, clean = (nt.Network(graph, None, 4, 1, device) for _ in range(2))
    rule = nt.Optimizer(KINDS[name][0], 0.1, **KINDS[name][1])
    for _ in range(4):
        x, y = torch.randn(4, 3), torch.randn(4, 2)
        net.train_step([x * torch.inf, y], rule)
        net.train_step([x, y], rule)
        clean.train_step([x, y], rule)
    assert_close(snapshot(net), snapshot(clean), rtol=0, atol=0)
    assert net.gradients_finite()


@pytest.mark.parametrize("rule", [nt.SGD(0.1, clip_norm=1.0), nt.Optimizer(optim.Adam), nt.Optimizer(optim.RMSprop)])
def test_a_gradient_that_is_not_finite_skips_the_step_and_is_reported(device, rule):
    graph = stack(L.AffineLayer("a", 3, 2), L.ActivationLayer("root", 2, "sqrt"), L.MSELayer("mse", 2))
    net = nt.Network(graph, None, 4, 1, device)
    before = weights_of(net)
    with pytest.warns(RuntimeWarning, match="that step was skipped"):  # noqa: PT031
        for _ in range(3):
            net.train_step([torch.zeros(4, 3), torch.ones(4, 2)], rule)
        net.totals()
    assert_close({id: weight.trans.cpu() for id, weight in net.weights.items()}, before, check_dtype=False)


def test_accumulation_steps_on_the_mean_over_all_its_rows_and_the_average_follows(device):
    net, rule = network(device), nt.Optimizer(optim.AdamW, 0.02, accumulate=3, average=0.6)
    w, mean = leaves(net), None
    optimizer = optim.AdamW(w.values(), 0.02)
    for step in range(1, 6):
        batches = [batch() for _ in range(3)]
        optimizer.zero_grad()
        torch.cat([losses_of(w, *each) for each in batches]).mean().backward()
        optimizer.step()
        mean = {id: w[id].detach().clone() if step == 1 else mean[id].lerp(w[id], max(0.4, 1 / step)) for id in w}
        for inputs, lengths in batches:
            net.train_step(inputs, rule, lengths)
    with net.averaged():
        assert_close(weights_of(net), mean)
    assert_close(weights_of(net), w)


@pytest.mark.parametrize(("clip_norm", "accumulate"), [(None, 1), (0.5, 1), (0.5, 2)])
def test_nervs_rule_with_rates_clipping_and_accumulation(device, clip_norm, accumulate):
    params = network("cpu").get_params()
    params["b_bp"].rate = 0.25
    net = nt.Network(network("cpu")._graph, params, 4, 3, device, "fp64")
    rule = nt.SGD(0.2, 0.5, 0.01, clip_norm=clip_norm, accumulate=accumulate, rates={"b_*": 2, "table_ltp": 0})
    w, velocity = leaves(net), dict.fromkeys(params, 0)
    for _ in range(4):
        batches = [batch() for _ in range(accumulate)]
        grads = torch.autograd.grad(sum(losses_of(w, *each).sum() for each in batches), list(w.values()))
        rows, norm = 4 * accumulate, torch.cat([grad.flatten() for grad in grads]).norm()
        scale = min(1, clip_norm * rows / (norm + 1e-6)) if clip_norm else 1
        for id, grad in zip(params, grads, strict=True):
            lrate, velocity[id] = (
                0.2 * {"b_ltp": 2, "b_bp": 0.5, "table_ltp": 0}.get(id, 1),
                0.5 * velocity[id] + scale * grad,
            )
            keep = 1 - lrate * 0.01 * id.endswith("ltp")
            w[id] = ((w[id] - lrate * 0.5 / rows * velocity[id]) * keep).detach().requires_grad_()
        for inputs, lengths in batches:
            net.train_step(inputs, rule, lengths)
    assert_close(weights_of(net), w)
    assert ("update in one pass" in net.describe()) == (clip_norm is None)


RULES = {
    "SGD": nt.SGD(0.1, 0.9, clip_norm=1.0, accumulate=2, average=0.9),
    "AdamW": nt.Optimizer(optim.AdamW, 0.01, clip_norm=1.0, accumulate=2, average=0.9),
    "NAdam": nt.Optimizer(optim.NAdam, 0.01),
    "Adagrad": nt.Optimizer(optim.Adagrad, 0.01),
    "own": nt.Optimizer(Signum),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", RULES)
def test_a_loaded_state_goes_on_with_the_same_bits(device, name, precision):
    rule, batches = RULES[name], [batch() for _ in range(11)]
    first, fresh, used = (network(device, precision, seed=seed) for seed in range(3))
    untrained = {name: tensor.clone() for name, tensor in first.state_dict().items()}
    for inputs, lengths in batches[:5]:
        first.train_step(inputs, rule, lengths)
        used.train_step(inputs, rule, lengths)
    twin = copy.deepcopy(first)
    for net in fresh, used:
        net.load_state_dict({name: tensor.cpu() for name, tensor in first.state_dict().items()})
    for net in first, fresh, used, twin:
        for inputs, lengths in batches[5:]:
            net.train_step(inputs, rule, lengths)
        assert_close(snapshot(net), snapshot(first), rtol=0, atol=0)
    used.load_state_dict(untrained)
    for inputs, lengths in batches:
        used.train_step(inputs, rule, lengths)
    assert_close(snapshot(used), snapshot(first), rtol=0, atol=0)


def test_profiling_leaves_the_optimiser_as_it_was(device):
    rule, nets = RULES["NAdam"], [network(device) for _ in range(2)]
    for _ in range(3):
        inputs, lengths = batch()
        times = {time.name: time for time in nets[0].profile(inputs, rule, lengths, repeats=1)}
        assert times["<network>"].update > 0
        for net in nets:
            net.train_step(inputs, rule, lengths)
    assert_close(*map(snapshot, nets), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["NERV", "AdamW", "amsgrad", "SGD", "RMSprop"])
def test_a_replayed_step_with_a_new_rate_does_not_wait(name):
    net, (inputs, lengths) = network("cuda", "bf16"), batch()
    rule = nt.SGD(0.1) if name == "NERV" else nt.Optimizer(KINDS[name][0], 0.01, clip_norm=1.0, **KINDS[name][1])
    arguments = [x.cuda() for x in inputs], rule, lengths.cuda()
    for _ in range(4):
        net.train_step(*arguments)
    assert net.describe().splitlines()[0].endswith("one CUDA graph")
    torch.cuda.set_sync_debug_mode("error")
    try:
        rule.lrate *= 0.5
        net.train_step(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nt.Optimizer(optim.LBFGS), "cannot step on one dense gradient"),
        (lambda: nt.Optimizer(optim.Adam([torch.zeros(1)])), "takes a class"),
        (lambda: nt.Optimizer(optim.Adam, betas=(2.0, 0.5)), "beta"),
        (lambda: nt.Optimizer(optim.Adam, clip_norm=0), "clip_norm must be positive"),
        (lambda: nt.SGD(0.1, accumulate=0), "accumulate must be"),
        (lambda: network("cpu").set_rule(nt.SGD(0.1, rates={"c_*": 2})), r"no trained parameter matches 'c_\*'"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
