"""Makes and runs ONNX Runtime (ORT) sessions, on the CPU or on a GPU.

A `Device` makes sessions, and a `Stage` runs one. The host never imports this folder, so that ORT
stays out of the application's process.
"""

from collections.abc import Mapping

import onnxruntime as ort

from .._vocabulary.errors import DeviceError
from .device import Cpu, Device
from .other import OtherProvider
from .stage import Stage

__all__ = ["Device", "Stage", "open_device"]


def open_device(name: str, options: Mapping[str, str]) -> Device:
    """Give a device that has been seen to load, or raise DeviceError with the remedy."""
    ort.set_default_logger_severity(4)  # Failures arrive as exceptions.
    kind, _, index = name.lower().removesuffix("executionprovider").partition(":")
    if kind == "cpu":
        return Cpu(options)
    if kind == "cuda":
        from .cuda import Cuda

        return Cuda(int(index or 0), options)
    if kind == "webgpu":
        from .webgpu import WebGpu

        return WebGpu(options)
    if kind != "auto":
        return OtherProvider(kind, options)
    for candidate in ("cuda", "webgpu"):
        try:
            device = open_device(candidate, options)
        except DeviceError:
            continue
        if not device.is_software:
            return device
    return Cpu({})
