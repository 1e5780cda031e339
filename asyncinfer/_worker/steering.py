"""Keeps inference off the render thread's core, and lends it that core between frames.

Idle priority is not enough on Linux. A thread that waits behind the render thread is now and then
given a whole scheduler tick, which makes a frame late. If the waiting thread is one of ORT's
helpers, the other helpers wait for it too. And priority has no effect at all on a thread that runs
on the SMT sibling of the render thread's core.

On a small machine, leaving a whole core unused would waste the gaps between frames. There one
thread may borrow the core for each gap, and is moved away before the next frame.

A steering thread does the moving. It sleeps on the render thread's core, so it gets to run when the
render thread rests. The controller does not do this itself, because a turn of its loop costs
several times as much once inference has emptied the processor's caches.
"""

import queue
import threading
from contextlib import suppress
from typing import NamedTuple

from .._scheduling.frames import WAKE_MS, Rhythm
from .._transport import threads
from .._transport.counters import Counters
from .._vocabulary import now_ms
from .._vocabulary.machine import Machine

_RECHECK_S = 0.05
"""How often to see whether the render thread has changed core, where nothing is lent."""


class Order(NamedTuple):
    """The controller's instruction to the steering thread: which threads may run where."""

    groups: tuple[frozenset[int], ...]
    """The ids of the threads that compute."""
    keeps_off: bool = False
    """Whether the threads must avoid the render thread's core. If not, they may use every core."""
    cores: int | None = None
    """How many cores the threads may use. None means all but the render thread's."""
    borrower: int | None = None
    """The id of the thread that may use the render thread's core between frames."""
    must_borrow: bool = False
    """Whether the borrower is pinned to that core, to leave the other cores to its helpers."""
    is_hurried: bool = False
    """The render thread waits for a job, and so has no use for its core."""


class Steering:
    def __init__(self, machine: Machine, counters: Counters) -> None:
        self._machine, self._counters = machine, counters
        self._order, self._rhythm = Order(()), Rhythm(0, 0, 0)
        self._orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        threading.Thread(target=self._steer, daemon=True).start()

    def follow(self, order: Order, rhythm: Rhythm) -> None:
        self._rhythm = rhythm
        if order != self._order:
            self._order = order
            self._orders.put(order)

    def _steer(self) -> None:
        threads.never_preempt()
        every_cpu, order, timeout_s = self._machine.cpus, Order(()), None
        place, cpus, groups, loan = None, every_cpu, order.groups, None
        while True:
            with suppress(queue.Empty):
                order = self._orders.get(timeout=timeout_s)
            began_ms, ended_ms, cpu = self._counters.latest_frame()
            if place != (place := order.keeps_off and (cpu, order.cores)):
                cpus = self._machine.cpus_beside(cpu, order.cores) if place else every_cpu
                groups, loan = (), None
                threads.pin(0, {cpu})
            if groups != order.groups:
                for thread in (t for group in order.groups if group not in groups for t in group):
                    threads.pin(thread, cpus)
                groups = order.groups
            # A graphics driver may go on drawing for `tail_ms` after the frame's end mark. Only a
            # pinned borrower must wait for that, since any other can move to a different core.
            rhythm = self._rhythm if order.must_borrow else self._rhythm._replace(tail_ms=0.0)
            is_gap, until_ms = rhythm.phase(began_ms, ended_ms, now := now_ms())
            may_borrow = order.borrower if is_gap or order.is_hurried else None
            wanted = (may_borrow, order.must_borrow) if may_borrow else None
            if wanted != loan:
                if loan:
                    threads.pin(loan[0], cpus)
                if loan := wanted:
                    threads.pin(loan[0], {cpu} if order.must_borrow else every_cpu)
            timeout_s = max(until_ms - now, WAKE_MS) / 1000 if order.borrower else _RECHECK_S
            timeout_s = timeout_s if order.keeps_off else None
