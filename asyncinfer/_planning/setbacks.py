"""What went wrong in planning without ending it.

A plan with long nodes is better than none, so the planner goes on when an improvement fails.
Every such failure is noted here, and the user reads it in `Plan.reason`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from .._devices.device import explain


class Setbacks:
    def __init__(self) -> None:
        self._causes: dict[str, str] = {}

    def __str__(self) -> str:
        return "; ".join(f"{loss} ({cause})" for loss, cause in self._causes.items())

    def note(self, loss: str, cause: str) -> None:
        """Record what could not be done (`loss`) and why (`cause`).

        Hundreds of nodes may fail in the same way, so only the first cause of each loss is kept.
        """
        self._causes.setdefault(loss, cause)

    @contextmanager
    def noting(self, loss: str) -> Iterator[None]:
        """Go on after the block if it raises, and note what was lost and why."""
        try:
            yield
        except Exception as error:
            self.note(loss, explain(error))
