"""Running the coroutines from `Runtime.spawn` inside a frame loop that is not an event loop.

This uses trio's guest mode, in which trio hands over its work as short callbacks, here called
ticks. Each frame mark runs ticks until there are none or its time budget is spent. If the
application already runs trio on this thread, the coroutines join that run instead.
"""

import inspect
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from ..._vocabulary import now_ms
from ..._vocabulary.errors import JobCancelled, UnfinishedError, UsageError
from .importing import trio_if_imported
from .signals import Signal, current_loop

_CLOSE_MS = 1000.0
_NEGLECT_S = 3.0
_NEGLECTED = (
    "nothing has advanced the coroutines that were spawned; mark frames, or call runtime.step() "
    "from a timer"
)

_threads = threading.local()
_current: ContextVar[Guest | None] = ContextVar("guest", default=None)


class Spawned:
    """A coroutine started by `Runtime.spawn`. Use it from the thread that spawned it."""

    def __init__(self) -> None:
        self._scope: Any = None
        self._has_begun = self._ended = self._is_cancelled = False
        self._value: Any = None
        self._error: BaseException | None = None

    def done(self) -> bool:
        return self._ended

    def result(self) -> Any:
        """Give what the coroutine returned, or raise what it raised. Never waits."""
        if not self._ended:
            raise UnfinishedError(
                "the coroutine has not finished" if self._has_begun else _NEGLECTED
            )
        if self._error is not None:
            raise self._error
        return self._value

    def cancel(self) -> None:
        """Ask the coroutine to stop. It sees the cancellation at the next frame mark."""
        self._is_cancelled = True
        if self._scope and not self._ended:
            self._scope.cancel()


class _GuestRun:
    """A thread can host one trio run, so the runtimes on a thread share it."""

    def __init__(self, trio: Any) -> None:
        self.ticks: deque[Callable[[], object]] = deque()
        self.users = 0
        self.stop = trio.Event()
        self.has_ended = False
        self.spinning = 0
        """How many tasks are waiting for an end mark.

        They yield in a loop to stay runnable. Otherwise trio would go to sleep on a thread of its
        own, and could not be woken in time to resume them within that mark.
        """
        interrupt = signal.getsignal(signal.SIGINT)
        trio.lowlevel.start_guest_run(
            self.stop.wait,
            run_sync_soon_threadsafe=self.ticks.append,
            done_callback=self._end,
            host_uses_signal_set_wakeup_fd=True,
        )
        if signal.getsignal(signal.SIGINT) is not interrupt:
            signal.signal(signal.SIGINT, interrupt)  # Leave Ctrl-C to the application, not to trio.

    def _end(self, outcome: Any) -> None:
        self.has_ended = True
        _threads.run = None
        outcome.unwrap()


