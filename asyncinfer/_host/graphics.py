"""The interface through which `asyncinfer.gl` uses the host. It may use nothing else of it.

`RuntimePort` and `StreamPort` wrap a `Runtime` and a `Stream`, and offer just what the GL code
needs. The rest of the host can then change without affecting that code.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._transport import counters
from .._vocabulary.errors import Error, UsageError
from .._vocabulary.messages import Block
from .._vocabulary.plan import Shape, TensorSpec
from . import intake
from .job import Job, behind_job
from .loops.guest import once_drawn
from .loops.signals import current_loop
from .model import until_ready
from .process.connection import Connection
from .runtime import Runtime, behind_runtime
from .state.states import DeviceCopy, Epoch, Origin
from .stream import Stream, behind_stream, wants_input
from .values import inputs
from .values.inputs import Placed

__all__ = [
    "Job", "Origin", "Output", "Placed", "Runtime", "RuntimePort", "Stream", "StreamPort",
    "current_loop", "once_drawn", "output_of",
]  # fmt: skip


class RuntimePort:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.note = connection.recorder.note

    @classmethod
    def of(cls, runtime: Runtime) -> RuntimePort:
        if not isinstance(runtime, Runtime):
            raise UsageError(f"this needs a Runtime, not {runtime!r}")
        return cls(behind_runtime(runtime))

    @property
    def device(self) -> str | None:
        return self._connection.ledger.device

    @property
    def may_use_cuda(self) -> bool:
        """Whether the device may be CUDA. Until the worker is up, the `device` option decides."""
        device = self.device or self._connection.config.device
        return device.lower().startswith(("cuda", "auto"))

    @property
    def error(self) -> Error | None:
        return self._connection.ledger.error

    @property
    def frame(self) -> int | None:
        return self._connection.frame

    def place(self, dtype: np.dtype[Any], shape: Shape) -> Placed:
        """Give an array in shared memory to fill, which the worker reads without a copy."""
        return inputs.place(dtype, shape, self._connection.arena)

    def allocate(self, nbytes: int) -> tuple[Block, NDArray[np.uint8]]:
        """Room for pixels that the worker is to resize."""
        return inputs.allocate(self._connection.arena, nbytes)

    def snapshot(self, given: Any) -> Any:
        return inputs.snapshot(given, self._connection.arena)

    def ask(self, kind: Callable[..., tuple[Any, ...]], *fields: Any) -> Future[bool]:
        return self._connection.ask(kind, *fields)

    def report_path(self, path: str, *, only_if_unknown: bool = False) -> None:
        if not (only_if_unknown and self._connection.gl_path):
            self._connection.gl_path = path

    def report_gpu_tail(self, tail_ms: float) -> None:
        self._connection.counters.cells[counters.GPU_TAIL_MS] = tail_ms


class StreamPort:
    def __init__(self, stream: Stream) -> None:
        if not isinstance(stream, Stream):
            raise UsageError(f"this needs a stream, such as runtime.stream(), not {stream!r}")
        self._handle = stream
        self._connection, self._stream = behind_stream(stream)
        self.runtime = RuntimePort(self._connection)
        self.on_poll = self._stream.on_poll
        """Functions that `Stream.poll` calls before it looks for a result."""

    @property
    def inputs(self) -> list[TensorSpec] | None:
        """The inputs that the stream's state does not supply. None until the model is read."""
        signature, fed = self._stream.model.signature, self._stream.routes.values()
        return [spec for spec in signature.inputs if spec.name not in fed] if signature else None

    @property
    def is_on_cuda(self) -> bool:
        """Whether the model runs on CUDA. This is False until the model has a plan.

        The runtime's device does not settle it, since a model that the GPU gets wrong runs on the
        CPU.
        """
        return self._stream.model.device.startswith("cuda")

    @property
    def epoch(self) -> Epoch:
        """The stream's life since its last reset. Pass it to `push` to detect a later reset."""
        return self._stream.epoch

    def check(self) -> None:
        self._connection.ledger.check(self._stream.model, self._stream)

    async def ready(self) -> None:
        await until_ready(self._connection, self._stream.model)

    def wants_input(self, delay_ms: float, ahead: int) -> bool:
        return wants_input(self._connection, self._stream, delay_ms, ahead)

    def push(self, given: Any, tag: Any, origin: Origin, epoch: Epoch) -> Job:
        """Raises `JobCancelled` if the stream has been reset since the input was taken."""
        return intake.push(self._connection, self._stream, self._handle, given, tag, origin, epoch)

    def copy_outputs_to(self, make: Callable[[], DeviceCopy | None] | None) -> None:
        self._stream.make_device_copy = make


class Output(NamedTuple):
    runtime: RuntimePort
    values: dict[str, Any]
    device_copy: Any


def output_of(job: Job) -> Output:
    """Give a job's outputs by name, with their CUDA copy if any. Raises if it has no result."""
    result, (connection, state) = job.result(), behind_job(job)
    assert state.model.signature is not None
    values = {state.model.signature.outputs[0].name: result} if state.model.gives_array else result
    return Output(RuntimePort(connection), values, state.device_copy)
