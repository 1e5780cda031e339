"""The worker's part of a timeline."""

from .._scheduling import Form, Grant
from .._vocabulary.records import Span

_WAIT = "wait for a gap"


class Tracer:
    def __init__(self) -> None:
        self._spans: list[Span] = []

    def waited(self, began_ms: float, ended_ms: float) -> None:
        if self._spans and self._spans[-1].name == _WAIT:  # It woke only to look for a mark.
            began_ms = self._spans.pop().start_ms
        self._spans.append(Span("worker", _WAIT, began_ms, ended_ms))

    def ran(self, grant: Grant, first: int, began_ms: float, ended_ms: float) -> None:
        is_whole = grant.form is Form.WHOLE
        name = "whole model" if is_whole else f"slice {first} ({grant.form.name.lower()})"
        self._spans.append(Span(f"model {grant.task.flow}", name, began_ms, ended_ms))

    def copied(self, began_ms: float, ended_ms: float) -> list[Span]:
        """A job has ended. Hand over all that has been recorded."""
        spans, self._spans = self._spans, []
        return [*spans, Span("worker", "copy results", began_ms, ended_ms)]
