"""The CUDA driver calls that host and worker use to share memory and keep order."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from .._vocabulary.errors import DeviceError
from .._vocabulary.messages import DeviceBuffer

_HANDLE_BYTES = 64


def load_driver() -> None:
    """Make the bindings load the driver now, as they do at their first call. Raises if none."""
    cu.cuDriverGetVersion()


class Driver:
    """Owns one CUDA stream in a device's primary context, which ONNX Runtime uses too.

    Any thread may call, since every method but `make_current` restores the thread's context.
    """

    def __init__(self, index: int) -> None:
        _checked(cu.cuInit(0))
        self._device = _checked(cu.cuDeviceGet(index))
        self._context = _checked(cu.cuDevicePrimaryCtxRetain(self._device))
        name = _checked(cu.cuDeviceGetName(128, self._device)).partition(b"\0")[0].decode()
        self.description = f"{name}, driver {_checked(cu.cuDriverGetVersion())}"
        self.stream = self._call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def close(self) -> None:
        self._call(cu.cuStreamDestroy, self.stream)
        _checked(cu.cuDevicePrimaryCtxRelease(self._device))

    def make_current(self) -> None:
        """Make this context current, for the CUDA calls that ONNX Runtime makes on this thread."""
        _checked(cu.cuCtxSetCurrent(self._context))

    def event(self) -> Any:
        # Without this flag a wait spins a whole core.
        return self._call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC)

    def destroy_event(self, event: Any) -> None:
        self._call(cu.cuEventDestroy, event)

    def record(self, event: Any) -> None:
        self._call(cu.cuEventRecord, event, self.stream)

    def sleep_until(self, event: Any, since: Any = None) -> float:
        """Wait for `event`, and give the device's milliseconds since another, if one is named."""
        self._call(cu.cuEventSynchronize, event)
        return 0.0 if since is None else float(self._call(cu.cuEventElapsedTime, since, event))

    def copy(self, target: int, source: int, size: int) -> None:
        self._call(cu.cuMemcpyAsync, target, source, size, self.stream)

    def read(self, address: int, size: int) -> bytes:
        """Wait for the stream, then fetch device memory."""
        data = bytearray(size)
        self._call(cu.cuStreamSynchronize, self.stream)
        self._call(cu.cuMemcpyDtoH, data, address, size)
        return bytes(data)

    def allocate(self, size: int) -> int:
        return int(self._call(cu.cuMemAlloc, size))

    def allocate_shared(self, size: int) -> tuple[int, DeviceBuffer]:
        address = self.allocate(size)
        handle = self._call(cu.cuIpcGetMemHandle, address)
        return address, DeviceBuffer(ctypes.string_at(handle.getPtr(), _HANDLE_BYTES), size)

    def free(self, address: int) -> None:
        self._call(cu.cuMemFree, address)

    def open_shared(self, buffer: DeviceBuffer) -> int:
        handle = cu.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), buffer.handle, _HANDLE_BYTES)
        flags = cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        return int(self._call(cu.cuIpcOpenMemHandle, handle, flags))

    def close_shared(self, address: int) -> None:
        self._call(cu.cuIpcCloseMemHandle, address)

    # The rest needs a current OpenGL context.

    def draws_current_context(self) -> bool:
        """Whether OpenGL renders on this very device."""
        status, count, devices = cu.cuGLGetDevices(8, cu.CUGLDeviceList.CU_GL_DEVICE_LIST_ALL)
        return not status and [int(device) for device in devices[:count]] == [int(self._device)]

    def register(self, gl_buffer: int) -> Any:
        return self._call(cu.cuGraphicsGLRegisterBuffer, gl_buffer, 0)

    def unregister(self, resource: Any) -> None:
        self._call(cu.cuGraphicsUnregisterResource, resource)

    @contextmanager
    def mapped(self, resource: Any) -> Iterator[int]:
        """Lend a GL buffer to the stream. Its address may differ each time."""
        self._call(cu.cuGraphicsMapResources, 1, resource, self.stream)
        try:
            yield int(self._call(cu.cuGraphicsResourceGetMappedPointer, resource))
        finally:
            self._call(cu.cuGraphicsUnmapResources, 1, resource, self.stream)

    def _call(self, function: Any, *arguments: Any) -> Any:
        _checked(cu.cuCtxPushCurrent(self._context))
        try:
            return _checked(function(*arguments))
        finally:
            cu.cuCtxPopCurrent()


def _checked(result: tuple[Any, ...]) -> Any:
    """Raise if a driver call failed, or give its first value. The bindings put the status first."""
    if result[0]:
        raise DeviceError(f"the CUDA driver reported {result[0].name}")
    return result[1] if len(result) > 1 else None
