"""A strict stand-in for the CUDA driver and for ONNX Runtime's CUDA provider.

The rules are those of NVIDIA's driver API reference and ORT's provider documentation. Kernels run
on the CPU, and "device memory" is shared memory. Copies happen only when something waits for
them, so a missing wait gives wrong data. Each call and each breach goes to $FAKE_CUDA_LOG.
"""

import ctypes
import itertools
import mmap
import os
import struct
import sys
import threading
import types

FAULT = os.environ.get("FAKE_CUDA_FAULT")
GL_COPY_WRITE_BUFFER, GL_BUFFER_SIZE = 0x8F37, 0x8764

_local, _handles, _lock = threading.local(), itertools.count(1000), threading.RLock()
_streams, _events, _memory, _resources, _state = {}, {}, {}, {}, {"init": False}


def log(text):
    with open(os.environ["FAKE_CUDA_LOG"], "a") as file:
        file.write(f"{os.getpid()} {text}\n")


def require(condition, rule):
    if not condition:
        log(f"BREACH {rule}")
        raise AssertionError(rule)


def _drain(stream):
    while _streams[stream]:
        _streams[stream].pop(0)()


def _keep(buffer, kind):
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    _memory[address] = buffer, kind
    return address


class Handle:
    def __init__(self):
        self._bytes = ctypes.create_string_buffer(64)

    def getPtr(self):
        return ctypes.addressof(self._bytes)


class Status(int):
    name = "CUDA_ERROR_NOT_SUPPORTED"


def _gl_copy(name, memory, *, to_gl):
    from OpenGL import GL

    old = int(GL.glGetIntegerv(GL_COPY_WRITE_BUFFER))
    GL.glBindBuffer(GL_COPY_WRITE_BUFFER, name)
    size = int(GL.glGetBufferParameteriv(GL_COPY_WRITE_BUFFER, GL_BUFFER_SIZE))
    if to_gl:
        GL.glBufferSubData(GL_COPY_WRITE_BUFFER, 0, size, bytes(memory))
    else:
        memory = bytearray(GL.glGetBufferSubData(GL_COPY_WRITE_BUFFER, 0, size))
    GL.glBindBuffer(GL_COPY_WRITE_BUFFER, old)
    return memory


def _require_gl():
    from OpenGL.platform import PLATFORM

    require(PLATFORM.GetCurrentContext(), "interop needs a current GL context")


class Calls:
    """Each gives its values without the status, or a `Status` to fail."""

    def cuInit(flags):
        _state["init"] = True

    def cuDeviceGet(index):
        return index if index < 2 else Status(1)

    def cuDeviceGetName(size, device):
        return b"Double\0\0"

    def cuDriverGetVersion():
        return 13000

    def cuDevicePrimaryCtxRetain(device):
        return f"context {device}"

    def cuDevicePrimaryCtxRelease(device):
        require(
            not [k for _, k in _memory.values() if k != "mapped"] or len(_streams), "memory leaked"
        )

    def cuCtxPushCurrent(context):
        _local.stack = [*getattr(_local, "stack", []), context]

    def cuCtxPopCurrent():
        return _local.stack.pop()

    def cuStreamCreate(flags):
        require(flags == 1, "a blocking stream waits for the default stream")
        _streams[stream := next(_handles)] = []
        return stream

    def cuStreamDestroy(stream):
        del _streams[stream]

    def cuStreamSynchronize(stream):
        _drain(stream)

    def cuEventCreate(flags):
        _events[event := next(_handles)] = {"flags": flags, "stream": None, "passed": False}
        return event

    def cuEventDestroy(event):
        del _events[event]

    def cuEventRecord(event, stream):
        _events[event] |= {"stream": stream, "passed": False}
        _streams[stream].append(lambda: _events.get(event, {}).update(passed=True))

    def cuEventSynchronize(event):
        require(_events[event]["flags"] & 1, "without CU_EVENT_BLOCKING_SYNC a wait spins")
        is_host = "ASYNCINFER_CHILD" not in os.environ
        require(
            not is_host or threading.current_thread() is not threading.main_thread(),
            "the render thread waits",
        )
        _drain(_events[event]["stream"])

    def cuEventElapsedTime(start, end):
        require(_events[start]["passed"] and _events[end]["passed"], "CUDA_ERROR_NOT_READY")
        return 0.125

    def cuMemAlloc(size):
        os.ftruncate(descriptor := os.memfd_create("device"), size)
        return _keep(mmap.mmap(descriptor, size), descriptor)

    def cuMemFree(address):
        os.close(_memory.pop(address)[1])

    def cuIpcGetMemHandle(address):
        memory, descriptor = _memory[address]
        struct.pack_into("3q", (handle := Handle())._bytes, 0, os.getpid(), descriptor, len(memory))
        return handle

    def cuIpcOpenMemHandle(handle, flags):
        pid, descriptor, size = struct.unpack_from("3q", handle._bytes)
        require(pid != os.getpid() and flags == 1, "a handle is for other processes")
        if FAULT == "no ipc":
            return Status(1)
        with open(f"/proc/{pid}/fd/{descriptor}", "r+b") as file:
            return _keep(mmap.mmap(file.fileno(), size), "opened")

    def cuIpcCloseMemHandle(address):
        require(_memory.pop(address)[1] == "opened", "not an opened handle")

    def cuMemcpyAsync(target, source, size, stream):
        for address in (target, source):
            require(
                address not in _memory or size <= len(_memory[address][0]), "a copy out of bounds"
            )
        _streams[stream].append(
            lambda: ctypes.memmove(target, source, size - 9 * (FAULT == "damage"))
        )

    def cuMemcpyDtoH(target, source, size):
        target[:] = ctypes.string_at(source, size)

    def cuGLGetDevices(count, which):
        _require_gl()
        return 1, [int(FAULT == "other gpu")]

    def cuGraphicsGLRegisterBuffer(name, flags):
        _require_gl()
        _resources[resource := next(_handles)] = {"name": name, "address": None}
        return resource

    def cuGraphicsUnregisterResource(resource):
        from OpenGL import GL

        gone = _resources.pop(resource)
        require(GL.glIsBuffer(gone["name"]) and not gone["address"], "unregister before deleting")

    def cuGraphicsMapResources(count, resource, stream):
        _require_gl()
        require(not _resources[resource]["address"], "CUDA_ERROR_ALREADY_MAPPED")
        memory = _gl_copy(_resources[resource]["name"], None, to_gl=False)
        _resources[resource]["address"] = _keep(memory, "mapped")  # A new address each time.

    def cuGraphicsResourceGetMappedPointer(resource):
        address = _resources[resource]["address"]
        require(address, "CUDA_ERROR_NOT_MAPPED")
        return address, len(_memory[address][0])

    def cuGraphicsUnmapResources(count, resource, stream):
        _drain(stream)  # Later GL work sees what the stream has done.
        memory, _ = _memory.pop(_resources[resource]["address"])
        _resources[resource]["address"] = None
        _gl_copy(_resources[resource]["name"], memory, to_gl=True)


