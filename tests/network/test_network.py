import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from nerv_torch.layers import affine_kernels
from tests.network.reference import dnn, stack, weights_of

RULE = nt.SGD(0.5, 0.9, 1e-3)


def batch(rows=16, width=13, classes=7):
    return [torch.randn(rows, width), torch.randint(classes, (rows,))]


def assert_same_bits(first, second):
    assert_close(first, second, rtol=0, atol=0)


def snapshot(net):
    return {name: tensor.clone() for name, tensor in net.state_dict().items()}


@pytest.mark.parametrize("how", ["step by step", "train_step", "unfused"])
def test_twenty_steps_give_nervs_weights_and_totals(data, device, how):
    params, run = nt.ParamRepo.load(data / "nerv/dnn_init.nerv"), nt.ParamRepo.load(data / "nerv/dnn_run.nerv")
    graph = dnn(13, 24, 24, 7)
    net = nt.Network(graph, params, batch_size=16, chunk_size=1, device=device, fuse=how != "unfused")
    rule = nt.SGD(lrate=0.8, momentum=0.9, wcost=0.001)
    for inputs in zip(run["feats"].trans.split(16), run["labels"].trans.split(16), strict=True):
        if how == "step by step":
            (output,) = net.propagate(inputs)
            error, _ = net.back_propagate()
            net.update(rule)
        else:
            net.train_step(inputs, rule)
            output, error = net.outputs[0], None
    final = nt.ParamRepo.load(data / "nerv/dnn_final.nerv")
    assert_close(weights_of(net), {id: param.trans for id, param in final.items()}, rtol=0, atol=1e-5)
    assert_close(output.cpu(), -run["last_output"].trans, rtol=0, atol=1e-5)
    if error is not None:
        assert_close(error.cpu(), run["last_input_error"].trans, rtol=0, atol=1e-5)
    ce = graph.layers["ce"]
    assert [ce.total_ce, ce.total_correct, ce.total_frames] == pytest.approx(run["totals"].trans[0].tolist(), rel=1e-6)


@pytest.mark.parametrize("one_pass", [True, False])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("tf32", 5e-3), ("bf16", 3e-2)])
def test_each_precision_tracks_float64_and_keeps_its_padding_zero(device, precision, tolerance, one_pass, monkeypatch):
    if not one_pass:
        monkeypatch.setitem(affine_kernels.MOST_UPDATE_ROWS, precision, (0, 0))
        monkeypatch.setitem(affine_kernels.MOST_GEMM_TILES, precision, 0)
    exact = nt.Network(dnn(39, 130, 67, 21), batch_size=50, precision="fp64")
    start = weights_of(exact)
    net = nt.Network(dnn(39, 130, 67, 21), exact.get_params(), 50, device=device, precision=precision)
    for _ in range(5):
        inputs = batch(50, 39, 21)
        exact.train_step(inputs, RULE)
        net.train_step(inputs, RULE)
    for id, wanted in weights_of(exact).items():
        weight = net.weights[id]
        assert weight.trans.dtype == weight.velocity.dtype == torch.float32
        assert (weight.trans.cpu() - wanted).norm() <= tolerance * (wanted - start[id]).norm()
        assert_same_bits(weight.operand, weight.trans.to(weight.operand.dtype))
        for view in (weight.trans, weight.operand, weight.velocity):
            assert view._base.count_nonzero() == view.count_nonzero()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_overlapped_steps_give_the_bits_of_serial_ones(precision):
    """The layers are large enough for their kernels to run side by side, and in fp32 for some updates to come last."""
    graph = dnn(429, 2200, 1024, 1024, 3001)
    nets = [nt.Network(graph, batch_size=256, device="cuda", precision=precision, overlap=on) for on in (False, True)]
    for _ in range(30):
        inputs = batch(256, 429, 3001)
        for net in nets:
            net.train_step(inputs, RULE)
    assert_same_bits(*map(snapshot, nets))


def step(net, inputs, fused):
    if fused:
        return net.train_step(inputs, RULE)
    net.propagate(inputs)
    net.back_propagate()
    net.update(RULE)


