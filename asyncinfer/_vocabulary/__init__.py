"""The data types, limits and errors that the host, the worker and the planner share.

This folder imports nothing from the rest of the package, so every other folder may import it.
"""

from time import perf_counter


def now_ms() -> float:
    """Read the one clock that host, worker and planner share."""
    return perf_counter() * 1000
