import pytest
import torch
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from tests.network.reference import stack, weights_of


class MatrixSigmoid(L.Layer):
    """`sigmoid(x1 @ W + x2)`, in NERV's matrix methods."""

    matrices = True

    def slots(self):
        return {"ltp": L.Slot(self.dim_in[0], self.dim_out[0], L.LinearTransParam, spread=0.5)}

    def propagate(self, input, output):
        output[0].copy_from(input[1])
        output[0].mul(input[0], nt.Matrix.wrap(self.weights["ltp"].trans), 1.0, 1.0)
        output[0].sigmoid(output[0])

    def back_propagate(self, bp_err, next_bp_err, input, output):
        weight = self.weights["ltp"]
        next_bp_err[1].sigmoid_grad(bp_err[0], output[0])
        next_bp_err[0].mul(next_bp_err[1], nt.Matrix.wrap(weight.trans), 1.0, 0.0, "N", "T")
        nt.Matrix.wrap(weight.grad).mul(input[0], next_bp_err[1], 1.0, 1.0, "T", "N")


class CapturedSigmoid(MatrixSigmoid):
    capturable = True


@pytest.mark.parametrize("kind", [MatrixSigmoid, CapturedSigmoid])
def test_a_layer_in_matrix_methods_trains_inside_a_cycle(kind, device):
    connections = [("<input>[1]", "in[1]"), ("in[1]", "rnn[2]"), ("rnn[1]", "rnn[1]", 1), ("rnn[1]", "mse[1]")]
    connections += [("<input>[2]", "mse[2]"), ("mse[1]", "<output>[1]")]
    layers = [L.AffineLayer("in", 3, 4), kind("rnn", [4, 4], 4), L.MSELayer("mse", 4)]
    own = nt.Network(L.GraphLayer("net", layers, connections), None, 2, 5, device, "fp64")
    rnn = L.RNNLayer("rnn", 3, 4, params={"ltp": "in_ltp", "bp": "in_bp", "ltp_rec": "rnn_ltp"})
    built_in = nt.Network(stack(rnn, L.MSELayer("mse", 4)), own.get_params(), 2, 5, device, "fp64")
    for _ in range(4):
        arguments = [torch.randn(5, 2, 3), torch.rand(5, 2, 4)], nt.SGD(0.3, 0.5, 0.01), torch.randint(6, (2,))
        own.train_step(*arguments)
        built_in.train_step(*arguments)
    assert_close(weights_of(own), weights_of(built_in))
    assert ("one CUDA graph" in own.describe()) == (device == "cuda" and kind.capturable)


def test_a_layer_that_reads_python_state_is_not_captured(device):
    factors = [1.0]

    class Scaled(L.TanhLayer):
        def propagate(self, input, output):
            torch.mul(input[0], factors[0], out=output[0])

    net = nt.Network(stack(L.AffineLayer("a", 2, 2), Scaled("s", 2), extra_inputs=0), device=device).eval()
    x = torch.ones(1, 2)
    (first,) = net.propagate([x])
    for factors[0] in (2.0, 3.0, 4.0):
        assert_close(net.propagate([x])[0], first * factors[0])
    assert "s cannot be captured" in net.describe()


def test_infinities_that_a_layer_makes_from_padding_reach_no_gradient(device):
    class Reciprocal(L.Layer):
        def propagate(self, input, output):
            torch.reciprocal(input[0], out=output[0])

        def back_propagate(self, bp_err, next_bp_err, input, output):
            torch.div(-bp_err[0], input[0].square(), out=next_bp_err[0])

    for middle in (Reciprocal("r", 3, 3), L.ActivationLayer("r", 3, "reciprocal")):
        graph = stack(L.ProjectionLayer("a", 3, 3), middle, L.AffineLayer("b", 3, 3), L.MSELayer("mse", 3))
        padded, exact = (nt.Network(graph, None, rows, 1, device, "fp64") for rows in (4, 2))
        inputs = [torch.randn(4, 3), torch.randn(4, 3)]
        padded.train_step(inputs, nt.SGD(1e-3, batch_size=2), lengths=[1, 1, 0, 0])
        exact.train_step([x[:2] for x in inputs], nt.SGD(1e-3))
        assert_close(weights_of(padded), weights_of(exact))


