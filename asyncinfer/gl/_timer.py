"""Finding out, frames later, when the GPU really finished each frame.

Each frame puts a timestamp query behind its drawing commands, and a later frame collects the answer
without waiting. The time from the end of the frame on the CPU to that timestamp is the frame's
tail.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from .._host.graphics import Runtime, RuntimePort
from .._vocabulary import now_ms
from .._vocabulary.errors import GLError
from . import _enums as E
from ._ring import Owner
from ._state import Borrowed

_QUERIES = 8
# The GPU's clock slowly drifts away from the CPU's, so their offset is measured again this often.
_RESYNC_MS = 5000.0


class FrameTimer(Owner):
    """Tells the scheduler how long the GPU goes on drawing after the CPU has ended each frame.

    The scheduler then holds inference on the GPU back until the drawing has finished. Use `frame`
    in place of `Runtime.frame`, or call `mark` just before `Runtime.end_frame`.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._port = RuntimePort.of(runtime)
        super().__init__()
        api = self._api
        if not api.has((3, 3), "GL_EXT_disjoint_timer_query"):
            raise GLError("this OpenGL ES driver has no timestamp queries; use Runtime.frame()")
        self.tail_ms: float | None = None
        """The time from `mark` until the GPU finished, as the median of the last few frames.

        It stays None where the driver has no clock, as on macOS.
        """
        self._runtime = runtime
        self._has_clock = api.query(api.GetQueryiv, E.TIMESTAMP, E.QUERY_COUNTER_BITS) > 0
        self._free = [api.make(api.GenQueries) for _ in range(_QUERIES * self._has_clock)]
        self._pending: deque[tuple[int, float]] = deque()
        self._tails_ms: deque[float] = deque(maxlen=7)
        self._sync()

    @contextmanager
    def frame(self) -> Iterator[None]:
        """Like `Runtime.frame`, but also calls `mark` at the end of the block."""
        with self._runtime.frame():
            yield
            self.mark()

    def mark(self) -> None:
        """Start timing this frame's drawing, and collect earlier frames' times without waiting."""
        self._check()
        api = self._api
        with Borrowed(api) as state:
            if self._pending and api.has((4, 4), "GL_ARB_query_buffer_object"):
                # If the host has a query buffer bound, GL would write the results into it.
                state.buffer(E.QUERY_BUFFER, 0)
            while self._pending and self._ask(E.QUERY_RESULT_AVAILABLE):
                drawn_ms = self._ask(E.QUERY_RESULT) / 1e6 + self._offset_ms
                query, marked_ms = self._pending.popleft()
                self._free.append(query)
                self._tails_ms.append(max(0.0, drawn_ms - marked_ms))
                self.tail_ms = median(self._tails_ms)
                self._port.report_gpu_tail(self.tail_ms)
                self._port.note("GPU", "drawing", marked_ms, max(marked_ms, drawn_ms))
        if now_ms() - self._synced_ms > _RESYNC_MS:
            self._sync()
        if self._free:
            query = self._free.pop()
            api.QueryCounter(query, E.TIMESTAMP)
            self._pending.append((query, now_ms()))
            api.Flush()

    def _ask(self, what: int) -> int:
        return self._api.wide_query(self._api.GetQueryObjectui64v, self._pending[0][0], what)

    def _sync(self) -> None:
        api = self._api
        gpu_ms = api.wide_query(api.GetInteger64v, E.TIMESTAMP) / 1e6 if self._has_clock else 0
        self._synced_ms = now_ms()
        self._offset_ms = self._synced_ms - gpu_ms

    def _release(self) -> None:
        for query in (*self._free, *(query for query, _ in self._pending)):
            self._api.delete(self._api.DeleteQueries, query)
        self._port.report_gpu_tail(0)
