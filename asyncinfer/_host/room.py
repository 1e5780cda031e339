"""The limits on pending work, and the queue of tasks that wait for room under them."""

from collections import deque
from typing import TYPE_CHECKING

from .._vocabulary.errors import LimitError
from .loops import Loop, Signal

if TYPE_CHECKING:
    from .dispatcher import Dispatcher


class Room:
    """The dispatcher keeps the counts, under its lock."""

    def __init__(self, dispatcher: "Dispatcher", max_jobs: int, max_bytes: int) -> None:
        self.jobs = self.bytes = 0
        self._dispatcher, self._max_jobs, self._max_bytes = dispatcher, max_jobs, max_bytes
        self._turns: deque[list[Signal]] = deque()

    def must_queue(self, size: int) -> bool:
        return bool(self._turns) or not self._fits(size)

    def check(self, size: int) -> None:
        if not self._fits(size) and not self._dispatcher.error:
            raise LimitError(
                f"{self.jobs} jobs and {self.bytes:,} bytes are pending, and this one has "
                f"{size:,}; the limits are max_pending={self._max_jobs} and "
                f"max_pending_bytes={self._max_bytes:,}. Wait for some, or use a stream"
            )

    async def wait(self, loop: Loop, size: int) -> None:
        """First come, first served. Each task that leaves the queue wakes the next."""
        if size > self._max_bytes:
            self.check(size)
        dispatcher, turn = self._dispatcher, [Signal()]
        try:
            with dispatcher.lock:
                self._turns.append(turn)
            while True:
                with dispatcher.lock:
                    if dispatcher.error or (self._turns[0] is turn and self._fits(size)):
                        return
                    turn[0] = Signal()
                await loop.until(turn[0])
        finally:
            with dispatcher.lock:
                self._turns.remove(turn)
                self.offer()
            dispatcher.conclude()

    def offer(self) -> None:
        if self._turns:
            self._dispatcher.signal(self._turns[0][0])

    def _fits(self, size: int) -> bool:
        return self.bytes + size <= self._max_bytes and self.jobs < self._max_jobs
