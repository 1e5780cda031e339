"""Controls the helper threads of one ONNX Runtime (ORT) session, which are its intra-op pool.

A session divides each node's work among a fixed number of threads, and its results can depend on
that number. But the calling thread does every share that no helper has picked up. So if the helpers
are made to rest, a run gives the same bits and is as efficient as a one-thread session. That
matters whenever cores are scarce, because the caller spins while it waits for a helper that has
lost its core.

ORT documents that `run_async` calls back on one of the helpers. To make a helper rest, this file
starts a run that fails at once, and blocks in that run's callback.
"""

import threading
from collections.abc import Callable
from typing import Any

import onnxruntime as ort

_PATIENCE_S = 10.0
_MOST_CALLS_PER_HELPER = 16
"""The most callbacks that may be outstanding for each helper.

Several may be needed, as ORT queues each on a random helper, which may be resting already.
"""


class Helpers:
    def __init__(self, session: Any, count: int) -> None:
        self.ids: set[int] = set()
        """The operating system's thread ids of the helpers that have run a callback so far."""
        self._run_async, self._count = session._sess.run_async, count
        self._outputs = [session.get_outputs()[0].name]
        self._failing = ort.RunOptions()
        self._failing.terminate = True
        self._changed = threading.Condition()
        self._should_rest = False
        self._resting = self._calls = self._caller = 0
        self._on_meeting: Callable[[], None] = lambda: None

    def meet(self, on_each: Callable[[], None]) -> None:
        """Learn the helpers' `ids`, and have each helper call `on_each` on its own thread.

        This waits for all of the helpers, so no run may be under way.
        """
        self._on_meeting = on_each
        with self._changed:
            for _ in range(int(_PATIENCE_S / 0.001)):
                self.rest(True)
                if self._changed.wait_for(lambda: self._resting == self._count, 0.001):
                    break
                if self._calls >= _MOST_CALLS_PER_HELPER * self._count:
                    # The callbacks are all queued on helpers that are resting already, so start
                    # over.
                    self.dismiss()
            self.dismiss()

    def rest(self, should_rest: bool) -> None:
        """Ask the helpers to rest or to resume, without waiting for them.

        Call this again now and then, since one call may not reach every helper.
        """
        if should_rest == self._should_rest and self._resting == self._count * should_rest:
            return
        with self._changed:
            self._should_rest = should_rest
            self._changed.notify_all()
            room = _MOST_CALLS_PER_HELPER * self._count - self._calls
            self._caller = threading.get_native_id()
            for _ in range(min(self._count, room) * should_rest * (self._resting < self._count)):
                self._calls += 1
                self._run_async(self._outputs, {}, self._call_back, None, self._failing)

    def dismiss(self) -> None:
        """Wake the helpers and wait until none rests. Do this before destroying the session."""
        with self._changed:
            self.rest(False)
            self._changed.wait_for(lambda: not self._calls, _PATIENCE_S)

    def _call_back(self, *_: object) -> None:
        with self._changed:
            if (thread := threading.get_native_id()) == self._caller:
                self._calls -= 1  # ORT makes the call at once if the helper's queue is full.
                return
            if thread not in self.ids:
                self.ids.add(thread)
                self._on_meeting()
            self._resting += 1
            if self._resting == self._count:
                self._changed.notify_all()
            self._changed.wait_for(lambda: not self._should_rest)
            self._resting, self._calls = self._resting - 1, self._calls - 1
            if not self._calls:
                self._changed.notify_all()
