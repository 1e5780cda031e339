"""The host's state machine on its own: events in, messages out."""

import pytest

import asyncinfer
from asyncinfer._host.diagnosis.timeline import Recorder
from asyncinfer._host.state.ledger import Ledger
from asyncinfer._host.state.states import Epoch, JobPhase, JobState, ModelState, StreamState
from asyncinfer._host.values.inputs import Inputs
from asyncinfer._vocabulary import messages

from .forms import load_of


class Host:
    def __init__(self, keep="newest", max_pending=100):
        self.ledger = Ledger(max_pending, 1 << 30, Recorder(False))
        self.ledger.add(model := ModelState(load_of("m.onnx"), None, None))
        self.stream = StreamState(model, Epoch(self.ledger.next_number()), keep, {}, 0, None)
        self.ledger.add_stream(self.stream)
        self.sent()

    def push(self, *, is_checked=True):
        job = JobState(self.stream.model, Inputs(10, {} if is_checked else None, {}), 0, None, 0)
        job.stream, job.handle = self.stream, "handle"
        self.ledger.push(job, None, None)
        return job

    def answer(self, job, error=None):
        self.ledger.answered(messages.Ended(job.number, {}, error), error or "result", 0)

    def sent(self):
        messages, self.ledger.outbox[:] = [*self.ledger.outbox], []
        return messages

    def polled(self):
        return [job for job, _ in iter(lambda: self.ledger.take(self.stream), None)]


def test_a_cancelled_job_holds_its_bytes_until_the_worker_has_let_go():
    host = Host()
    job, limits = host.push(), host.ledger.limits
    assert host.ledger.cancel(job) and not host.ledger.cancel(job)
    assert (job.phase, limits.jobs, limits.bytes) == (JobPhase.WITHDRAWN, 0, 10)
    assert host.sent()[1:] == [messages.Cancel(job.number)]
    host.answer(job)
    assert (job.phase, job.outcome, limits.bytes) == (JobPhase.ENDED, "cancelled", 0)


def test_each_input_replaces_the_one_before_here_or_in_the_worker():
    host = Host()
    jobs = [host.push() for _ in range(20)]
    assert [m.in_stream.replaces for m in host.sent()] == [0, *(job.number for job in jobs[:15])]
    assert [job.phase.name for job in jobs[15:]] == ["SENT", "ENDED", "ENDED", "ENDED", "CHECKED"]
    host.answer(jobs[0])
    assert [(m.job, m.in_stream.replaces) for m in host.sent()] == [
        (jobs[-1].number, jobs[15].number)
    ]


def test_a_stream_that_keeps_all_sends_and_gives_in_order():
    host = Host("all")
    early, late = host.push(is_checked=False), host.push()
    assert host.sent() == []
    host.ledger.converted(early, Inputs(10, {}, {}))
    assert [(m.job, m.in_stream.replaces) for m in host.sent()] == [
        (early.number, 0),
        (late.number, 0),
    ]
    host.answer(late)
    assert host.polled() == []
    host.answer(early)
    assert host.polled() == [early, late]


def test_results_that_nobody_takes_do_not_pile_up():
    host = Host("all", max_pending=4)
    jobs = [host.push() for _ in range(4)]
    for job in jobs:
        host.answer(job)
    with pytest.raises(asyncinfer.LimitError, match="4 results that have not been polled"):
        host.push()
    jobs[0].is_collected = True
    host.push()
    assert host.polled() == jobs[1:]


def test_repairing_a_sound_ledger_changes_nothing_and_sends_nothing_new():
    host = Host()
    jobs, limits = [host.push() for _ in range(18)], host.ledger.limits
    host.ledger.cancel(jobs[3])
    sent, before = host.sent(), ([job.phase for job in jobs], limits.jobs, limits.bytes)
    host.ledger.repair()
    assert ([job.phase for job in jobs], limits.jobs, limits.bytes) == before
    assert [m for m in host.sent() if m not in sent] == [host.stream.model.load]
