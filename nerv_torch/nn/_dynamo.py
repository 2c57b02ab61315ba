"""Lets torch.compile trace our recurrent modules.

Dynamo refuses every instance of torch.nn.LSTM, GRU and RNN unless `torch._dynamo.config.allow_rnn` is set, and ours are
such instances. Setting that flag for good would also make it unroll torch's own modules through time, so it is set only
while Dynamo looks at one of ours.
"""

import functools
from typing import Any

import torch


@functools.cache
def allow_tracing(base: type[torch.nn.Module]) -> None:
    """Exempts the instances of `base` from the refusal. Imports Dynamo, so call it when a module is first made."""
    from torch._dynamo import config
    from torch._dynamo.variables.builder import VariableBuilder

    wrap_module = VariableBuilder.wrap_module

    @functools.wraps(wrap_module)
    def wrap_ours_too(builder: Any, value: Any) -> Any:
        if not isinstance(value, base):
            return wrap_module(builder, value)
        with config.patch(allow_rnn=True):
            return wrap_module(builder, value)

    VariableBuilder.wrap_module = wrap_ours_too  # type: ignore[assignment]
