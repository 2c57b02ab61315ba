"""A plan as text, and its time layer by layer."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .operations import Step
from .plan import Plan
from .program import Program


class LayerTime(NamedTuple):
    """The seconds that the layer `name` takes in the `forward`, `backward` and `update` parts of one step."""

    name: str
    forward: float = 0.0
    backward: float = 0.0
    update: float = 0.0


def layer_times(steps: Sequence[Step], runs: Sequence[Sequence[float]]) -> list[LayerTime]:
    seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for step, samples in zip(steps, zip(*runs, strict=True), strict=True):
        seconds[step.name][step.phase] += statistics.median(samples)
    return [LayerTime(name, **phases) for name, phases in seconds.items()]


def describe(program: Program, plan: Plan) -> list[str]:
    """A line for each node, in forward order."""
    rows = []
    for stage in program.stages:
        if stage.lags is not None:
            title = f"loop {'backwards ' * stage.backwards}over {stage.nodes[0].axis.steps} steps:"
            rows.append((title, "", "", f"not compiled, because {why}" if (why := stage.nodes[0].why_stepped) else ""))
        for node in stage.nodes:
            operation = plan.operations[node]
            notes = [f"applies {name}" + " with its bias" * bool(node.activation) for name in node.folded] + [
                operation.note
            ]
            if node.outputs and node.outputs[0] in program.in_place:
                notes.append("overwrites its input")
            if plan.backward and not operation.wiring.output_grads:
                notes.append("no backward pass")
            elif plan.backward and not node.filled_by and all(grad is None for grad in operation.wiring.input_grads):
                notes.append("no input gradient")
            inputs, outputs = (", ".join(str(value.width) for value in side) for side in (node.inputs, node.outputs))
            if node.outputs and (axis := node.outputs[0].axis) is not node.axis:
                notes.insert(0, f"to the axis {axis.name}")
            kind = type(node.layer).__name__.lstrip("_") if node.layer else "shift"
            name = node.name if stage.lags is None else f"  {node.name}"
            rows.append((name, kind, f"{inputs} -> {outputs}", "; ".join(filter(None, notes))))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
