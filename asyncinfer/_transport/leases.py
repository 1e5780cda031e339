"""Releases a block of shared memory once no array uses it, here or in a forked child.

A lease ties a block to the array that lies in it. A forked child sees the same shared pages, not a
copy, so a block that was in use at a fork must not be reused until that child has exited. Each such
child inherits the writing end of a pipe, and end-of-file on the pipe shows that it has gone.
"""

import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from .._vocabulary.messages import Block
from .locks import RealLock


class _Fork:
    def __init__(self) -> None:
        self.reading, self.writing = os.pipe()
        if sys.platform != "win32":  # Windows has no fork.
            os.set_blocking(self.reading, False)
        self.has_ended = False


class _Lease:
    forks: tuple[_Fork, ...] = ()

    def __init__(self, release: Callable[[Block], None], block: Block) -> None:
        self.release, self.block = release, block

    def end(self) -> None:
        _leases.discard(self)
        if self.forks:
            _waiting.append(self)
        else:
            self.release(self.block)


_leases: set[_Lease] = set()
_waiting: deque[_Lease] = deque()
_forks: set[_Fork] = set()
_forking = threading.local()
_lock = RealLock()


def release_with(array: NDArray[Any], release: Callable[[Block], None], block: Block) -> None:
    """Call `release(block)`, from any thread, once `array` and every view of it are gone."""
    _leases.add(lease := _Lease(release, block))
    weakref.finalize(array, lease.end).atexit = False


def release_after_forks() -> None:
    """Release the blocks that were kept only for children that have exited. Call this regularly."""
    with _lock:
        for fork in list(_forks):
            with suppress(BlockingIOError):
                fork.has_ended = not os.read(fork.reading, 1)
            if fork.has_ended:
                _forks.remove(fork)
                os.close(fork.reading)
        for _ in range(len(_waiting)):
            lease = _waiting.popleft()
            lease.forks = tuple(fork for fork in lease.forks if not fork.has_ended)
            lease.end()


def _before_fork() -> None:
    release_after_forks()
    _forking.fork = None
    if _leases:
        _forking.fork = fork = _Fork()
        for lease in list(_leases):
            lease.forks = (*(other for other in lease.forks if not other.has_ended), fork)


def _in_parent() -> None:
    if fork := _forking.fork:
        os.close(fork.writing)
        _forks.add(fork)


def _in_child() -> None:
    global _lock
    _lock = RealLock()
    _forks.clear()
    _waiting.clear()
    _leases.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
