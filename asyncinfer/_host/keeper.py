"""The runtime's one thread, for all that may wait: starting, hearing and ending the worker."""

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

from .._transport import board, children, system
from .._vocabulary import messages
from .._vocabulary.errors import ModelError, WorkerError
from .._vocabulary.limits import RESTART_WINDOW_S
from .dispatcher import Dispatcher
from .loops import Signal

_BUSY_TICK_S, _IDLE_TICK_S = 0.05, 0.5
_GRACE_S = 0.5
_START_PATIENCE = 6  # Importing ORT from a cold disk, or loading CUDA, comes before any heartbeat.


class Keeper:
    def __init__(
        self, dispatcher: Dispatcher, config: messages.Configure, max_restarts: int
    ) -> None:
        self.ended = Signal()
        self.restarts = 0
        self.pid: int | None = None
        self._dispatcher, self._config = dispatcher, config
        self._max_restarts, self._hang_timeout_s = max_restarts, config.hang_timeout_s
        self._deaths: deque[float] = deque()
        self._theirs = dispatcher.connect(config)
        self.thread = threading.Thread(target=self._run, name="asyncinfer keeper", daemon=True)
        self.thread.start()

    def abandon(self) -> None:
        """In a forked child, which must not keep the parent's worker from noticing its death."""
        self._dispatcher.channel.socket.close()
        self._dispatcher.bell.close()
        self._theirs.close()
        self.ended._happened = True

    def _run(self) -> None:
        dispatcher = self._dispatcher
        dispatcher.keeper_thread = threading.get_ident()
        time.sleep(0.001)  # Let the constructor have the GIL back, and return.
        system.never_preempt()
        try:
            while not dispatcher.error:
                with tempfile.TemporaryFile() as log:
                    cause = self._live(log)
                    if not dispatcher.error:
                        self._recover(f"the worker process {cause}{_last_words(log)}")
        except Exception as error:
            dispatcher.shut(WorkerError(f"the worker process cannot be run: {error!r}"))
        finally:
            with dispatcher.lock:
                self._theirs.close()
                dispatcher.channel.socket.close()
                dispatcher.bell.close()
                dispatcher.keeper_thread = 0
            dispatcher.channel.peer_memory.clear()
            dispatcher.arena.close()
            shutil.rmtree(self._config.scratch_dir, ignore_errors=True)
            dispatcher.abandon_questions()
            self.ended._announce()

    def _live(self, log: IO[bytes]) -> str:
        """See one worker through its life, and say how that ended."""
        child = children.start("asyncinfer._worker", self._theirs, log)
        self.pid, hung = child.pid, False
        try:
            hung = self._attend()
        finally:
            with suppress(OSError):
                self._dispatcher.channel.socket.shutdown(socket.SHUT_RDWR)
            if not hung:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_GRACE_S)  # It clears up after itself when it can.
            system.kill_group(child)
            self.pid, status = None, child.wait()
        if hung:
            return f"gave no sign of life for {self._hang_timeout_s:g} s and was killed"
        return system.describe_exit(status)

    def _attend(self) -> bool:
        """Serve the connection until it ends, and say whether that was for a hang."""
        dispatcher = self._dispatcher
        channel, bell, cells = dispatcher.channel, dispatcher.bell, dispatcher.board.cells
        first_beat = beat = cells[board.HEARTBEAT]
        silent_s, events, checked_s = 0.0, 0, time.monotonic()
        with selectors.DefaultSelector() as selector:
            selector.register(bell.socket, selectors.EVENT_READ)
            while not dispatcher.error:
                self._write_models()
                dispatcher.arena.prepare()
                with dispatcher.lock:
                    dispatcher.flush()
                    listens = dispatcher.keeper_listens = not dispatcher.is_lent()
                    wanted = selectors.EVENT_READ * listens
                    wanted |= selectors.EVENT_WRITE * (not dispatcher.is_flushed)
                if wanted != events:
                    if events:
                        selector.unregister(channel.socket)
                    if events := wanted:
                        selector.register(channel.socket, events)
                ready = selector.select(
                    _IDLE_TICK_S * (not dispatcher.mail) if listens else _BUSY_TICK_S
                )
                if any(key.fileobj is bell.socket for key, _ in ready):
                    bell.silence()
                if (listens or not dispatcher.is_lent()) and not dispatcher.pump(channel):
                    break
                if (passed_s := time.monotonic() - checked_s) >= _IDLE_TICK_S / 2:
                    checked_s += passed_s
                    dispatcher.arena.trim()
                    # A long step means that this process was suspended too, with the machine.
                    silent_s += min(passed_s, 2 * _IDLE_TICK_S)
                    if cells[board.HEARTBEAT] != beat:
                        beat, silent_s = cells[board.HEARTBEAT], 0.0
                    if silent_s > self._hang_timeout_s * (
                        _START_PATIENCE if beat == first_beat else 1
                    ):
                        return True
        return False

    def _write_models(self) -> None:
        """Models given as bytes become files here, off the caller's thread."""
        dispatcher = self._dispatcher
        for model in list(dispatcher.models.values()):
            if (content := model._content) is None:
                continue
            try:
                os.makedirs(self._config.scratch_dir, 0o700, exist_ok=True)
                with open(model._load.path, "xb") as file:
                    file.write(content)
            except OSError as error:
                dispatcher.retire(model, ModelError(f"cannot store {model._load.label}: {error}"))
            with dispatcher.lock:
                if model._content is not None:
                    model._content = None
                    dispatcher.introduce(model)

    def _recover(self, cause: str) -> None:
        dispatcher, now_s = self._dispatcher, time.monotonic()
        self._deaths.append(now_s)
        while now_s - self._deaths[0] > RESTART_WINDOW_S:
            self._deaths.popleft()
        if len(self._deaths) > self._max_restarts:
            limit = f"max_restarts={self._max_restarts} in {RESTART_WINDOW_S:g} s"
            dispatcher.shut(WorkerError(f"{cause}, and is not restarted again ({limit})"))
            return
        with dispatcher.reading, dispatcher.lock:
            if not dispatcher.error:
                dispatcher.lose_worker(WorkerError(cause))
                dispatcher.channel.socket.close()
                self._theirs = dispatcher.connect(self._config)
                self.restarts += 1
        dispatcher.abandon_questions()
        dispatcher.conclude()


def _last_words(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 400))
    lines = log.read().decode(errors="replace").strip().splitlines()
    return f" (its last output: {lines[-1].strip()})" if lines else ""
