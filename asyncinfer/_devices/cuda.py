"""The CUDA device, for NVIDIA GPUs.

All sessions run on one CUDA stream, so slices execute in order without the CPU waiting between
them. Inputs are uploaded on a second stream. A thread waits for the GPU by sleeping on an event.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from .._vocabulary.errors import DeviceError
from .._vocabulary.limits import MAX_CUDA_SESSIONS
from .._vocabulary.messages import DeviceBuffer
from .device import Device, on_provider
from .stage import DevicePointer, OrtValue, Uploaded

_PROVIDER = "CUDAExecutionProvider"
_REMEDY = (
    "it needs both an NVIDIA driver for CUDA 13 and asyncinfer's [cuda] extra, "
    "so install what is missing, or use device='auto'"
)


@dataclass
class _Timing:
    began: Any
    ended: Any
    has_ended: bool = False


class Cuda(Device):
    is_gpu = shares_arena = True
    in_flight = 2
    most_sessions = MAX_CUDA_SESSIONS  # Each makes its own cuBLAS and cuDNN handles.
    # ORT frees the page-locked memory of its small uploads only in a run that waits for the GPU.
    waits_every = 256

    def __init__(self, index: int, options: Mapping[str, str]) -> None:
        super().__init__(options)
        self.name = f"cuda:{index}"
        self.memory = ("cuda", index)
        self._opened: dict[DeviceBuffer, int] = {}
        self._timings: deque[_Timing] = deque()
        self._spare: defaultdict[int, deque[int]] = defaultdict(deque)
        """Free GPU buffers for inputs, by size.

        ORT's arena is not used for uploads, as it hands out memory that queued kernels still use.
        """
        try:
            from .._transport.cuda import Driver

            self._driver, self._uploader = Driver(index), Driver(index)
            self._upload_event = self._uploader.event()
            ort.preload_dlls()
            # Each session would otherwise keep an arena as large as its own activations.
            arena = ort.OrtMemoryInfo(
                "Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, index, ort.OrtMemType.DEFAULT
            )
            ort.create_and_register_allocator_v2(_PROVIDER, arena, {}, ort.OrtArenaCfg({}))
            self.work_out()
        except Exception as error:
            remedy = "GPUs are counted from 0" if "INVALID_DEVICE" in str(error) else _REMEDY
            raise self._not_loaded(error, remedy) from None

    @property
    def hardware(self) -> str:
        return repr((super().hardware, self._driver.description))

    def upload(self, values: dict[str, Any]) -> None:
        uploader = self._uploader
        with self.guarded():
            for name, value in values.items():
                if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.size:
                    spare = self._spare[size := 1 << (value.nbytes - 1).bit_length()]
                    try:
                        address = spare.pop()
                    except IndexError:
                        address = uploader.allocate(size)
                    pointer = DevicePointer(address, value.dtype.str, value.shape)
                    values[name] = uploaded = Uploaded(np.require(value, None, "C"), pointer)
                    weakref.finalize(uploaded, spare.append, address)
                    uploader.copy(address, uploaded.array.ctypes.data, value.nbytes)
            uploader.record(self._upload_event)
            uploader.sleep_until(self._upload_event)

    def trim(self) -> None:
        for spare in list(self._spare.values()):
            with suppress(IndexError):
                while True:
                    self._uploader.free(spare.pop())
        super().trim()

    def begin(self) -> _Timing:
        try:
            timing = self._timings.pop()
        except IndexError:
            timing = _Timing(self._driver.event(), self._driver.event())
        timing.has_ended = False
        self._driver.record(timing.began)
        return timing

    def end(self, began: _Timing) -> None:
        if not began.has_ended:
            began.has_ended = True
            self._driver.record(began.ended)

    def finish(self, began: _Timing) -> float:
        self.end(began)
        cost_ms = self._driver.sleep_until(began.ended, since=began.began)
        self._timings.append(began)
        # Otherwise a download from this thread would create a context on GPU 0 as well.
        self._driver.make_current()
        return cost_ms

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
        value = value.array if type(value) is Uploaded else value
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
        return on_provider(session, _PROVIDER)
