"""Records the worker's spans for `Runtime.timeline()`, if the user asked for a timeline."""

from .._vocabulary.records import Span
from .lanes import Step

_WAIT = "wait for a gap"
_NEGLIGIBLE_MS = 0.5


class Tracer:
    def __init__(self, is_on: bool) -> None:
        self.is_on, self._spans = is_on, list[Span]()

    def note(self, name: str, began_ms: float, ended_ms: float, track: str = "worker") -> None:
        if self.is_on:
            self._spans.append(Span(track, name, began_ms, ended_ms))

    def waited(self, began_ms: float, ended_ms: float) -> None:
        last = self._spans[-1] if self._spans else None
        if last and last.name == _WAIT and began_ms - last.end_ms < _NEGLIGIBLE_MS:
            # Merge with the last wait: the controller woke only to look for a frame mark.
            began_ms = self._spans.pop().start_ms
        self.note(_WAIT, began_ms, ended_ms)

    def ran(
        self, step: Step, first: int, began_ms: float, ended_ms: float, *, is_finished: bool = True
    ) -> None:
        if self.is_on:
            name = f"slice {first}" if step.plan else "whole model"
            name += "" if is_finished else ", unfinished"
            self.note(name, began_ms, ended_ms, step.work.model.load.track)

    def take(self) -> list[Span]:
        spans, self._spans = self._spans, []
        return spans
