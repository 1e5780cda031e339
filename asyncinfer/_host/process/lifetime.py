"""The ways in which a runtime ends: closed, dropped, left open at exit, or inherited by a fork."""

import atexit
import os
import sys
import warnings
import weakref

from ..._vocabulary.errors import ClosedError, UsageError
from ..loops.frames import Frames
from ..loops.signals import current_loop
from .connection import Connection
from .supervisor import Supervisor

_open: set[Lifetime] = set()


class KeepAlive:
    """A token whose collection shows that nobody can use the runtime any more.

    The `Runtime`, the handles made from it and its pending jobs refer to the token. The runtime's
    own threads must not, or a dropped runtime would never be closed.
    """


class Lifetime:
    def __init__(
        self, connection: Connection, frames: Frames, supervisor: Supervisor, users: KeepAlive
    ) -> None:
        self._connection, self._frames, self._supervisor = connection, frames, supervisor
        self._finaliser = weakref.finalize(users, self._on_dropped)
        self._finaliser.atexit = False
        _open.add(self)

    def close(self) -> None:
        self._begin_closing()
        if not self._connection.is_held_here:
            self._supervisor.wait()

    async def aclose(self) -> None:
        self._begin_closing()
        await current_loop().until(self._supervisor.ended)

    def disown(self) -> None:
        """In a forked child, let go of the runtime without disturbing the parent's worker."""
        self._finaliser.detach()
        self._frames.guest = None
        self._connection.disown()
        self._supervisor.discard()

    def _begin_closing(self) -> None:
        if not self._connection.is_forked:
            try:
                self._frames.close()
            finally:
                self._shut()

    def _shut(self) -> None:
        connection = self._connection
        connection.apply(connection.ledger.shut, ClosedError("the runtime is closed"))
        connection.bell.ring()
        self._finaliser.detach()
        # Only the thread that spawned coroutines can end them. While some remain, stay in `_open`,
        # so that closing is tried again at exit.
        if self._frames.guest is None:
            self._supervisor.ended.subscribe(lambda: _open.discard(self))

    def _on_dropped(self) -> None:
        """Close a runtime that was dropped while open.

        The garbage collector may call this on any thread, in the middle of any code. So the closing
        itself is left to the maintenance thread.
        """
        if self._connection.ledger.error:
            _open.discard(self)
            return
        self._connection.tasks.put(self._shut)
        warnings.warn("an asyncinfer.Runtime was never closed", ResourceWarning, stacklevel=1)


@atexit.register
def _close_all() -> None:
    for lifetime in list(_open):
        lifetime.close()


def check_no_fork_is_coming() -> None:
    """Raise if uWSGI is about to fork this process.

    uWSGI forks without running Python's fork hooks, so `_disown_all` would not run. Its children
    would then write to each other's memory, or hang for good if one of the runtime's threads held
    the GIL at that moment.
    """
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "worker_id") or uwsgi.worker_id():
        return
    master = uwsgi.masterpid()
    if master == os.getpid() or (not master and uwsgi.numproc > 1):
        raise UsageError(
            "uWSGI is about to fork this process, and a Runtime cannot be used across a fork; "
            "start uWSGI with --lazy-apps, or make the Runtime in a function marked with "
            "@uwsgidecorators.postfork"
        )


def _disown_all() -> None:
    while _open:
        _open.pop().disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
