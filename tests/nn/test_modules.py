import pytest
import torch
from torch.testing import assert_close

from nerv_torch import nn, ops
from tests.ops import paddle_reference as reference


def test_ragged_modules_chain_in_a_sequential(device):
    model = torch.nn.Sequential(
        nn.ContextProjection(3, -1, 3, trainable_padding=True),
        torch.nn.Linear(9, 4),
        nn.Activation("softsign"),
        nn.SequenceSoftmax(),
        nn.SequencePool("max"),
    ).to(device, torch.float64)
    table = torch.nn.init.normal_(model[0].padding)
    x, offsets = torch.randn(7, 3).to(table), torch.tensor([0, 2, 2, 7], device=device)
    hidden = torch.nn.functional.softsign(model[1](reference.context_project(x, offsets, -1, 3, table)))
    results = model(ops.to_jagged(x, offsets)), reference.pool(reference.softmax(hidden, offsets), offsets, "max")
    assert_close(*((y, torch.autograd.grad(y.sum(), list(model.parameters()))) for y in results))
    with torch.autocast(device, torch.bfloat16):
        model.float()[0](x.bfloat16(), offsets).sum().backward()
    with pytest.raises(ValueError, match="SequencePool takes a jagged nested tensor"):
        model[-1](x)


def test_channel_modules_chain_in_a_sequential(device):
    model = torch.nn.Sequential(nn.BatchNorm(6), nn.Maxout(2), nn.CrossMapNorm(3, 0.1), nn.Activation("square"))
    x = torch.randn(4, 6, 2, 3, device=device)
    normal = torch.nn.functional.batch_norm(x, None, None, training=True)
    want = torch.nn.functional.local_response_norm(reference.maxout(normal, 2), 3, 0.3).square()
    assert_close(model.to(device)(x), want)
    assert_close(model.state_dict()["0.mean"], 0.1 * x.mean((0, 2, 3)))
    assert_close(torch.compile(model.eval(), fullgraph=True, backend="aot_eager")(x), model(x))


def test_a_jagged_tensor_goes_through_a_recurrent_module(device):
    lstm = nn.LSTM(3, 4, 2, bidirectional=True, device=device, dtype=torch.float64)
    x, offsets = torch.randn(7, 3, dtype=torch.float64, device=device), torch.tensor([0, 2, 7], device=device)
    (y, state), (packed, want) = lstm(ops.to_jagged(x, offsets)), lstm(ops.to_packed(x, offsets))
    assert_close((ops.from_jagged(y), state), (ops.from_packed(packed), want))
