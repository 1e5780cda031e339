"""A page of shared numbers, for what changes too often to be worth a message."""

import mmap
from collections.abc import Iterator

from .._vocabulary.messages import Block

# The host writes these.
MARKS, RENDER_TAIL_MS = range(2)
# The worker writes these, on a cache line of their own.
HEARTBEAT, MODE, PERIOD_MS, LATE_FRAMES, SLICES, COMPUTE_MS, HOST_COPIES = range(8, 15)

MODES = ("no frames", "gaps only", "overlap")

_RING_START, _RING = 16, 512
BYTES = 8 * (_RING_START + _RING)


class Board:
    """Counters, and a ring of frame marks in which even ones begin a frame and odd ones end it."""

    def __init__(self, memory: mmap.mmap, block: Block) -> None:
        self.cells = memoryview(memory)[block[1] : block[1] + BYTES].cast("d")
        self._read = 0

    def mark(self, number: int, at_ms: float) -> None:
        self.cells[_RING_START + number % _RING] = at_ms
        self.cells[MARKS] = number + 1

    def has_marks(self) -> bool:
        return self.cells[MARKS] != self._read

    def take_marks(self) -> Iterator[tuple[bool, float]]:
        """Yield whether it begins a frame, and its time, for each mark not yet taken."""
        written = int(self.cells[MARKS])
        first, self._read = max(self._read, written - _RING // 2), written
        for number in range(first, written):
            yield number % 2 == 0, self.cells[_RING_START + number % _RING]
