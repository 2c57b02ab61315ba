import pytest
import torch
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from tests.layers.training import assert_matches_finite_difference

ROWS = 6
BILINEAR = {"in1_features": 3, "in2_features": 2, "out_features": 4}
LAYERS = {
    "activation": lambda: L.ActivationLayer("x", 5, "square"),
    "affine": lambda: L.AffineLayer("x", [3, 4], 5),
    "batch_norm": lambda: L.BatchNormLayer("x", 6, channels=2),
    "bias": lambda: L.BiasLayer("x", 5, frozen=False),
    "block_softmax": lambda: L.BlockSoftmaxLayer("x", 6, [2, 1, 3]),
    "combiner": lambda: L.CombinerLayer("x", 5, [0.5, -2, 1], copies=2),
    "concat": lambda: L.ConcatLayer("x", [2, 3, 1]),
    "context_projection": lambda: L.ContextProjectionLayer("x", 2, -1, 4, trainable_padding=True),
    "conv": lambda: L.ConvLayer("x", 40, [2, 4, -1], 4, [2, 3], stride=[1, 2], padding=[1, 0, 0, 2], groups=2),
    "conv 3-D": lambda: L.ConvLayer("x", 24, [1, 2, 3, 4], 2, 2, padding=1, dilation=[1, 1, 2]),
    "cos_sim": lambda: L.CosSimLayer("x", 5, 2.0),
    "cross_map_norm": lambda: L.CrossMapNormLayer("x", 12, channels=4, size=3, alpha=0.3),
    "dropout": lambda: L.DropoutLayer("x", 5, 0.4),
    "duplicate": lambda: L.DuplicateLayer("x", 5, 3),
    "elem_mul": lambda: L.ElemMulLayer("x", 5),
    "embedding": lambda: L.EmbeddingLayer("x", 1, 5, vocab_size=4),
    "gelu": lambda: L.GeluLayer("x", 5),
    "gru": lambda: L.GRULayer("x", 3, 2),
    "gru reset after, reverse": lambda: L.GRULayer("x", 3, 2, reset_after=True, reverse=True),
    "identity": lambda: L.IdentityLayer("x", 5),
    "layer_norm": lambda: L.LayerNormLayer("x", 5),
    "length_norm": lambda: L.LengthNormLayer("x", 5),
    "lstm": lambda: L.LSTMLayer("x", 3, 2, cell_clip=0.3),
    "lstm deep, both ways": lambda: L.LSTMLayer("x", 3, 2, bidirectional=True, num_layers=2, dropout=0.3),
    "lstm_gate": lambda: L.LSTMGateLayer("x", [5, 3, 5], 5, diagonal=[1, 3]),
    "lstmp": lambda: L.LSTMPLayer("x", 3, 2, cell_dim=4),
    "maxout": lambda: L.MaxoutLayer("x", 12, 2, channels=4),
    "module": lambda: L.ModuleLayer("x", torch.nn.Bilinear, [3, 2], options=BILINEAR),
    "mse": lambda: L.MSELayer("x", 5),
    "parametric_relu": lambda: L.ParametricReluLayer("x", 5),
    "pool": lambda: L.PoolLayer("x", 24, [2, 3, 4], 2, stride=1, padding=1),
    "pool 3-D": lambda: L.PoolLayer("x", 24, [1, 2, 3, 4], 2),
    "pool avg": lambda: L.PoolLayer("x", 24, [2, 3, 4], 3, mode="avg", stride=2, padding=1),
    "pool avg 3-D": lambda: L.PoolLayer("x", 24, [1, 2, 3, 4], 2, mode="avg", padding=1),
    "projection": lambda: L.ProjectionLayer("x", 3, 5),
    "relu": lambda: L.ReluLayer("x", 5),
    "rnn": lambda: L.RNNLayer("x", 3, 2),
    "select": lambda: L.SelectLayer("x", 5, [4, 0, 0, 2]),
    "sequence_pool": lambda: L.SequencePoolLayer("x", 5, "sqrt"),
    "sequence_pool max": lambda: L.SequencePoolLayer("x", 5, "max"),
    "sequence_softmax": lambda: L.SequenceSoftmaxLayer("x", 5),
    "sigmoid": lambda: L.SigmoidLayer("x", 5),
    "silu": lambda: L.SiluLayer("x", 5),
    "softmax": lambda: L.SoftmaxLayer("x", 5),
    "softmax_ce": lambda: L.SoftmaxCELayer("x", 5, compressed=True),
    "softmax_ce soft": lambda: L.SoftmaxCELayer("x", 5),
    "softmax_ce smoothed": lambda: L.SoftmaxCELayer("x", 5, compressed=True, label_smoothing=0.2),
    "softmax_ce soft, smoothed": lambda: L.SoftmaxCELayer("x", 5, label_smoothing=0.2),
    "stack": lambda: L.StackLayer("x", 2, 3, stride=1, start=-1),
    "tanh": lambda: L.TanhLayer("x", 5),
    "window": lambda: L.WindowLayer("x", 5, frozen=False),
}


