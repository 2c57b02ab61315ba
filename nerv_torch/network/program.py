"""A graph made ready to run: flattened, scheduled, its layers bound and its values given axes and memory."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Container, Mapping

import torch
from torch import Tensor

from ..layers import Axis, Context, Layer, LossLayer, Param
from ..layers.ledger import Ledger
from ..ops import bare
from .axes import assign_axes
from .cycles import compile_cycles
from .flat import Node, Value, flatten, mark_ids, remove_copies, remove_losses
from .fusions import (
    drop_in_place,
    fold_activation_gradients,
    fold_activations,
    fold_dropouts,
    fold_into_norms,
    layer_of,
)
from .naming import parameter_ids
from .schedule import look_ahead, schedule
from .shift import Shift


class Program:
    """What all the plans of one network share.

    Args:
        stored: the ids of the parameters that the network was first given, which decide how repeated ids are named.
        shape: the steps and streams of the time axis, the most sequences in a stream, and the most tokens in one.
    """

    def __init__(
        self,
        root: Layer,
        params: Mapping[str, Param] | None,
        stored: Container[str],
        context: Context,
        shape: tuple[int, int, int, int],
        predict: bool,
        fusions: Collection[str],
    ) -> None:
        self.context = context
        self.graph = graph = flatten(root)
        schedule(graph.nodes)  # refuses a bad cycle while the error can still name every layer on it
        ids = parameter_ids(graph, stored)
        remove_copies(graph)
        if predict:
            remove_losses(graph)
        mark_ids(graph)

        losses = graph.losses()
        self.ledger = context.ledger = context.ledger or Ledger([node.name for node in losses], context.device)
        steps, streams, max_sequences, max_tokens = shape
        self.time = Axis(steps, streams, context.device, max_sequences, self.ledger.bad_batch)
        assign_axes(graph, self.time, max_tokens)
        self.loss_axis = losses[0].axis if losses else self.time

        self.layers: dict[str, Layer] = {}
        for node in graph.nodes:
            if node.layer:
                axes = [value.axis for value in node.inputs]
                node.layer.init(params, context.for_layer(node.name, node.axis, axes, ids.get(node.name, {})))
                # A copy keeps this binding when the caller's layer goes on to another use or another network.
                self.layers[node.name] = node.layer = copy.copy(node.layer)
        self.uses = Counter(weight for layer in self.layers.values() for weight in layer.weights.values())
        ordered = [node for stage in schedule(graph.nodes) for node in stage.nodes]
        self.look_ahead = look_ahead(ordered)
        for node in reversed(ordered if predict else []):
            if node.layer:
                node.layer.context.feeds_look_ahead = False
            if look_ahead([node]):
                break
        if "cycle" in fusions or "every_cycle" in fusions:
            compile_cycles(graph, None if "every_cycle" in fusions else "predict" if predict else "train")
        if "activation" in fusions:
            fold_activations(graph)
        if "dropout" in fusions:
            fold_dropouts(graph)
        if "norm" in fusions:
            fold_into_norms(graph)
        if "activation" in fusions:
            fold_activation_gradients(graph)

        self.objective = graph.objective()
        # Its terms that are computed from losses. A loss layer keeps the total of its own.
        self.weighted = [value for value in self.objective if value.producer not in losses]
        self._unread_loss = self.ledger.weighted.new_zeros(1)

        self.stages = schedule(graph.nodes)
        readers = graph.readers()
        values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        self.in_place = drop_in_place(graph) if "dropout" in fusions else {}
        self.buffers = {v: self._allocate(v, readers[v]) for v in values if v not in self.in_place}
        self.buffers |= {output: self.buffers[input] for output, input in self.in_place.items()}
        self.shifts = {
            node: Shift(context.run, node.axis, node.shift, self.buffers[node.inputs[0]], self.buffers[node.outputs[0]])
            for node in graph.nodes
            if node.shift
        }

    def layer_state(self) -> dict[str, Tensor]:
        """What the layers and shifts carry over from one chunk to the next."""
        state = {f"{name}/{key}": held for name, layer in self.layers.items() for key, held in layer.state.items()}
        for node in self.graph.nodes:
            state |= cycle.state if (cycle := layer_of(node, "cycle")) else {}
        return state | {node.name: shift.history for node, shift in self.shifts.items() if node.shift > 0}

    def stream_state(self) -> dict[str, Tensor]:
        """That, and how far each stream is into its sequence."""
        return self.layer_state() | {f"<{axis.name}>/age": axis.age for axis in self.time.family() if axis.tracked}

    def tally(self, value: Value) -> None:
        """Adds the valid rows of one of the `weighted` values to the ledger."""
        rows = self.buffers[value].sum(1, dtype=self.context.master_dtype)
        bare.tally(rows, None, None, value.axis.mask, self.ledger.weighted, self._unread_loss)

    def _allocate(self, value: Value, readers: list[Node]) -> Tensor:
        context, rows = self.context, value.axis.rows
        if value.ids:
            return torch.zeros(rows, value.width, dtype=torch.int64, device=context.device)
        ports = [(node.layer, i) for node in readers for i, read in enumerate(node.inputs, 1) if read is value]
        if not value.producer and ports and all(layer and port in layer.float32_ports for layer, port in ports):
            return context.zeros(rows, value.width, context.master_dtype)
        if value.producer and isinstance(value.producer.layer, LossLayer) and not readers:
            return torch.zeros(rows, value.width, dtype=context.master_dtype, device=context.device)
        return context.zeros(rows, value.width)
