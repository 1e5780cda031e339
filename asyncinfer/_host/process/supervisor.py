"""The supervisor: a thread that starts the worker process, reads its messages and ends it.

When the worker dies or stops its heartbeat, the supervisor starts another, up to `max_restarts`
times a minute. It also starts the threads that run done-callbacks.
"""

import os
import selectors
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from typing import IO

from ..._transport import children, counters, greenlets, system, threads
from ..._vocabulary import messages, now_ms
from ..._vocabulary.errors import Error, WorkerError
from ..._vocabulary.limits import RESTART_WINDOW_S, STOPPED_MS
from ..loops.callbacks import PATIENCE_MS
from ..loops.signals import Signal, block_until
from .connection import Connection
from .maintenance import Maintenance

_BUSY_TICK_S, _IDLE_TICK_S = 0.05, 0.5
_CALLBACK_TICK_S = PATIENCE_MS / 4000
_GRACE_S, _CLOSE_S = 0.5, 5.0
# Until its first heartbeat, a worker gets this many times `hang_timeout_s`. It must first import
# ORT, perhaps from a cold disk, and may have to load CUDA.
_START_PATIENCE = 6


class Supervisor:
    def __init__(
        self, connection: Connection, config: messages.Configure, max_restarts: int
    ) -> None:
        greenlets.check_can_start_children()
        self.ended = Signal()
        self.restarts = 0
        self.pid: int | None = None
        self._connection, self._ledger, self._config = connection, connection.ledger, config
        self._max_restarts, self._hang_timeout_s = max_restarts, config.hang_timeout_s
        self._deaths: deque[float] = deque()
        self._maintenance = Maintenance(connection)
        self._worker_socket = connection.connect(config)
        self._thread = threading.Thread(target=self._run, name="asyncinfer supervisor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wait(self) -> None:
        """Block until the worker has gone, for a few seconds at most."""
        if block_until(self.ended, _CLOSE_S) and self._connection.callbacks.is_idle:
            self._thread.join(_GRACE_S)

    def discard(self) -> None:
        """Close the sockets of a supervisor that does not run in this process."""
        self._worker_socket.close()
        self._connection.channel.socket.close()
        self._connection.bell.close()
        self._connection.callbacks.discard()
        self.ended.is_set = True

    def _run(self) -> None:
        connection, ledger = self._connection, self._ledger
        time.sleep(0.001)  # Let the constructor have the GIL back, and return.
        threads.never_preempt()
        try:
            while not ledger.error:
                with tempfile.TemporaryFile() as log:
                    cause = self._run_worker(log)
                    if not ledger.error:
                        self._recover(f"the worker process {cause}{_last_words(log)}")
        # If this thread is a greenlet, Ctrl-C may be raised here too. Shut the runtime whatever the
        # error, or its jobs would wait for ever.
        except BaseException as error:
            why = str(error) if isinstance(error, Error) else repr(error)
            connection.apply(ledger.shut, WorkerError(f"the worker process cannot be run: {why}"))
        finally:
            if connection.is_forked:
                greenlets.halt()
            self._clear_up()

    def _clear_up(self) -> None:
        connection, callbacks = self._connection, self._connection.callbacks
        self._worker_socket.close()
        connection.close()
        self._maintenance.finish()
        connection.bell.close()
        shutil.rmtree(self._config.scratch_dir, ignore_errors=True)
        until_ms = now_ms() + 2 * PATIENCE_MS  # Quick callbacks end before `close` returns.
        while callbacks.attend() | (not callbacks.is_idle) and now_ms() < until_ms:
            time.sleep(0.0005)
        self.ended.set()
        while callbacks.attend():
            time.sleep(_CALLBACK_TICK_S)
        callbacks.close()

    def _run_worker(self, log: IO[bytes]) -> str:
        """Start one worker, serve it until it ends, and give words for how it ended."""
        child = children.start("asyncinfer._worker", self._worker_socket, log)
        self.pid, hung = child.pid, False
        try:
            # The worker inherits this setting from a real thread, but not from a greenlet.
            threads.never_preempt(child.pid)
            # Start this only now, because the worker removes the files that it writes.
            self._maintenance.start()
            hung = self._serve(child)
        finally:
            if self._connection.is_forked:
                greenlets.halt()
            self._end(child, hung)
        if hung:
            return f"gave no sign of life for {self._hang_timeout_s:g} s and was killed"
        return system.describe_exit(child.returncode)

    def _end(self, child: subprocess.Popen[bytes], hung: bool) -> None:
        with suppress(OSError):
            self._connection.channel.socket.shutdown(socket.SHUT_RDWR)
        self._connection.callbacks.attend()
        if not hung:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_S)  # It clears up after itself when it can.
        system.kill_group(child)
        child.wait()
        self.pid = None

    def _serve(self, child: subprocess.Popen[bytes]) -> bool:
        """Serve the connection until the worker or the runtime ends.

        Gives True for a hung worker.
        """
        connection = self._connection
        channel, bell, cells = connection.channel, connection.bell, connection.counters.cells
        first_beat = beat = cells[counters.HEARTBEAT]
        silent_s, events, checked_s = 0.0, 0, time.monotonic()
        has_frames = True
        with selectors.DefaultSelector() as selector:
            selector.register(bell.socket, selectors.EVENT_READ)
            while not self._ledger.error:
                reads = connection.supervise()
                # While frames are being drawn, this thread must not pre-empt the render thread.
                # Without frames it may pre-empt others, so that answers do not wait for a core.
                began_ms = connection.counters.latest_frame()[0]
                has_changed = has_frames != (has_frames := now_ms() - began_ms < STOPPED_MS)
                if has_changed and threading.get_native_id() != os.getpid():  # A real thread only.
                    threads.set_preempting(not has_frames)
                if connection.arena.is_short:
                    connection.tasks.put(None)
                wanted = selectors.EVENT_READ * reads
                wanted |= selectors.EVENT_WRITE * (not connection.is_flushed)
                if wanted != events:
                    if events:
                        selector.unregister(channel.socket)
                    if events := wanted:
                        selector.register(channel.socket, events)
                timeout_s = _IDLE_TICK_S * (not channel.mail) if reads else _BUSY_TICK_S
                if connection.callbacks.attend():
                    timeout_s = min(timeout_s, _CALLBACK_TICK_S)
                if any(key.fileobj is bell.socket for key, _ in selector.select(timeout_s)):
                    bell.silence()
                if reads and not connection.read():
                    break
                if (passed_s := time.monotonic() - checked_s) >= _IDLE_TICK_S / 2:
                    checked_s += passed_s
                    # A long pass of this loop means that this process was suspended too, as when
                    # the machine sleeps. The worker is not to blame, so count only a little of it.
                    silent_s += min(passed_s, 2 * _IDLE_TICK_S)
                    if cells[counters.HEARTBEAT] != beat:
                        beat, silent_s = cells[counters.HEARTBEAT], 0.0
                    # The worker has died, but another process may hold its socket open.
                    elif child.poll() is not None:
                        self._read_last_messages()
                        break
                    patience = _START_PATIENCE if beat == first_beat else 1
                    if silent_s > self._hang_timeout_s * patience:
                        return True
        return False

    def _read_last_messages(self) -> None:
        """Handle the messages that the worker sent before it died."""
        connection = self._connection
        with selectors.DefaultSelector() as selector:
            selector.register(connection.channel.socket, selectors.EVENT_READ)
            while (connection.channel.mail or selector.select(0)) and connection.read():
                pass

    def _recover(self, cause: str) -> None:
        """Prepare the connection for a new worker, or shut the runtime if too many have died."""
        connection, now_s = self._connection, time.monotonic()
        self._deaths.append(now_s)
        while now_s - self._deaths[0] > RESTART_WINDOW_S:
            self._deaths.popleft()
        if len(self._deaths) > self._max_restarts:
            limit = f"max_restarts={self._max_restarts} in {RESTART_WINDOW_S:g} s"
            error = WorkerError(f"{cause}, and is not restarted again ({limit})")
            connection.apply(self._ledger.shut, error)
        else:
            # Hold the lock throughout, so that whoever sees a job fail also finds the restart
            # counted in `statistics()`.
            with connection.lock:
                self._worker_socket = connection.connect(self._config, WorkerError(cause))
                self.restarts += 1


def _last_words(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 400))
    lines = log.read().decode(errors="replace").strip().splitlines()
    return f" (its last output: {lines[-1].strip()})" if lines else ""
