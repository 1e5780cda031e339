"""Keeping inference off the render thread's core, and lending that core between frames.

Idle priority alone falls short on Linux. A thread that waits behind the render thread is given a
whole scheduler tick now and then, which makes frames late. If it is one of ORT's helpers, all the
others wait for it meanwhile. So no thread at idle priority may use that core.

Where inference has a thread for every core, that would waste the gaps. There one thread, the
executor, is moved onto the core for each gap and away before the next frame.

The thread that moves it sleeps on that very core, so it gets to run when the render thread rests.
It is apart from the controller because a turn of that loop, with the caches as inference leaves
them, costs several times as much.
"""

import queue
import threading
from contextlib import suppress
from typing import NamedTuple

from .._scheduling.frames import WAKE_MS, Rhythm
from .._transport import system
from .._transport.counters import Counters
from .._vocabulary import now_ms

_RECHECK_S = 0.05
"""How often to see whether the render thread has changed core, where nothing is lent."""


class Order(NamedTuple):
    threads: int
    """How many executors there are. Their pools inherit their cores, but they inherit none."""
    borrower: int | None
    """The id of the thread that may have the core in gaps."""
    is_hurried: bool
    """The render thread waits for a job, and so has no use for its core."""


class Steering:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._order: Order | None = None
        self._rhythm = Rhythm(0, 0, 0)
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        threading.Thread(target=self._steer, daemon=True).start()

    def follow(self, order: Order | None, rhythm: Rhythm) -> None:
        """With no order, every thread may use every core."""
        self._rhythm = rhythm
        if order != self._order:
            self._order = order
            self._orders.put(order)

    def _steer(self) -> None:
        order = avoided = borrower = timeout_s = None
        while True:
            with suppress(queue.Empty):
                order = self._orders.get(timeout=timeout_s)
            began_ms, ended_ms, core = self._counters.latest_frame()
            if avoided != (avoided := order and (core, order.threads)):
                system.keep_idle_threads_off(core if order else None)
                system.pin_thread(core)
                borrower = None
            if order is None:
                timeout_s = None
                continue
            now = now_ms()
            is_gap, until_ms = self._rhythm.phase(began_ms, ended_ms, now)
            wanted = order.borrower if is_gap or order.is_hurried else None
            if wanted != borrower:
                for thread in filter(None, (borrower, wanted)):
                    system.move_thread(thread, core, onto=thread == wanted)
                borrower = wanted
            timeout_s = max(until_ms - now, WAKE_MS) / 1000 if order.borrower else _RECHECK_S
