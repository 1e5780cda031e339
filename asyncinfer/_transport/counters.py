"""A page of shared numbers, for what changes too often to be worth a message."""

import mmap
from collections.abc import Iterator

from .._vocabulary.messages import Block
from .system import current_core, process_ms

# The host writes these.
MARKS, GPU_TAIL_MS, HOST_CORE = range(3)
# The worker writes these, on a cache line of their own.
HEARTBEAT, MODE, PERIOD_MS, LATE_FRAMES, SLICES, COMPUTE_MS, HOST_COPIES = range(8, 15)

MODES = ("no frames", "gaps only", "overlap")

_RING_START, _RING = 16, 512
BYTES = 8 * (_RING_START + 2 * _RING)


class Counters:
    """Counters, and a ring of frame marks in which even ones begin a frame and odd ones end it."""

    def __init__(self, memory: mmap.mmap, block: Block) -> None:
        self.cells = memoryview(memory)[block.offset : block.offset + BYTES].cast("d")
        self.written = self._read = 0

    def mark(self, at_ms: float) -> None:
        cells, number = self.cells, self.written
        cell = _RING_START + number % _RING * 2
        # Reading this clock makes Linux end a long turn at once, so it is not done at an end.
        cells[cell], cells[cell + 1] = at_ms, 0.0 if number % 2 else process_ms()
        cells[HOST_CORE] = current_core()
        cells[MARKS] = self.written = number + 1

    def latest_frame(self) -> tuple[float, float | None, int]:
        """When it began, when it ended if it has, and the core that draws it."""
        cells = self.cells
        written = int(cells[MARKS])
        begin = _RING_START + (written - 1) // 2 * 2 % _RING * 2
        return cells[begin], None if written % 2 else cells[begin + 2], int(cells[HOST_CORE])

    def has_marks(self) -> bool:
        return self.cells[MARKS] != self._read

    def take_marks(self) -> Iterator[tuple[bool, float, float]]:
        """Yield for each new mark whether it begins a frame, its time, and CPU time or 0."""
        written = int(self.cells[MARKS])
        first, self._read = max(self._read, written - _RING // 2), written
        for number in range(first, written):
            cell = _RING_START + number % _RING * 2
            yield number % 2 == 0, self.cells[cell], self.cells[cell + 1]
