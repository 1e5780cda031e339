"""`Signal`, a flag that can be waited for under trio, under asyncio, or in a thread or greenlet.

`Loop` hides the differences between trio and asyncio. This file imports neither, and looks in
`sys.modules` for the one that the application uses.
"""

import functools
import queue
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Sized
from typing import Any

from ..._transport import greenlets
from ..._vocabulary.errors import UsageError

_CENTURY_S = 3e9


class Signal:
    """Something to wait for, from any thread. A waiter may be woken more than once."""

    is_set = False

    def __init__(self) -> None:
        self.waiters: list[Callable[[], object]] = []

    def subscribe(self, wake: Callable[[], object]) -> None:
        self.waiters.append(wake)
        if self.is_set:
            wake()

    def unsubscribe(self, wake: Callable[[], object]) -> None:
        try:
            self.waiters.remove(wake)
        except ValueError:
            pass

    def set(self) -> None:
        self.is_set = True
        for wake in (*self.waiters,):
            wake()


def current_task() -> Any:
    """The trio or asyncio task that is running, if any."""
    # This runs in every frame, and trio is slow to say that it is not running. But trio sets the
    # async generator hooks wherever it runs, so check those first.
    if sys.get_asyncgen_hooks()[0] and (lowlevel := _trio_if_in_a_task()):
        return lowlevel.current_task()
    if (asyncio := sys.modules.get("asyncio")) and (loop := asyncio._get_running_loop()):
        return asyncio.current_task(loop)
    return None


def current_loop() -> Loop:
    if lowlevel := _trio_if_in_a_task():
        kind: type[Loop] = _Trio
        native = lowlevel.current_trio_token()
    elif (asyncio := sys.modules.get("asyncio")) and (native := asyncio._get_running_loop()):
        kind = _Asyncio
    else:
        raise UsageError("this must be awaited under trio or asyncio; elsewhere use Job.wait()")
    loop: Loop | None = getattr(_latest, "loop", None)
    if loop is None or loop.native is not native:
        loop = _latest.loop = kind(native)
    return loop


def _trio_if_in_a_task() -> Any:
    """Give `trio.lowlevel` if the caller is in a trio task, and otherwise None.

    Another thread may be half way through importing trio, so `in_trio_task` may not exist yet.
    """
    lowlevel = sys.modules.get("trio.lowlevel")
    return lowlevel if getattr(lowlevel, "in_trio_task", bool)() else None


def block_until(signal: Signal, timeout_s: float | None) -> bool:
    """Block until the signal wakes this thread. Gives False if the time runs out first."""
    wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
    wake = functools.partial(wakeups.put, None)
    if (hub := greenlets.hub_behind("queue")) is not None:
        # Another real thread cannot wake gevent's queue, so the wake-up goes through gevent's hub.
        # The wait always gets a timeout, since a hub with no timer would take it for a deadlock.
        wake = functools.partial(hub.loop.run_callback_threadsafe, wake)
        timeout_s = _CENTURY_S if timeout_s is None else timeout_s
    try:
        signal.subscribe(wake)
        wakeups.get(timeout=timeout_s)
    except queue.Empty:
        return False
    finally:
        signal.unsubscribe(wake)
    return True


_latest = threading.local()


class Loop:
    """The few operations that the runtime needs from a trio or asyncio event loop."""

    library: str

    def __init__(self, native: Any) -> None:
        self.native = native
        self.thread = threading.get_ident()

    async def until(self, signal: Signal) -> None:
        """Wait for `signal`. This is always a checkpoint, and can be cancelled."""
        raise NotImplementedError

    async def sleep(self, seconds: float) -> None:
        await sys.modules[self.library].sleep(seconds)

    def soon(self, callback: Callable[[], object]) -> None:
        """Call `callback` after the tasks that are runnable now. Call this on the loop's thread."""
        raise NotImplementedError

    def watch(self, sock: socket.socket, on_readable: Callable[[], bool], backlog: Sized) -> bool:
        """Have the loop call `on_readable` whenever `sock` or `backlog` has data.

        The calls stop when `on_readable` gives False. This method gives False if the loop cannot
        watch sockets.
        """
        raise NotImplementedError


class _Trio(Loop):
    library = "trio"

    def __init__(self, native: Any) -> None:
        super().__init__(native)
        self._trio = sys.modules["trio"]

    async def until(self, signal: Signal) -> None:
        lowlevel = self._trio.lowlevel
        if signal.is_set:
            await lowlevel.checkpoint()
            return
        task, waiting = lowlevel.current_task(), False

        def resume() -> None:
            nonlocal waiting
            if waiting:
                waiting = False
                lowlevel.reschedule(task)

        def wake() -> None:
            if waiting and threading.get_ident() == self.thread:
                resume()
                return
            try:
                self.native.run_sync_soon(resume)
            except self._trio.RunFinishedError:
                pass

        def abort(_: object) -> Any:
            nonlocal waiting
            waiting = False
            return lowlevel.Abort.SUCCEEDED

        try:
            signal.subscribe(wake)
            waiting = True
            await lowlevel.wait_task_rescheduled(abort)
        finally:
            waiting = False
            signal.unsubscribe(wake)

    def soon(self, callback: Callable[[], object]) -> None:
        self.native.run_sync_soon(callback)

    def watch(self, sock: socket.socket, on_readable: Callable[[], bool], backlog: Sized) -> bool:
        async def watch_worker() -> None:
            with own:
                await self._trio.lowlevel.wait_readable(own)
                while on_readable():
                    if backlog:
                        await self._trio.lowlevel.checkpoint()
                    else:
                        await self._trio.lowlevel.wait_readable(own)

        own = sock.dup()  # Use a duplicate, so that no other thread can close it under the loop.
        self._trio.lowlevel.spawn_system_task(watch_worker)
        return True


class _Asyncio(Loop):
    library = "asyncio"

    async def until(self, signal: Signal) -> None:
        if signal.is_set:
            await self.sleep(0)
            return
        future = self.native.create_future()

        def resume() -> None:
            if not future.done():
                future.set_result(None)

        def wake() -> None:
            try:
                if threading.get_ident() == self.thread:
                    resume()
                else:
                    self.native.call_soon_threadsafe(resume)
            except RuntimeError:  # The loop has been closed.
                pass

        try:
            signal.subscribe(wake)
            await future
        finally:
            signal.unsubscribe(wake)

    def soon(self, callback: Callable[[], object]) -> None:
        self.native.call_soon(callback)

    def watch(self, sock: socket.socket, on_readable: Callable[[], bool], backlog: Sized) -> bool:
        repeats = False

        def read(is_repeat: bool = False) -> None:
            nonlocal repeats
            if own.fileno() < 0 or (repeats and not is_repeat):
                return
            if not on_readable():
                self.native.remove_reader(own)
                own.close()
                return
            repeats = bool(backlog)
            if repeats:
                self.native.call_soon(read, True)

        own = sock.dup()
        weakref.finalize(read, own.close)  # A loop that is closed just drops its readers.
        try:
            self.native.add_reader(own, read)
        except NotImplementedError:  # Windows' default loop.
            return False
        return True
