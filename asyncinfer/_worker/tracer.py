"""The worker's part of a timeline."""

from .._vocabulary.records import Span
from .tickets import Stretch, Ticket

_WAIT = "wait for a gap"
_NEGLIGIBLE_MS = 0.5


class Tracer:
    def __init__(self) -> None:
        self._spans: list[Span] = []

    def waited(self, began_ms: float, ended_ms: float) -> None:
        last = self._spans[-1] if self._spans else None
        if last and last.name == _WAIT and began_ms - last.end_ms < _NEGLIGIBLE_MS:
            began_ms = self._spans.pop().start_ms  # It woke only to look for a mark.
        self._spans.append(Span("worker", _WAIT, began_ms, ended_ms))

    def ran(self, ticket: Ticket, step: Stretch, *, is_finished: bool = True) -> None:
        name = f"slice {step.first}" if ticket.grant.form.sliced else "whole model"
        name += "" if is_finished else ", unfinished"
        self._spans.append(Span(ticket.run.model.load.track, name, step.began_ms, step.ended_ms))

    def resized(self, began_ms: float, ended_ms: float) -> None:
        self._spans.append(Span("worker", "resize pictures", began_ms, ended_ms))

    def copied(self, began_ms: float, ended_ms: float) -> None:
        self._spans.append(Span("worker", "copy results", began_ms, ended_ms))

    def take(self) -> list[Span]:
        spans, self._spans = self._spans, []
        return spans
