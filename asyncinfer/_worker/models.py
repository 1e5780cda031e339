"""The worker's record of a loaded model: its plans, and what its jobs have cost.

A plan cuts the model into slices of about `slice_ms` each, for inputs of certain shapes. Similar
shapes form a bucket, and costs are learnt for each bucket. This file uses those costs to pick the
best plan for a job, and to tell when a new plan is needed.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import replace

from .._devices import Device
from .._planning.cache import Entry, StoredPlan
from .._scheduling import Cost, SliceCosts
from .._vocabulary.limits import MAX_BUCKETS, MAX_PLANS
from .._vocabulary.messages import Load
from .._vocabulary.plan import Shapes, TensorSpec, bucket_of

_MAX_MISFIT = 2.5
"""A new plan is wanted when slices are this many times longer or shorter than intended."""


class Program:
    """A plan, with a graph for each slice and what each has cost."""

    is_warm = False
    """A GPU has run it, and so has compiled its kernels."""
    is_replaced = False
    """A newer plan exists for these shapes. This one is kept only until the newer one is warm."""

    def __init__(self, stored: StoredPlan) -> None:
        self.plan, self.graphs = stored
        self._json = self.plan.to_json()
        self._planned_ms = [part.cost_ms for part in self.plan.slices]
        self._total_ms = max(1e-3, self.plan.cost_ms)
        # The mean length of a slice, weighted by length. A plain mean would be pulled down by tiny
        # slices that take almost none of the time.
        self._typical_ms = max(1e-3, sum(ms * ms for ms in self._planned_ms) / self._total_ms)
        self._costs: OrderedDict[Shapes, SliceCosts] = OrderedDict()

    def to_json(self, load: Load, setback: str | None) -> str:
        """Return the plan as the host shows it. `setback` says why there is no better plan."""
        if not (mismatch := load.mismatch or self.plan.mismatch) and not setback:
            return self._json
        plan = replace(self.plan, mismatch=mismatch, reason=mismatch)
        return plan.with_reason(self.plan.reason).with_reason(setback).to_json()

    def is_for(self, shapes: Shapes) -> bool:
        return bucket_of(self.plan.shapes) == bucket_of(shapes)

    def costs(self, shapes: Shapes, whole: Cost) -> SliceCosts:
        def guess() -> SliceCosts:
            scale = self._scales(shapes, whole)[0]
            return SliceCosts([cost_ms * scale for cost_ms in self._planned_ms])

        return _get_or_make(self._costs, shapes, guess)

    def misfit(self, shapes: Shapes, whole: Cost) -> float:
        """Estimate, cautiously, by what factor slices are too long or short for these shapes."""
        slice_ms, typical_ms = self.plan.slice_ms, self._typical_ms
        if not slice_ms or not self.graphs:
            return 1.0
        least, most = self._scales(shapes, whole)
        factors = [least * typical_ms / max(slice_ms, typical_ms)]
        if len(self.graphs) > 1 and whole.is_known:
            factors.append(min(slice_ms, typical_ms) / max(1e-6, most * typical_ms))
        if seen := self._costs.get(bucket_of(shapes)):
            factors += [ms / max(slice_ms, self._planned_ms[i]) for i, ms in seen.least_ms.items()]
        return max(factors)

    def _scales(self, shapes: Shapes, whole: Cost) -> tuple[float, float]:
        """Return the least and the most that such a job costs, as multiples of the planned cost."""
        if whole.is_known:
            low_ms, high_ms = sorted((self._total_ms, max(1e-3, self.plan.whole_ms)))
            return whole.least_ms / high_ms, whole.most_ms / low_ms
        # No cost is known yet, so go by the input that has grown most. The total size would
        # mislead: a long prompt is slower than one token with a large key-value cache, but is
        # smaller.
        planned = dict(self.plan.shapes)
        growths = (math.prod(s) / max(1, math.prod(planned.get(name, s))) for name, s in shapes)
        return (growth := max(growths, default=1.0)), growth


class LoadedModel:
    def __init__(self, load: Load, workers_device: Device) -> None:
        self.load, self.device = load, workers_device.for_model(load)
        self.is_always_cut = workers_device.is_gpu
        self.entry: Entry | None = None
        self.programs: list[Program] = []
        self.inputs = load.inputs
        self.outputs: list[str] = []
        self.is_unloaded = self.is_steady = self.has_state = False
        """`has_state`: a stream or a reply may have left tensors on its device."""
        self.is_per_row: bool | None = None
        """Whether each output has a row for each row of input. None until runs have shown it."""
        self._costs: OrderedDict[Shapes, Cost] = OrderedDict()

    @property
    def is_seeded(self) -> bool:
        """Whether the model draws seeded random numbers, whose sequence lives in its session."""
        return self.entry is not None and self.entry.seeded

    def input_named(self, name: str) -> TensorSpec:
        return next(spec for spec in self.inputs if spec.name == name)

    def open(self, entry: Entry | None) -> None:
        self.entry, self.programs = entry, []
        if entry:  # Runs that are under way still need the names while the entry is rebuilt.
            self.inputs = entry.signature.inputs
            self.outputs = [spec.name for spec in entry.signature.outputs]
            self.load = self.load._replace(
                folder=str(entry.folder), inputs=self.inputs, decoder=entry.decoder
            )
            self.is_per_row = (
                entry.has_steady_outputs
                and _share_batch_axis(entry.signature.inputs)
                and self.is_per_row
            )

    def adopt(self, programs: list[Program]) -> None:
        """Add the plans for one bucket of shapes, in place of any earlier ones."""
        for program in self.programs:
            program.is_replaced |= program.is_for(programs[0].plan.shapes)
        others = [p for p in self.programs if p.is_warm or not p.is_replaced]
        self.programs = [*programs, *others][:MAX_PLANS]
        self.is_steady = programs[0].plan.is_steady

    def note_warm(self, program: Program) -> None:
        if not program.is_warm:
            program.is_warm, shapes = True, program.plan.shapes
            self.programs = [p for p in self.programs if not (p.is_replaced and p.is_for(shapes))]

    def cost(self, shapes: Shapes) -> Cost:
        return _get_or_make(self._costs, shapes, Cost)

    def choose(self, shapes: Shapes) -> tuple[Program | None, bool]:
        """The best plan for these shapes so far, and whether a better one should be made."""
        return self._best(shapes, (p for p in self.programs if not p.is_replaced))

    def stand_in(self, shapes: Shapes) -> Program | None:
        """The best of the warm plans, for a job that should not wait while its own is warmed up."""
        return self._best(shapes, (p for p in self.programs if p.is_warm))[0]

    def _best(self, shapes: Shapes, programs: Iterable[Program]) -> tuple[Program | None, bool]:
        cost, ranks = self.cost(shapes), {}
        for program in programs:
            plan = program.plan
            if not plan.has_bands or dict(plan.shapes) == dict(shapes):
                misfit = program.misfit(shapes, cost)
                is_own = program.is_for(shapes)
                ranks[program] = max(misfit, _MAX_MISFIT), not plan.has_bands, not is_own, misfit
        best = min(ranks, key=ranks.__getitem__, default=None)
        return best, best is None or ranks[best][0] > _MAX_MISFIT


def _share_batch_axis(inputs: tuple[TensorSpec, ...]) -> bool:
    """Return whether the inputs' first axes could all be the same batch axis.

    Axes with different names may be unrelated. Converters make up the `unk__` names, so those are
    ignored.
    """
    names = {spec.shape[0] for spec in inputs if spec.shape and isinstance(spec.shape[0], str)}
    return sum(not str(name).startswith("unk__") for name in names) < 2


def _get_or_make[T](known: OrderedDict[Shapes, T], shapes: Shapes, make: Callable[[], T]) -> T:
    """Look up the bucket of `shapes` in a least-recently-used cache, and add it if missing."""
    bucket = bucket_of(shapes)
    if bucket in known:
        known.move_to_end(bucket)
    else:
        known[bucket] = make()
        if len(known) > MAX_BUCKETS:
            known.popitem(last=False)
    return known[bucket]
