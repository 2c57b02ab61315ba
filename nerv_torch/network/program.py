"""A graph made ready to run: flattened, scheduled, its layers bound and its values given memory."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ..layers import Context, DropoutLayer, Layer, LossLayer, Param
from ..ops import bare
from .flat import Value, flatten, mark_ids, remove_copies, remove_losses
from .fusions import drop_in_place, fold_activation_gradients, fold_activations
from .naming import parameter_ids
from .schedule import look_ahead, schedule
from .shift import Shift


class Program:
    """What all the plans of one network share."""

    def __init__(
        self, root: Layer, params: Mapping[str, Param] | None, context: Context, predict: bool, fusions: Collection[str]
    ) -> None:
        self.context = context
        self.graph = graph = flatten(root)
        schedule(graph.nodes)  # refuses a bad cycle while the error can still name every layer on it
        ids = parameter_ids(graph, params if isinstance(params, Mapping) else ())
        remove_copies(graph)
        if predict:
            remove_losses(graph)
        mark_ids(graph)

        losses = graph.losses()
        context.guard = self.step_losses = torch.zeros(max(len(losses), 1), dtype=torch.float64, device=context.device)
        self.layers: dict[str, Layer] = {}
        for node in graph.nodes:
            if node.layer:
                self.layers[node.name] = node.layer = self._bound(node.layer, ids[node.name], params)
                if isinstance(node.layer, DropoutLayer):
                    node.layer.stream_name = node.name
                if isinstance(node.layer, LossLayer):
                    node.layer.step_loss = self.step_losses.narrow(0, losses.index(node), 1)
        if "activation" in fusions:
            fold_activations(graph)
            fold_activation_gradients(graph)

        self.objective = graph.objective()
        # Its terms that are computed from losses. A loss layer keeps the total of its own.
        self.weighted = [value for value in self.objective if value.producer not in losses]
        self.weighted_totals, self._unread_loss = self.step_losses.new_zeros(3), self.step_losses.new_zeros(1)

        self.stages = schedule(graph.nodes)
        self.look_ahead = look_ahead([node for stage in self.stages for node in stage.nodes])
        readers = graph.readers()
        values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        self.in_place = drop_in_place(graph) if "dropout" in fusions else {}
        self.buffers = {v: self._allocate(v, bool(readers[v])) for v in values if v not in self.in_place}
        self.buffers |= {output: self.buffers[input] for output, input in self.in_place.items()}
        self.shifts = {
            node: Shift(context, node.shift, self.buffers[node.inputs[0]], self.buffers[node.outputs[0]])
            for node in graph.nodes
            if node.shift
        }

    def stream_state(self) -> dict[str, Tensor]:
        """All that carries over from one chunk to the next."""
        state = {f"{name}/{key}": held for name, layer in self.layers.items() for key, held in layer.state.items()}
        return state | {node.name: shift.history for node, shift in self.shifts.items() if node.shift > 0}

    def tally(self, value: Value) -> None:
        """Adds the valid rows of one of the `weighted` values to `weighted_totals`, which are laid out as a loss's."""
        rows = self.buffers[value].sum(1, dtype=self.context.master_dtype)
        bare.tally(rows, None, None, self.context.chunk_mask, self.weighted_totals, self._unread_loss)

    def _bound(self, layer: Layer, ids: dict[str, str], params: Mapping[str, Param] | None) -> Layer:
        """A copy, which keeps this binding when the caller's layer goes on to another use or another network."""
        named, layer.param_ids = layer.param_ids, ids
        try:
            layer.init(params, self.context)
            return copy.copy(layer)
        finally:
            layer.param_ids = named

    def _allocate(self, value: Value, read: bool) -> Tensor:
        context = self.context
        rows = context.chunk_size * context.batch_size
        if value.ids:
            return torch.zeros(rows, 1, dtype=torch.int64, device=context.device)
        if value.producer and isinstance(value.producer.layer, LossLayer) and not read:
            return torch.zeros(rows, value.width, dtype=context.master_dtype, device=context.device)
        return context.zeros(rows, value.width)