@pytest.mark.parametrize("fused", [True, False])
def test_a_bad_label_raises_and_leaves_the_weights_alone(device, fused):
    net = nt.Network(dnn(13, 24, 7), batch_size=16, device=device)
    for good_steps in range(3):
        before = snapshot(net)
        feats, labels = batch()
        labels[3] = 7
        with pytest.raises(RuntimeError, match="7 is outside"):  # noqa: PT012 (a GPU reports it at the next wait)
            step(net, [feats, labels], fused)
            net.totals()
        assert_same_bits(snapshot(net), before)
        for _ in range(good_steps):
            step(net, batch(), fused)
            assert not net.weights["affine0_ltp"].trans.equal(before["weight/affine0_ltp"])
    assert net.totals()["ce"].frames == 48


@pytest.mark.parametrize("fused", [True, False])
def test_a_step_with_a_non_finite_loss_is_skipped_and_spoils_no_later_one(device, fused):
    net, clean = (nt.Network(dnn(13, 21, 7), batch_size=16, device=device) for _ in range(2))
    for _ in range(3):
        inputs = batch()
        step(net, [inputs[0].index_fill(0, torch.tensor(2), torch.nan), inputs[1]], fused)
        step(net, inputs, fused)
        step(clean, inputs, fused)
    assert_same_bits(weights_of(net), weights_of(clean))
    assert np.isnan(net.totals()["ce"].loss)


def test_a_short_batch_ignores_its_padding_and_the_next_batch_is_full_again(device):
    net, short = (nt.Network(dnn(13, 24, 7), batch_size=rows, device=device, precision="fp64") for rows in (16, 10))
    for _ in range(3):
        feats, labels = batch()
        short.train_step([feats[:10], labels[:10]], nt.SGD(0.5, 0.9, batch_size=16))
        feats[10:], labels[10:] = torch.inf, 99
        net.train_step([feats, labels], nt.SGD(0.5, 0.9), lengths=torch.arange(16) < 10)
    assert_close(weights_of(net), weights_of(short))
    net.train_step(batch(), RULE)
    assert net.totals()["ce"].frames == 46


def test_gradients_add_up_until_the_update(device):
    halves, whole = (nt.Network(dnn(13, 24, 7), batch_size=rows, device=device, precision="fp64") for rows in (8, 16))
    inputs = batch()
    for half in zip(*(x.split(8) for x in inputs), strict=True):
        halves.propagate(half)
        halves.back_propagate()
    with pytest.raises(RuntimeError, match="call update or zero_grad"):
        halves.train_step(half, RULE)
    halves.update(nt.SGD(0.5, 0.9, 1e-3, batch_size=16))
    whole.train_step(inputs, RULE)
    assert_close(weights_of(halves), weights_of(whole))


def test_a_hook_sees_one_vector_and_can_change_it(device):
    hooked, plain = (nt.Network(dnn(13, 24, 7), batch_size=16, device=device, precision="fp64") for _ in range(2))
    calls = []

    def double(gradient, losses):
        calls.append((gradient.dim(), losses.item()))
        gradient.mul_(2)

    for step in range(9):
        hooked.gradient_hook = double if 3 <= step < 6 else None
        inputs = batch()
        hooked.train_step(inputs, nt.SGD(0.1))
        plain.train_step(inputs, nt.SGD(0.2 if hooked.gradient_hook else 0.1))
    assert_close(weights_of(hooked), weights_of(plain))
    assert [dims for dims, loss in calls if loss > 0] == [1, 1, 1]


def recurrent_graph():
    layers = [L.AffineLayer("in", [13, 20], 20), L.TanhLayer("tanh", 20), L.DropoutLayer("drop", 20, 0.3)]
    layers += [L.LSTMPLayer("lstm", 20, 12, cell_dim=24), L.AffineLayer("out", 12, 7), L.SoftmaxCELayer("ce", 7, True)]
    chain = ["<input>[1]", *(f"{layer.id}[1]" for layer in layers), "<output>[1]"]
    connections = [*pairwise(chain), ("tanh[1]", "in[2]", 2), ("<input>[2]", "ce[2]")]
    return L.GraphLayer("net", layers, connections)


