"""CUDA: every slice on one stream, with an event to sleep on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from .._vocabulary.errors import DeviceError
from .._vocabulary.messages import DeviceBuffer
from .device import PROBE, PROBE_FEEDS, Device, explain
from .stage import OrtValue

_PROVIDER = "CUDAExecutionProvider"
_REMEDY = (
    "install an NVIDIA driver for CUDA 13 and asyncinfer with the [cuda] extra, "
    "or use device='auto'"
)


class Cuda(Device):
    is_gpu = shares_arena = True

    def __init__(self, index: int, options: Mapping[str, str]) -> None:
        super().__init__(options)
        self.name = f"cuda:{index}"
        self.memory = ("cuda", index)
        self._opened: dict[DeviceBuffer, int] = {}
        try:
            from .._transport.cuda import Driver

            self._driver = Driver(index)
            self._began, self._ended = self._driver.event(), self._driver.event()
            ort.preload_dlls()
            # Each session would otherwise keep an arena as large as its own activations.
            arena = ort.OrtMemoryInfo(
                "Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, index, ort.OrtMemType.DEFAULT
            )
            ort.create_and_register_allocator_v2(_PROVIDER, arena, {}, ort.OrtArenaCfg({}))
            self.session(PROBE, Path(), 1).run(None, PROBE_FEEDS)
        except Exception as error:
            raise DeviceError(
                f"device {self.name!r} does not load: {explain(error).rstrip('.')}; {_REMEDY}"
            ) from None

    @property
    def hardware(self) -> str:
        return repr((super().hardware, self._driver.description))

    def begin(self) -> float:
        self._driver.record(self._began)
        return 0.0

    def finish(self, began: float) -> float:
        self._driver.record(self._ended)
        return self._driver.sleep_until(self._ended, since=self._began)

    def address(self, buffer: DeviceBuffer) -> int:
        if buffer not in self._opened:
            self._opened[buffer] = self._driver.open_shared(buffer)
        return self._opened[buffer]

    def echo(self, source: DeviceBuffer, target: DeviceBuffer) -> bool:
        try:
            self._driver.copy(self.address(target), self.address(source), source.size)
            self._driver.read(self.address(target), 1)
        except DeviceError:
            return False
        return True

    def forget(self, buffers: list[DeviceBuffer]) -> bool:
        for buffer in self._opened.keys() & buffers:
            self._driver.close_shared(self._opened.pop(buffer))
        return True

    def mirror(self, value: Any, buffer: DeviceBuffer) -> None:
        if type(value) is OrtValue:
            address, size = value.data_ptr(), value.tensor_size_in_bytes()
        else:
            address, size = value.ctypes.data, value.nbytes
        self._driver.copy(self.address(buffer), address, min(size, buffer.size))

    def run_options(self) -> Any:
        self.wait_in_runs(options := super().run_options(), False)
        return options

    def wait_in_runs(self, options: Any, waits: bool) -> None:
        key = "disable_synchronize_execution_providers"
        options.add_run_config_entry(key, "0" if waits else "1")

    def create(self, graph: bytes | Path, options: Any) -> Any:
        settings = {
            # An exhaustive search would repeat for each new shape, in the middle of a frame.
            "cudnn_conv_algo_search": "HEURISTIC",
            **self.options,
            "device_id": str(self.memory[1]),
            "user_compute_stream": str(int(self._driver.stream)),
        }
        providers = [(_PROVIDER, settings), "CPUExecutionProvider"]
        session = ort.InferenceSession(graph, options, providers, enable_fallback=0)
        if session.get_providers()[0] != _PROVIDER:
            raise DeviceError(
                "ONNX Runtime fell back to the CPU, so its CUDA libraries are missing"
            )
        return session
