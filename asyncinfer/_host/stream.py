"""A flow of inputs of which only the newest matters."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .._transport import tensors
from .._vocabulary import messages, now_ms
from .._vocabulary.errors import (
    ClosedError,
    Error,
    InputError,
    JobCancelled,
    JobDropped,
    StateLostError,
    UsageError,
)
from .._vocabulary.plan import TensorSpec
from .inputs import Feeds, Reader, size_of, snapshot
from .job import Job, Origin
from .loops import Signal, current_loop

if TYPE_CHECKING:
    from .model import Model

_MAX_SENT = 16
"""Replacing is the worker's job, since it knows what has started. This bounds what it is sent
while it is too busy to look."""
_EARLY = 0.05
"""The share of its usual time by which a job may end early, and still find the next one waiting."""


class Stream:
    """Made by `Model.stream`. Any thread may use it, and only `async for` waits."""

    def __init__(
        self, model: "Model", priority: int, routes: dict[str, str], deadline_ms: float | None
    ) -> None:
        self._model, self._dispatcher = model, model._dispatcher
        self._priority, self._routes, self._deadline_ms = priority, routes, deadline_ms
        self._number = self._dispatcher.next_number()
        self._reader: Reader | None = None
        self._sent: dict[Job, None] = {}
        self._held: Job | None = None
        self._newest: Job | None = None
        self._failed: Job | None = None
        self._error: Error | None = None
        self._changed = Signal()
        self._initial: dict[str, Any] = {}
        self._state: messages.SetState | None = None
        self._has_begun = self._state_is_sent = False
        self._busy_since_ms = self._usual_ms = self._lead_ms = 0.0
        self._took_ms: deque[float] = deque(maxlen=3)
        self._resets = 0
        self._make_mirror: Callable[[], Any] | None = None
        self._feeders: list[Callable[[], None]] = []
        if model._reader:
            self._open()

    def push(self, inputs: Any, tag: Any = None) -> Job:
        """Copy the inputs, and drop the input before them unless it has started.

        The first push, and the first after `reset`, may include values for the state's inputs.
        Otherwise the state starts as zeros.
        """
        return self._push(inputs, tag, None)

    def poll(self) -> Job | None:
        """Give the newest finished job not yet seen, if any. Raises if a job has failed since."""
        for advance in self._feeders:
            advance()
        if self._newest is None and self._failed is None:
            if self._error or self._model._error or self._dispatcher.error:
                self._check()
            return None
        with self._dispatcher.lock:
            failed, self._failed = self._failed, None
            if failed is not None:
                failed.result()
            job, self._newest = self._newest, None
        return job

    @property
    def wants_input(self) -> bool:
        """Whether an input pushed now would be used soon, rather than go stale or be replaced."""
        waiting = [*self._sent][1:]
        if len(waiting) == 1 and self._usual_ms and not self._routes:
            # The job ahead has not ended yet, and a newer input is worth its copy.
            stale_ms = self._lead_ms + _EARLY * self._usual_ms
            return now_ms() - waiting[0]._began_ms > stale_ms
        return self._wants_input_in(_EARLY * self._usual_ms, 0)

    def reset(self) -> None:
        """Cancel what is pending, forget what is unseen, and start the state afresh."""
        self._clear(JobCancelled("the stream was reset"))

    def close(self) -> None:
        """Cancel what is pending, free the state, and end `async for`."""
        self._clear(ClosedError("the stream is closed"))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Job:
        loop, dispatcher = current_loop(), self._dispatcher
        while True:
            with dispatcher.lock:
                changed = self._changed = Signal() if self._changed._happened else self._changed
                stopped = self._error or self._model._error or dispatcher.error
                changed._happened = bool(self._newest or self._failed or stopped)
                if awaited := next(reversed(self._sent), self._held):
                    dispatcher.before_waiting(awaited, blocking=False)
            try:
                await loop.until(changed)
            finally:
                if awaited:
                    dispatcher.after_waiting(awaited)
            try:
                if job := self.poll():
                    return job
            except ClosedError:
                raise StopAsyncIteration from None

    def _check(self) -> None:
        self._model._check()
        if self._error:
            raise type(self._error)(*self._error.args)

    def _wants_input_in(self, delay_ms: float, on_the_way: int) -> bool:
        """For an input that takes `delay_ms` to arrive, behind others that have yet to."""
        if self._held or len(self._sent) > 1:
            return False
        if not self._usual_ms:  # No job has finished, so there is no telling when one will.
            return not (self._sent or on_the_way)
        left_ms = self._busy_since_ms + self._usual_ms - now_ms() if self._sent else 0.0
        behind_ms = on_the_way * self._usual_ms
        return (left_ms + behind_ms if left_ms > 0 else behind_ms) <= delay_ms + self._lead_ms

    def _push(
        self,
        inputs: Any,
        tag: Any,
        origin: Origin | None,
        began_ms: float = 0.0,
        resets: int | None = None,
    ) -> Job:
        """`resets` is how many there had been when the input was taken, if that was earlier."""
        dispatcher, model = self._dispatcher, self._model
        self._check()
        size, initial = size_of(inputs), {}
        if self._routes and isinstance(inputs, Mapping):
            initial = {name: inputs[name] for name in self._routes.values() if name in inputs}
            inputs = {name: value for name, value in inputs.items() if name not in initial}
            if initial and self._has_begun:
                raise InputError(
                    f"{list(initial)} come from the stream's state, which only the first push may "
                    "set; call reset() to start again"
                )
        if not self._held:
            dispatcher.room.check(size)
        reader = self._open() if model._reader else None
        job = model._make_job(inputs, size, self._priority, tag, self._deadline_ms, reader)
        job._stream = self
        if origin is not None:
            job._origin, job.frame, job._began_ms = origin, origin.frame, began_ms
        if not self._has_begun:
            self._initial = snapshot(initial, dispatcher.arena)
        if job._feeds is not None:
            self._prepare_state(job._feeds)
        with dispatcher.lock:
            self._check()
            if resets not in (None, self._resets):
                raise JobCancelled("the stream was reset")
            self._has_begun = True
            if self._held:
                dispatcher.settle(self._held, JobDropped("a newer input took this job's place"))
            dispatcher.submit(job, None)
        dispatcher.conclude()
        return job

    def _open(self) -> Reader:
        if self._reader is None:
            signature = self._model._signature
            assert signature is not None
            for output, target in self._routes.items():
                for name, specs, role in (
                    (output, signature.outputs, "output"),
                    (target, signature.inputs, "input"),
                ):
                    if name not in (names := [spec.name for spec in specs]):
                        raise UsageError(
                            f"state maps outputs to inputs, but {name!r} is no {role}; "
                            f"the model's {role}s are {names}"
                        )
            fed = [spec for spec in signature.inputs if spec.name not in self._routes.values()]
            self._reader = Reader(fed, self._dispatcher.arena)
        return self._reader

    def _read_late(self, inputs: Any) -> Feeds:
        try:
            feeds = self._open().read(inputs)
            self._prepare_state(feeds[0])
        except Error:
            self._has_begun = self._state is not None
            raise
        return feeds

    def _prepare_state(self, given: dict[str, messages.Packed]) -> None:
        if not self._routes or self._state is not None:
            return
        assert self._model.inputs is not None
        specs = [spec for spec in self._model.inputs if spec.name in self._routes.values()]
        sizes = {
            label: size
            for spec in self._model.inputs
            if spec.name in given
            for label, size in zip(spec.shape or (), given[spec.name][1], strict=False)
            if isinstance(label, str)
        }
        unset = [spec for spec in specs if spec.name not in self._initial and not spec.optional]
        values = self._initial | {spec.name: _zeros(spec, sizes) for spec in unset}
        feeds, owners = Reader(specs, self._dispatcher.arena).read(values)
        feeds |= {name: tensors.by_value(array) for name, array in owners.items()}
        self._state = messages.SetState(self._number, self._model._load.model, self._routes, feeds)

    def _clear(self, error: Error) -> None:
        dispatcher = self._dispatcher
        with dispatcher.lock:
            for job in filter(None, [self._held, *self._sent]):
                dispatcher.settle(job, error)
            self._newest = self._failed = self._state = None
            self._resets += 1
            self._has_begun = self._state_is_sent = False
            if not isinstance(self._error, ClosedError):
                self._error = None
            if isinstance(error, ClosedError):
                self._error = error
                self._model._streams.pop(self._number, None)
                dispatcher.post(messages.EndStream(self._number))
                dispatcher.signal(self._changed)
        dispatcher.conclude()

    # The dispatcher calls the rest, under its lock.

    def _admits(self, job: Job) -> bool:
        """Take note of a job that is about to be sent, or hold it back."""
        if job._feeds is None or len(self._sent) >= _MAX_SENT:
            self._held = job
            return False
        if self._state is not None and not self._state_is_sent:
            self._state_is_sent = True
            self._dispatcher.post(self._state)
        if not self._sent:
            self._busy_since_ms = now_ms()
        if self._make_mirror:
            job._mirror = self._make_mirror()
        self._held, self._sent[job] = None, None
        return True

    def _on_end(self, job: Job) -> None:
        if job is self._held:
            self._held = None
        self._sent.pop(job, None)
        if job._state == "done":
            self._newest = job
            assert job._times is not None
            started_ms, finished_ms = job._times[:2]  # The news itself may be most of a frame old.
            self._took_ms.append(finished_ms - started_ms)
            # An input that comes early waits a little. One that comes late leaves the worker idle.
            self._usual_ms, self._busy_since_ms = min(self._took_ms), finished_ms
            self._lead_ms = self._dispatcher.period_ms or _EARLY * self._usual_ms
        elif job._state == "failed":
            self._failed = self._failed or job
        if job._state in ("done", "failed"):
            self._dispatcher.signal(self._changed)

    def _lose_state(self, cause: Error) -> None:
        if self._state_is_sent:
            self._error = StateLostError(
                f"the stream's state was lost because {cause}; call reset() to start again"
            )
            self._dispatcher.signal(self._changed)
            for job in filter(None, [self._held, *self._sent]):
                self._dispatcher.settle(job, self._error)


def _zeros(spec: TensorSpec, sizes: dict[str, int]) -> Any:
    shape: Any = [sizes.get(size) if isinstance(size, str) else size for size in spec.shape or ()]
    if spec.shape is None or None in shape or not spec.type.startswith("tensor"):
        raise InputError(f"the size of state {spec} is unknown; give its value in the first push")
    return np.zeros(shape, spec.dtype)