def chunk():
    return [torch.randn(5, 4, 13), torch.randint(7, (5, 4))], RULE, torch.randint(6, (4,)), torch.rand(5, 4) < 0.1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_loaded_state_continues_with_the_same_bits(device, precision):
    first, second = (nt.Network(recurrent_graph(), None, 4, 5, device, precision, seed=seed) for seed in (1, 2))
    for _ in range(3):
        first.train_step(*chunk())
        second.train_step(*chunk())
    second.load_state_dict({name: tensor.cpu() for name, tensor in first.state_dict().items()})
    for _ in range(2):
        arguments = chunk()
        first.train_step(*arguments)
        second.train_step(*arguments)
    assert_same_bits(first.state_dict(), second.state_dict())
    with pytest.raises(ValueError, match="weight/in_ltp1 is missing"):
        second.load_state_dict({})


@pytest.mark.parametrize("id", ["a", "b"])
def test_a_layer_taken_from_a_network_leaves_its_fusions_behind(id):
    def passes(layer):
        net = nt.Network(layer, params, batch_size=2)
        return net.propagate([torch.ones(2, 3)])[0].clone(), net.back_propagate([torch.ones(2, 3)])[0]

    layers = {"a": L.AffineLayer("a", [3], [3]), "s": L.SigmoidLayer("s", 3), "b": L.AffineLayer("b", [3], [3])}
    ports = ["<input>[1]", "a[1]", "s[1]", "b[1]", "<output>[1]"]
    net = nt.Network(L.GraphLayer("g", list(layers.values()), list(pairwise(ports))), None, batch_size=2)
    params = nt.ParamRepo(weight.to_param() for weight in net.weights.values())
    assert_close(passes(net.layers[id]), passes(layers[id]))


