"""Shared memory, sockets, processes and clocks, where Linux, macOS and Windows differ.

Most functions are defined twice, first for Windows and then for the other systems. `send` and
`receive` return lazy iterators, so that `Channel` can store a result safely despite Ctrl-C.
"""

import ctypes
import mmap
import os
import signal
import socket
import subprocess
import sys
import time
from array import array
from collections.abc import Iterator
from typing import IO, Any

_READ_BYTES = 1 << 16
Received = tuple[Any, ...]
"""The bytes, and the control messages that bring descriptors."""

if sys.platform == "win32":
    import _winapi

    _JOB_LIMITS_BYTES, _JOB_FLAGS_OFFSET, _KILL_ON_JOB_CLOSE = 144, 16, 0x2000

    def create_memory(size: int) -> tuple[mmap.mmap, int | None, str]:
        """Make shared memory that dies with its last user. Gives its descriptor, or its name."""
        name = f"Local\\asyncinfer-{os.urandom(16).hex()}"
        return mmap.mmap(-1, size, tagname=name), None, name

    def open_memory(size: int, name: str, descriptor: int | None) -> mmap.mmap:
        """Map the peer's shared memory, or raise EOFError if the peer has gone.

        Without the check, `mmap` would silently create new memory of that name, full of zeros.
        """
        try:
            handle = _winapi.OpenFileMapping(_winapi.FILE_MAP_READ, False, name)
        except FileNotFoundError:
            raise EOFError from None
        try:
            return mmap.mmap(-1, size, tagname=name)
        finally:
            _winapi.CloseHandle(handle)

    def socket_pair() -> tuple[socket.socket, socket.socket]:
        """Make a socket pair that sends small messages at once.

        On Windows the pair uses TCP, which would delay one until the last is acknowledged.
        """
        for end in (pair := socket.socketpair()):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return pair

    def parent() -> int:
        return 0

    def is_orphan_of(pid: int) -> bool:
        """Always False: Windows has no fork, so a closed channel shows that the parent has gone.

        `getppid` is avoided because on Windows it lists every process.
        """
        return False

    def processor_ms() -> tuple[float, float]:
        """Give zeros. Windows counts processor time in steps as long as a frame, which misleads."""
        return 0.0, 0.0

    def send(
        sock: socket.socket, data: bytes | memoryview, descriptors: list[int]
    ) -> Iterator[int]:
        """Send once the result is iterated, and yield how many bytes went."""
        return map(sock.send, [data])

    def receive(sock: socket.socket) -> Iterator[Received]:
        """Receive once the result is iterated."""
        return zip(map(sock.recv, [_READ_BYTES]), [[]], strict=True)

    def start(
        command: list[str], env: dict[str, str], sock: socket.socket, log: IO[bytes] | None
    ) -> subprocess.Popen[bytes]:
        """Start a child that inherits `sock`. One with a log of its own leads a process group."""
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
        if command[0] == sys.executable != sys._base_executable:  # type: ignore[attr-defined]
            # A virtual environment's python.exe only launches the real one, under another pid.
            env = env | {"__PYVENV_LAUNCHER__": sys.executable}
            command = [sys._base_executable, *command[1:]]  # type: ignore[attr-defined]
        child = subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log, creationflags=flags
        )
        assert child.stdin is not None
        with child.stdin:
            child.stdin.write(sock.share(child.pid))
        return child

    def installed_pythons() -> list[str]:
        """Where the interpreter of this installation would be."""
        return [os.path.join(sys.base_exec_prefix, "python.exe")]

    def inherited_socket() -> socket.socket:
        # A job object that dies with this process takes its children along.
        kernel = ctypes.windll.kernel32
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        limits = ctypes.create_string_buffer(_JOB_LIMITS_BYTES)
        ctypes.c_uint32.from_buffer(limits, _JOB_FLAGS_OFFSET).value = _KILL_ON_JOB_CLOSE
        kernel.SetInformationJobObject(job, 9, limits, _JOB_LIMITS_BYTES)
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(-1))
        ctypes.windll.winmm.timeBeginPeriod(1)  # Otherwise no wait is shorter than a frame.
        with open(0, "rb", closefd=False) as pipe:
            return socket.fromshare(pipe.read())

    def kill_group(child: subprocess.Popen[bytes]) -> None:
        child.kill()

    def running_ms() -> float:
        """A clock for timing a thread's work.

        This is wall time, since on Windows a thread's own clock moves in steps of 15 ms.
        """
        return time.perf_counter() * 1000

    def is_private(path: os.PathLike[str]) -> bool:
        return True  # The default cache lies in the user's profile and inherits its access list.

