"""Which job is next: the highest priority; then the least slack; then the least served model."""

from .costs import Costs

_PATIENCE_MS = 100.0
"""How far jobs with deadlines may get ahead of their equals without one."""


class Task:
    """A job, or a batch of them, as the scheduler sees it."""

    def __init__(
        self, flow: int, costs: Costs, priority: int = 0, deadline_ms: float | None = None
    ) -> None:
        self.flow = flow
        """Tasks of one flow run in order. Flows of one priority get equal time."""
        self.costs = costs
        self.priority = priority
        self.deadline_ms = deadline_ms
        self.next = 0
        self.hurried = False
        self.may_run_whole = False

    @property
    def remaining_ms(self) -> float:
        return sum(self.costs.wide_ms[self.next :])


class _Level:
    def __init__(self) -> None:
        # Dictionaries keep order and remove in constant time.
        self.flows: dict[int, dict[Task, None]] = {}
        self.served_ms: dict[int, float] = {}
        self.timed: dict[Task, float] = {}
        self.timed_lead_ms = 0.0


class Queue:
    def __init__(self) -> None:
        self._levels: dict[int, _Level] = {}

    def __bool__(self) -> bool:
        return bool(self._levels)

    def add(self, task: Task) -> None:
        level = self._levels.get(task.priority) or self._levels.setdefault(task.priority, _Level())
        if task.deadline_ms is not None:
            level.timed[task] = task.deadline_ms
            return
        if task.flow not in level.flows:
            # A model earns no credit while it has nothing to run.
            level.served_ms[task.flow] = min(level.served_ms.values(), default=0.0)
            level.flows[task.flow] = {}
        level.flows[task.flow][task] = None

    def discard(self, task: Task) -> None:
        level = self._levels.get(task.priority)
        if level is None:
            return
        level.timed.pop(task, None)
        if (flow := level.flows.get(task.flow)) is not None:
            flow.pop(task, None)
            if not flow:
                del level.flows[task.flow], level.served_ms[task.flow]
        if not level.flows and not level.timed:
            del self._levels[task.priority]

    def first(self) -> Task:
        level = self._levels[max(self._levels)]
        if level.timed and not (level.flows and level.timed_lead_ms >= _PATIENCE_MS):
            return min(level.timed, key=lambda task: level.timed[task] - task.remaining_ms)
        return next(iter(level.flows[min(level.served_ms, key=level.served_ms.__getitem__)]))

    def charge(self, task: Task, took_ms: float) -> None:
        level = self._levels.get(task.priority)
        if level is None:
            return
        if task in level.timed:
            level.timed_lead_ms = level.timed_lead_ms + took_ms if level.flows else 0.0
        elif task.flow in level.served_ms:
            level.served_ms[task.flow] += took_ms
            level.timed_lead_ms = max(0.0, level.timed_lead_ms - took_ms)

    def hopeless(self, now_ms: float) -> list[Task]:
        """The tasks that would miss their deadline even if they ran from now on."""
        return [
            task
            for level in self._levels.values()
            for task, deadline_ms in level.timed.items()
            if now_ms + task.remaining_ms > deadline_ms
        ]
