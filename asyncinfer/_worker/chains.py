"""Keeps a job waiting until the held tensors among its inputs have been computed.

A held tensor is an output of an earlier job that stays in the worker. A job names one with a
`Resident`, and the held outputs of one job are kept together on a `Shelf`. Before a job is passed
on, each `Resident` is given its tensor, so later code need not look anything up.

While a job waits, it lends its priority to the jobs that it waits for, and the later jobs of its
stream wait behind it. A job whose outputs nobody can use any more is cancelled.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from .._vocabulary import now_ms
from .._vocabulary.conforming import check_held
from .._vocabulary.errors import (
    REPLACED,
    Error,
    InputError,
    JobCancelled,
    LimitError,
    WorkerError,
    caused_by,
)
from .._vocabulary.messages import KeepOnly, Packed, Resident, Submit
from .._vocabulary.plan import Feeds, output_named
from .answers import Answers
from .holds import HeldTensor, Holds, Shelf
from .models import LoadedModel
from .runs import TOO_LATE, Runs

_UNWANTED = JobCancelled("nothing refers to the job's outputs any more")


class Need(NamedTuple):
    """A held output that a job is still waiting for."""

    shelf: Shelf
    output: str


class Waiter:
    """A waiting job, with the held inputs that it still needs and those that it has found."""

    def __init__(self, job: Submit, model: LoadedModel | None) -> None:
        self.job, self.model, self.priority = job, model, job.priority
        self.needs: dict[Resident, Need] = {}
        self.found: dict[Resident, HeldTensor] = {}
        self.on_start: Callable[[], None] = lambda: None


class Chains:
    def __init__(
        self,
        holds: Holds,
        runs: Runs,
        answers: Answers,
        start: Callable[[Submit, LoadedModel | None], None],
    ) -> None:
        """`start` is called with each job as soon as that job has nothing more to wait for."""
        self._holds, self._runs, self._answers, self._start = holds, runs, answers, start
        self._waiters: dict[int, Waiter] = {}
        self._lines: dict[int, dict[Waiter, None]] = {}
        """The waiting jobs of each stream, in order."""
        self._unfilled: dict[int, Shelf] = {}
        """The shelves that have no tensors yet, by the number of the job that will fill each."""
        self._due: deque[Waiter] = deque()
        """The waiting jobs that `advance` must check again."""
        self._orphans: deque[Shelf] = deque()
        """The shelves that may have lost their last user. `advance` cancels their jobs if so."""
        answers.on_hold = self._fill

    @property
    def has_due(self) -> bool:
        return bool(self._due or self._orphans)

    def add(self, job: Submit, model: LoadedModel | None) -> None:
        if job.hold:
            shelf = Shelf(job.job, model.load.label if model else "runtime.hold", job.hold.outputs)
            self._holds.shelves[job.hold.number] = self._unfilled[job.job] = shelf
        place, residents = job.in_stream, list(_residents(job))
        if not residents and not (place and place.stream in self._lines):
            self._start(job, model)
            return
        waiter = self._waiters[job.job] = Waiter(job, model)
        self._answers.expect(job, self._fail)
        if place:
            line = self._lines.setdefault(place.stream, {})
            if (earlier := self._waiters.get(place.replaces)) and earlier is next(iter(line)):
                # The first in line stays, or a stream that is fed in every frame might never run.
                waiter.job = replace(job, in_stream=replace(place, replaces=0))
            elif earlier:
                self._fail(earlier.job, REPLACED)
            line[waiter] = None
        try:
            for resident in residents:
                self._look_up(waiter, resident)
        except Error as error:
            self._fail(job, error.with_traceback(None))
        self._lend_priority(waiter)
        self._due.append(waiter)
        self.advance()

    def advance(self) -> None:
        """Start the jobs whose inputs are there, and fail those whose inputs never will be."""
        while self._orphans:
            shelf = self._orphans.popleft()
            if shelf.is_abandoned and not shelf.waiters and shelf.job in self._unfilled:
                owed = self._answers.owed[shelf.job]
                owed.cancel(owed.job, _UNWANTED)
        while self._due:
            waiter = self._due.popleft()
            if (job := waiter.job).job not in self._waiters:
                continue
            if error := next((n.shelf.error for n in waiter.needs.values() if n.shelf.error), None):
                self._fail(job, error)
            elif not waiter.needs and waiter is next(iter(self._line(waiter))):
                try:
                    job = _with_tensors(waiter)
                except Error as error:
                    self._fail(job, error.with_traceback(None))
                    continue
                self._remove(waiter)
                self._start(job, waiter.model)
                waiter.on_start()
                if job.job in self._unfilled:
                    self._runs.set_priority(job.job, _priority_of(self._unfilled[job.job], job))

    def once_started(self, job: int, call: Callable[[], None]) -> None:
        """Call `call` now, or, if the job is waiting here, once the job has been passed on.

        Some messages can be handled only by the job's source, which does not know of it until then.
        """
        if waiter := self._waiters.get(job):
            waiter.on_start = call
        else:
            call()

    def keep_only(self, message: KeepOnly) -> None:
        if shelf := self._holds.shelves.get(message.hold):
            shelf.keep_only(message.outputs)
            if message.is_abandoned:
                shelf.is_abandoned = True
                self._orphans.append(self._holds.shelves.pop(message.hold))

    def end_stream(self, stream: int, error: Error) -> None:
        for waiter in list(self._lines.get(stream, ())):
            self._fail(waiter.job, error)

    def drop_late(self) -> None:
        now = now_ms()
        for job in [waiter.job for waiter in self._waiters.values()]:
            if job.deadline_ms is not None and now > job.deadline_ms:
                self._fail(job, TOO_LATE)

    def _look_up(self, waiter: Waiter, resident: Resident) -> None:
        if (shelf := self._holds.shelves.get(resident.hold)) is None:
            raise WorkerError("a Held died with the worker that had it; compute or hold it again")
        output = output_named(resident.name, shelf.outputs, shelf.label)
        if shelf.tensors and output in shelf.tensors:
            waiter.found[resident] = shelf.tensors[output]
        elif shelf.tensors is not None:
            raise InputError("this Held has been released, so its tensor is gone")
        else:
            waiter.needs[resident], shelf.waiters[waiter] = Need(shelf, output), None

    def _fill(self, job: Submit, outcome: Feeds | Error) -> Error | None:
        """Put a job's outputs, or its error, on its shelf. Returns the job's error, if any."""
        shelf = self._unfilled.pop(job.job)
        self._due += shelf.waiters
        needs = [
            (waiter, resident, need)
            for waiter in shelf.waiters
            for resident, need in waiter.needs.items()
            if need.shelf is shelf
        ]
        if not isinstance(outcome, Error):
            wanted = {*shelf.wanted, *(need.output for _, _, need in needs)}
            try:
                tensors = self._holds.admit({name: outcome[name] for name in wanted})
            except LimitError as error:
                outcome = error.with_traceback(None)
        shelf.waiters = {}
        if isinstance(outcome, Error):
            shelf.error = caused_by(outcome, shelf.label)
            return outcome
        shelf.tensors = {name: tensors[name] for name in shelf.wanted}
        for waiter, resident, need in needs:
            waiter.found[resident] = tensors[need.output]
            del waiter.needs[resident]
        return None

    def _fail(self, job: Submit, error: Error) -> None:
        waiter = self._waiters[job.job]
        self._remove(waiter)
        self._lend_priority(waiter)
        self._answers.give_without_run(job, error)

    def _remove(self, waiter: Waiter) -> None:
        del self._waiters[waiter.job.job]
        for need in waiter.needs.values():
            need.shelf.waiters.pop(waiter, None)
            self._orphans.append(need.shelf)
        if place := waiter.job.in_stream:
            del (line := self._lines[place.stream])[waiter]
            if line:
                self._due.append(next(iter(line)))
            else:
                del self._lines[place.stream]

    def _line(self, waiter: Waiter) -> dict[Waiter, None]:
        place = waiter.job.in_stream
        return self._lines[place.stream] if place else {waiter: None}

    def _lend_priority(self, lender: Waiter) -> None:
        """Update the priority of every job that `lender` waits for, directly or indirectly.

        Each gets the highest of its own priority and those of the jobs that wait for it. Otherwise
        an urgent job could be stuck behind an input of low priority.
        """
        shelves = [need.shelf for need in lender.needs.values()]
        while shelves:
            if (owed := self._answers.owed.get((shelf := shelves.pop()).job)) is None:
                continue
            priority = _priority_of(shelf, owed.job)
            if (waiter := self._waiters.get(shelf.job)) is None:
                self._runs.set_priority(shelf.job, priority)
            elif waiter.priority != priority:
                waiter.priority = priority
                shelves += (need.shelf for need in waiter.needs.values())


def _priority_of(shelf: Shelf, maker: Submit) -> int:
    return max([maker.priority, *(waiter.priority for waiter in shelf.waiters)])


def _residents(job: Submit) -> Iterator[Resident]:
    initial = job.in_stream.initial if job.in_stream else None
    for packed in (*job.feeds.values(), *(initial or {}).values()):
        if type(packed.data) is Resident:
            yield packed.data


def _with_tensors(waiter: Waiter) -> Submit:
    """Return the job with its held tensors filled in. Raises if one does not fit the model."""

    def resolved(feeds: dict[str, Packed]) -> dict[str, Packed]:
        return {n: filled(n, p.data) if type(p.data) is Resident else p for n, p in feeds.items()}

    def filled(name: str, resident: Resident) -> Packed:
        tensor = waiter.found[resident]
        if waiter.model:
            check_held(waiter.model.input_named(name), tensor.dtype, tensor.shape)
        return Packed(tensor.dtype, tensor.shape, replace(resident, tensor=tensor))

    job, place = waiter.job, waiter.job.in_stream
    if place and place.initial:
        place = replace(place, initial=resolved(place.initial))
    return replace(job, feeds=resolved(job.feeds), in_stream=place)
