"""The WebGPU device, which runs on any vendor's GPU through ONNX Runtime's plug-in."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from .._vocabulary.errors import DeviceError
from .device import Cpu, Device, on_provider
from .probes import PROBE, PROBE_FEEDS

_PROVIDER = "WebGpuExecutionProvider"
_REMEDY = "install your GPU's Vulkan, Direct3D 12 or Metal driver, or use device='cpu'"
_SOFTWARE_SLOWDOWN = (
    3  # An adapter that is this many times slower than one CPU core is taken to be software.
)
_MICROSOFT_VENDOR_ID = 0x1414


class WebGpu(Device):
    name = "webgpu"
    is_gpu = True
    memory = ("webgpu", 0)

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        try:
            adapters = _adapters()
        except ImportError:
            raise DeviceError(
                "device 'webgpu' needs its plug-in; install asyncinfer with the [webgpu] extra"
            ) from None
        if not adapters:
            raise DeviceError(f"device 'webgpu' found no GPU; {_REMEDY}")
        self._adapter = min(adapters, key=_is_emulated)
        try:
            self._fence = self.session(PROBE, Path(), 1)
            self.work_out()
        except Exception as error:
            raise self._not_loaded(error, _REMEDY) from None

    @property
    def hardware(self) -> str:
        gpu, version = self._adapter.device, self._adapter.ep_metadata["version"]
        return repr((super().hardware, gpu.vendor_id, gpu.device_id, version))

    @property
    def is_software(self) -> bool:
        """Whether WebGPU really runs on the CPU.

        Dawn, the WebGPU library, picks the adapter itself, and takes a software one if the GPU
        lacks its driver. So an adapter that looks real is also timed against the CPU.
        """
        if _is_emulated(self._adapter):
            return True
        own_ms, core_ms = (device.work_out(size=768, runs=3) for device in (self, Cpu({})))
        return own_ms > _SOFTWARE_SLOWDOWN * core_ms

    def adopt(self, array: Any) -> Any:
        if array.dtype.name not in ("float32", "float16") or not array.size:
            return array  # The provider leaves most work on other types to the CPU.
        return ort.OrtValue.ortvalue_from_numpy(array, *self.memory)._get_c_value()

    def finish(self, began: Any) -> float:
        # The provider has no call that waits for the GPU. Its queue runs in order, so reading back
        # the result of a tiny model waits for all earlier work.
        self._fence.run(None, PROBE_FEEDS)
        return super().finish(began)

    def create(self, graph: bytes | Path, options: Any) -> Any:
        options.add_provider_for_devices([self._adapter], self.options)
        session = ort.InferenceSession(graph, options, enable_fallback=0)
        return on_provider(session, _PROVIDER)


def _is_emulated(adapter: Any) -> bool:
    hardware = adapter.device
    return bool(
        hardware.type != ort.OrtHardwareDeviceType.GPU or hardware.vendor_id == _MICROSOFT_VENDOR_ID
    )


@functools.cache
def _adapters() -> list[Any]:
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == _PROVIDER]
