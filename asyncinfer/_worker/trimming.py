"""Decides when to trim: to give the system back memory that finished jobs left in ORT's arena.

After a trim, the next job that needs the memory must touch new pages, which is slow. So if the
memory keeps coming back, the wait before the next trim doubles each time.
"""

_LEAST_BYTES = 256 << 20
_NEW_PEAK_FACTOR = 1.25
_FIRST_WAIT_MS, _LONGEST_WAIT_MS = 3000.0, 300_000.0


class Trimming:
    def __init__(self) -> None:
        self._peak_bytes = self._jobs = 0
        self._wait_ms = self._due_ms = 0.0

    def step(self, now_ms: float, held_bytes: int, jobs: int) -> bool:
        """Say whether to trim now. `jobs` counts those that have ended."""
        if held_bytes < _LEAST_BYTES or jobs == self._jobs:
            return False
        if held_bytes > _NEW_PEAK_FACTOR * self._peak_bytes:
            self._peak_bytes, self._wait_ms = held_bytes, _FIRST_WAIT_MS
            self._due_ms = now_ms + self._wait_ms
        if now_ms < self._due_ms:
            return False
        self._peak_bytes, self._jobs = held_bytes, jobs
        self._wait_ms = min(2 * self._wait_ms, _LONGEST_WAIT_MS)
        self._due_ms = now_ms + self._wait_ms
        return True
