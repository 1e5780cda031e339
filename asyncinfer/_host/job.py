"""One request for a model's answer."""

import copy
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._transport import tensors
from .._vocabulary.errors import Error, JobCancelled, UnfinishedError, UsageError
from .._vocabulary.messages import DeviceBuffer, Packed
from .._vocabulary.records import Timing
from .loops import Signal, block_until, current_loop

if TYPE_CHECKING:
    from .model import Model
    from .stream import Stream

State = Literal["pending", "done", "dropped", "cancelled", "failed"]


class Origin(Protocol):
    """Where in time and space a captured input came from."""

    frame: int | None
    gpu_wait_ms: float

    def to_source(self, coordinates: ArrayLike) -> NDArray[np.float64]: ...


class Job(Signal):
    """A request that ends exactly once: done, dropped, cancelled or failed.

    Any thread may use it. Its result belongs to the caller, and outlives the runtime.
    """

    tag: Any
    """Whatever was passed with the inputs."""
    frame: int | None
    """The frame in which the input was taken, counted from 0; None before any frame mark."""

    # Defaults, so that a plain job sets as few attributes as it can.
    _state: State = "pending"
    _value: Any = None
    _raw: Any = None
    _feeds: dict[str, Packed] | None = None
    _owners: dict[str, Any]
    _deadline_ms: float | None = None
    _stream: "Stream | None" = None
    _origin: Origin | None = None
    _mirror: Any = None
    _is_counted = _is_heard = _is_hurried = False
    _number = 0
    _copied_ms = 0.0
    _times: tuple[float, float, float, float, float, int, int] | None = None
    _ended_ms = 0.0

    def __init__(
        self, model: "Model", priority: int, tag: Any, frame: int | None, size: int, began_ms: float
    ) -> None:
        self._callbacks, self._happened = [], False
        self._model, self._priority, self._size, self._began_ms = model, priority, size, began_ms
        self.tag, self.frame = tag, frame

    def __repr__(self) -> str:
        return f"<asyncinfer.Job {self._state}, frame={self.frame}, tag={self.tag!r}>"

    @property
    def state(self) -> State:
        return self._state

    def done(self) -> bool:
        """Whether the job has ended, in whatever way."""
        return self._state != "pending"

    def result(self) -> Any:
        """Give the outputs, or raise why there are none. Never waits."""
        if self._state == "done":
            return self._value
        if self._state == "pending":
            raise UnfinishedError(
                "the job has not finished; check done(), or await or wait() first"
            )
        error: Error = self._value
        raise copy.copy(error)  # One error may serve many jobs, and raising alters it.

    def cancel(self) -> bool:
        """End the job now, and say whether this did. Its remaining slices never start.

        A job that may already have advanced a stream's state cannot be cancelled on its own:
        use `Stream.reset`.
        """
        if self._stream is not None and self._stream._routes and self._number:
            return False
        return self._model._dispatcher.withdraw(self, JobCancelled("the job was cancelled"))

    def wait(self, timeout: float | None = None) -> Any:
        """Block for up to `timeout` seconds, then give the result. For scripts and threads."""
        if self._state == "pending":
            try:
                self._model._dispatcher.before_waiting(self, blocking=True)
                if not block_until(self, timeout):
                    raise UnfinishedError(f"the job did not finish within {timeout} s; it goes on")
            finally:
                self._model._dispatcher.after_waiting(self)
        return self.result()

    def __await__(self) -> Generator[Any, None, Any]:
        """Wait for the result. Cancelling this leaves the job running: `cancel` ends it."""
        if self._state == "pending":
            self._model._dispatcher.before_waiting(self, blocking=False)
        try:
            yield from current_loop().until(self).__await__()
        finally:
            self._model._dispatcher.after_waiting(self)
        return self.result()

    def add_done_callback(self, callback: Callable[["Job"], object]) -> None:
        """Call `callback(job)` when the job ends, or now if it has.

        It runs on whichever thread ends the job, usually the runtime's own, so it must be quick.
        What it raises goes to `sys.excepthook`.
        """
        self._subscribe(callback)

    @property
    def inputs(self) -> dict[str, Any]:
        """What the model was given, by input name, read-only."""
        if self._feeds is None:
            raise UnfinishedError("the inputs are not known until the model has accepted them")
        inputs = {}
        for name, packed in self._feeds.items():
            if type(packed[2]) is DeviceBuffer:
                value = self._owners[name].download()
            else:
                value = self._owners[name] if name in self._owners else tensors.unpack(packed, {})
            if isinstance(value, np.ndarray):
                value = value.view()
                value.flags.writeable = False
            inputs[name] = value
        return inputs

    @property
    def timing(self) -> Timing | None:
        """Where the time went. None while pending, if cancelled, or if it never began to run."""
        if not self._times or not self._times[0]:
            return None
        started_ms, finished_ms, gap_wait_ms, compute_ms, copy_ms, slices, batch = self._times
        gpu_wait_ms = self._origin.gpu_wait_ms if self._origin else 0.0
        total_ms = self._ended_ms - self._began_ms
        taking_ms = self._copied_ms - self._began_ms - gpu_wait_ms
        transfer_ms = taking_ms + copy_ms + self._ended_ms - finished_ms
        rest_ms = max(0.0, total_ms - gpu_wait_ms - transfer_ms - compute_ms)
        gap_wait_ms = min(gap_wait_ms, rest_ms)  # A batch may be older than this job.
        return Timing(
            gpu_wait_ms=gpu_wait_ms,
            transfer_ms=transfer_ms,
            queue_ms=rest_ms - gap_wait_ms,
            gap_wait_ms=gap_wait_ms,
            compute_ms=compute_ms,
            total_ms=total_ms,
            start_ms=started_ms - self._began_ms,
            slices=slices,
            batch=batch,
        )

    def to_source(self, coordinates: ArrayLike) -> NDArray[np.float64]:
        """Map model pixels to pixels of the captured source, both counted from the top left.

        The last axis holds x, y pairs: 2 numbers for a point, 4 for the corners of a box.
        """
        if self._origin is None:
            raise UsageError("only a job that came from asyncinfer.gl.Capture has a source")
        return self._origin.to_source(coordinates)