def test_a_layers_own_update_is_called_in_place_of_the_networks(device):
    class NonNegative(L.AffineLayer):
        def update(self, rule):
            super().update(rule)
            self.weights["ltp"].trans.clamp_(min=0)

    own, plain = (
        nt.Network(stack(kind("a", 3, 3), L.MSELayer("mse", 3)), None, 2, 1, device)
        for kind in (NonNegative, L.AffineLayer)
    )
    for _ in range(3):
        inputs = [torch.randn(2, 3), torch.randn(2, 3)]
        own.train_step(inputs, nt.SGD(0.1, 0.5))
        plain.train_step(inputs, nt.SGD(0.1, 0.5))
        plain.weights["a_ltp"].trans.clamp_(min=0)
    assert_close(weights_of(own), weights_of(plain))


def test_a_users_loss_layer_is_minimised_and_totalled(device):
    class AbsLoss(L.LossLayer):
        def propagate(self, input, output):
            output[0].copy_((input[0] - input[1]).abs().sum(1, keepdim=True))
            self.tally(output[0])

        def back_propagate(self, bp_err, next_bp_err, input, output):
            torch.mul((input[0] - input[1]).sign(), bp_err[0], out=next_bp_err[0])
            torch.neg(next_bp_err[0], out=next_bp_err[1])

    net = nt.Network(stack(L.BiasLayer("b", 2, frozen=False), AbsLoss("abs", [2, 2], 1)), None, 2, 1, device)
    net.train_step([torch.zeros(2, 2), torch.tensor([[3, -4], [torch.nan, 0]])], nt.SGD(1.0), mask=[True, False])
    assert weights_of(net)["b_bias"].tolist() == [[0.5, -0.5]]
    assert net.totals()["abs"] == (7, 0, 1)


class Returning(L.Layer):
    def propagate(self, input, output):
        return [2 * input[0]]


class Assigning(L.Layer):
    def propagate(self, input, output):
        output[0] = 2 * input[0]


class Scaling(L.Layer):
    def slots(self):
        return {"scale": L.Slot(1, 3, fill=2.0)}

    def propagate(self, input, output):
        return torch.mul(input[0], self.weights["scale"].trans, out=output[0])

    def back_propagate(self, bp_err, next_bp_err, input, output):
        next_bp_err[0][:] = bp_err[0] * self.weights["scale"].trans
        self.weights["scale"].grad += (bp_err[0] * input[0]).sum(0)


class AssigningError(Scaling):
    def back_propagate(self, bp_err, next_bp_err, input, output):
        next_bp_err[0] = bp_err[0]


@pytest.mark.parametrize("kind", [Returning, Assigning, AssigningError])
def test_a_result_that_misses_its_buffer_is_an_error(kind):
    net = nt.Network(stack(kind("own", 3, 3), L.MSELayer("mse", 3)), None, 2)
    with pytest.raises(TypeError, match=r"'own': \w*propagate must write into"):
        net.train_step([torch.ones(2, 3), torch.ones(2, 3)], nt.SGD(0.1))


def test_a_gradient_can_be_added_with_the_operator():
    net = nt.Network(Scaling("own", 3, 3), None, 2)
    for _ in range(2):
        net.propagate([torch.ones(2, 3)])
        net.back_propagate([torch.ones(2, 3)])
    assert net.weights["own_scale"].grad.tolist() == [[4, 4, 4]]


class TwiceAffine(L.AffineLayer):
    """Hands its base class matrices that are not the network's."""

    def propagate(self, input, output):
        super().propagate([(2 * input[0]).contiguous()], output)

    def back_propagate(self, bp_err, next_bp_err, input, output):
        super().back_propagate([bp_err[0].clone()], next_bp_err, [(2 * input[0]).contiguous()], output)


class Halves(L.Layer):
    def slots(self):
        return {"ltp": L.Slot(3, 2, fill=1.0)}

    def propagate(self, input, output):
        output[0][:, 2:] = 7
        self.context.multiply(input[0], self.weights["ltp"].trans, output[0][:, :2])


def test_a_subclass_may_pass_on_tensors_of_its_own():
    own, plain = (nt.Network(stack(k("a", 3, 2), L.MSELayer("mse", 2)), None, 4) for k in (TwiceAffine, L.AffineLayer))
    x, y = torch.randn(4, 3), torch.randn(4, 2)
    own.train_step([x, y], nt.SGD(0.1))
    plain.train_step([2 * x, y], nt.SGD(0.1))
    assert_close(weights_of(own), weights_of(plain))


def test_a_product_into_some_columns_leaves_the_others():
    assert nt.Network(Halves("own", 3, 4)).propagate([torch.ones(1, 3)])[0].tolist() == [[3, 3, 7, 7]]
