"""The network: a graph bound to a device and a mini-batch shape, and trained without autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import torch
from torch import Tensor

from ..layers import SGD, Context, Layer, LossLayer, Param, ParamRepo, Totals, Weight
from ..layers.padding import padded_shape
from ..ops import raise_faults
from . import report
from .batch import Batch
from .executor import Executor
from .fusions import FUSIONS
from .plan import Plan, updates_itself
from .program import Program

P = ParamSpec("P")
R = TypeVar("R")
WEIGHTED_TOTALS = "totals/<weighted>"  # in the state of a network that computes its objective from its losses
GradientHook = Callable[[Tensor, Tensor], Any]


def _outside_autograd(method: Callable[Concatenate[Network, P], R]) -> Callable[Concatenate[Network, P], R]:
    """Runs a method on the network's device. Buffers made under inference mode could not be written after it."""

    @functools.wraps(method)
    def call(self: Network, /, *args: P.args, **kwargs: P.kwargs) -> R:
        index = self.device.index if self.device.type == "cuda" else -1
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(index):
            return method(self, *args, **kwargs)

    return call


class Network:
    """Runs `graph` on mini-batches of `chunk_size` steps of `batch_size` streams, with its own copy of `params`.

    `seed` draws the parameters that `params` lacks and, unless `dropout_seed` is given, the dropout masks.
    `predict` starts in evaluation mode, drops the losses and their labels, and outputs what each loss would have read.
    It needs `params` to be complete, or None.
    `fuse` is True, False or some of "activation", "dropout", "loss" and "update". On a GPU, `cuda_graph` replays each
    step as one graph, and `overlap` runs weight updates beside the backward pass.
    """

    def __init__(
        self,
        graph: Layer,
        params: Mapping[str, Param] | None = None,
        batch_size: int = 1,
        chunk_size: int = 1,
        device: torch.device | str = "cpu",
        precision: str = "fp32",
        *,
        seed: int = 0,
        dropout_seed: int | None = None,
        predict: bool = False,
        fuse: bool | Collection[str] = True,
        cuda_graph: bool = True,
        overlap: bool = True,
    ) -> None:
        if not isinstance(graph, Layer):
            raise TypeError(f"a Network runs one layer, such as a GraphLayer, not a {type(graph).__name__}")
        if not all(isinstance(size, int) and size > 0 for size in (batch_size, chunk_size)):
            raise ValueError(
                f"batch_size and chunk_size must be positive integers, not {batch_size!r} and {chunk_size!r}"
            )
        self._fusions = frozenset((FUSIONS if fuse else ()) if isinstance(fuse, bool) else fuse)
        if not self._fusions <= set(FUSIONS):
            raise ValueError(f"fuse must be True, False or a list of some of {FUSIONS}, not {fuse!r}")
        self.batch_size, self.chunk_size, self.precision = batch_size, chunk_size, precision

        with torch.inference_mode(False), torch.no_grad():
            self._context = context = Context(
                device, precision, batch_size=batch_size, seed=seed, dropout_seed=dropout_seed
            )
            context.networked = context.padded = True
            context.chunk_size, context.training = chunk_size, not predict
            self._program = program = Program(graph, params, context, predict, self._fusions)
            self._batch = Batch(context, {value.name: program.buffers[value] for value in program.graph.inputs})
            self._pending_losses = torch.zeros_like(program.step_losses)

        if predict and params is not None and (absent := [id for id in context.weights if id not in params]):
            raise ValueError(f"the model has no parameter {', '.join(absent)}")

        self.device = context.device
        self.layers: Mapping[str, Layer] = program.layers
        self.losses = {name: layer for name, layer in self.layers.items() if isinstance(layer, LossLayer)}
        self.weights: Mapping[str, Weight] = context.weights
        self.look_ahead = program.look_ahead
        self.inputs = self._batch.inputs  # fill these and pass them back to save the copy
        self.input_ports = [value.name for value in program.graph.inputs]
        self.outputs = [self._batch.shaped(program.buffers[value]) for value in program.graph.outputs]  # the latest
        self.mask = context.loss_mask  # bool [T * B]: the rows of the latest mini-batch that count in the losses
        self.passes = 0  # counts what spoils the activations of a forward pass

        self._own_updates = [layer for layer in self.layers.values() if updates_itself(layer)]
        self._uncapturable = [
            name for name, layer in self.layers.items() if not layer.capturable or updates_itself(layer)
        ]
        self._executor = Executor(context, graphs=cuda_graph and not self._uncapturable, overlap=overlap)
        self._plans: dict[str, Plan] = {}
        self._differentiable_pass: tuple[int, bool] | None = None  # its number, and whether it was in training mode
        self._hook: GradientHook | None = None
        self._flat_gradient: Tensor | None = None

    # Running

    @property
    def training(self) -> bool:
        return self._context.training

    def train(self, mode: bool = True) -> Self:
        self._context.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    @_outside_autograd
    def propagate(
        self,
        inputs: Sequence[Any],
        lengths: Any = None,
        reset: Any = None,
        mask: Any = None,
        *,
        advance: Any = None,
        differentiable: bool | None = None,
    ) -> list[Tensor]:
        """The outputs, as new tensors with zeros in the padding.

        `lengths` [B] counts each stream's valid steps, `reset` [T, B] marks the first frames of sequences, and `mask`
        [T, B] is False at valid steps that have no label. `advance` [B] keeps the state after that many steps, so that
        the rest serve only as look-ahead. `differentiable`, by default true in training mode, allows `back_propagate`.
        """
        context, program = self._context, self._program
        self._begin(inputs, lengths, reset, mask, advance, self.training if differentiable is None else differentiable)
        forward = functools.partial(self._executor.run, self._plan("forward").forward)
        if context.differentiable:
            forward()
            self._differentiable_pass = self.passes, self.training
        else:
            self._executor.replay(("forward", self.training, advance is None), forward)
        raise_faults()
        return [self._batch.masked(program.buffers[value]) for value in program.graph.outputs]

    @_outside_autograd
    def back_propagate(self, errors: Sequence[Any] | None = None) -> list[Tensor | None]:
        """Adds to the weights' gradients, and returns the inputs' errors (None for ids).

        It differentiates the sum of the losses, or else starts from `errors`: one for each output, or None for zeros.
        """
        if self._differentiable_pass != (self.passes, self.training):
            raise RuntimeError("each back_propagate needs a propagate in training mode just before it")
        plan, batch = self._plan("losses" if errors is None else "outputs"), self._batch
        if errors is not None:
            if not isinstance(errors, list | tuple) or len(errors) != len(plan.output_errors):
                raise ValueError(
                    f"back_propagate takes a list of {len(plan.output_errors)} error(s), one for each output"
                )
            for port, (error, own) in enumerate(zip(errors, plan.output_errors, strict=True), 1):
                if own is not None and error is None:
                    own.zero_()
                elif own is not None:
                    batch.shaped(own).copy_(batch.fitted(error, batch.shaped(own), f"the error of <output>[{port}]"))
                    batch.clear_padding(own)
        self.passes += 1
        self._pending_losses.add_(self._program.step_losses)
        try:
            self._executor.run(plan.backward)
        except BaseException:
            self.zero_grad()  # half a gradient must not reach an update
            raise
        buffers = [self._program.buffers[value] for value in self._program.graph.inputs]
        return [
            batch.masked(sum(parts, torch.zeros_like(own))) if own.is_floating_point() else None
            for own, parts in zip(buffers, plan.input_errors, strict=True)
        ]

    @_outside_autograd
    def update(self, rule: SGD) -> None:
        """Applies the gradients gathered since the last update, unless one of their losses was not finite."""
        self._context.set_rule(rule)
        self.passes += 1
        self._program.step_losses.copy_(self._pending_losses)
        if self._hook:
            self._gather_gradients()
        try:
            self._finish_step(self._plan("forward"), rule)
        finally:
            self.zero_grad()
        self._context.check_gradients(wait=False)

    @_outside_autograd
    def train_step(
        self, inputs: Sequence[Any], rule: SGD, lengths: Any = None, reset: Any = None, mask: Any = None
    ) -> None:
        """`propagate`, `back_propagate` and `update` in training mode, fused, and with no wait for the device."""
        plan = self._plan("step")

        def work() -> None:
            self._executor.run(plan.forward + plan.backward)
            if self._hook:
                self._gather_gradients()
            else:
                self._finish_step(plan, rule)

        with self._whole_step(inputs, rule, lengths, reset, mask):
            self._executor.replay("step", work)
            if self._hook:
                self._finish_step(plan, rule)
        raise_faults()
        self._context.check_gradients(wait=False)

    def zero_grad(self) -> None:
        """Forgets the gradients gathered since the last update."""
        self._forget_gradients()
        self._pending_losses.zero_()

    @property
    def gradient_hook(self) -> GradientHook | None:
        """Called before each update with all the gradients in one vector, and the step's losses. It may change both.

        Summing them over processes gives exact data parallelism. A hook turns off the "update" fusion.
        """
        return self._hook

    @gradient_hook.setter
    def gradient_hook(self, hook: GradientHook | None) -> None:
        if (hook is None) != (self._hook is None):
            self._executor.drop_graphs()
            self._plans.pop("step", None)
        if hook and self._flat_gradient is None:
            self._flat_gradient = self._flatten_gradients()
        self._hook = hook

    # Results and state

    def totals(self) -> dict[str, Totals]:
        """Each loss layer's loss, correct rows and frames since `reset_totals`. Waits for the device."""
        self._context.check_gradients(wait=True)
        return {name: layer.read_totals() for name, layer in self.losses.items()}

    def total_loss(self) -> float:
        """What training minimises, with the losses' weights, summed since `reset_totals`. Waits for the device."""
        program = self._program
        plain = [self.losses[node.name] for node in program.graph.losses() if node.outputs[0] in program.objective]
        return sum(layer.read_totals().loss for layer in plain) + program.weighted_totals[0].item()

    def gradients_finite(self) -> bool:
        """Whether every gradient applied since `reset_totals` was finite. Waits for the device."""
        return not self._context.gradient_flag.item()

    def reset_totals(self) -> None:
        for layer in self.losses.values():
            layer.totals.zero_()
        self._program.weighted_totals.zero_()
        self._context.gradient_flag.zero_()

    @property
    def is_recurrent(self) -> bool:
        """Whether any frame's result depends on other frames of its sequence."""
        return bool(self.look_ahead or self._program.stream_state())

    def reset_state(self) -> None:
        """Starts a new sequence in every stream."""
        for tensor in self._program.stream_state().values():
            tensor.zero_()

    def layer_inputs(self, name: str) -> list[Tensor]:
        """The buffers that a layer reads, [T * B, D]. Their rows outside `mask` mean nothing."""
        for node in self._program.graph.nodes:
            if node.name == name:
                return [self._program.buffers[value] for value in node.inputs]
        raise KeyError(
            f"no layer {name!r} runs by itself; these do: {[node.name for node in self._program.graph.nodes]}"
        )

    def get_params(self) -> ParamRepo:
        """Copies of the parameters, on the host."""
        self._context.check_gradients(wait=True)
        return ParamRepo(weight.to_param() for weight in self.weights.values())

    def set_params(self, params: Mapping[str, Param]) -> None:
        """Overwrites every parameter. The momentum stays."""
        self._overwrite(
            {id: weight.trans for id, weight in self.weights.items()}, {id: params[id].trans for id in params}
        )

    def refresh(self) -> None:
        """Call after writing to the `trans` of `weights`, to bring their low-precision copies in line."""
        self.passes += 1
        for weight in self.weights.values():
            weight.refresh()

    def forward_state(self) -> dict[str, Tensor]:
        """The part of `state_dict` that a forward pass changes."""
        state = {f"weight/{id}": weight.trans for id, weight in self.weights.items() if weight.statistic}
        state |= {f"state/{name}": tensor for name, tensor in self._program.stream_state().items()}
        if self._program.weighted:
            state[WEIGHTED_TOTALS] = self._program.weighted_totals
        return (
            state
            | {f"totals/{name}": layer.totals for name, layer in self.losses.items()}
            | {"random": self._context.random}
        )

    @_outside_autograd
    def state_dict(self) -> dict[str, Tensor]:
        """All that exact resumption needs, as views of the live tensors.

        The names are `weight/<id>`, `velocity/<id>`, `state/<layer>...`, `totals/<layer>` and `random`.
        """
        state = {f"weight/{id}": weight.trans for id, weight in self.weights.items()}
        state |= {f"velocity/{w.id}": w.velocity for w in self.weights.values() if not (w.frozen or w.sparse)}
        return state | self.forward_state()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copies in place, so captured graphs stay valid."""
        own = self.state_dict()
        if extra := sorted(state.keys() - own.keys()):
            raise ValueError(f"the network has no {', '.join(extra)}")
        self._overwrite(own, state)
        self._context.gradient_flag.zero_()

    # Reports

    @_outside_autograd
    def describe(self) -> str:
        """The plan of a training step, or of a forward pass if there is no loss, with its fusions."""
        if self._executor.uses_graphs:
            mode = "one CUDA graph" + (" up to the gradient hook" if self._hook else "")
        else:
            mode = "no CUDA graph" + (
                f" ({', '.join(self._uncapturable)} cannot be captured)" * bool(self._uncapturable)
            )
        title = f"{self.chunk_size} step(s) x {self.batch_size} stream(s), {self.precision} on {self.device}, {mode}"
        return "\n".join([title, *report.describe(self._program, self._plan("step" if self.losses else "forward"))])

    @_outside_autograd
    def profile(
        self,
        inputs: Sequence[Any],
        rule: SGD,
        lengths: Any = None,
        reset: Any = None,
        mask: Any = None,
        *,
        repeats: int = 5,
    ) -> list[report.LayerTime]:
        """Each layer's median time in `train_step`, with nothing overlapped. Leaves the network's state as it was."""
        plan = self._plan("step")
        steps = plan.forward + plan.backward + plan.update
        state = {name: tensor.to("cpu", copy=True) for name, tensor in self.state_dict().items()}
        try:
            with self._whole_step(inputs, rule, lengths, reset, mask):
                runs = [self._executor.time(steps) for _ in range(repeats + 1)]
        finally:
            self.load_state_dict(state)
        return report.layer_times(steps, runs[1:])

    def _plan(self, kind: str) -> Plan:
        if kind not in self._plans:
            program = self._program
            if kind == "step":
                plan = Plan(program, "losses", fusions=self._fusions - {"update"} if self._hook else self._fusions)
            elif kind == "forward":
                plan = Plan(program, None)
            else:
                plan = Plan(program, "losses" if kind == "losses" else "outputs", input_errors=True)
            self._plans[kind] = plan
        return self._plans[kind]

    def _begin(
        self, inputs: Sequence[Any], lengths: Any, reset: Any, mask: Any, advance: Any, differentiable: bool
    ) -> None:
        raise_faults()
        self._batch.load(inputs, lengths, reset, mask, advance)
        self._context.differentiable = differentiable
        self.passes += 1

    @contextmanager
    def _whole_step(self, inputs: Sequence[Any], rule: SGD, lengths: Any, reset: Any, mask: Any) -> Iterator[None]:
        """Training mode, for work that starts and ends with no gradient pending."""
        if any(weight.pending for weight in self.weights.values()):
            raise RuntimeError("gradients from back_propagate are waiting; call update or zero_grad first")
        self._context.set_rule(rule)
        self._begin(inputs, lengths, reset, mask, None, True)
        training, self._context.training = self.training, True
        try:
            yield
        finally:
            self._context.training = training
            self._forget_gradients()

    def _trained(self) -> list[Weight]:
        return [weight for weight in self.weights.values() if not weight.frozen]

    def _forget_gradients(self) -> None:
        for weight in self.weights.values():
            weight.pending = False

    def _gather_gradients(self) -> None:
        for weight in self._trained():
            weight.grad  # noqa: B018 (reading it settles it in the flat vector)

    def _finish_step(self, plan: Plan, rule: SGD) -> None:
        if self._hook:
            assert self._flat_gradient is not None
            self._hook(self._flat_gradient, self._program.step_losses)
            for weight in self._trained():
                weight.pending = True  # a replayed graph filled it without running Python
        self._executor.run(plan.update)
        for layer in self._own_updates:
            layer.update(rule)

    @_outside_autograd
    def _flatten_gradients(self) -> Tensor:
        weights, dtype = self._trained(), self._context.master_dtype
        shapes = [padded_shape(*weight.accumulator_shape, dtype) for weight in weights]
        sizes = [rows * columns for rows, columns in shapes]
        flat = torch.zeros(sum(sizes), dtype=dtype, device=self.device)
        for weight, shape, part in zip(weights, shapes, flat.split(sizes), strict=True):
            rows, columns = weight.accumulator_shape
            weight.accumulator = part.view(shape)[:rows, :columns]
        return flat

    @_outside_autograd
    def _overwrite(self, own: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> None:
        for name, tensor in own.items():
            if name not in given:
                raise ValueError(f"{name} is missing")
            if given[name].shape != tensor.shape:
                raise ValueError(f"{name} must be {list(tensor.shape)}, not {list(given[name].shape)}")
        for name, tensor in own.items():
            tensor.copy_(given[name])
        self.refresh()