def test_a_deep_copy_trains_on_by_itself(device):
    net = nt.Network(recurrent_graph(), None, 4, 5, device, "bf16")
    for _ in range(3):
        net.train_step(*chunk())
    twin, chunks = copy.deepcopy(net), [chunk() for _ in range(3)]
    for each in (net, twin):
        for arguments in chunks:
            each.train_step(*arguments)
    assert_same_bits(net.state_dict(), twin.state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_one_graph_and_side_streams_give_the_bits_of_plain_launches(precision):
    fast = nt.Network(recurrent_graph(), None, 4, 5, "cuda", precision)
    plain = nt.Network(recurrent_graph(), None, 4, 5, "cuda", precision, cuda_graph=False, overlap=False)
    for step in range(13):
        inputs, _, lengths, reset = chunk()
        masks = (lengths, reset) if step % 4 else ()
        rule = nt.SGD(0.5 / (1 + step // 5), 0.9, 1e-3)
        for net in (fast, plain):
            net.train().train_step(inputs, rule, *masks)
        if step % 3 == 0:
            assert_same_bits(*(net.eval().propagate(inputs, *masks) for net in (fast, plain)))
        assert_same_bits(fast.state_dict(), plain.state_dict())
    assert [graph is not None for graph in fast._executor.graphs.values()] == [True] * 4  # with lengths or not


@pytest.mark.gpu
def test_a_replayed_step_neither_allocates_nor_waits():
    net = nt.Network(recurrent_graph(), None, 4, 5, "cuda", "bf16")
    inputs, rule, lengths, reset = chunk()
    arguments = [x.cuda() for x in inputs], rule, lengths.cuda(), reset.cuda()
    for _ in range(2):
        net.train_step(*arguments)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        net.train_step(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


def test_dropout_draws_a_new_mask_each_step_and_none_in_evaluation(device):
    graph = stack(L.WindowLayer("w", 500, frozen=False), L.DropoutLayer("d", 500, 0.25), L.MSELayer("mse", 500))
    net, ones = nt.Network(graph, batch_size=8, device=device), torch.ones(8, 500)
    masks = []
    for _ in range(4):
        net.train_step([ones, ones], nt.SGD(0.0))
        masks.append(net.layer_inputs("mse")[0].clone())
        assert masks[-1].unique().tolist() == pytest.approx([0, 4 / 3])
    assert all(0.3 < (a != b).float().mean() < 0.45 for a, b in pairwise(masks))
    assert net.eval().propagate([ones, ones])[0].eq(0).all()


@pytest.mark.parametrize("fuse", [True, ["dropout"]])
def test_dropout_in_place_changes_no_result(device, fuse):
    layers = []
    for i, activation in enumerate(["relu", "linear", "tanh"]):
        layers += [
            L.AffineLayer(f"a{i}", 13, 13),
            L.ActivationLayer(f"f{i}", 13, activation),
            L.DropoutLayer(f"d{i}", 13),
        ]
    graph = stack(*layers, L.SoftmaxCELayer("ce", 13, compressed=True))
    fused, plain = (nt.Network(graph, None, 16, 1, device, "fp64", fuse=choice) for choice in (fuse, False))
    for _ in range(3):
        inputs = batch()
        fused.train_step(inputs, RULE)
        plain.train_step(inputs, RULE)
    assert_close(weights_of(fused), weights_of(plain))
    assert_close(fused.eval().propagate(inputs), plain.eval().propagate(inputs))
    assert fused.describe().count("overwrites its input") == 2


def test_inputs_may_be_the_networks_own_buffers_arrays_or_matrices(device):
    net = nt.Network(dnn(13, 24, 7), batch_size=16, device=device).eval()
    feats, labels = batch()
    expected = net.propagate([feats, labels])
    net.propagate(batch())
    for own, given in zip(net.inputs, (feats, labels), strict=True):
        own.copy_(given)
    assert_same_bits(net.propagate(net.inputs), expected)
    assert_same_bits(net.propagate([feats.numpy(), labels.numpy()]), expected)
    column = labels[:, None].float() - 0.01
    assert_same_bits(net.propagate([nt.Matrix.wrap(feats.to(device)), nt.Matrix.wrap(column)]), expected)


def test_class_ids_stay_exact_in_bf16(device):
    graph = stack(L.SoftmaxCELayer("ce", 3001, compressed=True))
    net = nt.Network(graph, batch_size=2, device=device, precision="bf16")
    labels = torch.tensor([2999, 257])
    (loss,) = net.propagate([torch.nn.functional.one_hot(labels, 3001) * 8.0, labels.float()])
    assert_close(loss.cpu(), torch.full((2, 1), float(np.log(3000 + np.exp(8)) - 8)))
    assert net.totals()["ce"].correct == 2


def test_predict_drops_the_loss_and_its_labels(device):
    graph, inputs = dnn(13, 24, 7, dropout=0.5), batch()
    net = nt.Network(graph, batch_size=16, device=device).eval()
    predictor = nt.Network(graph, net.get_params(), 16, device=device, predict=True)
    assert predictor.input_ports == ["<input>[1]"]
    (logits,) = predictor.propagate(inputs[:1])
    expected = torch.nn.functional.cross_entropy(logits.cpu(), inputs[1], reduction="none")
    assert_close(net.propagate(inputs)[0][:, 0].cpu(), expected)


def test_networks_copy_their_parameters_and_share_nothing(device):
    graph = dnn(13, 24, 7)
    params = nt.Network(graph).get_params()
    first, second = (nt.Network(graph, params, 16, device=device) for _ in range(2))
    first.train_step(batch(), RULE)
    assert_same_bits(weights_of(second), {id: param.trans for id, param in params.items()})
    assert (first.totals()["ce"].frames, second.totals()["ce"].frames) == (16, 0)
    second.set_params(first.get_params())
    assert_same_bits(weights_of(second), weights_of(first))


def test_a_network_made_under_inference_mode_can_train(device):
    with torch.inference_mode():
        net = nt.Network(dnn(13, 24, 7), batch_size=16, device=device).eval()
        net.propagate(batch())
    net.train_step(batch(), RULE)
    net.reset_totals()
    net.train_step(batch(), RULE)
    assert net.totals()["ce"].frames == 16


def test_the_profile_covers_each_layer_and_changes_nothing(device):
    net = nt.Network(recurrent_graph(), None, 4, 5, device)
    net.train_step(*chunk())
    before = snapshot(net)
    times = {row.name: row for row in net.profile(*chunk(), repeats=1)}
    assert_same_bits(snapshot(net), before)
    assert times.keys() == {"<network>", "in", "tanh[1]@+2", "drop", "lstm", "out", "ce"}
    assert min(times["lstm"][1:]) > 0


def test_the_printout_names_loops_and_fusions():
    lines = {line.split()[0]: line for line in nt.Network(recurrent_graph(), None, 4, 5).describe().splitlines()}
    assert "over 5 steps" in lines["loop"]
    assert "applies tanh with its bias; gradient, momentum, decay and update in one pass" in lines["in"]
    assert "in one pass" in lines["ce"]
    assert "one pass" not in nt.Network(recurrent_graph(), fuse=False).describe()
    assert "no input gradient" in nt.Network(dnn(13, 24, 7)).describe().splitlines()[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net.propagate(batch()[:1]), r"list of <input>\[1\], <input>\[2\], not 1 inputs"),
        (lambda net: net.propagate(batch()[0]), "not a Tensor"),
        (lambda net: net.propagate(batch(15)), r"<input>\[1\] must be \[16, 13\].*not \[15, 13\]"),
        (lambda net: net.propagate(batch(), lengths=[2] * 16), "between 0 and the chunk size 1"),
        (lambda net: net.propagate(batch(), lengths=[1]), "lengths must be 16 integers"),
        (lambda net: net.propagate(batch(), reset=torch.ones(2, 16)), "reset must be"),
        (lambda net: net.back_propagate(), "needs a propagate in training mode"),
        (lambda net: [net.eval().propagate(batch()), net.back_propagate()], "needs a propagate in training mode"),
        (lambda net: [net.propagate(batch()), net.back_propagate([])], "list of 1 error"),
        (lambda net: nt.Network(dnn(2, 3), precision="fp16"), "precision must be one of"),
        (lambda net: nt.Network(dnn(2, 3), batch_size=0), "positive integers"),
        (lambda net: nt.Network(dnn(2, 3), fuse=["all"]), "fuse must be"),
        (lambda net: nt.Network(dnn(2, 3), net.get_params()), "'affine0_ltp' to be 2 x 3, not 13 x 24"),
        (lambda net: nt.Network(L.TanhLayer("t", 1)).train_step([torch.ones(1, 1)], RULE), "no loss layer"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call(nt.Network(dnn(13, 24, 7), batch_size=16))


def test_recurrent_layers_read_bf16_copies_that_follow_their_float32_masters(device):
    net = nt.Network(recurrent_graph(), None, 4, 5, device, "bf16")
    weights = [net.weights[f"lstm_{slot}"] for slot in ("ltp", "ltp_rec", "ltp_proj")]
    before = [weight.operand.clone() for weight in weights]
    for _ in range(3):
        net.train_step(*chunk())
    for weight, old in zip(weights, before, strict=True):
        assert (weight.trans.dtype, weight.accumulator.dtype) == (torch.float32, torch.float32)
        assert_same_bits(weight.operand, weight.trans.bfloat16())
        assert not weight.operand.equal(old)


def test_arguments_of_the_wrong_kind_are_refused():
    layer = L.AffineLayer("a", 3, 2)
    with pytest.raises(TypeError, match=r"ParamRepo\.load"):
        nt.Network(layer, "model.nerv")
    with pytest.raises(TypeError, match="MatrixParam"):
        nt.Network(layer, {"a_ltp": torch.ones(3, 2)})
    with pytest.raises(TypeError, match="GraphLayer"):
        nt.Network([layer])
    with pytest.raises(TypeError, match="NetworkModule"):
        nt.Network(layer).update(torch.optim.SGD([torch.ones(1)], 0.1))


def test_prediction_draws_no_missing_parameter():
    trained = nt.Network(L.AffineLayer("affine", 3, 2)).get_params()
    with pytest.raises(ValueError, match="no parameter afine_ltp, afine_bp"):
        nt.Network(L.AffineLayer("afine", 3, 2), trained, predict=True)
