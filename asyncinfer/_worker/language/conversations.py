"""Keeps every conversation's key-value cache, within one limit on their memory.

The host has the tokens, so discarding a cache only costs the time for the model to read them again.
Memory goes first to unfinished replies, by priority and then by age, and a reply for which there is
no room waits. Next come the batch caches of groups (replies that are computed together), and then
the caches of finished replies, most recently used first.

The worker also makes two kinds of job of its own, which read tokens ahead of a chat's next turn.
They have negative numbers, and get only the memory that is left. If a chat will soon drop its
oldest turns, one builds a shorter cache of the turns that will stay. Its number is the reply's,
negated. The other mends a reply's cache, if the next prompt will spell that reply in other tokens
than the model chose.
"""

from array import array
from functools import partial

from msgspec.structs import replace

from ..._vocabulary.decoder import IDS
from ..._vocabulary.errors import Error, InputError, JobCancelled
from ..._vocabulary.messages import ChatPrompt, Generate, Submit
from ..answers import Answers
from ..models import LoadedModel
from ..runs import Runs
from .allotment import Allotment
from .chat.prompter import Prompter
from .groups import ReplyGroup
from .replies import ReplySource
from .sampling import Sampler

_UNWANTED = JobCancelled("the conversation has gone on, or has ended")
_MENDING_OFFSET = 1 << 48
"""A job that mends a cache has the number `-(reply's number + _MENDING_OFFSET)`."""
_GroupKey = tuple[LoadedModel, int]
"""A model and a priority, which the replies of a group have in common."""


