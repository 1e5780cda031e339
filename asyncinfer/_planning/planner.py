"""The second half of planning, for one set of input shapes: time, split, cut and check."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from .._devices import Stage
from .._devices.device import explain
from .._devices.program import made_up_feeds, run_slice
from .._devices.stage import OrtValue, to_host
from .._vocabulary.plan import Piece, Plan, Slice, narrow_threads
from .cache import Entry, StoredPlan
from .compare import same
from .cutting import cut
from .graph import Graph
from .optimise import load_graph
from .splitting import OVERSIZE, Split, split
from .survey import Bench, Survey, survey

Report = Callable[[str, float], None]

_MAX_THREADS = 2048  # Each slice's session owns its threads.
_RUN_LIMIT_S = 60.0
_MADE_UP_RUN_LIMIT_S = 20.0


class UnusableInputs(Exception):
    """The whole model fails on these inputs, so nothing can be timed with them."""


class Planner:
    # Running the model whole comes first, and sets these.
    _whole: Stage
    _feeds: dict[str, Any]
    _expected: dict[str, Any]
    _comparable: bool
    _base: Plan

    def __init__(self, entry: Entry, slice_ms: float, bench: Bench, report: Report) -> None:
        self._entry, self._slice_ms, self._bench, self._report = entry, slice_ms, bench, report
        self._outputs = [spec.name for spec in entry.signature.outputs]
        self._exact = not bench.device.is_gpu
        self.split: Split | None = None

    def plan(self, feeds: dict[str, Any] | None) -> list[StoredPlan]:
        """Give a plan for any shape, one for these shapes alone, or both."""
        self._report("running it whole", 0)
        whole_ms = self._run_whole(feeds)
        shapes = tuple((name, getattr(value, "shape", ())) for name, value in self._feeds.items())
        uncut = Slice(whole_ms, None, 0, ("whole model",), 0)
        bench, reason = self._bench, self._entry.reason
        self._base = Plan(
            bench.device.name, self._slice_ms, (uncut,), whole_ms, bench.threads, shapes
        )
        if self._entry.seeded:
            reason = "its random operators have a seed, and their sequence lives in one session"
        try:
            if reason is None:
                return self._cut()
        except Exception as error:
            reason = f"its slices fail where the whole does not ({explain(error)})"
        return [StoredPlan(replace(self._base, reason=reason), [])]

    def _run_whole(self, feeds: dict[str, Any] | None) -> float:
        entry, bench = self._entry, self._bench
        path, raw = entry.folder / entry.graph, entry.reason is not None
        session = bench.device.session(path, entry.folder, bench.threads, raw=raw)
        self._whole = Stage(bench.device, session)
        shapes: Any = {
            spec.name: spec.shape for spec in entry.signature.inputs if not spec.optional
        }
        for fill in (1, 0) if feeds is None else (0,):  # As an index, 1 may be out of range.
            with suppress(Exception):
                self._feeds = (
                    made_up_feeds(entry.signature, shapes, fill) if feeds is None else feeds
                )
                self._expected = dict(self._feeds)
                with bench.limited(_MADE_UP_RUN_LIMIT_S if feeds is None else _RUN_LIMIT_S):
                    bench.time(self._whole, self._expected)
                break
        else:
            raise UnusableInputs
        again = dict(self._feeds)
        whole_ms = min(bench.time(self._whole, again) for _ in range(2))
        # Unseeded random operators leave nothing to compare.
        self._comparable = self._agrees(again)
        return whole_ms

    def _cut(self) -> list[StoredPlan]:
        graph = Graph(load_graph(self._entry))
        if not graph.nodes:
            return [StoredPlan(replace(self._base, reason="it optimises to no nodes at all"), [])]
        facts, scale = self._survey(graph, "timing nodes", 0.05, 0.3)
        plans = []
        if not self._bench.device.cuts_first:
            progress = self._progress("splitting nodes", 0.3, 0.5)
            self.split = split(graph, facts, self._slice_ms, self._bench, progress)
        if self.split:
            try:
                banded, _ = self._survey(self.split.graph, "timing bands", 0.5, 0.8, scale)
                plan, graphs = self._checked(self.split.graph, banded, self.split.pieces)
                plans.append(StoredPlan(replace(plan, split_nodes=self.split.nodes), graphs))
            except Exception:
                self.split = None  # Long nodes are still better than no cuts.
        if not plans or not all(
            s.is_static and not s.optional for s in self._entry.signature.inputs
        ):
            plans.append(self._checked(graph, facts, []))
        return plans

    def _survey(
        self, graph: Graph, step: str, start: float, stop: float, scale: float | None = None
    ) -> tuple[Survey, float]:
        bench = replace(self._bench, device=self._bench.device.surveyor)
        facts = survey(graph, self._feeds, bench, self._progress(step, start, stop))
        # A node that runs again and again has its weights in the cache, and looks too cheap.
        scale = scale or self._base.whole_ms / sum(facts.costs_ms)
        facts.costs_ms = [cost_ms * scale for cost_ms in facts.costs_ms]
        return facts, scale

    def _checked(self, graph: Graph, facts: Survey, pieces: list[Piece]) -> StoredPlan:
        """Cut, then run the slices as the worker will, to time them and compare their answer."""
        self._report("checking slices", 0.8)
        bench = self._bench
        slices, graphs = cut(graph, facts, self._slice_ms, pieces, on_gpu=bench.device.is_gpu)
        threads = min(bench.threads, 1 + _MAX_THREADS // len(slices))
        stages = [bench.stage(model, threads) for model in graphs]
        narrow_ms: list[float | None] = [None] * len(slices)
        values = dict(self._feeds)
        for index, (stage, part) in enumerate(zip(stages, slices, strict=True)):
            if self._exact:
                narrow_ms[index] = self._time_narrow(stage, graphs[index], threads, values)
            self._time(stage, part, values)
        if self._comparable and not self._agrees(values):
            raise ValueError("they give another answer")

        self._report("timing slices", 0.9)
        overhead_ms = bench.overhead_ms() if bench.device.is_gpu else 0
        rounds, whole_ms = [], []
        for _ in range(3):
            whole_ms.append(bench.time(self._whole, dict(self._feeds)))
            values = dict(self._feeds)
            rounds.append([self._time(*pair, values) for pair in zip(stages, slices, strict=True)])
        costs_ms = [max(0.002, median(times) - overhead_ms) for times in zip(*rounds, strict=True)]
        timed = tuple(
            replace(part, cost_ms=cost, narrow_cost_ms=narrow)
            for part, cost, narrow in zip(slices, costs_ms, narrow_ms, strict=True)
        )
        oversized = tuple(
            (node.name or node.output[0], node.op_type, cost_ms)
            for node, cost_ms in zip(graph.nodes, facts.costs_ms, strict=True)
            if cost_ms > self._slice_ms * OVERSIZE > 0
        )
        plan = replace(
            self._base,
            slices=timed,
            whole_ms=median(whole_ms),
            threads=threads,
            oversized=oversized,
        )
        return StoredPlan(plan, graphs)

    def _time(self, stage: Stage, part: Slice, values: dict[str, Any]) -> float:
        self._bench.device.begin()
        dead = run_slice(stage, part, values, lambda _, dtype, shape: np.empty(shape, dtype))
        cost_ms = self._bench.device.finish()
        del dead
        return cost_ms

    def _time_narrow(
        self, wide: Stage, graph: bytes, threads: int, values: dict[str, Any]
    ) -> float | None:
        """Some kernels add in another order on fewer threads. Their slices always run wide."""
        narrow = self._bench.stage(graph, narrow_threads(threads))
        expected = {name: _scrambled(values.get(name)) for name in wide.inputs}
        actual = dict(expected)
        try:
            wide.run(expected)
        except Exception:
            return None  # It needs its real inputs, so nothing can be shown.
        cost_ms = min(self._bench.time(narrow, actual) for _ in range(2))
        agree = all(same(expected[name], actual[name], exact=True) for name in wide.outputs)
        return cost_ms if agree else None

    def _agrees(self, values: dict[str, Any]) -> bool:
        return all(same(self._expected[n], values[n], exact=self._exact) for n in self._outputs)

    def _progress(self, step: str, start: float, stop: float) -> Callable[[float], None]:
        return lambda share: self._report(step, start + (stop - start) * share)


def _scrambled(value: Any) -> Any:
    """Random floats in place of real ones, which may be a black frame that adds up in any order."""
    if type(value) is OrtValue and value.data_type() in (
        "tensor(float)",
        "tensor(float16)",
        "tensor(double)",
    ):
        value = to_host(value)
    if type(value) is np.ndarray and value.dtype.kind == "f" and value.size > 16:
        return np.asarray(np.random.default_rng(0).random(value.shape, np.float32), value.dtype)
    return value
