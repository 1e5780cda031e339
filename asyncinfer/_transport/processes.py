"""Pauses and measures child processes, lowers their priority, and finds the limit on threads.

This file is for the worker. It imports psutil, which the host does without.
"""

import ctypes
import math
import os
import signal
import sys
from contextlib import suppress

import psutil

from .._vocabulary.limits import MAX_THREADS
from . import threads

_IS_WINE = sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")


def pause(process: psutil.Process, paused: bool) -> None:
    """Pause or resume a child. The child must not have been reaped, or its pid could be reused."""
    with suppress(psutil.Error, ProcessLookupError):
        if sys.platform == "win32":
            (process.suspend if paused else process.resume)()
        else:  # psutil would first read a file, to see whether the pid has been used again.
            os.kill(process.pid, signal.SIGSTOP if paused else signal.SIGCONT)


def lower(process: psutil.Process) -> None:
    """Lower all of a child's threads to idle priority. This cannot be undone."""
    with suppress(psutil.Error, OSError):
        if sys.platform == "linux":
            for thread in thread_ids(process):
                with suppress(ProcessLookupError):
                    threads.lower(thread, idle=True)
        elif sys.platform == "win32":
            process.nice(psutil.IDLE_PRIORITY_CLASS)
        else:
            process.nice(19)


def thread_ids(process: psutil.Process) -> list[int]:
    try:
        return [thread.id for thread in process.threads()]
    except psutil.Error, OSError:
        return []


def computed_ms(process: psutil.Process) -> float:
    """A child's processor time. Under Wine it falls when a thread ends."""
    try:
        if _IS_WINE:  # Asked for another process's total time, Wine gives the caller's.
            return 1000 * sum(thread.user_time + thread.system_time for thread in process.threads())
        return 1000 * sum(process.cpu_times()[:2])
    except psutil.Error, OSError:
        return 0.0


def thread_allowance(spare_in_cgroup: float) -> int:
    """How many threads the worker may have: at most half of what its limits leave."""
    spare = min(spare_in_cgroup, _spare_for_user(), 2 * MAX_THREADS)
    # Round down to a power of two. Cached plans depend on this number, so it should come out the
    # same at the next launch.
    return int(2 ** int(math.log2(max(1, spare / 2))))


def _spare_for_user() -> float:
    if sys.platform != "linux":
        return math.inf  # Only Linux counts threads against `ulimit -u`.
    limit: int = psutil.Process().rlimit(psutil.RLIMIT_NPROC)[0]
    if not 0 <= limit < 16 * MAX_THREADS:
        return math.inf  # Counting takes a while, and would find plenty.
    taken: int = sum(
        process.info["num_threads"] or 0
        for process in psutil.process_iter(["uids", "num_threads"])
        if process.info["uids"] and process.info["uids"].real == os.getuid()
    )
    return limit - taken