def matrices(widths, device, dtype=torch.float64):
    return [torch.randn(ROWS, width, dtype=dtype, device=device) for width in widths]


@pytest.mark.parametrize("name", LAYERS)
def test_the_backward_pass_matches_finite_differences(name, device):
    layer = LAYERS[name]()
    layer.init(None, L.Context(device, "fp64", batch_size=2))
    input, output = matrices(layer.dim_in, device), matrices(layer.dim_out, device)
    errors, input_errors = matrices(layer.dim_out, device), matrices(layer.dim_in, device)
    for port in layer.id_ports:
        input[port - 1].random_(4)

    def objective():
        for tensor in (*layer.state.values(), layer.context.random.state):
            tensor.zero_()
        layer.propagate(input, output)
        return sum((y * error).sum() for y, error in zip(output, errors, strict=True)).item()

    objective()
    layer.back_propagate(errors, input_errors, input, output)
    pairs = [pair for port, pair in enumerate(zip(input, input_errors, strict=True), 1) if port not in layer.id_ports]
    for value, grad in pairs + [(weight.trans, weight.grad) for weight in layer.weights.values()]:
        for _ in range(3):
            assert_matches_finite_difference(objective, value, grad, rel=1e-6, abs=1e-13)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_alone_takes_transposed_matrices(name, device):
    results = []
    for lay_out in torch.clone, lambda x: x.T.contiguous().T:
        torch.manual_seed(0)
        layer = LAYERS[name]()
        layer.init(None, L.Context(device, "fp64", batch_size=2))
        input, dx, output, dy = (matrices(widths, device) for widths in [layer.dim_in] * 2 + [layer.dim_out] * 2)
        for port in layer.id_ports:
            input[port - 1].random_(4)
        input, dx, output, dy = ([*map(lay_out, side)] for side in (input, dx, output, dy))
        layer.propagate(input, output)
        layer.back_propagate(dy, dx, input, output)
        results.append([output, dx])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", LAYERS)
def test_bf16_stays_near_float64(name, device):
    exact, rounded = (nt.Network(LAYERS[name](), None, 2, 3, device, precision) for precision in ("fp64", "bf16"))
    inputs = [(x.random_(4) if x.dtype == torch.int64 else x.normal_()).clone() for x in rounded.inputs]
    errors = [torch.randn(output.shape).bfloat16() for output in rounded.outputs]
    results = []
    for net in (exact, rounded):
        tensors = [*net.propagate(inputs), *net.back_propagate(errors), *(w.grad for w in net.weights.values())]
        results.append([tensor.double() for tensor in tensors if tensor is not None])
    for wanted, actual in zip(*results, strict=True):
        assert (actual - wanted).norm() <= 0.03 * wanted.norm()


def test_a_layer_alone_takes_matrices_and_follows_the_update_rule(device):
    layer = L.AffineLayer("a", 3, 2)
    x, y, err, dx = matrices([3, 2, 2, 3], device, torch.float32)
    input, output, bp_err, next_bp_err = ([nt.Matrix.wrap(tensor)] for tensor in (x, y, err, dx))
    layer.propagate(input, output)
    w, b = (param.trans.to(device) for param in layer.get_params().values())
    vw = vb = 0
    for _ in range(2):
        layer.propagate(input, output)
        layer.back_propagate(bp_err, next_bp_err, input=input, output=output)
        layer.update(nt.SGD(0.1, 0.9, 0.01, clip=1.5))
        assert_close((y, dx), (x @ w + b, err @ w.T))
        vw, vb = 0.9 * vw + (x.T @ err).clamp(-1.5, 1.5), 0.9 * vb + err.sum(0).clamp(-1.5, 1.5)
        w, b = (w - 0.01 / ROWS * vw) * 0.999, b - 0.01 / ROWS * vb
    assert_close([param.trans for param in layer.get_params().values()], [w.cpu(), b.cpu()])


