"""What slices really cost, at frame pace and for one set of input shapes."""

import enum
from collections.abc import Sequence


class Form(enum.Enum):
    """The ways in which one model can be run."""

    WHOLE = enum.auto()
    WIDE = enum.auto()
    NARROW = enum.auto()
    """Slices on half the threads, which leaves the other cores to the frame."""


class Costs:
    """Each estimate is the median of the last three runs.

    One run that was pre-empted changes nothing, and a real change is followed within two jobs.
    """

    def __init__(self, wide_ms: Sequence[float], narrow_ms: Sequence[float | None] = ()) -> None:
        self.wide_ms = list(wide_ms)
        self.narrow_ms = list(narrow_ms) or [None] * len(wide_ms)
        self._recent: dict[tuple[Form, int], tuple[float, float]] = {}

    def __len__(self) -> int:
        return len(self.wide_ms)

    def of(self, form: Form, index: int) -> float:
        narrow_ms = self.narrow_ms[index]
        return narrow_ms if form is Form.NARROW and narrow_ms is not None else self.wide_ms[index]

    def learn(self, form: Form, first: int, count: int, took_ms: float) -> None:
        """Slices that were timed together share the time as their estimates do."""
        table = self.narrow_ms if form is Form.NARROW else self.wide_ms
        estimates = [max(1e-3, self.of(form, index)) for index in range(first, first + count)]
        scale = took_ms / sum(estimates)
        for index, estimate in enumerate(estimates, first):
            older, old = self._recent.get((form, index), (estimate, estimate))
            self._recent[form, index] = old, estimate * scale
            table[index] = sorted((older, old, estimate * scale))[1]
