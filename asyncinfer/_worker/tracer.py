"""The worker's part of a timeline."""

from .._scheduling import Form, Grant
from .._vocabulary.records import Span
from .runs import Run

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

    def ran(self, grant: Grant, began_ms: float, ended_ms: float, took_ms: float | None) -> None:
        """Call before the run moves on. `took_ms` is None if it failed or was stopped."""
        run = grant.task
        assert isinstance(run, Run)
        is_whole = grant.form is Form.WHOLE
        name = "whole model" if is_whole else f"slice {run.next} ({grant.form.name.lower()})"
        if took_ms is None:
            name += ", unfinished"
        elif ended_ms - took_ms - began_ms > _NEGLIGIBLE_MS:
            self._spans.append(Span("worker", "prepare", began_ms, ended_ms - took_ms))
            began_ms = ended_ms - took_ms
        self._spans.append(Span(run.model.load.track, name, began_ms, ended_ms))

    def copied(self, began_ms: float, ended_ms: float) -> None:
        self._spans.append(Span("worker", "copy results", began_ms, ended_ms))

    def take(self) -> list[Span]:
        spans, self._spans = self._spans, []
        return spans
