"""A conversation with a language model, and its replies."""

import collections.abc
import functools
import os
import weakref
from collections.abc import Iterable
from typing import Any, Self

from numpy.typing import ArrayLike

from .._vocabulary import messages
from .._vocabulary.errors import ClosedError, InputError, JobCancelled, UsageError
from . import options
from .connection import Connection
from .conversations import Link, ReplyState, last_of
from .job import Job, result_of
from .loops import current_loop
from .states import WITHDRAWN, ModelState

_MOST = 1 << 62


class Reply:
    """The tokens that answer one prompt. Any thread may use it."""

    def __init__(self, connection: Connection, reply: ReplyState) -> None:
        self._connection, self._reply, self._job = connection, reply, Job(connection, reply, None)

    def __repr__(self) -> str:
        return f"<asyncinfer.Reply {self._job.state}, {self._reply.length} tokens>"

    def poll(self) -> list[int]:
        """Give the tokens not yet seen. After the last of a reply that failed, raise its error."""
        return self._take(None)

    def done(self) -> bool:
        """Whether it has ended, in whatever way. `poll` may still have tokens."""
        return self._job.done()

    def cancel(self) -> bool:
        """End it now, and say whether this did.

        The conversation keeps the prompt and the tokens that you have been given. If you have been
        given none, it is as it was before the prompt.
        """
        return self._job.cancel()

    def wait(self, timeout: float | None = None) -> list[int]:
        """Block for up to `timeout` seconds, then give all its tokens, seen or not."""
        self._job.wait(timeout)
        return self._reply.tokens[: self._reply.length].tolist()

    def __await__(self) -> collections.abc.Generator[Any, None, list[int]]:
        """Wait for all its tokens. Cancelling this leaves the reply going: `cancel` ends it."""
        yield from self._job.__await__()
        return self.wait()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        connection, reply, loop = self._connection, self._reply, current_loop()
        while True:
            with connection.lock:
                is_over = reply.phase >= WITHDRAWN
                reply.changed.is_set = is_due = is_over or reply.given < reply.length
            try:
                if not is_due:
                    connection.before_waiting(reply, blocking=False)
                await loop.until(reply.changed)
            finally:
                connection.after_waiting(reply)
            if tokens := self._take(1):
                return tokens[0]
            if is_over:
                raise StopAsyncIteration

    def _take(self, most: int | None) -> list[int]:
        reply = self._reply
        with self._connection.lock:
            tokens = reply.tokens[reply.given : reply.length][:most].tolist()
            reply.given += len(tokens)
            if not tokens and reply.phase >= WITHDRAWN and type(reply.value) is not JobCancelled:
                result_of(reply)
        return tokens


class Generator:
    """Made by `Model.generator`. Any thread may use it, and nothing in it waits."""

    def __init__(
        self, connection: Connection, model: ModelState, max_bytes: int, keeps_alive: object
    ) -> None:
        self._connection, self._model, self._max_bytes = connection, model, max_bytes
        self._keeps_alive = keeps_alive
        self._link: Link | None = None
        self._inherited: list[ReplyState] = []
        """The replies that were in progress when this was forked."""
        self._pending: list[ReplyState] = []
        self._is_closed = False

    def generate(
        self,
        ids: ArrayLike,
        *,
        max_tokens: int,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Iterable[int] | int = (),
        priority: int = 0,
    ) -> Reply:
        """Add `ids` to the conversation, and have the model go on. A reply in progress ends first.

        What cannot be done raises here, or fails the reply if that is not yet known.

        Args:
            max_tokens: With 0 the model only reads, as for a system prompt to `fork`.
            temperature: With 0 the likeliest token is taken, and the next three do not matter.
            top_k: Choose among so many of the likeliest tokens.
            top_p: Then among the fewest whose chances add up to this.
            seed: The same calls with the same seed give the same replies.
            stop: Tokens that end the reply. The conversation keeps them, and the reply does not.
        """
        if not (prompt := options.token_ids("the prompt", ids)):
            raise InputError("the prompt is empty; to go on from a reply, add at least one token")
        if top_p is not None and options.positive("top_p", top_p) > 1:
            raise UsageError(f"top_p is a share of at most 1, not {top_p!r}")
        wish = messages.Wish(
            max_tokens=min(options.count("max_tokens", max_tokens, or_zero=True), _MOST),
            stop=frozenset(options.token_ids("stop", () if stop is None else stop)),
            temperature=options.positive("temperature", temperature, or_zero=True),
            top_k=min(options.count("top_k", top_k or 0, or_zero=True), _MOST),
            top_p=None if top_p is None else float(top_p),
            seed=int.from_bytes(os.urandom(7)) if seed is None else options.integer("seed", seed),
        )
        priority = options.integer("priority", priority)
        reply = ReplyState(self._model, prompt, wish, self._max_bytes, priority)
        reply.keeps_alive = self._keeps_alive
        self._connection.apply(self._append, reply)
        return Reply(self._connection, reply)

    @property
    def tokens(self) -> list[int]:
        """The conversation so far, without the replies that are in progress or their prompts."""
        with self._connection.lock:
            link = self._link
            while link and not link.reply.number:
                link = link.previous
            return link.reply.transcript().tolist() if link else []

    def fork(self) -> "Generator":
        """Give a conversation that starts as this one stands once its replies have ended."""
        other = Generator(self._connection, self._model, self._max_bytes, self._keeps_alive)
        with self._connection.lock:
            self._check()
            self._forget_ended()
            other._link, other._inherited = self._link, self._inherited + self._pending
            for reply in other._inherited:
                reply.heirs.add(other)
        return other

    def reset(self) -> None:
        """Cancel its replies, except those that a fork goes on from, and start afresh."""
        with self._connection.lock:
            for reply in self._pending:
                reply.is_disowned = True
            for reply in reversed(self._inherited + self._pending):
                reply.heirs.discard(self)
                if reply.is_disowned and not reply.heirs:
                    self._connection.apply(self._connection.ledger.cancel, reply)
            self._link, self._inherited, self._pending = None, [], []

    def close(self) -> None:
        """Like `reset`, for good. Dropping a generator frees its cache too."""
        self._is_closed = True
        self.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _append(self, reply: ReplyState) -> None:
        self._check()
        self._forget_ended()
        ledger, link = self._connection.ledger, Link(reply, last_of(self._link))
        forget = functools.partial(self._connection.apply, ledger.drop_cache, reply)
        weakref.finalize(link, self._connection.tasks.put, forget).atexit = False
        try:
            reply.link, reply.follows, reply.inherits = link, self._pending, self._inherited
            for other in self._inherited:
                other.heirs.add(reply)
            ledger.submit_reply(reply)
        except BaseException:
            ledger.cancel(reply)
            reply.unlink()
            raise
        self._link, self._pending = link, [*self._pending, reply]

    def _forget_ended(self) -> None:
        self._pending = [reply for reply in self._pending if reply.phase < WITHDRAWN]
        self._inherited = [r for r in self._inherited if r.phase < WITHDRAWN or r.outcome != "done"]

    def _check(self) -> None:
        if self._is_closed:
            raise ClosedError("the generator is closed")
        self._connection.ledger.check(self._model)
