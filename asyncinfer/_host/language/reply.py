"""The caller's handle on one reply, which gives tokens for a generator and text for a chat."""

import collections.abc
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from ..._vocabulary.errors import JobCancelled
from ..job import Job
from ..loops.signals import current_loop
from ..loops.waiting import result_of
from ..process.connection import Connection
from ..state.states import WITHDRAWN
from .states import ReplyState


class BaseReply[Whole, Piece](ABC):
    _PIECE_LENGTH: ClassVar[int | None]
    """The most tokens that one step of `async for` gives, or None for all that have come."""

    def __init__(self, connection: Connection, reply: ReplyState) -> None:
        self._connection, self._reply, self._job = connection, reply, Job(connection, reply, None)

    def __repr__(self) -> str:
        return f"<asyncinfer.{type(self).__name__} {self._job.state}, {self._reply.length} long>"

    def poll(self) -> Whole:
        """Give the part of the reply that you have not been given yet. Never waits.

        If the reply has failed, this raises its error once there is nothing left to give.
        """
        return self._whole(self._take(None))

    def done(self) -> bool:
        """Whether the reply has ended, in whatever way. `poll` may still have some to give."""
        return self._job.done()

    def cancel(self) -> bool:
        """Cancel the reply, and say whether this call ended it.

        The conversation keeps the prompt and as much of the reply as you have been given. If you
        have been given nothing, the conversation is as it was before the prompt.
        """
        return self._job.cancel()

    def wait(self, timeout: float | None = None) -> Whole:
        """Block for up to `timeout` seconds, then give the whole reply, even parts already seen."""
        self._job.wait(timeout)
        return self._whole(self._reply.tokens[: self._reply.length].tolist())

    def __await__(self) -> collections.abc.Generator[Any, None, Whole]:
        """Wait for the whole reply. Cancelling the wait leaves it going; `cancel` ends it."""
        yield from self._job.__await__()
        return self.wait()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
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
            if tokens := self._take(self._PIECE_LENGTH):
                return self._piece(tokens)
            if is_over:
                raise StopAsyncIteration

    @abstractmethod
    def _whole(self, tokens: list[int]) -> Whole: ...

    @abstractmethod
    def _piece(self, tokens: list[int]) -> Piece: ...

    def _take(self, most: int | None) -> list[int]:
        reply = self._reply
        with self._connection.lock:
            tokens = reply.tokens[reply.given : reply.length][:most].tolist()
            reply.given += len(tokens)
            if not tokens and reply.phase >= WITHDRAWN and type(reply.value) is not JobCancelled:
                result_of(reply)
        return tokens


class Reply(BaseReply[list[int], int]):
    """The tokens that answer one prompt. Any thread may use it."""

    _PIECE_LENGTH = 1

    def _whole(self, tokens: list[int]) -> list[int]:
        return tokens

    def _piece(self, tokens: list[int]) -> int:
        return tokens[0]


class ChatReply(BaseReply[str, str]):
    """The text that answers one message. Any thread may use it."""

    _PIECE_LENGTH = None

    def _whole(self, tokens: list[int]) -> str:
        return "".join(map(chr, tokens))

    _piece = _whole
