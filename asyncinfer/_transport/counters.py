"""Numbers that the host and the worker share in memory, as they change too often for messages.

There are single counters and two ring buffers. The host writes a mark, which is a timestamp, to one
ring whenever a frame begins or ends. Even marks begin a frame and odd marks end it. The worker
writes samples of its activity to the other ring.
"""

import mmap
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._vocabulary.messages import Block
from .system import processor_ms
from .threads import current_cpu

# The host writes these.
MARKS, GPU_TAIL_MS, RENDER_CPU, RENDER_THREAD = range(4)
# The worker writes these, on a cache line of their own.
HEARTBEAT, MODE, PERIOD_MS, SAMPLES, SLICES, COMPUTE_MS, HOST_COPIES, HELD_BYTES = range(8, 16)

MODES = ("no frames", "gaps only", "overlap")


class Sample[T](NamedTuple):
    """What the worker did during a twentieth of a second, and its state at the end of that.

    The worker writes a number for each field. The host reads a column of many samples for each.
    """

    began_ms: T
    ended_ms: T
    core_wait_ms: T
    """How long the render thread waited for a core. Only Linux says."""
    gap_wait_ms: T
    """How long a job was ready but held back for the sake of frames."""
    budget_wait_ms: T
    """How long a job was ready but held back because `budget_ms` was spent."""
    compute_ms: T
    """The computing time of the runs that ended during this sample."""
    runs: T
    """How many runs are under way, not counting very short ones."""
    ended_runs: T
    missed_deadlines: T
    """How many of the runs that ended were dropped because of their deadline."""
    running_jobs: T
    waiting_jobs: T
    overlaps: T
    """1 if inference may run in the middle of frames."""
    unloaded_model: T
    """The number of a model whose jobs wait for it to be loaded or planned, or 0."""
    outranked_model: T
    """The number of a model whose jobs all wait for those of another, or 0."""
    our_cores: T
    others_cores: T
    """How many cores are used by programs other than the host and the worker."""
    is_full: T
    """1 if no core is to be had."""


KEPT_FRAMES, _KEPT_SAMPLES = 4096, 256
_RING_MARKS, _MOST_MARKS_TAKEN = 2 * KEPT_FRAMES, 256
_RING_START = 16
_SAMPLES_START = _RING_START + 3 * _RING_MARKS
BYTES = 8 * (_SAMPLES_START + _KEPT_SAMPLES * len(Sample._fields))


class Counters:
    def __init__(self, memory: mmap.mmap, block: Block) -> None:
        self.cells = memoryview(memory)[block.offset : block.offset + BYTES].cast("d")
        self.written = self._read = 0

    def mark(self, at_ms: float) -> None:
        cells, number = self.cells, self.written
        cells[cell := _RING_START + number % _RING_MARKS * 3] = at_ms
        # On Linux, reading these clocks can make a thread lose its core. That must not happen
        # just before the swap, so only a frame's beginning reads them.
        if not number % 2:
            cells[cell + 1], cells[cell + 2] = processor_ms()
            cells[RENDER_THREAD] = threading.get_native_id()
        cells[RENDER_CPU] = current_cpu()
        cells[MARKS] = self.written = number + 1

    def latest_frame(self) -> tuple[float, float | None, int]:
        """When the latest frame began, when it ended (None if open), and the CPU drawing it."""
        cells = self.cells
        written = int(cells[MARKS])
        begin = _RING_START + (written - 1) // 2 * 2 % _RING_MARKS * 3
        return cells[begin], None if written % 2 else cells[begin + 3], int(cells[RENDER_CPU])

    def has_marks(self) -> bool:
        return self.cells[MARKS] != self._read

    def take_marks(self) -> Iterator[tuple[bool, float, float, float]]:
        """Yield for each new mark whether it begins a frame, its time, and its `processor_ms`."""
        cells, written = self.cells, int(self.cells[MARKS])
        first, self._read = max(self._read, written - _MOST_MARKS_TAKEN), written
        for number in range(first, written):
            cell = _RING_START + number % _RING_MARKS * 3
            yield number % 2 == 0, cells[cell], cells[cell + 1], cells[cell + 2]

    def frames(self, first: int, stop: int) -> NDArray[np.float64]:
        """A row for each of these frames: its beginning, its `processor_ms` then, and its end."""
        ring = np.asarray(self.cells[_RING_START:_SAMPLES_START]).reshape(KEPT_FRAMES, 6)
        return ring.take(np.arange(first, stop), 0, mode="wrap")[:, :4]

    def add_sample(self, sample: Sample[float]) -> None:
        count = int(self.cells[SAMPLES])
        for cell, value in enumerate(sample, _SAMPLES_START + count % _KEPT_SAMPLES * len(sample)):
            self.cells[cell] = value
        self.cells[SAMPLES] = count + 1

    def samples(self) -> NDArray[np.float64]:
        """A row for each recent `Sample`, oldest first.

        The slot that the worker writes next is left out, since it may be half overwritten.
        """
        count = int(self.cells[SAMPLES])
        ring = np.asarray(self.cells[_SAMPLES_START:]).reshape(_KEPT_SAMPLES, -1)
        return ring.take(np.arange(max(0, count - _KEPT_SAMPLES + 1), count), 0, mode="wrap")
