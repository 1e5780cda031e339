"""The thread that starts the worker, listens to it, replaces it and ends it."""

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
_START_PATIENCE = 6  # Importing ORT from a cold disk, or loading CUDA, comes before any heartbeat.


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
        self._theirs = connection.connect(config)
        self._thread = threading.Thread(target=self._run, name="asyncinfer supervisor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wait(self) -> None:
        """Until the worker has gone."""
        if block_until(self.ended, _CLOSE_S) and self._connection.callbacks.is_idle:
            self._thread.join(_GRACE_S)

    def discard(self) -> None:
        """Close the sockets of a supervisor that does not run in this process."""
        self._theirs.close()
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
                    cause = self._live(log)
                    if not ledger.error:
                        self._recover(f"the worker process {cause}{_last_words(log)}")
        except BaseException as error:  # Ctrl-C may strike a greenlet. Jobs must not wait for ever.
            why = str(error) if isinstance(error, Error) else repr(error)
            connection.apply(ledger.shut, WorkerError(f"the worker process cannot be run: {why}"))
        finally:
            if connection.is_forked:
                greenlets.halt()
            self._clear_up()

    def _clear_up(self) -> None:
        connection, callbacks = self._connection, self._connection.callbacks
        self._theirs.close()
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

    def _live(self, log: IO[bytes]) -> str:
        """See one worker through its life, and say how that ended."""
        child = children.start("asyncinfer._worker", self._theirs, log)
        self.pid, hung = child.pid, False
        try:
            threads.never_preempt(child.pid)  # A greenlet has no such setting to hand down.
            self._maintenance.start()  # Only now is there a worker to remove the files it writes.
            hung = self._attend(child)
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

    def _attend(self, child: subprocess.Popen[bytes]) -> bool:
        """Serve the connection until it ends, and say whether that was for a hang."""
        connection = self._connection
        channel, bell, cells = connection.channel, connection.bell, connection.counters.cells
        first_beat = beat = cells[counters.HEARTBEAT]
        silent_s, events, checked_s = 0.0, 0, time.monotonic()
        has_frames = True
        with selectors.DefaultSelector() as selector:
            selector.register(bell.socket, selectors.EVENT_READ)
            while not self._ledger.error:
                reads = connection.supervise()
                # It must not interrupt a frame. Otherwise answers should not wait for a core.
                began_ms = connection.counters.latest_frame()[0]
                has_changed = has_frames != (has_frames := now_ms() - began_ms < STOPPED_MS)
                if has_changed and threading.get_native_id() != os.getpid():  # Not as a greenlet.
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
                    # A long step means that this process was suspended too, with the machine.
                    silent_s += min(passed_s, 2 * _IDLE_TICK_S)
                    if cells[counters.HEARTBEAT] != beat:
                        beat, silent_s = cells[counters.HEARTBEAT], 0.0
                    elif child.poll() is not None:  # Another process may hold its socket open.
                        self._hear_the_rest()
                        break
                    patience = _START_PATIENCE if beat == first_beat else 1
                    if silent_s > self._hang_timeout_s * patience:
                        return True
        return False

    def _hear_the_rest(self) -> None:
        connection = self._connection
        with selectors.DefaultSelector() as selector:
            selector.register(connection.channel.socket, selectors.EVENT_READ)
            while (connection.channel.mail or selector.select(0)) and connection.read():
                pass

    def _recover(self, cause: str) -> None:
        connection, now_s = self._connection, time.monotonic()
        self._deaths.append(now_s)
        while now_s - self._deaths[0] > RESTART_WINDOW_S:
            self._deaths.popleft()
        if len(self._deaths) > self._max_restarts:
            limit = f"max_restarts={self._max_restarts} in {RESTART_WINDOW_S:g} s"
            error = WorkerError(f"{cause}, and is not restarted again ({limit})")
            connection.apply(self._ledger.shut, error)
        else:
            with connection.lock:  # Whoever sees a job fail sees the restart too.
                self._theirs = connection.connect(self._config, WorkerError(cause))
                self.restarts += 1


def _last_words(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 400))
    lines = log.read().decode(errors="replace").strip().splitlines()
    return f" (its last output: {lines[-1].strip()})" if lines else ""
