"""Lending the render thread's core to an executor between frames, and taking it back in time.

Idle priority alone falls short on Linux where inference has a thread for every core. A thread that
waits behind the render thread is given a whole scheduler tick now and then, which makes frames
late. If it is one of ORT's helpers, all the others wait for it meanwhile. And the system is slow
to spread threads onto the core again once the frame is over.

So one thread, the executor, is moved there for each gap and away before the next frame, which keeps
the helpers elsewhere. The thread that moves it sleeps on that very core, so it gets to run when the
render thread rests. It is apart from the controller because a turn of that loop, with the caches
as inference leaves them, costs several times as much.
"""

import threading
import time

from .._scheduling.frames import WAKE_MS
from .._transport import system
from .._transport.board import Board
from .._vocabulary import now_ms


class Steering:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._order: tuple[int, float, float] | None = None
        self._has_order = threading.Event()
        threading.Thread(target=self._steer, daemon=True).start()

    def follow(self, executor: int, period_ms: float, shortest_frame_ms: float) -> None:
        """`executor` is its thread's id."""
        self._order = executor, period_ms, shortest_frame_ms
        if not self._has_order.is_set():
            self._has_order.set()

    def rest(self) -> None:
        if self._order:
            self._has_order.clear()
            self._order = None

    def _steer(self) -> None:
        own_core = -1
        while True:
            if not (order := self._order):
                self._has_order.wait()
                continue
            _, period_ms, shortest_frame_ms = order
            began_ms, is_open, core = self._board.latest_frame()
            if core != own_core:
                system.pin_thread(own_core := core)
            back_ms = began_ms + period_ms - WAKE_MS
            if is_open:
                _sleep_until(began_ms + shortest_frame_ms, patient_since_ms=back_ms)
            elif now_ms() + WAKE_MS < back_ms:
                self._move(core, onto=True)
                _sleep_until(back_ms, patient_since_ms=back_ms)
                self._move(core, onto=False)
                _sleep_until(back_ms + WAKE_MS + shortest_frame_ms, patient_since_ms=back_ms)
            else:
                _sleep_until(0, patient_since_ms=back_ms)

    def _move(self, core: int, *, onto: bool) -> None:
        if order := self._order:
            system.move_thread(order[0], core, onto=onto)


def _sleep_until(at_ms: float, *, patient_since_ms: float) -> None:
    """At least for a moment, which grows as a frame becomes overdue."""
    now = now_ms()
    time.sleep(max(at_ms - now, WAKE_MS, (now - patient_since_ms) / 4) / 1000)
