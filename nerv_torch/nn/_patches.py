"""Teaches torch's tools our recurrent modules, where they go by a module's class and have no hook for another.

Each patch wraps one function of torch, and changes nothing for a model without our modules. If a release of torch
drops that function, only its tool is affected.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..ops import _torch_private as private
from ..ops import recurrent_traced
from ._classes import change_class, torch_class


@functools.cache
def install(base: type[torch.nn.Module]) -> None:
    """Patches torch for the instances of `base`. Imports Dynamo, so call it when a module is first made."""

    def trace_with_dynamo(original: Callable[..., Any], builder: Any, value: Any) -> Any:
        """Dynamo refuses torch's recurrent classes without `allow_rnn`. Set for good, that would unroll torch's own."""
        config: Any = private.find(private.DYNAMO_CONFIG)
        if not isinstance(value, base) or not hasattr(config, "allow_rnn"):
            return original(builder, value)
        with config.patch(allow_rnn=True):
            return original(builder, value)

    def is_fx_leaf(original: Callable[..., bool], tracer: Any, m: Any, module_qualified_name: str) -> bool:
        return isinstance(m, base) or original(tracer, m, module_qualified_name)

    def script(original: Callable[..., Any], nn_module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        """`__prepare_scriptable__` could return torch's module, but the user's model would then keep that."""
        with _as_torchs(nn_module, base):
            return original(nn_module, *args, **kwargs)

    def choose_for_quantization(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        """The modules that get a qconfig keep torch's class, since no other can be quantized."""
        with _as_torchs(module, base, keep=lambda child: getattr(child, "qconfig", None) is not None):
            return original(module, *args, **kwargs)

    def propagate_qconfig(
        original: Callable[..., Any], module: Any, qconfig_dict: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Naming one of our classes chooses the modules that then have torch's."""
        if qconfig_dict:
            qconfig_dict = {
                getattr(key, "__dict__", {}).get("_torch_class", key): qconfig for key, qconfig in qconfig_dict.items()
            }
        return choose_for_quantization(original, module, qconfig_dict, *args, **kwargs)

    def decompose_for_onnx(
        original: Callable[..., Any], program: Any, decomp_table: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """A program from torch.export already holds our op, which ONNX lacks."""
        if decomp_table is not None and torch.onnx.is_in_onnx_export():
            decomp_table = {**decomp_table, torch.ops.nerv.recurrent.default: recurrent_traced.decompose}
        return original(program, decomp_table, *args, **kwargs)

    private.wrap("torch.export:ExportedProgram.run_decompositions", decompose_for_onnx)
    private.wrap(private.DYNAMO_WRAP_MODULE, trace_with_dynamo)
    private.wrap(private.CREATE_SCRIPT_MODULE, script)
    private.wrap("torch.fx:Tracer.is_leaf_module", is_fx_leaf)
    private.wrap("torch.ao.quantization.quantize:propagate_qconfig_", propagate_qconfig)
    private.wrap(private.PREPARE_FX, choose_for_quantization)


@contextlib.contextmanager
def _as_torchs(model: torch.nn.Module, base: type, keep: Callable[[Any], bool] = lambda _: False) -> Iterator[None]:
    """Lends torch's class to each of our modules that can have it. Those that `keep` chooses at the end retain it."""
    ours: list[Any] = [module for module in model.modules() if isinstance(module, base)]
    changed = [(module, type(module), kind) for module in ours if (kind := torch_class(module)) and not module.extras()]
    try:
        for module, _, kind in changed:
            private.update_flat_weights(module)  # TorchScript copies this cache, which our forward does not refresh.
            change_class(module, kind)
        yield
    finally:
        for module, own, _ in changed:
            if not keep(module):
                module.__class__ = own
