"""The count of pending jobs and their bytes, and the queue of tasks that wait for room.

`submit` and `push` raise when a limit is reached, whereas `infer` waits its turn here. This is part
of the ledger, the host's state machine.
"""

from collections import deque

from ..._vocabulary.errors import LimitError
from ..loops.signals import Signal


class Limits:
    def __init__(self, max_jobs: int, max_bytes: int, wakeups: deque[Signal]) -> None:
        self.jobs = self.bytes = 0
        self.max_jobs, self.max_bytes, self._wakeups = max_jobs, max_bytes, wakeups
        self._turns: dict[Signal, None] = {}
        self._is_closed = False

    def check(self, nbytes: int) -> None:
        if not self._fits(nbytes):
            raise LimitError(
                f"{self.jobs} jobs and {self.bytes:,} bytes are pending, and this one has "
                f"{nbytes:,}; the limits are max_pending={self.max_jobs} and "
                f"max_pending_bytes={self.max_bytes:,}. Wait for some, or use a stream that "
                "keeps the newest"
            )

    def must_queue(self, nbytes: int) -> bool:
        return bool(self._turns) or not self._fits(nbytes)

    def take_turn(self, turn: Signal, nbytes: int) -> bool:
        """Join the queue, and say whether the caller may go ahead. First come, first served.

        After False, wait for `turn` to be set and ask again. Call `leave` at the end in any case.
        """
        if nbytes > self.max_bytes:
            self.check(nbytes)
        self._turns[turn], turn.is_set = None, False
        return self._is_closed or (next(iter(self._turns)) is turn and self._fits(nbytes))

    def leave(self, turn: Signal) -> None:
        self._turns.pop(turn, None)
        self.offer()

    def offer(self) -> None:
        """Wake the first task in the queue, so that it checks for room again."""
        if self._turns:
            self._wakeups.append(next(iter(self._turns)))

    def close(self) -> None:
        self._is_closed = True
        self.offer()

    def _fits(self, nbytes: int) -> bool:
        return self.bytes + nbytes <= self.max_bytes and self.jobs < self.max_jobs
