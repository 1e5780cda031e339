"""The queue of tasks, which decides whose turn is next.

The highest priority goes first. Within a priority, tasks with deadlines go in order of least slack,
which is the time that a task can still afford to wait. The other tasks are grouped in flows,
usually one for each model, and the flow that has had the least time goes first.
"""

import enum
import itertools
import math
from collections.abc import Iterator

from .costs import Cost, SliceCosts

_MOST_LEAD_MS = 100.0
"""How much more time tasks with deadlines may get than those of equal priority without one.

This also limits how far one flow's served time can get ahead of another's.
"""


class TaskPhase(enum.Enum):
    """A task starts READY, and comes back to that after each grant until it has ENDED.

    READY <-> BLOCKED     its model, a plan or a session is not there yet
    READY <-> STAGING     its inputs are on their way to a GPU
    READY <-> RUNNING     a lane has a step of it
    RUNNING -> LAUNCHED   that step is its last, and a GPU may queue an equal task behind it
    any of the last three -> LEAVING   it is cancelled, but the lane still holds its inputs
    """

    READY = enum.auto()
    BLOCKED = enum.auto()
    STAGING = enum.auto()
    RUNNING = enum.auto()
    LAUNCHED = enum.auto()
    LEAVING = enum.auto()
    ENDED = enum.auto()


class Task:
    """One pass through a model, as the policy sees it."""

    phase = TaskPhase.READY
    slices: SliceCosts | None = None
    """The cost of each slice, or None while there is no plan to cut the model by."""
    next = 0
    """The index of the next slice to run."""
    has_pictures = False
    """Whether input pictures have yet to be resized. `cost` does not include that time."""
    must_slice = False
    pipelines = False
    """Whether the device can queue another task behind this one."""
    repeats = False
    """Whether an uncut grant runs the model again and again, as for the tokens of a reply."""

    def __init__(
        self,
        model_number: int,
        flow: int,
        cost: Cost,
        slice_ms: float,
        priority: int = 0,
        deadline_ms: float = math.inf,
    ) -> None:
        self.cost = cost
        """The cost estimate, which is shared with the model's tasks of similar input shapes."""
        self.model_number, self.flow = model_number, flow
        """Tasks of one flow start in order. Flows of one priority get equal time."""
        self.slice_ms, self.priority, self.deadline_ms = slice_ms, priority, deadline_ms

    @property
    def is_exclusive(self) -> bool:
        """Whether its model's jobs must run one after another."""
        return False

    @property
    def is_one_run(self) -> bool:
        """Whether a grant would be one plain, uncut run, so that `cost` covers all of it."""
        return not (self.must_slice or self.next or self.has_pictures or self.repeats)

    def slices_within(self, spare_ms: float) -> int:
        """How many of the task's next slices fit in `spare_ms`. The answer is at least one."""
        assert self.slices is not None
        totals_ms = itertools.accumulate(self.slices.usual_ms[self.next :])
        return max(1, sum(1 for _ in itertools.takewhile(lambda ms: ms <= spare_ms, totals_ms)))

    @property
    def remaining_ms(self) -> float:
        """An optimistic estimate of the time that the task still needs."""
        if not self.next or self.slices is None:
            return self.cost.least_ms
        return min(self.cost.least_ms, sum(self.slices.usual_ms[self.next :]))

    def outranks(self, other: Task) -> bool:
        return (self.priority, -self.deadline_ms) > (other.priority, -other.deadline_ms)


class _Tier:
    """The tasks of one priority."""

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
                if task.phase not in (TaskPhase.RUNNING, TaskPhase.LAUNCHED):
                    break
        if not self.timed:
            return heads
        timed = sorted(self.timed, key=lambda task: task.deadline_ms - task.remaining_ms)
        return heads + timed if self.timed_lead_ms >= _MOST_LEAD_MS else timed + heads


class Queue:
    """Holds a task from its arrival to its end, also while it runs."""

    def __init__(self) -> None:
        self.timed: dict[Task, None] = {}
        """The tasks that have a deadline."""
        self._tiers: dict[int, _Tier] = {}
        self._tasks: set[Task] = set()

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def __contains__(self, task: Task) -> bool:
        return task in self._tasks

    def __iter__(self) -> Iterator[Task]:
        """The tasks that could be next, in the order of their claims."""
        for priority in sorted(self._tiers, reverse=True):
            yield from self._tiers[priority].in_order()

    def add(self, task: Task) -> None:
        self._tasks.add(task)
        tier = self._tiers.get(task.priority) or self._tiers.setdefault(task.priority, _Tier())
        if task.deadline_ms < math.inf:
            tier.timed[task] = self.timed[task] = None
            return
        if task.flow not in tier.flows:
            # A new flow starts level with the least served one, so that it earns no credit for the
            # time in which it had nothing to run.
            tier.served_ms[task.flow] = min(tier.served_ms.values(), default=0.0)
            tier.flows[task.flow] = {}
        tier.flows[task.flow][task] = None

    def discard(self, task: Task) -> None:
        if task not in self._tasks:
            return
        self._tasks.remove(task)
        tier = self._tiers[task.priority]
        if task in self.timed:
            del tier.timed[task], self.timed[task]
        else:
            del tier.flows[task.flow][task]
            if not tier.flows[task.flow]:
                del tier.flows[task.flow], tier.served_ms[task.flow]
        if not tier.flows and not tier.timed:
            del self._tiers[task.priority]

    def charge(self, task: Task, took_ms: float) -> None:
        """Count the time that a task has run against its flow, or against tasks with deadlines."""
        if task not in self._tasks:
            return
        tier = self._tiers[task.priority]
        if task in self.timed:
            tier.timed_lead_ms = tier.timed_lead_ms + took_ms if tier.flows else 0.0
        else:
            # Limit this flow's lead. Otherwise a flow that is blocked, say waiting for a plan,
            # would build up credit and later shut the others out.
            most_ms = min(tier.served_ms.values()) + max(took_ms, _MOST_LEAD_MS)
            tier.served_ms[task.flow] = min(tier.served_ms[task.flow] + took_ms, most_ms)
            tier.timed_lead_ms = max(0.0, tier.timed_lead_ms - took_ms)
