"""Threads' priorities and cores, where Linux, macOS and Windows differ.

A thread is named by the system's id for it, and None is the calling thread. An ordinary user cannot
raise a priority again, so lowering one is for good.
"""

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress

CAN_LOWER_OTHERS = sys.platform != "darwin"


def lower(thread: int | None = None, *, idle: bool) -> None:
    """Lower a thread's priority a little, or so far that it uses only idle time."""
    thread = thread or threading.get_native_id()
    if sys.platform == "linux":
        if idle:
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        else:
            os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + 5)
    elif sys.platform == "win32":
        kernel, may_set_information = ctypes.windll.kernel32, 0x20
        kernel.OpenThread.restype = ctypes.c_void_p
        handle = ctypes.c_void_p(kernel.OpenThread(may_set_information, False, thread))
        kernel.SetThreadPriority(handle, -15 if idle else -1)
        kernel.CloseHandle(handle)
    else:
        assert thread == threading.get_native_id()
        utility = 0x11  # The background class would put off each timer by up to 100 ms.
        ctypes.CDLL(None).pthread_set_qos_class_self_np(utility, 0)


if sys.platform == "linux":
    current_cpu: Callable[[], int] = ctypes.PyDLL(None).sched_getcpu

    def pin(thread: int, cpus: Collection[int]) -> None:
        with suppress(OSError):  # The thread may have gone, and a sandbox may refuse.
            os.sched_setaffinity(thread, cpus)

    def never_preempt(thread: int | None = None) -> None:
        """Stop a thread from pre-empting others when it wakes. Its children inherit this.

        A greenlet on the main thread is left alone, since that thread belongs to the application.
        """
        thread = thread or threading.get_native_id()
        if thread != os.getpid():
            with suppress(OSError):  # The thread runs at idle priority already, or has gone.
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))

    def set_preempting(preempts: bool) -> None:
        """Undo `never_preempt` for the calling thread, or do it again."""
        policies = os.SCHED_BATCH, os.SCHED_OTHER
        with suppress(OSError):
            if os.sched_getscheduler(0) in policies:
                os.sched_setscheduler(0, policies[preempts], os.sched_param(0))

    def give_way(thread: int = 0) -> None:
        """Let any thread that wakes run ahead of this one, without reducing this one's CPU share.

        Since Linux 6.12, a thread that wakes pre-empts one that has asked for longer time slices.
        Earlier kernels ignore the request. Python has no `sched_setattr`, hence the raw system
        call.
        """
        never_preempt(thread)
        if call := {"x86_64": 314, "aarch64": 274}.get(os.uname().machine):
            nice, turn_ns = os.getpriority(os.PRIO_PROCESS, thread), 3_500_000
            attributes = struct.pack(
                "IIQiIQQQ", 48, os.sched_getscheduler(thread), 0, nice, 0, turn_ns, 0, 0
            )
            ctypes.CDLL(None).syscall(call, thread, attributes, 0)

    def waited_ms(process: int, thread: int) -> float | None:
        """How long a thread has ever waited for a core, if the kernel counts that."""
        try:
            with open(f"/proc/{process}/task/{thread}/schedstat", "rb", buffering=0) as file:
                return int(file.read(100).split()[1]) / 1e6
        except OSError, IndexError:
            return None

else:
    # These only fine-tune, and have no counterpart elsewhere.

    def current_cpu() -> int:
        return -1

    def pin(thread: int, cpus: Collection[int]) -> None:
        pass

    def never_preempt(thread: int | None = None) -> None:
        pass

    def set_preempting(preempts: bool) -> None:
        pass

    def give_way(thread: int = 0) -> None:
        pass

    def waited_ms(process: int, thread: int) -> float | None:
        return None
