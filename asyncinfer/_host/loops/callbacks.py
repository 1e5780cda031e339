"""Running the done-callbacks of jobs.

One thread runs them in order. If a callback takes longer than `PATIENCE_MS`, a new thread takes
over the queue, so that the slow callback does not hold up the rest.
"""

import math
import queue
import sys
import threading
from collections.abc import Callable, Iterable

from ..._transport import greenlets, threads
from ..._vocabulary import now_ms

PATIENCE_MS = 20.0
_MOST_THREADS = 32

Once = list[Callable[[], object]]
"""A list of one callback, which is removed when it is called. So posting it twice does no harm."""


class Callbacks:
    """The queue of callbacks and its threads.

    Any thread may `post`; the supervisor does the rest.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Once | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._busy_since_ms = math.inf
        self._is_discarded = False

    @property
    def is_idle(self) -> bool:
        return self._queue.empty() and self._busy_since_ms == math.inf

    def post(self, callbacks: Iterable[Once]) -> None:
        for callback in callbacks:
            self._queue.put(callback)

    def attend(self) -> bool:
        """Start a thread if one is needed. Says whether any callback has yet to start."""
        if self._queue.empty():
            return False
        with self._lock:
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            is_stuck = not self._threads or now_ms() - self._busy_since_ms > PATIENCE_MS
            if is_stuck and len(self._threads) < _MOST_THREADS:
                thread = threading.Thread(
                    target=self._run, name="asyncinfer callbacks", daemon=True
                )
                self._threads.append(thread)
                self._busy_since_ms = math.inf
                thread.start()
        return True

    def close(self) -> None:
        self._queue.put(None)
        if self._threads and self._busy_since_ms == math.inf:
            self._threads[-1].join(PATIENCE_MS / 1000)

    def discard(self) -> None:
        """In a forked child, leave the callbacks that are due to the parent."""
        self._is_discarded = True

    def _run(self) -> None:
        threads.never_preempt()
        while (once := self._queue.get()) is not None:
            if self._is_discarded:
                greenlets.halt()
            with self._lock:
                self._busy_since_ms = now_ms()
            if once:
                call(once.pop())
            with self._lock:
                if self._threads[-1] is not threading.current_thread():
                    return
                self._busy_since_ms = math.inf


def call(callback: Callable[[], object]) -> None:
    try:
        callback()
    except BaseException as error:
        if (
            isinstance(error, KeyboardInterrupt)
            and threading.current_thread() is threading.main_thread()
        ):
            raise
        sys.excepthook(type(error), error, error.__traceback__)
