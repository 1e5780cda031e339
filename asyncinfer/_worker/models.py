"""A loaded model: its plans, the sessions made for them, and their costs for each shape."""

from collections import OrderedDict

from .._devices import Device, Stage
from .._planning.cache import Entry, StoredPlan
from .._scheduling import Costs, Form
from .._vocabulary.limits import MAX_PLANS
from .._vocabulary.messages import Load
from .._vocabulary.plan import Plan, Shapes, element_count, narrow_threads

_MAX_SHAPES = 256
_NARROW_IS_FASTER = 0.7  # With a margin, as the narrow form was timed with warm caches.
_REPLAN_GROWTH = 2
"""A job this many times larger than any that was planned for gets a finer plan."""


class Program:
    """One plan. Sessions are made on first use, by the thread whose priority they are to have."""

    def __init__(self, model: "Model", stored: StoredPlan) -> None:
        self.plan, self._graphs = stored
        self.size = element_count(self.plan.shapes)
        self._model = model
        self._stages: dict[tuple[int, int, bool], Stage] = {}
        self._costs: OrderedDict[Shapes, Costs] = OrderedDict()

    def stage(self, index: int, form: Form, polite: bool, costs: Costs) -> Stage:
        if not self._graphs:
            return self._model.whole(polite)
        part = self.plan.slices[index]
        narrow = costs.narrow_ms[index] is not None and (
            form is Form.NARROW or (part.narrow_cost_ms or 0) <= part.cost_ms * _NARROW_IS_FASTER
        )
        threads = narrow_threads(self.plan.threads) if narrow else self.plan.threads
        key = index, threads, polite and threads > 1
        if key not in self._stages:
            self._stages[key] = self._model.make_stage(self._graphs[index], threads)
        return self._stages[key]

    def costs(self, shapes: Shapes) -> Costs:
        costs = self._costs.get(shapes)
        if costs is None:
            scale, slices = element_count(shapes) / self.size, self.plan.slices
            costs = self._costs[shapes] = Costs(
                [part.cost_ms * scale for part in slices],
                # That fewer threads give the same bits is known for the planned shapes only.
                [part.narrow_cost_ms for part in slices] if shapes == self.plan.shapes else [],
            )
            if len(self._costs) > _MAX_SHAPES:
                self._costs.popitem(last=False)
        self._costs.move_to_end(shapes)
        return costs


class Model:
    def __init__(self, load: Load, device: Device, threads: int) -> None:
        self.load = load
        self.entry: Entry | None = None
        self.programs: list[Program] = []
        self.outputs: list[str] = []
        self.is_planning = self.is_unplannable = False
        self.is_unloaded = False
        self._device = device
        self._threads = threads
        self._whole: dict[bool, Stage] = {}

    def open(self, entry: Entry | None) -> None:
        self.entry, self.programs, self._whole = entry, [], {}
        if entry:  # Runs that are under way still need the names while the entry is rebuilt.
            self.outputs = [spec.name for spec in entry.signature.outputs]

    def adopt(self, stored: StoredPlan) -> Program:
        """Add a plan, in place of an earlier one for the same purpose."""
        others = [p for p in self.programs if _purpose(p.plan) != _purpose(stored.plan)]
        self.programs = [*others[1 - MAX_PLANS :], Program(self, stored)]
        return self.programs[-1]

    def choose(self, shapes: Shapes) -> tuple[Program | None, bool]:
        """The best plan for these shapes so far, and whether a better one should be made."""
        size, general = element_count(shapes), []
        for program in self.programs:
            if not program.plan.split_nodes:
                general.append(program)
            elif program.plan.shapes == shapes:
                return program, False
        fine = [p for p in general if p.size * _REPLAN_GROWTH >= size or p.plan.reason]
        if fine:
            return min(fine, key=lambda program: program.size), False
        largest = max(general, key=lambda program: program.size, default=None)
        # What still fits in one slice is too quick to be worth a planner.
        return (
            largest,
            not largest or largest.plan.cost_ms * size > largest.size * self.load.slice_ms,
        )

    def whole(self, polite: bool) -> Stage:
        assert self.entry is not None
        key = polite and not self.entry.seeded
        if key not in self._whole:
            self._whole[key] = self.make_stage(None, self._threads)
        return self._whole[key]

    def make_stage(self, graph: bytes | None, threads: int) -> Stage:
        entry = self.entry
        if entry is None or not entry.exists():
            raise EntryGone
        source, raw = graph or entry.folder / entry.graph, entry.reason is not None
        try:
            session = self._device.session(source, entry.folder, threads, raw=raw)
        except Exception as error:
            if not entry.exists():
                raise EntryGone from error
            raise
        return Stage(self._device, session)


class EntryGone(Exception):
    """The model's cache entry was evicted or deleted while in use."""


def _purpose(plan: Plan) -> tuple[Shapes, bool]:
    return plan.shapes, plan.split_nodes > 0
