"""The inputs of a graph that are transcripts, and whether an utterance's can be trained on."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..data.reader import Slots, frame_count
from ..layers import Axis, CTCLayer, GraphLayer, LossLayer
from ..model.graph import consumers
from ..network.axes import assign_axes
from ..network.flat import flatten, mark_ids, remove_copies


def token_inputs(graph: GraphLayer, inputs: Sequence[str]) -> list[str]:
    """Those of the graph's `inputs` that a loss reads as transcripts."""
    return [
        slot
        for port, slot in enumerate(inputs, 1)
        if any(isinstance(layer, LossLayer) and number in layer.token_ports for layer, number in consumers(graph, port))
    ]


def transcript_check(graph: GraphLayer, inputs: Sequence[str]) -> Callable[[Slots], str | None] | None:
    """For `survey`: a function that says why CTC cannot spell an utterance's transcript. None without CTC."""
    flat = flatten(graph)
    if not any(isinstance(node.layer, CTCLayer) for node in flat.nodes):
        return None
    remove_copies(flat)
    mark_ids(flat)
    assign_axes(flat, Axis(2, 1, torch.device("cpu")), 1)
    slots = dict(zip(flat.inputs, inputs, strict=True))
    losses = [
        (slots[node.inputs[1]], node.layer.blank, node.axis)
        for node in flat.nodes
        if isinstance(node.layer, CTCLayer) and node.inputs[1] in slots
    ]

    def check(utterance: Slots) -> str | None:
        frames = frame_count(utterance)
        for slot, blank, axis in losses:
            tokens, stride = utterance[slot], axis.stride
            if blank in tokens:
                return f"token {np.argmax(tokens == blank)} of {slot!r} is {blank}, which is the blank"
            needed, rows = len(tokens) + np.count_nonzero(tokens[1:] == tokens[:-1]), -(-frames // stride)
            if needed > rows and not axis.is_regrouped:
                has = f"{frames} frames" + f", which give {rows} at a stride of {stride}" * (stride > 1)
                return f"its transcript is too long: {len(tokens)} tokens need {needed} steps, but it has {has}"
        return None

    return check
