"""What `Generator` and `Chat` have in common: a chain of replies that can be forked and edited.

A reply goes on only while someone wants it. This file tracks who does with weak references, and
tells the ledger (the host's state machine) when one of them is reset or dropped.
"""

import copy
import functools
import weakref
from typing import Any, Self

from ..._vocabulary.errors import ClosedError
from ..process.connection import Connection
from ..state.states import WITHDRAWN, ModelState
from ..values.holding import Claim
from .states import CacheLimit, Link, ReplyState, last_of


class Conversation:
    def __init__(
        self,
        connection: Connection,
        model: ModelState,
        limit: CacheLimit,
        given: dict[str, Claim],
        keeps_alive: object,
    ) -> None:
        self._given = given
        """The decoder's further inputs. Each claim keeps one such tensor alive in the worker."""
        self._connection, self._model, self._limit = connection, model, limit
        self._keeps_alive = keeps_alive
        self._link: Link | None = None
        self._inherited: list[ReplyState] = []
        """The replies that were in progress when this was forked."""
        self._in_progress: dict[ReplyState, None] = {}
        self._is_closed = False

    def fork(self) -> Self:
        """Give an independent conversation that starts from this one.

        The fork includes the replies that are in progress, and its own replies wait for those to
        end.
        """
        with self._connection.lock:
            self._check()
            other = copy.copy(self)
            other._inherited, other._in_progress = [*self._unfinished(), *self._in_progress], {}
            # Wanting the last reply keeps all those ahead of it going too.
            for last in other._inherited[-1:]:
                last.forks.add(self._watch(other, last))
        return other

    def reset(self) -> None:
        """Empty the conversation, and cancel its replies except those that a fork goes on from."""
        self._start_from(None)

    def close(self) -> None:
        """Do as `reset` does, and refuse further replies.

        Dropping the conversation without closing it also frees its cache. In that case each of its
        replies goes on for as long as you keep a reference to the reply.
        """
        self._is_closed, self._given = True, {}
        self._start_from(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _transcript(self) -> Any:
        """The conversation so far, as tokens or messages. None if no reply has recorded any."""
        with self._connection.lock:
            link = self._link
            while link and not link.reply.has_transcript:
                link = link.previous
            return link.reply.transcript() if link else None

    def _submit(self, reply: ReplyState, handle: object = None) -> None:
        reply.keeps_alive = self._keeps_alive
        reply.owners = {self._watch(user, reply) for user in (self, handle) if user}
        self._connection.apply(self._append, reply)

    def _edit(self, edit: ReplyState) -> None:
        """Cancel the replies in progress, and replace the conversation with the edit's prompt."""
        edit.is_edit = True
        with self._connection.lock:
            self._check()
            self._connection.ledger.limits.check(edit.inputs.nbytes)
            self._start_from(self._link)
            self._submit(edit)

    def _start_from(self, link: Link | None) -> None:
        """Give up the replies in progress, and make `link` the end of the conversation.

        A link keeps its cache in the worker, so the next reply can reuse it. None starts afresh.
        """
        connection = self._connection
        with connection.lock:
            replies = [*reversed(self._in_progress), *self._inherited[-1:]]
            for reply in list(self._in_progress):
                reply.owners = set()
            self._link, self._inherited, self._in_progress = link, [], {}
            if not connection.ledger.error:
                connection.apply(connection.ledger.release, replies, weakref.ref(self))

    def _append(self, reply: ReplyState) -> None:
        """Add a reply to the end of the conversation and submit it. Call this through `apply`."""
        self._check()
        ledger, link = self._connection.ledger, Link(reply, last_of(self._link))
        forget = functools.partial(self._connection.apply, ledger.drop_cache, reply)
        weakref.finalize(link, self._connection.tasks.put, forget).atexit = False
        try:
            self._inherited = reply.inherits = self._unfinished()
            reply.link, reply.in_progress = link, self._in_progress
            self._in_progress[reply] = None
            ledger.submit_reply(reply)
        except BaseException:
            ledger.cancel(reply)
            reply.leave()
            raise
        self._link = link

    def _unfinished(self) -> list[ReplyState]:
        """The inherited replies that are in progress, or that will never finish."""
        return [r for r in self._inherited if r.phase < WITHDRAWN or r.outcome != "done"]

    def _watch(self, user: object, reply: ReplyState) -> weakref.ref[object]:
        """Give a weak reference to `user`, which tells the ledger when `user` is dropped."""
        connection = self._connection

        def on_dropped(gone: weakref.ref[object]) -> None:
            release = connection.ledger.release
            connection.tasks.put(functools.partial(connection.apply, release, [reply], gone))

        return weakref.ref(user, on_dropped)

    def _check(self) -> None:
        if self._is_closed:
            raise ClosedError(f"the {type(self).__name__.lower()} is closed")
        self._connection.ledger.check(self._model)
