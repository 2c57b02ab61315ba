"""Reads the results that PaddlePaddle computed, from paddle/*.jsonl of the data folder."""

import functools
import json
from dataclasses import dataclass

import torch


@dataclass
class Case:
    op: str
    attrs: dict
    offsets: torch.Tensor | None
    inputs: dict  # Leaves that require grad.
    outputs: dict
    output_grad: torch.Tensor | None
    input_grads: dict
    label_offsets: torch.Tensor | None

    def check(self, result, name, tolerance=None):
        """Compares `result` with Paddle's output `name`, and the gradients that it gives the inputs."""
        tolerance = tolerance or (1e-9 if result.dtype == torch.float64 else 1e-5)
        close = functools.partial(
            torch.testing.assert_close, rtol=tolerance, atol=tolerance, msg=lambda m: f"{self.op} {self.attrs}: {m}"
        )
        close(result, self.outputs[name])
        if self.input_grads:
            grads = torch.autograd.grad(result, [self.inputs[key] for key in self.input_grads], self.output_grad)
            close(dict(zip(self.input_grads, grads, strict=True)), self.input_grads)


@functools.cache
def _read(data, file="cases"):
    return [json.loads(line) for line in (data / "paddle" / f"{file}.jsonl").read_text().splitlines()]


def op_names(data):
    return {raw["op"] for raw in _read(data)}


def cases(data, op, device, file="cases"):
    found = [_case(raw, device) for raw in _read(data, file) if raw["op"] == op]
    assert found, f"no case of {op}"
    return found


def _case(raw, device):
    tensor = functools.partial(torch.tensor, dtype=getattr(torch, raw["dtype"]), device=device)
    return Case(
        raw["op"],
        raw["attrs"],
        raw["offsets"] and torch.tensor(raw["offsets"], device=device),
        {key: tensor(value, requires_grad=True) for key, value in raw["inputs"].items()},
        {key: tensor(value) for key, value in raw["outputs"].items()},
        tensor(raw["output_grad"]) if "output_grad" in raw else None,
        {key: tensor(value) for key, value in raw.get("input_grads", {}).items()},
        torch.tensor(raw["label_offsets"], device=device) if "label_offsets" in raw else None,
    )
