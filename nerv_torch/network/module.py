"""A network inside an ordinary PyTorch model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import Axis
from ..ops import bare
from .network import Network


class NetworkModule(nn.Module):
    """A module whose parameters, named by their ids, any torch optimiser can train. Frozen ones are buffers.

    It takes the network's inputs, which may have fewer steps or streams than the network, and returns its output, or a
    tuple if there are several. Recurrent state carries from call to call, and no gradient follows it.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self._names: dict[str, str] = {}
        for id, weight in network.weights.items():
            name = id.replace(".", "_")  # torch allows no dot
            while hasattr(self, name) or (name != id and name in network.weights):
                name += "_"
            self._names[id] = name
            values = weight.trans.clone(memory_format=torch.contiguous_format)
            if weight.frozen:
                self.register_buffer(name, values)
            else:
                self.register_parameter(name, nn.Parameter(values))

    def forward(
        self, *inputs: Tensor, lengths: Tensor | None = None, reset: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        if torch.compiler.is_compiling():  # As a decorator this would load the compiler with the package.
            return torch.compiler.disable(self._run)(inputs, lengths, reset, mask)
        return self._run(inputs, lengths, reset, mask)

    def _run(
        self, inputs: Sequence[Tensor], lengths: Tensor | None, reset: Tensor | None, mask: Tensor | None
    ) -> Tensor | tuple[Tensor, ...]:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            raise RuntimeError(
                "a NetworkModule cannot be exported or traced: its buffers and recurrent state would stay inside the "
                "program. Use the modules of nerv_torch.nn or torch.nn, with the values of its parameters"
            )
        network = self.network
        weights = {id: getattr(self, name) for id, name in self._names.items()}
        for id, tensor in weights.items():
            if tensor.device != network.device:
                raise RuntimeError(f"{id} was moved to {tensor.device}, but its Network was made for {network.device}")
        if len(inputs) != len(network.inputs):
            raise ValueError(f"the network takes {', '.join(network.input_ports)}, not {len(inputs)} inputs")

        full = (network.batch_size,) if network.chunk_size == 1 else (network.chunk_size, network.batch_size)
        frames = [x for x, axis in zip(inputs, network.input_axes, strict=True) if not axis.per_sequence]
        given = tuple(frames[0].shape[: len(full)]) if frames else full
        if given != full:
            if any(x.shape[: len(full)] != given for x in frames) or any(map(int.__gt__, given, full)):
                raise ValueError(
                    f"the inputs must share leading sizes within {list(full)}, not {[list(x.shape) for x in inputs]}"
                )
            steps = given[0] if len(full) == 2 else 1
            lengths = torch.full(given[-1:], steps) if lengths is None else torch.as_tensor(lengths)
            bare.check_lengths(counts := lengths.reshape(-1).long(), steps + 1, torch.empty_like(counts))
            lengths = _grown(lengths.clamp(max=steps), full[-1:])
            inputs = tuple(_grown(x, _leading(axis)) for x, axis in zip(inputs, network.input_axes, strict=True))
            reset, mask = (None if flags is None else _grown(flags.view(given), full) for flags in (reset, mask))

        # The forward pass writes its statistics, so it gets copies, as they were before it.
        statistics = [id for id in weights if network.weights[id].statistic]
        tensors = [tensor.clone() if id in statistics else tensor for id, tensor in weights.items()]
        masks = [None if item is None else torch.as_tensor(item).clone() for item in (lengths, reset, mask)]
        network.train(self.training)
        outputs = _NetworkFunction.apply(network, masks, torch.is_grad_enabled(), *inputs, *tensors)
        for id in statistics:
            weights[id].copy_(network.weights[id].trans)
        if given != full:
            outputs = tuple(_cut(y, axis, given) for y, axis in zip(outputs, network.output_axes, strict=True))
        return outputs[0] if len(outputs) == 1 else outputs


def _leading(axis: Axis) -> tuple[int, ...]:
    return (axis.streams,) if axis.steps == 1 else (axis.steps, axis.streams)


def _cut(output: Tensor, axis: Axis, given: Sequence[int]) -> Tensor:
    """Without the streams, and on the time axis the steps, that were added to fill the batch."""
    if axis.steps == 1:
        return output[: given[-1]]
    return output[: None if axis.parent else given[0], : given[-1]]


def _grown(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor` with zeros added until its first axes have this shape."""
    growth = [full - size for full, size in zip(shape, tensor.shape, strict=False)] + [0] * (tensor.dim() - len(shape))
    return nn.functional.pad(tensor, [side for extra in reversed(growth) for side in (0, extra)])


def _snapshot(network: Network) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in network.forward_state().items()}


def _restore(network: Network, snapshot: Mapping[str, Tensor]) -> None:
    for name, tensor in network.forward_state().items():
        tensor.copy_(snapshot[name])


def _propagate(network: Network, tensors: Sequence[Tensor], masks: Sequence[Any], differentiable: bool) -> list[Tensor]:
    count = len(network.inputs)
    for weight, tensor in zip(network.weights.values(), tensors[count:], strict=True):
        weight.trans.copy_(tensor)
    network.refresh()
    return network.propagate(tensors[:count], *masks, differentiable=differentiable)


class _NetworkFunction(torch.autograd.Function):
    """A network holds the activations of one pass. The backward pass of an earlier one first computes them again."""

    @staticmethod
    def forward(
        ctx: Any, network: Network, masks: Sequence[Any], recording: bool, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        differentiable = recording and any(ctx.needs_input_grad)
        if differentiable:
            ctx.save_for_backward(*tensors)
            ctx.network, ctx.masks, ctx.training, ctx.state = network, masks, network.training, _snapshot(network)
        outputs = _propagate(network, tensors, masks, differentiable)
        ctx.passes = network.passes
        return tuple(output.clone() if output._is_view() else output for output in outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *errors: Tensor) -> tuple[Tensor | None, ...]:
        network, tensors, latest = ctx.network, ctx.saved_tensors, None
        training = network.training
        network.train(ctx.training).zero_grad()
        try:
            if network.passes != ctx.passes:
                latest = _snapshot(network)
                _restore(network, ctx.state)
                _propagate(network, tensors, ctx.masks, True)
            grads = network.back_propagate(errors)
            grads += [None if weight.frozen else weight.grad.clone() for weight in network.weights.values()]
        finally:
            network.train(training).zero_grad()
            if latest is not None:
                _restore(network, latest)
        pairs = zip(grads, tensors, ctx.needs_input_grad[3:], strict=True)
        return (
            None,
            None,
            None,
            *(g.reshape(x.shape).to(x) if needed and g is not None else None for g, x, needed in pairs),
        )
