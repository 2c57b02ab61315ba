"""The network: a graph bound to a device and a mini-batch shape, and trained without autograd."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

import torch
from torch import Tensor

from ..layers import Context, Layer, LossLayer, Param, ParamRepo, Totals, Weight
from ..ops import raise_faults
from ..optim import SGD, Rule
from . import report
from .batch import Batch, clear_padding, fitted, masked, shaped
from .executor import Executor
from .fusions import FUSIONS, ON_REQUEST
from .learner import STATE, GradientHook, Learner, overwrite
from .plan import Kind, Plan
from .program import Program
from .wiring import updates_itself

P = ParamSpec("P")
R = TypeVar("R")
WEIGHTED_TOTALS = "totals/<weighted>"  # in the state of a network that computes its objective from its losses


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

    Args:
        device: where it runs.
        precision: "fp32", "tf32", "bf16" or "fp64".
        max_sequences: how many sequences a stream may hold in one chunk, if the graph has other axes than time.
        max_tokens: the longest transcript, if the graph has an input on the token axis.
        seed: draws the parameters that `params` lacks and, unless `dropout_seed` is given, the dropout masks.
        predict: starts in evaluation mode, drops the losses and their labels, and outputs each loss's logits in its
            place. `params` must then be complete, or None.
        fuse: True, False, or some of "activation", "cycle", "dropout", "loss", "norm", "update" and "every_cycle".
        cuda_graph: on a GPU, replays each step as one CUDA graph.
        overlap: on a GPU, runs weight updates beside the backward pass.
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
        max_sequences: int = 1,
        max_tokens: int = 1,
        seed: int = 0,
        dropout_seed: int | None = None,
        predict: bool = False,
        fuse: bool | Collection[str] = True,
        cuda_graph: bool = True,
        overlap: bool = True,
    ) -> None:
        if not isinstance(graph, Layer):
            raise TypeError(f"a Network runs one layer, such as a GraphLayer, not a {type(graph).__name__}")
        self._fusions = frozenset((FUSIONS if fuse else ()) if isinstance(fuse, bool) else fuse)
        if not self._fusions <= {*FUSIONS, *ON_REQUEST}:
            raise ValueError(f"fuse must be True, False or a list of some of {FUSIONS + ON_REQUEST}, not {fuse!r}")
        self.precision, self._graph, self._predict = precision, graph, predict
        self._stored = set(params) if isinstance(params, Mapping) else set()
        self._wants_graphs, self._overlap = cuda_graph, overlap

        with torch.inference_mode(False), torch.no_grad():
            self._context = context = Context(device, precision, seed=seed, dropout_seed=dropout_seed)
            context.run.padded, context.training = True, not predict
            self.device = context.device
            self.weights: Mapping[str, Weight] = context.weights
            self._shape(params, (chunk_size, batch_size, max_sequences, max_tokens))
            self._learner = Learner(context)
            self._pending_sums = torch.zeros_like(self._ledger.sums)
        if predict and params is not None and (absent := [id for id in context.weights if id not in params]):
            raise ValueError(f"the model has no parameter {', '.join(absent)}")

    @_outside_autograd
    def reshaped(self, batch_size: int, chunk_size: int, max_sequences: int = 1, max_tokens: int = 1) -> Network:
        """A network that shares everything but the recurrent state with this one, for mini-batches of another shape.

        `batch_size`, `chunk_size`, `max_sequences` and `max_tokens` are as in the constructor.
        """
        other = copy.copy(self)
        other._shape(None, (chunk_size, batch_size, max_sequences, max_tokens))
        return other

    def _shape(self, params: Mapping[str, Param] | None, shape: tuple[int, int, int, int]) -> None:
        """Makes all that depends on the shape of the mini-batch."""
        self.chunk_size, self.batch_size, self.max_sequences, self.max_tokens = shape
        if not all(isinstance(size, int) and size > 0 for size in shape):
            raise ValueError(
                f"batch_size and chunk_size must be positive integers, like max_sequences and max_tokens, not "
                f"{self.batch_size!r} and {self.chunk_size!r}, and {self.max_sequences!r} and {self.max_tokens!r}"
            )
        program = Program(self._graph, params, self._stored, self._context, shape, self._predict, self._fusions)
        self._program, self._ledger, graph = program, program.ledger, program.graph
        self._batch = Batch(program.time, {value: program.buffers[value] for value in graph.inputs})

        self.layers: Mapping[str, Layer] = program.layers
        self.losses = {node.name: cast(LossLayer, node.layer) for node in graph.losses()}
        self.look_ahead = program.look_ahead
        self.inputs = self._batch.inputs  # fill these and pass them back to save the copy
        self.input_ports = [value.name for value in graph.inputs]
        self.outputs = [shaped(program.buffers[value], value.axis) for value in graph.outputs]  # the latest
        self.input_axes, self.output_axes = ([value.axis for value in side] for side in (graph.inputs, graph.outputs))
        self.mask = program.loss_axis.scored  # bool [rows]: those of the latest mini-batch that the first loss counts
        self.passes = 0  # goes up whenever the activations of the latest forward pass become stale

        self._own_updates = [layer for layer in self.layers.values() if updates_itself(layer)]
        self._uncapturable = [
            name for name, layer in self.layers.items() if not layer.capturable or updates_itself(layer)
        ]
        self._draws_from_torch = any(layer.draws == "torch" for layer in self.layers.values())
        self._executor = Executor(self._context, self._wants_graphs and not self._uncapturable, self._overlap)
        self._plans: dict[str, Plan] = {}
        self._version = -1  # the learner's, for which those were made
        self._differentiable_pass: tuple[int, bool] | None = None  # its number, and whether it was in training mode

    # Running

    @property
    def training(self) -> bool:
        """Whether it is in training mode."""
        return self._context.training

    def train(self, mode: bool = True) -> Self:
        """Sets training mode or, if `mode` is False, evaluation mode. Returns the network."""
        self._context.training = mode
        return self

    def eval(self) -> Self:
        """Sets evaluation mode. Returns the network."""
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
        """The forward pass. Returns the outputs, as new tensors with zeros in the padding.

        Args:
            inputs: a tensor for each port: `[T, B, D]` or `[T * B, D]` on the time axis. Ids may leave out `D`.
            lengths: `[B]`, each stream's valid steps.
            reset: `[T, B]`, True at the first frame of each sequence.
            mask: `[T, B]`, False at valid steps that have no label.
            advance: `[B]`, after how many steps to keep the state. The later steps serve only as look-ahead.
            differentiable: allows `back_propagate`. By default it is true in training mode.
        """
        program, recording = self._program, self.training if differentiable is None else differentiable
        self._begin(inputs, lengths, reset, mask, advance, recording)
        forward = functools.partial(self._executor.run, self._plan("forward").forward)
        with self._random_numbers():
            if recording:
                forward()
                self._differentiable_pass = self.passes, self.training
            else:
                self._executor.replay(("forward", self.training, lengths is None, advance is None), forward)
        raise_faults()
        return [masked(program.buffers[value], value.axis) for value in program.graph.outputs]

    @_outside_autograd
    def back_propagate(self, errors: Sequence[Any] | None = None) -> list[Tensor | None]:
        """Adds to the weights' gradients, and returns the inputs' errors (None for ids).

        It differentiates the sum of the losses, or else starts from `errors`: one for each output, or None for zeros.
        """
        if self._differentiable_pass != (self.passes, self.training):
            raise RuntimeError("each back_propagate needs a propagate in training mode just before it")
        plan, ledger = self._plan("losses" if errors is None else "outputs"), self._ledger
        if errors is not None:
            if not isinstance(errors, list | tuple) or len(errors) != len(plan.output_grads):
                raise ValueError(
                    f"back_propagate takes a list of {len(plan.output_grads)} error(s), one for each output"
                )
            outputs = zip(errors, plan.output_grads, self.output_axes, strict=True)
            for port, (error, own, axis) in enumerate(outputs, 1):
                if own is not None and error is None:
                    own.zero_()
                elif own is not None:
                    shaped(own, axis).copy_(fitted(error, shaped(own, axis), axis, f"the error of <output>[{port}]"))
                    clear_padding(own, axis)
            ledger.rows.zero_()  # given errors have the scale that the caller wants
        self.passes += 1
        try:
            self._executor.run(plan.backward)
        except BaseException:
            self.zero_grad()  # half a gradient must not reach an update
            raise
        self._pending_sums.add_(ledger.sums)[:1].add_(ledger.bad_batch)
        buffers = [self._program.buffers[value] for value in self._program.graph.inputs]
        return [
            masked(sum(parts, torch.zeros_like(own)), axis) if own.is_floating_point() else None
            for own, parts, axis in zip(buffers, plan.input_grads, self.input_axes, strict=True)
        ]

    @_outside_autograd
    def update(self, rule: Rule) -> None:
        """Applies `rule` to the gradients gathered since the last update, unless a loss was not finite."""
        self.set_rule(rule)
        self.passes += 1
        plan, learner = self._plan("forward"), self._learner
        self._ledger.sums.copy_(self._pending_sums)
        try:
            learner.settle()
            if learner.is_due():
                self._update(plan, rule, overlap=False)
        finally:
            self._ledger.sums.zero_()
            self.zero_grad()
        learner.updater.warn_if_flagged(wait=False)

    @_outside_autograd
    def train_step(
        self, inputs: Sequence[Any], rule: Rule, lengths: Any = None, reset: Any = None, mask: Any = None
    ) -> None:
        """`propagate(inputs, lengths, reset, mask)`, `back_propagate()` and `update(rule)`, in training mode.

        They are fused into one step, which does not wait for the device.
        """
        learner, executor = self._learner, self._executor

        def work() -> None:
            executor.run(plan.forward + plan.backward)
            if not learner.fusable:
                learner.settle()
            if not interrupted:
                self._update(plan, rule)

        with self._whole_step(inputs, rule, lengths, reset, mask) as plan:
            interrupted = learner.interrupts
            executor.replay(("step", lengths is None, interrupted), work)
            if interrupted and learner.is_due():
                update = functools.partial(self._update, plan, rule)
                executor.replay("update", update) if learner.updater.capturable else update(overlap=False)
        raise_faults()
        learner.updater.warn_if_flagged(wait=False)

    @_outside_autograd
    def set_rule(self, rule: Rule) -> None:
        """Makes the rule's state now, so that `state_dict` has it. A step or an update does this by itself."""
        self._set_rule(rule)

    def _set_rule(self, rule: Rule) -> None:
        if self._own_updates and isinstance(rule, Rule) and not isinstance(rule, SGD):
            raise TypeError(f"{self._own_updates[0]} has an update method of its own, which takes a nerv_torch.SGD")
        self._learner.set_rule(rule, self.batch_size)

    def zero_grad(self) -> None:
        """Forgets the gradients gathered since the last update."""
        self._forget_gradients()
        self._pending_sums.zero_()

    @property
    def gradient_hook(self) -> GradientHook | None:
        """Called before each update with all the gradients in one vector, and the step's losses. It may change both.

        Under an `Optimizer`, the count of rows that their mean divides by follows the losses. Summing both arguments
        over processes gives exact data parallelism. A hook turns off the "update" fusion.
        """
        return self._learner.hook

    @gradient_hook.setter
    def gradient_hook(self, hook: GradientHook | None) -> None:
        self._learner.set_hook(hook)

    # Results and state

    def totals(self) -> dict[str, Totals]:
        """Each loss layer's loss, correct rows and frames since `reset_totals`. Waits for the device."""
        self._learner.updater.warn_if_flagged(wait=True)
        return {name: layer.read_totals() for name, layer in self.losses.items()}

    def total_loss(self) -> float:
        """What training minimises, with the losses' weights, summed since `reset_totals`. Waits for the device."""
        program = self._program
        plain = [self.losses[node.name] for node in program.graph.losses() if node.outputs[0] in program.objective]
        return sum(layer.read_totals().loss for layer in plain) + self._ledger.weighted[0].item()

    def gradients_finite(self) -> bool:
        """Whether every gradient applied since `reset_totals` was finite. Waits for the device."""
        return self._learner.updater.all_finite()

    def reset_totals(self) -> None:
        """Sets the losses' totals to zero, and forgets any steps that were not finite."""
        for layer in self.losses.values():
            layer.totals.zero_()
        self._ledger.weighted.zero_()
        self._learner.clear_flags()

    @property
    def is_recurrent(self) -> bool:
        """Whether any frame's result depends on other frames of its sequence."""
        strided = any(axis.stride > 1 for axis in self._program.time.family())
        return bool(self.look_ahead or strided or self._program.layer_state())

    def reset_state(self) -> None:
        """Starts a new sequence in every stream."""
        for tensor in self._program.stream_state().values():
            tensor.zero_()

    def layer_inputs(self, name: str) -> list[Tensor]:
        """The buffers `[rows, D]` that the layer `name` reads. Rows outside its axis's `mask` mean nothing."""
        for node in self._program.graph.nodes:
            if node.name == name:
                return [self._program.buffers[value] for value in node.inputs]
        raise KeyError(
            f"no layer {name!r} runs by itself; these do: {[node.name for node in self._program.graph.nodes]}"
        )

    def get_params(self) -> ParamRepo:
        """Copies of the parameters, on the host."""
        self._learner.updater.warn_if_flagged(wait=True)
        return ParamRepo(weight.to_param() for weight in self.weights.values())

    @_outside_autograd
    def set_params(self, params: Mapping[str, Param]) -> None:
        """Overwrites every parameter with its value in `params`. The momentum stays."""
        overwrite({id: weight.trans for id, weight in self.weights.items()}, {id: params[id].trans for id in params})
        self.refresh()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[Self]:
        """Within this, the weights are their average, if the rule keeps one. Evaluate and save here; do not train."""
        self._swap_averages()
        try:
            yield self
        finally:
            self._swap_averages()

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
            state[WEIGHTED_TOTALS] = self._ledger.weighted
        if self._draws_from_torch:
            state["torch_random"] = self._context.random.torch_state
        state |= {f"totals/{name}": layer.totals for name, layer in self.losses.items()}
        return state | {"random": self._context.random.state}

    @_outside_autograd
    def state_dict(self) -> dict[str, Tensor]:
        """All that exact resumption needs, as views of the live tensors.

        The names are `weight/<id>`, `velocity/<id>`, `optimizer/...`, `state/...`, `totals/<layer>` and `random`.
        """
        state = {f"weight/{id}": weight.trans for id, weight in self.weights.items()}
        return state | self._learner.state_dict() | self.forward_state()

    @_outside_autograd
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copies in place. An optimiser's state may come before the network has met its rule."""
        own = {f"weight/{id}": weight.trans for id, weight in self.weights.items()} | self.forward_state()
        learned = {name: tensor for name, tensor in state.items() if name.startswith((STATE, "velocity/"))}
        if extra := sorted(state.keys() - own.keys() - learned.keys()):
            raise ValueError(f"the network has no {', '.join(extra)}")
        # The states of version 0.1.0 lack these.
        zeros = {name: torch.zeros_like(own[name]) for name in own if name.endswith(("/age", "/history"))}
        overwrite(own, {**zeros, **state})
        self.refresh()
        self._learner.load_state_dict(learned)
        self._learner.clear_flags()

    # Reports

    @_outside_autograd
    def describe(self) -> str:
        """The plan of a training step, or of a forward pass if there is no loss, with its fusions."""
        learner, mode = self._learner, "one CUDA graph" if self._executor.uses_graphs else "no CUDA graph"
        if self._uncapturable:
            mode += f" ({', '.join(self._uncapturable)} cannot be captured)"
        elif self._executor.uses_graphs and (learner.pauses or not learner.updater.can_be_captured):
            mode += " up to the gradient hook" if learner.hook else " up to the update"
        title = f"{self.chunk_size} step(s) x {self.batch_size} stream(s), {self.precision} on {self.device}, {mode}"
        return "\n".join([title, *report.describe(self._program, self._plan("step" if self.losses else "forward"))])

    @_outside_autograd
    def profile(
        self,
        inputs: Sequence[Any],
        rule: Rule,
        lengths: Any = None,
        reset: Any = None,
        mask: Any = None,
        *,
        repeats: int = 5,
    ) -> list[report.LayerTime]:
        """Each layer's median time over `repeats` runs of `train_step(inputs, rule, lengths, reset, mask)`.

        Nothing is overlapped, and the network's state is left as it was.
        """
        self.set_rule(rule)
        state = {name: tensor.to("cpu", copy=True) for name, tensor in self.state_dict().items()}
        try:
            with self._whole_step(inputs, rule, lengths, reset, mask) as plan:
                steps, runs = plan.forward + plan.backward + plan.update + plan.average, []
                for _ in range(repeats + 1):
                    runs.append(self._executor.time(steps))
                    self._forget_gradients()
        finally:
            self.load_state_dict(state)
        return report.layer_times(steps, runs[1:])

    def _plan(self, kind: Kind) -> Plan:
        program, learner = self._program, self._learner
        if self._version != learner.version:
            self._executor.drop_graphs()
            self._version = learner.version
            self._plans = {kind: plan for kind, plan in self._plans.items() if kind in ("losses", "outputs")}
        if kind not in self._plans:
            self._plans[kind] = Plan(program, learner, kind, self._fusions)
        return self._plans[kind]

    def _begin(
        self, inputs: Sequence[Any], lengths: Any, reset: Any, mask: Any, advance: Any, differentiable: bool
    ) -> None:
        raise_faults()
        self._batch.load(inputs, lengths, reset, mask, advance)
        self._context.run.differentiable, self._context.run.has_lengths = differentiable, lengths is not None
        self.passes += 1

    def _random_numbers(self) -> contextlib.AbstractContextManager[None]:
        drawing = self._draws_from_torch and self.training
        return self._context.random.next_torch_step() if drawing else contextlib.nullcontext()

    @contextlib.contextmanager
    def _whole_step(self, inputs: Sequence[Any], rule: Rule, lengths: Any, reset: Any, mask: Any) -> Iterator[Plan]:
        """Training mode, for work that starts and ends with no gradient pending."""
        if any(weight.pending for weight in self.weights.values()):
            raise RuntimeError("gradients from back_propagate are waiting; call update or zero_grad first")
        self._set_rule(rule)
        plan = self._plan("step")
        self._begin(inputs, lengths, reset, mask, None, True)
        training, self._context.training = self.training, True
        try:
            with self._random_numbers():
                yield plan
        finally:
            self._context.training = training
            self._forget_gradients()

    def _forget_gradients(self) -> None:
        for weight in self.weights.values():
            weight.pending = False

    def _update(self, plan: Plan, rule: Any, *, overlap: bool = True) -> None:
        self._executor.run(plan.update, overlap=overlap)
        for layer in self._own_updates:
            layer.update(rule)
        self._executor.run(plan.average, overlap=overlap)

    @_outside_autograd
    def _swap_averages(self) -> None:
        self._learner.swap_averages()
        self.refresh()
