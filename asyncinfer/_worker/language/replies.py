"""Follows one reply of a language model from its prompt to its last token.

A reply is one job but many runs, where a run is a piece of work queued for the scheduling policy.
There is a run for each chunk of the prompt, and then one for every few tokens. Between runs, the
reply sends new tokens to the host and keeps its key-value cache, called its past.
"""

from array import array
from collections.abc import Callable, Iterable

import numpy as np

from ..._vocabulary.decoder import Decoder
from ..._vocabulary.errors import Error
from ..._vocabulary.messages import Submit, Tokens
from ..answers import Answers
from ..models import LoadedModel
from ..runs import Outcome, Run, Runs
from ..work import Product
from .groups import ReplyGroup
from .passes import ForwardPass, ReplyProgress, cross_bytes
from .pasts import Buffer, History
from .sampling import Sampler

_PAUSED = Error("the reply gave up its memory")
"""Ends a reply's run, but not the reply. No caller sees it."""
_SPARE_TOKENS = 256
"""A reply is given memory for so many tokens at a time."""


class ReplySource:
    """Queues the runs of one reply, and answers its job.

    A reply waits for memory, runs until it has used that memory up, and waits again, until it ends.
    A chat's reply first waits for its prompt to be tokenized. Until `begin` is called, it only
    keeps the cache of the reply that it follows.
    """

    has_begun = is_running = has_ended = False
    verdict: Error | None = None
    """The error that the reply will stop with, once its run has let go of it."""
    group: ReplyGroup | None = None
    """The group that it decodes in, if that has a cache."""
    _place: Run | ReplyGroup | None = None
    """The reply's own run, or the group that is computing its next token."""

    def __init__(
        self,
        model: LoadedModel,
        job: Submit,
        earlier: ReplySource | None,
        runs: Runs,
        answers: Answers,
        on_rest: Callable[[ReplySource], None],
    ) -> None:
        """`on_rest` is called whenever the reply stops running, whether to wait or for good."""
        decoder = model.load.decoder
        assert job.generate and isinstance(decoder, Decoder)
        self.model, self.job, self.decoder, self.request = model, job, decoder, job.generate
        self._runs, self._answers, self._on_rest = runs, answers, on_rest
        self.may_share = decoder.shares_runs and not job.generate.sampling.runs_alone
        blank = Sampler(array("i"), job.generate.sampling)
        draft, past = (
            (earlier.progress.draft, earlier.past) if earlier else (blank.first(), History())
        )
        self.progress: ReplyProgress = ReplyProgress(job, blank, draft, past)
        self._sent_length = 0
        answers.expect(job, self._stop)

    @property
    def past(self) -> History:
        return self.progress.past

    @property
    def most_length(self) -> int:
        """The most tokens that the cache can hold by the time that the reply next waits or ends."""
        progress, buffer = self.progress, self.past.buffer
        fresh_room = len(progress.draft.tokens) + _SPARE_TOKENS
        room = (
            progress.room if self.is_running else max(fresh_room, buffer.capacity if buffer else 0)
        )
        return min(room, len(progress.sampler.prompt) + self.request.sampling.max_tokens)

    def begin(self, sampler: Sampler, others: Iterable[ReplySource] = ()) -> None:
        """Take the prompt, and reuse the cache that matches most of it: its own or another's."""
        draft = sampler.first()
        # Only a run gives logits, so a reply that is to sample must read at least one token.
        readable = draft.tokens if draft.is_complete else draft.tokens[:-1]
        pasts = (
            reply.past.up_to(common_length(reply.progress.draft.tokens, readable), self.decoder)
            for reply in (self, *others)
        )
        past = max(pasts, key=lambda past: past.length)
        self.progress, self.has_begun = ReplyProgress(self.job, sampler, draft, past), True
        if self.progress.is_complete:
            self.take(None, self.progress)

    def forget(self) -> None:
        """Discard the reply's cache. The reply must not be running."""
        self.progress = self.progress._replace(past=History())

    def growth_bytes(self, promised: set[Buffer | None]) -> int:
        """Return the memory that the reply needs, besides its present cache, until it next waits.

        Only one reply can append to a buffer. `promised` has the buffers that other replies will
        append to, and this reply's is added to it.
        """
        progress, decoder = self.progress, self.decoder
        crosses = 0 if self.past.length else cross_bytes(decoder, self.job)
        if self.is_running:
            return 0 if progress.owns_buffer else decoder.cache_bytes(progress.room) + crosses
        buffer = self.past.buffer_with_room(length := len(progress.draft.tokens))
        is_free = buffer and buffer not in promised
        promised.add(buffer)
        return 0 if is_free else decoder.cache_bytes(length + _SPARE_TOKENS) + crosses

    def start(self) -> None:
        """Start or resume the reply. Call this once its `growth_bytes` have been set aside."""
        own = self.past.buffer_with_room(length := len(self.progress.draft.tokens))
        room = own.capacity if own else length + _SPARE_TOKENS
        self.progress = self.progress._replace(room=room, owns_buffer=bool(own))
        self.is_running = True
        if own:
            own.written = None
        self._offer()

    def pause(self) -> None:
        if self.is_running and not self.verdict:
            self._stop(self.job, _PAUSED)

    def fail(self, error: Error) -> None:
        if not self.has_ended:
            self._stop(self.job, error)

    def take(self, run: Run | None, outcome: ReplyProgress | Exception | None) -> None:
        """Take a run's outcome, and then go on, wait or end. None means no progress was made."""
        error = outcome if isinstance(outcome, Exception) else self.verdict
        self._place = self.verdict = None
        if is_complete := isinstance(outcome, ReplyProgress) and outcome.is_complete:
            error = outcome.draft.error
        if isinstance(outcome, ReplyProgress):
            self.progress, shown = outcome, outcome.draft.shown
            if fresh := shown[self._sent_length :].tobytes():
                self._answers.tell(Tokens(self.job.job, self._sent_length, fresh))
                self._sent_length = len(shown)
        self.has_ended = is_complete or error not in (None, _PAUSED)
        if not self.has_ended and not error and self.progress.can_go_on:
            self._offer()
            return
        if self.progress.owns_buffer and self.past.buffer:
            self.past.buffer.written = self.past.length
        self.progress, self.is_running = self.progress._replace(owns_buffer=False), False
        self.group = None
        self._on_rest(self)
        if self.has_ended:
            self._answers.give_one(self.job, run, error)

    def _stop(self, job: Submit, error: Error) -> None:
        self.verdict = error
        if isinstance(self._place, ReplyGroup):
            self._place.withdraw(self)
        elif self._place:
            self._runs.withdraw(self._place, error)
        else:
            self.take(None, None)

    def _offer(self) -> None:
        progress, group = self.progress, self.group
        if group and self.may_share and progress.is_decoding and progress.owns_buffer:
            self._place = group
            group.add(self)
        else:
            # Each reply is a flow of its own, so it gets a share of the time as a model does. Jobs
            # and models are numbered by one counter, so this number cannot clash with a model's.
            work = ForwardPass.of(self.model, progress)
            self._place = self._runs.add(work, self._take_own, flow=self.job.job)

    def _take_own(self, run: Run, outcome: Outcome) -> None:
        self.take(run, outcome.kept[0] if isinstance(outcome, Product) else outcome)


def common_length(ours: array[int], theirs: array[int]) -> int:
    length = min(len(ours), len(theirs))
    differs = np.flatnonzero(np.asarray(ours)[:length] != np.asarray(theirs)[:length])
    return int(differs[0]) if differs.size else length
