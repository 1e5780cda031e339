"""Thread pools that do tasks for the controller thread, and hand the outcomes back to it.

A thread that has lowered its priority cannot raise it again, and the threads that it starts inherit
the low priority. So the controller starts every thread, and each keeps one priority.
"""

import functools
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from .._transport.channel import Bell

_Task = tuple[Callable[[], Any], Callable[[Any], None]]


class Inbox:
    """How other threads reach the controller: they post calls, and it makes them."""

    def __init__(self) -> None:
        self.bell = Bell()
        self._calls: deque[Callable[[], None]] = deque()

    def post(self, call: Callable[[], None]) -> None:
        self._calls.append(call)
        del call  # This thread may now lose its core, and must not keep a job's tensors meanwhile.
        self.bell.ring()

    def deliver(self) -> None:
        while self._calls:
            self._calls.popleft()()


class Executors:
    """Up to `size` threads of one priority, started as needed. Only the controller calls this."""

    def __init__(self, inbox: Inbox, size: int, setup: Callable[[], None] = lambda: None) -> None:
        """Each thread first calls `setup`."""
        self.ids: frozenset[int] = frozenset()
        """The system's ids of the threads."""
        self.busy: set[int] = set()
        self._inbox, self._size, self._setup = inbox, size, setup
        self._tasks: dict[int, queue.SimpleQueue[_Task]] = {}
        self._idle: list[int] = []
        self._backlog: deque[_Task] = deque()

    def launch[T](
        self, work: Callable[[], T], then: Callable[[T | Exception], None] = lambda _: None
    ) -> None:
        """The controller will call `then` with what `work` gives or raises."""
        if not self._idle and len(self._tasks) < self._size:
            self._start()
        if self._idle:
            # Take the thread that finished last, because its core's cache is still warm.
            self.busy.add(thread := self._idle.pop())
            self._tasks[thread].put((work, then))
        else:
            self._backlog.append((work, then))

    def _start(self) -> None:
        tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        thread = threading.Thread(target=self._serve, args=[tasks], daemon=True)
        thread.start()
        assert thread.native_id is not None
        self._tasks[thread.native_id] = tasks
        self._idle.append(thread.native_id)
        self.ids |= {thread.native_id}

    def _serve(self, tasks: queue.SimpleQueue[_Task]) -> None:
        self._setup()
        while True:
            self._inbox.post(self._do(*tasks.get()))

    def _do(self, work: Callable[[], Any], then: Callable[[Any], None]) -> Callable[[], None]:
        return functools.partial(self._finish, threading.get_native_id(), then, attempt(work))

    def _finish(self, thread: int, then: Callable[[Any], None], outcome: Any) -> None:
        self.busy.remove(thread)
        self._idle.append(thread)
        if self._backlog:
            self.launch(*self._backlog.popleft())
        then(outcome)


def attempt[T](work: Callable[[], T]) -> T | Exception:
    try:
        return work()
    except Exception as error:
        # Drop the traceback, whose frames would keep sessions and tensors alive.
        return error.with_traceback(None)
