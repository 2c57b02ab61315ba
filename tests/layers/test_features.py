import pytest
import torch
from torch.testing import assert_close

import nerv_torch as nt
from nerv_torch import layers as L
from nerv_torch.layers.features import audio_rows
from nerv_torch.network import Stream

STREAMS = [[70, 1, 39], [], [2, 118]]  # the frames of each stream's sequences
STEPS = 120


def network(layers, device, precision="fp64", streams=3, steps=STEPS, **options):
    graph = L.GraphLayer("net", layers, L.chain(layers))
    return nt.Network(graph, None, streams, steps, device, precision, max_sequences=3, **options)


def sequences():
    for b, counts in enumerate(STREAMS):
        for number, count in enumerate(counts):
            yield slice(sum(counts[:number]), sum(counts[:number]) + count), b


def propagate(net, x):
    reset = torch.zeros(STEPS, 3, dtype=torch.bool)
    for steps, b in sequences():
        reset[steps.start, b] = True
    return net.propagate([x], torch.tensor([sum(counts) for counts in STREAMS]), reset)[0].cpu()


def fbank(rows):
    samples = torch.cat([rows.flatten(), rows.new_zeros(2 * rows.shape[1])])
    return nt.ops.fbank(samples[None], sample_rate=100 * rows.shape[1], num_bins=21)[0][0].clamp(min=0)


def cmvn(x, causal=False, variance=True):
    if causal:
        return torch.stack([cmvn(x[: t + 1], False, variance)[-1] for t in range(len(x))])
    centred = x - x.mean(0)
    return centred / ((centred.square().sum(0) + 1) / (len(x) + 1)).sqrt() if variance else centred


@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        (L.FbankLayer("f", 160, 21), fbank),
        (L.FbankLayer("f", 441, 21), fbank),
        (L.CmvnLayer("c", 21), cmvn),
        (L.CmvnLayer("c", 21, variance=False), lambda x: cmvn(x, variance=False)),
        (L.CmvnLayer("c", 21, causal=True), lambda x: cmvn(x, causal=True)),
    ],
)
def test_each_sequence_is_alone_in_both_passes(device, layer, reference):
    net, x = network([layer], device), (torch.randn(STEPS, 3, layer.dim_in[0]).double() / 4 + 0.1).requires_grad_()
    expected, err = torch.zeros(STEPS, 3, 21, dtype=torch.float64), torch.randn(STEPS, 3, 21).double()
    for place in sequences():
        expected[place] = reference(x[place])
    assert_close(propagate(net, x.detach()), expected)
    assert_close(net.back_propagate([err])[0].cpu(), torch.autograd.grad(expected, x, err)[0])


def test_quiet_audio_survives_bf16_and_silence_is_at_the_floor(device):
    time = torch.arange(STEPS * 160).view(STEPS, 1, 160)
    x = (0.9 * torch.sin(time / 10) + 1e-4 * torch.randn(STEPS, 3, 160)) * torch.tensor([1, 1, 0])[:, None]
    got = propagate(network([L.FbankLayer("f", 160, 21)], device, "bf16"), x)
    assert_close(got[:70, 0], fbank(x[:70, 0]).bfloat16())
    assert not got[:, 2].any()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_stream_gives_the_whole_pass(device, precision):
    layers = [L.FbankLayer("f", 80, 21), L.CmvnLayer("c", 21, causal=True), L.SpecAugmentLayer("s", 21)]
    rows = audio_rows(torch.randn(8011) / 9, 80)
    assert rows.shape == (101, 80)
    stream = Stream(network(layers, device, precision, 1, 16, predict=True))
    features = fbank(rows).to(L.PRECISIONS[precision]).double()
    for _ in range(2):
        pieces = [stream.push([piece])[0] for piece in rows.split([1, 0, 40, 3, 57])] + stream.finish()
        error = 1e-4 if precision == "fp32" else 0.15
        assert_close(torch.cat(pieces).cpu().double(), cmvn(features, causal=True), rtol=0, atol=error)


def test_the_gradient_of_a_chunk_that_goes_on(device):
    net, x = network([L.CmvnLayer("c", 3, causal=True)], device, streams=1, steps=5), torch.randn(10, 3).double()
    err, later = torch.randn(5, 3).double(), x[5:].clone().requires_grad_()
    for chunk in x.split(5):
        net.propagate([chunk])
    (expected,) = torch.autograd.grad(cmvn(torch.cat([x[:5], later]), causal=True)[5:], later, err)
    assert_close(net.back_propagate([err])[0][:, 0].cpu(), expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_spec_augment_masks_each_sequence_within_its_limits(device, precision):
    layer = L.SpecAugmentLayer("s", 21, freq_masks=1, freq_width=6, time_masks=1, time_width=9, time_share=0.1)
    net, ones = network([layer], device, precision), torch.ones(STEPS, 3, 21)
    seen = {number: (set(), set(), set()) for number in range(5)}
    for _ in range(150):
        y = propagate(net, ones)
        for number, place in enumerate(sequences()):
            spans, bands = (torch.nonzero(~y[place].bool().any(axis)).flatten().tolist() for axis in (1, 0))
            assert all(found == list(range(found[0], found[-1] + 1)) for found in (spans, bands) if found)
            assert y[place].float().sum() == (len(y[place]) - len(spans)) * (21 - len(bands))
            for values, new in zip(seen[number], ([len(spans)], [len(bands)], bands), strict=True):
                values.update(new)
    assert [max(spans) for spans, _, _ in seen.values()] == [7, 0, 3, 0, 9]
    assert all((widths, columns) == (set(range(7)), set(range(21))) for _, widths, columns in seen.values())
    assert torch.equal(net.back_propagate([ones])[0].cpu().float(), y.float())
    assert all(propagate(net.eval(), ones)[place].all() for place in sequences())


def test_training_resumes_exactly(device):
    def make():
        layers = [L.FbankLayer("f"), L.CmvnLayer("c", 80), L.SpecAugmentLayer("s", 80), L.AffineLayer("a", 80, 4)]
        layers.append(L.SoftmaxCELayer("ce", 4, True))
        graph = L.GraphLayer("net", layers, [*L.chain(layers), ("<input>[2]", "ce[2]")])
        return nt.Network(graph, None, 2, 30, device, "tf32")

    def train(net):
        losses = []
        for _ in range(4):
            net.train_step(inputs, rule, reset=torch.arange(30)[:, None].expand(30, 2) == 0)
            losses.append(net.outputs[0].clone())
        return torch.stack(losses)

    inputs, rule, first, second = [torch.randn(30, 2, 160), torch.randint(4, (30, 2))], nt.SGD(0.0), make(), make()
    train(first)
    second.load_state_dict(first.state_dict())
    losses = train(first)
    assert torch.equal(train(second), losses)
    assert not torch.equal(losses[-1], losses[-2])  # a replayed step has new masks


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.FbankLayer("f", 1), "'f': the sample rate"),
        (lambda: L.FbankLayer("f", floor=0), "the floor"),
        (lambda: L.SpecAugmentLayer("s", 8, freq_width=9), "freq_width must be a whole number from 0 to 8"),
        (lambda: L.SpecAugmentLayer("s", 8, time_share=2), "time_share"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ValueError, match=message):
        make()
