"""The second half of planning, which makes plans for one set of input shapes.

1. Run the model, to get its cost and the answer that the slices must reproduce.
2. Survey it: run each node alone, to learn its cost and the shapes of its outputs.
3. Split slow nodes into blocks (ranges of columns) or bands (ranges of rows).
4. Cut the graph into slices, and run them to check their answer.

Bands work only for the shapes that they were made for. A model with dynamic or optional inputs
therefore also gets a plan without bands.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx.helper import make_tensor_type_proto

from .._devices import Stage
from .._devices.device import explain
from .._devices.program import FILLS, made_up_feeds, run_slice
from .._devices.seeds import OPEN_MARK
from .._vocabulary.errors import UnusableInputs
from .._vocabulary.messages import Load
from .._vocabulary.plan import Piece, Plan, Slice
from .cache import Cache, Entry, StoredPlan
from .columns import in_pieces, split_products
from .compare import same
from .cutting import cut
from .dataflow import trace
from .graph import Graph
from .optimise import load_graph
from .reference import Reference
from .splitting import OVERSIZE, split
from .survey import Bench, Survey, survey

Report = Callable[[str, float], None]

_RUN_LIMIT_S = 60.0
_MADE_UP_RUN_LIMIT_S = 20.0


class Planner:
    # `plan` sets these when it first runs the model.
    _expected: dict[str, Any]
    """The outputs of the uncut model."""
    _comparable: bool
    """Whether `_expected` can be trusted to check the slices. It cannot if the model is random."""
    _base: Plan
    """The uncut plan, from which the other plans are derived."""
    _correction: float
    """The model's cost in real use divided by its cost here, or 1 if the former is unknown."""

    def __init__(
        self,
        cache: Cache,
        entry: Entry,
        load: Load,
        most_slices: int,
        bench: Bench,
        report: Report,
    ) -> None:
        self._entry, self._slice_ms, self._most_slices = entry, load.slice_ms, most_slices
        self._load = load
        self._reference: Reference | None = None
        self._cache, self._bench, self._report = cache, bench, report
        self._outputs = [spec.name for spec in entry.signature.outputs]
        self._feeds: dict[str, Any] = {}
        self.files: list[Path] = []
        """Weights that the plans need, besides the model's own."""

    def plan(self, feeds: dict[str, Any] | None, seen_ms: float | None) -> list[StoredPlan]:
        """Return a plan with bands for these shapes alone, a plan for any shape, or both.

        If `feeds` is None, inputs are made up. `seen_ms` is what these inputs cost in real use.
        When it is given, it overrides the timing made here.
        """
        self._report("running it whole", 0)
        entry, bench, reason, facts = self._entry, self._bench, self._entry.reason, None
        if entry.seeded:
            reason = "its random operators have a seed, and their sequence lives in one session"
        graph = None if reason else load_graph(entry.folder / entry.graph)
        if graph and not graph.nodes:
            graph, reason = None, "it optimises to no nodes at all"
        if graph and bench.device.is_gpu and not bench.device.cuts_first:
            facts = self._run_by_nodes(graph, feeds)
        timed_ms = max(1e-3, sum(facts.costs_ms) if facts else self._run_whole(feeds))
        whole_ms = seen_ms or timed_ms
        self._correction = whole_ms / timed_ms
        shapes = tuple((name, getattr(value, "shape", ())) for name, value in self._feeds.items())
        self._base = Plan.uncut(bench.device.name, self._slice_ms, whole_ms, bench.threads, shapes)
        if self._reference and self._reference.absence:
            loss = f"its answers on {bench.device.name} were not checked against the CPU's"
            bench.setbacks.note(loss, self._reference.absence)
        elif self._reference:
            mismatch = self._reference.mismatch(self._expected, bench.device.name)
            self._base = replace(self._base, mismatch=mismatch)
            self._comparable &= not mismatch
        if graph is None:
            plans = [StoredPlan(replace(self._base, reason=reason), [])]
        else:
            self._base = replace(self._base, is_steady=not trace(graph).unsteady)
            plans = self._cut(graph, facts)
        return [StoredPlan(plan.with_reason(str(bench.setbacks)), parts) for plan, parts in plans]

    def _run_whole(self, feeds: dict[str, Any] | None) -> float:
        """Run the uncut model, record its outputs, and return its cost in milliseconds."""

        def run(limit_s: float) -> None:
            self._expected = dict(self._feeds)
            with bench.limited(limit_s):
                bench.time(whole, self._expected)

        entry, bench = self._entry, self._bench
        whole = bench.stage(entry.folder / entry.graph, raw=entry.reason is not None)
        self._find_inputs(feeds, run)
        again = dict(self._feeds)
        whole_ms = min(bench.time(whole, again) for _ in range(2))
        # Unseeded random operators leave nothing to compare.
        self._comparable = self._agrees(again) and not self._has_unseeded_randomness()
        return whole_ms

    def _run_by_nodes(self, graph: Graph, feeds: dict[str, Any] | None) -> Survey:
        """Get the model's outputs and cost by running one node at a time.

        Pausing the planner does not stop work that a GPU has already been given. Running the whole
        model at once could therefore make frames late.
        """
        progress = self._progress("timing nodes", 0.05, 0.3)
        facts = self._find_inputs(
            feeds, lambda limit_s: survey(graph, self._feeds, self._bench, progress, limit_s)
        )
        self._expected = facts.outputs
        self._comparable = (
            len(facts.outputs) == len(self._outputs) and not self._has_unseeded_randomness()
        )
        return facts

    def _find_inputs[T](self, feeds: dict[str, Any] | None, run: Callable[[float], T]) -> T:
        """Set `_feeds` to inputs that the model accepts, and return what `run` gave for them.

        `run` takes a time limit in seconds. Without `feeds`, inputs are made up with each integer
        of `FILLS` in turn. Raises `UnusableInputs` if no inputs work.
        """
        signature = self._entry.signature
        shapes: Any = {spec.name: spec.shape for spec in signature.inputs if not spec.optional}
        for fill in FILLS if feeds is None else FILLS[:1]:
            try:
                self._feeds = made_up_feeds(signature, shapes, fill) if feeds is None else feeds
                if self._bench.device.is_gpu:
                    self._reference = Reference(
                        self._load, self._cache, self._entry, self._feeds, are_real=bool(feeds)
                    )
                return run(_MADE_UP_RUN_LIMIT_S if feeds is None else _RUN_LIMIT_S)
            except Exception as error:
                # If the CPU accepted these inputs, the fault is the GPU's and not theirs.
                if self._reference and not self._reference.absence:
                    raise
                cause = explain(error)
        raise UnusableInputs(cause)

    def _has_unseeded_randomness(self) -> bool:
        """Say whether the model has a random operator without a seed.

        Comparing two runs would not show this reliably, because they may agree by chance.
        """
        entry = self._entry
        return entry.is_random and OPEN_MARK in (entry.folder / entry.graph).read_bytes()

    def _cut(self, graph: Graph, timed: Survey | None) -> list[StoredPlan]:
        facts, scale = (
            self._scaled(timed) if timed else self._survey(graph, "timing nodes", 0.05, 0.3)
        )
        # Providers that compile each slice refuse an input of unknown rank, so declare the ranks.
        if self._bench.device.cuts_first:
            for name, shape in facts.shapes.items():
                if name in facts.types and name not in graph.inputs:
                    element = facts.types[name].tensor_type.elem_type
                    facts.types[name] = make_tensor_type_proto(element, [None] * len(shape))
        if self._slice_ms and not self._bench.device.cuts_first:
            with self._bench.setbacks.noting("its long nodes could not be split"):
                return self._with_split_nodes(graph, facts, scale)
        return [self._checked(graph, facts, [])]

    def _with_split_nodes(self, graph: Graph, facts: Survey, scale: float) -> list[StoredPlan]:
        """Split the slow nodes, first into blocks and then into bands, and return the plans."""
        bench, longest_ms, plans = self._bench, self._longest_ms, []
        self._report("splitting nodes", 0.3)
        blocked = split_products(graph, facts, longest_ms, bench, self._cache, self._entry)
        products = len(blocked.joins) if blocked else 0
        if blocked:
            graph, self.files = blocked.graph, blocked.files
            facts, _ = self._survey(graph, "timing blocks", 0.3, 0.4, scale)
        progress = self._progress("splitting nodes", 0.4, 0.5)
        if banded := split(graph, facts, longest_ms, bench, progress):
            with bench.setbacks.noting("its long nodes could not be split into bands"):
                timed, _ = self._survey(banded.graph, "timing bands", 0.5, 0.8, scale)
                plan, graphs = self._checked(banded.graph, timed, banded.pieces)
                plan = replace(plan, split_nodes=products + banded.nodes, has_bands=True)
                plans.append(StoredPlan(plan, graphs))
        inputs = self._entry.signature.inputs
        if not plans or not all(spec.is_static and not spec.optional for spec in inputs):
            pieces: list[Piece] = []
            if blocked and not bench.device.is_gpu:
                graph, facts, pieces = in_pieces(blocked, facts)
            plan, graphs = self._checked(graph, facts, pieces)
            plans.append(StoredPlan(replace(plan, split_nodes=products), graphs))
        return plans

    @property
    def _longest_ms(self) -> float:
        """The length of slice to aim for: `slice_ms`, or more if that would make too many slices.

        The number of slices is limited because each is a session with threads of its own.
        """
        return max(self._slice_ms, self._base.whole_ms / self._most_slices)

    def _survey(
        self, graph: Graph, step: str, start: float, stop: float, scale: float | None = None
    ) -> tuple[Survey, float]:
        own = self._bench
        bench = Bench(own.device.surveyor, own.folder, own.threads, own.settings)
        progress = self._progress(step, start, stop)
        return self._scaled(survey(graph, self._feeds, bench, progress), scale)

    def _scaled(self, facts: Survey, scale: float | None = None) -> tuple[Survey, float]:
        """Multiply the nodes' costs by `scale`, or by default make them add up to the model's."""
        # A node that is timed repeatedly finds its weights in the processor's cache, and so looks
        # cheaper than it is in a real run.
        scale = scale or self._base.whole_ms / sum(facts.costs_ms)
        facts.costs_ms = [cost_ms * scale for cost_ms in facts.costs_ms]
        return facts, scale

    def _checked(self, graph: Graph, facts: Survey, pieces: list[Piece]) -> StoredPlan:
        """Cut, then run the slices as the worker will, to time them and compare their answer."""
        bench, progress = self._bench, self._progress("checking slices", 0.8, 1)
        on_gpu = bench.device.is_gpu
        slices, graphs = cut(graph, facts, self._slice_ms, self._most_slices, pieces, on_gpu=on_gpu)
        overhead_ms = bench.overhead_ms() if on_gpu else 0
        values, timed = dict(self._feeds), []
        for part, model in zip(slices, graphs, strict=True):
            stage = bench.stage(model)
            cost_ms = min(self._time(stage, part, dict(values)), self._time(stage, part, values))
            timed.append(
                replace(part, cost_ms=max(0.002, cost_ms - overhead_ms) * self._correction)
            )
            progress(len(timed) / len(slices))
        if self._comparable and not self._agrees(values):
            raise ValueError("its slices give another answer than the whole")
        oversized = tuple(
            (node.name or node.output[0], node.op_type, cost_ms)
            for node, cost_ms in zip(graph.nodes, facts.costs_ms, strict=True)
            if self._slice_ms and cost_ms > self._longest_ms * OVERSIZE
        )
        return StoredPlan(replace(self._base, slices=tuple(timed), oversized=oversized), graphs)

    def _time(self, stage: Stage, part: Slice, values: dict[str, Any]) -> float:
        bench = self._bench
        began = bench.device.begin()
        _in_flight = run_slice(
            stage, part, values, bench.options, lambda _, dtype, shape: np.empty(shape, dtype)
        )
        return bench.device.finish(began)

    def _agrees(self, values: dict[str, Any]) -> bool:
        exact = not self._bench.device.is_gpu
        return all(same(self._expected[n], values[n], exact=exact) for n in self._outputs)

    def _progress(self, step: str, start: float, stop: float) -> Callable[[float], None]:
        """Return a callback that reports a step's progress within the range `start` to `stop`."""
        return lambda share: self._report(step, start + (stop - start) * share)
