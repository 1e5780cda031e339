"""Any other execution provider, by name: CoreML, TensorRT and so on."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from .._vocabulary.errors import DeviceError
from .device import Cpu, Device, explain
from .probes import WORKOUT, workout_feeds

_SUFFIX = "ExecutionProvider"
_ALIASES = {"directml": "dml"}


class OtherProvider(Device):
    """Tensors pass through host memory between slices, so a run has ended when it returns."""

    is_gpu = True
    cuts_first = True

    def __init__(self, name: str, options: Mapping[str, str]) -> None:
        super().__init__(options)
        offered = {p.removesuffix(_SUFFIX).lower(): p for p in ort.get_available_providers()}
        self.name = name
        self._provider = offered.get(_ALIASES.get(name, name))
        if self._provider is None:
            raise DeviceError(
                f"device {name!r} is not in this build of ONNX Runtime, which offers "
                f"{', '.join(offered)}; use 'auto' for the best GPU, or install a build that has it"
            )
        try:
            if "tensorrt" in name:
                ort.preload_dlls()
            self.create(WORKOUT, self._session_options(1)).run(None, workout_feeds(4))
        except Exception as error:
            raise DeviceError(
                f"device {name!r} does not load: {explain(error)}; install its libraries, "
                "or use device='auto'"
            ) from None

    @functools.cached_property
    def surveyor(self) -> Device:
        return Cpu({})  # Compiling every node on its own would take minutes.

    def create(self, graph: bytes | Path, options: Any) -> Any:
        providers = [(self._provider, self.options), "CPUExecutionProvider"]
        session = ort.InferenceSession(graph, options, providers, enable_fallback=0)
        if session.get_providers()[0] != self._provider:
            raise DeviceError("ONNX Runtime fell back to the CPU")
        return session