class Conversations:
    def __init__(self, max_bytes: int, runs: Runs, answers: Answers, prompter: Prompter) -> None:
        self._max_bytes, self._runs, self._answers = max_bytes, runs, answers
        self._prompter, self._has_changed = prompter, False
        self._unfinished: dict[int, ReplySource] = {}
        self._latest: dict[int, ReplySource] = {}
        """The replies whose caches a later reply may continue, least recently used first."""
        self._groups: dict[_GroupKey, ReplyGroup] = {}

    def add(self, model: LoadedModel, job: Submit, *others: ReplySource) -> None:
        """Take a job that asks for a reply.

        The reply starts from the cache of the reply that it follows, or from that of one of
        `others` if more of its tokens match.
        """
        request = job.generate
        assert request is not None
        if problem := _shape_problem(model, job):
            self._answers.give_without_run(job, InputError(problem))
            return
        earlier = self._touch(request.follows)
        reply = ReplySource(model, job, earlier, self._runs, self._answers, self._on_rest)
        self._unfinished[job.job] = self._latest[job.job] = reply
        self._has_changed = True
        if not isinstance(request.prompt, ChatPrompt):
            reply.begin(Sampler(array("i", request.prompt), request.sampling), others)
            return
        if shorter := self._latest.get(-request.follows):
            self._latest[-job.job] = shorter
        self._prompter.make_sampler(model, request, lambda made: self._begin_chat(reply, made))

    def drop_cache(self, job: int) -> None:
        """Release a reply's cache, because no further reply will continue from it."""
        self._latest.pop(job, None)
        self._latest.pop(-job, None)
        self._has_changed |= bool(self._groups)
        for reading in filter(None, map(self._unfinished.get, (-job, -job - _MENDING_OFFSET))):
            reading.fail(_UNWANTED)  # The chat's next reply keeps what has been read so far.

    def unload(self, model: LoadedModel) -> None:
        self._latest = {job: r for job, r in self._latest.items() if r.model is not model}
        self._has_changed = True
        self._prompter.unload(model)

    def settle(self) -> None:
        """Start the replies for which there is memory, and pause those that must give theirs up.

        None starts until all those that are to pause have let go of their memory.
        """
        while self._has_changed:
            self._has_changed = False
            allotment = self._share_out()
            for reply in allotment.to_pause:
                reply.pause()
            for reply in () if allotment.to_pause else allotment.admitted:
                if not reply.is_running:
                    reply.start()

    def _share_out(self) -> Allotment:
        """Decide which replies get memory, and discard the caches that do not fit."""
        allotment = Allotment(self._max_bytes)
        ranked = sorted(self._unfinished.values(), key=lambda reply: -reply.job.priority)
        for reply in (reply for reply in ranked if reply.job.job > 0):
            allotment.admit(reply)
        idle_groups = self._form_groups(allotment)
        newest_first = list(reversed(self._latest))
        for job in sorted(newest_first, key=lambda job: job < 0):
            if self._latest[job].has_ended and not allotment.keep(self._latest[job]):
                del self._latest[job]
        for reply in (reply for reply in ranked if reply.job.job < 0):
            allotment.admit(reply)
        # Touching a new batch cache's pages takes as long as several tokens, so an old one is kept.
        for key, group in idle_groups.items():
            is_wanted = any(reply.model is key[0] for reply in self._latest.values())
            if is_wanted and group.cache and group.cache.nbytes <= allotment.spare_bytes:
                allotment.used_bytes += group.cache.nbytes
                self._groups[key] = group
            else:
                group.cache = None
        return allotment

    def _form_groups(self, allotment: Allotment) -> dict[_GroupKey, ReplyGroup]:
        """Group replies to decode together, where memory allows. Returns the unused groups."""
        sharers: dict[_GroupKey, list[ReplySource]] = {}
        for reply in allotment.admitted:
            reply.group = None
            if reply.may_share and reply.request.sampling.max_tokens > 1:
                sharers.setdefault((reply.model, reply.job.priority), []).append(reply)
        earlier, self._groups = self._groups, {}
        for key, replies in sharers.items():
            if len(replies) > 1:
                first, lengths = replies[0], [reply.most_length for reply in replies]
                group = earlier.pop(key, None) or ReplyGroup(first.model, first.job.job, self._runs)
                allotment.used_bytes += group.reserve(first.decoder, lengths, allotment.spare_bytes)
                self._groups[key] = group
                for reply in replies if group.cache else ():
                    reply.group = group
        return earlier

    def _begin_chat(self, reply: ReplySource, sampler: Sampler | Error) -> None:
        if isinstance(sampler, Error):
            reply.fail(sampler)
        elif not reply.has_ended:
            # How much of the shorter cache has been read depends on timing, and starting from it
            # would make the rounding depend on timing too. So a reply that runs alone ignores it.
            shorter = None if sampler.sampling.runs_alone else self._latest.get(-reply.job.job)
            reply.begin(sampler, [shorter] if shorter else [])
            if shorter and shorter.past.tensors is reply.past.tensors:
                del self._latest[-reply.job.job]
            self._has_changed = True

    def _mend(self, reply: ReplySource, tokens: array[int]) -> None:
        own, number = reply.job.job, -reply.job.job - _MENDING_OFFSET
        self._read_ahead(reply, number, tokens)
        if mending := self._latest.pop(number, None):
            self._latest[own] = mending

    def _read_ahead(self, reply: ReplySource, number: int, tokens: array[int]) -> None:
        """Read `tokens` into a cache as job `number`, unless the chat has gone on or ended."""
        if reply.job.job in self._latest:
            request = Generate(
                tokens.tobytes(), number, replace(reply.request.sampling, max_tokens=0)
            )
            priority = min(0, reply.job.priority)
            job = replace(reply.job, job=number, priority=priority, generate=request)
            self.add(reply.model, job, reply)

    def _on_rest(self, reply: ReplySource) -> None:
        self._has_changed = True
        if reply.has_ended:
            del self._unfinished[reply.job.job]
            self._touch(reply.job.job)
            is_done = reply.has_begun and reply.progress.is_complete
            if is_done and not reply.progress.draft.error and not reply.request.sampling.runs_alone:
                shorten = partial(self._read_ahead, reply, -reply.job.job)
                self._prompter.foresee(reply, partial(self._mend, reply), shorten)

    def _touch(self, job: int) -> ReplySource | None:
        if reply := self._latest.pop(job, None):
            self._latest[job] = reply
        return reply


def _shape_problem(model: LoadedModel, job: Submit) -> str | None:
    """Return what is wrong with the shapes of the caller's extra inputs, if anything.

    The model may not notice by itself: Whisper would take a batch for one long recording.
    """
    batch, sizes = (model.input_named(IDS).shape or [None])[0], dict[str, tuple[str, int]]()
    for name, packed in job.feeds.items():
        for axis, size in zip(model.input_named(name).shape or (), packed.shape, strict=False):
            if not isinstance(axis, str):
                continue
            if axis == batch and size != 1:
                return f"input {name!r} is a batch of {size}; make a generator for each row"
            other, other_size = sizes.setdefault(axis, (name, size))
            if size != other_size:
                return f"{axis} is {other_size} in input {other!r}, but {size} in {name!r}"
    return None