class Guest:
    """The coroutines of one runtime."""

    def __init__(self) -> None:
        self._trio: Any = None
        self._thread = threading.get_ident()
        self._tasks: set[Spawned] = set()
        self._unstarted: deque[Callable[[], object]] = deque()
        """Coroutines that wait for trio to be imported."""
        self._errors: deque[BaseException] = deque()
        self._run: _GuestRun | None = None
        self.has_frames = self._is_drawn = self._was_advanced = False
        self._reminder: threading.Timer | None = None
        self._at_end_mark: list[Callable[[], None]] = []

    @property
    def is_here(self) -> bool:
        """Whether the calling thread is the one on which the coroutines run."""
        return threading.get_ident() == self._thread

    @property
    def is_inside(self) -> bool:
        """Whether the caller is one of this runtime's spawned coroutines."""
        return _current.get() is self

    def spawn(self, function: Callable[..., Awaitable[Any]], arguments: tuple[Any, ...]) -> Spawned:
        async def spawned() -> None:
            task._has_begun, task._error = True, JobCancelled("the coroutine was cancelled")
            _current.set(self)
            try:
                with self._trio.CancelScope() as task._scope:
                    if task._is_cancelled:
                        task._scope.cancel()
                    task._value, task._error = await awaitable, None
            except self._trio.Cancelled:
                raise
            except BaseException as error:
                task._error = error
                self._errors.append(error)
            finally:
                task._ended = True
                self._tasks.discard(task)

        if not inspect.isawaitable(awaitable := function(*arguments)):
            name = getattr(function, "__qualname__", function)
            raise UsageError(f"spawn() takes an async function, but {name} gave {awaitable!r}")
        self._tasks.add(task := Spawned())
        self._unstarted.append(
            lambda: self._trio.lowlevel.spawn_system_task(spawned, name=function)
        )
        self._start(wait=False)
        # If the application runs trio itself, the coroutine advances without frame marks.
        needs_marks = self._run or not self._trio
        if needs_marks and not self._was_advanced and self._reminder is None:
            self._reminder = threading.Timer(_NEGLECT_S, self._remind)
            self._reminder.daemon = True
            self._reminder.start()
        return task

    def step(self, budget_ms: float, *, ends_frame: bool) -> None:
        """Run coroutines until all are waiting or the budget is spent.

        If a coroutine has failed, raise its error.
        """
        if self.is_here:
            if not self._was_advanced:
                self._stop_reminder()
            if self._unstarted:
                self._start(wait=False)
            if ends_frame and self._at_end_mark:
                calls, self._at_end_mark = self._at_end_mark, []
                for call in calls:
                    call()
            if self._run and self._run.ticks and not self._trio.lowlevel.in_trio_task():
                self._is_drawn = ends_frame
                try:
                    self._tick(self._run, budget_ms)
                finally:
                    self._is_drawn = False
        if self._errors:
            raise self._errors.popleft()

    async def after_draw(self) -> None:
        await self.at_end_mark(lambda: None)

    async def at_end_mark[T](self, work: Callable[[], T]) -> T:
        """Call `work` within the next end mark, and give its result.

        The mark itself makes the call. That matters if the application runs trio itself, because
        the task then resumes only after the mark.
        """

        def call() -> None:
            try:
                results.append(work())
            except Exception as error:
                errors.append(error)
            done.set()

        results, errors, done, run = list[T](), list[Exception](), Signal(), self._run
        self._at_end_mark.append(call)
        try:
            if run is None:
                await current_loop().until(done)
            while run and not done.is_set:
                run.spinning += 1
                try:
                    await self._trio.lowlevel.checkpoint()
                finally:
                    run.spinning -= 1
        finally:
            if call in self._at_end_mark:
                self._at_end_mark.remove(call)
        if errors:
            raise errors[0]
        return results[0]

    @property
    def awaits_drawing(self) -> bool:
        return self.has_frames and not self._is_drawn

    def close(self) -> bool:
        """Cancel the coroutines and let them clean up.

        Gives False if called from one of them, since they cannot then be run to their end.
        """
        is_neglected = self._stop_reminder() and bool(self._tasks)
        for task in list(self._tasks):
            task.cancel()
        if self._unstarted:
            self._start(wait=True)
        run = self._run
        if run is not None:
            if self._trio.lowlevel.in_trio_task():
                return False
            self._drain(run, lambda: not self._tasks)
            self._run, run.users = None, run.users - 1
            if not run.users:
                run.stop.set()
                self._drain(run, lambda: run.has_ended)
        if is_neglected:
            warnings.warn(_NEGLECTED, RuntimeWarning, stacklevel=1)
        return True

    def _start(self, *, wait: bool) -> None:
        """Hand the new coroutines to trio, if it has been imported."""
        if not self._trio:
            unstarted, self._unstarted = self._unstarted, deque()  # A failure is raised only once.
            trio = trio_if_imported(wait=wait)
            self._unstarted = unstarted
            if not trio:
                return
            self._run = getattr(_threads, "run", None)
            if self._run is None and not trio.lowlevel.in_trio_run():
                self._run = _threads.run = _GuestRun(trio)
            if self._run:
                self._run.users += 1
            self._trio = trio
        while self._unstarted:
            self._unstarted.popleft()()

    def _remind(self) -> None:
        if self._stop_reminder():
            warnings.warn(_NEGLECTED, RuntimeWarning, stacklevel=1)

    def _stop_reminder(self) -> bool:
        reminder, self._reminder, self._was_advanced = self._reminder, None, True
        if reminder:
            reminder.cancel()
        return reminder is not None

    def _tick(self, run: _GuestRun, budget_ms: float) -> None:
        until_ms, quiet_ticks, is_first = now_ms() + budget_ms, 0, True
        while run.ticks and (is_first or now_ms() < until_ms) and quiet_ticks < 2:
            run.ticks.popleft()()
            is_first = False
            # Tasks that wait for an end mark never let the ticks run out, so stop when no other
            # task is runnable. Wait for two such ticks, because a wake-up that one tick fetches
            # makes its task runnable only in the next.
            if run.spinning:
                runnable = self._trio.lowlevel.current_statistics().tasks_runnable
                quiet_ticks = quiet_ticks + 1 if runnable <= run.spinning else 0

    def _drain(self, run: _GuestRun, is_over: Callable[[], bool]) -> None:
        until_ms = now_ms() + _CLOSE_MS
        while not is_over() and now_ms() < until_ms:
            if run.ticks:
                run.ticks.popleft()()
            else:
                time.sleep(0.0005)


async def once_drawn[T](read: Callable[[], T]) -> T:
    """In a spawned coroutine, put off a read of the screen until the frame has been drawn."""
    guest = _current.get()
    return await guest.at_end_mark(read) if guest and guest.awaits_drawing else read()
