"""Shares out the memory limit among the replies' key-value caches.

`Conversations` makes a new `Allotment` whenever something changes, and presents the replies to it
in order of importance. Each gets memory if enough is left. A reply's `past` is its cache.
"""

from .pasts import Buffer
from .replies import ReplySource


class Allotment:
    def __init__(self, max_bytes: int) -> None:
        self.admitted: list[ReplySource] = []
        """The unfinished replies that may run."""
        self.to_pause: list[ReplySource] = []
        self.used_bytes, self._max_bytes = 0, max_bytes
        self._counted: set[int] = set()
        self._promised: set[Buffer | None] = set()

    @property
    def spare_bytes(self) -> int:
        return self._max_bytes - self.used_bytes

    def keep(self, reply: ReplySource) -> bool:
        """Count a reply's cache against the limit, and return whether it fits.

        A cache that does not fit is discarded, unless the reply is running.
        """
        own_bytes = 0 if id(reply.past.tensors) in self._counted else reply.past.nbytes
        if self.used_bytes and own_bytes > max(0, self.spare_bytes):
            if not reply.is_running:
                reply.forget()
            return False
        self.used_bytes += own_bytes
        self._counted.add(id(reply.past.tensors))
        return True

    def admit(self, reply: ReplySource) -> None:
        """Admit a reply if its cache and its growth fit. If not, a running reply is to pause.

        The first claim is always met, so that one reply makes progress however large it is.
        """
        is_first, is_kept = not self.used_bytes, self.keep(reply)
        if not reply.has_begun:
            return
        growth_bytes = reply.growth_bytes(self._promised)
        if is_first or (is_kept and growth_bytes <= self.spare_bytes):
            self.used_bytes += growth_bytes
            self.admitted.append(reply)
        elif reply.is_running:
            self.to_pause.append(reply)
