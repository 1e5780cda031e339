"""A model as the host sees it."""

import math
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from .._transport import tensors
from .._vocabulary import messages, now_ms
from .._vocabulary.errors import ClosedError, Error, InputError, UsageError
from .._vocabulary.limits import QUICK_MS
from .._vocabulary.plan import Plan, Shape, Signature, TensorSpec
from .._vocabulary.records import Status
from .inputs import Feeds, Reader, size_of, snapshot
from .job import Job
from .loops import Signal, block_until, current_loop
from .stream import Stream

if TYPE_CHECKING:
    from .dispatcher import Dispatcher


class Model:
    """A model in a `Runtime`. It takes jobs from the moment `Runtime.load` returns it."""

    def __init__(self, dispatcher: "Dispatcher", load: messages.Load, example: Any) -> None:
        self._dispatcher, self._load = dispatcher, load
        self._example = None if example is None else snapshot(example, dispatcher.arena)
        self._example_feeds: Feeds | None = None
        self._content: bytes | None = None
        self._signature: Signature | None = None
        self._reader: Reader | None = None
        self._plan: Plan | str | None = None
        self._status, self._phase_began_ms = Status("starting", 0.0), now_ms()
        self._error: Error | None = None
        self._settled = Signal()
        self._held: dict[Job, None] = {}
        self._streams: dict[int, Stream] = {}
        self._gives_array = self._is_quick = self._is_awaited = False

    def __repr__(self) -> str:
        return f"<asyncinfer.Model {self._load.label}, {self._status.phase}>"

    @property
    def status(self) -> Status:
        """Phase and progress, for a loading screen."""
        return self._status

    @property
    def inputs(self) -> tuple[TensorSpec, ...] | None:
        """What the model takes; None until it has been read."""
        return self._signature.inputs if self._signature else None

    @property
    def outputs(self) -> tuple[TensorSpec, ...] | None:
        """What the model gives; None until it has been read."""
        return self._signature.outputs if self._signature else None

    @property
    def plan(self) -> Plan | None:
        """The newest plan; None until the input shapes are known and planned for."""
        plan = self._plan
        if isinstance(plan, str):
            plan = self._plan = Plan.from_json(plan)
        return plan

    async def ready(self) -> None:
        """Wait until the model is loaded, and planned if its shapes are known; or raise why not."""
        self._await()
        await current_loop().until(self._settled)
        self._check()

    def wait_ready(self, timeout: float | None = None) -> bool:
        """Like `ready`, but it blocks. Gives False after `timeout` seconds."""
        self._await()
        if not self._settled._happened:
            self._dispatcher.refuse_on_keeper()
        settled = block_until(self._settled, timeout)
        self._check()
        return settled

    async def infer(
        self, inputs: Any, *, priority: int = 0, deadline_ms: float | None = None
    ) -> Any:
        """Give the model's answer: an array if it has one output, and otherwise a dict by name.

        `inputs` is an array or a dict by name. When too much is pending this waits its turn, and
        copies the inputs only then. Cancelling it cancels the job.
        """
        dispatcher, loop, size = self._dispatcher, current_loop(), size_of(inputs)
        if dispatcher.room.must_queue(size):
            await dispatcher.room.wait(loop, size)
        job = self._make_job(inputs, size, priority, None, deadline_ms, self._reader)
        try:
            dispatcher.submit(job, loop)
            if self._is_quick and job._is_heard and len(dispatcher.sent) == 1:
                while now_ms() < job._copied_ms + QUICK_MS:
                    await loop.sleep(0)
                    if job._happened or (dispatcher.pump(dispatcher.channel) and job._happened):
                        return job.result()
            await loop.until(job)
            self._is_quick = job._times is not None and job._times[3] < QUICK_MS / 4
        except BaseException:
            job.cancel()
            raise
        finally:
            dispatcher.after_waiting(job)
        return job.result()

    def submit(
        self, inputs: Any, *, priority: int = 0, tag: Any = None, deadline_ms: float | None = None
    ) -> Job:
        """Copy the inputs and return at once. Safe from any thread.

        A higher priority starts at once. A job that can no longer end within
        `deadline_ms` from now is dropped. Inputs that do not fit raise `InputError` here once the
        model has been read, and fail the job before that. Raises `LimitError` if too much is
        pending.
        """
        size = size_of(inputs)
        self._dispatcher.room.check(size)
        job = self._make_job(inputs, size, priority, tag, deadline_ms, self._reader)
        self._dispatcher.submit(job, None)
        return job

    def stream(
        self,
        *,
        priority: int = 0,
        state: Mapping[str, str] | None = None,
        deadline_ms: float | None = None,
    ) -> Stream:
        """Make a stream, in which a new input replaces one that has not started.

        `state={"output": "input"}` feeds each such output back to that input, inside the worker.
        """
        with self._dispatcher.lock:
            self._check()
            stream = Stream(self, _priority(priority), dict(state or {}), deadline_ms)
            self._streams[stream._number] = stream
        return stream

    def unload(self) -> None:
        """Cancel the model's jobs and free its memory. Returns at once."""
        self._dispatcher.retire(self, ClosedError(f"{self._load.label} has been unloaded"))

    def _check(self) -> None:
        if error := self._dispatcher.error or self._error:
            raise type(error)(*error.args)

    def _await(self) -> None:
        """Unless someone waits for it, planning takes little time from jobs."""
        self._check()
        if not self._is_awaited:
            self._is_awaited = True
            self._dispatcher.tell(messages.Await(self._load.model))

    def _make_job(
        self,
        inputs: Any,
        size: int,
        priority: int,
        tag: Any,
        deadline_ms: float | None,
        reader: Reader | None,
    ) -> Job:
        dispatcher = self._dispatcher
        if dispatcher.error or self._error:
            self._check()
        if type(priority) is not int:
            priority = _priority(priority)
        job = Job(self, priority, tag, dispatcher.frame, size, now_ms())
        if deadline_ms is not None:
            job._deadline_ms = job._began_ms + positive("deadline_ms", deadline_ms)
        if reader is None:
            job._raw = snapshot(inputs, dispatcher.arena)
        else:
            job._feeds, job._owners = reader.read(inputs)
        job._copied_ms = now_ms()
        if dispatcher.spans is not None:
            dispatcher.note("copies", "copy inputs", job._began_ms, job._copied_ms)
        return job

    # The dispatcher calls the rest, as the worker's news arrives.

    def _open(self, signature: Signature, folder: str) -> None:
        dispatcher = self._dispatcher
        self._signature, self._load = signature, self._load._replace(folder=folder)
        self._gives_array = len(signature.outputs) == 1 and not self._load.outputs
        reader = Reader(signature.inputs, dispatcher.arena)
        for spec in signature.inputs:
            if spec.is_static and spec.dtype == "float32" and not spec.optional:
                dispatcher.arena.expect(4 * math.prod(cast(Shape, spec.shape)))
        if self._example is not None:
            try:
                self._example_feeds = self._example_feeds or reader.read(self._example)
            except InputError as error:
                dispatcher.retire(self, InputError(f"the example does not fit: {error}"))
                return
            dispatcher.tell(messages.Example(self._load.model, self._example_feeds[0]))
        self._send_held(reader)

    def _progress(self, status: Status) -> None:
        dispatcher, phase = self._dispatcher, self._status.phase
        with dispatcher.lock:
            if self._error:
                return
            self._status = status
        if phase not in (status.phase, "ready"):
            began_ms, self._phase_began_ms = self._phase_began_ms, now_ms()
            dispatcher.note(self._load.track, phase, began_ms, self._phase_began_ms)
        if status.phase == "ready":
            dispatcher.signal(self._settled)

    def _send_held(self, reader: Reader) -> None:
        """Send the jobs that came early, in order, taking the lock only for a moment at a time."""
        dispatcher = self._dispatcher
        while True:
            with dispatcher.lock:
                job = next(iter(self._held), None)
                if job is None:
                    self._reader = reader
                    break
                raw = job._raw
            try:
                feeds = reader.read(raw) if job._stream is None else job._stream._read_late(raw)
            except Exception as error:  # This thread must outlive whatever an input does.
                dispatcher.withdraw(
                    job, error if isinstance(error, Error) else InputError(repr(error))
                )
            else:
                dispatcher.release(job, feeds)

    def _unpack(self, result: dict[str, messages.Packed]) -> Any:
        receive = self._dispatcher.receive_tensor
        if self._gives_array:
            for packed in result.values():
                return tensors.unpack(packed, {}) if type(packed[2]) is bytes else receive(packed)
        return {name: receive(packed) for name, packed in result.items()}


def positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    try:
        if math.isfinite(value) and (value > 0 or (or_zero and value == 0)):
            return float(value)
    except TypeError:
        pass
    raise UsageError(f"{name} must be a number above 0{', or 0' * or_zero}, not {value!r}")


def _priority(priority: Any) -> int:
    try:
        return operator.index(priority)
    except TypeError:
        raise UsageError(f"priority must be an integer, not {priority!r}") from None