else:
    socket_pair, parent = socket.socketpair, os.getppid

    def is_orphan_of(pid: int) -> bool:
        """Whether the parent `pid` has gone.

        The channel may not show that, since a fork of the parent can keep the other end open.
        """
        return os.getppid() != pid

    def processor_ms() -> tuple[float, float]:
        """The processor time that this process has used, and that this thread has."""
        return time.process_time() * 1000, time.thread_time() * 1000

    def create_memory(size: int) -> tuple[mmap.mmap, int | None, str]:
        """Make shared memory that dies with its last user. Gives its descriptor, or its name."""
        if sys.platform == "linux":
            # This is not bound by the size of /dev/shm. Conda's Pythons lack `os.memfd_create`.
            if (descriptor := _libc.memfd_create(b"asyncinfer", _CLOSE_ON_EXEC)) < 0:
                raise OSError(number := ctypes.get_errno(), os.strerror(number))
        else:
            import tempfile

            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        os.ftruncate(descriptor, size)
        return mmap.mmap(descriptor, size), descriptor, ""

    def open_memory(size: int, name: str, descriptor: int | None) -> mmap.mmap:
        assert descriptor is not None
        return mmap.mmap(descriptor, size)

    # Hosts may have restored SIGPIPE's default action, which a dead worker would trigger.
    _SEND_FLAGS = [getattr(socket, "MSG_NOSIGNAL", 0)]

    def send(
        sock: socket.socket, data: bytes | memoryview, descriptors: list[int]
    ) -> Iterator[int]:
        """Send once the result is iterated, and yield how many bytes went."""
        if not descriptors:
            return map(sock.send, [data], _SEND_FLAGS, strict=False)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))]
        return map(sock.sendmsg, [[data]], [rights], _SEND_FLAGS, strict=False)

    def receive(sock: socket.socket) -> Iterator[Received]:
        """Receive once the result is iterated."""
        return map(sock.recvmsg, [_READ_BYTES], [1024], strict=False)

    def start(
        command: list[str], env: dict[str, str], sock: socket.socket, log: IO[bytes] | None
    ) -> subprocess.Popen[bytes]:
        """Start a child that inherits `sock`. One with a log of its own leads a process group."""
        # Its own process group shields the child from Ctrl-C. A new POSIX session would too, but
        # Linux shares the processor evenly between sessions, which undoes low priority.
        group = None if log is None else 0
        return subprocess.Popen(
            command, env=env, stdin=sock.fileno(), stdout=log, stderr=log, process_group=group
        )

    def installed_pythons() -> list[str]:
        """Where the interpreters of this environment and of its installation would be."""
        name = f"python{sys.version_info[0]}.{sys.version_info[1]}{sys.abiflags}"
        return [os.path.join(home, "bin", name) for home in (sys.exec_prefix, sys.base_exec_prefix)]

    def inherited_socket() -> socket.socket:
        return socket.socket(fileno=0)

    def kill_group(child: subprocess.Popen[bytes]) -> None:
        try:
            os.killpg(child.pid, signal.SIGKILL)
        except ProcessLookupError, PermissionError:  # macOS gives the latter for zombies.
            pass

    def running_ms() -> float:
        """A clock that stands still while this thread is pre-empted or paused."""
        return time.thread_time() * 1000

    def is_private(path: os.PathLike[str]) -> bool:
        status = os.lstat(path)
        return status.st_uid == os.geteuid() and not status.st_mode & 0o077


if sys.platform == "linux":
    _libc, _CLOSE_ON_EXEC, _DISCARD_BYTES = ctypes.CDLL(None, use_errno=True), 1, 2 << 20

    def discard_pages(memory: mmap.mmap, offset: int, size: int) -> None:
        """Give a range of shared memory back to the system."""
        # `mmap.madvise` would hold the GIL, and one long call would hold up page faults.
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory, offset))
        for done in range(0, size, _DISCARD_BYTES):
            length = ctypes.c_size_t(min(_DISCARD_BYTES, size - done))
            _libc.madvise(ctypes.c_void_p(start + done), length, mmap.MADV_REMOVE)

    def trim_heap() -> None:
        """Give freed heap memory back. glibc would keep what lies below memory still in use."""
        _libc.malloc_trim(0)

else:
    # These only fine-tune, and have no counterpart elsewhere.

    def discard_pages(memory: mmap.mmap, offset: int, size: int) -> None:
        pass

    def trim_heap() -> None:
        pass


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code:#x}" if code > 255 else f"exited with status {code}"
    cause = "; the system does this when memory runs out" if code == -9 else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}{cause})"