_WITHOUT_CONTEXT = "cuInit", "cuDevice", "cuDriver", "cuCtxPush", "cuGLGetDevices"


def _as_binding(name, function):
    def call(*arguments):
        with _lock:
            require(_state["init"] or name == "cuInit", "CUDA_ERROR_NOT_INITIALIZED")
            require(
                name.startswith(_WITHOUT_CONTEXT) or getattr(_local, "stack", None),
                f"{name}: no context",
            )
            if not name.startswith("cuCtx"):
                log(name)
            result = function(*arguments)
        if isinstance(result, Status):
            return result, None
        return (
            (0,) if result is None else (0, *result) if isinstance(result, tuple) else (0, result)
        )

    return call


def _patch_onnxruntime():
    import onnxruntime as ort

    real, cpu = ort.InferenceSession, ort.OrtDevice.make("cpu", 0)._get_c_device()

    class Binding:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def bind_output(self, name, device):
            require(device.device_type() == device.gpu(), "a host output makes the run wait")
            self.inner.bind_output(name, cpu)

        def bind_input(self, name, device, dtype, shape, address):
            require(
                _memory.get(address, (0, 0))[1] == "opened", "not this process's device pointer"
            )
            log("device input")
            self.inner.bind_input(name, cpu, dtype, shape, address)

    class Session:
        def __init__(self, graph, options, providers, enable_fallback=1):
            (_, settings), _ = providers
            require(not enable_fallback, "ORT would fall back to the CPU silently")
            self._stream = int(settings["user_compute_stream"])
            require(self._stream in _streams, "user_compute_stream is no stream")
            log(
                f"session {self._stream} device {settings['device_id']} tf32 {settings.get('use_tf32')}"
            )
            self._real, self._sess = real(graph, options, ["CPUExecutionProvider"]), self

        def __getattr__(self, name):
            return getattr(self._real, name)

        def get_providers(self):
            return ["CPUExecutionProvider" if FAULT == "no cudnn" else "CUDAExecutionProvider"]

        def get_input_memory_infos(self):
            return [types.SimpleNamespace(name="Cuda") for _ in self.get_inputs()]

        def get_output_memory_infos(self):
            return [types.SimpleNamespace(name="Cuda") for _ in self.get_outputs()]

        def io_binding(self):
            return types.SimpleNamespace(_iobinding=Binding(self._real.io_binding()._iobinding))

        def run_with_iobinding(self, binding, options):
            key = "disable_synchronize_execution_providers"
            require(options.get_run_config_entry(key) == "1", "the run would wait, spinning")
            log("launch")
            self._real._sess.run_with_iobinding(binding.inner, options)

    def session(graph, options=None, providers=None, **more):
        if providers and providers[0][0] == "CompilingExecutionProvider":
            require(not options.optimized_model_filepath, "compiled nodes cannot be saved")
            require(
                options.graph_optimization_level != ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
                "unoptimised",
            )
            log(f"compile {providers[0][1]}")
            compiled = real(graph, options, providers[1:], **more)
            compiled.get_providers = lambda: [providers[0][0]]
            return compiled
        is_cuda = providers and providers[0][0] == "CUDAExecutionProvider"
        return (Session if is_cuda else real)(graph, options, providers, **more)

    ort.InferenceSession, ort.preload_dlls = session, lambda: log("preload")
    ort.get_available_providers = lambda: ["CompilingExecutionProvider", "CPUExecutionProvider"]
    ort.create_and_register_allocator_v2 = lambda provider, *_: log(f"arena {provider}")


def install():
    driver = types.ModuleType("cuda.bindings.driver")
    for name, function in vars(Calls).items():
        if name.startswith("cu"):
            setattr(driver, name, _as_binding(name, function))
    driver.CUipcMemHandle = Handle
    driver.CUstream_flags = types.SimpleNamespace(CU_STREAM_NON_BLOCKING=1)
    driver.CUevent_flags = types.SimpleNamespace(CU_EVENT_BLOCKING_SYNC=1)
    driver.CUipcMem_flags = types.SimpleNamespace(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS=1)
    driver.CUGLDeviceList = types.SimpleNamespace(CU_GL_DEVICE_LIST_ALL=1)
    sys.modules["cuda.bindings"] = types.SimpleNamespace(driver=driver)
    if "ASYNCINFER_CHILD" in os.environ:
        _patch_onnxruntime()
