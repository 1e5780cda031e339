"""`Stream`, the caller's handle on a flow of inputs that run one after another.

The stream's jobs and results belong to its epoch, which is its life from one reset to the next. The
ledger, the host's state machine, decides which of the jobs are sent and which are dropped.
"""

import functools
import weakref
from typing import Any, Self

from .._vocabulary import now_ms
from .._vocabulary.errors import ClosedError
from . import intake
from .job import Job
from .loops.signals import current_loop
from .loops.waiting import result_of
from .process.connection import Connection
from .state.states import JobState, StreamState


class Stream:
    """Made by `Model.stream`. Any thread may use it, and only `async for` waits."""

    def __init__(self, connection: Connection, stream: StreamState, keeps_alive: object) -> None:
        self._connection, self._ledger, self._stream = connection, connection.ledger, stream
        self._keeps_alive = keeps_alive
        self._close = functools.partial(connection.apply, self._ledger.close_stream, stream)
        weakref.finalize(self, connection.tasks.put, self._close).atexit = False

    def push(self, inputs: Any, tag: Any = None) -> Job:
        """Copy the inputs and give their job. Never waits.

        With `keep="newest"`, the previous input is dropped unless its job has started.

        The first push, and the first after `reset`, may include values for the state's inputs.
        Otherwise the state starts as zeros. Raises `LimitError` if too much is pending.
        """
        return intake.push(self._connection, self._stream, self, inputs, tag)

    def poll(self) -> Job | None:
        """Give a finished job not yet seen, if any: the newest, or with `keep="all"` the next.

        A job that has failed raises its error here, once.
        """
        stream = self._stream
        for advance in stream.on_poll:
            advance()
        if not stream.epoch.results or (stream.keep == "all" and not stream.has_result):
            # Most frames take this path, so call `check` only if there is an error to raise.
            if self._ledger.error or stream.model.error or stream.epoch.error:
                self._ledger.check(stream.model, stream)
            return None
        # `take` sends no message and wakes nobody, so the lock is enough, without `apply`.
        with self._connection.lock:
            taken = self._ledger.take(stream)
        if taken is None:
            return None
        job: JobState = taken[0]
        handle: Job = taken[1]
        if job.outcome != "done":
            result_of(job)
        return handle

    @property
    def wants_input(self) -> bool:
        """Whether an input pushed now would be used soon, rather than go stale or be replaced."""
        return wants_input(self._connection, self._stream, None, 0)

    def reset(self) -> None:
        """Cancel what is pending, and start the state afresh.

        Results not yet polled are forgotten, unless the stream keeps all.
        """
        self._connection.apply(self._ledger.reset, self._stream)

    def close(self) -> None:
        """Cancel what is pending and refuse further inputs.

        `async for` then ends, after giving any results that the stream has kept.
        """
        self._close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Job:
        loop, connection = current_loop(), self._connection
        while True:
            awaited = connection.apply(self._ledger.watch, self._stream)
            try:
                if awaited:
                    connection.before_waiting(awaited, blocking=False)
                await loop.until(self._stream.changed)
            finally:
                if awaited:
                    connection.after_waiting(awaited)
            try:
                if job := self.poll():
                    return job
            except ClosedError:
                raise StopAsyncIteration from None


def wants_input(
    connection: Connection, stream: StreamState, delay_ms: float | None, ahead: int
) -> bool:
    """Whether an input that is taken now would be used soon.

    The input needs `delay_ms` to reach the stream, or None if it is pushed directly. `ahead` other
    inputs are already on their way.
    """
    epoch = stream.epoch
    if not (epoch.sent or epoch.unsent or ahead):
        return True
    sent, period_ms, now = [*epoch.sent], connection.period_ms, now_ms()
    if len(sent) == 2 and delay_ms is None and stream.keep == "newest" and not stream.routes:
        return stream.pace.is_stale(now - sent[1].began_ms, period_ms)
    if epoch.unsent or len(sent) > 1:
        return False
    return stream.pace.is_free_soon(now, period_ms, bool(sent), delay_ms, ahead)


def behind_stream(stream: Stream) -> tuple[Connection, StreamState]:
    return stream._connection, stream._stream
