"""All that `asyncinfer.gl` may use of the host."""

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
        """Going by what was asked for, until the worker has said."""
        device = self.device or self._connection.config.device
        return device.lower().startswith(("cuda", "auto"))

    @property
    def error(self) -> Error | None:
        return self._connection.ledger.error

    @property
    def frame(self) -> int | None:
        return self._connection.frame

    def place(self, dtype: np.dtype[Any], shape: Shape) -> Placed:
        """An array to fill, which the worker will read where it lies."""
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
        """Called by each `Stream.poll`."""

    @property
    def inputs(self) -> list[TensorSpec] | None:
        """Those that the state does not supply; None until the model has been read."""
        signature, fed = self._stream.model.signature, self._stream.routes.values()
        return [spec for spec in signature.inputs if spec.name not in fed] if signature else None

    @property
    def is_on_cuda(self) -> bool:
        """A model that the GPU gets wrong may not be, and that is known only once it has a plan."""
        return self._stream.model.device.startswith("cuda")

    @property
    def epoch(self) -> Epoch:
        """It changes at each reset."""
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
    """Raises if the job has no result."""
    result, (connection, state) = job.result(), behind_job(job)
    assert state.model.signature is not None
    values = {state.model.signature.outputs[0].name: result} if state.model.gives_array else result
    return Output(RuntimePort(connection), values, state.device_copy)
