import copy
import pickle

import pytest
import torch
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

from nerv_torch import nn


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(3, 4, 2)
        self.rest = torch.nn.ModuleList([torch.nn.GRU(4, 4), torch.nn.RNN(4, 2, nonlinearity="relu")])

    def forward(self, x):
        for module in (self.lstm, *self.rest):
            module.flatten_parameters()
            x, _ = module(x)
        return x


def classes(model):
    return [type(module) for module in (model.lstm, *model.rest)]


def test_there_and_back_keeps_parameters_hooks_mode_and_the_optimiser(device):
    model = Model().to(device, torch.float64)
    twin, parameters, calls = copy.deepcopy(model), list(model.parameters()), []
    optimisers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, twin)]
    model.lstm.register_forward_hook(lambda *_: calls.append(1))
    for to, lib in (("nerv", nn), ("nerv", nn), ("torch", torch.nn)):
        assert nn.swap_recurrent(model.eval(), to) is model
        assert classes(model) == [lib.LSTM, lib.GRU, lib.RNN]
        assert not model.lstm.training
        x = torch.randn(5, 2, 3).to(device, torch.float64)
        for m, optimiser in zip((model.train(), twin), optimisers, strict=True):
            optimiser.zero_grad()
            m(x).square().sum().backward()
            optimiser.step()
    assert len(calls) == 3
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_close(model.state_dict(), twin.state_dict())


def test_a_swapped_model_compiles_whole():
    model, x = Model(), torch.randn(5, 2, 3)
    want = model(x)
    assert_close(torch.compile(nn.swap_recurrent(model), backend="eager", fullgraph=True)(x), want)


def test_a_parametrized_module_stays_parametrized():
    module, x = parametrizations.weight_norm(torch.nn.GRU(3, 4), "weight_hh_l0"), torch.randn(5, 2, 3)
    want = module(x)
    assert isinstance(nn.swap_recurrent(module), nn.GRU)
    assert_close(module(x), want)
    parametrize.remove_parametrizations(module, "weight_hh_l0")
    assert type(module) is nn.GRU
    assert_close(module(x), want)


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        (nn.LSTM, {"peepholes": True}),
        (nn.LSTM, {"cell_clip": 3.0}),
        (nn.GRU, {"reset_after": False}),
        (nn.RNN, {"nonlinearity": "sigmoid"}),
    ],
)
def test_an_option_that_torch_lacks_stops_the_whole_swap_back(kind, option):
    model = torch.nn.ModuleDict({"plain": nn.LSTM(3, 4), "special": kind(3, 4, **option)})
    with pytest.raises(ValueError, match=f"special .*{next(iter(option))}"):
        nn.swap_recurrent(model, to="torch")
    assert type(model["plain"]) is nn.LSTM


class Residual(torch.nn.GRU):
    def __init__(self, width):
        super().__init__(width, width)

    def forward(self, x):
        return x + super().forward(x)[0]


def test_a_subclass_that_wraps_forward_is_swapped_copied_and_swapped_back():
    module, x = Residual(3), torch.randn(5, 2, 3)
    want = module(x)
    nn.swap_recurrent(module)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module):
        assert isinstance(twin, Residual)
        assert repr(twin) == "nerv_torch.Residual(3, 3)"
        y = twin(x)
        assert y.grad_fn.next_functions[1][0].name() == "RecurrentStackBackward"
        assert_close(y, want)
        assert type(nn.swap_recurrent(twin, "torch")) is Residual


def drop_weights(self, x):
    self._flat_weights = [torch.nn.functional.dropout(weight) for weight in self._flat_weights]
    return super(type(self), self).forward(x)


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"forward": drop_weights}, "uses _flat_weights"),
        ({"forward": lambda self, x: torch.nn.LSTM.forward(self, x)}, "does not call super"),
        ({"permute_hidden": lambda self, hx, order: hx}, "overrides permute_hidden"),
        ({"cell_clip": 3.0}, "attribute cell_clip"),
    ],
)
def test_a_subclass_that_reaches_into_torchs_module_is_left_alone_with_a_warning(members, reason):
    mine = type("Mine", (torch.nn.LSTM,), members)
    with pytest.warns(UserWarning, match=f"Mine.* left alone: .*{reason}"):
        assert type(nn.swap_recurrent(mine(3, 4))) is mine


def test_a_swap_that_finds_nothing_says_so():
    with pytest.warns(UserWarning, match="found no LSTM, GRU or RNN in LSTMCell"):
        nn.swap_recurrent(torch.nn.LSTMCell(3, 4))


def test_an_unknown_target_is_an_error():
    with pytest.raises(ValueError, match="'cudnn'"):
        nn.swap_recurrent(Model(), to="cudnn")
