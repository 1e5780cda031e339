"""Which job is next: the highest priority; then the least slack; then the least served model."""

import math
from collections.abc import Iterator

from .costs import Cost, SliceCosts

_PATIENCE_MS = 100.0
"""How far jobs with deadlines may get ahead of their equals without one."""


class Task:
    """A job, or a batch of them, as the scheduler sees it."""

    slices: SliceCosts | None = None
    """None while there is no plan to cut it by."""
    next = 0
    """The slice that it has come to."""
    has_pictures = False
    """Its inputs have yet to be resized, which its cost does not count."""
    must_slice = False
    pipelines = False
    is_launched = False
    """It `pipelines`, and has been granted its last slices: an equal may queue up behind it."""
    is_staging = False
    """Its inputs are on their way to a GPU. Those with a lesser claim wait."""
    repeats = False
    """Uncut, it runs the model again and again for as long as it is granted."""
    is_blocked = False
    """It waits for its model, a plan or a session, and so do those behind it in its flow."""

    def __init__(
        self,
        flow: int,
        cost: Cost,
        slice_ms: float,
        priority: int = 0,
        deadline_ms: float = math.inf,
    ) -> None:
        self.cost = cost
        """Shared with the tasks of like shapes."""
        self.flow = flow
        """Tasks of one flow run in order. Flows of one priority get equal time."""
        self.slice_ms, self.priority, self.deadline_ms = slice_ms, priority, deadline_ms

    @property
    def remaining_ms(self) -> float:
        """At the least."""
        if not self.next or self.slices is None:
            return self.cost.least_ms
        return min(self.cost.least_ms, sum(self.slices.usual_ms[self.next :]))

    def outranks(self, other: "Task") -> bool:
        return (self.priority, -self.deadline_ms) > (other.priority, -other.deadline_ms)


class _Level:
    def __init__(self) -> None:
        # Dictionaries keep order and remove in constant time.
        self.flows: dict[int, dict[Task, None]] = {}
        self.served_ms: dict[int, float] = {}
        self.timed: dict[Task, None] = {}
        self.timed_lead_ms = 0.0

    def in_order(self) -> list[Task]:
        flows = sorted(self.served_ms, key=self.served_ms.__getitem__)
        heads = []
        for flow in flows:
            for task in self.flows[flow]:
                heads.append(task)
                if not task.is_launched:
                    break
        if not self.timed:
            return heads
        timed = sorted(self.timed, key=lambda task: task.deadline_ms - task.remaining_ms)
        return heads + timed if self.timed_lead_ms >= _PATIENCE_MS else timed + heads


class Queue:
    """Holds a task from its arrival to its end, also while it runs."""

    def __init__(self) -> None:
        self.timed: dict[Task, None] = {}
        """The tasks that have a deadline."""
        self._levels: dict[int, _Level] = {}
        self._tasks: set[Task] = set()

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def __contains__(self, task: Task) -> bool:
        return task in self._tasks

    def __iter__(self) -> Iterator[Task]:
        """The tasks that could be next, in the order of their claims."""
        for priority in sorted(self._levels, reverse=True):
            yield from self._levels[priority].in_order()

    def add(self, task: Task) -> None:
        self._tasks.add(task)
        level = self._levels.get(task.priority) or self._levels.setdefault(task.priority, _Level())
        if task.deadline_ms < math.inf:
            level.timed[task] = self.timed[task] = None
            return
        if task.flow not in level.flows:
            # A model earns no credit while it has nothing to run.
            level.served_ms[task.flow] = min(level.served_ms.values(), default=0.0)
            level.flows[task.flow] = {}
        level.flows[task.flow][task] = None

    def discard(self, task: Task) -> None:
        if task not in self._tasks:
            return
        self._tasks.remove(task)
        level = self._levels[task.priority]
        if task in self.timed:
            del level.timed[task], self.timed[task]
        else:
            del level.flows[task.flow][task]
            if not level.flows[task.flow]:
                del level.flows[task.flow], level.served_ms[task.flow]
        if not level.flows and not level.timed:
            del self._levels[task.priority]

    def charge(self, task: Task, took_ms: float) -> None:
        if task not in self._tasks:
            return
        level = self._levels[task.priority]
        if task in self.timed:
            level.timed_lead_ms = level.timed_lead_ms + took_ms if level.flows else 0.0
        else:
            # Nor does one earn more than a little while it waits for a plan.
            most_ms = min(level.served_ms.values()) + max(took_ms, _PATIENCE_MS)
            level.served_ms[task.flow] = min(level.served_ms[task.flow] + took_ms, most_ms)
            level.timed_lead_ms = max(0.0, level.timed_lead_ms - took_ms)
