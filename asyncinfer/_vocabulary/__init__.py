"""Plain data that every other part speaks. Imports the standard library only."""

from time import perf_counter


def now_ms() -> float:
    """Read the one clock that host, worker and planner share."""
    return perf_counter() * 1000
