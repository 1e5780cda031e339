"""Coroutines inside a loop that the user does not own: trio as a guest of the frame marks."""

import signal
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from .._vocabulary import now_ms
from .._vocabulary.errors import JobCancelled, UnfinishedError

_CLOSE_MS = 1000.0

_threads = threading.local()


class Spawned:
    """A coroutine started by `Runtime.spawn`. Use it from the thread that spawned it."""

    def __init__(self, scope: Any) -> None:
        self._scope = scope
        self._ended = False
        self._value: Any = None
        self._error: BaseException | None = None

    def done(self) -> bool:
        return self._ended

    def result(self) -> Any:
        """Give what the coroutine returned, or raise what it raised. Never waits."""
        if not self._ended:
            raise UnfinishedError("the coroutine has not finished")
        if self._error is not None:
            raise self._error
        return self._value

    def cancel(self) -> None:
        """Cancel it, which it learns at the next frame mark."""
        if not self._ended:
            self._scope.cancel()


class _GuestRun:
    """A thread can host one trio run, so the runtimes on a thread share it."""

    def __init__(self, trio: Any) -> None:
        self.ticks: deque[Callable[[], object]] = deque()
        self.users = 0
        self.stop = trio.Event()
        self.has_ended = False
        interrupt = signal.getsignal(signal.SIGINT)
        trio.lowlevel.start_guest_run(
            self.stop.wait,
            run_sync_soon_threadsafe=self.ticks.append,
            done_callback=self._end,
            host_uses_signal_set_wakeup_fd=True,
        )
        if signal.getsignal(signal.SIGINT) is not interrupt:
            signal.signal(signal.SIGINT, interrupt)  # Ctrl-C stays the host's.

    def _end(self, outcome: Any) -> None:
        self.has_ended = True
        _threads.run = None
        outcome.unwrap()


class Guest:
    """The coroutines of one runtime."""

    def __init__(self) -> None:
        import trio  # Only those who spawn pay for it, and they have usually imported it already.

        self._trio = trio
        self._thread = threading.get_ident()
        self._tasks: set[Spawned] = set()
        self._errors: deque[BaseException] = deque()
        self._run: _GuestRun | None = getattr(_threads, "run", None)
        if self._run is None and not trio.lowlevel.in_trio_run():
            self._run = _threads.run = _GuestRun(trio)
        if self._run:
            self._run.users += 1

    @property
    def is_here(self) -> bool:
        return threading.get_ident() == self._thread

    def spawn(self, function: Callable[..., Awaitable[Any]], arguments: tuple[Any, ...]) -> Spawned:
        async def spawned() -> None:
            task._error = JobCancelled("the coroutine was cancelled")
            try:
                with task._scope:
                    task._value, task._error = await function(*arguments), None
            except self._trio.Cancelled:
                raise
            except BaseException as error:
                task._error = error
                self._errors.append(error)
            finally:
                task._ended = True
                self._tasks.discard(task)

        task = Spawned(self._trio.CancelScope())
        self._tasks.add(task)
        self._trio.lowlevel.spawn_system_task(spawned, name=function)
        return task

    def step(self, budget_ms: float) -> None:
        """Run coroutines until all wait or the budget is spent, then raise what one has raised."""
        if (
            self._run
            and self._run.ticks
            and self.is_here
            and not self._trio.lowlevel.in_trio_task()
        ):
            ticks, until_ms = self._run.ticks, now_ms() + budget_ms
            ticks.popleft()()
            while ticks and now_ms() < until_ms:
                ticks.popleft()()
        if self._errors:
            raise self._errors.popleft()

    def close(self) -> bool:
        """Cancel the coroutines and let them clean up. Says False if called from one of them."""
        for task in list(self._tasks):
            task.cancel()
        run = self._run
        if run is not None:
            if self._trio.lowlevel.in_trio_task():
                return False
            self._drain(run, lambda: not self._tasks)
            self._run, run.users = None, run.users - 1
            if not run.users:
                run.stop.set()
                self._drain(run, lambda: run.has_ended)
        return True

    def _drain(self, run: _GuestRun, is_over: Callable[[], bool]) -> None:
        until_ms = now_ms() + _CLOSE_MS
        while not is_over() and now_ms() < until_ms:
            if run.ticks:
                run.ticks.popleft()()
            else:
                time.sleep(0.0005)
