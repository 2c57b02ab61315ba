"""CUDA streams that nothing else uses. `torch.cuda.Stream` hands out the same 32 in turn, so these are the driver's."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING, as torch's own streams are


def new_stream(device: torch.device, priority: int) -> torch.cuda.Stream:
    """A stream that lasts as long as the process. A lower `priority` runs first."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} failed on {device} with the CUDA driver's error {status}")

    handle, context, stream = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    call("cuDeviceGet", ctypes.byref(handle), device.index)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
    call("cuCtxPushCurrent_v2", context)
    try:
        call("cuStreamCreateWithPriority", ctypes.byref(stream), _NON_BLOCKING, priority)
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(context))
    return torch.cuda.ExternalStream(stream.value, device)
