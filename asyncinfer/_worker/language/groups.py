"""Groups of replies, of one model and one priority, that get their next tokens from one run.

A run is one queued pass through the model. A token takes little arithmetic but reads all of the
model's weights, so a run for eight replies costs far less than eight runs. A reply is in its group
only while it has exactly one token to read. It reads a prompt, or tokens that a grammar forces, in
runs of its own, and the group goes on meanwhile.
"""

from typing import Protocol

from ..._vocabulary.decoder import Decoder
from ..._vocabulary.errors import Error
from ..models import LoadedModel
from ..runs import Outcome, Run, Runs
from ..work import Product
from .passes import BatchPass, ForwardPass, ReplyProgress
from .pasts import BatchCache

_REGROUP = Error("the group has changed")
"""Ends a run, so that another can take its place. No caller sees it."""


class Member(Protocol):
    """What a group needs of a reply. `ReplySource` implements it."""

    progress: ReplyProgress
    may_share: bool
    group: ReplyGroup | None

    @property
    def most_length(self) -> int: ...

    def take(self, run: Run | None, outcome: ReplyProgress | Exception | None) -> None: ...


class ReplyGroup:
    def __init__(self, model: LoadedModel, flow: int, runs: Runs) -> None:
        self.cache: BatchCache | None = None
        """None while the limit on memory leaves no room for it."""
        self._model, self._flow, self._runs = model, flow, runs
        self._run: Run | None = None
        self._running: list[Member] = []
        self._waiting: dict[Member, None] = {}

    def reserve(self, decoder: Decoder, lengths: list[int], spare_bytes: int) -> int:
        """Make sure of a batch cache for replies of these lengths. Returns its bytes, or 0."""
        cache, rows = self.cache, len(lengths)
        if not cache or not cache.holds(lengths) or cache.nbytes > spare_bytes:
            # Filling a new cache means copying every row, so leave room for more rows and tokens.
            sizes = (_round_up(rows, 4), _round_up(max(lengths), 128)), (rows, max(lengths))
            caches = (BatchCache(decoder, *size) for size in sizes)
            self.cache = next((cache for cache in caches if cache.nbytes <= spare_bytes), None)
        return self.cache.nbytes if self.cache else 0

    def add(self, reply: Member) -> None:
        """Add a reply to the group. If a token is being computed, the reply joins after that."""
        self._waiting[reply] = None
        if (run := self._run) is None:
            self._offer()
        elif not run.has_started:
            self._runs.withdraw(run, _REGROUP)
        elif run.execution:
            run.execution.stop()

    def withdraw(self, reply: Member) -> None:
        """Hand back a reply that must stop. If it is in the run, the others redo their token."""
        if reply in self._waiting:
            del self._waiting[reply]
            reply.take(None, None)
        elif self._run:
            self._runs.withdraw(self._run, _REGROUP)

    def _offer(self) -> None:
        replies, cache, self._waiting = list(self._waiting), self.cache, {}
        if len(replies) == 1:
            work: ForwardPass | BatchPass = ForwardPass.of(self._model, replies[0].progress)
        elif replies and cache and cache.holds([reply.most_length for reply in replies]):
            by_job = {reply.progress.job.job: reply for reply in replies}
            replies = [by_job[job] for job in cache.arrange(by_job)]
            work = BatchPass.of(self._model, tuple(reply.progress for reply in replies), cache)
        else:
            self._run, self._running = None, []
            for reply in replies:  # The cache has been given up, so each goes on by itself.
                reply.group = None
                reply.take(None, None)
            return
        self._run, self._running = self._runs.add(work, self._take, self._flow), replies

    def _take(self, run: Run, outcome: Outcome) -> None:
        for index, reply in enumerate(replies := self._running):
            if isinstance(outcome, Product):
                reply.take(run, outcome.kept[index])
            elif outcome is _REGROUP:
                reply.take(run, None)
            elif len(replies) > 1 and not run.verdict:
                reply.may_share = False  # One bad reply must not fail its neighbours.
                reply.take(run, None)
            else:
                reply.take(run, outcome)
        self._offer()


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