def test_loss_layers_keep_totals_and_need_no_error(device):
    ce, mse = L.SoftmaxCELayer("ce", 2), L.MSELayer("mse", 2)
    x, target = torch.tensor([[[0.0, 2], [1, 0]], [[0.1, 0.9], [0.3, 0.7]]], device=device)
    loss, dx = torch.empty(2, 1, device=device), torch.empty_like(x)
    for layer, grad in ((ce, x.softmax(1) - target), (mse, x - target)):
        for _ in range(2):
            layer.propagate([x, target], [loss])
        layer.back_propagate([], [dx], [x, target], [loss])
        assert_close(dx, grad)
    assert ce.total_ce == pytest.approx(-2 * (target * x.log_softmax(1)).sum().item())
    assert mse.total_mse == pytest.approx((x - target).square().sum().item())
    assert (ce.total_correct, ce.total_frames, mse.total_frames) == (2, 4, 4)


def test_a_recurrent_layer_alone_carries_its_state(device):
    whole, stepped = L.LSTMLayer("x", 3, 2), L.LSTMLayer("x", 3, 2)
    whole.init(None, L.Context(device, "fp64", batch_size=2))
    x, y, by_steps = matrices([3, 2, 2], device)
    whole.propagate([x], [y])
    for rows, out in zip(x.split(2), by_steps.split(2), strict=True):
        stepped.propagate([rows], [out])
    assert_close(by_steps, y)


def test_writing_an_output_is_seen_by_autograd():
    layer, y = L.TanhLayer("t", 2), torch.zeros(1, 2)
    product = (torch.ones(1, 2, requires_grad=True) * y).sum()
    layer.propagate([torch.ones(1, 2)], [y])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with pytest.raises(RuntimeError, match="requires grad"):
        layer.propagate([y], [torch.zeros(1, 2, requires_grad=True)])


def test_new_parameters_depend_on_the_seed_and_the_id_alone():
    def drawn(id, seed, *others):
        context = L.Context(seed=seed)
        for layer in (*others, affine := L.AffineLayer(id, 30, 20)):
            layer.init(None, context)
        return affine.weights["ltp"].trans

    assert drawn("a", 1).equal(drawn("a", 1, L.AffineLayer("b", 2, 2)))
    assert not drawn("a", 1).equal(drawn("a", 2))
    assert not drawn("a", 1).equal(drawn("b", 1))
    assert drawn("a", 1).abs().max() == pytest.approx((6 / 50) ** 0.5, rel=0.02)


def used_in_a_network():
    nt.Network(layer := L.TanhLayer("t", 2))
    layer.propagate([torch.ones(1, 2)], [torch.ones(1, 2)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L.AffineLayer("a", 0, 2), "widths must be positive"),
        (lambda: L.AffineLayer("a", 2, [2, 2]), "1 output"),
        (lambda: L.AffineLayer("a[1]", 2, 2), "id is a name"),
        (lambda: L.AffineLayer("a", 2, 2, frozen=["bias"]).init(), "no slot 'bias'; it has ltp, bp"),
        (lambda: L.LSTMGateLayer("a", [2, 3], 2, diagonal=[2]), "diagonal input 2"),
        (lambda: L.DropoutLayer("d", 2, 1.0), "below 1"),
        (lambda: L.ActivationLayer("a", 2, "mish"), "mish"),
        (lambda: L.RNNLayer("a", 2, 2, activation="gelu").init(), "gelu"),
        (lambda: L.EmbeddingLayer("e", 10, 2, vocab_size=10), "dim_in is 1"),
        (lambda: L.TanhLayer("t", 2).propagate([torch.ones(4, 3)], [torch.ones(4, 2)]), r"cannot map \[\[4, 3\]\]"),
        (used_in_a_network, "belongs to a Network"),
        (lambda: nt.SGD(0.1, momentum=1.0), "momentum < 1"),
        (lambda: nt.SGD(float("nan")), "finite lrate"),
        (lambda: nt.SGD(0.1, clip=0), "positive clip"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call()


def test_a_width_past_the_limit_is_refused_at_once():
    with pytest.raises(ValueError, match="at most 16,777,216, not 3000000000"):
        L.AffineLayer("top", 32, 3_000_000_000)
