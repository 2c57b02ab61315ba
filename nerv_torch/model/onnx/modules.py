"""A wrapped torch module in ONNX, through torch's own exporter."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Sequence

import onnx.compose
import torch
from torch import Tensor

from ...layers import Context, ModuleLayer, ParamRepo
from .builder import INT64, OPSET, Builder


class _Unpadded(torch.nn.Module):
    """Takes and gives `[batch, rows, width]`, with no padding."""

    def __init__(self, layer: ModuleLayer) -> None:
        super().__init__()
        self.caller, self.reads = layer._caller, layer.reads

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        batch, rows = inputs[0].shape[:2]
        mask = torch.ones(batch, rows, dtype=torch.bool, device="cpu")
        if self.reads == "rows":
            result = self.caller([x.flatten(0, 1) for x in inputs], mask.flatten(), None)
        else:
            result = self.caller(inputs, mask, mask.sum(1))
        results = result if isinstance(result, list | tuple) else [result]
        return [y.float().reshape(batch, 1 if self.reads == "pool" else rows, y.shape[-1]) for y in results]


def module(g: Builder, layer: ModuleLayer, params: ParamRepo, inputs: Sequence[str]) -> list[str]:
    """The names of its outputs. Raises ValueError if torch cannot export it for every length."""
    layer.init(params, Context("cpu"))
    examples = tuple(
        torch.zeros(3, 11, dtype=torch.int64, device="cpu")
        if port in layer.id_ports
        else torch.ones(3, 11, width, device="cpu")
        for port, width in enumerate(layer.dim_in, 1)
    )
    sizes = (tuple(dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC) for _ in examples),)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        logging.disable()  # the exporter reports each optional package that it lacks
        try:
            program = torch.export.export(_Unpadded(layer).eval(), examples, dynamic_shapes=sizes)
            exported = torch.onnx.export(program, opset_version=OPSET, dynamo=True, verbose=False)
        except Exception as error:  # the user's own code runs in there
            raise ValueError(f"torch cannot export it: {str(error).strip().splitlines()[0]}") from error
        finally:
            logging.disable(logging.NOTSET)
    assert exported is not None
    model = onnx.compose.add_prefix(exported.model_proto, g.new_name("module") + "/", rename_functions=False)
    for port, (x, declared) in enumerate(zip(inputs, model.graph.input, strict=True), 1):
        g.output(declared.name, g.Cast(g.Squeeze(x, [2]), to=INT64) if port in layer.id_ports else x, 0, ())
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this machine
    g.nodes += model.graph.node
    g.initializers += model.graph.initializer
    return [output.name for output in model.graph.output]
