"""The device for any other execution provider, such as CoreML or TensorRT, chosen by name."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from .._vocabulary.errors import DeviceError
from .device import Cpu, Device, on_provider

_SUFFIX = "ExecutionProvider"


class OtherProvider(Device):
    """Tensors pass through host memory between slices, so a run has ended when it returns."""

    is_gpu = True
    cuts_first = True

    def __init__(self, name: str, options: Mapping[str, str]) -> None:
        super().__init__(options)
        offered = {p.removesuffix(_SUFFIX).lower(): p for p in ort.get_available_providers()}
        self.name = name
        if name not in offered:
            raise DeviceError(
                f"device {name!r} is not in this build of ONNX Runtime, which offers "
                f"{', '.join(offered)}; use 'auto' for the best GPU, 'webgpu' with its extra, or "
                "install a build that has it"
            )
        self._provider = offered[name]
        try:
            if "tensorrt" in name:
                ort.preload_dlls()
            self.work_out()
        except Exception as error:
            raise self._not_loaded(error, "install its libraries, or use device='auto'") from None

    @functools.cached_property
    def surveyor(self) -> Device:
        return Cpu({})  # Compiling every node on its own would take minutes.

    def create(self, graph: bytes | Path, options: Any) -> Any:
        providers = [(self._provider, self.options), "CPUExecutionProvider"]
        session = ort.InferenceSession(graph, options, providers, enable_fallback=0)
        return on_provider(session, self._provider)
