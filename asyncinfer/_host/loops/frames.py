"""A runtime's frame marks, which tell the worker when each frame begins and ends.

A mark writes the time to shared memory. It also gives the coroutines from `Runtime.spawn` a turn to
run, through the `Guest` that holds them.
"""

import threading
from collections.abc import Awaitable, Callable
from typing import Any

from ..._vocabulary import messages, now_ms
from ..._vocabulary.errors import UsageError
from ..._vocabulary.limits import STOPPED_MS
from ..process.connection import Connection
from .guest import Guest, Spawned
from .signals import current_task


class Frames:
    """The frame marks of one runtime. `Runtime.frame` gives this object as a context manager."""

    def __init__(self, connection: Connection, step_budget_ms: float) -> None:
        self.guest: Guest | None = None
        self._connection, self._counters = connection, connection.counters
        self._step_budget_ms, self._began_ms = step_budget_ms, 0.0

    def begin(self) -> None:
        connection, marks = self._connection, self._counters
        earlier_ms, self._began_ms = self._began_ms, (now := now_ms())
        if connection.is_forked:
            connection.ledger.check()
        if marks.written % 2:  # The last frame was left by an exception, or has no end mark.
            marks.mark(now)
        marks.mark(now)
        if now - earlier_ms >= STOPPED_MS:
            connection.tell(messages.Resumed())
        connection.frame = marks.written // 2
        connection.drawer = threading.get_ident(), current_task()
        if self.guest:
            self.step()

    def end(self, *_: object) -> None:
        connection = self._connection
        try:
            if self.guest:
                self.step(ends_frame=True)
        finally:
            if self._counters.written % 2 and not connection.is_forked:
                self._counters.mark(now := now_ms())
                if connection.recorder.is_on:
                    connection.recorder.note(
                        "frames", f"frame {connection.frame}", self._began_ms, now
                    )

    __enter__, __exit__ = begin, end

    def step(self, *, ends_frame: bool = False) -> None:
        if (guest := self.guest) is None:
            return
        if self._connection.ledger.error and guest.is_here:
            self.close()  # Another thread has closed the runtime.
        else:
            guest.has_frames = self._connection.frame is not None
            guest.step(self._step_budget_ms, ends_frame=ends_frame)

    def spawn(self, function: Callable[..., Awaitable[Any]], arguments: tuple[Any, ...]) -> Spawned:
        self._connection.ledger.check()
        if not callable(function):
            raise UsageError("spawn() takes a function and its arguments: spawn(f, x), not f(x)")
        self.guest = self.guest or Guest()
        if not self.guest.is_here:
            raise UsageError("spawn() must always be called from the thread that marks frames")
        self.guest.has_frames = self._connection.frame is not None
        return self.guest.spawn(function, arguments)

    async def after_draw(self) -> None:
        if self.guest is None or not self.guest.is_inside:
            raise UsageError("after_draw() is for coroutines that this runtime has spawned")
        await self.guest.after_draw()

    def close(self) -> None:
        if self.guest and self.guest.is_here and self.guest.close():
            self.guest = None
